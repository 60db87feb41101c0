// Gives each job on the racks a colour, which it keeps while it is there.

/** No red and no amber, which are for health. */
const HUES = [255, 155, 310, 205, 120, 345];
const PALETTE = ["pale", "deep"].flatMap((tone) => HUES.map((hue) => `oklch(var(--job-${tone}) ${hue})`));
/** How many jobs on either side count as a job's neighbours. */
const REACH = 3;

let given = new Map();

export const colour = (id) => PALETTE[given.get(id)] ?? "var(--busy)";

/**
 * `sizes` has each job's number of trays, in the order of the racks. There are more jobs than colours, so
 * the largest choose first, and each takes the least used colour that no neighbour has.
 */
export function assign(sizes) {
  given = new Map([...given].filter(([id]) => sizes.has(id)));
  const [order, used] = [[...sizes.keys()], PALETTE.map(() => 0)];
  given.forEach((choice, id) => (used[choice] += sizes.get(id)));
  const fresh = order.map((id, place) => ({ id, place })).filter(({ id }) => !given.has(id));
  for (const { id, place } of fresh.sort((a, b) => sizes.get(b.id) - sizes.get(a.id))) {
    const near = order.slice(Math.max(place - REACH, 0), place + REACH + 1).map((other) => given.get(other));
    const costs = used.map((trays, choice) => (near.includes(choice) ? Infinity : trays));
    const choice = costs.indexOf(Math.min(...costs));
    given.set(id, choice);
    used[choice] += sizes.get(id);
  }
}
