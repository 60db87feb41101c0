//! Made-up workloads, judged from their records alone.

mod changing;
mod goodput;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rackem_accounting::{Job, Outcome, Query, Record, Run};
use rackem_simulator::{Policy, simulate};
use rackem_state::{Config, Span, Time};
use rackem_workload::{Arrival, Fault, Workload};

const HOUR: u64 = 3_600;

fn workload(racks: u32, config: &str, mut jobs: Vec<Arrival>, end_s: u64) -> Workload {
    let blocks: String = (1..=racks).map(|rack| format!("BlockName=r{rack} Nodes=r{rack}t[01-18]\n")).collect();
    let topology = blocks + "BlockSizes=18";
    let topologies =
        rackem_topology::files::parse("t", topology.as_bytes(), &mut |_| Err(String::new())).unwrap().topologies;
    // The run ends at the last submit.
    jobs.push(Arrival { gpus: 1, ..job("a", end_s, 1, 0, 0) });
    (1..).zip(&mut jobs).for_each(|(id, job)| job.id = id);
    Workload { topologies, config: Config::parse(config.as_bytes()).unwrap(), jobs, ..Workload::default() }
}

fn job(team: &str, submit_s: u64, nodes: u32, runtime_s: u64, lease_s: u64) -> Arrival {
    let (account, user) = (Some(team.into()), format!("{team}-user"));
    Arrival { submit_s, account, user, gpus: 4 * nodes, runtime_s, min_runtime_s: Some(lease_s), ..Arrival::default() }
}

fn run(workload: &Workload, policy: Policy) -> Record {
    simulate(workload, policy, &mut |_, _| {}).record
}

fn runs(record: &Record) -> impl Iterator<Item = (&Job, &Run)> {
    record.jobs.iter().flat_map(|job| job.runs.iter().map(move |run| (job, run)))
}

fn seconds(job: &Job) -> Vec<(u64, u64, u64, Outcome)> {
    job.runs.iter().map(|run| (run.start.0 / 1_000, run.stop.0 / 1_000, run.end.0 / 1_000, run.outcome)).collect()
}

#[test]
fn fair_sharing_does_not_loop() {
    for (share, turns) in [(1, 3..=24), (0, 1..=1), (10_000_000, 3..=24)] {
        let config = format!("budgets = {{ a.share = {share}, b.share = {share} }}");
        let jobs = ["a", "b"].map(|team| job(team, 0, 10, 100 * HOUR, HOUR)).into();
        let record = run(&workload(1, &config, jobs, 24 * HOUR), Policy::Budgets);
        let mut all: Vec<_> = runs(&record).filter(|(job, _)| job.nodes == 10).collect();
        all.sort_by_key(|(_, run)| run.start);
        assert!(turns.contains(&all.len()), "{} turns at shares of {share}", all.len());
        for pair in all.windows(2) {
            let ((victim, cut), (preemptor, next)) = (pair[0], pair[1]);
            assert!(
                cut.stop.since(cut.start) >= Span::secs(HOUR) && victim.id != preemptor.id && next.start == cut.end
            );
        }
        let held =
            |id| all.iter().filter(|(job, _)| job.id == id).map(|(_, run)| run.end.since(run.start).0).sum::<u64>();
        assert!(share == 0 || held(1).abs_diff(held(2)) < Span::secs(3 * HOUR).0);
    }
}

#[test]
fn shares_decide_who_gets_what() {
    let jobs = (0..400).flat_map(|_| ["a", "b"]).map(|team| job(team, 0, 1, 4 * HOUR, HOUR)).collect();
    let record = run(&workload(1, "budgets = { a.share = 2, b.share = 1 }", jobs, 48 * HOUR), Policy::Budgets);
    let held = |team| {
        runs(&record).filter(|(job, _)| job.account == team).map(|(_, run)| run.end.since(run.start).0).sum::<u64>()
    };
    // Nobody is preempted within the margin of 5%, and the head start differs by up to 1%.
    assert!((188..=212).contains(&(100 * held("a") / held("b"))), "{} and {}", held("a"), held("b"));
}

#[test]
fn small_jobs_starve_a_gang_only_without_reservations() {
    let mut jobs: Vec<_> = (0..400).map(|i| job("a", i * 120, 1, HOUR + i * 7, 2 * HOUR)).collect();
    jobs.push(job("a", HOUR, 18, HOUR, HOUR));
    let workload = workload(1, "[budgets.a]", jobs, 14 * HOUR);
    let start = |policy| {
        run(&workload, policy).jobs.iter().find(|job| job.nodes == 18).unwrap().runs.first().map(|run| run.start)
    };
    assert!(start(Policy::Budgets).unwrap() <= Time(0) + Span::secs(3 * HOUR + 30));
    assert_eq!(start(Policy::Leases), None);
}

#[test]
fn work_is_kept_by_the_rules() {
    let limited = Arrival { time_limit_s: Some(500), ..job("b", 20_000, 1, 900, 60) };
    let jobs = vec![job("b", 0, 18, 9_000, 1_000), job("a", 10, 18, 100, 100), limited];
    let mut workload = workload(1, "[budgets.a]\n[budgets.b]", jobs, 30_000);
    workload.faults.push(Fault { node: "r1t07".parse().unwrap(), down_s: 5_000, up_s: 6_000 });
    let record = run(&workload, Policy::Budgets);
    // 1,000 s are kept, then 3,600 of 3,750, and the rest follows a restart.
    let expected = [
        (0, 1_000, 1_030, Outcome::Preempted),
        (1_130, 5_000, 5_000, Outcome::NodeFailed),
        (6_000, 10_520, 10_520, Outcome::Completed),
    ];
    assert_eq!(seconds(&record.jobs[0]), expected);
    assert_eq!(seconds(&record.jobs[1]), [(1_030, 1_130, 1_130, Outcome::Completed)]);
    assert_eq!(seconds(&record.jobs[2]), [(20_000, 20_500, 20_530, Outcome::TimedOut)]);
}

#[test]
fn what_a_controller_would_refuse_is_left_out() {
    let jobs = vec![job("a", 0, 19, 10, 10), job("typo", 0, 1, 10, 10), job("a", 0, 1, 10, 10)];
    let simulation = simulate(&workload(1, "[budgets.a]", jobs, 100), Policy::Budgets, &mut |_, _| {});
    assert_eq!(Vec::from_iter(simulation.refused.iter().map(|(place, _)| *place)), [0, 1]);
    assert_eq!((simulation.record.jobs[0].id, simulation.record.jobs[0].runs.len()), (3, 1));
}

#[test]
fn a_victims_grace_delays_no_promise() {
    let rows = [
        ("b", 47, 4, None, 200_000, 28_800, Some(600)),
        ("a", 69, 72, Some(18), 5_000, 0, None),
        ("b", 108, 72, Some(1), 1_000, 0, None),
        ("a", 167, 8, None, 5_000, 28_800, Some(600)),
        ("b", 207, 56, Some(2), 5_000, 0, Some(600)),
        ("a", 239, 16, Some(4), 30_000, 28_800, None),
        ("b", 240, 16, Some(2), 5_000, 28_800, None),
        ("b", 254, 12, None, 1_000, 7_200, None),
        ("b", 304, 2, None, 30_000, 0, None),
        ("b", 318, 216, None, 5_000, 1, None),
        ("a", 635, 72, None, 5_000, 60, Some(40_000)),
        ("a", 692, 32, Some(1), 30_000, 28_800, Some(600)),
    ];
    let jobs = rows.map(|(team, submit_s, gpus, segment, runtime_s, lease_s, time_limit_s)| Arrival {
        gpus,
        segment,
        time_limit_s,
        ..job(team, submit_s, 0, runtime_s, lease_s)
    });
    let config = "policy.grace = '300s'\nbudgets = { a.share = 1, b.share = 3 }";
    let record = run(&workload(4, config, jobs.into(), 100_000), Policy::Budgets);
    let summary = Query::new(&record, Time(0), record.end).summary();
    assert!(summary.promises > 0 && summary.promises_missed == 0, "{summary:?}");
}

#[test]
fn a_gang_that_fills_idle_nodes_does_not_trade_places_with_a_better_team() {
    let rows = [("a", 0, 16, 16, 8 * HOUR), ("a", 1, 4, 4, 8 * HOUR), ("a", 2, 18, 2, 300), ("b", 1_000, 16, 16, 300)];
    let jobs = rows.map(|(team, submit_s, nodes, segment, lease_s)| Arrival {
        segment: Some(segment),
        ..job(team, submit_s, nodes, 900_000, lease_s)
    });
    // The first two jobs alone give a more than its share, so b always stands better.
    let config = "policy.debug_nodes = 2\nbudgets = { a.share = 1, b.share = 3 }";
    let record = run(&workload(3, config, jobs.into(), 28_000), Policy::Budgets);
    assert!(record.jobs[..4].iter().all(|job| (1..=2).contains(&job.runs.len())), "{:?}", record.jobs);
}

fn arrival() -> impl Strategy<Value = Arrival> {
    let sizes = [
        (1, None),
        (2, None),
        (4, None),
        (8, None),
        (16, Some(2)),
        (32, Some(8)),
        (40, None),
        (64, Some(16)),
        (128, Some(16)),
    ];
    let parts = (0..3usize, 0..20 * HOUR, proptest::sample::select(sizes.to_vec()), 0..6 * HOUR, 0..4usize);
    parts.prop_map(|(team, submit_s, (gpus, segment), runtime_s, lease)| Arrival {
        gpus,
        segment,
        ..job(["a", "p/b", "p/c"][team], submit_s, 0, runtime_s, [0, 900, HOUR, 4 * HOUR][lease])
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(5), ..ProptestConfig::default() })]
    #[test]
    fn leases_and_promises_hold_and_no_gpu_is_shared(jobs in proptest::collection::vec(arrival(), 30..90), lane in 0..3u32) {
        let config = format!("policy.debug_nodes = {lane}\n[budgets.a]\n[budgets.p]\n[budgets.'p/b']\n[budgets.'p/c']");
        let workload = workload(3, &config, jobs, 400 * HOUR);
        let record = run(&workload, Policy::Budgets);
        for (job, run) in runs(&record) {
            prop_assert!(run.outcome != Outcome::Preempted || Some(run.stop.since(run.start)) >= job.lease);
            let overlapping = runs(&record).filter(|(_, other)| other.start <= run.start && run.start < other.end);
            let neighbours = overlapping.filter(|(_, other)| other.nodes.contains(&run.nodes[0]));
            prop_assert!(neighbours.map(|(job, _)| job.gpus / job.nodes).sum::<u32>() <= 4);
        }
        prop_assert!(record.jobs.iter().all(|job| job.left.is_some()));
        prop_assert_eq!(Query::new(&record, Time(0), record.end).summary().promises_missed, 0);
        prop_assert_eq!(self::run(&workload, Policy::Budgets), record);
    }
}
