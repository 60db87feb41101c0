//! How a job's nodes must lie, and the best way for them to.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use rackem_state::Shape;
use rackem_text::count;

use super::clearing::Clearing;
use super::extent::{ALL, Extent, fitting, required};
use super::knapsack::{Aim, Choice, Offer, Prices, cheapest};
use super::wide;
use crate::cluster::{Kind, Terrain};

/// Of the ways to pick an aggregate's parts, the most that are tried. The first is always one that fits.
const COMBINATIONS: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Form {
    Whole,
    /// Each in one block.
    Segments {
        size: usize,
    },
    /// Each too large for any block, and within this extent.
    Wide {
        size: usize,
        extent: Extent,
    },
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Layout {
    pub nodes: usize,
    form: Form,
    /// Of the job as a whole. Only `run` applies to a segmented job.
    extent: Extent,
    spread: bool,
    consolidate: bool,
    is_tree: bool,
}

impl Layout {
    /// For the shape at a size of `nodes`.
    pub fn of(shape: &Shape, nodes: usize, terrain: &Terrain) -> Layout {
        let form = match shape.segment.map(|size| size as usize) {
            None => Form::Whole,
            Some(size) if size <= terrain.largest_whole => Form::Segments { size },
            Some(size) => Form::Wide { size, extent: Extent::of(size, terrain) },
        };
        let extent = match form {
            Form::Whole if nodes > 1 => Extent::of(nodes, terrain),
            Form::Segments { size } | Form::Wide { size, .. } if shape.consolidate => {
                let (base, widths) = aggregates(terrain);
                let blocks = if shape.spread { nodes / size * size.div_ceil(base) } else { nodes.div_ceil(base) };
                Extent { run: widths.iter().copied().find(|width| *width >= blocks).unwrap_or(ALL), ..Extent::ANY }
            }
            _ => Extent::ANY,
        };
        Layout {
            nodes,
            form,
            extent,
            spread: shape.spread,
            consolidate: shape.consolidate,
            is_tree: terrain.kind == Kind::Tree && nodes > 1,
        }
    }

    /// For some of a job's nodes, where it is known that the whole lies well.
    pub fn part(&self, nodes: usize) -> Layout {
        Layout { nodes, extent: Extent::ANY, ..*self }
    }

    /// Whether it is a consolidated job that is kept to one aggregate.
    pub fn is_confined(&self) -> bool {
        self.form != Form::Whole && self.extent.run != ALL
    }

    /// Whether two units with the same nodes on offer can differ for it, by the aggregate or switch that they are in.
    pub fn tells_units_apart(&self) -> bool {
        let is_grouped = |extent: Extent| ![1, ALL].contains(&extent.run) || (extent.parts != ALL && extent.part > 1);
        self.is_tree || is_grouped(self.extent) || matches!(self.form, Form::Wide { extent, .. } if is_grouped(extent))
    }

    /// The nodes come in runs of this many, each within one unit.
    pub fn piece(&self) -> usize {
        match self.form {
            Form::Segments { size } => size,
            Form::Whole if (self.extent.part, self.extent.parts) == (1, 1) => self.nodes,
            Form::Whole | Form::Wide { .. } => 1,
        }
    }

    pub fn widen(&mut self, terrain: &Terrain) {
        self.extent.run = aggregates(terrain).1.iter().copied().find(|width| *width > self.extent.run).unwrap_or(ALL);
    }

    /// The offers of each aggregate, or in a tree below each switch, that could hold the job. Lowest switches first.
    fn areas(&self, offers: &[Offer], terrain: &Terrain) -> Vec<(usize, Vec<Offer>)> {
        let mut areas: Vec<_> = match self.is_tree {
            true => near_areas(offers, terrain).collect(),
            false => offers
                .chunk_by(|a, b| a.unit / self.extent.run == b.unit / self.extent.run)
                .map(|run| (0, run.to_vec()))
                .collect(),
        };
        areas.retain(|(_, area)| fitting(area) >= self.nodes && required(area) == required(offers));
        areas
    }

    pub fn fits(&self, offers: &[Offer], terrain: &Terrain) -> bool {
        self.areas(offers, terrain).iter().any(|(_, area)| match self.form {
            Form::Whole => self.extent.parts_of(area, self.nodes).is_some(),
            Form::Segments { size } => {
                let most = |offer: &Offer| (offer.fitting / size).min(if self.spread { 1 } else { ALL });
                let least = |offer: &Offer| offer.required.div_ceil(size);
                area.iter().all(|offer| least(offer) <= most(offer))
                    && (area.iter().map(least).sum()..=area.iter().map(most).sum()).contains(&(self.nodes / size))
            }
            Form::Wide { size, extent } => {
                wide::search(area, self.nodes / size, size, extent, self.spread, None).is_some()
            }
        })
    }

    /// Units and counts, in rank order.
    pub fn choose(&self, offers: &[Offer], clearings: &[Clearing], terrain: &Terrain) -> Option<Vec<(usize, usize)>> {
        if !self.fits(offers, terrain) {
            return None;
        }
        let aim = match self.form {
            _ if !clearings.is_empty() => Aim::Cheapest,
            Form::Whole if offers.iter().any(|offer| offer.fitting >= self.nodes) => Aim::OneBlock,
            Form::Segments { .. } | Form::Wide { .. } if !self.consolidate => Aim::SpareSlots,
            _ => Aim::FewestBlocks,
        };
        let slot = if terrain.has_blocks() { 1 << terrain.largest.max(1).ilog2() } else { ALL };
        let prices = Prices { aim, slot, clearings };
        let solve = |offers: &[Offer]| {
            let areas = self.areas(offers, terrain).into_iter();
            areas.filter_map(|(_, area)| self.solve(&area, terrain, prices)).min_by_key(|choice| choice.cost)
        };
        let mut best = if self.is_tree {
            // The lowest switch that holds the job, and of those the one with the least to spare.
            let (_, area) =
                self.areas(offers, terrain).into_iter().min_by_key(|(level, area)| (*level, fitting(area)))?;
            self.solve(&area, terrain, prices)?
        } else {
            let best = solve(offers)?;
            nearest(best, offers, terrain, self.nodes, solve)
        };

        let order = |(unit, _): &(usize, usize)| terrain.units[*unit].order;
        let Form::Wide { size, .. } = self.form else {
            best.takes.sort_by_key(order);
            return Some(best.takes);
        };
        let mut sum = 0;
        let ends_segment = |(_, count): &(usize, usize)| {
            sum += count;
            sum.is_multiple_of(size)
        };
        let mut segments = Vec::from_iter(best.takes.split_inclusive(ends_segment).map(<[_]>::to_vec));
        segments.iter_mut().for_each(|segment| segment.sort_by_key(order));
        segments.sort_by_key(|segment| segment.first().map(order));
        Some(segments.concat())
    }

    fn solve(&self, area: &[Offer], terrain: &Terrain, prices: Prices) -> Option<Choice> {
        let take = |offers: &[Offer], piece: usize, per_unit| {
            cheapest(&crowded_first(offers, terrain), self.nodes / piece, piece, per_unit, prices)
        };
        match self.form {
            Form::Segments { size } => take(area, size, if self.spread { 1 } else { ALL }),
            Form::Wide { size, extent } => {
                wide::search(area, self.nodes / size, size, extent, self.spread, Some(prices))
            }
            Form::Whole => {
                let parts = self.extent.parts_of(area, self.nodes)?;
                let parts_used = |choice: &Choice| {
                    choice.takes.iter().map(|(unit, _)| unit / self.extent.part).collect::<BTreeSet<_>>().len()
                };
                take(area, 1, ALL).filter(|choice| parts_used(choice) <= self.extent.parts).or_else(|| {
                    let picks = combinations(parts.len(), self.extent.parts.min(parts.len())).take(COMBINATIONS);
                    let picks = picks.map(|pick| pick.iter().flat_map(|i| parts[*i]).copied().collect::<Vec<_>>());
                    picks
                        .filter(|pick| required(pick) == required(area))
                        .filter_map(|pick| take(&pick, 1, ALL))
                        .min_by_key(|choice| choice.cost)
                })
            }
        }
    }

    pub fn describe(&self) -> String {
        let within = |extent: Extent| match extent {
            Extent { parts: ALL, .. } => String::new(),
            Extent { run: ALL, part: 1, parts } => format!(" within {}", count(parts, "block")),
            Extent { run: ALL, part, parts } => format!(" within {} of {part} blocks", count(parts, "aggregate")),
            Extent { run, part, parts } if part * parts >= run => format!(" within one aggregate of {run} blocks"),
            Extent { run, part, parts } => {
                format!(" within {} of one aggregate of {run}", count(part * parts, "block"))
            }
        };
        let (size, each) = match self.form {
            Form::Whole if self.is_tree => return format!("{} nodes below one switch", self.nodes),
            Form::Whole => return count(self.nodes, "node") + &within(self.extent),
            Form::Segments { size } => (size, String::new()),
            Form::Wide { size, extent } => (size, format!(", each{}", within(extent))),
        };
        let together = match self.extent.run {
            ALL => String::new(),
            1 => ", all in one block".into(),
            run => format!(", all in one aggregate of {run} blocks"),
        };
        let apart = if self.spread { ", sharing no block" } else { "" };
        format!("{} of {}{each}{apart}{together}", count(self.nodes / size, "segment"), count(size, "node"))
    }
}

/// The size that a block counts as, and the widths of the aggregates.
fn aggregates(terrain: &Terrain) -> (usize, &[usize]) {
    if let Kind::Listed { base, widths } = &terrain.kind { (*base, widths) } else { (terrain.largest.max(1), &[1]) }
}

/// The offers below each switch, with its level, lowest first.
fn near_areas(offers: &[Offer], terrain: &Terrain) -> impl Iterator<Item = (usize, Vec<Offer>)> {
    let find = |unit: &usize| offers.binary_search_by_key(unit, |offer| offer.unit).ok().map(|i| offers[i]);
    terrain.near.iter().map(move |scope| (scope.level, scope.units.iter().filter_map(find).collect()))
}

/// A choice as good as `best` that lies below the lowest switch possible.
fn nearest(
    best: Choice,
    offers: &[Offer],
    terrain: &Terrain,
    nodes: usize,
    solve: impl Fn(&[Offer]) -> Option<Choice>,
) -> Choice {
    let mut found: Option<(usize, Choice)> = None;
    for (level, area) in near_areas(offers, terrain) {
        if best.takes.len() == 1 || found.as_ref().is_some_and(|(lowest, _)| *lowest < level) {
            break;
        }
        if fitting(&area) >= nodes
            && required(&area) == required(offers)
            && let Some(choice) = solve(&area).filter(|choice| choice.cost[..3] <= best.cost[..3])
            && found.as_ref().is_none_or(|(_, other)| choice.cost < other.cost)
        {
            found = Some((level, choice));
        }
    }
    found.map_or(best, |(_, choice)| choice)
}

/// A job that no low switch holds still takes its blocks from as few as it can, since ties go to earlier offers.
fn crowded_first(offers: &[Offer], terrain: &Terrain) -> Vec<Offer> {
    let group = |offer: &Offer| terrain.units[offer.unit].group;
    let mut room = BTreeMap::<usize, usize>::new();
    offers.iter().for_each(|offer| *room.entry(group(offer)).or_default() += offer.fitting);
    let mut offers = offers.to_vec();
    offers.sort_by_key(|offer| (Reverse(room[&group(offer)]), group(offer), offer.unit));
    offers
}

/// Every way to pick `k` of `0..n`, starting with the first `k`.
fn combinations(n: usize, k: usize) -> impl Iterator<Item = Vec<usize>> {
    std::iter::successors(Some(Vec::from_iter(0..k)), move |pick| {
        let i = (0..k).rfind(|i| pick[*i] < n - k + i)?;
        Some(pick[..i].iter().copied().chain(pick[i] + 1..).take(k).collect())
    })
}
