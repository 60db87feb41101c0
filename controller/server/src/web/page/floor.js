// The picture of the racks. It has an element for each of thousands of trays, so it repaints only those that change.

import { h, patch } from "./dom.js";
import { KINDS, card, fill } from "./trays.js";
import { printable } from "./words.js";

/** `t07` for `r1t07`, if all of the rack's names begin with `r1t`. */
function shortener(trays) {
  const stem = trays[0].name.replace(/[a-z]?\d+$/i, "");
  return trays.every((tray) => tray.name.startsWith(stem)) ? (name) => name.slice(stem.length) : (name) => name;
}

/** Of a rack that is drawn small, in columns. */
const rows = (trays) => Math.max(Math.min(trays, 6), Math.ceil(Math.sqrt(trays)));

export class Floor {
  /** By the tray's name: its element, its latest facts, how it was last painted, and its place. */
  #cells = new Map();
  #racks = [];
  #tallies = [];
  #jobs = new Map();
  #layout;
  #isLarge;
  #chosen;
  #hovered;
  #outlined = [];
  #card = h("div", { class: "card panel", hidden: true });
  #grid = h("div", { role: "listbox", tabindex: 0, "aria-label": "Trays. The arrow keys move, Enter opens the job, and N opens the node." });
  element = h("div", { class: "floor" }, this.#grid, this.#card);

  constructor(signal) {
    const under = (event) => event.target.closest("[role=option]")?.dataset.name;
    const listen = (name, listener) => this.#grid.addEventListener(name, listener);
    listen("mouseover", (event) => this.#hover(under(event)));
    listen("mouseleave", () => this.#hover(null));
    listen("click", (event) => this.#choose(under(event)));
    listen("dblclick", (event) => this.#open(under(event)));
    listen("focus", () => this.#grid.matches(":focus-visible") && !this.#chosen && this.goTo(this.#racks[0]?.trays[0].name));
    listen("keydown", (event) => this.#press(event));
    this.element.addEventListener("keydown", (event) => event.key === "Escape" && this.#choose(null));
    const leave = (event) => this.#chosen && !this.element.contains(event.target) && this.#choose(null);
    for (const name of ["pointerdown", "focusin"]) addEventListener(name, leave, { signal });
  }

  /** `size` is large, small or tiny. Trays that are not `lit` fade. */
  draw(racks, jobs, { size, byJob, lit }) {
    [this.#racks, this.#jobs, this.#isLarge] = [racks, jobs, size === "large"];
    this.#grid.className = `${size} ${byJob ? "by-job" : "by-health"} ${racks.length <= 4 ? "few" : ""}`;
    const layout = size + racks.map((rack) => `${rack.name} ${rack.trays.map((tray) => tray.name)}`).join();
    if (layout !== this.#layout) this.#build();
    this.#layout = layout;
    racks.forEach((rack, place) => {
      rack.trays.forEach((tray) => this.#paint(tray, byJob, lit(tray)));
      if (this.#isLarge) patch(this.#tallies[place], `${rack.trays.filter((tray) => tray.kind === "free").length} free`);
    });
    this.showCard();
  }

  #build() {
    this.#cells.clear();
    this.#tallies = this.#racks.map(() => h("span", { class: "faint" }));
    const rack = ({ name, trays }, row) => {
      const short = shortener(trays);
      const cells = trays.map((tray, slot) => {
        const parts = this.#isLarge && [h("span", {}, short(tray.name)), h("bdi")];
        const element = h("div", { id: `tray-${tray.name}`, role: "option", "data-name": tray.name }, parts);
        this.#cells.set(tray.name, { element, row, slot });
        return element;
      });
      return h("div", { class: "rack", role: "group", "aria-label": name },
        h("div", { class: "label", title: name }, h("b", {}, name), this.#tallies[row]),
        h("div", { class: "slots", style: `--rows: ${rows(trays.length)}` }, cells));
    };
    this.#grid.replaceChildren(...this.#racks.map(rack));
  }

  #paint(tray, byJob, isLit) {
    const cell = this.#cells.get(tray.name);
    const { words, sign, trouble } = KINDS[tray.kind];
    const [first, ...others] = tray.jobs ?? [];
    const work = first && (others.length ? `${others.length + 1} jobs` : (this.#jobs.get(first)?.name ?? `#${first}`));
    const [paint, text] = [fill(tray, byJob), printable(trouble || !byJob ? words : (work ?? ""))];
    const look = [tray.kind, paint, text, work, tray.jobs, isLit].join();
    cell.tray = tray;
    if (look === cell.look) return;
    cell.look = look;
    const { element } = cell;
    element.className = `tray ${tray.kind}${isLit ? "" : " faded"}${tray.free_gpus && first ? " part" : ""}`;
    element.style.setProperty("--fill", paint);
    element.dataset.sign = sign;
    const labels = tray.jobs?.map((id) => this.#jobs.get(id)?.label ?? id);
    element.ariaLabel = [tray.name, words, first && `job ${labels.join(" and ")}`, !others.length && work].filter(Boolean).join(", ");
    if (this.#isLarge) element.lastChild.textContent = text;
  }

  /** Chooses the tray, and brings it into view. */
  goTo(name) {
    this.#cells.get(name)?.element.scrollIntoView({ block: "nearest" });
    this.#choose(name);
    this.#grid.focus({ preventScroll: true });
  }

  #choose(name) {
    this.#cells.get(this.#chosen)?.element.removeAttribute("aria-selected");
    [this.#chosen, this.#hovered] = [name, null];
    const element = this.#cells.get(name)?.element;
    element?.setAttribute("aria-selected", "true");
    this.#grid.setAttribute("aria-activedescendant", element?.id ?? "");
    this.showCard();
  }

  #hover(name) {
    this.#hovered = name;
    if (!this.#chosen) this.showCard();
  }

  /** Its first job, or else the node. */
  #open(name) {
    const [id] = this.#cells.get(name)?.tray.jobs ?? [];
    if (id) location.hash = `#/job/${id}`;
    else this.#openNode(name);
  }

  #openNode(name) {
    if (this.#cells.has(name)) location.hash = `#/node/${encodeURIComponent(name)}`;
  }

  #press(event) {
    if (event.key === "Enter") return this.#open(this.#chosen);
    if (event.key.toLowerCase() === "n" && !event.ctrlKey && !event.metaKey) return this.#openNode(this.#chosen);
    const { row, slot } = this.#cells.get(this.#chosen) ?? { row: 0, slot: -1 };
    const size = (row) => this.#racks[row]?.trays.length ?? 0;
    const height = (row) => (this.#isLarge ? size(row) : rows(size(row)));
    const level = Math.max(slot, 0) % height(row);
    const lastColumn = height(row - 1) * Math.floor((size(row - 1) - 1) / height(row - 1));
    const [toRow, toSlot] = {
      ArrowUp: slot > 0 ? [row, slot - 1] : [row - 1, Infinity],
      ArrowDown: slot + 1 < size(row) ? [row, slot + 1] : [row + 1, 0],
      ArrowLeft: slot >= height(row) ? [row, slot - height(row)] : [row - 1, lastColumn + level],
      ArrowRight: slot + height(row) < size(row) ? [row, slot + height(row)] : [row + 1, level],
      Home: [0, 0],
      End: [this.#racks.length - 1, Infinity],
    }[event.key] ?? [];
    if (toRow === undefined || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    if (size(toRow)) this.goTo(this.#racks[toRow].trays[Math.min(toSlot, size(toRow) - 1)].name);
  }

  /** Of the chosen tray, or else the one under the pointer. The other trays of its jobs are outlined. */
  showCard() {
    const cell = this.#cells.get(this.#chosen) ?? this.#cells.get(this.#hovered);
    const shares = (other) => other.tray.jobs?.some((id) => cell.tray.jobs.includes(id));
    this.#outlined.forEach(({ element }) => element.classList.remove("kin"));
    this.#outlined = cell?.tray.jobs ? [...this.#cells.values()].filter(shares) : [];
    this.#outlined.forEach(({ element }) => element.classList.add("kin"));
    this.#card.hidden = !cell;
    if (!cell) return;
    this.#card.classList.toggle("pinned", Boolean(this.#chosen));
    patch(this.#card, card(cell.tray, this.#jobs));

    // Beside the rack where there is room, and else below the tray.
    const boxes = [this.element, cell.element.parentNode, cell.element, this.#card];
    const [floor, rack, tray, own] = boxes.map((element) => element.getBoundingClientRect());
    const fits = (left) => left >= 0 && left + own.width <= document.documentElement.clientWidth;
    const beside = [rack.right + 8, rack.left - own.width - 8].find(fits);
    const top = beside === undefined ? tray.bottom + 8 : Math.min(tray.top - 8, innerHeight - own.height - 8);
    this.#card.style.left = `${(beside ?? floor.left) - floor.left}px`;
    this.#card.style.top = `${top - floor.top}px`;
  }
}
