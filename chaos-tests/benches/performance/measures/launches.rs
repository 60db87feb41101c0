//! From a command to its last rank, and jobs that do nothing, on 72 real daemons.

use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, ensure};
use rackem_client::JobFilter;
use rackem_client::api::JobState;
use tokio::process::Command;

use crate::Options;
use crate::cluster::{Cluster, Nodes};
use crate::figures::{Series, Target, compare};
use crate::jobs::{Extent, Job, TRAYS};
use crate::peers::nomad::Nomad;
use crate::peers::slurm::{Slurm, THREADS};
use crate::processes::{output, until};

const RACKS: u32 = 4;
const TRIVIAL_JOBS: usize = 720;
/// Each rank prints its own time.
const STAMP: &str = "date +%s.%N";
/// Nodes, and launches in each round.
const RUNS: [(usize, usize); 2] = [(18, 20), (72, 10)];
const BATCHES: usize = 4;

#[derive(Default)]
struct Side {
    runs: [Series; 2],
    batches: Series,
    trivial: Series,
}

fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

/// In ms, if all have printed.
fn last_rank(printed: &str, ranks: usize, start: f64) -> Option<f64> {
    let times = Vec::from_iter(printed.lines().filter_map(|line| line.split(' ').next_back()?.parse::<f64>().ok()));
    (times.len() == ranks).then(|| (times.into_iter().fold(start, f64::max) - start) * 1e3)
}

pub async fn run_once(mut command: Command, ranks: usize) -> Result<f64> {
    let start = now();
    let printed = output(&mut command).await?;
    last_rank(&printed, ranks, start).ok_or_else(|| anyhow::anyhow!("not all of {ranks} ranks printed: {printed}"))
}

async fn batch_once(mut sbatch: Command, folder: &Path) -> Result<f64> {
    // Slurm starts batch jobs on a tick.
    tokio::time::sleep(Duration::from_secs(1).mul_f64(rand::random())).await;
    let file = folder.join(format!("{}.out", rand::random::<u64>()));
    sbatch.args(["-N18", "--wrap", &format!("srun {STAMP}"), "-o"]).arg(&file);
    let (start, mut took) = (now(), None);
    output(&mut sbatch).await?;
    until("every rank has printed", 50, async || {
        took = last_rank(&std::fs::read_to_string(&file).unwrap_or_default(), 18, start);
        Ok(took.is_some())
    })
    .await?;
    Ok(took.unwrap_or_default())
}

async fn rackem(side: &mut Side) -> Result<()> {
    let cluster = Cluster::start(RACKS, Nodes::Real, "").await?;
    let is_empty = async || Ok(cluster.client().jobs(&JobFilter::default()).await?.value.is_empty());
    for ((nodes, count), times) in RUNS.into_iter().zip(&mut side.runs) {
        for _ in 0..count {
            let mut command = cluster.command();
            command.args(format!("run -N {nodes} -- {STAMP}").split(' '));
            times.push(run_once(command, nodes).await?);
            until("the job has ended", 100, is_empty).await?;
        }
    }
    let links = cluster.folder.0.join("bin");
    output(cluster.command().args(["slurm", "install"]).arg(&links)).await?;
    for _ in 0..BATCHES {
        let mut sbatch = Command::new(links.join("sbatch"));
        cluster.enter(sbatch.env("PATH", format!("{}:/usr/bin:/bin", links.display())));
        side.batches.push(batch_once(sbatch, &cluster.folder.0).await?);
        until("the job has ended", 100, is_empty).await?;
    }
    let start = Instant::now();
    cluster.submit(Extent::Calls(TRIVIAL_JOBS), |_| Job::TRIVIAL).await?;
    let last = RUNS.iter().map(|(_, count)| count).sum::<usize>() + BATCHES + TRIVIAL_JOBS;
    cluster.client().wait(last as u64).await?;
    until("the queue is empty", 20, is_empty).await?;
    side.trivial.push(TRIVIAL_JOBS as f64 / start.elapsed().as_secs_f64());
    let mut all = JobFilter::default();
    all.all = true;
    let jobs = cluster.client().jobs(&all).await?.value;
    ensure!(jobs.iter().filter(|job| job.state() == JobState::Completed).count() == last, "some jobs failed");
    cluster.stop().await
}

async fn slurm(side: &mut Side) -> Result<()> {
    let slurm = Slurm::start(RACKS, Nodes::Real).await?;
    for ((nodes, count), times) in RUNS.into_iter().zip(&mut side.runs) {
        for _ in 0..count {
            times.push(run_once(slurm.command(&format!("srun -N {nodes} {STAMP}")), nodes).await?);
            slurm.until_idle(RACKS * TRAYS).await?;
        }
    }
    for _ in 0..BATCHES {
        side.batches.push(batch_once(slurm.command("sbatch"), slurm.folder.path()).await?);
        slurm.until_idle(RACKS * TRAYS).await?;
    }
    let mut best = 0.0;
    for threads in THREADS {
        let start = Instant::now();
        slurm.submit(threads, Extent::Calls(TRIVIAL_JOBS), |_| Job::TRIVIAL).await?;
        until("Slurm's queue is empty", 250, async || Ok(slurm.count("PD,R,CG").await? == 0)).await?;
        best = f64::max(best, TRIVIAL_JOBS as f64 / start.elapsed().as_secs_f64());
    }
    side.trivial.push(best);
    ensure!(slurm.count("CD").await? >= TRIVIAL_JOBS * THREADS.len(), "some of Slurm's jobs failed");
    slurm.stop().await
}

/// Gives the trivial jobs a second.
async fn nomad() -> Result<f64> {
    let nomad = Nomad::start((RACKS * TRAYS) as usize).await?;
    let start = Instant::now();
    nomad.submit(Extent::Calls(TRIVIAL_JOBS)).await?;
    nomad.until_completed(TRIVIAL_JOBS).await?;
    let rate = TRIVIAL_JOBS as f64 / start.elapsed().as_secs_f64();
    nomad.stop().await?;
    Ok(rate)
}

pub async fn run(options: &Options) -> Result<()> {
    let [mut ours, mut theirs] = <[Side; 2]>::default();
    let mut nomads = Series::default();
    for _ in 0..options.rounds {
        rackem(&mut ours).await?;
        if !options.alone {
            slurm(&mut theirs).await?;
            nomads.push(nomad().await?);
        }
    }
    for (((nodes, _), ours), theirs) in RUNS.iter().zip(&ours.runs).zip(&theirs.runs) {
        let (measure, third) = (format!("`rackem run` to all ranks, {nodes} nodes"), Target::AtMost(1.0 / 3.0));
        compare(&format!("{measure}, p50, ms"), ours, "`srun`", theirs, third);
        let worst = |series: &Series| Series(Vec::from_iter(series.0.first().map(|_| series.percentile(99))));
        compare(&format!("{measure}, p99, ms"), &worst(ours), "`srun`", &worst(theirs), third);
    }
    compare("`sbatch` with `srun`, 18 nodes, ms", &ours.batches, "Slurm", &theirs.batches, Target::AtMost(0.1));
    compare("Trivial jobs a second", &ours.trivial, "Slurm", &theirs.trivial, Target::AtLeast(5.0));
    compare("Trivial jobs a second", &ours.trivial, "Nomad", &nomads, Target::Unset);
    Ok(())
}
