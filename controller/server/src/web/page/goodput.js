// Where a job's time has gone, and what has caused its losses.

import { facts, h, table } from "./dom.js";
import { moment, number, span } from "./words.js";

const PARTS = [["productive", "Productive"], ["starting", "Starting"], ["redone", "Redone"], ["recovering", "Recovering"]];
const CAUSES = {
  node_fault: "Tray faults", preemption: "Preemption", failure: "Its own failures", stall: "Stalls",
  time_limit: "Time limits", resize: "Changes of size", request: "Requeued or cancelled",
};

export function goodput({ goodput: all }) {
  if (all?.ratio == null) return null;
  const parts = PARTS.map(([kind, label]) => ({ kind, label, seconds: all[`${kind}_s`] }));
  const words = ({ label, seconds }) => `${label} ${seconds == null ? "not known" : span(seconds)}`;
  return h("section", { class: "panel", id: "goodput" },
    h("div", { class: "tools" },
      h("h2", {}, `Goodput ${(100 * all.ratio).toFixed(1)}%`),
      h("div", { class: "keys" }, parts.map((part) => h("span", {}, h("i", { class: part.kind }), words(part))))),
    h("div", { class: "split", role: "img", "aria-label": parts.map(words).join(", ") },
      parts.map(({ kind, seconds }) => h("i", { class: kind, style: `flex-grow: ${seconds ?? 0}` }))),
    facts([
      ["Queued", span(all.queued_s)],
      ["Last step", [all.step != null && `${number(all.step)}, at `, moment(all.step_at)]],
      ["Last checkpoint", all.checkpoint_step != null && `step ${number(all.checkpoint_step)}`],
    ]),
    all.losses.length > 0 && table([
      ["Lost to", (loss) => CAUSES[loss.cause] ?? loss.cause],
      ["Redone", (loss) => span(loss.redone_s), "figure"],
      ["Recovering", (loss) => span(loss.recovering_s), "figure"],
    ], all.losses));
}
