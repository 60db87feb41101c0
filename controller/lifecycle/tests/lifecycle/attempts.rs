//! Gangs from start to end, and nodes that fail under them.

use std::collections::BTreeSet;

use rackem_lifecycle::*;
use rackem_state::bench::*;
use rackem_state::command::JobAction;
use rackem_state::*;

use crate::rig::*;

#[test]
fn a_gang_costs_the_same_entries_whatever_its_size() {
    let entries = [1, 72].map(|nodes| {
        let mut rig = Rig::new(&[18; 4]);
        let before = rig.bench.state.index();
        let job = rig.gang(nodes, None);
        rig.finish(job);
        assert_eq!(rig.state(job), JobState::Completed);
        rig.bench.state.index() - before
    });
    assert_eq!(entries, [6, 6]);
}

#[test]
fn a_time_limit_survives_a_new_leader() {
    let mut rig = Rig::new(&[1]);
    let job = rig.submit(JobSpec { time_limit: Some(Span::secs(60)), ..spec(shape(1, None)) });
    rig.pass(59);
    rig.planner = Planner::new(rig.bench.now);
    rig.settle();
    assert_eq!(rig.state(job), JobState::Running);
    rig.pass(1);
    assert_eq!(rig.state(job), JobState::TimedOut);
}

#[test]
fn a_new_leader_restarts_every_nodes_clock() {
    let mut rig = Rig::new(&[3]);
    let job = rig.gang(2, None);
    rig.silence("r1t02");
    rig.pass(29);
    rig.planner = Planner::new(rig.bench.now);
    rig.pass(29);
    assert_eq!((rig.count(Liveness::Suspect), rig.state(job)), (1, JobState::Running));
    rig.pass(1);
    // The old leader may have renewed its permit for a moment longer.
    assert_eq!((rig.count(Liveness::Down), rig.state(job)), (1, JobState::Stopping));
    rig.pass(1);
    assert_eq!(rig.bench.job(job).attempt().unwrap().number, 2);
}

#[test]
fn a_mass_silence_gets_the_longer_timeout() {
    let mut rig = Rig::new(&[6]);
    rig.settle();
    rig.silence("r1t[01-05]");
    rig.pass(100);
    assert_eq!(rig.count(Liveness::Suspect), 5);
    rig.silent = BTreeSet::from([name("r1t01")]);
    rig.pass(29);
    assert_eq!((rig.count(Liveness::Alive), rig.count(Liveness::Suspect)), (5, 1));
    rig.silence("r1t[01-06]");
    rig.pass(301);
    assert_eq!(rig.count(Liveness::Down), 6);
}

#[test]
fn a_gang_with_no_reachable_node_waits_out_the_lost_timeout() {
    let mut rig = Rig::new(&[2]);
    let job = rig.gang(1, None);
    rig.silence("r1t01");
    rig.pass(30 + 299);
    assert!(rig.reason(job).starts_with("r1t01: the node stopped answering; no answer from r1t01, where"));
    rig.pass(1);
    assert_eq!(rig.bench.job(job).attempt().unwrap().members[0].node, name("r1t02"));
}

#[test]
fn a_node_that_never_prepares_is_named_and_avoided() {
    let mut rig = Rig::new(&[3]);
    rig.stuck.insert(name("r1t02"));
    let job = rig.gang(2, None);
    rig.pass(299);
    assert_eq!(rig.state(job), JobState::Preparing);
    rig.pass(1);
    rig.stuck.clear();
    rig.settle();
    let attempts = &rig.bench.job(job).attempts;
    assert_eq!(attempts[0].first_failure.as_ref().unwrap().to_string(), "r1t02: not ready within 5m: r1t02");
    assert_eq!((rig.state(job), attempts[1].members[1].node.as_str()), (JobState::Running, "r1t03"));
    rig.pass(10);
    assert!(rig.bench.node("r1t02").takes_work());
}

#[test]
fn a_job_that_hangs_every_node_is_itself_to_blame() {
    let mut rig = Rig::new(&[2]);
    rig.stuck.extend(["r1t01", "r1t02"].map(name));
    let job = rig.gang(2, None);
    rig.pass(300);
    rig.stuck.clear();
    rig.settle();
    assert_eq!(rig.state(job), JobState::Failed);
    assert!(rig.bench.state.nodes().all(|node| node.takes_work()));
}

#[test]
fn a_process_that_will_not_die_withholds_only_its_node() {
    let mut rig = Rig::new(&[2]);
    let job = rig.gang(2, None);
    rig.stuck.insert(name("r1t02"));
    rig.bench.control(job, JobAction::Cancel).unwrap();
    rig.pass(2);
    assert!(rig.bench.node("r1t01").holds.is_empty());
    rig.pass(90);
    assert_eq!(rig.state(job), JobState::Cancelled);
    assert!(rig.node_reason("r1t02").contains("channel 1 are withheld"));
    let [whole, small] = [2, 1].map(|nodes| rig.gang(nodes, None));
    assert_eq!([whole, small].map(|job| rig.state(job)), [JobState::Pending, JobState::Running]);
    rig.stuck.clear();
    rig.settle();
    assert!(rig.bench.node("r1t02").holds.is_empty());
}

#[test]
fn a_tray_that_dies_with_the_leader_is_down_one_timeout_after_the_election() {
    let mut rig = Rig::new(&[18, 18]);
    let jobs = [17, 18, 1].map(|nodes| rig.gang(nodes, Some(nodes)));
    let dead = rig.bench.job(jobs[2]).attempt().unwrap().members[0].node.clone();
    rig.silent.insert(dead.clone());
    rig.bench.wait(Span::secs(1));
    rig.planner = rackem_lifecycle::Planner::new(rig.bench.now);
    rig.pass(29);
    assert_eq!(rig.bench.node(dead.as_str()).liveness, Liveness::Suspect);
    rig.pass(1);
    assert!(rig.bench.state.nodes().all(|node| (node.liveness == Liveness::Down) == (node.name == dead)));
    assert_eq!(jobs.map(|job| rig.state(job)), [JobState::Running, JobState::Running, JobState::Stopping]);
}
