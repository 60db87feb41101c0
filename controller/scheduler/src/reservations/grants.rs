//! Which waiting jobs get a reservation.
//!
//! Reserved nodes are of use only to short leases, so there are few reservations at a time.

use std::sync::Arc;

use rackem_state::{Job, Span};

use crate::cluster::jobs::{Rank, TeamId, has_budgets, queued_at};
use crate::cluster::{Reservation, Snapshot};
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

/// Each partition has at most one.
pub(crate) fn large_reservation<'a>(partition: &Option<String>, at: Circumstances<'a>) -> Option<&'a Reservation> {
    let mut all = at.snapshot.timeline.reservations();
    all.find(|one| one.job.spec.shape.partition == *partition && is_large(&one.job, at.snapshot, at.tuning))
}
