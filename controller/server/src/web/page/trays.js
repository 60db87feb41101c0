// What a tray looks like. Every kind but busy and free has a sign, so that none is told by colour alone.

import { colour } from "./colours.js";
import { facts, h } from "./dom.js";
import { between, namedJob, nodeLink, span, theirs } from "./words.js";

/** In the order of the legend. Those with `trouble` need attention, the lowest first. */
export const KINDS = {
  busy: { words: "Busy", sign: "" },
  free: { words: "Free", sign: "" },
  spare: { words: "Spare", sign: "S" },
  reserved: { words: "Set aside", sign: "~" },
  suspect: { words: "Suspect", sign: "!", trouble: 2 },
  draining: { words: "Draining", sign: "↓", trouble: 3 },
  drained: { words: "Drained", sign: "–", trouble: 4 },
  down: { words: "Down", sign: "×", trouble: 1 },
  absent: { words: "Not joined", sign: "?", trouble: 5 },
};

export function kind(tray) {
  if (tray.state !== "ready") return tray.state in KINDS ? tray.state : "suspect";
  if (tray.jobs) return tray.spare_for?.length === tray.jobs.length ? "spare" : "busy";
  return tray.reserved ? "reserved" : "free";
}

/** The part of the tray whose GPUs are taken, in equal bands for its jobs. */
export function fill(tray, byJob) {
  if (!tray.jobs) return "";
  const taken = tray.gpus ? Math.max(1 - tray.free_gpus / tray.gpus, 0.15) : 1;
  const colours = byJob ? tray.jobs.slice(0, 8).map(colour) : ["var(--busy)"];
  const bands = colours.map((one, place) => `${one} 0 ${Math.round((100 * taken * (place + 1)) / colours.length)}%`);
  return `linear-gradient(90deg, ${bands}, transparent 0)`;
}

export const sample = (of) => h("i", { class: `tray sample ${of}`, "data-sign": KINDS[of].sign, "aria-hidden": "true" });

export const swatch = (id) => h("i", { class: "swatch", style: `background: ${colour(id)}` });

/** `jobs` has the names of those that are active. */
export function card(tray, jobs) {
  const job = (id) => {
    const known = jobs.get(id);
    const notes = [known?.user, tray.spare_for?.includes(id) && "spare", known?.stalled && "stalled"];
    return h("li", {}, swatch(id), namedJob(id, known),
      h("span", { class: "faint" }, theirs(notes.filter(Boolean).join(", "))));
  };
  const reason = tray.state === "absent" ? "It is in the topology, and has never joined the cluster." : tray.reason;
  return [
    h("h2", {}, tray.state === "absent" ? tray.name : nodeLink(tray.name)),
    facts([
      ["State", [sample(tray.kind), KINDS[tray.kind].words, tray.since && ` for ${span(between(tray.since))}`]],
      ["Reason", theirs(reason)],
      ["Rack", tray.rack],
      ["GPUs", tray.state !== "absent" && `${tray.gpus - tray.free_gpus} of ${tray.gpus} in use`],
    ]),
    tray.jobs && h("ul", { class: "jobs" }, tray.jobs.map(job)),
  ];
}
