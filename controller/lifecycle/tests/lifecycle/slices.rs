//! Segments and nodes that restart alone.

use rackem_lifecycle::Blame;
use rackem_state::bench::*;
use rackem_state::command::{Adopt, JobAction, Restore, Survivor};
use rackem_state::*;

use crate::rig::*;

fn by_segment(nodes: u32, segment: u32) -> JobSpec {
    restarting(Restart::Segment, spec(shape(nodes, Some(segment))))
}

fn slice(rig: &Rig, job: JobId, rank: u32) -> Slice {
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

fn retrying(spec: JobSpec) -> JobSpec {
    JobSpec { retry: Retry { failure: true, ..Retry::default() }, ..spec }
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
