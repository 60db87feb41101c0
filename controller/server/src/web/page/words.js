// Numbers, times, states and other people's text, as the screens show them.

import { h } from "./dom.js";
import { now } from "./link.js";

const NUMBER = new Intl.NumberFormat("en");
const UNITS = [["d", 86400], ["h", 3600], ["m", 60], ["s", 1]];
const TONES = {
  running: "good", completed: "good", leader: "good", ready: "good", active: "good",
  preparing: "busy", stopping: "busy", learner: "busy",
  held: "warn", waiting: "warn", stalled: "warn", preempted: "warn", timed_out: "warn", candidate: "warn",
  suspect: "warn", draining: "warn", drained: "warn",
  failed: "bad", node_failed: "bad", aborted: "bad", unreachable: "bad", down: "bad",
};

export const number = (value) => NUMBER.format(value);

const short = (value) => number(Number(value.toPrecision(3)));

export const scaled = (base, units) => (value) => {
  const power = Math.max(0, units.findLastIndex((_, place) => value >= base ** place));
  return `${short(value / base ** power)} ${units[power]}`;
};

export const bytes = scaled(1024, ["B", "KiB", "MiB", "GiB", "TiB"]);

export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

/** Control characters are made visible, and none may turn the text around. */
export function printable(text) {
  return text.replace(/[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g, "\ufffd");
}

/** A task's output, without the escapes that colour it. */
export const uncoloured = (text) => text.replace(/\x1b\[[0-?]*[ -/]*[@-~]/g, "");

/** Text that a user chose. */
export const theirs = (text) => text && h("bdi", {}, printable(text));

export const code = (text) => text && h("code", {}, theirs(text));

/** The cluster's words, in which commands stand between backticks. */
export const message = (text) => text.split(/`([^`]+)`/).map((piece, place) => (place % 2 ? code(piece) : theirs(piece)));

/** As a shell would need it written. */
const quoted = (word) => (/^[\w./=:,+@%-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

export const command = (words) => code(words.map(quoted).join(" "));

/** The two largest units, as in `2h 5m`. */
export function span(seconds) {
  const whole = Math.max(0, Math.floor(seconds));
  const first = UNITS.findIndex(([, size]) => whole >= size);
  if (first < 0) return "0s";
  const [[unit, size], next] = UNITS.slice(first);
  const rest = next && Math.floor((whole % size) / next[1]);
  return `${Math.floor(whole / size)}${unit}${rest ? ` ${rest}${next[0]}` : ""}`;
}

/** The seconds from one RFC 3339 time to another, or to now. */
export const between = (from, to) => ((to ? Date.parse(to) : now()) - Date.parse(from)) / 1000;

/** In the browser's time zone. */
export const clock = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });

export const zone = () => Intl.DateTimeFormat().resolvedOptions().timeZone;

/** The time, and how far off it is. */
export function moment(time) {
  if (!time) return null;
  const age = between(time);
  return [clock(time), h("span", { class: "faint" }, age > -2 ? ` (${span(age)} ago)` : ` (in ${span(-age)})`)];
}

export const tone = (state) => TONES[state] ?? "";

export const chip = (state) => h("span", { class: `chip ${tone(state)}` }, state.replace("_", " "));

export const jobState = (job) => chip(job.stalled ? "stalled" : job.held && job.state === "pending" ? "held" : job.state);

export const hasEnded = (job) => ["completed", "failed", "cancelled", "timed_out"].includes(job.state);

/** A label is what the command line calls the job: `12`, or `12_3` for a task of an array. */
export const jobLink = (id, label = id) => h("a", { href: `#/job/${id}` }, label);

/** `job` has its label and name, if those are known. */
export const namedJob = (id, job) => h("a", { href: `#/job/${id}` }, h("small", {}, `#${job?.label ?? id} `), theirs(job?.name));

export const nodeLink = (name) => h("a", { href: `#/node/${encodeURIComponent(name)}` }, name);

/** A link if the hostlist is a single name. */
export const hostlist = (text) => text && h("code", { title: text }, /[[,]/.test(text) ? text : nodeLink(text));

export const list = (items) => items.map((item, place) => [place > 0 && ", ", item]);
