//! When the costly parts of a pass are done.
//!
//! Starts on free nodes are tried at every event. Searches for victims and for reservations are made in rounds, and at
//! once for a job that is new or a slice that has just stopped. Every few rounds, a review looks for earlier starts for the reservations.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rackem_state::{AttemptId, Place, Shape, Span, Time};

use crate::cache::{Cache, Events};
use crate::cluster::closing;
use crate::cluster::jobs::{TeamId, has_budgets};
use crate::fair_share::Standings;
use crate::queue::ClassId;
use crate::tuning::part_of;
use crate::{Tuning, debug_pool};

/// On a cluster of up to this many nodes, every pass is a round and a review.
const FEW_NODES: usize = 64;

/// How much one pass looks at.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Depth {
    /// Only the jobs that are new.
    Arrivals,
    /// Every job, for a start on free nodes.
    Starts,
    Round,
    Review,
}

/// Answers that cost a look at every node.
#[derive(Debug, Default)]
pub(crate) struct Memo {
    /// The classes for which no reservation could be planned since the last review, or change in a node's service.
    pub unreservable: BTreeSet<ClassId>,
    /// Whether a shape fits only with the debug pool's nodes, as of this round.
    pub hemmed_in: BTreeMap<Shape, bool>,
}

/// What lasts from pass to pass. A new leader does without it at no cost but a little work.
#[derive(Debug, Default)]
pub(crate) struct Pace {
    last_pass: Time,
    last_round: Time,
    last_review: Time,
    /// Something has happened since the last round.
    is_stale: bool,
    /// The depth of a pass that was cut short.
    unfinished: Option<Depth>,
    /// As of the last round, and of the decisions since.
    pub standings: Arc<Standings>,
    pub memo: Memo,
    /// Whose turn it is at lease 0: the team after this one.
    pub last_best_effort: Option<TeamId>,
    /// When a running job's slices or size may next change by time alone.
    pub next_change: Option<Time>,
    /// The slices for which a search has found nothing since the last round, or change in a node's service.
    pub unplaced_slices: BTreeSet<SliceWait>,
}

/// One slice, for as long as it stays in one state.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SliceWait {
    pub attempt: AttemptId,
    pub first: Place,
    pub since: Time,
}

/// Rounds cost more on a larger cluster, and have more to gather.
pub(crate) fn interval(cache: &Cache, tuning: &Tuning) -> Span {
    let nodes = cache.snapshot.capacity.nodes.len().saturating_sub(FEW_NODES) as u64;
    Span(nodes * tuning.round_per_node.0).min(tuning.longest_round)
}

/// More nodes than this are worth a gang's while: a block, and a set part of the cluster.
pub(crate) fn many_nodes(cache: &Cache, part: f64) -> usize {
    let capacity = &cache.snapshot.capacity;
    let block = capacity.terrains().iter().map(|terrain| terrain.largest).max().unwrap_or(0);
    block.max((capacity.in_service as f64 * part) as usize)
}

impl Pace {
    pub fn begin(&mut self, cache: &Cache, events: Events, tuning: &Tuning) -> Depth {
        let (now, interval) = (cache.snapshot.now(), interval(cache, tuning));
        self.is_stale |=
            events.any || !cache.broken.is_empty() || self.next_drift(cache, tuning).is_some_and(|time| time <= now);
        let has_booking_changed = booking_edges(cache).any(|time| self.last_pass < time && time <= now);
        let is_round = self.is_stale && now >= self.last_round + interval;
        let is_review = is_round && now >= self.last_review + Span(interval.0 * tuning.rounds_per_review);
        let is_much_freed = events.freed > many_nodes(cache, tuning.idle_to_fill);
        let is_change_due = self.next_change.is_some_and(|time| time <= now);
        let depth = if events.upheaval || has_booking_changed || is_much_freed || is_review {
            Depth::Review
        } else if is_round {
            Depth::Round
        } else if events.opening || is_change_due {
            Depth::Starts
        } else {
            Depth::Arrivals
        };
        self.last_pass = now;
        self.next_change.take_if(|_| depth > Depth::Arrivals);
        if depth >= Depth::Round {
            (self.last_round, self.is_stale) = (now, false);
            self.memo.hemmed_in.clear();
        }
        if depth == Depth::Review {
            self.last_review = now;
        }
        if depth == Depth::Review || events.service {
            self.memo.unreservable.clear();
        }
        if depth >= Depth::Round || events.service {
            self.unplaced_slices.clear();
        }
        self.unfinished.take().map_or(depth, |unfinished| unfinished.max(depth))
    }

    /// The next pass takes up where this one has stopped.
    pub fn cut_short(&mut self, depth: Depth) {
        self.unfinished = Some(depth);
    }

    /// When the standings will have moved enough for another look, with no job changing.
    fn next_drift(&self, cache: &Cache, tuning: &Tuning) -> Option<Time> {
        let state = cache.state();
        let is_waited_for = cache.queue.has_leased_jobs() || cache.snapshot.timeline.reservations().next().is_some();
        let known = (has_budgets(state) && is_waited_for).then(|| state.ledger_span())?;
        Some(
            self.last_round
                + part_of(known, tuning.margin / 2.0).clamp(Span::secs(1), tuning.longest_round.max(Span::secs(1))),
        )
    }

    pub fn next_wake(&self, cache: &Cache, tuning: &Tuning) -> Option<Time> {
        let now = cache.snapshot.now();
        if self.unfinished.is_some() || cache.events.opening {
            return Some(now);
        }
        let is_wanted = cache.queue.has_leased_jobs()
            || cache.snapshot.timeline.windows().next().is_some()
            || !cache.kept.is_empty()
            || !cache.changing.is_empty()
            || debug_pool::size(&cache.snapshot.capacity) > 0;
        let changes = [
            (self.is_stale || !cache.broken.is_empty()).then_some(now),
            self.next_drift(cache, tuning),
            cache.running.next_expiry(),
            cache.queue.next_cooled(),
        ];
        let change = changes.into_iter().flatten().min().filter(|_| is_wanted);
        let round = change.map(|time| time.max(self.last_round + interval(cache, tuning)));

        let promises = cache.snapshot.timeline.reservations().filter(|one| one.is_promised).map(|one| one.start);
        let waiting = cache.kept.values().filter(|job| job.claim.is_none());
        let restarts = waiting.filter_map(|job| cache.restart_deadline(job, tuning));
        promises
            .chain(restarts)
            .chain(self.next_change)
            .chain(booking_edges(cache))
            .filter(|time| *time > now)
            .chain(round)
            .min()
    }
}

fn booking_edges(cache: &Cache) -> impl Iterator<Item = Time> {
    cache.state().bookings().flat_map(|booking| [closing(booking, cache.state()), booking.end])
}
