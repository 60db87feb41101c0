// What has happened to jobs, nodes and the cluster, the latest first, as it happens.

import { choices, h, onButton, patch, searchBox, table } from "./dom.js";
import { clock, hostlist, number, theirs, tone } from "./words.js";

const KEPT = 500;
const KINDS = [
  ["", "All"], ["job", "Jobs"], ["node", "Nodes"],
  ["node.suspect,node.down,node.trouble,node.repair,job.failed,job.timed_out,job.stalled", "Trouble"],
  ["reservation,config,topology,leader,controller,cluster", "Cluster"],
];

const isOfNode = (event) => event.kind.startsWith("node.");

function target(event) {
  if (event.job) return h("a", { href: `#/job/${event.job}` }, theirs(event.target));
  return isOfNode(event) ? hostlist(event.hostlist) : theirs(event.target);
}

export const eventTable = (events) => table([
  ["Time", (event) => h("span", { class: "faint" }, clock(event.at))],
  ["Event", (event) => h("span", { class: `chip ${event.kind === "node.trouble" ? "bad" : tone(event.kind.split(".")[1])}` }, event.kind)],
  ["About", target, "short"],
  ["User", (event) => theirs(event.user), "short minor"],
  ["Nodes", (event) => !isOfNode(event) && hostlist(event.hostlist), "short minor"],
  ["Detail", (event) => theirs(event.detail), "prose"],
], events);

/** The path to poll, and what to do with each answer. After the first, only what is new is asked for. */
export function feed(filter, draw) {
  let [events, after] = [[], ""];
  return {
    path: () => `events?${new URLSearchParams({ ...filter, after })}`,
    show(found, isNew) {
      if (found.behind) {
        after = "";
        return 0;
      }
      if (isNew) events = [...found.events.toReversed(), ...(after ? events : [])].slice(0, KEPT);
      after = found.cursor;
      draw(events);
    },
  };
}

export function open({ root, settings, watch, remember, title, signal }) {
  title("Events");
  const view = Object.fromEntries(["kinds", "nodes", "user", "job"].map((key) => [key, settings.get(key) ?? ""]));
  const kinds = h("div", { class: "choices", role: "group", "aria-label": "Kind", click: onButton((kinds) => change({ kinds })) });
  const box = (key, placeholder) => searchBox({ value: view[key], placeholder, class: "narrow" }, (text) => change({ [key]: text.trim() }));
  const paused = h("input", { type: "checkbox" });
  const rows = h("div", { class: "rows" });
  root.append(h("h1", { class: "unseen" }, "Events"), h("section", { class: "panel" },
    h("div", { class: "tools" }, kinds, box("nodes", "Nodes"), box("user", "User"), box("job", "Job or array"),
      h("label", {}, paused, " Pause")), rows));

  function change(changes) {
    if (signal.aborted) return;
    remember(Object.assign(view, changes));
    paused.checked = false;
    patch(kinds, choices(KINDS, view.kinds));
    patch(rows);
    const { path, show } = feed(view, (events) => {
      if (paused.checked) return;
      patch(rows, events.length === 0
        ? h("p", { class: "empty" }, "No event matches. New ones appear here as they happen.")
        : [eventTable(events), h("p", { class: "faint footnote" }, `The latest ${number(events.length)}. `, h("code", {}, "rackem events"), " prints all that are kept.")]);
    });
    watch(path, show);
  }
  change({});
}
