//! Each figure on a record small enough to work out by hand, and the sweep against counting hour by hour.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rackem_accounting::{
    Cause, Goodput, Grouping, Job, Loss, LossKind, Node, Outage, Outcome, Query, Record, Repair, Run, Size, Split, Team,
};
use rackem_state::{Config, LossCause, Span, Time};

fn hour(hours: u64) -> Time {
    Time(hours * 3_600_000)
}

/// Two blocks of four trays, for ten hours.
fn record(jobs: Vec<Job>) -> Record {
    let node = |i| Node {
        name: format!("n{i}").parse().unwrap(),
        block: format!("r{}", i / 4).parse().unwrap(),
        gpus: 4,
        joined: Time(0),
    };
    let teams =
        [("a/x", 0.25), ("a/y", 0.25), ("ab", 0.5)].map(|(name, fraction)| Team { account: name.into(), fraction });
    Record {
        end: hour(10),
        block_size: 4,
        nodes: (0..8).map(node).collect(),
        outages: Vec::new(),
        teams: teams.into(),
        caps: None,
        jobs,
        repairs: Vec::new(),
    }
}

fn run(start: u64, end: u64, nodes: &[u32]) -> Run {
    let (start, end) = (hour(start), hour(end));
    Run { attempt: 1, start, stop: end, end, outcome: Outcome::Completed, nodes: nodes.into(), ..Run::default() }
}

fn job(account: &str, submitted: u64, nodes: u32, runs: Vec<Run>) -> Job {
    Job {
        account: account.into(),
        user: format!("u{nodes}"),
        nodes,
        gpus: nodes * 4,
        lease: Some(Span::minutes(60)),
        submitted: hour(submitted),
        left: runs.last().map(|run| run.end),
        runs,
        ..Job::default()
    }
}

fn whole(record: &Record) -> Query<'_> {
    Query::new(record, Time(0), Time(u64::MAX))
}

fn mixed() -> Record {
    record(vec![
        job("a/x", 0, 4, vec![run(0, 10, &[0, 1, 2, 3])]),
        job("a/y", 2, 1, vec![run(6, 10, &[4])]),
        Job { lease: Some(Span::ZERO), ..job("ab", 0, 2, vec![run(1, 6, &[4, 5])]) },
    ])
}

#[test]
fn a_team_is_owed_the_lesser_of_its_share_and_its_demand() {
    let record = mixed();
    let summary = whole(&record).summary();
    assert_eq!((summary.capacity_gpu_hours, summary.charged_gpu_hours, summary.free_gpu_hours), (320.0, 176.0, 40.0));
    assert_eq!((summary.occupancy_pct, summary.occupancy_allocated_pct), (Some(67.5), Some(55.0)));
    assert_eq!((summary.owed_pct, summary.owed_worst_pct), (Some(85.71), Some(50.0)));
    assert_eq!(summary.owed_worst_team.as_deref(), Some("a/y"));
    let teams = whole(&record).rows(&Grouping::Account);
    let teams: Vec<_> =
        teams.iter().map(|row| [row.budget_gpu_hours, row.owed_gpu_hours, row.delivered_gpu_hours]).collect();
    assert_eq!(teams, [[80.0, 80.0, 80.0], [80.0, 32.0, 16.0], [160.0, 0.0, 0.0]].map(|row| row.map(Some)));
}

#[test]
fn a_team_is_owed_nothing_for_a_wait_over_a_cap() {
    // The second job waits 4 hours for the first, and then 2 more with nothing in its way.
    let jobs = vec![job("ab", 0, 2, vec![run(0, 4, &[0, 1])]), job("ab", 0, 2, vec![run(6, 7, &[0, 1])])];
    for (cap, owed) in [("limits.gpus = 16", 88.0), ("limits.gpus = 12", 56.0), ("budgets.ab.max_gpus = 8", 56.0)] {
        let record = Record { caps: Some(Config::parse(cap.as_bytes()).unwrap().into()), ..record(jobs.clone()) };
        let rows = whole(&record).within(Some("ab")).rows(&Grouping::Account);
        assert_eq!((rows[0].owed_gpu_hours, rows[0].delivered_gpu_hours), (Some(owed), Some(40.0)), "{cap}");
    }
}

#[test]
fn a_team_is_owed_nothing_for_a_wait_in_a_closed_partition() {
    // It waits 6 hours, of which 4 are closed, and then runs for 2.
    let closures = vec![hour(1)..hour(3), hour(2)..hour(4), hour(5)..hour(7)];
    let record = record(vec![Job { closures, ..job("ab", 0, 2, vec![run(6, 8, &[0, 1])]) }]);
    let rows = whole(&record).within(Some("ab")).rows(&Grouping::Account);
    assert_eq!((rows[0].owed_gpu_hours, rows[0].delivered_gpu_hours), (Some(32.0), Some(16.0)));
}

#[test]
fn a_period_and_an_account_choose_what_counts() {
    let record = mixed();
    let query = Query::new(&record, hour(2), hour(7)).within(Some("a"));
    let summary = query.summary();
    assert_eq!((summary.capacity_gpu_hours, summary.charged_gpu_hours, summary.free_gpu_hours), (160.0, 84.0, 0.0));
    assert_eq!((summary.waits.all.jobs, summary.waits.all.max_s), (1, Some(14_400.0)));
    let names = |by| query.rows(&by).into_iter().map(|row| row.name).collect::<Vec<_>>();
    assert_eq!(names(Grouping::Account), ["a/x", "a/y"]);
    assert_eq!(names(Grouping::User), ["u1", "u4"]);
    assert_eq!(names(Grouping::Size), ["1 node", "3 to 8 nodes"]);
    assert_eq!(Query::after_warm_up(&record).since(), hour(1));
    assert_eq!(Query::new(&record, hour(11), hour(12)).summary().occupancy_pct, None);
}

#[test]
fn a_job_that_never_starts_waits_until_it_leaves_or_the_record_ends() {
    let record = record(vec![
        Job { lease: Some(Span::minutes(15)), ..job("ab", 0, 1, vec![run(1, 2, &[0])]) },
        Job { left: Some(hour(3)), lease: None, ..job("ab", 1, 1, Vec::new()) },
        job("ab", 3, 32, Vec::new()),
        job("ab", 10, 2, Vec::new()),
    ]);
    let waits = whole(&record).summary().waits;
    assert_eq!((waits.all.jobs, waits.all.p50_s, waits.all.p90_s), (4, Some(3_600.0), Some(25_200.0)));
    assert_eq!([waits.debug.jobs, waits.gang.jobs, waits.giant.jobs], [1, 1, 2]);
}

#[test]
fn grace_restarts_and_undone_work_are_lost() {
    let loss = |kind, from: u64, until: u64| Loss {
        kind,
        cause: Cause::Fault,
        from: Time(from * 60_000),
        until: Time(until * 60_000),
        gpus: 12,
    };
    let losses = vec![loss(LossKind::Restart, 240, 270), loss(LossKind::Undone, 585, 600)];
    let runs = vec![
        Run { stop: hour(3), outcome: Outcome::Preempted, ..run(0, 4, &[0, 1, 4]) },
        Run { losses, ..run(4, 10, &[0, 1, 2]) },
    ];
    let summary = whole(&record(vec![job("ab", 0, 3, runs)])).summary();
    let lost = [summary.lost_grace_pct, summary.lost_restart_pct, summary.lost_work_pct, summary.lost_pct];
    assert_eq!(lost, [10.0, 5.0, 2.5, 17.5].map(Some));
    assert_eq!((summary.preemptions, summary.blocks_ratio), (1, Some(1.5)));
}

fn in_order(minutes: [u64; 4]) -> Option<Split> {
    let [before_work, working, redone, recovering] = minutes.map(Span::minutes);
    Some(Split::InOrder { before_work, working, redone, recovering })
}

#[test]
fn setbacks_keep_their_causes_and_are_spread_over_the_work() {
    let lost = Span::minutes(60);
    let setback = rackem_state::Loss { cause: LossCause::NodeFault, redone: lost, recovering: lost };
    // It has been stalled for its last two hours.
    let split = in_order([0, 480, 0, 120]);
    let running = Run { outcome: Outcome::Running, split, setbacks: vec![setback], ..run(0, 10, &[0]) };
    let record = record(vec![job("ab", 0, 1, vec![running])]);
    let all = whole(&record).summary().goodput.unwrap();
    assert_eq!([all.productive_gpu_hours, all.redone_gpu_hours, all.recovering_gpu_hours], [24.0, 4.0, 12.0]);
    assert_eq!([all.lost_to_faults_gpu_hours, all.lost_to_failures_gpu_hours], [8.0, 8.0]);
    let rows = whole(&record).rows(&Grouping::Time(vec![hour(6), hour(8)]));
    assert_eq!(Vec::from_iter(rows.iter().map(|row| row.goodput?.ratio)), [0.75, 0.75, 0.0].map(Some));
}

#[test]
fn a_user_whose_job_ran_with_no_gpus_has_a_row() {
    let record = record(vec![Job { gpus: 0, ..job("ab", 0, 1, vec![run(0, 4, &[0])]) }]);
    let rows = |since| Query::new(&record, hour(since), hour(10)).rows(&Grouping::User).len();
    assert_eq!([2, 4].map(rows), [1, 0]);
}

#[test]
fn goodput_divides_the_time_of_the_jobs_whose_progress_is_known() {
    let runs = vec![
        Run { cause: Some(LossCause::NodeFault), split: in_order([30, 90, 45, 15]), ..run(1, 4, &[0]) },
        Run { cause: Some(LossCause::Failure), ..run(5, 6, &[0]) },
        // Nothing is known yet of its last hour.
        Run { outcome: Outcome::Running, split: in_order([15, 165, 0, 0]), ..run(6, 10, &[0]) },
    ];
    let record = record(vec![job("a/x", 0, 1, runs), job("ab", 0, 1, vec![run(2, 10, &[1])])]);
    let expected = Goodput {
        ratio: Some(0.5313),
        covered_pct: Some(50.0),
        queued_gpu_hours: 4.0,
        starting_gpu_hours: 2.0,
        productive_gpu_hours: 17.0,
        redone_gpu_hours: 3.0,
        recovering_gpu_hours: 10.0,
        lost_to_faults_gpu_hours: 8.0,
        lost_to_failures_gpu_hours: 5.0,
        ..Goodput::default()
    };
    assert_eq!(whole(&record).summary().goodput, Some(expected));
    let ratios = |by| Vec::from_iter(whole(&record).rows(&by).iter().map(|row| row.goodput?.ratio));
    assert_eq!(ratios(Grouping::Account), [Some(0.5313), None, None]);
    assert_eq!(ratios(Grouping::Time([1, 2, 6].map(hour).into())), [None, Some(0.5), Some(0.25), Some(0.9167)]);
    assert_eq!(Query::new(&record, hour(2), hour(6)).summary().goodput.unwrap().ratio, Some(0.25));
    assert_eq!(whole(&mixed()).summary().goodput, None);
}

#[test]
fn a_run_whose_size_changes_counts_for_what_it_had_and_its_extras_are_free() {
    let size = |from, gpus, extra_gpus, nodes: &[u32]| Size { from: hour(from), gpus, extra_gpus, nodes: nodes.into() };
    let sizes =
        vec![size(0, 8, 0, &[0, 1]), size(2, 8, 16, &[0, 1, 2, 3, 4, 5]), size(5, 0, 0, &[]), size(6, 8, 0, &[0, 7])];
    let elastic = job("ab", 0, 2, vec![Run { stop: hour(4), sizes, ..run(0, 10, &[0, 7]) }]);
    let mut record = record(vec![elastic, job("a/x", 0, 8, Vec::new())]);
    let summary = whole(&record).summary();
    assert_eq!((summary.capacity_gpu_hours, summary.charged_gpu_hours, summary.free_gpu_hours), (320.0, 72.0, 48.0));
    assert_eq!((summary.idle_trays, summary.lost_grace_pct), (Some(5.0), Some(46.67)));
    assert_eq!(whole(&record).rows(&Grouping::Account)[2].delivered_gpu_hours, Some(72.0));
    let rows = whole(&record).rows(&Grouping::Time(vec![hour(3), hour(6)]));
    let held: Vec<_> = rows.iter().map(|row| (row.charged_gpu_hours, row.free_gpu_hours)).collect();
    assert_eq!(held, [(24.0, 16.0), (16.0, 32.0), (32.0, 0.0)]);

    record.jobs[0].lease = Some(Span::ZERO);
    assert_eq!(whole(&record).summary().free_gpu_hours, 120.0);
}

#[test]
fn only_a_fault_while_the_job_waited_excuses_a_missed_promise() {
    let promised = |at, run| Run { promised: Some(hour(at)), ..run };
    let mut record = record(vec![
        job("ab", 0, 1, vec![promised(1, run(1, 2, &[0]))]),
        job("ab", 0, 1, vec![promised(4, run(5, 6, &[1]))]),
        job("ab", 0, 1, vec![run(0, 3, &[7]), promised(4, run(5, 6, &[2]))]),
        Job { promised: Some(hour(9)), ..job("ab", 4, 1, Vec::new()) },
        Job { promised: Some(hour(12)), ..job("ab", 4, 1, Vec::new()) },
    ]);
    record.outages.push(Outage { node: 7, from: hour(3), until: hour(4) });
    let summary = whole(&record).summary();
    assert_eq!([summary.promises, summary.promises_missed, summary.promises_missed_no_fault], [5, 3, 2]);
}

#[test]
fn trays_are_stranded_where_too_few_are_idle_for_any_waiting_job() {
    let record = record(vec![
        job("ab", 0, 4, vec![run(0, 10, &[0, 1, 2, 4])]),
        job("ab", 2, 6, Vec::new()),
        Job { segment: Some(2), ..job("ab", 6, 6, Vec::new()) },
    ]);
    let rows = whole(&record).rows(&Grouping::Time(vec![hour(6), hour(2), hour(99)]));
    let trays: Vec<_> =
        rows.iter().map(|row| (row.since, row.idle_trays.unwrap(), row.stranded_trays.unwrap())).collect();
    assert_eq!(trays, [(hour(0), 0.0, 0.0), (hour(2), 4.0, 4.0), (hour(6), 4.0, 1.0)]);
    assert_eq!(whole(&record).summary().stranded_trays, Some(2.0));
}

#[test]
fn a_draining_node_counts_only_for_what_it_still_runs() {
    let mut record = record(vec![Job { gpus: 1, ..job("ab", 0, 1, vec![run(0, 5, &[0])]) }]);
    record.outages = (0..8).map(|node| Outage { node, from: hour(0), until: hour(99) }).collect();
    let summary = whole(&record).summary();
    assert_eq!((summary.capacity_gpu_hours, summary.occupancy_pct), (5.0, Some(100.0)));
}

/// Capacity, idle trays and stranded trays at one moment.
fn count(record: &Record, at: Time) -> (f64, f64, f64) {
    let live = |job: &Job| job.runs.iter().find(|run| run.start <= at && at < run.end).cloned();
    let held = |node: u32| record.jobs.iter().filter_map(live).any(|run| run.nodes.contains(&node));
    let out = |node: u32| {
        let outages = record.outages.iter().filter(|outage| outage.from <= at && at < outage.until);
        at < record.nodes[node as usize].joined || outages.into_iter().any(|outage| outage.node == node)
    };
    let waits = |job: &&Job| job.submitted <= at && job.left.is_none_or(|left| at < left) && live(job).is_none();
    let piece = record.jobs.iter().filter(waits).map(|job| job.nodes.min(4) as usize).min();
    let idle = [0..4, 4..8].map(|block| block.filter(|node| piece.is_some() && !held(*node) && !out(*node)).count());
    let capacity = 4 * (0..8).filter(|node| held(*node) || !out(*node)).count();
    let stranded: usize = idle.iter().filter(|idle| Some(**idle) < piece).sum();
    (capacity as f64, idle.iter().sum::<usize>() as f64, stranded as f64)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]
    #[test]
    fn the_sweep_agrees_with_counting(
        // Each tray has one job of its own, so none is held twice.
        runs in prop::collection::vec((0..4u64, 0..2u64, 0..5u64), 8),
        waiting in prop::collection::vec((0..10u64, 1..7u32), 0..3),
        outages in prop::collection::vec((0..8u32, 0..10u64, 0..5u64), 0..6),
        joined in 0..5u64,
    ) {
        let running = (0..).zip(runs).map(|(i, (at, wait, ran))| job("ab", at, 1, vec![run(at + wait, at + wait + ran, &[i])]));
        let mut record = record(running.chain(waiting.iter().map(|(at, nodes)| job("a/x", *at, *nodes, Vec::new()))).collect());
        record.nodes[5].joined = hour(joined);
        record.outages = outages.iter().map(|(node, at, long)| Outage { node: *node, from: hour(*at), until: hour(at + long) }).collect();
        let rows = whole(&record).rows(&Grouping::Time((0..10).map(hour).collect()));
        for row in &rows {
            let alone = Query::new(&record, row.since, row.since + Span::minutes(60)).summary();
            let swept = (alone.capacity_gpu_hours, row.idle_trays.unwrap(), row.stranded_trays.unwrap());
            prop_assert_eq!(swept, count(&record, row.since));
            prop_assert_eq!((row.occupancy_pct, row.waits, row.idle_trays), (alone.occupancy_pct, alone.waits.all, alone.idle_trays));
        }
        prop_assert_eq!(rows.iter().map(|row| row.charged_gpu_hours).sum::<f64>(), whole(&record).summary().charged_gpu_hours);
    }
}

#[test]
fn repairs_count_where_they_began() {
    let repairs = [(1, true), (4, true), (5, false), (6, true), (8, false)];
    let repairs = repairs.map(|(at, needed_person)| Repair { from: hour(at), needed_person });
    let record = Record { repairs: repairs.into(), ..record(Vec::new()) };
    let query = Query::new(&record, hour(2), hour(8));
    assert_eq!((query.summary().repairs, query.summary().repairs_needing_person), (3, 2));
    let rows = query.rows(&Grouping::Time(vec![hour(3), hour(6)]));
    let counts: Vec<_> = rows.iter().map(|row| row.repairs.zip(row.repairs_needing_person).unwrap()).collect();
    assert_eq!(counts, [(0, 0), (2, 1), (1, 1)]);
}
