//! What becomes of a job must not depend on the order in which its segments stop and start.

use rackem_state::bench::*;
use rackem_state::command::{ChangeSlice, Freed, Release, SettleSlice, SliceStep, StopSlice};
use rackem_state::*;

use crate::rig::*;

#[test]
fn the_first_crash_decides_whichever_segment_is_released_first() {
    let cases = [([7, 1], (JobState::Running, None)), ([1, 7], (JobState::Failed, Some(1)))];
    for ((statuses, expected), last) in cases.into_iter().flat_map(|case| [(case, "r1t02"), (case, "r1t04")]) {
        let mut rig = Rig::new(&[6]);
        let retry = Retry { on_exit: "7".parse().unwrap(), ..Retry::default() };
        let job = rig.submit(JobSpec { retry, ..restarting(Restart::Segment, spec(shape(6, Some(2)))) });
        rig.stuck.extend(names("r1t02,r1t04"));
        for (node, exit_code) in ["r1t01", "r1t03"].into_iter().zip(statuses) {
            rig.exit_code = Some(exit_code);
            rig.crash(node);
        }
        rig.stuck.retain(|node| *node == name(last));
        rig.pass(1);
        rig.stuck.clear();
        rig.pass(20);
        assert_eq!((rig.state(job), rig.bench.job(job).exit_code()), expected, "{last} is released last");
    }
}

/// Four segments of two. The second node of each of the first three is slow to stop.
fn slow_to_stop(retry: Retry) -> (Rig, JobId) {
    let mut rig = Rig::new(&[10]);
    let retry = Retry { on_exit: "7".parse().unwrap(), ..retry };
    let job = rig.submit(JobSpec { retry, ..restarting(Restart::Segment, spec(shape(8, Some(2)))) });
    rig.stuck.extend(names("r1t02,r1t04,r1t06"));
    (rig, job)
}

fn exit(rig: &mut Rig, node: &str, exit_code: u32) {
    rig.exit_code = Some(exit_code);
    rig.crash(node);
}

fn release(rig: &mut Rig, node: &str) {
    rig.stuck.remove(&name(node));
    rig.pass(1);
}

#[test]
fn the_first_crash_still_decides_when_its_segment_has_crashed_again() {
    let (mut rig, job) = slow_to_stop(Retry::default());
    exit(&mut rig, "r1t01", 7);
    exit(&mut rig, "r1t03", 1);
    release(&mut rig, "r1t02");
    exit(&mut rig, "r1t01", 7);
    rig.stuck.clear();
    rig.pass(60);
    assert_eq!((rig.state(job), rig.outcomes(job)), (JobState::Running, vec![Outcome::Failed]));
}

#[test]
fn the_first_crash_decides_soon_after_another_segments_has_counted() {
    for first_released in ["r1t02", "r1t04"] {
        let (mut rig, job) = slow_to_stop(Retry::default());
        exit(&mut rig, "r1t07", 7);
        rig.pass(30);
        exit(&mut rig, "r1t01", 7);
        exit(&mut rig, "r1t03", 1);
        release(&mut rig, first_released);
        rig.stuck.clear();
        rig.pass(60);
        assert_eq!(rig.state(job), JobState::Running, "{first_released} is released first");
    }
}

#[test]
fn a_crash_that_a_trays_fault_has_explained_decides_nothing() {
    let (mut rig, job) = slow_to_stop(Retry { never_on_exit: "3".parse().unwrap(), ..Retry::default() });
    for (node, exit_code) in [("r1t01", 3), ("r1t03", 7), ("r1t05", 1)] {
        exit(&mut rig, node, exit_code);
    }
    release(&mut rig, "r1t04");
    rig.sicken("r1t02", true);
    rig.stuck.clear();
    rig.pass(60);
    assert_eq!((rig.state(job), rig.outcomes(job)), (JobState::Running, vec![Outcome::NodeFailed]));
}

#[test]
fn a_segment_that_prepares_is_not_refunded_again_when_the_whole_job_stops() {
    let mut rig = Rig::shared(&[5], "");
    let job = rig.submit(restarting(Restart::Segment, leased("a", shape(4, Some(2)), 60)));
    rig.pass(99);
    rig.stuck.insert(name("r1t05"));
    rig.sicken("r1t04", true);
    let slice = rig.bench.job(job).slice_at(Place { rank: 2, ..Place::default() }).unwrap();
    assert_eq!(slice.state, SliceState::Preparing);
    let attempt = rig.bench.job(job).live_attempt().unwrap().0;
    let failure = Some(Failure::of_node(&name("r1t01"), "a role that restarts whole has lost it"));
    let stop = command::Stop { attempt, outcome: Outcome::NodeFailed, failure, blamed: Vec::new() };
    rig.bench.must(Command::Stop(stop));
    rig.stuck.clear();
    rig.pass(1);
    assert_eq!(rig.bench.state.ledger(rig.bench.now).total("a").refunded, 2 * 8 * 100_000);
}

#[test]
fn a_core_that_pauses_on_its_own_nodes_outlasts_its_last_extra() {
    let mut rig = Rig::shared(&[4], "");
    let spec = restarting(Restart::Segment, resizing(Some(Resize::Live), 4, leased("a", shape(2, Some(2)), 60)));
    let job = rig.submit(JobSpec { retry: Retry { failure: true, ..Retry::default() }, ..spec });
    (0..3).for_each(|_| rig.crash("r1t01"));
    assert!(rig.bench.job(job).slice_at(Place::default()).unwrap().not_before.is_some());
    let other = rig.lease("b", 2, 60);
    rig.pass(20);
    assert_eq!((rig.state(other), rig.state(job), rig.outcomes(job)), (JobState::Running, JobState::Running, vec![]));
}

#[test]
fn a_late_success_counts_on_either_side_of_a_stop_that_leaves_no_hold() {
    let cases = [(true, JobState::Completed), (false, JobState::Pending)];
    for ((succeeded, expected), is_stop_first) in cases.into_iter().flat_map(|case| [(case, false), (case, true)]) {
        let mut rig = Rig::shared(&[2], "");
        let spec = resizing(Some(Resize::Live), 2, leased("a", shape(1, Some(1)), 60));
        let job = rig.submit(restarting(Restart::Segment, spec));
        let attempt = rig.bench.job(job).live_attempt().unwrap().0;
        let members = rig.bench.job(job).attempt().unwrap().members.clone();
        let [core, extra] = &members[..] else { panic!("it has not grown") };
        let change = |member: &Member, step: SliceStep| {
            let first = Place { rank: u32::from(member.extra), ..Place::default() };
            Command::ChangeSlice(ChangeSlice { attempt, first, launch: member.launch, step })
        };
        let freed = |member: &Member, succeeded: bool| {
            let nodes = vec![Freed { node: member.node.clone(), acted_on: u64::MAX, succeeded, launch: member.launch }];
            Command::Release(Release { attempt, nodes, failure: None, exit_code: None, steps: None })
        };
        let failure = Some(Failure::of_node(&core.node, "it is silent"));
        let lost = StopSlice { outcome: Outcome::NodeFailed, failure: failure.clone(), by: None };
        rig.bench.must(change(core, SliceStep::Stop(lost)));
        rig.bench.must(change(core, SliceStep::Settle(SettleSlice {})));
        let gives_way = StopSlice { outcome: Outcome::Preempted, failure: None, by: None };
        rig.bench.must(change(extra, SliceStep::Stop(gives_way)));
        rig.bench.must(freed(extra, false));

        let stop = Command::Stop(command::Stop { attempt, outcome: Outcome::NodeFailed, failure, blamed: Vec::new() });
        let late = freed(core, succeeded);
        for command in if is_stop_first { [stop, late] } else { [late, stop] } {
            rig.bench.must(command);
        }
        assert_eq!(rig.state(job), expected, "the stop is first: {is_stop_first}");
    }
}
