//! The state and the planner at two sizes, ten times apart. Each trial is a process, so that its memory is its own.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rackem_state::bench::{Bench, shape};
use rackem_state::command::NodeAction;
use rackem_state::{JobSpec, JobState, Span};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::process::Command;

use super::model::{Model, OWED, Policy};
use crate::Options;
use crate::figures::{Series, Target, compare, ms, state};
use crate::jobs::node_name;
use crate::processes::{memory, output, scratch};

/// Racks and queued jobs.
const SIZES: [(u32, usize); 2] = [(556, 100_000), (5_556, 1_000_000)];
const EVENTS: usize = 300;
const DRAINS: u32 = 5;
const PREEMPTIONS: &str = "submissions that preempted";
const BETWEEN_EVENTS: Span = Span(50);

pub async fn run(options: &Options) -> Result<()> {
    for (policy, words) in [("queue", "no budgets"), ("budgets", "budgets")] {
        let mut figures = <[BTreeMap<String, Series>; 2]>::default();
        for (size, _) in (0..options.rounds).flat_map(|round| [(0, round), (1, round)]) {
            let folder = scratch()?;
            for stage in ["build", "restart"] {
                let mut trial = Command::new(std::env::current_exe()?);
                trial.arg("--trial").arg(format!("{stage} {policy} {size}")).current_dir(&folder);
                for line in output(&mut trial).await?.lines() {
                    let (name, value) = line.split_once('=').context("a trial printed something else")?;
                    figures[size].entry(name.into()).or_default().push(value.parse()?);
                }
            }
        }
        let [small, large] = &figures;
        for (name, series) in large {
            let measure = format!("100,008 nodes, {words}: {name}");
            let growth = if name.ends_with("p50, ms") || name.ends_with("p99, ms") { 2.0 } else { 12.0 };
            match name.as_str() {
                "bytes a queued job" => state(&measure, series, Target::AtMost(1_000.0)),
                PREEMPTIONS => compare(&measure, series, "10,008 nodes", &small[name], Target::Unset),
                _ => compare(&measure, series, "10,008 nodes", &small[name], Target::AtMost(growth)),
            }
        }
    }
    Ok(())
}

/// Prints `NAME=VALUE` lines. The second stage starts from the snapshot that the first leaves in the working folder.
pub fn trial(words: &str) -> Result<()> {
    let [stage, policy, size] = words.split(' ').collect::<Vec<_>>()[..] else { anyhow::bail!("not a trial: {words}") };
    let policy = if policy == "budgets" { Policy::Budgets } else { Policy::Queue };
    let (racks, queued) = *SIZES.get(size.parse::<usize>()?).context("no such size")?;
    let (file, start) = (Path::new("snapshot"), Instant::now());
    if stage == "restart" {
        let state = rackem_store::read_state(file)?;
        Model::of(Bench { now: state.now(), state, effects: Vec::new() }, policy).step()?;
        println!("restart, ms={}", ms(start.elapsed()));
        return Ok(());
    }
    let mut model = Model::new(racks, policy)?;
    let before = memory("self", "VmRSS")?;
    model.queue(queued)?;
    model.settle()?;
    let after = memory("self", "VmRSS")?;
    println!("memory, MB={after}\nbytes a queued job={}", (after - before) * 1e6 / queued as f64);
    let start = Instant::now();
    rackem_store::write_state(file, &model.bench.state)?;
    println!("snapshot, ms={}", ms(start.elapsed()));
    events(&mut model, policy)
}

/// Times `apply` and `plan` from an event to the entry that answers it.
fn events(model: &mut Model, policy: Policy) -> Result<()> {
    let mut random = StdRng::seed_from_u64(1);
    let running = model.bench.state.jobs().filter(|job| job.state == JobState::Running);
    let mut running = Vec::from_iter(running.map(|job| job.id));
    let mut times = BTreeMap::<&str, Series>::new();
    let kinds = &["a submission", "a job's end", "a preemption"][..if policy == Policy::Budgets { 3 } else { 2 }];
    for kind in kinds.iter().cycle().take(EVENTS * kinds.len()) {
        model.wait(BETWEEN_EVENTS);
        model.busy = Duration::ZERO;
        match *kind {
            "a submission" => model.submit(model.next_spec())?,
            "a job's end" => {
                let job = running.swap_remove(random.random_range(0..running.len()));
                model.finished.insert(job);
                model.hear(Some(job));
            }
            _ => model.submit(JobSpec { account: Some(OWED.into()), shape: shape(8, Some(8)), ..model.next_spec() })?,
        }
        let before = model.preemptions;
        model.step()?;
        // It may have found a free node.
        if *kind != "a preemption" || model.preemptions > before {
            times.entry(kind).or_default().push(ms(model.busy));
        }
        // What follows from an event is more events: reports of stops and of starts.
        while (model.busy = Duration::ZERO, model.step()?).1 {
            times.entry("a gang's report").or_default().push(ms(model.busy));
        }
    }
    let preemptions = times.get("a preemption").map_or(0, |series| series.0.len());
    ensure!(policy == Policy::Queue || preemptions > 0, "no submission preempted");
    if preemptions > 0 {
        println!("{PREEMPTIONS}={preemptions}");
    }
    for rack in 1..=DRAINS {
        model.wait(BETWEEN_EVENTS);
        model.bench.control_nodes(&node_name(rack, 1), NodeAction::Drain)?;
        model.busy = Duration::ZERO;
        model.step()?;
        times.entry("a node's drain").or_default().push(ms(model.busy));
        model.settle()?;
    }
    for (kind, series) in times {
        println!("{kind}, p50, ms={}\n{kind}, p99, ms={}", series.median(), series.percentile(99));
    }
    Ok(())
}
