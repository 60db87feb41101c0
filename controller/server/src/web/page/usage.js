// What a job uses: a chart over time for each figure, with its total.

import { h } from "./dom.js";
import { bytes, clock, number, scaled, span } from "./words.js";

const watts = scaled(1000, ["W", "kW", "MW"]);
const wattHours = scaled(1000, ["Wh", "kWh", "MWh", "GWh"]);
const percent = (value) => `${Math.round(value)}%`;
const cpus = (value) => number(Math.round(value * 100) / 100);

// `least` is the lowest top that a chart may have, so that noise does not fill it.
const CHARTS = [
  { title: "GPU utilisation", key: "gpu_busy_pct", show: percent, least: 100, total: "gpu_busy_pct", sum: (value) => `${percent(value)} on average` },
  { title: "GPU memory, fullest GPU", key: "gpu_memory_bytes", show: bytes, least: 2 ** 30, total: "max_gpu_memory_bytes", sum: (value) => `${bytes(value)} at most` },
  { title: "GPU power", key: "power_w", show: watts, least: 100, total: "energy_j", sum: (value) => `${wattHours(value / 3600)} in all` },
  { title: "Busy CPUs", key: "cpus", show: cpus, least: 1, total: "cpu_s", sum: (value) => `${span(value)} of CPU time` },
  { title: "Memory, fullest node", key: "memory_bytes", show: bytes, least: 2 ** 26, total: "max_memory_bytes", sum: (value) => `${bytes(value)} at most` },
];

function chart({ title, key, show, least, total, sum }, all) {
  const points = all.history.map(({ at, usage }) => ({ at, value: usage[key] }));
  const top = Math.max(least, ...points.map(({ value }) => value ?? 0));
  const bar = ({ at, value }) => h("div", { title: `${value == null ? "Not known" : show(value)} at ${clock(at)}` },
    h("i", { class: "used", style: `height: ${(100 * (value ?? 0)) / top}%` }));
  const mark = (value) => h("span", { style: `bottom: ${(100 * value) / top}%` }, h("small", {}, value ? show(value) : "0"));
  const words = [all.now?.[key] != null && `${show(all.now[key])} now`, sum(all[total])].filter(Boolean).join(", ");
  return h("div", {},
    h("h3", {}, title),
    h("p", { class: "faint" }, words),
    points.length > 0 && h("div", { class: "steps", role: "img", "aria-label": `${title}: ${words}` }, mark(0), mark(top), points.map(bar)));
}

export function usage({ usage: all }) {
  const known = CHARTS.filter(({ total }) => all?.[total] != null);
  if (known.length === 0) return null;
  const { history } = all;
  return h("section", { class: "panel", id: "usage" },
    h("div", { class: "tools" },
      h("h2", {}, "Usage"),
      history.length > 0 && h("span", { class: "faint" }, `Charts from ${clock(history[0].at)} to ${all.now ? "now" : clock(history.at(-1).at)}`)),
    h("div", { class: "charts" }, known.map((one) => chart(one, all))));
}
