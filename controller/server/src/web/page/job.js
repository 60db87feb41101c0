// One job: why it waits, what it asked for, where it runs, and its attempts.

import { controlJob, jobButtons } from "./actions.js";
import { facts, h, onButton, patch, table } from "./dom.js";
import { parts, placement, roles, sizeRange } from "./gang.js";
import { goodput } from "./goodput.js";
import { Output } from "./output.js";
import { sizes } from "./sizes.js";
import { usage } from "./usage.js";
import { between, chip, clock, code, command, count, hostlist, jobLink, jobState, list, moment, number, printable, span, theirs } from "./words.js";

const aside = (words) => h("span", { class: "faint" }, ` · ${words}`);

function reason({ reason, why, state, labels }) {
  const unlisted = why.unlisted_blockers;
  const blockers = list(why.blocking_jobs.map((id) => jobLink(id, labels[id])));
  return reason && h("section", { class: "panel reason" },
    h("h2", {}, state === "pending" ? "Why it waits" : "Reason"),
    h("p", {}, theirs(reason)),
    facts([
      ["Starts by", why.starts_by && [moment(why.starts_by), aside("an estimate, which can move")]],
      ["Promised by", why.promised_by && [moment(why.promised_by), aside("the latest start")]],
      ["Waits for", blockers.length > 0 && [blockers, unlisted > 0 && ` and ${number(unlisted)} more`]],
      ["Kept for it", hostlist(why.reserved_nodes)],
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
    ["Array", array && [`task ${array.index} of `, h("a", { href: `#/queue?search=${array.id}` }, `array ${array.id}`), `, which has ${count(array.count, "task")}`]],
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
    ["Exit status", job.started_at && job.exit_code],
  ]));
}

function cause({ first_failure: failure, preempted_by, resized }, labels) {
  if (resized) return theirs(resized);
  if (preempted_by) return ["for job ", jobLink(preempted_by, labels[preempted_by])];
  return failure && [
    failure.rank != null && [`rank ${failure.rank}`, failure.role && [" of ", theirs(failure.role)], " on "], hostlist(failure.node), ": ", theirs(failure.message),
    failure.last_lines && h("pre", {}, printable(failure.last_lines)),
  ];
}

function attempts(job) {
  return job.attempts.length > 0 && h("section", { class: "panel", id: "attempts" }, h("h2", {}, "Attempts"), table([
    ["Attempt", (one) => one.attempt, "figure"],
    ["Outcome", (one) => chip(one.outcome ?? job.state)],
    ["Started", (one) => one.started_at && clock(one.started_at)],
    ["Ran for", (one) => one.started_at && span(between(one.started_at, one.ended_at)), "figure"],
    ["Nodes", (one) => hostlist(one.hostlist), "name"],
    ["Cause", (one) => cause(one, job.labels), "prose"],
  ], job.attempts.toReversed()));
}

export function open({ root, id, watch, title, signal }) {
  title(`Job ${id}`);
  let latest;
  const press = (value) => (value === "output" ? output.element.scrollIntoView() : controlJob(value, [latest]));
  const head = h("div", { class: "head", click: onButton(press) });
  const [top, rest, output] = [h("div", { class: "stack" }), h("div", { class: "stack" }), new Output(signal)];
  root.append(head, top, output.element, rest);
  // A label such as 12_3 takes several calls to look up, so that is done once.
  watch(() => `job?${new URLSearchParams({ id: latest?.id ?? id })}`, (job) => {
    latest = { ...job, name: job.spec.name };
    title(`${job.label} ${job.spec.name}`);
    patch(head, h("h1", {}, h("span", { class: "faint" }, `Job ${job.label}`), theirs(job.spec.name), jobState(job)),
      h("div", { class: "actions" },
        job.attempts.length > 0 && h("button", { type: "button", class: "link", value: "output" }, "Output"),
        h("a", { href: `#/events?job=${job.label}` }, "Events"), jobButtons(job)));
    patch(top, reason(job), h("div", { class: "pair" }, request(job), times(job)));
    patch(rest, usage(job), goodput(job), roles(job), sizes(job), placement(job), parts(job), attempts(job));
    output.follow(job);
  });
}
