// The end of one task's output, followed while its attempt lasts, or the lines that a search finds in it.

import { h, patch, searchBox } from "./dom.js";
import { Refusal, poll } from "./link.js";
import { matches } from "./matches.js";
import { printable, theirs, uncoloured } from "./words.js";

const FOLLOW_MS = 2_000;

/** Roughly as a terminal would leave it: no colours, and only the last state of a progress bar. */
function plain(text) {
  const lastState = (line) => line.split("\r").findLast(Boolean) ?? "";
  return printable(uncoloured(text).split("\n").map(lastState).join("\n"));
}

export class Output {
  #job;
  #signal;
  #reading = new AbortController();
  /** What is being read, and whether it can still grow. */
  #source;
  /** Null follows the latest. */
  #attempt = null;
  #attempts = h("select", { change: () => this.#pick() });
  #role = h("select", { id: "role", change: () => this.#offerRanks() });
  #roleField = h("label", {}, "Role", this.#role);
  #rank = h("input", { type: "number", min: 0, required: true, change: () => this.#read() });
  #ranks = h("span", { class: "faint" });
  /** A search reads megabytes, so it is made once, and again only on Enter. */
  #find = "";
  #search = searchBox({ placeholder: "Search this task's output", keydown: (event) => event.key === "Enter" && this.#seek() },
    (text) => text !== this.#find && this.#seek());
  #matches = h("div", { id: "matches" });
  #tools = h("div", { class: "fields" },
    h("label", {}, "Attempt", this.#attempts), this.#roleField, h("label", {}, "Rank", this.#rank), this.#ranks, this.#search);
  #note = h("p", { class: "faint" });
  #streams = { stdout: h("pre", { tabindex: 0, "aria-label": "Output" }), stderr: h("pre", { tabindex: 0, "aria-label": "Standard error" }) };
  #errors = h("h3", {}, "Standard error");
  element = h("section", { class: "panel", id: "output", hidden: true },
    h("div", { class: "tools" }, h("h2", {}, "Output"), this.#tools),
    this.#note, this.#matches, this.#streams.stdout, this.#errors, this.#streams.stderr);

  constructor(signal) {
    this.#signal = signal;
  }

  /** Takes the job's latest facts. */
  follow(job) {
    this.element.hidden = job.attempts.length === 0;
    if (this.element.hidden) return;
    if (!this.#job) {
      // The roles of a batch job have no output of their own.
      const [roles, failure] = [job.spec.kind === "tasks" ? job.spec.roles : [], job.attempts.at(-1).first_failure];
      this.#roleField.hidden = roles.length === 0;
      patch(this.#role, roles.map(({ name }) => h("option", { value: name, selected: name === failure?.role }, printable(name))));
      this.#rank.value = failure?.rank ?? 0;
    }
    this.#job = job;
    patch(this.#attempts, job.attempts.map(({ attempt }) => h("option", { value: attempt }, attempt)));
    this.#attempts.value = this.#attempt ?? job.attempt;
    this.#offerRanks();
  }

  #offerRanks() {
    const { spec } = this.#job;
    const ranks = spec.kind === "tasks" ? (spec.roles.find(({ name }) => name === this.#role.value) ?? spec).ranks : 1;
    if (this.#rank.max !== `${ranks - 1}` && this.#rank.valueAsNumber >= ranks) this.#rank.value = 0;
    this.#rank.max = ranks - 1;
    patch(this.#ranks, ranks > 1 && `of 0–${ranks - 1}`);
    this.#read();
  }

  #pick() {
    const chosen = Number(this.#attempts.value);
    this.#attempt = chosen === this.#job.attempt ? null : chosen;
    this.#read();
  }

  #seek() {
    [this.#find, this.#source] = [this.#search.value, null];
    this.#read();
  }

  #read() {
    const attempt = this.#job.attempts.find((one) => one.attempt === Number(this.#attempts.value));
    if (!attempt || !this.#rank.validity.valid) return;
    const wanted = { id: this.#job.id, attempt: attempt.attempt, role: this.#role.value, rank: this.#rank.valueAsNumber };
    const find = this.#find;
    const path = find ? `matches?${new URLSearchParams({ ...wanted, find })}` : `output?${new URLSearchParams(wanted)}`;
    const source = { path, isLive: !attempt.ended_at };
    if (source.path === this.#source?.path && source.isLive === this.#source.isLive) return;
    if (source.path !== this.#source?.path) this.#clear(find ? "Searching" : "Loading");
    this.#source = source;
    this.#reading.abort();
    this.#reading = new AbortController();
    const show = (found) => {
      if (find) {
        patch(this.#note, source.isLive && "The task is still writing. Press Enter to search again.");
        patch(this.#matches, matches(found, find));
        return Infinity;
      }
      const isShown = this.#show(found, wanted);
      return source.isLive || !isShown || found.gaps.length > 0 ? null : Infinity;
    };
    const signal = AbortSignal.any([this.#signal, this.#reading.signal]);
    poll(source.path, { show, fail: (error) => this.#fail(error), every: FOLLOW_MS, signal });
  }

  #clear(...note) {
    patch(this.#note, note);
    patch(this.#matches);
    for (const element of [...Object.values(this.#streams), this.#errors]) element.hidden = true;
  }

  #fail(error) {
    if (!(error instanceof Refusal) || error.status === 429) return patch(this.#note, `Not live: ${error.message}.`);
    this.#tools.hidden = error.status === 403;
    this.#clear(error.status === 403 && "Only a job's owner and operators may read its output: ", theirs(error.message), ".");
    return Infinity;
  }

  /** Leaves alone a stream that is scrolled back or has a selection, since its beginning moves. Says if none was. */
  #show(found, { attempt, role, rank }) {
    let isShown = true;
    for (const [name, element] of Object.entries(this.#streams)) {
      const text = plain(found[name].text);
      const atEnd = element.hidden || element.scrollHeight - element.scrollTop - element.clientHeight < 20;
      const isSelected = !getSelection().isCollapsed && element.contains(getSelection().anchorNode);
      if (element.hidden || (atEnd && !isSelected)) {
        element.hidden = text === "";
        patch(element, text);
        element.scrollTop = element.scrollHeight;
      } else if (element.textContent !== text) isShown = false;
    }
    this.#errors.hidden = this.#streams.stderr.hidden;
    const command = h("code", {}, `rackem logs ${this.#job.label} --attempt ${attempt}${role && ` --role ${role}`} --rank ${rank}`);
    patch(this.#note,
      found.gaps.map((gap) => [theirs(gap), ". "]),
      !isShown && "Paused while you read: scroll to the end to go on. ",
      (found.stdout.cut || found.stderr.cut) && ["Earlier output is not shown; ", command, " prints all."],
      !found.stdout.text && !found.stderr.text && found.gaps.length === 0 && "This task has written nothing.");
    return isShown;
  }
}
