//! Which waiting jobs get a reservation under budgets.
//!
//! Reserved nodes are of use only to short leases, so there are few reservations at a time: in each partition one for a
//! large gang, and some for the teams that are short.

use std::cell::OnceCell;
use std::sync::Arc;

use rackem_state::{Job, Span};

use super::earliest::Plan;
use crate::cluster::NodeId;
use crate::cluster::jobs::{TeamId, queued_at};
use crate::preemption::{Circumstances, is_large};
use crate::queue::{Group, JobClass, Queue};
use crate::tuning::part_of;
use crate::{caps, debug_pool};

/// The most deserving team that has a queued job within its caps. Finding it takes a look at every class that is held
/// back, so it is remembered until a decision takes effect.
#[derive(Debug, Default)]
pub(crate) struct FirstWaiting(OnceCell<Option<TeamId>>);

impl FirstWaiting {
    fn team(&self, queue: &Queue, at: Circumstances) -> Option<TeamId> {
        let is_waiting = |team: &TeamId| {
            let group = Group { is_best_effort: false, team: Some(*team) };
            queue.classes(group).any(|(_, class)| !caps::holds_back(class, &at.snapshot.capacity))
        };
        *self.0.get_or_init(|| at.standings.order().flatten().find(is_waiting))
    }
}

/// Whether a job may have one in its team's turn. The first waiting team has one, and a team that has had less than it
/// is owed has several.
pub(crate) fn may_reserve(job: &Job, class: &JobClass, queue: &Queue, first: &FirstWaiting, at: Circumstances) -> bool {
    let Circumstances { snapshot, standings, tuning, .. } = at;
    let Some(team) = class.key.group.team.filter(|_| !class.key.is_cooling) else { return false };
    let is_short = standings.is_short(team);
    if !is_short && first.team(queue, at) != Some(team) {
        return false;
    }
    let is_stuck = job.spec.shape.nodes > 1 || snapshot.now().since(queued_at(job)) >= patience(at);
    // A reservation would take a debug job out of the line for the pool.
    let has_pool = job.spec.shape.nodes as usize <= debug_pool::size(&snapshot.capacity) && queue.is_debug(job.id);
    if !is_stuck || has_pool || is_large(job, snapshot, tuning) {
        return false;
    }
    let (mut all, mut own_gpus) = (0, None);
    for other in snapshot.timeline.reservations() {
        all += 1;
        if other.team == Some(team) {
            *own_gpus.get_or_insert(0) += snapshot.capacity.gpus_of(&other.job.spec.shape);
        }
    }
    let allowance = standings.share_of(team, snapshot.state()) as f64 * tuning.reserved_share;
    all < tuning.reservations && own_gpus.is_none_or(|gpus| is_short && (gpus + class.gpus) as f64 <= allowance)
}

fn patience(at: Circumstances) -> Span {
    part_of(at.snapshot.state().policy().max_min_runtime(), at.tuning.patience)
}

/// Whether one job has all the planned nodes, and the team is not short. They will come free together, so the order
/// alone can decide who is next, and a promise would only bind it.
pub(crate) fn is_needless(plan: &Plan, class: &JobClass, at: Circumstances) -> bool {
    let holders = |node: &NodeId| {
        at.snapshot.capacity.nodes[*node].node.holds.iter().filter(|hold| !hold.extra).map(|hold| hold.attempt)
    };
    let nodes = plan.placement.nodes();
    let Some(first) = nodes.first().and_then(|node| holders(node).next()) else { return false };
    !class.key.group.team.is_some_and(|team| at.standings.is_short(team))
        && nodes.iter().all(|node| holders(node).eq([first]))
}

pub(crate) fn has_large_reservation(partition: &Option<String>, at: Circumstances) -> bool {
    let mut holders = at.snapshot.timeline.reservations().map(|reservation| &reservation.job);
    holders.any(|job| job.spec.shape.partition == *partition && is_large(job, at.snapshot, at.tuning))
}

/// The gangs of more than `least` nodes that may go out of their teams' turn, the most urgent first. Each has its
/// team's highest priority, and is the first of its class or the first there that has never run.
pub(crate) fn gangs_by_urgency(queue: &Queue, least: usize, at: Circumstances) -> Vec<Arc<Job>> {
    let mut gangs = Vec::new();
    for group in queue.groups().filter(|group| !group.is_best_effort) {
        let Some(team) = group.team else { continue };
        let within_caps = || {
            let classes = queue.classes(group).map(|(_, class)| class);
            classes.filter(move |class| !caps::holds_back(class, &at.snapshot.capacity))
        };
        let top = within_caps().map(|class| class.first.priority).min();
        let classes = within_caps().filter(|class| {
            class.key.shape.nodes as usize > least && !class.key.is_cooling && Some(class.first.priority) == top
        });
        let jobs = classes.flat_map(|class| [class.first_job(), class.first_that_has_never_run()]).flatten();
        gangs.extend(jobs.map(|job| (urgency(job, team, at), job)));
    }
    gangs.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.id.cmp(&b.1.id)));
    gangs.dedup_by_key(|(_, job)| job.id);
    gangs.into_iter().map(|(_, job)| job.clone()).collect()
}

/// The larger a gang, the less its chance of a start by luck, so size counts squared.
fn urgency(job: &Job, team: TeamId, at: Circumstances) -> f64 {
    let waited = at.snapshot.now().since(queued_at(job)).0 + patience(at).0;
    let first_start = if job.attempts.is_empty() { at.tuning.first_start } else { 1.0 };
    f64::from(job.spec.shape.nodes).powi(2) * waited as f64 * first_start * at.standings.need(team)
}
