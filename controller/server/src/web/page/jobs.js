// The columns that every list of jobs shares.

import { jobButtons } from "./actions.js";
import { h } from "./dom.js";
import { between, clock, hasEnded, jobLink, jobState, number, span, theirs } from "./words.js";

function age(job) {
  if (!job.since) return null;
  return h("span", { title: clock(job.since) }, span(between(job.since)), hasEnded(job) && " ago");
}

export const IDENTITY = [
  ["Job", (job) => jobLink(job.id, job.label), "figure id"],
  ["Name", (job) => h("a", { href: `#/job/${job.id}`, tabindex: -1 }, theirs(job.name)), "name"],
  ["User", (job) => theirs(job.user), "short"],
  ["Account", (job) => theirs(job.account), "short minor"],
  ["State", jobState],
  ["Nodes", (job) => number(job.node_count), "figure minor"],
];

export const REASON = ["Reason", (job) => theirs(job.reason), "prose"];

/** A heading is an element, which only one table can have. */
export const liveColumns = () => [
  ...IDENTITY,
  ["Segment", (job) => job.segment, "figure minor"],
  ["Time", age, "figure"],
  REASON,
  [h("span", { class: "unseen" }, "Actions"), jobButtons, "buttons"],
];
