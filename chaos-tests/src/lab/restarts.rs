//! Where the last listing of the jobs says that each attempt was, and which gangs must have kept their nodes for it.

use rackem_client::api::{Attempt, Job, Outcome};

use super::clients::view;
use super::preemptions::{lease_ms, nodes, origin, times};
use crate::History;
use crate::history::{Micros, Op, Placement};
use crate::workload::KEEP_GANG_MS;

pub fn placements(jobs: &[Job], history: &History, now: Micros) -> Vec<Placement> {
    let (calls, origin, mut placements) = (history.calls_by_plan(), origin(now), Vec::new());
    let in_run = |time: i64| (time - origin).max(0) as Micros;
    for job in jobs {
        let plan = view(job).plan;
        let acted = |op, (from, to)| {
            let span = (in_run(from).saturating_sub(history.setup.slack), in_run(to) + history.setup.slack);
            calls.get(plan).into_iter().flatten().any(|call| call.op == op && call.may_have_acted(history, span))
        };
        for (place, attempt) in job.attempts.iter().enumerate() {
            // A gang that is held lets go. The controller's own hold, after losses in a row, shows in its release.
            let losses = job.attempts[..place].iter().filter(|one| one.outcome() == Outcome::NodeFailed).count();
            let was_held = |span| acted(Op::Hold, span) || (losses > 1 && acted(Op::Release, span));
            let kept = kept_during(&job.attempts[..place], attempt).is_some_and(|span| !was_held(span));
            let (nodes, lease_ms) = (nodes(attempt), lease_ms(attempt));
            let roles = Vec::new();
            placements.push(Placement { plan, job: job.id, attempt: attempt.attempt, nodes, roles, kept, lease_ms });
        }
    }
    placements
}

/// From the stop of the last of the `earlier` attempts to the start of `next`, if the gang was owed its nodes for that long.
fn kept_during(earlier: &[Attempt], next: &Attempt) -> Option<(i64, i64)> {
    let last = earlier.last().filter(|last| last.outcome() == Outcome::NodeFailed && nodes(last).len() > 1)?;
    let (stopped, restarted) = (times(last)[1]?, times(next).into_iter().flatten().min()?);
    (restarted - stopped < KEEP_GANG_MS as i64 * 1_000 && is_in_turn(earlier, stopped)).then_some((stopped, restarted))
}

/// With budgets, a gang waits only in the first three quarters of the lease with which it left the queue.
/// That was at the earliest with the first of the attempts in a row that trays ended.
fn is_in_turn(attempts: &[Attempt], stopped: i64) -> bool {
    let is_lost = |attempt: &&Attempt| matches!(attempt.outcome(), Outcome::NodeFailed | Outcome::Aborted);
    attempts.iter().rev().take_while(is_lost).all(|attempt| {
        let lease = attempt.lease.map(|lease| lease.seconds * 1_000_000 + i64::from(lease.nanos) / 1_000);
        lease.zip(times(attempt)[0]).is_none_or(|(lease, started)| stopped < started + lease * 3 / 4)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Times are in seconds.
    fn lost(started: i64, stopped: i64, lease: Option<i64>) -> Attempt {
        let mut attempt = Attempt { nodes: "t[1-2]".into(), ..Attempt::default() };
        attempt.set_outcome(Outcome::NodeFailed);
        attempt.started_at.get_or_insert_default().seconds = started;
        attempt.stopped_at.get_or_insert_default().seconds = stopped;
        if let Some(lease) = lease {
            attempt.lease.get_or_insert_default().seconds = lease;
        }
        attempt
    }

    #[test]
    fn with_budgets_a_gang_is_kept_within_its_turn() {
        let is_kept = |earlier: &[Attempt]| kept_during(earlier, &lost(11, 20, None)).is_some();
        assert!(is_kept(&[lost(0, 10, None)]));
        assert!(is_kept(&[lost(6, 10, Some(6))]));
        assert!(!is_kept(&[lost(5, 10, Some(6))]));
        assert!(!is_kept(&[lost(5, 7, Some(6)), lost(8, 10, Some(6))]));
        assert!(!is_kept(&[lost(0, 2, None)]));
    }
}
