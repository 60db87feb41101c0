//! The debug pool: a few nodes kept idle, so that short, small jobs need not wait.
//!
//! It is no fixed place. It is drawn over the idle nodes that others have the least use for, in pairs that share a
//! block, so that a two-node job fits.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rackem_state::{Job, Node, NodeName, Resources, Shape, Span};

use crate::Tuning;
use crate::cluster::jobs::{DEBUG_LEASE, DEBUG_NODES, has_budgets};
use crate::cluster::{Candidate, Capacity, NodeId, Running, Snapshot};
use crate::placement::{Empty, FreeNow, Request};

/// How many nodes it is to have. By default that is at most a hundredth of the cluster.
pub(crate) fn size(capacity: &Capacity) -> usize {
    match (capacity.state().policy().debug_nodes, capacity.nodes.len()) {
        (Some(size), _) => size as usize,
        (None, nodes) if nodes < 200 || !has_budgets(capacity.state()) => 0,
        (None, ..2_000) => 2,
        (None, _) => 4,
    }
}

/// Any debug job.
pub(crate) fn candidate<'a>() -> Candidate<'a> {
    Candidate { may_use_pool: true, ..Candidate::anyone(DEBUG_LEASE) }
}

/// How soon a node can take a debug job.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Readiness {
    Idle,
    Vacating,
    /// Debug jobs have it.
    Debugging,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct PoolNode {
    unit: usize,
    readiness: Readiness,
    is_reserved: bool,
    node: NodeId,
}

#[derive(Debug, Default)]
pub(crate) struct DebugPool {
    pub nodes: Vec<NodeId>,
    /// Those of its nodes whose pair is whole, and idle or soon to be.
    pub sound: Vec<NodeId>,
}

/// The best pool that leaves out the `taken` nodes.
pub(crate) fn choose(snapshot: &Snapshot, running: &Running, taken: &[NodeName]) -> DebugPool {
    let (size, mut pool) = (size(&snapshot.capacity), DebugPool::default());
    let Some(terrain) = snapshot.capacity.terrain(None).ok().filter(|_| size > 0) else { return pool };
    let old = snapshot.timeline.debug_pool();
    let nodes = snapshot.capacity.open_or_vacating().chain(old.iter().copied());
    let nodes =
        nodes.filter(|node| taken.is_empty() || taken.binary_search(snapshot.capacity.nodes.name(*node)).is_err());
    let mut suitable = Vec::from_iter(nodes.filter_map(|node| {
        let lacks_gpus = terrain.has_gpus && snapshot.capacity.nodes[node].total.gpus.count() == 0;
        let readiness = readiness(node, snapshot, running).filter(|_| !lacks_gpus)?;
        let is_reserved = snapshot.timeline.on(node).any(|window| window.reservation().is_some());
        Some(PoolNode { unit: terrain.unit_of(node)?, readiness, is_reserved, node })
    }));
    suitable.sort_unstable();
    suitable.dedup();

    let (mut units, mut idle) = (Vec::from_iter(suitable.chunk_by(|a, b| a.unit == b.unit)), 0);
    let slot = 1 << terrain.largest.max(1).ilog2();
    while pool.nodes.len() < size {
        let wanted = DEBUG_NODES.min(size - pool.nodes.len());
        let best = units.iter_mut().filter(|unit| !unit.is_empty()).min_by_key(|unit| {
            let pair = &unit[..wanted.min(unit.len())];
            let breaks_slot = (unit.len() - pair.len()) / slot < unit.len() / slot;
            let readiness = (pair[pair.len() - 1].readiness, pair[0].readiness);
            (Reverse(pair.len()), readiness, pair[0].is_reserved, breaks_slot, unit.len())
        });
        let Some(pair) = best.and_then(|unit| unit.split_off(..wanted.min(unit.len()))) else { break };
        pool.nodes.extend(pair.iter().map(|one| one.node));
        if pair.len() == wanted && pair.iter().all(|one| one.readiness != Readiness::Debugging) {
            pool.sound.extend(pair.iter().map(|one| one.node));
        }
        idle += pair.iter().filter(|one| one.readiness == Readiness::Idle).count();
    }
    let others = |readiness| {
        let others = suitable.iter().filter(move |one| one.readiness == readiness).map(|one| one.node);
        others.filter(|node| !pool.nodes.contains(node))
    };
    // The rest of a node that debug jobs have is kept for more of them.
    let shared = others(Readiness::Debugging).filter(|node| snapshot.capacity.is_open(*node));
    // Until all of its new nodes are idle, it keeps those that were.
    let still_needed = others(Readiness::Idle).filter(|node| old.contains(node));
    let more = Vec::from_iter(shared.take(size.div_ceil(DEBUG_NODES)).chain(still_needed.take(size - idle)));
    pool.nodes.extend(more);
    pool
}

fn readiness(node: NodeId, snapshot: &Snapshot, running: &Running) -> Option<Readiness> {
    let (info, timeline) = (&snapshot.capacity.nodes[node], &snapshot.timeline);
    if info.is_claimed || !info.in_service {
        return None;
    }
    let is_debugging = || {
        let mut holds = info.node.holds.iter();
        timeline.debug_pool().contains(&node)
            && holds.all(|hold| hold.stopped_at.is_some() || running.is_debug(hold.attempt.job))
    };
    let readiness = if info.is_idle() && !info.is_borrowed {
        Readiness::Idle
    } else if info.soon == info.total {
        Readiness::Vacating
    } else {
        is_debugging().then_some(Readiness::Debugging)?
    };
    // A reservation with no promise was planned around the pool, and will be again.
    let binds = |window: &crate::cluster::Window| window.reservation().is_none_or(|one| one.is_promised);
    (!timeline.conflicts(node, &candidate(), timeline.now).any(binds)).then_some(readiness)
}

/// Whether a job of this shape has so little choice of nodes that the pool could keep it waiting for ever.
pub(crate) fn is_confined(shape: &Shape, capacity: &Capacity) -> bool {
    let all = capacity.terrain(shape.partition.as_deref()).map_or(0, |terrain| terrain.size);
    let is_vast = (shape.nodes as usize + size(capacity)) * 4 >= all;
    let is_choosy = |shape: &Shape| {
        let is_too_small = |total: &Resources| total.gpus.count() > 0 && !total.covers(&shape.ask.on(total));
        shape.spread
            || !(shape.nodelist.is_empty() && shape.exclude.is_empty() && shape.describe_constraints().is_none())
            || capacity.nodes.kinds().iter().any(|kind| is_too_small(&kind.total))
    };
    size(capacity) > 0 && (is_vast || shape.exclusive || shape.all_roles().iter().chain([shape]).any(is_choosy))
}

/// Whether the job's partition has too few nodes for it and the pool together.
pub(crate) fn is_crowded_by(job: &Job, capacity: &Capacity) -> bool {
    let all = capacity.terrain(job.spec.shape.partition.as_deref()).map_or(0, |terrain| terrain.size);
    job.spec.shape.nodes as usize + size(capacity) > capacity.in_service.min(all)
}

/// Whether a job that is no debug job may have the pool's nodes, because it would otherwise wait for ever.
pub(crate) fn yields_to(
    job: &Job,
    snapshot: &Snapshot,
    running: &Running,
    tuning: &Tuning,
    hemmed_in: &mut BTreeMap<Shape, bool>,
) -> bool {
    let (capacity, shape) = (&snapshot.capacity, job.shape());
    if !is_confined(shape, capacity) {
        return false;
    }
    if is_crowded_by(job, capacity) {
        return true;
    }
    let would_stay = would_stay(job, capacity, tuning);
    if !shape.nodelist.is_empty() {
        // Naming its nodes is no quick way onto them.
        let has_waited = snapshot.now().since(job.eligible_at()) >= snapshot.state().policy().max_min_runtime();
        return can_leave(&shape.nodelist, snapshot, running) || (has_waited && would_stay);
    }
    if !hemmed_in.contains_key(shape) {
        hemmed_in.insert(shape.clone(), !fits_beside_pool(shape, snapshot));
    }
    hemmed_in[shape]
        && (would_stay || place_over_pool(job, snapshot).is_some_and(|nodes| can_leave(&nodes, snapshot, running)))
}

/// At lease 0 a small job would be preempted at once, to refill a pool that has nowhere else to go.
fn would_stay(job: &Job, capacity: &Capacity, tuning: &Tuning) -> bool {
    job.spec.min_runtime != Some(Span::ZERO) || capacity.gpus_of(job.shape()) > tuning.small_gpus
}

/// Whether the pool could keep the job waiting for ever, on a cluster of the nodes that are `is_there`, if the job
/// kept off the `avoided` ones. The pool itself can move onto those.
pub fn debug_pool_may_bar(
    job: &Job,
    avoided: &[NodeName],
    capacity: &Capacity,
    tuning: &Tuning,
    is_there: impl Fn(&Node) -> bool,
) -> bool {
    let (state, size, needed) = (capacity.state(), size(capacity), job.spec.shape.nodes as usize);
    if size == 0 || would_stay(job, capacity, tuning) || is_crowded_by(job, capacity) {
        return false;
    }
    let (mut usable, mut pairs_left) = (0, 0);
    for (_, names) in state.blocks() {
        let there = Vec::from_iter(names.filter(|name| state.node(name).is_some_and(|node| is_there(node))));
        let in_block = there.iter().filter(|name| !avoided.contains(name)).count();
        usable += in_block;
        // The job may land in any block.
        pairs_left += (there.len() - in_block.min(needed)) / DEBUG_NODES;
    }
    usable < needed + size && pairs_left < size / DEBUG_NODES
}

/// Whether the pool would be whole without the `taken` nodes, which are sorted.
pub(crate) fn can_leave(taken: &[NodeName], snapshot: &Snapshot, running: &Running) -> bool {
    choose(snapshot, running, taken).sound.len() >= size(&snapshot.capacity)
}

/// Whether the shape would fit if there were nothing on the cluster but the pool, where it is now.
fn fits_beside_pool(shape: &Shape, snapshot: &Snapshot) -> bool {
    let (capacity, pool) = (&snapshot.capacity, snapshot.timeline.debug_pool());
    let is_there = |node: NodeId| capacity.nodes[node].in_service && !pool.contains(&node);
    Request::of(shape, capacity).is_ok_and(|request| request.fits(&Empty(&is_there)))
}

/// The nodes on which the job would start now, if it might have the pool's. Sorted.
fn place_over_pool(job: &Job, snapshot: &Snapshot) -> Option<Vec<NodeName>> {
    let request = Request::of(job.shape(), &snapshot.capacity).ok()?;
    let candidate = Candidate { may_use_pool: true, ..Candidate::of(job, snapshot.state()) };
    let nodes = request.place(&FreeNow::new(snapshot, &candidate))?.nodes();
    let mut names = snapshot.capacity.nodes.names(&nodes);
    names.sort_unstable();
    Some(names)
}
