//! A gang keeps its nodes when a tray fails.

use rackem_scheduler::{Capacity, add_spares};
use rackem_state::bench::*;
use rackem_state::command::*;
use rackem_state::*;
use rackem_topology::hostlist;

use crate::rig::*;

fn spared(rig: &Rig, shape: Shape, spares: u32) -> Shape {
    add_spares(&shape, spares, Capacity::default().follow(&rig.bench.state)).unwrap()
}

fn spares(rig: &Rig, job: JobId) -> String {
    hostlist::compress(rig.bench.job(job).attempt().unwrap().spares.iter().map(|spare| &spare.node))
}

fn ranks(rig: &Rig, job: JobId) -> Vec<String> {
    assert_eq!(rig.state(job), JobState::Running, "{}", rig.reason(job));
    rig.bench.job(job).attempt().unwrap().members.iter().map(|member| member.node.to_string()).collect()
}

/// The ranks whose nodes have changed, and their new nodes.
fn changes(rig: &Rig, job: JobId, before: &[String]) -> Vec<(usize, String)> {
    ranks(rig, job).into_iter().enumerate().filter(|(rank, node)| before[*rank] != *node).collect()
}

#[test]
fn the_survivors_and_a_freed_tray_are_held_from_the_queue_while_the_gang_stops() {
    let mut rig = Rig::new(&[18]);
    let (gang, small) = (rig.gang(16, Some(16)), [rig.gang(1, None), rig.gang(1, None)]);
    let queue = Vec::from_iter((0..20).map(|_| rig.submit(JobSpec { priority: 9, ..spec(shape(1, None)) })));
    let before = ranks(&rig, gang);
    rig.stuck.insert(name("r1t01"));
    rig.silence("r1t05");
    rig.pass(35);
    rig.finish(small[1]);
    assert_eq!(rig.state(gang), JobState::Stopping);
    rig.stuck.clear();
    rig.settle();
    assert_eq!(changes(&rig, gang, &before), [(4, "r1t18".into())]);
    assert!(queue.iter().all(|job| rig.bench.job(*job).attempts.is_empty()));
}

#[test]
fn peers_that_crash_before_the_tray_is_declared_down_keep_their_nodes_too() {
    let mut rig = Rig::new(&[5]);
    let gang = rig.gang(4, None);
    let (rival, before) = (rig.gang(3, None), ranks(&rig, gang));
    rig.silence("r1t03");
    rig.crashing.insert(gang);
    rig.pass(2);
    rig.crashing.clear();
    rig.pass(35);
    assert_eq!(changes(&rig, gang, &before), [(2, "r1t05".into())]);
    assert_eq!((rig.outcomes(gang), rig.state(rival)), (vec![Outcome::NodeFailed], JobState::Pending));
    assert_eq!(rig.bench.job(gang).strikes, Strikes::default());
}

#[test]
fn spares_cover_two_failures_and_the_third_requeues() {
    let mut rig = Rig::new(&[18, 18]);
    let gang = rig.submit(spec(spared(&rig, shape(32, Some(16)), 2)));
    let (before, other) = (ranks(&rig, gang), rig.gang(1, None));
    assert_eq!((spares(&rig, gang).as_str(), rig.state(other)), ("r1t[17-18],r2t[17-18]", JobState::Pending));
    rig.sicken("r1t03", true);
    assert_eq!(changes(&rig, gang, &before), [(2, "r1t17".into())]);
    rig.pass_minutes(10);
    rig.sicken("r1t09", true);
    assert_eq!(changes(&rig, gang, &before), [(2, "r1t17".into()), (8, "r1t18".into())]);
    assert_eq!(spares(&rig, gang), "r2t[17-18]");

    rig.sicken("r1t01", true);
    let reason = rig.reason(gang);
    assert!(reason.starts_with("it keeps 33 nodes for up to 10m, and waits for a replacement for r1t01"), "{reason}");
    assert_eq!(rig.node_reason("r1t02"), "kept for the restart of job 1");
    rig.pass_minutes(9);
    assert_eq!(rig.state(other), JobState::Pending);
    rig.pass_minutes(1);
    assert_eq!([gang, other].map(|job| rig.state(job)), [JobState::Pending, JobState::Running]);
}

#[test]
fn a_repaired_tray_rejoins_the_gang_that_waits_for_it() {
    let mut rig = Rig::new(&[4]);
    let gang = rig.gang(4, None);
    let before = ranks(&rig, gang);
    rig.sicken("r1t02", true);
    rig.pass(1);
    rig.repair("r1t02", None);
    assert_eq!((changes(&rig, gang, &before), rig.outcomes(gang).len()), (vec![], 1));
}

#[test]
fn a_spare_that_fails_is_dropped_and_one_that_is_dead_at_the_swap_is_replaced() {
    let mut rig = Rig::new(&[5]);
    let gang = rig.submit(spec(spared(&rig, shape(2, None), 3)));
    rig.sicken("r1t05", false);
    assert_eq!((spares(&rig, gang).as_str(), rig.outcomes(gang)), ("r1t[03-04]", vec![]));
    rig.silence("r1t03");
    rig.sicken("r1t01", true);
    rig.pass(6);
    assert_eq!(rig.outcomes(gang), [Outcome::NodeFailed, Outcome::Aborted]);
    assert_eq!(ranks(&rig, gang), ["r1t04", "r1t02"]);
}

#[test]
fn spares_are_charged_and_lost_work_is_refunded() {
    let mut rig = Rig::shared(&[4], "");
    rig.submit(leased("a", spared(&rig, shape(2, None), 1), 480));
    rig.pass_minutes(100);
    let used = |rig: &Rig| rig.bench.state.ledger(rig.bench.now).total("a").charged() / 60_000;
    assert_eq!(used(&rig), 12 * 100);
    rig.sicken("r1t01", true);
    assert_eq!(used(&rig), 12 * 70);
}

#[test]
fn named_nodes_get_the_ranks_and_a_spare_stands_in_for_them() {
    let mut rig = Rig::new(&[4]);
    let gang = rig.submit(spec(spared(&rig, Shape { nodelist: names("r1t[03-04]"), ..shape(2, None) }, 1)));
    assert_eq!(ranks(&rig, gang), ["r1t03", "r1t04"]);
    rig.sicken("r1t03", true);
    assert_eq!((ranks(&rig, gang), spares(&rig, gang)), (vec!["r1t01".into(), "r1t04".into()], "r1t02".into()));
    let refusal = add_spares(&shape(4, None), 1, Capacity::default().follow(&rig.bench.state)).unwrap_err();
    assert!(refusal.ends_with("4 nodes and 1 spare, and the largest block has 4"), "{refusal}");
}

#[test]
fn a_nodelist_that_spares_could_break_is_refused_and_one_that_bars_a_swap_is_named() {
    let mut rig = Rig::new(&[4]);
    let named = Shape { nodelist: names("r1t[01-02]"), ..shape(2, Some(1)) };
    let refusal = add_spares(&named, 1, Capacity::default().follow(&rig.bench.state)).unwrap_err();
    assert!(refusal.contains("--nodelist must name at least 4 nodes"), "{refusal}");
    let gang = rig.submit(spec(named));
    rig.sicken("r1t01", true);
    assert!(rig.reason(gang).contains("waits for r1t01 to return, as --nodelist allows no other"));
}

#[test]
fn a_job_with_no_node_that_answers_says_how_long_its_spare_must_wait() {
    let mut rig = Rig::new(&[2]);
    let job = rig.submit(spec(spared(&rig, shape(1, None), 1)));
    rig.silence("r1t01");
    rig.pass(31);
    assert!(rig.reason(job).ends_with("it waits 5m, or for `node confirm-dead`"), "{}", rig.reason(job));
    rig.pass_minutes(5);
    assert_eq!(ranks(&rig, job), ["r1t02"]);
}

#[test]
fn an_evictable_tray_in_the_block_comes_before_a_move_and_a_lease_does_not_give_way() {
    for (lease, expected) in [(0, "r1t[01-02,05,04]"), (60, "r2t[01-04]")] {
        let mut rig = Rig::shared(&[5, 4], "");
        let pinned = |nodes: &str, shape| Shape { exclude: names(nodes), ..shape };
        rig.bench.control_nodes("r2t01", NodeAction::Drain).unwrap();
        let gang = rig.submit(leased("a", shape(4, Some(4)), 60));
        let neighbour = rig.submit(leased("b", pinned("r2t[01-04]", shape(1, None)), lease));
        rig.bench.control_nodes("r2t01", NodeAction::Resume).unwrap();
        rig.sicken("r1t03", true);
        assert_eq!((rig.state(gang), rig.nodes(gang).as_str()), (JobState::Running, expected));
        assert_eq!(rig.victims(), Vec::from_iter((lease == 0).then_some(neighbour)));
    }
}

#[test]
fn only_the_broken_segment_moves_and_spread_segments_stay_apart() {
    let mut rig = Rig::new(&[2, 4, 2]);
    rig.bench.control_nodes("r3t01", NodeAction::Drain).unwrap();
    let gang = rig.submit(spec(Shape { spread: true, ..shape(4, Some(2)) }));
    rig.sicken("r1t02", true);
    assert_eq!(rig.state(gang), JobState::Pending);
    rig.bench.control_nodes("r3t01", NodeAction::Resume).unwrap();
    rig.settle();
    assert_eq!(ranks(&rig, gang), ["r3t01", "r3t02", "r2t01", "r2t02"]);
}

#[test]
fn an_exclusive_gang_keeps_its_whole_block_meanwhile() {
    let mut rig = Rig::new(&[4]);
    rig.bench.control_nodes("r1t04", NodeAction::Drain).unwrap();
    let gang = rig.submit(with_gpus(2, Shape { exclusive: true, ..shape(3, None) }));
    let other = rig.submit(with_gpus(1, shape(1, None)));
    rig.sicken("r1t01", true);
    assert_eq!([gang, other].map(|job| rig.state(job)), [JobState::Pending; 2]);
    rig.bench.control_nodes("r1t04", NodeAction::Resume).unwrap();
    rig.settle();
    assert_eq!((rig.nodes(gang).as_str(), rig.state(other)), ("r1t[04,02-03]", JobState::Pending));
}

#[test]
fn a_gang_goes_before_a_promise_only_early_in_its_first_lease() {
    let mut rig = Rig::shared(&[7], "max_min_runtime = '1h'");
    let gang = rig.lease("a", 4, 60);
    let waiting = rig.lease("b", 5, 60);
    let due = |rig: &Rig| rig.bench.job(waiting).claim.as_ref().unwrap().due;
    let first = due(&rig);
    rig.pass_minutes(20);
    rig.sicken("r1t01", true);
    assert_eq!(rig.state(gang), JobState::Running);
    assert!(due(&rig) >= first + Span::minutes(20));
    rig.pass_minutes(26);
    rig.sicken("r1t02", true);
    assert_eq!([gang, waiting].map(|job| rig.state(job)), [JobState::Pending, JobState::Running]);
}

#[test]
fn a_very_large_gang_waits_less() {
    let mut rig = Rig::new(&[16; 32]);
    let gang = rig.gang(512, Some(16));
    rig.sicken("r1t01", true);
    assert!(rig.reason(gang).starts_with("it keeps 511 nodes for up to 5m"));
    rig.bench.wait(Span::minutes(5));
    rig.settle();
    assert_eq!(rig.bench.job(gang).kept, None);
}

#[test]
fn nodes_are_let_go_at_a_cancel_or_a_hold_and_at_lease_0() {
    for action in [Some(JobAction::Cancel), Some(JobAction::Hold), None] {
        let mut rig = Rig::shared(&[3], "");
        let gang = rig.lease("a", 3, if action.is_some() { 60 } else { 0 });
        let next = rig.lease("b", 2, 0);
        rig.sicken("r1t01", true);
        action.into_iter().for_each(|action| drop(rig.bench.control(gang, action)));
        rig.settle();
        assert_eq!(rig.state(next), JobState::Running, "{action:?}");
    }
}

#[test]
fn a_task_stuck_on_the_failed_tray_holds_the_gang_up_for_seconds_only() {
    let mut rig = Rig::new(&[3]);
    let gang = rig.gang(2, None);
    rig.stuck.insert(name("r1t01"));
    rig.sicken("r1t01", true);
    rig.pass(2);
    assert_eq!(ranks(&rig, gang), ["r1t03", "r1t02"]);
    assert!(rig.node_reason("r1t01").contains("channel 1 are withheld"));
    rig.pass(90);
    assert!(rig.node_reason("r1t01").contains("being repaired"));
}
