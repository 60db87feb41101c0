//! Chooses a gang's nodes.
//!
//! A job with no segment gets as few blocks as it would on the empty cluster, or waits. A segmented
//! job has declared the locality that it needs, so it first spares the large free slots.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rackem_state::{NodeName, Shape};
use rackem_text::count;
use rackem_text::quantity::{show_bandwidth, show_size};

use crate::Capacity;
use crate::capacity::{Offer, When};

/// How a job's nodes must lie.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Layout {
    /// Anywhere within this many blocks.
    Whole { blocks: usize },
    /// Each segment in one block.
    Segments { size: usize },
    /// Segments too large for any block, each within this many blocks.
    WideSegments { size: usize, blocks: usize },
}

impl Layout {
    pub fn of(shape: &Shape, capacity: &Capacity) -> Layout {
        let largest = capacity.state().largest_block();
        let fewest = |nodes| fewest_blocks(&capacity.offers(&shape.ask, When::Ideal), nodes).unwrap_or(0);
        match shape.segment.map(|size| size as usize) {
            None => Layout::Whole { blocks: fewest(shape.nodes as usize) },
            Some(size) if size <= largest => Layout::Segments { size },
            Some(size) => Layout::WideSegments { size, blocks: fewest(size) },
        }
    }

    pub fn fits(self, nodes: usize, offers: &[Offer]) -> bool {
        match self {
            Layout::Whole { blocks } => fewest_blocks(offers, nodes).is_some_and(|needed| needed <= blocks),
            Layout::Segments { size } => offers.iter().map(|offer| offer.fitting / size * size).sum::<usize>() >= nodes,
            Layout::WideSegments { size, blocks } => wide_segments(offers, nodes / size, size, blocks).is_some(),
        }
    }
}

fn fewest_blocks(offers: &[Offer], nodes: usize) -> Option<usize> {
    let mut fitting: Vec<usize> = offers.iter().map(|offer| offer.fitting).collect();
    fitting.sort_unstable_by_key(|count| Reverse(*count));
    let mut sum = 0;
    let last = fitting.iter().position(|count| {
        sum += count;
        sum >= nodes
    })?;
    Some(last + 1)
}

pub(crate) fn fits(shape: &Shape, capacity: &Capacity, when: When) -> bool {
    Layout::of(shape, capacity).fits(shape.nodes as usize, &capacity.offers(&shape.ask, when))
}

/// The job's nodes in rank order, if it can start now.
pub(crate) fn place(shape: &Shape, capacity: &Capacity) -> Option<Vec<NodeName>> {
    let (layout, nodes) = (Layout::of(shape, capacity), shape.nodes as usize);
    let offers = capacity.offers(&shape.ask, When::Now);
    if !layout.fits(nodes, &offers) {
        return None;
    }
    // The largest power of two that a block holds: 16 in an NVL72 rack.
    let slot = 1 << capacity.state().largest_block().max(1).ilog2();
    let takes = match layout {
        Layout::Whole { .. } => cheapest(&offers, nodes, 1, |offer, take| {
            let harm = Harm::of(offer, take, slot);
            [1, harm.blocks_broken, harm.slots_lost, harm.idle_taken, harm.idle_left]
        }),
        Layout::Segments { size } => cheapest(&offers, nodes / size, size, |offer, take| {
            let harm = Harm::of(offer, take, slot);
            [harm.slots_lost, 1, harm.blocks_broken, harm.idle_taken, harm.idle_left]
        }),
        Layout::WideSegments { size, blocks } => wide_segments(&offers, nodes / size, size, blocks),
    }?;
    let mut supply: BTreeMap<usize, _> = BTreeMap::new();
    let mut chosen = Vec::with_capacity(nodes);
    for (block, take) in takes {
        let from = chosen.len();
        chosen.extend(supply.entry(block).or_insert_with(|| offers[block].nodes()).take(take).cloned());
        chosen[from..].sort();
    }
    Some(chosen)
}

/// What taking nodes from a block costs the jobs that come later.
struct Harm {
    slots_lost: usize,
    blocks_broken: usize,
    idle_taken: usize,
    idle_left: usize,
}

impl Harm {
    fn of(offer: &Offer, take: usize, slot: usize) -> Harm {
        let idle_taken = take.saturating_sub(offer.shared);
        let idle_left = offer.idle - idle_taken;
        let (slots_lost, blocks_broken) = (offer.idle / slot - idle_left / slot, usize::from(offer.idle == offer.size));
        Harm { slots_lost, blocks_broken, idle_taken, idle_left }
    }
}

/// Summed over a placement's blocks, and compared in order.
type Cost = [usize; 5];

/// The cheapest way to take `units` of `unit` nodes, as (offer, nodes). It is a knapsack, solved exactly.
fn cheapest(
    offers: &[Offer],
    units: usize,
    unit: usize,
    cost: impl Fn(&Offer, usize) -> Cost,
) -> Option<Vec<(usize, usize)>> {
    // Blocks that are alike are interchangeable, so only as many as could be needed take part.
    let mut alike = BTreeMap::<_, usize>::new();
    let candidates: Vec<usize> = (0..offers.len())
        .filter(|i| {
            let offer = &offers[*i];
            let seen = alike.entry((offer.size, offer.idle, offer.fitting, offer.shared)).or_default();
            *seen += 1;
            offer.fitting >= unit && *seen <= units
        })
        .collect();

    let mut best: Vec<Option<Cost>> = vec![None; units + 1];
    best[0] = Some(Cost::default());
    let mut taken = Vec::with_capacity(candidates.len());
    for offer in candidates.iter().map(|i| &offers[*i]) {
        let costs: Vec<Cost> = (1..=(offer.fitting / unit).min(units)).map(|n| cost(offer, n * unit)).collect();
        let mut here = vec![0u16; units + 1];
        for total in (1..=units).rev() {
            for (n, added) in (1..=total).zip(&costs) {
                let Some(before) = best[total - n] else { continue };
                let sum = std::array::from_fn(|i| before[i] + added[i]);
                if best[total].is_none_or(|known| sum < known) {
                    (best[total], here[total]) = (Some(sum), n as u16);
                }
            }
        }
        taken.push(here);
    }
    best[units]?;
    let mut left = units;
    let mut takes = Vec::new();
    for (block, here) in candidates.into_iter().zip(taken).rev() {
        let n = usize::from(here[left]);
        takes.extend((n > 0).then_some((block, n * unit)));
        left -= n;
    }
    takes.reverse();
    Some(takes)
}

/// Segment by segment: the emptiest blocks, and for the remainder the tightest that holds it.
fn wide_segments(offers: &[Offer], segments: usize, size: usize, blocks: usize) -> Option<Vec<(usize, usize)>> {
    let mut free: Vec<usize> = offers.iter().map(|offer| offer.fitting).collect();
    let mut takes = Vec::new();
    for _ in 0..segments {
        let mut left = size;
        for _ in 0..blocks {
            let tightest = (0..free.len()).filter(|i| free[*i] >= left).min_by_key(|i| free[*i]);
            let block = tightest.or_else(|| (0..free.len()).min_by_key(|i| Reverse(free[*i])))?;
            let take = free[block].min(left);
            takes.push((block, take));
            (free[block], left) = (free[block] - take, left - take);
        }
        if left > 0 {
            return None;
        }
    }
    Some(takes)
}

/// Refuses, with the reason, a job that could not run even on the empty cluster with every node in service.
pub fn check_possible(shape: &Shape, capacity: &Capacity) -> Result<(), String> {
    if fits(shape, capacity, When::Ideal) {
        return Ok(());
    }
    let (nodes, total) = (shape.nodes as usize, capacity.state().node_count());
    if nodes > total {
        return Err(format!("the job needs {}, and the cluster has {total}", count(nodes, "node")));
    }
    let offers = capacity.offers(&shape.ask, When::Ideal);
    let fitting: usize = offers.iter().map(|offer| offer.fitting).sum();
    if fitting < nodes {
        let most = |amount: fn(&rackem_state::Resources) -> u64| capacity.totals().map(amount).max().unwrap_or(0);
        let over = |asked: Option<u64>, most: u64, show: &dyn Fn(u64) -> String| {
            let asked = asked.filter(|asked| *asked > most)?;
            Some(format!("the job needs {} on each node, and the most that a node has is {}", show(asked), show(most)))
        };
        let ask = &shape.ask;
        return Err(over(ask.gpus.map(u64::from), most(|r| r.gpus.count().into()), &|n| count(n, "GPU"))
            .or_else(|| over(ask.cpus.map(u64::from), most(|r| r.cpus.into()), &|n| count(n, "CPU")))
            .or_else(|| over(ask.memory, most(|r| r.memory), &|bytes| format!("{} of memory", show_size(bytes))))
            .or_else(|| over(ask.bandwidth, most(|r| r.bandwidth), &show_bandwidth))
            .unwrap_or(format!("the job needs {}, and only {fitting} are large enough", count(nodes, "node"))));
    }
    let size = shape.segment.map_or(nodes, |size| size as usize);
    let (layout, wanted) = (Layout::of(shape, capacity), nodes / size);
    let room = (1..wanted).take_while(|segments| layout.fits(segments * size, &offers)).count();
    Err(format!("the job needs {} of {size} nodes, and the cluster's blocks hold {room}", count(wanted, "segment")))
}
