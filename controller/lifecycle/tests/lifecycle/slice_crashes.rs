//! Crashes in jobs whose segments or nodes restart alone: which are retried, which count, and which a lost tray excuses.

use rackem_lifecycle::Blame;
use rackem_state::bench::*;
use rackem_state::*;

use crate::rig::*;
use crate::slices::{by_segment, retrying, slice};

#[test]
fn a_crash_fails_the_job_unless_it_asks_for_that_status_to_be_retried() {
    for (on_exit, never_on_exit, failure, goes_on) in [
        ("", "", false, false),
        ("", "", true, true),
        ("3", "", false, true),
        ("4", "", false, false),
        ("", "3", true, false),
    ] {
        let mut rig = Rig::new(&[4]);
        let (on_exit, never_on_exit) = (on_exit.parse().unwrap(), never_on_exit.parse().unwrap());
        let retry = Retry { failure, on_exit, never_on_exit, ..Retry::default() };
        let [sliced, whole] = [Restart::Node, Restart::Gang]
            .map(|restart| rig.submit(JobSpec { retry, ..restarting(restart, spec(shape(2, None))) }));
        rig.exit_code = Some(3);
        rig.crashing.extend([sliced, whole]);
        rig.settle();
        rig.crashing.clear();
        rig.pass(20);
        let expected = if goes_on { JobState::Running } else { JobState::Failed };
        assert_eq!([rig.state(sliced), rig.state(whole)], [expected; 2], "{retry:?}");
        assert_eq!((rig.bench.job(sliced).attempts.len(), rig.launches(sliced)[1]), (1, 0));
    }
}

#[test]
fn a_segment_that_keeps_crashing_ends_its_job() {
    let mut rig = Rig::new(&[4]);
    let job = rig.submit(JobSpec { retry: Retry { failure: true, ..Retry::default() }, ..by_segment(4, 2) });
    rig.crashing.insert(job);
    rig.pass_minutes(60);
    assert_eq!((rig.state(job), rig.outcomes(job)), (JobState::Failed, vec![Outcome::Failed]));
}

#[test]
fn a_crash_beside_a_segment_that_has_lost_its_tray_restarts_the_gang() {
    for segment in [1, 2] {
        let mut rig = Rig::new(&[4]);
        let job = rig.submit(by_segment(4, segment));
        rig.sicken("r1t04", true);
        rig.crashing.insert(job);
        rig.settle();
        assert_eq!((rig.state(job), rig.outcomes(job)), (JobState::Pending, vec![Outcome::NodeFailed]));
    }
}

#[test]
fn running_spares_do_not_make_up_for_a_crash() {
    let mut rig = Rig::new(&[3]);
    let recovery = Recovery { restart: Restart::Node, running_spares: 1 };
    let job = rig.admit(JobSpec { recovery, ..spec(shape(2, None)) }, &[]).unwrap();
    rig.done_on.extend(names("r1t[01-02]"));
    rig.stuck.insert(name("r1t03"));
    rig.black_holes.insert(name("r1t03"));
    rig.pass(1);
    rig.stuck.clear();
    rig.pass(1);
    assert_eq!(rig.state(job), JobState::Failed);
}

#[test]
fn a_segment_that_cannot_start_after_its_own_crash_earns_no_refund_and_no_new_lease_in_place() {
    let mut rig = Rig::shared(&[4], "");
    let spec = restarting(Restart::Segment, leased("a", shape(4, Some(2)), 60));
    let job = rig.submit(JobSpec { retry: Retry { failure: true, ..Retry::default() }, ..spec });
    rig.pass_minutes(20);
    rig.refusals.insert((name("r1t04"), Some(job)), Blame::Job);
    rig.black_holes.insert(name("r1t04"));
    rig.pass(120);
    assert_eq!(rig.outcomes(job)[0], Outcome::Requeued);
    let [first, second, ..] = &rig.bench.job(job).attempts[..] else { panic!("it has not been tried again") };
    assert_eq!(first.first_failure.as_ref().unwrap().to_string(), "r1t04: no such folder");
    assert!(!second.mended && rig.bench.job(job).requeued.is_some());
    assert_eq!(rig.bench.state.ledger(rig.bench.now).total("a").refunded, 0);
}

#[test]
fn a_crash_soon_after_a_lost_segment_is_back_is_the_trays_fault_and_a_later_one_is_not() {
    for (minutes, outcome) in [(10, Outcome::NodeFailed), (20, Outcome::Failed)] {
        let mut rig = Rig::new(&[5]);
        let job = rig.submit(by_segment(4, 2));
        rig.sicken("r1t04", true);
        rig.pass_minutes(minutes);
        rig.crashing.insert(job);
        rig.settle();
        assert_eq!(rig.outcomes(job)[0], outcome);
    }
}

#[test]
fn segments_that_crash_together_count_once_and_a_segment_that_crashes_again_counts_again() {
    let mut rig = Rig::new(&[6]);
    let job = rig.submit(retrying(by_segment(6, 2)));
    rig.crash("r1t01,r1t03");
    assert_eq!((rig.bench.job(job).strikes.all, rig.launches(job)), (1, vec![1, 1, 2, 2, 0, 0]));
    rig.crash("r1t01");
    assert_eq!(rig.bench.job(job).strikes.all, 2);
}

#[test]
fn the_last_segments_crash_counts_only_if_it_has_started_since_the_last_that_counted() {
    for (has_started_since, strikes) in [(false, 1), (true, 2)] {
        let mut rig = Rig::new(&[4]);
        let job = rig.submit(retrying(by_segment(4, 2)));
        if has_started_since {
            rig.crash("r1t03");
        }
        rig.bench.control_nodes("r1t01", command::NodeAction::Drain).unwrap();
        rig.crash("r1t01");
        assert_eq!((slice(&rig, job, 0).state, rig.bench.job(job).strikes.all), (SliceState::Waiting, 1));
        rig.crash("r1t03");
        assert_eq!((rig.outcomes(job), rig.bench.job(job).strikes.all), (vec![Outcome::Failed], strikes));
    }
}

#[test]
fn a_new_crash_counts_when_the_last_segment_follows_it_before_it_has_stopped() {
    let mut rig = Rig::new(&[4]);
    let job = rig.submit(retrying(by_segment(4, 2)));
    rig.crash("r1t01");
    rig.stuck.insert(name("r1t01"));
    rig.crash("r1t01");
    rig.crash("r1t03");
    rig.stuck.clear();
    rig.pass(2);
    assert_eq!((rig.outcomes(job), rig.bench.job(job).strikes.all), (vec![Outcome::Failed], 2));
}

#[test]
fn of_segments_that_crash_together_the_first_to_fail_gives_the_exit_status() {
    for nodes in [3, 4] {
        let mut rig = Rig::new(&[nodes]);
        let job = rig.submit(by_segment(nodes, 1));
        for (node, unix_ms, exit_code) in [("r1t01", 20, 1), ("r1t02", 10, 7), ("r1t03", 30, 1)] {
            rig.crashes.insert(name(node), Crash { unix_ms, exit_code });
        }
        rig.settle();
        assert_eq!(rig.bench.job(job).exit_code(), Some(7));
    }
}

/// Of three segments, the second lost `r1t04` some minutes ago. Then the tasks on these nodes exit with status 7.
fn crash_after_a_loss(retry: Retry, minutes: u64, hostlist: &str) -> Job {
    let mut rig = Rig::new(&[7]);
    let job = rig.submit(JobSpec { retry, ..by_segment(6, 2) });
    rig.sicken("r1t04", true);
    rig.pass_minutes(minutes);
    let crashes = (0..).zip(names(hostlist)).map(|(unix_ms, node)| (node, Crash { unix_ms, exit_code: 7 }));
    rig.crashes.extend(crashes);
    rig.settle();
    Job::clone(rig.bench.job(job))
}

#[test]
fn a_crash_soon_after_a_loss_is_excused_whichever_segment_goes_first_and_stays_on_record() {
    for hostlist in ["r1t01", "r1t03", "r1t03,r1t01", "r1t01,r1t03,r1t05", "r1t03,r1t05,r1t01"] {
        let attempt = crash_after_a_loss(Retry::default(), 10, hostlist).attempts[0].clone();
        assert_eq!(attempt.stopped.as_ref().unwrap().outcome, Outcome::NodeFailed, "{hostlist}");
        let failure = attempt.first_failure.as_ref().unwrap();
        assert_eq!(failure.to_string(), format!("{}: exited with 1, soon after r1t04 failed: Xid 79", &hostlist[..5]));
        assert_eq!((failure.exit_code, failure.last_lines.as_str()), (Some(7), "Traceback"));
        let late = crash_after_a_loss(Retry::default(), 20, hostlist);
        assert_eq!((late.state, late.attempts.len()), (JobState::Failed, 1), "{hostlist}");
    }
}

#[test]
fn a_loss_does_not_excuse_a_status_that_is_never_to_be_retried() {
    let retry = Retry { failure: true, never_on_exit: "7".parse().unwrap(), ..Retry::default() };
    for hostlist in ["r1t01", "r1t03", "r1t01,r1t03,r1t05"] {
        let job = crash_after_a_loss(retry, 1, hostlist);
        assert_eq!((job.state, job.attempts.len(), job.exit_code()), (JobState::Failed, 1, Some(7)), "{hostlist}");
    }
}

#[test]
fn the_refusal_of_statuses_to_retry_without_requeueing_names_them() {
    let retry = Retry { on_exit: "3".parse().unwrap(), ..Retry::default() };
    let refusal = Rig::new(&[2]).admit(JobSpec { retry, requeue: false, ..spec(shape(2, None)) }, &[]).unwrap_err();
    assert!(refusal.contains("--no-requeue rules out --requeue-on-exit"), "{refusal}");
}

#[test]
fn a_loss_also_excuses_the_crash_of_a_role_that_restarts_the_gang() {
    for (minutes, outcome) in [(10, Outcome::NodeFailed), (20, Outcome::Failed)] {
        let mut rig = Rig::new(&[4]);
        let mut spec = spec_of_roles(&[("train", shape(2, None)), ("eval", shape(1, None))]);
        spec.roles[0].recovery.restart = Restart::Segment;
        let job = rig.admit(spec, &[]).unwrap();
        let members = rig.bench.job(job).attempt().unwrap().members.clone();
        rig.sicken(members[0].node.as_str(), true);
        rig.pass_minutes(minutes);
        rig.crash(members[2].node.as_str());
        assert_eq!(rig.outcomes(job), [outcome]);
    }
}

#[test]
fn a_segments_first_few_crashes_after_a_loss_do_not_count() {
    let mut rig = Rig::new(&[7]);
    let job = rig.submit(retrying(by_segment(6, 2)));
    rig.sicken("r1t04", true);
    let strikes = [0; 4].map(|_| {
        rig.crash("r1t01");
        rig.bench.job(job).strikes.all
    });
    assert_eq!((strikes, rig.outcomes(job)), ([0, 0, 0, 1], vec![]));
}

#[test]
fn crashes_that_a_loss_has_excused_do_not_count_as_crashes_beside_a_sign() {
    let mut rig = Rig::new(&[7]);
    let job = rig.submit(retrying(by_segment(6, 2)));
    rig.sicken("r1t04", true);
    (0..3).for_each(|_| rig.crash("r1t01"));
    rig.pass_minutes(20);
    rig.signs.insert(name("r1t01"), "Xid 94".into());
    rig.crash("r1t01");
    assert_eq!((rig.bench.job(job).strikes.all, slice(&rig, job, 0).state), (0, SliceState::Running));
    assert!(rig.bench.node("r1t01").backoff.is_none());
}

#[test]
fn no_segment_is_committed_in_the_plan_in_which_anothers_crash_stops_the_attempt() {
    let mut rig = Rig::new(&[7]);
    let job = rig.submit(by_segment(6, 2));
    rig.stuck.extend(names("r1t01,r1t07"));
    rig.sicken("r1t04", true);
    rig.pass(2);
    rig.crash("r1t01");
    assert_eq!([0, 2].map(|rank| slice(&rig, job, rank).state), [SliceState::Stopping, SliceState::Preparing]);
    rig.stuck.clear();
    rig.settle();
    assert_eq!(rig.outcomes(job), [Outcome::NodeFailed]);
}
