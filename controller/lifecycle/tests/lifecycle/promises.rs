//! Reservations under budgets, and the nodes that are kept for debug jobs.

use rackem_lifecycle::Planner;
use rackem_state::JobState::{Pending, Running};
use rackem_state::bench::*;
use rackem_state::command::{Action, ControlJob, JobAction, NodeAction};
use rackem_state::*;

use crate::rig::*;

/// A full rack whose leases end after 20 to 60 minutes, and a gang of the same team that wants all of it.
fn waiting_gang(racks: &[u32]) -> (Rig, JobId) {
    let mut rig = Rig::shared(racks, "");
    for minutes in [20, 30, 40, 50, 60, 60] {
        let on_r1 = Shape { nodelist: names("r1t[01-18]"), ..shape(3, None) };
        rig.submit(leased("a", on_r1, minutes));
    }
    (1..racks.len()).for_each(|_| _ = rig.lease("c", 18, 120));
    let gang = rig.lease("a", 18, 60);
    (rig, gang)
}

#[test]
fn a_gang_starts_when_promised_and_only_short_leases_go_first() {
    let (mut rig, gang) = waiting_gang(&[18]);
    let (start, why) = (rig.bench.now, rig.why(gang));
    assert_eq!((why.starts_by, why.blocking_jobs.len()), (Some(start + Span::minutes(60) + Span::secs(30)), 6));
    assert!(why.promised_by >= why.starts_by);
    rig.finish(JobId(1));
    let [long, short, guest] = [61, 60, 0].map(|minutes| rig.lease("b", 1, minutes));
    assert_eq!([long, short, guest].map(|job| rig.state(job)), [Pending, Running, Running]);
    assert!(rig.reason(long).contains(&format!("kept for the start of job {gang}, and this job's lease")));

    // A new leader keeps the promise, and what is past its lease runs on until the time has come.
    rig.planner = Planner::new(rig.bench.now);
    rig.pass_minutes(59);
    assert_eq!(rig.victims(), []);
    rig.pass_minutes(1);
    assert_eq!((rig.state(gang), rig.state(long)), (Running, Pending));
}

#[test]
fn a_reservation_moves_earlier_and_away_from_a_lost_node() {
    let (mut rig, gang) = waiting_gang(&[18, 18]);
    let minutes = |rig: &Rig| rig.bench.job(gang).claim.as_ref().map(|claim| claim.due.since(rig.bench.now).0 / 60_000);
    assert_eq!(minutes(&rig), Some(60));
    [5, 6].into_iter().for_each(|job| rig.finish(JobId(job)));
    rig.pass_minutes(1);
    assert_eq!(minutes(&rig), Some(49));
    rig.bench.control_nodes("r1t01", NodeAction::Drain).unwrap();
    rig.settle();
    assert_eq!(minutes(&rig), Some(119));
    rig.pass_minutes(119);
    assert_eq!(rig.blocks(gang), "r2:18");
}

#[test]
fn reservations_go_with_the_budgets() {
    let (mut rig, gang) = waiting_gang(&[18]);
    rig.configure("");
    rig.pass_minutes(90);
    assert_eq!((rig.bench.job(gang).claim.clone(), rig.victims()), (None, vec![]));
    (1..=6).for_each(|job| rig.finish(JobId(job)));
    assert_eq!(rig.state(gang), Running);
}

fn as_user(rig: &mut Rig, user: &str, spec: JobSpec) -> JobId {
    let job = rig.bench.call(caller(user, Role::User), submit(spec)).unwrap().job.unwrap();
    rig.settle();
    job
}

#[test]
fn debug_jobs_find_idle_nodes_and_nobody_stays_there() {
    let mut rig = Rig::shared(&[6], "debug_nodes = 2");
    let jobs = Vec::from_iter([480; 5].into_iter().chain([0]).map(|minutes| rig.lease("a", 1, minutes)));
    assert_eq!(jobs.iter().filter(|job| rig.state(**job) == Running).count(), 4);
    assert!(rig.reason(jobs[5]).starts_with("the free nodes are kept for debug jobs"));

    let [squatter, second] = [(); 2].map(|()| as_user(&mut rig, "one", leased("b", shape(1, None), 15)));
    let other = as_user(&mut rig, "two", leased("b", shape(1, None), 15));
    assert_eq!([squatter, second, other].map(|job| rig.state(job)), [Running, Pending, Running]);
    rig.finish(other);
    let cancel = ControlJob { job: second, action: JobAction::Cancel };
    rig.bench.call(caller("one", Role::User), Action::ControlJob(cancel)).unwrap();
    rig.pass_minutes(14);
    assert_eq!(rig.state(squatter), Running);
    rig.pass_minutes(60);
    assert_eq!((rig.state(squatter), rig.victims()), (Pending, vec![squatter]));
    let pair = as_user(&mut rig, "two", leased("b", shape(2, None), 5));
    assert_eq!(rig.state(pair), Running, "{}", rig.reason(pair));
}

#[test]
fn a_gang_that_needs_every_node_gets_the_debug_nodes_too() {
    for lease in [0, 60] {
        let mut rig = Rig::shared(&[4], "debug_nodes = 2");
        let gang = rig.lease("a", 4, lease);
        rig.pass_minutes(90);
        assert_eq!((rig.state(gang), rig.victims()), (Running, vec![]));
    }
}

#[test]
fn segments_that_leave_no_pair_get_the_debug_nodes_too() {
    let mut rig = Rig::shared(&[18, 18], "debug_nodes = 2");
    let gang = rig.submit(leased("a", shape(34, Some(17)), 60));
    assert_eq!(rig.state(gang), Running);
}

#[test]
fn a_users_second_debug_job_keeps_its_turn_at_the_debug_nodes() {
    let mut rig = Rig::shared(&[6], "debug_nodes = 2");
    (0..4).for_each(|_| _ = rig.lease("a", 1, 480));
    let [first, second] = [(); 2].map(|()| rig.lease("b", 2, 15));
    rig.pass_minutes(5);
    rig.finish(first);
    assert_eq!(rig.state(second), Running);
}

#[test]
fn with_no_debug_nodes_a_short_lease_is_like_any_other() {
    let mut rig = Rig::shared(&[1], "");
    let heavy = rig.lease("b", 1, 60);
    rig.pass_minutes(60);
    rig.finish(heavy);
    let [short, _] = [("a", 1), ("b", 60)].map(|(team, minutes)| rig.lease(team, 1, minutes));
    rig.pass_minutes(10);
    assert_eq!((rig.state(short), rig.victims()), (Running, vec![]));
}

#[test]
fn the_debug_nodes_move_out_of_the_way_of_a_named_node() {
    let mut rig = Rig::shared(&[4], "debug_nodes = 2");
    let named = rig.submit(leased("a", Shape { nodelist: names("r1t01"), ..shape(1, None) }, 60));
    assert_eq!(rig.state(named), Running);
}

#[test]
fn the_debug_nodes_move_out_of_the_only_block_that_a_job_can_have() {
    for lease in [0, 60] {
        let mut rig = Rig::shared(&[4, 4], "debug_nodes = 2");
        let gang = rig.submit(leased("a", Shape { exclude: names("r2t01"), ..shape(4, Some(4)) }, lease));
        rig.pass_minutes(90);
        assert_eq!((rig.state(gang), rig.victims()), (Running, vec![]), "at lease {lease}");
    }
}

#[test]
fn a_job_at_lease_0_keeps_off_debug_nodes_that_have_nowhere_to_go() {
    let mut rig = Rig::shared(&[4, 4], "debug_nodes = 2");
    let other = rig.submit(leased("b", Shape { nodelist: names("r2t0[1-4]"), ..shape(4, None) }, 480));
    let gang = rig.submit(leased("a", Shape { exclude: names("r2t01"), ..shape(4, Some(4)) }, 0));
    rig.pass_minutes(90);
    assert_eq!((rig.state(gang), rig.victims()), (Pending, vec![]));
    rig.finish(other);
    assert_eq!(rig.state(gang), Running);
}

#[test]
fn with_no_budgets_a_short_time_limit_makes_a_debug_job() {
    let mut rig = Rig::new(&[3]);
    rig.configure("policy.debug_nodes = 1");
    let jobs = [(1, 60), (1, 60), (1, 60), (1, 15)].map(|(nodes, minutes)| rig.timed(nodes, minutes));
    assert_eq!(jobs.map(|job| rig.state(job)), [Running, Running, Pending, Running]);
}

#[test]
fn two_promises_that_need_one_rack_do_not_displace_each_other_for_ever() {
    let mut rig = Rig::shared(&[4, 4], "");
    for (rack, minutes) in [("r1t0[1-4]", 60), ("r2t0[1-4]", 420)] {
        (0..4).for_each(|_| _ = rig.submit(leased("c", Shape { nodelist: names(rack), ..shape(1, None) }, minutes)));
    }
    rig.pass_minutes(10);
    let [first, second] = ["a", "b"].map(|team| rig.lease(team, 4, 480));
    rig.bench.control_nodes("r1t01", NodeAction::Drain).unwrap();
    rig.settle();
    let due = |job| rig.bench.job(job).claim.as_ref().unwrap().due;
    assert!(due(first) < due(second));
}

#[test]
fn a_lease_that_ends_a_moment_late_does_not_cost_a_gang_its_place() {
    let mut rig = Rig::shared(&[2], "");
    rig.stuck.insert(name("r1t01"));
    rig.lease("c", 1, 60);
    let [first, second] = ["a", "b"].map(|team| rig.lease(team, 2, 120));
    rig.pass(3);
    rig.stuck.clear();
    rig.settle();
    rig.pass_minutes(59);
    rig.pass(65);
    assert_eq!([first, second].map(|job| rig.state(job)), [Running, Pending]);
}

#[test]
fn the_debug_nodes_yield_to_a_job_that_no_other_node_is_large_enough_for() {
    let mut rig = Rig::shared(&[18], "debug_nodes = 2");
    for node in ["big1", "big2"] {
        let mut tray = tray(node, "big");
        std::sync::Arc::make_mut(&mut tray.inventory).memory *= 4;
        rig.bench.must(Command::Register(tray));
    }
    rig.settle();
    let mut shape = shape(1, None);
    shape.ask.memory = Some(rig.bench.node("big1").inventory.memory);
    let job = rig.submit(leased("a", shape, 60));
    assert_eq!(rig.state(job), Running, "{}", rig.reason(job));
}

#[test]
fn a_reservation_moves_out_of_the_way_of_a_booking() {
    let (mut rig, gang) = waiting_gang(&[18, 18]);
    let book = command::Book {
        users: Vec::new(),
        nodes: names("r1t01"),
        start: None,
        duration: Span::days(1),
        account: None,
        reason: String::new(),
        name: None,
    };
    rig.bench.call(caller("operator", Role::Operator), Action::Book(book)).unwrap();
    rig.settle();
    assert_eq!(rig.why(gang).reserved_nodes, names("r2t[01-18]"));
}
