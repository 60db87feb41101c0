// The lines of a task's output that a search has found.

import { h } from "./dom.js";
import { bytes, count, number, printable, theirs, uncoloured } from "./words.js";

const STREAMS = [["stdout", "Output"], ["stderr", "Standard error"]];

/** As the controller compares. It keeps every character's place. */
const lower = (text) => text.replace(/[A-Z]+/g, (letters) => letters.toLowerCase());

function marked(line, find) {
  let at = 0;
  const take = (length) => printable(line.slice(at, (at += length)));
  return lower(line).split(lower(find)).map((gap, place) => [place > 0 && h("mark", {}, take(find.length)), take(gap.length)]);
}

export function matches(found, find) {
  const stream = ([name, words]) => {
    const { lines, matching, searched_bytes, cut } = found[name];
    return searched_bytes > 0 && [
      h("h3", {}, `${words}: ${count(matching, "matching line")}`,
        h("span", { class: "faint" }, cut ? ` in its last ${bytes(searched_bytes)}; nothing earlier was searched` : ` in all ${bytes(searched_bytes)}`,
          matching > lines.length && `. These are the last ${number(lines.length)}`, ".")),
      lines.length > 0 && h("pre", { tabindex: 0, "aria-label": words }, lines.map((line) => [marked(uncoloured(line), find), "\n"])),
    ];
  };
  const searched = STREAMS.map(stream).filter(Boolean);
  const gaps = found.gaps.map((gap) => h("p", { class: "faint" }, theirs(gap), "."));
  return [gaps, searched, gaps.length + searched.length === 0 && h("p", { class: "faint" }, "This task has written nothing.")];
}
