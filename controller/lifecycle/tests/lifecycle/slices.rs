//! Segments and nodes that restart alone.

use rackem_lifecycle::Blame;
use rackem_state::bench::*;
use rackem_state::command::{Adopt, JobAction, Restore, Survivor};
use rackem_state::*;

use crate::rig::*;

pub fn by_segment(nodes: u32, segment: u32) -> JobSpec {
    restarting(Restart::Segment, spec(shape(nodes, Some(segment))))
}

pub fn retrying(spec: JobSpec) -> JobSpec {
    JobSpec { retry: Retry { failure: true, ..Retry::default() }, ..spec }
}

pub fn slice(rig: &Rig, job: JobId, rank: u32) -> Slice {
    rig.bench.job(job).slice_at(Place { rank, ..Place::default() }).unwrap()
}

#[test]
fn only_the_segment_restarts_on_a_free_tray_and_with_the_jobs_channel() {
    let mut rig = Rig::new(&[5]);
    let job = rig.submit(by_segment(4, 2));
    rig.sicken("r1t04", true);
    assert_eq!((rig.nodes(job), rig.launches(job)), ("r1t[01-03,05]".into(), vec![0, 0, 1, 1]));
    let attempt = rig.bench.job(job).attempt().unwrap();
    assert!(attempt.number == 1 && attempt.members.iter().all(|member| member.channel == attempt.members[0].channel));
    assert_eq!((slice(&rig, job, 2).state, slice(&rig, job, 2).starts), (SliceState::Running, 2));
    rig.finish(job);
    assert_eq!(rig.state(job), JobState::Completed);
}

#[test]
fn a_node_starts_again_only_after_the_first_node_which_chooses_their_port() {
    let mut rig = Rig::new(&[5]);
    let job = rig.submit(restarting(Restart::Node, spec(shape(3, None))));
    rig.stuck.extend(names("r1t[04-05]"));
    rig.sicken("r1t[01-02]", true);
    let second = rig.bench.job(job).attempt().unwrap().members[1].node.clone();
    assert!(rig.stuck.remove(&second));
    rig.pass(1);
    assert_eq!([0, 1].map(|rank| slice(&rig, job, rank).state), [SliceState::Preparing; 2]);
    rig.stuck.clear();
    rig.pass(1);
    assert_eq!([0, 1].map(|rank| slice(&rig, job, rank).state), [SliceState::Running; 2]);
}

#[test]
fn a_segment_takes_its_spare_which_is_replaced_when_a_tray_comes_free() {
    let mut rig = Rig::new(&[4, 3]);
    let other = rig.submit(spec(Shape { nodelist: names("r1t04"), ..shape(1, None) }));
    let job = rig.admit(by_segment(4, 2), &[1]).unwrap();
    let spares =
        |rig: &Rig| Vec::from_iter(rig.bench.job(job).attempt().unwrap().spares.iter().map(|one| one.node.to_string()));
    rig.sicken("r1t01", true);
    assert_eq!((rig.nodes(job), spares(&rig)), ("r1t[03,02],r2t[01-02]".into(), vec!["r2t03".into()]));
    rig.finish(other);
    assert_eq!(spares(&rig), ["r2t03", "r1t04"]);
}

#[test]
fn a_segment_moves_to_another_block_and_lets_its_survivor_go() {
    let mut rig = Rig::new(&[4, 2]);
    let job =
        rig.submit(JobSpec { shape: Shape { nodelist: names("r1t[01-03]"), ..shape(4, Some(2)) }, ..by_segment(4, 2) });
    rig.sicken("r1t04", true);
    assert_eq!(rig.nodes(job), "r1t[01-02],r2t[01-02]");
    assert!(rig.bench.node("r1t03").holds.is_empty());
}

#[test]
fn a_segment_with_nowhere_to_go_waits_while_the_rest_runs_and_goes_before_the_queue() {
    let mut rig = Rig::new(&[5]);
    let (job, other) = (rig.submit(by_segment(4, 2)), rig.gang(1, None));
    let queued = rig.gang(1, None);
    rig.sicken("r1t04", true);
    rig.pass(1_000);
    assert_eq!((rig.state(job), rig.state(queued), rig.size(job)), (JobState::Running, JobState::Pending, 3));
    assert_eq!(rig.reason(job), "segment 1 waits for nodes; it stopped for r1t04: Xid 79");
    rig.finish(other);
    assert_eq!((rig.nodes(job), rig.state(queued)), ("r1t[01-03,05]".into(), JobState::Pending));
}

#[test]
fn a_segment_preempts_what_is_past_its_lease_and_its_lost_work_is_refunded() {
    let mut rig = Rig::shared(&[5], "");
    let job = rig.submit(restarting(Restart::Segment, leased("a", shape(4, Some(2)), 60)));
    let victim = rig.lease("b", 1, 0);
    rig.pass(100);
    rig.sicken("r1t04", true);
    assert_eq!((rig.nodes(job), rig.victims()), ("r1t[01-03,05]".into(), vec![victim]));
    assert_eq!(rig.bench.state.ledger(rig.bench.now).total("a").refunded, 8 * 101_000);
}

#[test]
fn a_silent_segment_starts_elsewhere_only_once_it_is_fenced() {
    let mut rig = Rig::new(&[4, 4, 4]);
    let job = rig.submit(by_segment(4, 2));
    rig.pass(5);
    rig.firewalled.insert(name("r1t04"));
    rig.pass(5);
    rig.silence("r1t04");
    rig.pass(600);
    assert_eq!((slice(&rig, job, 2).state, rig.launches(job)), (SliceState::Stopping, vec![0; 4]));
    rig.bench.control_nodes("r1t04", command::NodeAction::ConfirmDead).unwrap();
    rig.settle();
    assert_eq!(rig.launches(job), [0, 0, 1, 1]);

    rig.silence("r1t01");
    rig.pass(40);
    assert_eq!((rig.launches(job), rig.state(job)), (vec![2, 2, 1, 1], JobState::Running));
    let left = &rig.bench.node("r1t01").holds[0];
    assert!(left.fenced && left.abandoned);
    rig.silent.clear();
    rig.pass(1);
    assert!(rig.bench.node("r1t01").holds.is_empty());
}

#[test]
fn the_last_segment_takes_the_job_back_to_the_queue() {
    let mut rig = Rig::new(&[4]);
    let job = rig.submit(by_segment(4, 2));
    rig.sicken("r1t04", true);
    rig.sicken("r1t01", true);
    assert_eq!((rig.state(job), rig.outcomes(job)), (JobState::Pending, vec![Outcome::NodeFailed]));
}

#[test]
fn a_segment_that_brings_down_tray_after_tray_has_its_job_held() {
    let mut rig = Rig::new(&[10]);
    let job = rig.submit(by_segment(4, 2));
    for _ in 0..3 {
        let last = rig.bench.job(job).attempt().unwrap().members[3].node.to_string();
        rig.sicken(&last, true);
    }
    assert!(
        rig.reason(job).starts_with("held by the controller: 3 nodes failed soon after it started"),
        "{}",
        rig.reason(job)
    );
    assert!(rig.bench.state.nodes().filter_map(|node| node.repair.as_ref()).all(|repair| repair.acquitted));
    rig.bench.control(job, JobAction::Release).unwrap();
    rig.settle();
    assert_eq!(rig.state(job), JobState::Running);
}

#[test]
fn a_segment_that_cannot_start_on_a_tray_tries_another_and_that_one_backs_off() {
    let mut rig = Rig::new(&[6]);
    let job = rig.submit(by_segment(4, 2));
    rig.refusals.insert((name("r1t05"), None), Blame::Job);
    rig.sicken("r1t04", true);
    assert_eq!((rig.nodes(job), slice(&rig, job, 2).starts), ("r1t[01-03,06]".into(), 2));
    assert!(rig.node_reason("r1t05").contains("could not start here"));
}

#[test]
fn a_node_that_restarts_alone_stays_in_its_segments_block_and_brings_its_rider() {
    let mut rig = Rig::new(&[3, 8]);
    let mut spec =
        spec_of_roles(&[("train", Shape { nodelist: names("r1t01"), ..shape(2, Some(2)) }), ("store", no_gpus(1))]);
    spec.roles[0].recovery.restart = Restart::Node;
    let job = rig.admit(spec, &[]).unwrap();
    rig.sicken("r1t01", true);
    let members = &rig.bench.job(job).attempt().unwrap().members;
    assert_eq!(Vec::from_iter(members.iter().map(|one| one.node.as_str())), ["r1t03", "r1t02", "r1t03"]);
    assert_eq!(rig.launches(job), [2, 0, 3]);
    rig.sicken("r1t02", true);
    assert_eq!(rig.reason(job), "node 1 of train waits for nodes; it stopped for r1t02: Xid 79");
}

#[test]
fn a_job_with_running_spares_completes_without_a_node_that_it_has_lost() {
    let mut rig = Rig::new(&[3]);
    let recovery = Recovery { restart: Restart::Node, running_spares: 1 };
    let job = rig.admit(JobSpec { recovery, ..spec(shape(2, None)) }, &[]).unwrap();
    assert_eq!(rig.size(job), 3);
    rig.sicken("r1t02", true);
    rig.finish(job);
    assert_eq!(rig.state(job), JobState::Completed);
}

#[test]
fn a_job_whose_only_nodes_left_are_fenced_does_not_wait_for_them() {
    let mut rig = Rig::new(&[3; 4]);
    let job = rig.submit(restarting(Restart::Node, spec(shape(2, None))));
    rig.pass(5);
    rig.silent.insert(name("r1t01"));
    rig.black_holes.insert(name("r1t02"));
    rig.pass(1);
    rig.black_holes.clear();
    rig.silence("r1t01");
    rig.pass(60);
    assert_eq!(rig.outcomes(job)[0], Outcome::NodeFailed);
    assert_eq!(rig.bench.job(job).attempts.len(), 2);
}

#[test]
fn a_segment_that_moves_for_a_repair_has_its_warning() {
    let mut rig = Rig::shared(&[5], "");
    let warning = Some(Warning { signal: 10, lead: Span::secs(20), script: false });
    let job = rig.submit(JobSpec { warning, ..restarting(Restart::Segment, leased("a", shape(4, Some(2)), 0)) });
    rig.stuck.insert(name("r1t04"));
    rig.sicken("r1t04", false);
    rig.pass(1);
    let node = rig.bench.node("r1t04");
    let order = rackem_lifecycle::orders(&rig.bench.state, node, &node.boot_id).unwrap()[0].1;
    let grace = rig.bench.state.policy().grace;
    assert_eq!(order, rackem_lifecycle::Order::Stop { warning: Some(Span::secs(20)), grace });
    assert_eq!(slice(&rig, job, 0).state, SliceState::Running);
}

#[test]
fn a_completed_segment_stands_in_for_no_other_when_the_job_is_stopped() {
    for (done, state) in [("r1t01", JobState::TimedOut), ("r1t[01-02]", JobState::Completed)] {
        let mut rig = Rig::new(&[3]);
        let job = rig.submit(JobSpec { time_limit: Some(Span::secs(10)), ..by_segment(3, 1) });
        rig.done_on.insert(name("r1t03"));
        rig.sicken("r1t03", true);
        assert_eq!(slice(&rig, job, 2).state, SliceState::Completed);
        rig.stuck.extend(names("r1t[01-02]"));
        rig.pass(10);
        assert_eq!(rig.state(job), JobState::Stopping);
        rig.done_on.extend(names(done));
        rig.stuck.clear();
        rig.settle();
        assert_eq!(rig.state(job), state);
    }
}

fn restore(rig: &mut Rig, epoch: u64, skipped_attempts: u32) {
    rig.bench.must(Command::Restore(Restore { epoch, last_job: JobId(100), skipped_attempts }));
    let survivor = |hold: &Hold| {
        let Hold { attempt, resources, channel, launch, .. } = *hold;
        Survivor { attempt, resources, channel, interrupted: false, frozen: false, launch }
    };
    for node in Vec::from_iter(rig.bench.state.nodes().cloned()) {
        let attempts = node.holds.iter().map(survivor).collect();
        rig.bench.must(Command::Adopt(Adopt { node: node.name.clone(), boot_id: node.boot_id.clone(), attempts }));
    }
    rig.settle();
}

#[test]
fn after_each_restore_a_segment_skips_once_the_start_numbers_that_it_may_have_had() {
    let mut rig = Rig::new(&[5]);
    let job = rig.submit(retrying(by_segment(4, 2)));
    let start_again = |rig: &mut Rig| {
        rig.pass_minutes(20);
        rig.crash("r1t04");
        slice(rig, job, 2).starts
    };
    assert_eq!([0; 3].map(|_| start_again(&mut rig)), [2, 3, 4]);
    restore(&mut rig, 2, 2);
    assert_eq!([0; 2].map(|_| start_again(&mut rig)), [7, 8]);
    restore(&mut rig, 3, 2);
    assert_eq!((start_again(&mut rig), slice(&rig, job, 0).starts), (11, 1));
    rig.crash("r1t01");
    assert_eq!(slice(&rig, job, 0).starts, 6);
}

#[test]
fn work_that_a_segment_has_lost_is_not_refunded_again_when_the_whole_job_stops() {
    let mut rig = Rig::shared(&[4], "");
    rig.submit(restarting(Restart::Segment, leased("a", shape(4, Some(2)), 60)));
    rig.pass(99);
    rig.sicken("r1t04", true);
    rig.sicken("r1t01", true);
    assert_eq!(rig.bench.state.ledger(rig.bench.now).total("a").refunded, 8 * 100_000 + 8 * 101_000);
}

#[test]
fn on_a_large_cluster_a_waiting_segment_seeks_victims_in_rounds_and_free_trays_at_once() {
    for is_freed in [false, true] {
        let mut rig = Rig::shared(&[5; 20], "");
        let in_first_rack = Shape { nodelist: names("r1t[01-03]"), ..shape(4, Some(2)) };
        let job = rig.submit(restarting(Restart::Segment, leased("a", in_first_rack, 60)));
        let other = rig.submit(leased("b", Shape { nodelist: names("r1t05"), ..shape(1, None) }, 1));
        rig.lease("c", 95, 60);
        rig.sicken("r1t04", true);
        // A job that arrives brings on a round, just before the other's lease ends.
        rig.bench.wait(Span::secs(57));
        rig.lease("c", 50, 0);
        rig.pass(3);
        rig.lease("c", 50, 0);
        assert_eq!(rig.size(job), 3);
        if is_freed {
            rig.finish(other)
        } else {
            rig.pass(5)
        }
        assert_eq!((rig.size(job), rig.victims().len()), (4, usize::from(!is_freed)));
    }
}

#[test]
fn once_the_rest_has_succeeded_a_segment_waits_only_as_long_as_a_gang_would() {
    for is_repaired in [false, true] {
        let mut rig = Rig::new(&[4]);
        let job = rig.submit(by_segment(4, 2));
        let queued = rig.gang(3, None);
        rig.sicken("r1t04", true);
        rig.done_on.extend(names("r1t[01-02]"));
        rig.pass_minutes(9);
        assert_eq!((rig.state(job), rig.state(queued)), (JobState::Running, JobState::Pending));
        if is_repaired {
            rig.repair("r1t04", None);
        }
        rig.pass_minutes(2);
        if is_repaired {
            assert_eq!((rig.outcomes(job), rig.size(job)), (vec![], 4));
        } else {
            assert_eq!((rig.state(job), rig.outcomes(job)), (JobState::Pending, vec![Outcome::NodeFailed]));
            assert_eq!(rig.state(queued), JobState::Running);
        }
    }
}

#[test]
fn the_late_success_of_a_fenced_segment_completes_its_job() {
    let mut with_sidecar = spec_of_roles(&[("train", shape(6, Some(2))), ("store", no_gpus(1))]);
    with_sidecar.roles[0].recovery.restart = Restart::Segment;
    with_sidecar.roles[1].sidecar = true;
    for spec in [by_segment(6, 2), with_sidecar] {
        for (minutes, state) in [(0, JobState::Running), (15, JobState::Pending)] {
            let mut rig = Rig::new(&[6]);
            let job = rig.admit(spec.clone(), &[]).unwrap();
            rig.pass(5);
            rig.silence("r1t01");
            rig.finish(job);
            rig.pass(60);
            assert_eq!(slice(&rig, job, 0).state, SliceState::Waiting);
            rig.pass_minutes(minutes);
            assert_eq!(rig.state(job), state);
            rig.silent.clear();
            rig.pass(1);
            assert_eq!((rig.state(job), rig.outcomes(job)), (JobState::Completed, vec![Outcome::Completed]));
        }
    }
}

#[test]
fn the_debug_nodes_move_off_the_only_tray_that_a_slice_with_no_lease_can_have() {
    let mut rig = Rig::shared(&[4, 4], "debug_nodes = 1");
    let job = rig.submit(restarting(Restart::Node, leased("a", shape(4, Some(4)), 0)));
    let tray = rig.bench.job(job).attempt().unwrap().members[3].node.to_string();
    rig.sicken(&tray, true);
    rig.pass_minutes(1);
    assert_eq!(rig.size(job), 3);
    rig.repair(&tray, None);
    rig.pass_minutes(1);
    assert_eq!((rig.outcomes(job), rig.size(job)), (vec![], 4));
}

/// The first node's tasks crash, and are slow to go.
fn begin_to_stop_first_node(rig: &mut Rig, job: JobId) {
    rig.stuck.insert(rig.bench.job(job).attempt().unwrap().members[0].node.clone());
    rig.crashing.insert(job);
    rig.pass(1);
    assert_eq!(slice(rig, job, 0).state, SliceState::Stopping);
}

#[test]
fn nobody_is_preempted_for_a_job_that_also_needs_the_tray_of_a_stopping_segment() {
    let mut rig = Rig::shared(&[3], "");
    let job = rig.submit(retrying(restarting(Restart::Node, leased("a", shape(2, None), 60))));
    rig.lease("b", 1, 0);
    begin_to_stop_first_node(&mut rig, job);
    let waiting = rig.lease("c", 2, 60);
    assert!(rig.victims().is_empty() && rig.bench.job(waiting).firm_claim().is_none());
}

#[test]
fn the_gpus_of_a_victims_stopping_segment_count_once() {
    let mut rig = Rig::shared(&[2], "");
    let halves = || with_gpus(2, shape(2, None)).shape;
    let job = rig.submit(retrying(restarting(Restart::Node, leased("a", halves(), 0))));
    rig.submit(leased("b", halves(), 60));
    begin_to_stop_first_node(&mut rig, job);
    let waiting = rig.lease("c", 1, 60);
    assert!(rig.victims().is_empty() && rig.bench.job(waiting).firm_claim().is_none());
}

#[test]
fn a_sidecar_is_not_warned_when_a_drained_segment_has_waited_in_vain() {
    let mut rig = Rig::shared(&[3], "[health]\nkeep_gang = '0s'");
    let mut roles = spec_of_roles(&[("train", shape(2, None)), ("server", shape(1, None))]);
    roles.roles[0].recovery.restart = Restart::Node;
    roles.roles[1].sidecar = true;
    let warning = Some(Warning { signal: 10, lead: Span::secs(20), script: false });
    let job = rig.submit(JobSpec { account: Some("a".into()), min_runtime: Some(Span::ZERO), warning, ..roles });
    let members = rig.bench.job(job).attempt().unwrap().members.clone();
    rig.sicken(members[0].node.as_str(), false);
    rig.done_on.insert(members[1].node.clone());
    rig.stuck.insert(members[2].node.clone());
    rig.pass(20);
    assert_eq!((rig.state(job), rig.outcomes(job)), (JobState::Stopping, vec![Outcome::Requeued]));
    let node = rig.bench.node(members[2].node.as_str());
    let order = rackem_lifecycle::orders(&rig.bench.state, node, &node.boot_id).unwrap()[0].1;
    assert_eq!(order, rackem_lifecycle::Order::Stop { warning: None, grace: rig.bench.state.policy().grace });
}

#[test]
fn the_rest_is_not_warned_when_a_segment_cannot_start_again() {
    let mut rig = Rig::shared(&[4], "");
    let warning = Some(Warning { signal: 10, lead: Span::secs(20), script: false });
    let spec = retrying(restarting(Restart::Segment, leased("a", shape(4, Some(2)), 60)));
    let job = rig.submit(JobSpec { warning, ..spec });
    rig.stuck.insert(name("r1t01"));
    rig.refusals.insert((name("r1t04"), Some(job)), Blame::Job);
    rig.crash("r1t04");
    for _ in 0..120 {
        if rig.state(job) == JobState::Running {
            rig.pass(1);
        }
    }
    assert_eq!((rig.state(job), rig.outcomes(job)), (JobState::Stopping, vec![Outcome::Requeued]));
    let node = rig.bench.node("r1t01");
    let order = rackem_lifecycle::orders(&rig.bench.state, node, &node.boot_id).unwrap()[0].1;
    assert_eq!(order, rackem_lifecycle::Order::Stop { warning: None, grace: rig.bench.state.policy().grace });
}
