// The queue, or one user's part of it, a page at a time, with each job's reason.

import { controlJob } from "./actions.js";
import { caller } from "./caller.js";
import { choices, h, onButton, patch, searchBox, table } from "./dom.js";
import { liveColumns } from "./jobs.js";
import { number } from "./words.js";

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

export const open = (screen) => list(screen, "Queue", "");

export const openMine = (screen) => list(screen, "My jobs", caller.user);

function list({ root, settings, watch, remember, title, signal }, heading, user) {
  title(heading);
  let jobs = [];
  const view = { phase: settings.get("phase") ?? "", search: settings.get("search") ?? "", offset: Number(settings.get("offset")) || 0 };
  const change = (changes) => {
    if (signal.aborted) return;
    remember(Object.assign(view, { offset: 0 }, changes));
    watch(`queue?${new URLSearchParams({ ...view, user })}`, draw);
  };
  const placeholder = user ? "Find by name, account or id" : "Find by name, user, account or id";
  const search = searchBox({ value: view.search, placeholder }, (search) => change({ search }));
  const phases = h("div", { class: "choices", role: "group", "aria-label": "Jobs", click: onButton((phase) => change({ phase })) });
  const pages = h("div", { class: "pager", click: onButton((offset) => change({ offset: Number(offset) })) });
  const rows = h("div", { class: "rows", click: onButton((value) => controlJob(value, jobs)) });
  root.append(h("h1", { class: "unseen" }, heading),
    h("section", { class: "panel" }, h("div", { class: "tools" }, phases, search, pages), rows));

  function draw(found) {
    // The queue has shrunk from under this page.
    if (found.jobs.length === 0 && found.offset > 0) return change({});
    jobs = found.jobs;
    const all = [
      ["", "Unfinished", found.waiting + found.active],
      ["waiting", "Waiting", found.waiting],
      ["active", "Running", found.active],
      ["finished", "Finished", found.finished],
    ];
    // The counts are the whole cluster's.
    patch(phases, choices(all.map(([phase, words, size]) => [phase, [words, !user && h("small", {}, number(size))]]), view.phase));
    patch(pages, pager(found));
    const none = h("p", { class: "empty" }, view.search.trim() ? "No job matches." : user ? "You have no jobs here." : "There are no jobs here.");
    patch(rows, found.jobs.length ? table(liveColumns(), found.jobs) : none);
  }
  change(view.offset ? { offset: view.offset } : {});
}
