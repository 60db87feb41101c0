//! Jobs that resize: how their extras give way, and what becomes of their leases.

use super::attempts::{self, Attempt};
use super::outages::{unheard_since, was_harmed, was_leaderless};
use super::{Excuse, Findings, RESTORED};
use crate::History;
use crate::history::{Answer, Call, Demand, Disbanding, Key, Micros, Op, Preemption, SECOND, Task, seconds};

/// With no fault, the longest that the controllers take to decide something and commit it.
const DECISION: Micros = 3 * SECOND / 2;

pub fn check(history: &History, findings: &mut Findings) {
    // A real run does not show whose nodes were needed.
    for attempt in attempts::all(history).values().filter(|_| history.setup.slack == 0) {
        let stopped = attempt.tasks.iter().filter(|task| task.exit.is_none() && !task.crashed);
        stopped.filter(|task| attempt.plan.is_extra(task)).for_each(|extra| check_need(attempt, extra, findings));
    }
    for &Demand { job, ref node, claimant, since, due, until, ref passed_over } in &history.demands {
        if let Some(higher) = passed_over {
            findings.require(higher.is_empty(), || {
                format!("job {claimant} took {node} from job {job}, whose higher extras had {}", higher.join(", "))
            });
        }
        findings.require_or(
            until <= due + DECISION,
            || was_leaderless(history, (since, until)).then_some("a fault of the controllers"),
            || {
                format!(
                    "job {job} had to leave {node} to job {claimant} at {}, and not {}",
                    seconds(due),
                    seconds(until)
                )
            },
        );
    }
    for resize in history.preemptions.iter().filter(|one| one.resizes) {
        findings.require_or(
            resize.disbanded.is_none(),
            || why_disbanded(history, resize, resize.disbanded.as_ref()?),
            || format!("{resize} to resize, and lost its nodes: {:?}", resize.disbanded),
        );
        check_lease(history, resize, findings);
    }
}

/// An extra gives way only if one of its own nodes is needed.
fn check_need(attempt: &Attempt, extra: &Task, findings: &mut Findings) {
    let (at, nodes) = (attempt.stop_of(extra), attempt.plan.starts_with(extra));
    // A rider does not know the rest of its host's segment, and stops with that.
    if attempt.plan.role(extra.role).rides {
        return;
    }
    let (from, to) = attempt.lead_up(at);
    let is_for_it =
        |one: &Demand| one.job == extra.job && nodes.contains(&one.node) && (from..=to).contains(&one.until);
    findings.require_or(
        attempt.history.demands.iter().any(is_for_it),
        || {
            let preempted = attempt.was_preempted(at).then_some("a preemption of its job");
            let repair = || attempt.was_due_for_repair(extra, at).then_some("a repair of its own tray");
            let mut yields = attempt.history.unlogged_yields.iter();
            let unlogged = yields
                .any(|(job, at)| *job == extra.job && (from..=to).contains(at))
                .then_some("a need that is not logged");
            preempted.or(unlogged).or_else(|| attempt.cause_of_sudden_stop_of(extra, at)).or_else(repair)
        },
        || format!("{extra} gave way at {}, and nobody needed its nodes", seconds(at.0)),
    );
}

/// What lets a job that was only to resize lose its nodes, and go through the queue.
fn why_disbanded(history: &History, resize: &Preemption, disbanding: &Disbanding) -> Option<Excuse> {
    let span = (unheard_since(history, &resize.nodes, resize.at), disbanding.at);
    let lease_end = resize.began_ms.zip(resize.lease_ms).map(|(began, lease)| began + lease);
    if disbanding.was_wanted && lease_end.is_some_and(|end| end <= disbanding.at_ms) {
        Some("nodes that were promised to another job, after the lease")
    } else if was_harmed(history, &resize.nodes, span) {
        Some("a fault of its nodes as it resized")
    } else if was_held(history, resize, disbanding.at) {
        Some("a hold as it resized")
    } else {
        history.restore().filter(|restore| (span.0..=span.1).contains(&restore.begin)).map(|_| RESTORED)
    }
}

/// Whether the job may have been held at some time from the resize until then.
fn was_held(history: &History, resize: &Preemption, until: Micros) -> bool {
    let calls = |op| history.calls.iter().filter(move |call| (call.plan, call.op) == (resize.plan, op));
    // A repeated request changes nothing, and a restore may undo a release.
    let has_lifted = |call: &&Call| (call.key, &call.answer) == (Key::Fresh, &Answer::Done) && call.end < resize.at;
    let released = calls(Op::Release).filter(has_lifted).filter(|_| history.restore().is_none());
    let since = released.map(|call| call.begin).max().unwrap_or(0);
    calls(Op::Hold).any(|call| call.may_have_acted(history, (since, until)))
}

fn check_lease(history: &History, resize: &Preemption, findings: &mut Findings) {
    let next = history.placements.iter().find(|next| (next.job, next.attempt) == (resize.job, resize.attempt + 1));
    let Some((old, new)) = resize.lease_ms.zip(next.and_then(|next| next.lease_ms)) else { return };
    // One that has run out is kept as a millisecond, so that the job is still charged.
    let left = old.saturating_sub(resize.ran_ms.unwrap_or(0)).max(1);
    // A real run shows neither whether nor when the job let go, so any cause until its next start will do.
    let may_have_disbanded = || {
        let began = history.tasks.iter().filter(|task| task.job == resize.job && task.attempt > resize.attempt);
        let at = began.map(|task| task.began).min().unwrap_or(history.ended);
        let at_ms = resize.stopped_ms + (at + history.setup.slack).saturating_sub(resize.at) / 1_000;
        why_disbanded(history, resize, &Disbanding { at, at_ms, was_wanted: true }).is_some()
    };
    let was_queued = || resize.disbanded.is_some() || (history.setup.slack > 0 && may_have_disbanded());
    findings.require_or(
        new <= left,
        || was_queued().then_some("a job that went back to the queue"),
        || format!("{resize} to resize with {left} ms of its lease, and then had {new} ms"),
    );
}

#[cfg(test)]
mod tests {
    use super::super::made_up::{MadeUp, reboots};
    use super::*;
    use crate::history::Harm;
    use crate::roles::Resize;

    fn demand(node: &str, at: Micros) -> Demand {
        Demand { job: 1, node: node.into(), claimant: 2, since: at, due: at, until: at, passed_over: None }
    }

    #[test]
    fn a_claim_takes_the_highest_extra() {
        let passing = |higher| {
            let demand = Demand { passed_over: Some(higher), ..demand("a2", 0) };
            MadeUp::job(1).with(|history| history.demands.push(demand)).violations(check)
        };
        assert_eq!([vec![], vec!["a3".into()]].map(passing), [0, 1]);
    }

    #[test]
    fn only_an_extra_whose_node_is_needed_gives_way() {
        let grown = || {
            let job = MadeUp::job(1).in_segments(1).with(|history| history.plans[0].resize = Some(Resize::Live));
            let at = 20 * SECOND;
            job.ran(1, "a1 a2 a3", 1..60, Some(0)).with(|history| history.demands.push(demand("a3", at)))
        };
        assert_eq!([1..3, 2..3, 1..2].map(|ranks| grown().stopped(ranks, 20).violations(check)), [1, 0, 1]);
        assert_eq!(grown().stopped(2..3, 40).violations(check), 1);
        assert_eq!(grown().stopped(1..2, 20).fault(reboots("a2"), 20..21).violations(check), 0);
    }

    #[test]
    fn an_extra_leaves_a_promised_node_in_time() {
        let left = |at| {
            let demand = Demand { since: 0, until: at * SECOND, ..demand("a1", 9 * SECOND) };
            MadeUp::job(1).with(|history| history.demands.push(demand))
        };
        assert_eq!([10, 12].map(|at| left(at).violations(check)), [0, 1]);
        assert_eq!(left(12).fault(Harm::None, 9..11).violations(check), 0);
    }

    #[test]
    fn a_resize_leads_to_the_queue_only_for_what_came_before_the_job_let_go() {
        // Its lease ends at 21 s.
        let queued = |at: u64, was_wanted| {
            MadeUp::job(1).preempted(1, 20).with(|history| {
                let resize = &mut history.preemptions[0];
                (resize.resizes, resize.began_ms, resize.lease_ms) = (true, Some(15_000), Some(6_000));
                resize.nodes = vec!["a1".into()];
                resize.disbanded = Some(Disbanding { at: at * SECOND, at_ms: at * 1_000, was_wanted });
            })
        };
        assert_eq!([queued(21, true), queued(20, true), queued(21, false)].map(|one| one.violations(check)), [0, 1, 1]);
        assert_eq!([21, 30].map(|at| queued(22, false).fault(reboots("a1"), at..40).violations(check)), [0, 1]);
        assert_eq!(queued(22, false).fault(Harm::None, 20..21).violations(check), 1);
        let held = |at| queued(22, false).call(Op::Hold, at, Answer::Done);
        assert_eq!([5, 30].map(|at| held(at).violations(check)), [0, 1]);
        assert_eq!(held(5).call(Op::Release, 10, Answer::Done).violations(check), 1);
    }

    #[test]
    fn a_resize_gives_no_new_lease() {
        let resized = |lease_ms| {
            MadeUp::job(1).preempted(1, 20).placed(2, "a1 a2").with(|history| {
                let resize = &mut history.preemptions[0];
                (resize.resizes, resize.lease_ms, resize.ran_ms) = (true, Some(6_000), Some(2_000));
                history.placements[0].lease_ms = Some(lease_ms);
            })
        };
        assert_eq!([4_000, 6_000].map(|lease| resized(lease).violations(check)), [0, 1]);
    }
}
