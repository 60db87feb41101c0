// The controllers: who leads, and how far each has got.

import { facts, h, patch, table } from "./dom.js";
import { learn } from "./link.js";
import { chip, number } from "./words.js";

const EVERY_MS = 3_000;

function verdict({ leader, controllers }) {
  if (!leader) return "There is no quorum. Running jobs go on, but nothing can start or change.";
  const voters = controllers.filter((one) => one.role !== "learner");
  const answering = voters.filter((one) => one.role !== "unreachable").length;
  const spare = answering - Math.floor(voters.length / 2) - 1;
  const margin = spare > 0 ? `The cluster can lose ${spare} and go on.` : "The cluster cannot lose one and go on.";
  return `${leader} leads, and ${answering} of ${voters.length} ${answering === 1 ? "answers" : "answer"}. ${margin}`;
}

function columns(all) {
  const furthest = Math.max(...all.map((one) => one.applied ?? 0));
  const differs = (one) => all.some((other) => other.applied === one.applied && other.state_hash !== one.state_hash);
  const known = (cell) => (one) => one.applied != null && cell(one);
  return [
    ["Controller", (one) => h("b", {}, one.name)],
    ["Role", (one) => chip(one.role)],
    ["Address", (one) => one.address, "minor"],
    ["Version", (one) => one.version],
    ["Term", (one) => one.term, "figure"],
    ["Applied", known((one) => number(one.applied)), "figure"],
    ["Behind", known((one) => number(furthest - one.applied)), "figure"],
    ["Snapshot", (one) => one.snapshot != null && number(one.snapshot), "figure minor"],
    ["State hash", known((one) => [
      h("code", {}, one.state_hash?.slice(0, 12)), differs(one) && [" ", h("span", { class: "chip bad" }, "differs")],
    ])],
  ];
}

export function open({ root, watch, title }) {
  title("Controllers");
  watch("controllers", (found) => {
    learn(found.controllers);
    patch(root, h("h1", { class: "unseen" }, "Controllers"), h("div", { class: "stack" },
      h("section", { class: "panel" }, h("h2", {}, verdict(found)), table(columns(found.controllers), found.controllers)),
      h("section", { class: "panel" }, facts([
        ["Cluster", h("code", {}, found.cluster_id)],
        ["Epoch", found.epoch],
        ["Feature level", found.feature_level],
      ]))));
  }, EVERY_MS);
}
