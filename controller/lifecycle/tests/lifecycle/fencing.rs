//! When a silent node's work may start elsewhere, and who the witnesses are.

use rackem_lifecycle::{Testimony, permitted};
use rackem_state::bench::*;
use rackem_state::command::{JobAction, NodeAction};
use rackem_state::*;

use crate::rig::*;

fn witnesses(rig: &Rig) -> String {
    rackem_topology::hostlist::compress(rig.bench.state.panel().unwrap().witnesses.iter().map(|seat| &seat.node))
}

#[test]
fn no_block_holds_a_majority_of_the_witnesses_unless_too_few_would_be_left() {
    for (racks, expected) in [
        (&[1][..], "r1t01"),
        (&[18], "r1t[01-05]"),
        (&[18, 1], "r1t[01-04],r2t01"),
        (&[18, 18], "r1t[01-02],r2t[01-02]"),
        (&[4, 4, 4], "r1t[01-02],r2t[01-02],r3t01"),
        (&[2; 6], "r1t01,r2t01,r3t01,r4t01,r5t01"),
    ] {
        let mut rig = Rig::new(racks);
        rig.settle();
        assert_eq!(witnesses(&rig), expected);
    }
}

#[test]
fn a_dead_rack_is_fenced_as_it_is_declared_down_and_its_witnesses_are_replaced() {
    let mut rig = Rig::new(&[4, 6]);
    let blocker = rig.submit(spec(Shape { nodelist: names("r2t[01-04]"), ..shape(4, None) }));
    let job = rig.gang(6, Some(2));
    rig.finish(blocker);
    assert_eq!(rig.nodes(job), "r1t[01-04],r2t[05-06]");
    rig.pass(5);
    rig.silence("r1t[01-04]");
    rig.pass(29);
    assert_eq!(rig.bench.job(job).attempts.len(), 1);
    rig.pass(1);
    assert_eq!((rig.nodes(job).contains("r1t"), rig.state(job)), (false, JobState::Running));
    rig.pass(1);
    assert_eq!((witnesses(&rig).as_str(), rig.bench.state.panels().len()), ("r2t[01-05]", 1));

    // Back, and yet to hear of the stop: its permit is not renewed.
    rig.silent.clear();
    rig.stuck.extend(names("r1t[01-04]"));
    rig.pass(1);
    let returned = rig.bench.node("r1t01");
    assert_eq!((returned.liveness, returned.holds.len(), permitted(returned).count()), (Liveness::Alive, 1, 0));
}

#[test]
fn without_enough_witnesses_the_job_waits_and_says_why() {
    let mut rig = Rig::new(&[12]);
    let job = rig.submit(spec(Shape { nodelist: names("r1t[01,09]"), ..shape(2, None) }));
    rig.silence("r1t[01-03]");
    rig.pass(3_600);
    assert_eq!(rig.state(job), JobState::Stopping);
    assert!(rig.reason(job).contains("until enough witnesses"), "{}", rig.reason(job));
    rig.bench.control(job, JobAction::Cancel).unwrap();
    rig.pass(600);
    assert_eq!(rig.state(job), JobState::Stopping);
    rig.silent.remove(&name("r1t02"));
    rig.pass(1);
    assert_eq!(rig.state(job), JobState::Cancelled);
}

#[test]
fn witnesses_that_have_vouched_must_be_led_for_a_whole_permit() {
    let mut rig = Rig::new(&[8]);
    let job = rig.submit(spec(Shape { nodelist: names("r1t[07,08]"), ..shape(2, None) }));
    rig.silence("r1t[01-03,08]");
    rig.pass(60);
    let (vouched, witness) = (rig.bench.now, name("r1t01"));
    for second in 1..=31 {
        assert_eq!(rig.state(job), JobState::Stopping, "{second}");
        rig.bench.wait(Span::secs(1));
        rig.planner.testify(&witness, Testimony::new(rig.bench.now, rig.bench.now.since(vouched), rig.bench.now));
        rig.settle();
        if rig.state(job) != JobState::Stopping {
            return assert_eq!(second, 30);
        }
    }
    panic!("{}", rig.reason(job));
}

#[test]
fn a_node_behind_a_firewall_is_fenced_only_once_it_has_given_up_its_exemption() {
    let mut rig = Rig::new(&[8]);
    rig.firewalled.extend(names("r1t[07-08]"));
    let jobs =
        ["r1t[05,07]", "r1t[06,08]"].map(|list| rig.submit(spec(Shape { nodelist: names(list), ..shape(2, None) })));
    assert!(rig.node_reason("r1t07").contains("cannot reach the witnesses"));
    rig.firewalled.remove(&name("r1t08"));
    rig.pass(1);
    rig.silence("r1t[07-08]");
    rig.pass(3_600);
    assert_eq!(jobs.map(|job| rig.state(job)), [JobState::Stopping, JobState::Pending]);
    rig.bench.control_nodes("r1t07", NodeAction::ConfirmDead).unwrap();
    assert_eq!(rig.state(jobs[0]), JobState::Pending);
}

#[test]
fn a_shorter_node_timeout_waits_out_the_permits_that_were_given() {
    let mut rig = Rig::new(&[8]);
    let on = |list| spec(Shape { nodelist: names(list), ..shape(2, None) });
    let old = rig.submit(on("r1t[05,07]"));
    rig.configure("[policy]\nnode_timeout = '3s'");
    let new = rig.submit(on("r1t[06,08]"));
    rig.silence("r1t[07-08]");
    rig.pass(4);
    assert_eq!([old, new].map(|job| rig.state(job)), [JobState::Stopping, JobState::Pending]);
    rig.pass(25);
    assert_eq!(rig.state(old), JobState::Stopping);
    rig.pass(2);
    assert_eq!(rig.state(old), JobState::Pending);
}
