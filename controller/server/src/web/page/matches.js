// The lines of a task's output that a search has found.

import { h } from "./dom.js";
import { bytes, count, number, printable, theirs, uncoloured } from "./words.js";

const STREAMS = [["stdout", "Output"], ["stderr", "Standard error"]];

function marked(line, find) {
  const pattern = new RegExp(`(${find.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "iu");
  return line.split(pattern).map((piece, place) => (place % 2 ? h("mark", {}, printable(piece)) : printable(piece)));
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
