//! Segments larger than any block: a depth-first search with a bound on its work.
//!
//! If there is a placement, there is one in which each segment in turn empties some blocks and takes
//! its remainder from one more, so only those are tried, unless some nodes are required. The
//! first path is the greedy one.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::extent::Extent;
use super::knapsack::{Choice, Cost, Offer, Prices, add};

/// In looks at a block, counted from the first time that the search turns back.
const WORK: usize = 400_000;

struct Search<'a> {
    offers: &'a [Offer],
    size: usize,
    extent: Extent,
    spread: bool,
    taken: Vec<usize>,
    /// Offers and counts, segment after segment.
    path: Vec<(usize, usize)>,
    placed: usize,
}

/// Without `prices`, the first placement found. Its takes are in segment order.
pub fn search(
    offers: &[Offer],
    segments: usize,
    size: usize,
    extent: Extent,
    spread: bool,
    prices: Option<Prices>,
) -> Option<Choice> {
    let mut search = Search { offers, size, extent, spread, taken: vec![0; offers.len()], path: Vec::new(), placed: 0 };
    let (mut best, mut work) = (None::<Choice>, None::<usize>);
    // The moves left to try at each depth. A stack of our own, since the depth is the user's to choose.
    let mut moves = vec![search.moves()];
    while let Some(here) = moves.last_mut().filter(|_| work < Some(WORK)) {
        let Some(step) = here.pop() else {
            moves.pop();
            search.undo();
            work.get_or_insert(0);
            continue;
        };
        search.take(step);
        work = work.map(|work| work + offers.len());
        let cost = prices.map_or(Cost::default(), |prices| search.cost(prices));
        let owed: usize = (0..offers.len()).map(|i| search.owed(i)).sum();
        if search.placed < segments * size {
            // The first three costs only grow along a path.
            let hopeless =
                owed > segments * size - search.placed || best.as_ref().is_some_and(|best| cost[..3] >= best.cost[..3]);
            moves.push(if hopeless { Vec::new() } else { search.moves() });
            continue;
        }
        if owed == 0 && best.as_ref().is_none_or(|best| cost < best.cost) {
            best =
                Some(Choice { cost, takes: search.path.iter().map(|(i, count)| (offers[*i].unit, *count)).collect() });
            if prices.is_none() {
                break;
            }
        }
        moves.push(Vec::new());
    }
    best
}

impl Search<'_> {
    fn take(&mut self, (i, count): (usize, usize)) {
        self.taken[i] += count;
        self.placed += count;
        self.path.push((i, count));
    }

    fn undo(&mut self) {
        if let Some((i, count)) = self.path.pop() {
            self.taken[i] -= count;
            self.placed -= count;
        }
    }

    /// The offer's required nodes that are not yet taken.
    fn owed(&self, i: usize) -> usize {
        self.offers[i].required.saturating_sub(self.taken[i])
    }

    fn cost(&self, prices: Prices) -> Cost {
        let used = self.offers.iter().zip(&self.taken).filter(|(_, taken)| **taken > 0);
        used.fold(Cost::default(), |sum, (offer, taken)| add(sum, prices.of(offer, *taken)))
    }

    /// The next takes for the segment under way, the most promising last.
    fn moves(&self) -> Vec<(usize, usize)> {
        let Extent { run, part, parts } = self.extent;
        let (begun, mut counted) = (self.placed % self.size, 0);
        let so_far: Vec<_> =
            self.path.iter().rev().take_while(|(_, count)| (counted < begun, counted += count).0).collect();
        let unit = |i: usize| self.offers[i].unit;
        let opened: BTreeSet<usize> = so_far.iter().map(|(i, _)| unit(*i) / part).collect();
        let left = self.size - begun;
        let free = |i: usize| if self.spread && self.taken[i] > 0 { 0 } else { self.offers[i].fitting - self.taken[i] };
        let most_free = (0..self.offers.len()).map(free).max().unwrap_or(0);

        // With less than this, the blocks that the segment may still take could not finish it.
        let later = parts.saturating_mul(part).saturating_sub(so_far.len() + 1).saturating_mul(most_free);
        let least = left.saturating_sub(later).max(1);
        let has_required = self.offers.iter().any(|offer| offer.required > 0);

        let allowed = |i: &usize| {
            let (free, last) = (free(*i), so_far.first());
            let in_extent = last.is_none_or(|(last, _)| unit(*last) / run == unit(*i) / run)
                && (opened.len() < parts || opened.contains(&(unit(*i) / part)));
            // Blocks are emptied largest first, so that no set of them is tried in two orders.
            let in_order = match has_required {
                true => so_far.iter().all(|(earlier, _)| earlier != i),
                false => free >= left || last.is_none_or(|(_, count)| free <= *count),
            };
            free >= least && in_extent && in_order
        };
        let mut moves: Vec<usize> = (0..self.offers.len()).filter(allowed).collect();
        moves.sort_by_key(|i| {
            (
                self.owed(*i) == 0,
                free(*i) < left,
                if free(*i) < left { self.size - free(*i) } else { free(*i) },
                Reverse(self.taken[*i]),
            )
        });
        let mut seen = BTreeSet::new();
        moves.retain(|i| {
            seen.insert((
                Offer { unit: unit(*i) / if part > 1 { part } else { run }, ..self.offers[*i] },
                self.taken[*i],
            ))
        });
        let mut steps = Vec::new();
        for i in moves.into_iter().rev() {
            let most = free(i).min(left);
            if has_required {
                // First, the count that leaves room for the required nodes that this segment could still take.
                let others = (0..self.offers.len()).filter(|other| *other != i && unit(*other) / run == unit(i) / run);
                let fair = left
                    .saturating_sub(others.map(|other| self.owed(other)).sum())
                    .max(self.owed(i))
                    .max(least)
                    .min(most);
                steps.extend((least..=most).filter(|count| *count != fair).chain([fair]).map(|count| (i, count)));
            } else {
                steps.push((i, most));
            }
        }
        steps
    }
}
