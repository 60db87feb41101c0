// The columns that every list of jobs shares.

import { jobButtons } from "./actions.js";
import { h } from "./dom.js";
import { between, clock, count, hasEnded, hostlist, jobLink, jobState, span, theirs } from "./words.js";

function age(job) {
  if (!job.since) return null;
  const time = span(between(job.since));
  const words = hasEnded(job) ? `ended ${time} ago` : job.state === "pending" ? `submitted ${time} ago` : `running ${time}`;
  return h("span", { title: clock(job.since) }, words);
}

function size({ node_count: nodes, gpus_per_node: gpus }) {
  if (gpus == null) return count(nodes, "node");
  return nodes === 1 ? count(gpus, "GPU") : `${count(nodes, "node")} × ${count(gpus, "GPU")}`;
}

export const IDENTITY = [
  ["Job", (job) => jobLink(job.id, job.label), "figure id"],
  ["Name", (job) => h("a", { href: `#/job/${job.id}`, tabindex: -1 }, theirs(job.name)), "name"],
  ["User", (job) => theirs(job.user), "short"],
  ["Account", (job) => theirs(job.account), "short minor"],
  ["State", jobState],
  ["Size", size, "figure minor"],
];

export const REASON = ["Reason", (job) => theirs(job.reason), "prose"];

/** A heading is an element, which only one table can have. */
export const liveColumns = () => [
  ...IDENTITY,
  ["Segment", (job) => job.segment, "figure minor"],
  ["Time", age],
  ["Nodes", (job) => hostlist(job.hostlist), "short minor"],
  REASON,
  [h("span", { class: "unseen" }, "Actions"), jobButtons, "buttons"],
];
