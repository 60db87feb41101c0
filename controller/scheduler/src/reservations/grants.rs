//! Which waiting jobs get a reservation.
//!
//! Reserved nodes are of use only to short leases, so there are few reservations at a time.

use std::sync::Arc;

use rackem_state::{Job, Span};

use crate::cluster::jobs::{Rank, TeamId, has_budgets, queued_at};
use crate::cluster::{Delays, Reservation, Snapshot};
use crate::debug_pool;
use crate::preemption::{Circumstances, is_large};
use crate::queue::{Group, JobClass, Queue};
use crate::tuning::part_of;

/// With no budgets, the first jobs in the queue have one.
pub(crate) fn is_near_the_front(rank: Rank, snapshot: &Snapshot, most: usize) -> bool {
    snapshot.timeline.reservations().filter(|other| other.rank < rank).count() < most
}

/// Whether a job may have a reservation in its team's turn.
pub(crate) fn may_reserve(job: &Job, class: &JobClass, queue: &Queue, at: Circumstances) -> bool {
    let (snapshot, tuning) = (at.snapshot, at.tuning);
    if !has_budgets(snapshot.state()) {
        return is_near_the_front(Rank::of(job), snapshot, tuning.reservations);
    }
    let Some(team) = class.key.group.team.filter(|_| !class.key.is_cooling) else { return false };
    let is_needy = at.standings.served(team) < tuning.needy;
    if !is_needy && !is_in_front(team, queue, at) {
        return false;
    }
    // A job of one node mostly finds a place by itself.
    let patience = part_of(snapshot.state().policy().max_min_runtime(), tuning.patience);
    let is_stuck = job.spec.shape.nodes > 1 || snapshot.now().since(queued_at(job)) >= patience;
    // A reservation would take a debug job out of the line for the pool.
    let has_pool = job.spec.shape.nodes as usize <= debug_pool::size(&snapshot.capacity) && queue.is_debug(job.id);
    if !is_stuck || has_pool || is_large(job, snapshot, tuning) || (tuning.x & 1 == 1 && class.gpus < 4) {
        return false;
    }
    let (mut all, mut own_gpus) = (0, None);
    for other in snapshot.timeline.reservations().filter(|other| !is_large(&other.job, snapshot, tuning)) {
        all += 1;
        if other.team == Some(team) {
            *own_gpus.get_or_insert(0) += snapshot.capacity.gpus_of(&other.job.spec.shape);
        }
    }
    let allowance = at.standings.share_of(team, snapshot.state()) as f64 * tuning.reserved_share;
    all < tuning.reservations && own_gpus.is_none_or(|gpus| is_needy && (gpus + class.gpus) as f64 <= allowance)
}

/// Whether it is among the first teams that have jobs waiting.
fn is_in_front(team: TeamId, queue: &Queue, at: Circumstances) -> bool {
    let waiting = at.standings.order().filter(|team| queue.has_group(Group { is_best_effort: false, team: *team }));
    waiting.take(at.tuning.front).any(|other| other == Some(team))
}

/// The gangs of more than `least` nodes that may go out of their teams' turn, the most urgent first. Each is the first
/// of its class, and has its team's highest priority.
pub(crate) fn gangs_by_urgency(queue: &Queue, least: usize, at: Circumstances) -> Vec<Arc<Job>> {
    let mut gangs = Vec::new();
    for group in queue.groups().filter(|group| !group.is_best_effort) {
        let Some(team) = group.team else { continue };
        let top = queue.classes(group).map(|(_, class)| class.first.priority).min();
        let classes = queue.classes(group).map(|(_, class)| class).filter(|class| {
            class.key.shape.nodes as usize > least && !class.key.is_cooling && Some(class.first.priority) == top
        });
        gangs.extend(classes.filter_map(JobClass::first_job).map(|job| (urgency(job, team, at), job)));
    }
    gangs.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.id.cmp(&b.1.id)));
    gangs.into_iter().map(|(_, job)| job.clone()).collect()
}

/// The larger a gang, the less its chance of a start by luck, so size counts squared.
fn urgency(job: &Job, team: TeamId, at: Circumstances) -> f64 {
    let tuning = at.tuning;
    let waited = at.snapshot.now().since(queued_at(job)).0 + Span::minutes(60).0;
    let first_start = if job.attempts.is_empty() { tuning.first_start } else { 1.0 };
    let need = tuning.cushion / at.standings.served(team).max(0.01);
    let need = need.powi(if need > 1.0 { tuning.need_power } else { tuning.over_power });
    f64::from(job.spec.shape.nodes).powi(tuning.size_power) * waited as f64 * first_start * need
}

/// Whether a large gang may have a reservation beside those that its partition has.
pub(crate) fn has_room_for_large(job: &Job, at: Circumstances) -> bool {
    let (snapshot, shape) = (at.snapshot, &job.spec.shape);
    let others = snapshot.timeline.reservations().filter(|one| one.job.spec.shape.partition == shape.partition);
    let others = Vec::from_iter(others.filter(|one| is_large(&one.job, snapshot, at.tuning)));
    let reserved = shape.nodes as usize + others.iter().map(|one| one.nodes.len()).sum::<usize>();
    let all = snapshot.capacity.terrain(shape.partition.as_deref()).map_or(0, |terrain| terrain.size);
    let team = crate::cluster::jobs::team_of(job, snapshot.state().config());
    let is_needy = team.is_some_and(|team| at.standings.served(team) < at.tuning.needy_large);
    others.is_empty()
        || (is_needy
            && reserved as f64 <= all as f64 * at.tuning.large_reserved
            && others.iter().all(|one| one.team != team))
}

/// How far a reservation that keeps many nodes idle may be delayed, by a gang that would fill them.
pub(crate) fn postponement(at: Circumstances) -> Option<Delays> {
    let (snapshot, tuning) = (at.snapshot, at.tuning);
    let least = (snapshot.capacity.in_service as f64 * tuning.idle_to_postpone) as usize;
    snapshot.timeline.reservations().filter(|one| one.nodes.len() > least).find_map(|one: &Reservation| {
        let idle = Some(snapshot.capacity.count_idle(one.nodes.iter().copied())).filter(|idle| *idle > least)?;
        let patience = Span(snapshot.state().policy().max_min_runtime().0 * 2);
        let has_waited = one.job.attempts.is_empty() && snapshot.now().since(one.job.eligible_at()) > patience;
        if (tuning.x & 8 == 0 && has_waited)
            || (tuning.x & 16 == 16 && one.team.is_some_and(|team| at.standings.served(team) < tuning.needy_large))
        {
            return None;
        }
        let worth = part_of(one.start.since(snapshot.now()), tuning.idle_weight * idle as f64 / one.nodes.len() as f64);
        Some(Delays::Until(one.job.id, one.latest.filter(|latest| *latest > one.start)?.min(one.start + worth)))
    })
}
