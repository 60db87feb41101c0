// Who is signed in. This only decides which buttons are shown; the controllers check every action.

import { h, patch } from "./dom.js";
import { printable, theirs } from "./words.js";

/** Null until the cluster has said. */
export let caller = null;

export function identify(found) {
  caller = found;
  const title = found?.manages.length > 0 && printable(`Manages ${found.manages.join(", ")}`);
  patch(document.getElementById("caller"), found && [h("b", {}, theirs(found.user)), h("span", { class: "chip", title }, found.role)]);
}

export const isOperator = () => caller.role === "operator";

export const actsFor = (owner) => isOperator() || caller.user === owner;
