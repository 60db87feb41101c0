//! What teams are charged and owed, and the record of nodes' outages.

use rackem_state::bench::*;
use rackem_state::command::*;
use rackem_state::*;

use crate::steps::*;

const HOUR: u64 = 3_600_000;
const TEAMS: &str = "[budgets.a]\n[budgets.b]\nshare = 3";

/// 16 GPUs, of which 4 are the part of team a.
fn budgeted() -> Bench {
    let mut bench = Bench::with_racks(&[4]);
    configure(&mut bench, TEAMS);
    bench
}

fn of(account: &str, nodes: u32) -> JobSpec {
    JobSpec { account: Some(account.into()), ..spec(shape(nodes, None)) }
}

fn end(bench: &mut Bench, attempt: AttemptId, node: &str) {
    bench.control(attempt.job, JobAction::Cancel).unwrap();
    bench.must(release(attempt, node, u64::MAX, false));
}

fn wait(bench: &mut Bench, hours: u64) {
    bench.wait(Span(hours * HOUR));
}

/// Used, free and owed, in GPU-hours.
#[track_caller]
fn hours(bench: &Bench, account: &str) -> [u64; 3] {
    let Slot { used, free, owed, .. } = bench.state.ledger(bench.now).total(account);
    assert!([used, free, owed].iter().all(|sum| sum % HOUR == 0), "{used} {free} {owed}");
    [used, free, owed].map(|sum| sum / HOUR)
}

#[test]
fn gpus_are_charged_for_as_long_as_they_are_held_whatever_they_do() {
    let mut bench = budgeted();
    let running = start(&mut bench, of("a", 1), &["r1t01"], 1);
    let idle = bench.submit(of("b", 1));
    bench.must(allocation(&bench, idle, &["r1t02"], 2));
    // Well past the lease.
    wait(&mut bench, 10);
    assert_eq!([hours(&bench, "a"), hours(&bench, "b")], [[40, 0, 40]; 2]);
    end(&mut bench, running, "r1t01");
    wait(&mut bench, 10);
    assert_eq!([hours(&bench, "a"), hours(&bench, "b")], [[40, 0, 40], [80, 0, 80]]);
}

#[test]
fn lease_zero_is_free_and_is_owed_nothing() {
    let mut bench = budgeted();
    let free = || JobSpec { min_runtime: Some(Span::ZERO), ..of("a", 1) };
    start(&mut bench, free(), &["r1t01"], 1);
    bench.submit(free());
    wait(&mut bench, 2);
    assert_eq!(hours(&bench, "a"), [0, 8, 0]);
}

#[test]
fn a_team_is_owed_its_part_of_the_healthy_gpus_while_it_wants_them() {
    let mut bench = budgeted();
    wait(&mut bench, 5);
    let waiting = bench.submit(of("a", 3));
    bench.submit(JobSpec { account: Some("b".into()), ..one_gpu() });
    wait(&mut bench, 2);
    assert_eq!([hours(&bench, "a"), hours(&bench, "b")], [[0, 0, 8], [0, 0, 2]]);
    bench.control_nodes("r1t[01-02]", NodeAction::Drain).unwrap();
    wait(&mut bench, 1);
    assert_eq!(hours(&bench, "a"), [0, 0, 10]);
    bench.control(waiting, JobAction::Hold).unwrap();
    wait(&mut bench, 3);
    assert_eq!(hours(&bench, "a"), [0, 0, 10]);
}

#[test]
fn the_window_slides() {
    let mut bench = budgeted();
    let attempt = start(&mut bench, of("a", 1), &["r1t01"], 1);
    wait(&mut bench, 3);
    end(&mut bench, attempt, "r1t01");
    wait(&mut bench, 164);
    let used = [(); 5].map(|()| {
        wait(&mut bench, 1);
        bench.submit(of("b", 1));
        hours(&bench, "a")[0]
    });
    assert_eq!(used, [12, 8, 4, 0, 0]);
}

#[test]
fn a_long_quiet_counts_as_many_entries_would() {
    let (mut quiet, mut busy) = (budgeted(), budgeted());
    for bench in [&mut quiet, &mut busy] {
        start(bench, of("a", 2), &["r1t01", "r1t02"], 1);
    }
    for _ in 0..400 {
        wait(&mut busy, 1);
        busy.must(set("r1t04", Liveness::Alive));
    }
    wait(&mut quiet, 400);
    assert_eq!([hours(&quiet, "a"), hours(&busy, "a")], [[168 * 8, 0, 168 * 4]; 2]);
    // Neither years nor the end of time take long, or overflow.
    quiet.wait(Span::MAX);
    quiet.must(set("r1t04", Liveness::Alive));
    assert_eq!(hours(&quiet, "a"), [168 * 8, 0, 168 * 4]);
    quiet.now = Time(u64::MAX);
    quiet.must(set("r1t04", Liveness::Alive));
    quiet.must(set("r1t04", Liveness::Alive));
}

#[test]
fn a_new_configuration_keeps_the_past_of_every_team() {
    let mut bench = budgeted();
    start(&mut bench, of("a", 2), &["r1t01", "r1t02"], 1);
    start(&mut bench, of("b", 1), &["r1t03"], 2);
    start(&mut bench, of("c", 1), &["r1t04"], 3);
    wait(&mut bench, 2);
    configure(&mut bench, "[budgets.a]\n[budgets.c]");
    wait(&mut bench, 1);
    assert_eq!(["a", "b", "c"].map(|team| hours(&bench, team)), [[24, 0, 16], [12, 0, 8], [4, 0, 4]]);

    configure(&mut bench, "[policy]\nwindow = '168m'\n[budgets.a]");
    wait(&mut bench, 3);
    assert_eq!(bench.state.ledger(bench.now).total("a").used, 8 * Span::minutes(168).0);
}

#[test]
fn usage_outlives_a_slip_until_it_has_left_the_window() {
    let mut bench = budgeted();
    let attempt = start(&mut bench, of("a", 1), &["r1t01"], 1);
    wait(&mut bench, 2);
    configure(&mut bench, "");
    assert!(rebuilt(&bench.state) == bench.state);
    wait(&mut bench, 1);
    configure(&mut bench, TEAMS);
    assert_eq!(hours(&bench, "a"), [12, 0, 8]);

    conclude(&mut bench, attempt.job, Outcome::Completed);
    wait(&mut bench, 200);
    configure(&mut bench, "");
    assert_eq!(bench.state.ledger(bench.now), Ledger::default());
}

#[test]
fn a_renamed_budget_takes_its_usage_its_jobs_and_its_bookings_along() {
    let mut bench = budgeted();
    configure(&mut bench, "[budgets.a]\n[budgets.'a/x']\n[budgets.b]");
    let running = start(&mut bench, of("a/x", 1), &["r1t01"], 1).job;
    start(&mut bench, of("b", 1), &["r1t02"], 2);
    let (nodes, account) = (vec![name("r1t04")], Some("a/x".into()));
    let book = Book {
        users: Vec::new(),
        nodes,
        start: None,
        duration: Span::days(1),
        account,
        reason: String::new(),
        name: None,
    };
    bench.call(caller("operator", Role::Operator), Action::Book(book)).unwrap();
    wait(&mut bench, 2);

    configure(&mut bench, "[budgets.n]\nrenamed_from = 'a'\n[budgets.'n/x']\n[budgets.c]");
    start(&mut bench, of("c", 1), &["r1t03"], 3);
    wait(&mut bench, 1);
    let used = |bench: &Bench| ["a/x", "n/x", "b", "c"].map(|team| hours(bench, team)[0]);
    assert_eq!(used(&bench), [0, 12, 12, 4]);
    assert_eq!(bench.job(running).spec.account.as_deref(), Some("n/x"));
    assert_eq!(bench.state.bookings().next().unwrap().account.as_deref(), Some("n/x"));

    // The key may come late, and may stay in the file.
    for _ in 0..2 {
        configure(&mut bench, "[budgets.n]\nrenamed_from = 'a'\n[budgets.'n/x']\n[budgets.c]\nrenamed_from = 'b'");
        assert_eq!(used(&bench), [0, 12, 0, 16]);
    }
    assert_eq!(bench.state.ledger(bench.now).rate("c").used, 8);
    assert!(rebuilt(&bench.state) == bench.state);
}

#[test]
fn a_snapshot_carries_the_ledger_and_the_outages() {
    let mut bench = budgeted();
    start(&mut bench, of("a", 1), &["r1t01"], 1);
    bench.submit(of("b", 4));
    bench.control_nodes("r1t[03-04]", NodeAction::Drain).unwrap();
    bench.wait(Span::minutes(150));
    bench.control_nodes("r1t04", NodeAction::Resume).unwrap();
    let mut copy = Bench { state: rebuilt(&bench.state), ..bench.clone() };
    assert!(copy.state == bench.state && copy.state.outages().count() == 1);
    for bench in [&mut bench, &mut copy] {
        wait(bench, 2);
        bench.control_nodes("r1t03", NodeAction::Resume).unwrap();
    }
    assert_eq!(copy.state.hash(), bench.state.hash());
}

#[test]
fn an_outage_lasts_from_its_first_cause_to_the_end_of_its_last() {
    let (mut bench, outages) =
        (Bench::with_racks(&[2]), |bench: &Bench| Vec::from_iter(bench.state.outages().cloned()));
    bench.must(set("r1t01", Liveness::Suspect));
    wait(&mut bench, 1);
    let from = bench.now;
    bench.must(set("r1t01", Liveness::Down));
    wait(&mut bench, 1);
    bench.control_nodes("r1t01", NodeAction::Drain).unwrap();
    bench.must(set("r1t01", Liveness::Alive));
    assert_eq!((bench.node("r1t01").out_since, outages(&bench), bench.state.healthy_gpus()), (Some(from), vec![], 4));
    wait(&mut bench, 1);
    bench.control_nodes("r1t01", NodeAction::Resume).unwrap();
    assert_eq!(outages(&bench), [Outage { node: name("r1t01"), from, until: bench.now }]);
    assert_eq!((bench.node("r1t01").out_since, bench.state.healthy_gpus()), (None, 8));

    bench.wait(bench.state.policy().history);
    bench.must(set("r1t02", Liveness::Down));
    wait(&mut bench, 1);
    bench.must(set("r1t02", Liveness::Alive));
    assert_eq!(outages(&bench).iter().map(|outage| outage.node.as_str()).collect::<Vec<_>>(), ["r1t02"]);
}
