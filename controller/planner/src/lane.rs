//! The debug lane: a few nodes kept idle, so that short, small jobs need not wait.
//!
//! It is no fixed place. Each pass draws it anew over the idle nodes that others have the least use
//! for, in pairs that share a block, so that a two-node job fits.

use std::cmp::Reverse;
use std::sync::Arc;

use rackem_state::{Job, JobSpec, Span};

use crate::Capacity;
use crate::books::Books;
use crate::placement::{Empty, Request};
use crate::timeline::{Owner, Seeker};

pub(crate) const DEBUG_LEASE: Span = Span::minutes(15);
pub(crate) const DEBUG_NODES: usize = 2;
/// The largest job, in nodes, that makes way for debug jobs.
pub(crate) const SMALL: usize = 8;

pub(crate) fn is_debug(spec: &JobSpec, lease: Option<Span>) -> bool {
    spec.shape.nodes as usize <= DEBUG_NODES
        && !spec.shape.exclusive
        && lease.or(spec.time_limit).is_some_and(|lease| lease > Span::ZERO && lease <= DEBUG_LEASE)
}

/// How many nodes the lane is to have. By default that is at most a hundredth of the cluster.
pub(crate) fn size(capacity: &Capacity) -> usize {
    let config = capacity.state().config();
    match (config.policy.debug_nodes, capacity.spots.len()) {
        (Some(size), _) => size as usize,
        (None, nodes) if nodes < 200 || config.budgets.is_empty() => 0,
        (None, ..2_000) => 2,
        (None, _) => 4,
    }
}

/// How soon a node can take a debug job.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Readiness {
    Idle,
    Vacating,
    /// Debug jobs have it.
    Debugging,
}

#[derive(Debug, Default)]
pub(crate) struct Lane {
    pub nodes: Vec<usize>,
    /// Those of its nodes whose pair is whole, and idle or soon to be.
    pub sound: Vec<usize>,
    /// The sound nodes, the idle ones among them, and all idle ones.
    pub worth: [usize; 3],
}

/// The best lane that leaves out the sorted `taken`.
pub(crate) fn choose(books: &Books, size: usize, taken: &[usize]) -> Lane {
    let (Books { capacity, timeline, tenants, .. }, mut lane) = (books, Lane::default());
    let Some(terrain) = capacity.terrain(None).ok().filter(|_| size > 0) else { return lane };
    let seeker = Seeker { may_use_lane: true, ..Seeker::anyone(DEBUG_LEASE) };
    let judge = |node: &usize| {
        let spot = &capacity.spots[*node];
        let is_debugging = || {
            timeline.lane.contains(node)
                && spot.node.holds.iter().all(|hold| hold.stopped_at.is_some() || tenants.is_debug(hold.attempt.job))
        };
        let readiness = match () {
            _ if spot.is_claimed || !spot.in_service || (terrain.has_gpus && spot.total.gpus.count() == 0) => {
                return None;
            }
            _ if spot.is_idle() => Readiness::Idle,
            _ if spot.soon == spot.total => Readiness::Vacating,
            _ if is_debugging() => Readiness::Debugging,
            _ => return None,
        };
        let is_usable = taken.binary_search(node).is_err()
            && !timeline.is_barred(*node, &seeker, timeline.now, |owner| !matches!(owner, Owner::Reservation(_)));
        Some((terrain.unit_of[*node].filter(|_| is_usable)?, readiness, *node))
    };
    let mut nodes: Vec<_> =
        capacity.open.iter().chain(&capacity.vacating).chain(&timeline.lane).filter_map(judge).collect();
    nodes.sort_unstable();
    nodes.dedup();
    let mut units: Vec<&[(usize, Readiness, usize)]> = nodes.chunk_by(|a, b| a.0 == b.0).collect();

    let slot = 1 << terrain.largest.max(1).ilog2();
    while lane.nodes.len() < size {
        let want = DEBUG_NODES.min(size - lane.nodes.len());
        let best = units.iter_mut().filter(|unit| !unit.is_empty()).min_by_key(|unit| {
            let pair = &unit[..want.min(unit.len())];
            let breaks_slot = (unit.len() - pair.len()) / slot < unit.len() / slot;
            (
                Reverse(pair.len()),
                pair.last().map(|(_, readiness, _)| *readiness),
                pair[0].1,
                Reverse(timeline.due(pair[0].2) == crate::timeline::NEVER),
                breaks_slot,
                unit.len(),
            )
        });
        let Some(unit) = best else { break };
        let pair = unit.split_off(..want.min(unit.len())).unwrap_or_default();
        let idle = pair.iter().filter(|(_, readiness, _)| *readiness == Readiness::Idle).count();
        lane.nodes.extend(pair.iter().map(|(_, _, node)| *node));
        if pair.len() == want && pair.iter().all(|(_, readiness, _)| *readiness != Readiness::Debugging) {
            lane.sound.extend(pair.iter().map(|(_, _, node)| *node));
            lane.worth[1] += idle;
        }
        (lane.worth[0], lane.worth[2]) = (lane.sound.len(), lane.worth[2] + idle);
    }
    // The rest of a node that debug jobs have is kept for more of them.
    let shared = nodes.iter().filter(|(_, readiness, node)| {
        *readiness == Readiness::Debugging && capacity.open.contains(node) && !lane.nodes.contains(node)
    });
    let shared: Vec<usize> = shared.map(|(_, _, node)| *node).take(size.div_ceil(DEBUG_NODES)).collect();
    lane.nodes.extend(shared);
    // Until all of its new nodes are idle, it keeps those that were.
    let old = nodes.iter().filter(|(_, readiness, node)| {
        *readiness == Readiness::Idle && timeline.lane.contains(node) && !lane.nodes.contains(node)
    });
    let old: Vec<usize> = old.map(|(_, _, node)| *node).take(size - lane.worth[2]).collect();
    lane.nodes.extend(old);
    lane
}

impl Books {
    /// Whether its partition has too few nodes for it and the lane together.
    pub fn crowds_lane(&self, job: &Job) -> bool {
        let (nodes, lane) = (job.spec.shape.nodes as usize, size(&self.capacity));
        let all = || self.capacity.terrain(job.spec.shape.partition.as_deref()).map_or(0, |terrain| terrain.size());
        lane > 0 && nodes + lane > self.capacity.in_service.min(all())
    }

    /// Whether the job would wait for ever if it kept off the lane.
    pub fn needs_lane(&self, job: &Job) -> bool {
        let (Books { capacity, timeline, .. }, shape) = (self, job.shape());
        let is_hemmed_in = |request: Request| {
            (shape.nodes as usize * 4 >= request.terrain.size() || shape.spread || shape.exclusive)
                && !request.fits(&Empty { capacity, repaired: false, but: &timeline.lane })
        };
        // Naming the lane's nodes is no quick way onto them, and a small guest would be preempted at once to refill it.
        let has_waited = || timeline.now.since(job.eligible_at()) >= self.state().policy().max_min_runtime();
        self.crowds_lane(job)
            || (!shape.nodelist.is_empty() && job.spec.min_runtime != Some(Span::ZERO) && has_waited())
            || (shape.nodes as usize > SMALL
                && !timeline.lane.is_empty()
                && Request::new(shape, capacity).is_ok_and(is_hemmed_in))
    }

    /// Each user's first debug job, unless they have one running. Oldest first.
    pub fn debug_jobs(&self, lane_size: usize) -> Vec<Arc<Job>> {
        let users = self.backlog.debug.iter().filter(|(user, _)| !self.tenants.is_debugging(user));
        let mut jobs: Vec<_> =
            users.filter(|_| lane_size > 0).filter_map(|(_, jobs)| self.job(jobs.first()?.job)).collect();
        jobs.sort_by_key(|job| job.id);
        jobs
    }

    pub fn is_debug_turn(&self, job: &Job, lane_size: usize) -> bool {
        let first = self.backlog.debug.get(&job.user).and_then(|jobs| jobs.first());
        lane_size > 0 && first.is_some_and(|first| first.job == job.id) && !self.tenants.is_debugging(&job.user)
    }
}
