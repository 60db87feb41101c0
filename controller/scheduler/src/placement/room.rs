//! A bound on what some nodes could hold, with which a pass rules out most jobs at a glance.

use std::cmp::Reverse;

use rackem_state::{Shape, Span};

use crate::cluster::{Candidate, Capacity, NodeId, Purpose, Snapshot, Terrain, Window};

/// The little of a shape that a [`Room`] looks at.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Demand {
    /// Its partition's place among the terrains.
    pub terrain: usize,
    pub nodes: usize,
    /// Its nodes come in runs of this many, each within one unit.
    pub piece: usize,
    /// On each node. `None` is all of them.
    pub gpus: Option<u32>,
}

impl Demand {
    /// `None` if its partition is gone.
    pub fn of(shape: &Shape, capacity: &Capacity) -> Option<Demand> {
        // Where one role does not fit, the job does not.
        let shape = super::main_role(shape).1;
        let place = capacity.terrain_index(shape.partition.as_deref())?;
        let terrain = &capacity.terrains()[place];
        let whole = if shape.segment.is_some() { terrain.largest_whole } else { terrain.one_block };
        let piece = Some(shape.piece() as usize).filter(|piece| (1..=whole).contains(piece)).unwrap_or(1);
        Some(Demand { terrain: place, nodes: shape.nodes as usize, piece, gpus: shape.ask.gpus })
    }
}

#[derive(Debug, Clone, Copy)]
struct Space {
    unit: usize,
    /// The longest job that would be over before the node is needed.
    horizon: Span,
    gpus: u32,
    is_whole: bool,
}

/// The pieces of one size that fit, by their horizons, the longest first.
#[derive(Debug)]
struct Slots {
    piece: usize,
    gpus: Option<u32>,
    horizons: Vec<Span>,
}

/// It stays a bound for as long as nodes are only taken, and for the candidate and every job behind it.
#[derive(Debug)]
pub(crate) struct Room {
    /// By unit, and the longest horizon first.
    spaces: Vec<Space>,
    slots: Vec<Slots>,
}

impl Room {
    /// `nodes` come with the GPUs that could be had on each.
    pub fn of(
        nodes: impl Iterator<Item = (NodeId, u32)>,
        snapshot: &Snapshot,
        terrain: &Terrain,
        candidate: &Candidate,
    ) -> Room {
        let Snapshot { capacity, timeline } = snapshot;
        // Another job may be of the booking's account, or preempt the exclusive job.
        let binds_all = |window: &&Window| match &window.purpose {
            Purpose::Booking(booking) => booking.is_maintenance() && timeline.now < window.end,
            Purpose::Exclusive(_) => false,
            Purpose::Reservation(_) | Purpose::DebugPool => timeline.now < window.end,
        };
        let space = |(node, gpus): (NodeId, u32)| {
            let closes = timeline.on(node).filter(binds_all).filter_map(|window| window.closes_for(candidate)).min();
            let horizon = closes.map_or(Span(u64::MAX), |time| time.since(timeline.now));
            let is_whole = gpus >= capacity.nodes[node].total.gpus.count();
            (horizon > Span::ZERO).then_some(Space { unit: terrain.unit_of(node)?, horizon, gpus, is_whole })
        };
        let mut spaces = Vec::from_iter(nodes.filter_map(space));
        spaces.sort_unstable_by_key(|space| (space.unit, Reverse(space.horizon)));
        Room { spaces, slots: Vec::new() }
    }

    /// No longer job with this demand fits. `None` if none fits at all.
    #[inline]
    pub fn longest(&mut self, demand: &Demand) -> Option<Span> {
        if demand.nodes > self.spaces.len() {
            return None;
        }
        let known = self.slots.iter().position(|slots| (slots.piece, slots.gpus) == (demand.piece, demand.gpus));
        let place = known.unwrap_or_else(|| self.count_slots(demand));
        self.slots[place].horizons.get(demand.nodes.div_ceil(demand.piece).saturating_sub(1)).copied()
    }

    fn count_slots(&mut self, &Demand { piece, gpus, .. }: &Demand) -> usize {
        let suits = |space: &&Space| gpus.map_or(space.is_whole, |gpus| space.gpus >= gpus);
        let units = self.spaces.chunk_by(|a, b| a.unit == b.unit);
        let last_of_each = units.flat_map(|unit| unit.iter().filter(suits).skip(piece - 1).step_by(piece));
        let mut horizons = Vec::from_iter(last_of_each.map(|space| space.horizon));
        horizons.sort_unstable_by_key(|horizon| Reverse(*horizon));
        self.slots.push(Slots { piece, gpus, horizons });
        self.slots.len() - 1
    }
}
