//! Sick nodes are drained, repaired and taken back.

use std::sync::Arc;

use rackem_lifecycle::{conditions, repair_order};
use rackem_scheduler::{Capacity, check_possible};
use rackem_state::bench::*;
use rackem_state::command::*;
use rackem_state::*;

use crate::rig::*;

fn phase(rig: &Rig, node: &str) -> Option<Phase> {
    rig.bench.node(node).repair.as_ref().map(|repair| repair.phase)
}

fn needed_person(rig: &Rig) -> Vec<bool> {
    rig.bench.state.past_repairs().map(|repair| repair.needed_person).collect()
}

#[test]
fn a_warning_drains_at_the_end_of_the_lease_and_the_gang_goes_on() {
    let mut rig = Rig::shared(&[3], "");
    let gang = rig.lease("a", 2, 60);
    rig.sicken("r1t01", false);
    rig.pass_minutes(59);
    assert_eq!((phase(&rig, "r1t01"), rig.outcomes(gang)), (Some(Phase::Draining), vec![]));
    rig.pass(61);
    assert_eq!((rig.outcomes(gang), rig.nodes(gang).as_str()), (vec![Outcome::Preempted], "r1t[03,02]"));
    rig.repair("r1t01", None);
    assert!(rig.bench.node("r1t01").takes_work());
    assert_eq!(needed_person(&rig), [false]);
}

#[test]
fn only_a_node_with_jobs_waits_for_their_leases() {
    let mut rig = Rig::new(&[1]);
    rig.gang(1, None);
    rig.sicken("r1t01", false);
    rig.pass(3);
    assert!(rig.node_reason("r1t01").ends_with("as its jobs' leases end"));
    let mut empty = Node::clone(rig.bench.node("r1t01"));
    empty.holds.clear();
    let listed = conditions(&rig.bench.state, Capacity::default().follow(&rig.bench.state), &empty);
    assert_eq!(listed[1].text, "waits for its repair to begin");
}

#[test]
fn a_warning_that_passes_is_no_repair() {
    let mut rig = Rig::new(&[1]);
    rig.gang(1, None);
    rig.sicken("r1t01", false);
    rig.pass_minutes(600);
    assert_eq!(phase(&rig, "r1t01"), Some(Phase::Draining));
    rig.troubles.clear();
    rig.pass(1);
    assert_eq!((phase(&rig, "r1t01"), needed_person(&rig)), (None, vec![]));
}

#[test]
fn warnings_wait_for_their_turn_in_the_block_and_the_cluster() {
    let mut rig = Rig::new(&[18, 18, 18]);
    rig.sicken("r1t[01-04]", false);
    rig.sicken("r2t[01-02]", false);
    let out = |rig: &Rig| {
        rackem_topology::hostlist::compress(
            rig.bench.state.nodes().filter(|node| !node.takes_work()).map(|node| &node.name),
        )
    };
    assert_eq!(out(&rig), "r1t[01-02],r2t01");
    assert!(rig.node_reason("r1t03").contains("the limits on drains have yet to give it a turn"));
    rig.repair("r1t01", None);
    rig.pass(1);
    assert_eq!(out(&rig), "r1t[02-03],r2t01");
    rig.sicken("r1t09", true);
    assert_eq!(out(&rig), "r1t[02-03,09],r2t01");
    rig.repair("r1t02", None);
    rig.pass(1);
    assert_eq!(out(&rig), "r1t[03-04,09],r2t01");

    rig.faulty.insert(name("r1t10"));
    rig.troubles
        .insert(name("r1t10"), vec![Trouble { check: "memory".into(), fatal: false, message: "Xid 79".into() }]);
    rig.pass(3);
    assert_eq!(rig.node_reason("r1t10"), "warning: Xid 79; being repaired");
}

#[test]
fn a_repair_that_fails_or_hangs_needs_a_person_and_a_resume_tries_again() {
    let mut rig = Rig::new(&[2]);
    rig.sicken("r1t[01-02]", true);
    let failed_at = rig.bench.now;
    rig.pass(1);
    rig.repair("r1t01", Some("the hook exited with 1"));
    rig.pass_minutes(30);
    assert_eq!(rig.node_reason("r1t01"), "fatal: Xid 79; needs a person: the hook exited with 1");
    assert!(rig.node_reason("r1t02").ends_with("it has not finished its repair within 30m"));
    let listed = conditions(&rig.bench.state, Capacity::default().follow(&rig.bench.state), rig.bench.node("r1t01"));
    assert!(listed[0].since == Some(failed_at) && listed[1].since > Some(failed_at));

    rig.bench.control_nodes("r1t01", NodeAction::Resume).unwrap();
    assert!(repair_order(rig.bench.node("r1t01")).unwrap().only_check);
    rig.repair("r1t01", Some("unchanged"));
    rig.pass(1);
    assert!(!repair_order(rig.bench.node("r1t01")).unwrap().only_check);
    ["r1t01", "r1t02"].into_iter().for_each(|node| rig.repair(node, None));
    assert_eq!(needed_person(&rig), [true, true]);
}

#[test]
fn a_repeat_offender_stays_out_until_it_is_resumed() {
    let mut rig = Rig::new(&[1]);
    let fail = |rig: &mut Rig| (rig.sicken("r1t01", true), rig.pass(1));
    for days in [8, 0, 0, 0] {
        fail(&mut rig);
        rig.repair("r1t01", None);
        rig.bench.wait(Span::days(days));
    }
    fail(&mut rig);
    rig.troubles.clear();
    rig.pass_minutes(60);
    assert_eq!(rig.node_reason("r1t01"), "kept out until it is resumed: it has had 3 repairs within 7d (after Xid 79)");
    rig.bench.control_nodes("r1t01", NodeAction::Resume).unwrap();
    rig.repair("r1t01", None);
    assert_eq!(needed_person(&rig), [false, false, false, false, true]);
    fail(&mut rig);
    assert_eq!(phase(&rig, "r1t01"), Some(Phase::Running));
}

#[test]
fn no_hook_runs_on_a_node_that_an_operator_has_drained_or_beside_a_job() {
    let mut rig = Rig::new(&[2]);
    rig.bench.control_nodes("r1t01", NodeAction::Drain).unwrap();
    rig.gang(1, None);
    rig.sicken("r1t02", false);
    rig.sicken("r1t01", true);
    rig.pass(5);
    assert_eq!(["r1t01", "r1t02"].map(|node| phase(&rig, node)), [Some(Phase::Draining); 2]);
    for phase in [Some(Phase::Running), None] {
        assert!(
            rig.bench.apply(Command::SetPhase(SetPhase { node: name("r1t02"), phase, note: String::new() })).is_err()
        );
    }
}

#[test]
fn a_crash_on_the_tray_that_then_turns_out_to_have_failed_is_excused() {
    let mut rig = Rig::new(&[2]);
    let job = rig.gang(1, None);
    rig.stuck.insert(name("r1t01"));
    rig.crashing.insert(job);
    rig.settle();
    (rig.crashing, rig.stuck) = Default::default();
    rig.sicken("r1t01", true);
    assert_eq!((rig.outcomes(job), rig.nodes(job).as_str()), (vec![Outcome::NodeFailed], "r1t02"));
}

#[test]
fn a_tray_outside_its_blocks_domain_gets_only_one_node_jobs() {
    let mut rig = Rig::new(&[4]);
    let report = |rig: &mut Rig, nodes: &str, clique: Option<u32>| {
        for node in names(nodes) {
            let mut register = tray(node.as_str(), "r1");
            Arc::make_mut(&mut register.inventory).fabric =
                clique.map(|clique| Fabric { cluster_uuid: "u".into(), clique });
            rig.bench.must(Command::Register(register));
        }
        rig.settle();
    };
    report(&mut rig, "r1t[01-04]", Some(7));
    report(&mut rig, "r1t01", Some(8));
    report(&mut rig, "r1t02", None);
    assert_eq!(
        rig.node_reason("r1t01"),
        "no multi-node work: it reports the NVLink domain u.8, and block r1 mostly the NVLink domain u.7"
    );
    assert!(rig.node_reason("r1t02").contains("it reports no NVLink domain"));
    assert_eq!(check_possible(&shape(4, None), Capacity::default().follow(&rig.bench.state)), Ok(()));
    let jobs = [2, 2, 1].map(|nodes| rig.timed(nodes, 10));
    assert_eq!([jobs[0], jobs[2]].map(|job| rig.nodes(job)), ["r1t[03-04]", "r1t01"]);
    rig.finish(jobs[2]);
    assert_eq!(rig.state(jobs[1]), JobState::Pending);
    report(&mut rig, "r1t[01-02]", Some(7));
    assert_eq!(rig.nodes(jobs[1]), "r1t[01-02]");
}
