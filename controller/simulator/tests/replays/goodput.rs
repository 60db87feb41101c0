//! Goodput: small cases worked out by hand, and one job on 9,600 GPUs.

use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{RngSeed, TestRunner};
use rackem_accounting::{Goodput, Outcome, Query, Record};
use rackem_simulator::Policy;
use rackem_state::{Resize, Restart, Span, Time};
use rackem_workload::{Arrival, Checkpoints, Fault, Workload};

use super::{HOUR, arrival, job, run, seconds, workload};

const DAY: u64 = 24 * HOUR;
const EVERY_5_MINUTES: Checkpoints = Checkpoints { interval: Span::minutes(5), load_time: Span::secs(60) };

fn goodput_of(account: &str, record: &Record) -> Goodput {
    Query::new(record, Time(0), record.end).within(Some(account)).summary().goodput.unwrap()
}

fn fault(node: &str, down_s: u64, up_s: u64) -> Fault {
    Fault { node: node.parse().unwrap(), down_s, up_s }
}

/// For a job of this many GPUs: its queued, starting, productive, redone and recovering seconds.
fn split(of: Goodput, gpus: u32) -> [u64; 5] {
    [of.queued_gpu_hours, of.starting_gpu_hours, of.productive_gpu_hours, of.redone_gpu_hours, of.recovering_gpu_hours]
        .map(|hours| (hours * 3_600.0 / f64::from(gpus)).round() as u64)
}

#[test]
fn each_loss_is_laid_on_its_cause() {
    let jobs = vec![job("b", 0, 18, 9_000, 1_000), job("c", 10, 18, 100, 100)];
    let mut workload = workload(1, "[budgets.a]\n[budgets.b]\n[budgets.c]", jobs, 30_000);
    workload.faults.push(fault("r1t07", 5_000, 6_000));
    let record = run(&workload, Policy::Budgets);
    // A grace, 100 s away and a restart; then 150 s undone, 1,000 s away and a restart.
    let goodput = goodput_of("b", &record);
    assert_eq!((split(goodput, 72), goodput.ratio), ([0, 0, 9_000, 150, 1_370], Some(0.8555)));
    assert_eq!([goodput.lost_to_preemptions_gpu_hours, goodput.lost_to_faults_gpu_hours], [5.0, 25.4]);
    assert_eq!(split(goodput_of("c", &record), 72), [1_020, 0, 100, 0, 0]);
}

#[test]
fn a_segment_that_waits_for_a_tray_is_recovering() {
    let halves = Arrival { segment: Some(9), restart: Some(Restart::Segment), ..job("b", 0, 18, 9_000, 8 * HOUR) };
    let mut workload = workload(1, "[budgets.a]\n[budgets.b]", vec![halves], 30_000);
    workload.faults.push(fault("r1t07", 1_000, 1_200));
    workload.checkpoints = EVERY_5_MINUTES;
    // Half of the job loses 100 s of work, waits for 200 s, and loads for 60 s.
    assert_eq!(split(goodput_of("b", &run(&workload, Policy::Budgets)), 72), [0, 0, 9_000, 50, 130]);
}

#[test]
fn the_baseline_gives_up_its_nodes_and_waits_two_minutes() {
    let gang = Arrival { segment: Some(8), restart: Some(Restart::Segment), ..job("a", 0, 16, 9_000, 8 * HOUR) };
    let mut workload = workload(1, "[budgets.a]", vec![gang], 30_000);
    workload.faults.push(fault("r1t07", 1_000, 20_000));
    workload.checkpoints = EVERY_5_MINUTES;
    let first_job = |workload: &Workload| seconds(&run(workload, Policy::Requeue).jobs[0]);
    let failed = (0, 1_000, 1_000, Outcome::NodeFailed);
    assert_eq!(first_job(&workload), [failed, (1_120, 9_280, 9_280, Outcome::Completed)]);
    // A job that was waiting takes its nodes meanwhile.
    workload.jobs.push(Arrival { id: 3, ..job("a", 10, 8, 5_000, HOUR) });
    assert_eq!(first_job(&workload), [failed, (6_000, 14_160, 14_160, Outcome::Completed)]);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 8, rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]
    #[test]
    fn productive_time_is_the_work_that_jobs_needed(
        mut jobs in proptest::collection::vec(arrival(), 10..30),
        faults in proptest::collection::btree_map((1..=3u32, 1..=18u32), (0..20 * HOUR, 1..HOUR), 20),
    ) {
        let elastic = Arrival { max_nodes: Some(16), resize: Some(Resize::Live), ..job("a", 0, 2, 30 * HOUR, HOUR) };
        jobs.push(Arrival { segment: Some(2), ..elastic });
        let mut workload = workload(3, "[budgets.a]\n[budgets.p]\n[budgets.'p/b']\n[budgets.'p/c']", jobs, 400 * HOUR);
        for ((rack, tray), (down_s, length)) in faults {
            workload.faults.push(fault(&format!("r{rack}t{tray:02}"), down_s, down_s + length));
        }
        workload.faults.sort_by_key(|fault| fault.down_s);
        workload.restart_by_segment();
        let needed = workload.jobs.iter().map(|job| f64::from(job.gpus) * job.runtime_s as f64 / 3_600.0).sum::<f64>();
        for policy in [Policy::Budgets, Policy::Requeue] {
            let record = run(&workload, policy);
            let goodput = Query::new(&record, Time(0), record.end).summary().goodput.unwrap();
            // A job ends on a whole second.
            let rounding = workload.jobs.iter().map(|job| f64::from(job.gpus.max(64)) / 3_600.0).sum::<f64>();
            prop_assert!((goodput.productive_gpu_hours - needed).abs() < rounding, "{goodput:?} of {needed}");
        }
    }
}

/// The mean of the eight workloads in `docs/contributor/scores.md`.
const FAULTS_PER_NODE_DAY: f64 = 0.004;
/// So that 2.3% of the nodes are down, as in those workloads.
const OUTAGE_S: u64 = 138 * HOUR;
/// 150 for the job's segments, and 6 for those whose racks have lost three trays.
const RACKS: u32 = 156;

/// One endless job on 9,600 GPUs. Faults come at random, and began one outage before the job did.
fn giant(days: u64) -> Workload {
    let giant = Arrival { segment: Some(16), ..job("giant", 0, 2_400, 1_000 * DAY, 8 * HOUR) };
    let mut workload = workload(RACKS, "[budgets.a]\n[budgets.giant]", vec![giant], days * DAY);
    workload.checkpoints = EVERY_5_MINUTES;
    let mut runner = TestRunner::new(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..ProptestConfig::default() });
    let mut draw = |bound: u64| (0..bound).new_tree(&mut runner).unwrap().current();
    let count = |span_s: u64| (FAULTS_PER_NODE_DAY * f64::from(18 * RACKS) * span_s as f64 / DAY as f64).round() as u64;
    let mut outages = Vec::from_iter((0..count(OUTAGE_S)).map(|_| (0, 1 + draw(OUTAGE_S))));
    outages.extend((0..count(days * DAY)).map(|_| draw(days * DAY)).map(|down_s| (down_s, down_s + OUTAGE_S)));
    outages.sort_unstable();
    let mut up_at = vec![0; 18 * RACKS as usize];
    for (down_s, up_s) in outages {
        let mut nodes = std::iter::repeat_with(|| draw(up_at.len() as u64) as usize);
        let node = nodes.find(|node| up_at[*node] <= down_s).unwrap();
        up_at[node] = up_s;
        workload.faults.push(fault(&format!("r{}t{:02}", node / 18 + 1, node % 18 + 1), down_s, up_s));
    }
    workload
}

#[test]
fn a_job_on_9600_gpus_keeps_97_percent_restarting_whole_and_99_by_segment() {
    // Unoptimised, each day takes several seconds.
    let days = std::env::var("GOODPUT_DAYS").map_or(2, |days| days.parse().unwrap());
    let mut workload = giant(days);
    let ratio = |workload: &Workload, policy| {
        let goodput = goodput_of("giant", &run(workload, policy));
        println!("{policy:?}, {:?}: {goodput:?}", workload.jobs[0].restart.unwrap_or_default());
        goodput.ratio.unwrap()
    };
    let (requeued, whole) = (ratio(&workload, Policy::Requeue), ratio(&workload, Policy::Budgets));
    workload.restart_by_segment();
    let by_segment = ratio(&workload, Policy::Budgets);
    assert!(whole >= 0.97 && (0.99..1.0).contains(&by_segment));
    // Each fault costs the baseline 120 s more.
    assert!(requeued < whole - 0.008);
}
