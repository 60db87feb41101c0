// A job's roles, where each segment is and how it does, and the parts that have stopped by themselves.

import { facts, h, table } from "./dom.js";
import { chip, clock, command, count, hostlist, list, number, theirs } from "./words.js";

export const sizeRange = ({ node_count, max_nodes }) => number(node_count) + (max_nodes ? `–${number(max_nodes)}` : "");

const note = (words) => h("span", { class: words === "lost" ? "warn" : "faint" }, ` (${words})`);

export function roles({ spec }) {
  const groups = spec.same_block.map((names) => h("p", {}, list(names.map(theirs))));
  return spec.roles.length > 0 && h("section", { class: "panel", id: "roles" }, h("h2", {}, "Roles"),
    table([
      ["Role", (role) => [theirs(role.name), role.sidecar && note("sidecar")]],
      ["Nodes", (role) => [sizeRange(role), role.shares_nodes && note("shared")], "figure"],
      ["Segment", (role) => role.segment, "figure"],
      ["GPUs each", (role) => role.gpus_per_node ?? "all", "figure"],
      ["A fault restarts", (role) => !role.shares_nodes && (role.restart ? `its ${role.restart}` : "the gang")],
      ["Command", (role) => command(role.command), "prose"],
    ], spec.roles),
    facts([["In one block", groups.length > 0 && groups]]));
}

/** An extra that waits for nodes is one that the job has shrunk by. */
const partState = ({ state, extra }) => chip(state === "waiting" && extra ? "given back" : state);

export function placement(job) {
  const rows = job.placement;
  if (rows.length === 0) return null;
  const isLive = !job.ended_at && job.state !== "pending";
  const held = rows.filter((row) => !row.shared && !(isLive && row.lost));
  const [nodes, racks] = [held.reduce((sum, row) => sum + row.node_count, 0), new Set(held.map((row) => row.block)).size];
  const hasRoles = job.spec.roles.length > 0;
  const hasStates = isLive && (hasRoles || job.sizes.length > 0);
  const ranks = ({ first_rank: first, node_count: size }) => (size === 1 ? first : `${first}–${first + size - 1}`);
  const columns = [
    hasRoles && ["Role", (row) => theirs(row.role)],
    ["Segment", (row) => row.segment, "figure"],
    hasStates && ["State", (row) => [partState({ ...row, state: row.state ?? job.state }), row.starts > 1 && note(`start ${row.starts}`)]],
    ["Rack", (row) => row.block],
    ["Nodes", (row) => [hostlist(row.hostlist), ["shared", "extra", "lost"].map((word) => row[word] && note(word))], "prose"],
    ["Node ranks", ranks, "figure"],
    ["GPUs", (row) => row.gpus.join(","), "figure"],
    ["IMEX channel", (row) => row.imex_channel, "figure"],
  ];
  return h("section", { class: "panel", id: "placement" },
    h("div", { class: "tools" },
      h("h2", {}, isLive ? "Placement" : "Last placement"),
      h("span", { class: "faint" }, `${count(nodes, "node")} in ${count(racks, "rack")}`),
      isLive && h("a", { href: `#/racks?find=job:${job.label}` }, "Show on the racks")),
    table(columns.filter(Boolean), rows),
    facts([["Spares", hostlist(job.spares)]]));
}

export function parts(job) {
  return job.parts.length > 0 && h("section", { class: "panel", id: "parts" }, h("h2", {}, "Parts that have stopped"), table([
    ["Part", (part) => theirs(part.name)],
    ["Now", partState],
    ["Since", (part) => part.state !== "ended" && clock(part.since)],
    ["Why it last stopped", (part) => theirs(part.reason), "prose"],
  ], job.parts));
}
