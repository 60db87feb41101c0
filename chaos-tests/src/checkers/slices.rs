//! Segments and nodes that restart alone: what else stops, and what they keep.

use std::collections::BTreeMap;

use super::Findings;
use super::attempts::{self, Attempt};
use super::outages::was_harmed;
use crate::History;
use crate::history::{Task, seconds};

pub fn check(history: &History, findings: &mut Findings) {
    for attempt in attempts::all(history).values().filter(|attempt| attempt.plan.has_slices()) {
        let mut places = BTreeMap::<_, Vec<&Task>>::new();
        for task in &attempt.tasks {
            let at = attempt.stop_of(task);
            findings.require_or(
                task.exit.is_some() || task.crashed,
                || attempt.cause_of_stop_of(task, at),
                || format!("{task} was stopped at {}, for nothing that concerned its slice", seconds(at.0)),
            );
            let size = attempt.plan.role(task.role).segment;
            findings.require(task.segment == size.map_or(0, |size| task.rank / size), || {
                format!("{task} has rank {} in segment {}", task.rank, task.segment)
            });
            places.entry((task.role, task.rank)).or_default().push(task);
        }
        for pair in places.values().flat_map(|tasks| tasks.windows(2)) {
            let (old, new) = (pair[0], pair[1]);
            findings.require(old.start < new.start, || {
                format!("{new} has the start number {}, after {} for {old}", new.start, old.start)
            });
            if !attempt.plan.is_extra(old) && !attempt.plan.role(old.role).rides && new.start == old.start + 1 {
                check_rank(attempt, old, new, findings);
            }
        }
    }
}

/// The two have one rank. If the old one's tray is still in the slice, it must be the new one's too.
fn check_rank(attempt: &Attempt, old: &Task, new: &Task, findings: &mut Findings) {
    let Some(slice) = attempt.plan.slice_of(new) else { return };
    let has_stayed = new.gang[slice.ranks(new.gang.len())].contains(&old.node);
    let span = (old.began, new.began);
    let has_left = || {
        let grants = attempt.history.grants.iter().filter(|one| (one.job, one.attempt) == (old.job, old.attempt));
        let mut since = grants.filter(|one| (span.0..span.1).contains(&one.at));
        since.any(|one| one.first == Some((slice.role, slice.first)) && !one.nodes.contains(&old.node))
            || was_harmed(attempt.history, std::slice::from_ref(&old.node), span)
    };
    findings.require_or(
        !has_stayed || old.node == new.node,
        || has_left().then_some("a tray that left and came back"),
        || format!("{old} had rank {}, which went to {} although it stayed", old.rank, new.node),
    );
}

#[cfg(test)]
mod tests {
    use super::super::made_up::{MadeUp, reboots};
    use super::super::permits;
    use super::*;
    use crate::history::{Grant, Harm, Move, SECOND};

    /// Of two segments, the first loses `a1` at 20 s, and starts again on these nodes.
    fn restarted(nodes: &str, at: u64, start: u32) -> MadeUp {
        let first = MadeUp::job(4).in_segments(2).ran(1, "a1 a2 b1 b2", 1..60, Some(0)).stopped(0..2, 20);
        first.fault(reboots("a1"), 20..50).slice_ran(nodes, 0..2, start, at..60)
    }

    #[test]
    fn a_fault_stops_only_its_own_segment() {
        assert_eq!(restarted("a3 a2 b1 b2", 22, 2).violations(check), 0);
        assert_eq!(restarted("a3 a2 b1 b2", 22, 2).stopped(2..4, 20).violations(check), 2);
        let early = restarted("a3 a2 b1 b2", 22, 2).with(|history| history.tasks[3].began = 19 * SECOND);
        assert_eq!(early.stopped(2..4, 20).violations(check), 0);
    }

    #[test]
    fn a_fault_stops_all_of_an_attempt_only_if_that_was_placed_after_the_restored_backup() {
        let placed_at = |at| {
            let grant = Grant { job: 1, attempt: 1, first: None, nodes: Vec::new(), at: at * SECOND };
            let job = MadeUp::job(4).in_segments(2).ran(1, "a1 a2 b1 b2", 4..40, None).restored(3, 10);
            job.with(|history| history.grants.push(grant))
        };
        assert_eq!([3, 2].map(|at| placed_at(at).fault(reboots("a1"), 40..50).violations(check)), [0, 2]);
        assert_eq!(placed_at(3).violations(check), 4);
    }

    #[test]
    fn a_restore_stops_only_the_segment_that_has_restarted_since_its_backup() {
        let restored = || {
            let first = MadeUp::job(2).in_segments(1).ran(1, "a1 b1", 1..90, Some(0)).stopped(0..1, 10);
            first.fault(reboots("a1"), 10..11).slice_ran("a2 b1", 0..1, 2, 32..90).restored(30, 40)
        };
        assert_eq!([2..3, 1..3].map(|tasks| restored().stopped(tasks, 42).violations(check)), [0, 1]);
    }

    #[test]
    fn a_segment_moves_only_for_the_repair_of_its_own_tray() {
        let moved = |sick: &str, named: &str| {
            let order = Move { plan: 0, job: 1, attempt: 1, node: named.into(), ran_ms: 0, at: 20 * SECOND };
            let job = MadeUp::job(2).in_segments(1).ran(1, "a1 b1", 1..60, Some(0)).stopped(0..1, 20);
            let warned = job.fault(Harm::Sickens { node: sick.into(), fatal: false }, 5..30);
            warned.with(|history| history.moves.push(order)).violations(check)
        };
        assert_eq!([moved("a1", "a1"), moved("b1", "a1"), moved("b1", "b1")], [0, 1, 1]);
    }

    #[test]
    fn a_segment_keeps_its_ranks_and_gets_a_new_start_number() {
        assert_eq!(restarted("a2 a3 b1 b2", 22, 2).violations(check), 1);
        assert_eq!(restarted("a3 a2 b1 b2", 22, 1).violations(check), 2);
    }

    #[test]
    fn a_segment_never_runs_twice_at_once() {
        assert_eq!([19, 20].map(|at| restarted("a3 a4 b1 b2", at, 2).violations(permits::check)), [1, 0]);
    }
}
