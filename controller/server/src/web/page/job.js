// One job: why it waits, what it asked for, where it runs, and its attempts.

import { facts, h, patch, table } from "./dom.js";
import { parts, placement, roles, sizeRange } from "./gang.js";
import { goodput } from "./goodput.js";
import { Output } from "./output.js";
import { sizes } from "./sizes.js";
import { usage } from "./usage.js";
import { between, chip, clock, code, command, count, jobLink, jobState, list, moment, number, printable, span, theirs } from "./words.js";

const LISTED_BLOCKERS = 30;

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

const RESIZES = { live: "live, a segment at a time", restart: "by a new attempt" };

function request({ spec, user, array }) {
  const size = [
    spec.max_nodes ? `${sizeRange(spec)} nodes` : count(spec.node_count, "node"),
    spec.roles.length > 0 && `in ${count(spec.roles.length, "role")}`,
    spec.segment && `in segments of ${spec.segment}`,
    spec.gpus_per_node != null && `with ${count(spec.gpus_per_node, "GPU")} each`,
  ];
  return h("section", { class: "panel" }, h("h2", {}, "Request"), facts([
    ["User", theirs(user)],
    ["Account", theirs(spec.account)],
    ["Partition", theirs(spec.partition)],
    ["Size", size.filter(Boolean).join(" ")],
    ["Resizes", RESIZES[spec.resize]],
    ["A fault restarts", spec.restart && `only its ${spec.restart}`],
    ["Constraint", code(spec.constraint)],
    ["GPU type", code(spec.gpu_type)],
    ["Tasks per node", spec.roles.length === 0 && spec.tasks_per_node > 1 && spec.tasks_per_node],
    ["Priority", spec.priority !== 0 && spec.priority],
    ["Array", array && [`task ${array.index} of `, jobLink(array.id), `, which has ${count(array.count, "task")}`]],
    ["Dependency", code(spec.dependency)],
    ["Command", command(spec.command)],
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

function cause({ first_failure: failure, preempted_by, resized }) {
  if (resized) return theirs(resized);
  if (preempted_by) return ["for job ", jobLink(preempted_by)];
  return failure && [
    failure.rank != null && [`rank ${failure.rank}`, failure.role && [" of ", theirs(failure.role)], " on "], `${failure.node}: `, theirs(failure.message),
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
    patch(rest, reason(job), h("div", { class: "pair" }, request(job), times(job)),
      usage(job), goodput(job), roles(job), sizes(job), placement(job), parts(job), attempts(job));
    output.follow(job);
  });
}
