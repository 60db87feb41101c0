//! How long a gang that has lost a node goes before others.

use rackem_state::{Job, Span, State, Time};

use crate::Tuning;
use crate::cluster::jobs::has_budgets;
use crate::tuning::part_of;

/// Whether it was stopped early in the lease with which it left the queue. A restart begins a new lease, so later it
/// would delay others by far more than it had left; and a large gang may fail so often that none of its leases would
/// end.
pub(crate) fn is_early(job: &Job, tuning: &Tuning) -> bool {
    // A change of size delays no promise.
    if job.resized_attempt().is_some() {
        return false;
    }
    let first = job.attempts.iter().rev().find(|attempt| !attempt.mended).or(job.attempts.first());
    let lease = first.and_then(|first| first.lease_end().zip(first.lease));
    let stopped = job.attempt().and_then(|attempt| attempt.stopped.as_ref());
    lease
        .zip(stopped)
        .is_none_or(|((end, lease), stopped)| stopped.at + part_of(lease, 1.0 - tuning.restart_window) < end)
}

/// Whether it has stopped only to change its size, and nobody could have taken its nodes by now had it run on.
pub(super) fn resizes_within_lease(job: &Job, state: &State, now: Time) -> bool {
    job.resized_attempt().is_some_and(|last| {
        let end = last.lease_end().or(last.lease.map(|lease| last.allocated_at + lease));
        !has_budgets(state) || end.is_none_or(|end| now < end)
    })
}

/// How long the gang waits for a replacement.
pub(crate) fn patience(job: &Job, state: &State, tuning: &Tuning) -> Span {
    if is_early(job, tuning) { longest_wait(job, state, tuning) } else { Span::ZERO }
}

/// For how long a job of its size may hold idle nodes while it waits for a replacement.
pub fn longest_wait(job: &Job, state: &State, tuning: &Tuning) -> Span {
    let whole = state.config().health.keep_gang.0;
    Span(whole.min(whole.saturating_mul(tuning.full_wait_nodes) / u64::from(job.spec.shape.nodes)))
}

/// When it must let go of its nodes.
pub(crate) fn deadline(job: &Job, state: &State, planning_since: Time, tuning: &Tuning) -> Option<Time> {
    let (attempt, policy) = (job.attempt()?, state.policy());
    // Its nodes may have had no leader to tell them of the stop, or to hear them confirm it.
    let told = attempt.stopped.as_ref()?.at.max(planning_since);
    // Only a fenced attempt can take longer than this to end.
    let ended = attempt.ended_at.unwrap_or(told + job.notice(policy) + policy.lost_timeout);
    // The wait begins once the group checks of its crash have ended.
    let checked = state.investigations().filter(|one| one.job == Some(job.id)).filter_map(|one| one.ended_at);
    Some(checked.fold(ended, Time::max) + patience(job, state, tuning))
}
