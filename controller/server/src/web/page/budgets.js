// The tree of budgets, each against what it has used.

import { setShare } from "./actions.js";
import { h, onButton, patch, table } from "./dom.js";
import { number, printable, span, theirs } from "./words.js";

const EVERY_MS = 5_000;
const LISTED = 300;
/** The bar is so many budgets long, so that an overrun shows. */
const SCALE = 1.5;

/** Whole numbers, or two digits where that takes decimals. */
const figure = (value) => (value >= 10 || value === 0 ? number(Math.round(value)) : value < 0.01 ? "<0.01" : value.toPrecision(2));

const spent = (one) => (one.budget_gpu_hours > 0 ? (one.used_gpu_hours + one.leased_gpu_hours) / one.budget_gpu_hours : null);

function bar(one) {
  const width = (hours) => `${hours > 0 ? Math.min((100 * hours) / one.budget_gpu_hours / SCALE, 100) : 0}%`;
  return h("div", { class: "bar", style: `--budget: ${100 / SCALE}%`, "aria-hidden": "true" },
    h("i", { class: "used", style: `width: ${width(one.used_gpu_hours)}` }),
    h("i", { class: "leased", style: `width: ${width(one.leased_gpu_hours)}` }));
}

function account(one) {
  const title = one.managers.length > 0 && printable(`Managed by ${one.managers.join(", ")}`);
  const href = `#/queue?${new URLSearchParams({ search: one.account })}`;
  const style = `margin-left: ${one.account.split("/").length - 1}em`;
  return h("a", { href, title, style, class: one.rank == null && "parent" }, theirs(one.account));
}

function share(one) {
  const label = printable(`Share of ${one.account}: ${one.share}. Change it`);
  return one.settable ? h("button", { type: "button", class: "share", value: one.account, title: "Change", "aria-label": label }, one.share) : one.share;
}

const COLUMNS = [
  ["Account", account, "name"],
  ["Share", share, "figure"],
  ["Part", (one) => `${figure(100 * one.fraction)}%`, "figure minor"],
  ["Against budget", bar, "chart"],
  ["Spent", (one) => spent(one) != null && h("span", { class: spent(one) > 1 && "over" }, `${figure(100 * spent(one))}%`), "figure"],
  ["Budget", (one) => figure(one.budget_gpu_hours), "figure"],
  ["Used", (one) => figure(one.used_gpu_hours), "figure"],
  ["Leased", (one) => figure(one.leased_gpu_hours), "figure minor"],
  ["Owed", (one) => figure(one.owed_gpu_hours), "figure minor"],
  ["Free", (one) => figure(one.free_gpu_hours), "figure minor"],
  ["Rank", (one) => one.rank, "figure"],
];

export function open({ root, settings, watch, remember, title, signal }) {
  title("Budgets");
  let latest;
  const search = h("input", {
    type: "search", value: settings.get("find"), placeholder: "Find an account", "aria-label": "Find",
    input: () => {
      remember({ find: search.value });
      if (latest) draw(latest);
    },
  });
  const key = (kind, words) => h("span", {}, h("i", { class: kind }), words);
  const keys = h("div", { class: "keys" }, key("used", "Used"), key("leased", "Leased, yet to run"), key("mark", "Budget"));
  const read = () => signal.aborted || watch("budgets", draw, EVERY_MS);
  const edit = (account) => setShare(latest.budgets.find((one) => one.account === account), read);
  const [tools, rows] = [h("div", { class: "tools" }, search, keys), h("div", { click: onButton(edit) })];
  root.append(h("h1", { class: "unseen" }, "Budgets"), h("section", { class: "panel" }, tools, rows));

  function draw(found) {
    latest = found;
    tools.hidden = found.budgets.length === 0;
    if (tools.hidden) {
      return patch(rows, h("p", { class: "empty" }, "The cluster has no budgets, so jobs go by priority and nothing is preempted."));
    }
    const chosen = found.budgets.filter((one) => one.account.toLowerCase().includes(search.value.trim().toLowerCase()));
    patch(rows,
      chosen.length > 0 ? table(COLUMNS, chosen.slice(0, LISTED)) : h("p", { class: "empty" }, "No account matches."),
      h("p", { class: "faint footnote" },
        chosen.length > LISTED && `These are the first ${LISTED} of ${number(chosen.length)}; find the others by name. `,
        `GPU-hours over the last ${span(found.window_s)}. Owed is the lesser of a budget's part and what it asked for. `,
        "Free is work at lease 0, which is not charged. The team of rank 1 goes first."));
  }
  read();
}
