// The reservations that are not over, the earliest first.

import { h, patch, table } from "./dom.js";
import { between, chip, clock, hostlist, list, span, theirs } from "./words.js";

const EVERY_MS = 5_000;
const LISTED_USERS = 10;

function audience({ account, users }) {
  const unlisted = users.length - LISTED_USERS;
  if (!account && users.length === 0) return "maintenance";
  return [
    list(users.slice(0, LISTED_USERS).map(theirs)), unlisted > 0 && ` and ${unlisted} more`,
    account && [users.length > 0 && ", in ", "account ", theirs(account)],
  ];
}

const COLUMNS = [
  ["Reservation", (one) => h("b", {}, theirs(one.name ?? `${one.id}`)), "short"],
  ["State", (one) => chip(between(one.start) >= 0 ? "active" : `in ${span(-between(one.start))}`)],
  ["Nodes", (one) => hostlist(one.hostlist), "short"],
  ["For", audience, "audience"],
  ["Starts", (one) => clock(one.start), "from"],
  ["Ends", (one) => clock(one.end), "to"],
  ["Made by", (one) => theirs(one.created_by), "short minor"],
  ["Reason", (one) => theirs(one.reason), "prose"],
];

export function open({ root, watch, title }) {
  title("Reservations");
  watch("reservations", ({ reservations }) => {
    const sorted = reservations.toSorted((a, b) => Date.parse(a.start) - Date.parse(b.start));
    const none = h("p", { class: "empty" }, "No nodes are reserved. An operator reserves them with ", h("code", {}, "rackem reservation create"), ".");
    patch(root, h("h1", { class: "unseen" }, "Reservations"), h("section", { class: "panel rows" }, sorted.length > 0 ? table(COLUMNS, sorted) : none));
  }, EVERY_MS);
}
