// What can be done to a job, a node and a share, and by whom.

import { actsFor, isOperator } from "./caller.js";
import { field, perform } from "./dialog.js";
import { h } from "./dom.js";
import { count, hasEnded, printable, theirs } from "./words.js";

const JOB_ACTIONS = {
  hold: { verb: "Hold", done: "Held", applies: (job) => job.state === "pending" && !job.held },
  release: {
    verb: "Release", done: "Released",
    applies: (job) => job.held && !hasEnded(job) && (isOperator() || [job.user, "the controller", "the restore"].includes(job.held_by)),
  },
  requeue: {
    verb: "Requeue", done: "Requeued", others: ", running and finished ones too",
    // Only a job's own screen knows whether it may be requeued.
    applies: (job) => job.spec?.requeues && !["pending", "stopping"].includes(job.state),
    warning: (job) => (hasEnded(job) ? "It goes back to the queue, and runs again." : "It is stopped and goes back to the queue. Work since its last checkpoint is lost."),
  },
  cancel: {
    verb: "Cancel", done: "Cancelled", others: ", running ones too",
    applies: (job) => !hasEnded(job),
    warning: (job) => (job.state === "pending" ? "It leaves the queue and loses its place." : "It is stopped. Work since its last checkpoint is lost."),
  },
};

/** Each button's value is its action and its job's id. */
export function jobButtons(job) {
  const button = ([action, { verb }]) =>
    h("button", { type: "button", class: action, value: `${action} ${job.id}`, "aria-label": `${verb} job ${job.label}` }, verb);
  return actsFor(job.user) && Object.entries(JOB_ACTIONS).filter(([, { applies }]) => applies(job)).map(button);
}

/** For a click on one of those buttons. */
export function controlJob(value, jobs) {
  const [action, id] = value.split(" ");
  const job = jobs.find((one) => one.id === Number(id));
  const { verb, done, warning, others } = JOB_ACTIONS[action];
  const wholeArray = job.array?.count > 1 && h("label", {},
    h("input", { type: "checkbox", name: "whole" }), ` ${verb} all ${count(job.array.count, "task")} of array ${job.array.id}`, others);
  const about = h("p", { class: "faint" }, theirs(job.name), " by ", theirs(job.user));
  perform({
    title: `${verb} job ${job.label}?`,
    content: (warning || wholeArray) && [about, warning && h("p", {}, warning(job)), wholeArray],
    verb: `${verb} job`,
    isDestructive: Boolean(warning),
    path: "control-job",
    request: ({ whole }) => ({ action, id: whole ? job.array.id : job.id, whole_array: Boolean(whole) }),
    done: ({ whole }) => (whole ? `${done} array ${job.array.id}.` : `${done} job ${job.label}.`),
  });
}

export function nodeButtons({ conditions }) {
  const button = (value, verb) => h("button", { type: "button", class: value, value }, verb);
  return isOperator() && [
    !conditions.some(({ kind }) => kind === "drain") && button("drain", "Drain"),
    conditions.length > 0 && button("resume", "Resume"),
  ];
}

export function controlNodes(action, name) {
  const nodes = field("Nodes, as a hostlist", { name: "nodes", value: name, maxlength: 4096 });
  const common = { path: "control-nodes", request: (values) => ({ action, ...values }) };
  if (action === "drain") {
    const reason = field("Reason, which every user can read", { name: "reason", maxlength: 1024, autofocus: true });
    const content = [h("p", {}, "Running jobs go on, and no new job starts there."), nodes, reason];
    return perform({ ...common, title: "Drain", content, verb: "Drain", isDestructive: true, done: (values) => `Drained ${printable(values.nodes)}.` });
  }
  const content = [h("p", {}, "This ends a drain or a back-off. A node under repair checks itself, and returns if it passes."), nodes];
  perform({ ...common, title: "Resume", content, verb: "Resume", done: (values) => `Resumed ${printable(values.nodes)}.` });
}

export function setShare({ account, share }, after) {
  perform({
    title: ["Share of ", theirs(account)],
    content: [
      h("p", {}, "Its weight among the budgets beside it. The next ", h("code", {}, "rackem config apply"), " replaces it."),
      field("A number, or “parent”", { name: "share", value: share, maxlength: 32, autofocus: true }),
    ],
    verb: "Set share",
    path: "set-share",
    request: (values) => ({ account, share: values.share }),
    done: (values) => printable(`The share of ${account} is now ${values.share}.`),
    after,
  });
}
