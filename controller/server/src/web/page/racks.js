// The first screen: totals, the racks, what needs attention, and the largest jobs.

import { assign } from "./colours.js";
import { choices, h, onButton, patch } from "./dom.js";
import { Floor } from "./floor.js";
import { KINDS, kind, sample, swatch } from "./trays.js";
import { count, namedJob, nodeLink, number, theirs } from "./words.js";

/** Up to so many trays, each is drawn with its name; up to the second, still large enough for a finger. */
const LARGE_TRAYS = 300;
const SMALL_TRAYS = 1_500;
const LISTED_TROUBLES = 100;
const LISTED_JOBS = 10;

/** Every word must match: `job:7` and `is:down` exactly, and any other as part of a name. */
function finder(search, jobs) {
  const words = search.toLowerCase().replace(/(^|\s)#(?=\d)/g, " job:").split(/\s+/).filter(Boolean);
  const tests = words.map((word) => {
    const [, key, value] = /^(job|is):(.*)$/.exec(word) ?? [];
    if (key === "is") return (tray) => tray.kind === value;
    // An array's id finds all of its tasks.
    const isJob = (text) => (id) => [String(id), jobs.get(id)?.label, jobs.get(id)?.label?.split("_")[0]].includes(text);
    if (key === "job") return (tray) => tray.jobs?.some(isJob(value));
    const has = (...texts) => texts.some((text) => text?.toLowerCase().includes(word));
    const named = new Set([...jobs.values()].filter((job) => has(job.name, job.user, job.account)).map((job) => job.id));
    return (tray) =>
      has(tray.name, tray.rack, tray.kind, tray.reason) || tray.jobs?.some((id) => named.has(id) || isJob(word)(id));
  });
  return (tray) => tests.every((test) => test(tray));
}

function totals({ racks, active, waiting }, trays, byKind) {
  const sum = (some, of) => some.reduce((total, tray) => total + of(tray), 0);
  const gpus = sum(trays, (tray) => tray.gpus);
  const used = sum(trays.filter((tray) => tray.jobs && tray.kind !== "down"), (tray) => tray.gpus - tray.free_gpus);
  const whole = racks.filter((rack) => rack.trays.every((tray) => tray.kind === "free")).length;
  const troubled = trays.filter((tray) => KINDS[tray.kind].trouble).length;
  const tile = (figure, words, detail, { href, below } = {}) =>
    h(href ? "a" : "div", { class: "panel", href }, h("span", {}, words), h("b", {}, figure), h("span", {}, detail),
      below && h("span", { class: "below" }, below));
  const tally = (of) => number(byKind.get(of)?.length ?? 0);
  return [
    tile(`${gpus ? Math.floor((100 * used) / gpus) : 0}%`, "GPUs in use", `${number(used)} of ${number(gpus)}`),
    tile(tally("free"), "Free trays", `and ${tally("reserved")} set aside`, { below: `${count(whole, "whole rack")} free` }),
    tile(number(troubled), "Out of service", `of ${count(trays.length, "tray")}`),
    tile(number(active), "Running", active === 1 ? "job" : "jobs", { href: "#/queue?phase=active" }),
    tile(number(waiting), "Waiting", waiting === 1 ? "job" : "jobs", { href: "#/queue?phase=waiting" }),
  ];
}

/** A rack's trays with the same trouble share an entry. */
function troubles(trays, jobs) {
  const troubled = trays.filter((tray) => KINDS[tray.kind].trouble);
  troubled.sort((a, b) => KINDS[a.kind].trouble - KINDS[b.kind].trouble);
  const groups = Map.groupBy(troubled, (tray) => [tray.rack, tray.kind, tray.reason].join());
  const stalled = [...jobs.values()].filter((job) => job.stalled);
  const ofJob = (job) => h("li", {}, swatch(job.id), h("div", {}, namedJob(job.id, job), h("p", {}, "Stalled")));
  const ofTrays = ([first, ...rest]) => h("li", {}, sample(first.kind), h("div", {},
    first.kind === "absent" ? first.name : nodeLink(first.name),
    rest.length > 0 && ` and ${number(rest.length)} more`, " · ",
    h("button", { type: "button", class: "link", value: first.name, "aria-label": `Show ${first.name} on the racks` }, "show"),
    h("p", {}, KINDS[first.kind].words, first.reason && [": ", theirs(first.reason)])));
  const entries = [...stalled.slice(0, LISTED_TROUBLES).map(ofJob), ...[...groups.values()].slice(0, LISTED_TROUBLES).map(ofTrays)];
  const unlisted = stalled.length + groups.size - entries.length;
  if (entries.length === 0) return h("p", { class: "faint" }, "Every tray is in service, and no job has stalled.");
  return h("ul", { class: "troubles" }, entries, unlisted > 0 && h("li", { class: "faint" }, `${number(unlisted)} more`));
}

/** In GPUs, if the job has only a part of its trays. */
function extent({ id, gpus_per_node: gpus }, size, trays) {
  const isPart = gpus != null && trays.some((tray) => gpus < tray.gpus && tray.jobs?.includes(id));
  return isPart ? count(gpus * size, "GPU") : count(size, "tray");
}

function largest(sizes, jobs, trays) {
  const top = [...sizes].filter(([id]) => jobs.has(id)).sort((a, b) => b[1] - a[1] || a[0] - b[0]).slice(0, LISTED_JOBS);
  const entry = ([id, size]) => h("li", {}, swatch(id), namedJob(id, jobs.get(id)),
    h("span", { class: "faint" }, theirs(jobs.get(id).user)),
    h("button", { type: "button", class: "link", value: `job:${jobs.get(id).label ?? id}`, title: "Show its trays" }, extent(jobs.get(id), size, trays)));
  return top.length ? h("ul", { class: "jobs" }, top.map(entry)) : h("p", { class: "faint" }, "No job is running.");
}

export function open({ root, settings, watch, remember, title, signal }) {
  title("Racks");
  const view = { find: settings.get("find") ?? "", colour: settings.get("colour"), size: settings.get("size") };
  const change = (changes) => {
    remember(Object.assign(view, changes));
    search.value = view.find;
    paint();
  };
  const toggle = onButton((find) => change({ find: view.find === find ? "" : find }));
  const floor = new Floor(signal);
  const search = h("input", {
    type: "search", value: view.find, placeholder: "Find a tray, job, user or account", "aria-label": "Find",
    input: () => change({ find: search.value }),
  });
  const group = (label, key) =>
    h("div", { class: "choices", role: "group", "aria-label": label, click: onButton((value) => change({ [key]: value })) });
  const [colours, sizes] = [group("Colour", "colour"), group("Size", "size")];
  const [tiles, matches] = [h("div", { class: "tiles" }), h("span", { class: "faint", role: "status" })];
  const legend = h("div", { class: "legend", click: toggle });
  const [attention, biggest] = [h("div", { click: onButton((name) => floor.goTo(name)) }), h("div", { click: toggle })];
  const none = h("p", { class: "empty" }, "No node has joined the cluster yet.");
  const parts = [
    h("h1", { class: "unseen" }, "Racks"),
    tiles,
    h("div", { class: "columns" },
      h("section", { class: "panel" }, h("div", { class: "tools" }, search, matches, colours, sizes), legend, floor.element, none),
      h("aside", {},
        h("section", { class: "panel attention" }, h("h2", {}, "Needs attention"), attention),
        h("section", { class: "panel" }, h("h2", {}, "Largest jobs"), biggest))),
  ];
  let racks, trays, jobs, byKind;

  function paint() {
    const [byJob, lit] = [view.colour !== "health", finder(view.find, jobs)];
    const isLarge = view.size ? view.size === "large" : trays.length <= LARGE_TRAYS;
    floor.draw(racks, jobs, { size: isLarge ? "large" : trays.length <= SMALL_TRAYS ? "small" : "tiny", byJob, lit });
    patch(colours, choices([["job", "By job"], ["health", "By health"]], byJob ? "job" : "health"));
    patch(sizes, choices([["large", "Large"], ["small", "Small"]], isLarge ? "large" : "small"));
    patch(matches, view.find.trim() && count(trays.filter(lit).length, "tray"));
    const entry = (of) => [`is:${of}`, [sample(of), KINDS[of].words, h("b", {}, number(byKind.get(of).length))]];
    patch(legend, choices(Object.keys(KINDS).filter((of) => byKind.has(of)).map(entry), view.find));
  }

  watch("racks", (found, isNew) => {
    if (!isNew) return floor.showCard();
    if (!racks) root.append(...parts);
    racks = found.racks;
    trays = racks.flatMap((rack) => rack.trays.map((tray) => Object.assign(tray, { rack: rack.name, kind: kind(tray) })));
    jobs = new Map(found.jobs.map((job) => [job.id, job]));
    byKind = Map.groupBy(trays, (tray) => tray.kind);
    const spread = new Map();
    trays.forEach((tray) => tray.jobs?.forEach((id) => spread.set(id, (spread.get(id) ?? 0) + 1)));
    assign(spread);
    none.hidden = trays.length > 0;
    patch(tiles, totals(found, trays, byKind));
    patch(attention, troubles(trays, jobs));
    patch(biggest, largest(spread, jobs, trays));
    paint();
  });
}
