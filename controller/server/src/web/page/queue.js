// The queue, a page at a time, with each job's reason.

import { choices, h, onButton, patch, table } from "./dom.js";
import { between, clock, jobLink, jobState, number, span, theirs } from "./words.js";

const TYPING_MS = 200;
const ENDED = ["completed", "failed", "cancelled", "timed_out"];

function age(job) {
  if (!job.since) return null;
  return h("span", { title: clock(job.since) }, span(between(job.since)), ENDED.includes(job.state) && " ago");
}

const COLUMNS = [
  ["Job", (job) => jobLink(job.id), "figure id"],
  ["Name", (job) => h("a", { href: `#/job/${job.id}`, tabindex: -1 }, theirs(job.name)), "name"],
  ["User", (job) => theirs(job.user), "short"],
  ["Account", (job) => theirs(job.account), "short minor"],
  ["State", jobState],
  ["Nodes", (job) => number(job.node_count), "figure minor"],
  ["Segment", (job) => job.segment, "figure minor"],
  ["Time", age, "figure"],
  ["Reason", (job) => theirs(job.reason), "prose"],
];

function pager({ jobs, offset, page_size, matching, partial }) {
  const last = Math.floor(Math.max(matching - 1, 0) / page_size) * page_size;
  const button = (words, to, isOff) => h("button", { type: "button", value: to, disabled: isOff }, words);
  const atEnd = offset + jobs.length >= matching;
  return [
    h("span", { class: "faint" }, jobs.length > 0 && `${number(offset + 1)}–${number(offset + jobs.length)} of ${number(matching)}`,
      partial && ". Only the oldest waiting jobs are looked at."),
    matching > page_size && [
      button("First", 0, offset === 0),
      button("Previous", Math.max(offset - page_size, 0), offset === 0),
      button("Next", offset + jobs.length, atEnd),
      button("Last", last, atEnd),
    ],
  ];
}

export function open({ root, settings, watch, remember, title, signal }) {
  title("Queue");
  const view = { phase: settings.get("phase") ?? "", search: settings.get("search") ?? "", offset: Number(settings.get("offset")) || 0 };
  const change = (changes) => {
    if (signal.aborted) return;
    remember(Object.assign(view, { offset: 0 }, changes));
    watch(`queue?${new URLSearchParams(view)}`, draw);
  };
  let typing;
  const search = h("input", {
    type: "search", value: view.search, placeholder: "Find by name, user, account or id", "aria-label": "Find", maxlength: 256,
    input: () => {
      clearTimeout(typing);
      typing = setTimeout(() => change({ search: search.value }), TYPING_MS);
    },
  });
  const phases = h("div", { class: "choices", role: "group", "aria-label": "Jobs", click: onButton((phase) => change({ phase })) });
  const pages = h("div", { class: "pager", click: onButton((offset) => change({ offset: Number(offset) })) });
  const rows = h("div");
  root.append(h("h1", { class: "unseen" }, "Queue"),
    h("section", { class: "panel" }, h("div", { class: "tools" }, phases, search, pages), rows));

  function draw(found) {
    // The queue has shrunk from under this page.
    if (found.jobs.length === 0 && found.offset > 0) return change({});
    const all = [
      ["", "Unfinished", found.waiting + found.active],
      ["waiting", "Waiting", found.waiting],
      ["active", "Running", found.active],
      ["finished", "Finished", found.finished],
    ];
    patch(phases, choices(all.map(([phase, words, size]) => [phase, [words, h("small", {}, number(size))]]), view.phase));
    patch(pages, pager(found));
    const none = h("p", { class: "empty" }, view.search.trim() ? "No job matches." : "There are no jobs here.");
    patch(rows, found.jobs.length ? table(COLUMNS, found.jobs) : none);
  }
  change(view.offset ? { offset: view.offset } : {});
}
