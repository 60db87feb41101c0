// One node: its state and troubles, what it has, its record, its jobs and its recent events.

import { controlJob, controlNodes, nodeButtons } from "./actions.js";
import { facts, h, onButton, patch, table } from "./dom.js";
import { eventTable, feed } from "./events.js";
import { liveColumns } from "./jobs.js";
import { poll } from "./link.js";
import { bytes, chip, code, count, jobLink, list, moment, number, theirs } from "./words.js";

const EVENTS_MS = 3_000;
const LISTED_EVENTS = 20;

function troubles({ conditions, set_aside }) {
  const all = [...conditions, set_aside].filter(Boolean);
  return all.length > 0 && h("section", { class: "panel reason rows", id: "troubles" },
    h("h2", {}, conditions.length > 0 ? "Troubles and repair" : "Set aside"),
    table([
      ["Kind", (one) => h("b", {}, one.kind.replaceAll("-", " "))],
      ["Reason", (one) => theirs(one.text), "prose"],
      ["Since", (one) => moment(one.since)],
    ], all));
}

function hardware(node) {
  const use = (key, show) => `${show(node.total[key] - node.free[key])} of ${show(node.total[key])} in use`;
  return h("section", { class: "panel" }, h("h2", {}, "Hardware"), facts([
    ["Rack", h("a", { href: `#/racks?${new URLSearchParams({ find: node.block })}` }, node.block)],
    ["GPUs", use("gpus", number)],
    ["GPU type", code(node.gpu_type)],
    ["CPUs", use("cpus", number)],
    ["Memory", use("memory_bytes", bytes)],
    ["Features", node.features.length > 0 && list(node.features.map(code))],
    ["NVLink domain", code(node.nvlink_domain)],
    ["IMEX channels", node.imex_channels.join(", ")],
    ["Isolation", node.isolated ? "enforced" : h("span", { class: "warn" }, "not enforced")],
    ["Instance", code(node.instance)],
    ["Region", theirs(node.region)],
  ]));
}

function record({ record: all }) {
  return h("section", { class: "panel" }, h("h2", {}, "Record"), all
    ? facts([
      ["Last group check", all.last_result && [all.last_result.replace("_", " "), all.tested_at && ", ", moment(all.tested_at)]],
      ["Passed", count(all.passes, "time")],
      ["Found bad", count(all.convictions, "time")],
      ["Crashes in 28 days", all.crashed_jobs > 0 ? `${count(all.crashed_jobs, "job")} of ${count(all.crashed_users, "user")}` : "none"],
    ])
    : h("p", { class: "faint" }, "It has had no group check, and no crash is held against it."));
}

export function open({ root, id, watch, title, signal }) {
  const name = new URLSearchParams(`name=${id}`).get("name");
  title(name);
  let jobs;
  const head = h("div", { class: "head", click: onButton((action) => controlNodes(action, name)) });
  const about = h("div", { class: "stack" });
  const work = h("section", { class: "panel rows", click: onButton((value) => controlJob(value, jobs)) });
  const recent = h("div", { class: "rows" }, h("p", { class: "faint" }, "Loading"));
  const all = h("a", { href: `#/events?${new URLSearchParams({ nodes: name })}` }, "More events");

  function begin() {
    root.append(head, h("div", { class: "stack" }, about, work,
      h("section", { class: "panel", id: "recent" }, h("div", { class: "tools" }, h("h2", {}, "Recent events"), all), recent)));
    const note = (words) => patch(recent, h("p", { class: "faint" }, words));
    const { path, show } = feed({ nodes: name }, (events) =>
      (events.length > 0 ? patch(recent, eventTable(events.slice(0, LISTED_EVENTS))) : note("None is kept.")));
    poll(path, { show, fail: (error) => note(["Not live: ", theirs(error.message), "."]), every: EVENTS_MS, signal });
  }

  watch(`node?${new URLSearchParams({ name })}`, (node) => {
    if (!jobs) begin();
    jobs = node.jobs;
    const spareFor = jobs.filter((job) => node.spare_for.includes(job.id)).map((job) => jobLink(job.id, job.label));
    patch(head, h("h1", {}, h("span", { class: "faint" }, "Node"), node.name, chip(node.state)), h("div", { class: "actions" }, nodeButtons(node)));
    patch(about, troubles(node), h("div", { class: "pair" }, hardware(node), record(node)));
    patch(work, h("h2", {}, "Jobs"), jobs.length > 0 ? table(liveColumns(), jobs) : h("p", { class: "faint" }, "No job is on it."),
      spareFor.length > 0 && h("p", { class: "faint footnote" }, "It is a spare for ", list(spareFor), "."));
  });
}
