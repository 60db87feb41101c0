//! Who may take whose place under budgets, and which victims are chosen.

use rackem_scheduler::{Capacity, check_possible, settle_account, standings};
use rackem_state::JobState::{Pending, Running};
use rackem_state::bench::*;
use rackem_state::command::{Action, Book, NodeAction};
use rackem_state::*;

use crate::rig::*;

#[test]
fn victims_come_from_one_rack() {
    let mut rig = Rig::shared(&[18; 3], "");
    (0..27).for_each(|_| _ = rig.lease("b", 2, 20));
    rig.pass_minutes(21);
    let gang = rig.submit(leased("a", shape(16, Some(16)), 60));
    let victims = rig.victims();
    assert_eq!((rig.state(gang), victims.len()), (Running, 8));
    let rack = rig.blocks(gang).replace(":16", ":2");
    assert!(victims.iter().all(|victim| rig.blocks(*victim) == rack));

    let why = rig.why(victims[0]);
    assert_eq!((why.preempted_by, &why.standing[0].account[..]), (Some(gang), "b"));
    assert!(why.reason.unwrap().ends_with(&format!("attempt 1 ended: preempted for job {gang} (owner, a)")));
}

#[test]
fn a_job_that_cannot_fit_evicts_nobody() {
    let mut rig = Rig::shared(&[18], "");
    (0..9).for_each(|_| _ = rig.lease("b", 2, 0));
    let mut too_wide = leased("a", shape(19, Some(19)), 60);
    let mut nobodys = leased("typo", shape(2, None), 60);
    let user = caller("owner", Role::User);
    assert!(
        check_possible(&too_wide.shape, Capacity::default().follow(&rig.bench.state)).unwrap_err().contains("19 nodes")
    );
    assert!(settle_account(&rig.bench.state, &user, &mut nobodys).unwrap_err().contains("typo"));
    settle_account(&rig.bench.state, &user, &mut too_wide).unwrap();

    // Jobs like these are left in the queue when a rack or a budget is taken away.
    let parked = [too_wide, nobodys].map(|spec| rig.submit(spec));
    rig.pass_minutes(20);
    assert_eq!((parked.map(|job| rig.state(job)), rig.victims()), ([Pending; 2], vec![]));
    assert!(rig.reason(parked[0]).contains("19 nodes") && rig.reason(parked[1]).contains("charges no team"));
    let valid = rig.lease("a", 4, 60);
    assert_eq!((rig.state(valid), rig.victims().len()), (Running, 2));
}

#[test]
fn enough_nodes_in_the_wrong_racks_evict_nobody() {
    let mut rig = Rig::shared(&[4, 4], "");
    for (rack, lease) in [("r1t0[1-2]", 600), ("r2t0[1-2]", 600), ("r1t0[3-4]", 0), ("r2t0[3-4]", 0)] {
        rig.submit(leased("b", Shape { nodelist: names(rack), ..shape(2, None) }, lease));
    }
    let gang = rig.lease("a", 4, 60);
    rig.pass_minutes(30);
    assert_eq!((rig.state(gang), rig.victims()), (Pending, vec![]));
}

#[test]
fn a_lease_holds_and_then_only_the_more_deserving_may_end_it() {
    let mut rig = Rig::shared(&[2], "");
    let heavy = rig.lease("c", 2, 60);
    rig.pass_minutes(300);
    rig.finish(heavy);
    let [running, own, worse] = ["b", "b", "c"].map(|team| rig.lease(team, 2, 60));
    rig.pass_minutes(59);
    let better = rig.lease("a", 2, 60);
    assert_eq!(rig.state(running), Running);
    rig.pass_minutes(1);
    assert_eq!(
        ([own, worse, better].map(|job| rig.state(job)), rig.victims()),
        ([Pending, Pending, Running], vec![running])
    );

    // The victim keeps its age, and neither its own team nor one that has used more takes its place.
    rig.finish(better);
    rig.pass_minutes(70);
    assert_eq!(
        ([running, own, worse].map(|job| rig.state(job)), rig.victims().len()),
        ([Running, Pending, Pending], 1)
    );
}

#[test]
fn the_cheapest_victims_are_chosen() {
    let mut rig = Rig::shared(&[18], "");
    let [_, three, other_three, _] = [8, 3, 3, 4].map(|nodes| rig.lease("b", nodes, 20));
    rig.pass_minutes(21);
    rig.lease("a", 6, 60);
    assert_eq!(rig.victims(), [three, other_three]);

    let mut rig = Rig::shared(&[6], "");
    let [_, guest, _] = [20, 0, 20].map(|lease| rig.lease("b", 2, lease));
    rig.pass_minutes(21);
    rig.lease("a", 2, 60);
    assert_eq!(rig.victims(), [guest]);
}

#[test]
fn small_jobs_share_one_victims_node() {
    let mut rig = Rig::shared(&[2], "");
    (0..2).for_each(|_| _ = rig.lease("b", 1, 0));
    rig.stuck.extend(names("r1t0[1-2]"));
    let one_gpu = || leased("a", with_gpus(1, shape(1, None)).shape, 60);
    let jobs = [(); 4].map(|()| rig.submit(one_gpu()));
    rig.stuck.clear();
    rig.settle();
    assert_eq!((jobs.map(|job| rig.state(job)), rig.victims().len()), ([Running; 4], 1));
}

#[test]
fn a_claim_does_not_wander() {
    let mut rig = Rig::shared(&[2, 2], "");
    let [guest, other] = [0, 600].map(|lease| rig.lease("b", 2, lease));
    rig.stuck.extend(names(&rig.nodes(guest)));
    let job = rig.lease("a", 2, 60);
    assert!(rig.reason(job).starts_with("it has claimed 2 nodes"));
    rig.finish(other);
    let claimed = rig.nodes(guest);
    rig.stuck.clear();
    rig.settle();
    assert_eq!((rig.nodes(job), rig.state(guest)), (claimed, Running));
}

#[test]
fn a_victim_takes_the_place_of_a_job_at_lease_0_at_once() {
    let mut rig = Rig::shared(&[2, 1], "");
    let victim = rig.lease("b", 1, 20);
    let place = Shape { nodelist: names(&rig.nodes(victim)), ..shape(1, None) };
    let guest = rig.lease("c", 2, 0);
    rig.pass_minutes(21);
    rig.submit(leased("a", place, 600));
    assert_eq!((rig.state(victim), rig.victims()), (Running, vec![victim, guest]), "{}", rig.reason(victim));
}

#[test]
fn only_much_smaller_jobs_of_a_better_team_make_way_for_a_gang() {
    for (nodes, expected) in [(3, Running), (6, Pending)] {
        let mut rig = Rig::shared(&[18], "");
        let heavy = rig.lease("a", 18, 60);
        rig.pass_minutes(600);
        rig.finish(heavy);
        (0..18 / nodes).for_each(|_| _ = rig.lease("b", nodes, 20));
        rig.pass_minutes(21);
        let gang = rig.lease("a", 18, 60);
        rig.pass_minutes(10);
        assert_eq!(rig.state(gang), expected, "beside jobs of {nodes} nodes");
    }
}

#[test]
fn priority_counts_only_inside_a_team() {
    let mut rig = Rig::shared(&[1], "");
    let first = rig.lease("b", 1, 60);
    rig.pass_minutes(5);
    let mut with = |team, priority| rig.submit(JobSpec { priority, ..leased(team, shape(1, None), 60) });
    let [inflated, low, high] = [with("b", 1_000), with("a", -5), with("a", -4)];
    rig.finish(first);
    assert_eq!([inflated, low, high].map(|job| rig.state(job)), [Pending, Pending, Running]);

    let mut rig = Rig::shared(&[1], "");
    let running = rig.lease("a", 1, 20);
    rig.submit(JobSpec { priority: 1, ..leased("a", shape(1, None), 20) });
    rig.pass_minutes(20);
    assert_eq!(rig.victims(), [running]);
}

#[test]
fn a_burst_cannot_outrun_the_ledger() {
    let mut rig = Rig::shared(&[6], "");
    let first = rig.lease("c", 6, 600);
    let [a, b] = ["a", "b"].map(|team| Vec::from_iter((0..6).map(|_| rig.lease(team, 1, 60))));
    rig.finish(first);
    assert_eq!([a, b].map(|jobs| jobs.into_iter().filter(|job| rig.state(*job) == Running).count()), [3, 3]);
}

#[test]
fn a_small_job_waits_before_it_stops_a_very_large_one() {
    let mut rig = Rig::shared(&[18; 3], "");
    let large = rig.lease("b", 54, 20);
    rig.pass_minutes(21);
    let small = rig.lease("a", 1, 60);
    rig.pass_minutes(10);
    assert_eq!(rig.state(large), Running);
    rig.pass_minutes(130);
    assert_eq!((rig.state(small), rig.victims()), (Running, vec![large]));
}

#[test]
fn exclusive_jobs_preempt_and_are_preempted_by_the_block() {
    let mut rig = Rig::shared(&[4], "");
    let guests = [1, 1].map(|nodes| rig.lease("c", nodes, 0));
    let alone = rig.submit(leased("b", Shape { exclusive: true, ..shape(1, None) }, 20));
    assert_eq!((rig.state(alone), rig.victims()), (Running, guests.to_vec()));
    rig.pass_minutes(30);
    assert_eq!(guests.map(|job| rig.state(job)), [Pending; 2]);
    let next = rig.lease("a", 3, 60);
    assert_eq!([next, alone].map(|job| rig.state(job)), [Running, Pending]);
}

#[test]
fn a_team_does_not_pay_for_its_siblings_use_for_long() {
    let mut rig = Rig::new(&[4]);
    rig.configure("[budgets.p]\n[budgets.'p/big']\n[budgets.'p/small']\n[budgets.q]");
    let big = rig.lease("p/big", 4, 480);
    rig.pass_minutes(480);
    let rank =
        |rig: &Rig| standings(&rig.bench.state, rig.bench.now).iter().filter_map(|one| one.rank).collect::<Vec<_>>();
    assert_eq!(rank(&rig), [3, 2, 1]);
    rig.finish(big);
    (0..4).for_each(|_| _ = rig.lease("q", 1, 20));
    let small = rig.lease("p/small", 1, 60);
    rig.pass_minutes(10);
    assert_eq!(rank(&rig), [3, 1, 2]);
    rig.pass_minutes(10);
    assert_eq!(rig.state(small), Running);
}

#[test]
fn a_booking_takes_back_its_nodes_once_the_lease_is_over() {
    let mut rig = Rig::shared(&[1], "");
    let (start, duration) = (Some(rig.bench.now + Span::minutes(60)), Span::minutes(30));
    let book = Book {
        users: Vec::new(),
        nodes: names("r1t01"),
        start,
        duration,
        account: None,
        reason: String::new(),
        name: None,
    };
    rig.bench.call(caller("operator", Role::Operator), Action::Book(book)).unwrap();
    let [long, short] = [60, 30].map(|lease| rig.lease("a", 1, lease));
    rig.pass_minutes(54);
    assert_eq!([long, short].map(|job| rig.state(job)), [Pending, Running]);
    rig.pass_minutes(6);
    assert!(rig.reason(short).ends_with("preempted for reservation 1"));
    rig.pass_minutes(30);
    assert_eq!(rig.state(long), Running);
}

#[test]
fn a_claimant_whose_node_goes_looks_elsewhere() {
    let mut rig = Rig::shared(&[1, 1], "");
    let guests = [0, 0].map(|lease| rig.lease("b", 1, lease));
    rig.stuck.extend(names("r[1-2]t01"));
    let job = rig.lease("a", 1, 60);
    let claimed = rig.nodes(rig.victims()[0]);
    rig.bench.control_nodes(&claimed, NodeAction::Drain).unwrap();
    rig.stuck.clear();
    rig.settle();
    assert_eq!((rig.state(job), rig.victims()), (Running, guests.to_vec()));
}
