// One job: why it waits, what it asked for, where it runs, and its attempts.

import { facts, h, patch, table } from "./dom.js";
import { Output } from "./output.js";
import { between, chip, clock, count, jobLink, jobState, list, moment, number, printable, span, theirs } from "./words.js";

const LISTED_BLOCKERS = 30;

/** As a shell would need it written. */
const quoted = (word) => (/^[\w./=:,+@%-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

const code = (text) => text && h("code", {}, theirs(text));

function reason({ reason, why, state }) {
  const unlisted = why.blocking_jobs.length - LISTED_BLOCKERS;
  const blockers = list(why.blocking_jobs.slice(0, LISTED_BLOCKERS).map((id) => jobLink(id)));
  return reason && h("section", { class: "panel reason" },
    h("h2", {}, state === "pending" ? "Why it waits" : "Reason"),
    h("p", {}, theirs(reason)),
    facts([
      ["Starts by", moment(why.starts_by)],
      ["Promised", moment(why.promised_by)],
      ["Waits for", blockers.length > 0 && [blockers, unlisted > 0 && ` and ${number(unlisted)} more`]],
      ["Reserved", code(why.reserved_nodes)],
      ["Starts now with", why.would_start_with_segment && code(`--segment ${why.would_start_with_segment}`)],
    ]));
}

function request({ spec, user, array }) {
  const size = [
    count(spec.node_count, "node"),
    spec.segment && `in segments of ${spec.segment}`,
    spec.gpus_per_node != null && `with ${count(spec.gpus_per_node, "GPU")} each`,
  ];
  return h("section", { class: "panel" }, h("h2", {}, "Request"), facts([
    ["User", theirs(user)],
    ["Account", theirs(spec.account)],
    ["Partition", theirs(spec.partition)],
    ["Size", size.filter(Boolean).join(" ")],
    ["Constraint", code(spec.constraint)],
    ["GPU type", code(spec.gpu_type)],
    ["Tasks per node", spec.tasks_per_node > 1 && spec.tasks_per_node],
    ["Priority", spec.priority !== 0 && spec.priority],
    ["Array", array && [`task ${array.index} of `, jobLink(array.id), `, which has ${count(array.count, "task")}`]],
    ["Dependency", code(spec.dependency)],
    ["Command", code(spec.command.map(quoted).join(" "))],
    ["Folder", code(spec.chdir)],
    ["Image", code(spec.image)],
    ["Comment", theirs(spec.comment)],
  ]));
}

function times(job) {
  return h("section", { class: "panel" }, h("h2", {}, "Times"), facts([
    ["Submitted", moment(job.submitted_at)],
    ["Started", moment(job.started_at)],
    ["Ended", moment(job.ended_at)],
    ["Time limit", job.spec.time_limit_s ? span(job.spec.time_limit_s) : "none"],
    ["Lease ends", moment(job.lease_ends_at)],
    ["Exit status", job.exit_code],
  ]));
}

function placement(job) {
  if (job.placement.length === 0) return null;
  const isLive = !job.ended_at && job.state !== "pending";
  let next = 0;
  const rows = job.placement.map((row) => ({ ...row, first: next, last: (next += row.node_count) - 1 }));
  const racks = new Set(rows.map((row) => row.block)).size;
  return h("section", { class: "panel", id: "placement" },
    h("div", { class: "tools" },
      h("h2", {}, isLive ? "Placement" : "Last placement"),
      h("span", { class: "faint" }, `${count(next, "node")} in ${count(racks, "rack")}`),
      isLive && h("a", { href: `#/racks?find=job:${job.id}` }, "Show on the racks")),
    table([
      ["Segment", (row) => row.segment, "figure"],
      ["Rack", (row) => row.block],
      ["Nodes", (row) => code(row.hostlist), "prose"],
      ["Node ranks", (row) => (row.first === row.last ? row.first : `${row.first}–${row.last}`), "figure"],
      ["GPUs", (row) => row.gpus.join(","), "figure"],
      ["IMEX channel", (row) => row.imex_channel, "figure"],
    ], rows),
    facts([["Spares", code(job.spares)]]));
}

function cause({ first_failure: failure, preempted_by }) {
  if (preempted_by) return ["for job ", jobLink(preempted_by)];
  return failure && [
    failure.rank != null && `rank ${failure.rank} on `, `${failure.node}: `, theirs(failure.message),
    failure.last_lines && h("pre", {}, printable(failure.last_lines)),
  ];
}

function attempts(job) {
  return job.attempts.length > 0 && h("section", { class: "panel", id: "attempts" }, h("h2", {}, "Attempts"), table([
    ["Attempt", (one) => one.attempt, "figure"],
    ["Outcome", (one) => chip(one.outcome ?? job.state)],
    ["Started", (one) => one.started_at && clock(one.started_at)],
    ["Ran for", (one) => one.started_at && span(between(one.started_at, one.ended_at)), "figure"],
    ["Nodes", (one) => h("code", { title: one.hostlist }, one.hostlist), "name"],
    ["Cause", cause, "prose"],
  ], job.attempts.toReversed()));
}

export function open({ root, id, watch, title, signal }) {
  title(`Job ${id}`);
  const [head, rest, output] = [h("div"), h("div", { class: "stack" }), new Output(signal)];
  root.append(head, rest, output.element);
  watch(`job?${new URLSearchParams({ id })}`, (job) => {
    title(`${job.id} ${job.spec.name}`);
    patch(head, h("h1", {}, h("span", { class: "faint" }, `Job ${job.id}`), theirs(job.spec.name), jobState(job)));
    patch(rest, reason(job), h("div", { class: "pair" }, request(job), times(job)), placement(job), attempts(job));
    output.follow(job);
  });
}
