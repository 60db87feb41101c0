// Every finished job that is kept, the latest first, a page at a time.

import { caller } from "./caller.js";
import { choices, h, onButton, patch, searchBox, table } from "./dom.js";
import { IDENTITY, REASON } from "./jobs.js";
import { between, clock, count, span } from "./words.js";

const EVERY_MS = 10_000;
const STATES = [["", "All"], ["completed", "Completed"], ["failed", "Failed"], ["cancelled", "Cancelled"], ["timed_out", "Timed out"]];

const COLUMNS = [
  ...IDENTITY,
  ["Ended", (job) => clock(job.since)],
  ["Ran for", (job) => job.started_at && span(between(job.started_at, job.since)), "figure minor"],
  ["Exit", (job) => job.started_at && job.exit_code, "figure minor"],
  REASON,
];

/** The end of a day such as 2027-01-31 in the browser's time zone, in Unix seconds. */
const endOf = (day) => Math.min(Math.max(new Date(`${day}T24:00`) / 1000, 1), 2 ** 32 - 1) || "";

export function open({ root, settings, watch, remember, title, signal }) {
  title("History");
  const view = Object.fromEntries(["state", "search", "mine", "until"].map((key) => [key, settings.get(key) ?? ""]));
  /** The token of each page from the second to this one. */
  let trail = [];
  let latest;

  function turn(to) {
    if (signal.aborted) return;
    [trail, latest] = [to, null];
    const { state, search, mine, until } = view;
    const query = { state, search, user: mine && caller.user, before_s: until && endOf(until), page: trail.at(-1) ?? "" };
    watch(`history?${new URLSearchParams(query)}`, draw, EVERY_MS);
  }
  const change = (changes) => {
    if (signal.aborted) return;
    remember(Object.assign(view, changes));
    turn([]);
  };
  const move = (way) => latest && turn({ latest: [], newer: trail.slice(0, -1), older: [...trail, latest.next_page] }[way]);
  const states = h("div", { class: "choices", role: "group", "aria-label": "State", click: onButton((state) => change({ state })) });
  const search = searchBox({ value: view.search, placeholder: "Find by name, user, account or id" }, (search) => change({ search }));
  const mine = h("input", { type: "checkbox", checked: Boolean(view.mine), change: () => change({ mine: mine.checked ? "yes" : "" }) });
  const until = h("input", { type: "date", value: view.until, change: () => change({ until: until.value }) });
  const [pages, rows] = [h("div", { class: "pager", click: onButton(move) }), h("div", { class: "rows" })];
  root.append(h("h1", { class: "unseen" }, "History"), h("section", { class: "panel" },
    h("div", { class: "tools" }, states, search, h("label", {}, "Ended on or before ", until), h("label", {}, mine, " Only mine"), pages), rows));

  function draw(found) {
    latest = found;
    const button = (value, words, isOff) => h("button", { type: "button", value, disabled: isOff }, words);
    patch(states, choices(STATES, view.state));
    patch(pages, h("span", { class: "faint" }, found.jobs.length > 0 && count(found.jobs.length, "job")),
      (trail.length > 0 || found.next_page !== "") && [
        button("latest", "Latest", trail.length === 0), button("newer", "Newer", trail.length === 0), button("older", "Older", !found.next_page),
      ]);
    const isFiltered = Object.values(view).some(Boolean);
    const none = trail.length > 0 ? "No older job matches." : isFiltered ? "No job matches." : "No job has finished yet.";
    const reach = found.next_page && `Searched back to ${clock(found.searched_back_to)}. “Older” goes on from there.`;
    patch(rows, found.jobs.length > 0
      ? [table(COLUMNS, found.jobs), reach && h("p", { class: "faint footnote" }, reach)]
      : h("p", { class: "empty" }, reach ? `No match so far. ${reach}` : none));
    // Only the first page grows.
    return trail.length > 0 && !found.stale ? Infinity : null;
  }
  turn([]);
}
