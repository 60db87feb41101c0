//! P4, P5 and fences: how a job's own tasks stand to each other.

use std::collections::{BTreeMap, BTreeSet};

use super::attempts::{self, Attempt};
use super::isolation::overlap;
use super::outages::{Span, heard_by, unheard_since, was_harmed};
use super::permits::unknown_to_backup;
use super::{Excuse, Findings, RESTORED};
use crate::History;
use crate::history::{Answer, Call, Phase, Task, seconds};

pub fn launch(history: &History, findings: &mut Findings) {
    let (attempts, undone) = (attempts::all(history), history.undone());
    for task in &history.tasks {
        findings.require(task.unprepared.is_empty(), || {
            format!("{task} began before {} had prepared", task.unprepared.join(", "))
        });
    }
    for (&(job, number), attempt) in &attempts {
        let Some(first) = attempt.tasks.first() else { continue };
        let ranks: BTreeSet<_> = attempt.tasks.iter().map(|task| (task.role, task.rank, task.launch)).collect();
        findings.require(ranks.len() == attempt.tasks.len(), || format!("a task of {attempt} began twice"));
        if !attempt.plan.requeue {
            let is_first = attempts.range((job, 0)..(job, number)).all(|(_, earlier)| earlier.tasks.is_empty());
            let restore = history.restore().filter(|restore| undone[first.plan] && restore.begin <= first.began);
            findings.require_or(
                is_first,
                || restore.map(|_| RESTORED),
                || format!("job {job} ran again, in spite of --no-requeue"),
            );
        }
    }
    for call in &history.calls {
        let Answer::Seen(view) = call.answer else { continue };
        match attempts.get(&(view.job, view.attempt)) {
            _ if view.phase != Phase::Running => {}
            Some(attempt) => check_running(attempt, call, findings),
            None => findings.require(false, || format!("job {} was shown running, and had no nodes", view.job)),
        }
    }
    for view in history.jobs.iter().filter(|view| view.phase == Phase::Completed) {
        let last = attempts.get(&(view.job, view.attempt));
        findings.require(last.is_some_and(|last| last.has_done_its_work(history.ended)), || {
            format!("job {} is shown completed, and not all of its tasks succeeded", view.job)
        });
    }
}

/// The read showed the attempt running, so all of its tasks had begun, and they were not all long gone.
fn check_running(attempt: &Attempt, read: &Call, findings: &mut Findings) {
    let (history, slack) = (attempt.history, attempt.history.setup.slack);
    let has_begun = attempt
        .tasks
        .iter()
        .filter(|task| task.start <= 1 && !attempt.plan.is_extra(task))
        .all(|task| task.began <= read.end + slack);
    // A real task that is killed at once may not have had the time to say that it began.
    let killed = || {
        let first_read = attempt.sightings().find(|(_, view)| view.phase == Phase::Running)?.0;
        let is_news = read.begin <= heard_by(history, &attempt.nodes, first_read.end);
        attempt.cause_of_stop((first_read.end, first_read.end)).filter(|_| slack > 0 && has_begun && is_news)
    };
    findings.require_or(has_begun && attempt.is_whole(), killed, || {
        format!("{attempt} was shown running at {}, before all its tasks were", seconds(read.end))
    });
    let begun = attempt.tasks.iter().filter(|task| task.began <= read.end + slack);
    let Some(gone) = begun.map(|task| task.last_seen).max() else { return };
    let since = unheard_since(history, &attempt.nodes, read.begin);
    findings.require_or(
        gone >= read.begin,
        || {
            let unheard = (gone >= since).then_some("an exit that was yet to be heard");
            unheard.or_else(|| why_without_tasks(attempt, (since, read.end + slack)))
        },
        || format!("{attempt} was shown running at {}, with no task since {}", seconds(read.begin), seconds(gone)),
    );
}

/// An attempt outlives a slice only while another has succeeded, or is about to begin.
fn why_without_tasks(attempt: &Attempt, (from, to): Span) -> Option<Excuse> {
    let (history, starts) = (attempt.history, attempt.latest_starts(to));
    let has_succeeded = |start: &Attempt| start.tasks.iter().all(|task| task.exit == Some(0));
    let is_waiting = starts.iter().any(|(slice, start)| {
        let was_lost = || start.began().is_some_and(|began| start.fault_that_stops((began, to)).is_some());
        slice.is_some_and(|slice| !slice.extra) && (!has_succeeded(start) || was_lost())
    });
    let mut grants = history.grants.iter().filter(|one| (one.job, one.attempt) == (attempt.job, attempt.number));
    let is_starting = grants.any(|grant| grant.first.is_some() && (from..=to).contains(&grant.at));
    // A real run does not show the nodes of a slice that has yet to begin, so a fault of any may be holding it up.
    let all_nodes = Vec::from_iter(history.setup.racks.keys().cloned());
    let may_be_starting = history.setup.slack > 0 && was_harmed(history, &all_nodes, (from, to));
    if !is_waiting {
        None
    } else if starts.values().any(has_succeeded) {
        Some("a slice that waits once the rest has succeeded")
    } else {
        (is_starting || may_be_starting).then_some("a slice that was about to begin")
    }
}

pub fn segments(history: &History, findings: &mut Findings) {
    for task in &history.tasks {
        let Some(segment) = history.plans[task.plan].role(task.role).segment else { continue };
        let racks =
            |nodes: &[String]| nodes.iter().map(|node| history.setup.racks.get(node)).collect::<BTreeSet<_>>().len();
        let is_whole = task.gang.chunks(segment as usize).all(|nodes| racks(nodes) == 1);
        findings.require(is_whole, || format!("{task} has segments of {segment} on {}", task.gang.join(", ")));
    }
}

pub fn fences(history: &History, findings: &mut Findings) {
    let (mut jobs, attempts) = (BTreeMap::<u64, Vec<&Task>>::new(), attempts::all(history));
    for task in history.tasks.iter().filter(|task| history.plans[task.plan].fence_ms.is_some()) {
        jobs.entry(task.job).or_default().push(task);
    }
    for tasks in jobs.values() {
        for (old, new) in
            tasks.iter().flat_map(|old| tasks.iter().filter(|new| new.attempt > old.attempt).map(move |new| (old, new)))
        {
            findings.require_or(
                !overlap(old, new) && old.began < new.began,
                || unknown_to_backup(&attempts[&(old.job, old.attempt)], new.began),
                || format!("{old} was still there for {new}"),
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::made_up::{MadeUp, reboots};
    use super::*;
    use crate::history::{Grant, Harm, SECOND};
    use crate::roles::{Resize, Restart};

    #[test]
    fn a_job_is_not_running_before_its_tasks_are() {
        let running = || MadeUp::job(1).seen(10, 1, Phase::Running);
        assert_eq!(running().ran(1, "a1", 9..20, Some(0)).violations(launch), 0);
        assert_eq!(running().violations(launch), 1);
        let silent = || running().placed(1, "a1");
        assert_eq!(silent().real().violations(launch), 1);
        assert_eq!(silent().real().fault(reboots("a1"), 10..11).violations(launch), 0);
        assert_eq!(silent().real().fault(reboots("a1"), 20..21).violations(launch), 1);
        assert_eq!(silent().real().fault(reboots("a2"), 10..11).violations(launch), 1);
        assert_eq!(silent().seen(40, 1, Phase::Running).real().fault(reboots("a1"), 10..11).violations(launch), 1);
        // A simulated task always has the time to say that it began.
        assert_eq!(silent().fault(reboots("a1"), 10..11).violations(launch), 1);
    }

    #[test]
    fn a_peers_success_does_not_excuse_a_task_that_never_began() {
        let half = MadeUp::job(2).ran(1, "a1 a2", 9..10, Some(0)).with(|history| history.tasks.truncate(1));
        assert_eq!(half.real().seen(10, 1, Phase::Running).violations(launch), 1);
    }

    #[test]
    fn a_job_is_not_running_once_its_tasks_ends_must_have_been_heard() {
        let running = |at| MadeUp::job(1).ran(1, "a1", 1..10, Some(0)).seen(at, 1, Phase::Running);
        assert_eq!([11, 20].map(|at| running(at).violations(launch)), [0, 1]);
        assert_eq!(running(20).fault(Harm::None, 9..18).violations(launch), 0);
    }

    #[test]
    fn a_slice_does_not_wait_in_an_attempt_that_has_nothing_else() {
        // The core is lost at 10 s, and the extra ends at 20 s.
        let waiting = |exit| {
            let job = MadeUp::job(1).in_segments(1).with(|history| history.plans[0].resize = Some(Resize::Live));
            let lost = job.ran(1, "a1 a2", 1..20, exit).stopped(0..1, 10).fault(reboots("a1"), 10..11);
            lost.seen(40, 1, Phase::Running)
        };
        assert_eq!([Some(0), None].map(|exit| waiting(exit).violations(launch)), [0, 1]);
        assert_eq!(waiting(None).slice_ran("a3 a2", 0..1, 2, 50..60).violations(launch), 1);
        let placed_at = |at| {
            let grant = Grant { job: 1, attempt: 1, first: Some((0, 0)), nodes: Vec::new(), at: at * SECOND };
            waiting(None).with(|history| history.grants.push(grant)).violations(launch)
        };
        assert_eq!([39, 30].map(placed_at), [0, 1]);
    }

    #[test]
    fn a_job_completes_without_only_as_many_lost_nodes_as_it_has_running_spares() {
        let completed = |stopped, rebooted: &[&str]| {
            let job = MadeUp::job(4).in_segments(2).with(|history| {
                let role = &mut history.plans[0].roles[0];
                (role.restart, role.running_spares) = (Restart::Node, 1);
            });
            let ended = job.ran(1, "a1 a2 b1 b2", 1..60, Some(0)).stopped(stopped, 20).ended(1, Phase::Completed);
            rebooted.iter().fold(ended, |made_up, node| made_up.fault(reboots(node), 20..21)).violations(launch)
        };
        assert_eq!(completed(1..3, &["a2", "b1"]), 0);
        assert_eq!(completed(0..2, &["a1", "a2"]), 1);
        assert_eq!(completed(1..2, &["b1"]), 1);
    }

    #[test]
    fn a_restore_does_not_excuse_what_came_before_it() {
        let twice = |restore| {
            let job = MadeUp::job(1).no_requeue().fenced(5).restored(1, restore);
            let made_up = job.ran(1, "a1", 2..20, None).ran(2, "a2", 15..20, Some(0));
            [launch, fences].map(|check| made_up.violations(check))
        };
        assert_eq!([twice(14), twice(30)], [[0, 0], [1, 1]]);
    }
}
