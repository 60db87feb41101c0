//! What it costs a node to sample its jobs' usage: a job on each of its GPUs, with 64 processes each.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rackem_client::Submission;
use tokio::time::sleep;

use crate::cluster::{Cluster, Nodes};
use crate::figures::{Series, Target, state};
use crate::processes::Daemon;

const JOBS_PER_NODE: usize = 4;
const WORK: &str = "for _ in $(seq 64); do sleep 600 & done; wait";

/// In seconds. Each supervisor is a child of the launcher, or of the daemon.
fn supervisors_cpu_time(daemon: &Daemon) -> Result<f64> {
    let mut pids = daemon.children()?;
    for child in pids.clone() {
        pids.extend(
            fs::read_to_string(format!("/proc/{child}/task/{child}/children"))?.split_whitespace().map(String::from),
        );
    }
    pids.retain(|pid| fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name.starts_with("job ")));
    ensure!(pids.len() == JOBS_PER_NODE, "a node has {} supervisors", pids.len());
    let seconds = |pid: &String| {
        let stat = fs::read_to_string(format!("/proc/{pid}/schedstat"))?;
        Ok(stat.split(' ').next().context("schedstat is empty")?.parse::<f64>()? / 1e9)
    };
    pids.iter().map(seconds).sum()
}

pub async fn run() -> Result<()> {
    let cluster = Cluster::start(1, Nodes::Real, "").await?;
    let mut jobs = Vec::new();
    for _ in 0..JOBS_PER_NODE {
        let job = Submission::new(["sh", "-c", WORK]).nodes(cluster.size() as u32).gpus_per_node(1);
        let id = cluster.client().submit(job).await?.job_id;
        cluster.client().wait_for(id, |job| job.started_at.is_some()).await?;
        jobs.push(id);
    }
    // Threads that have helped with the launches end first, since their time would go with them.
    sleep(Duration::from_secs(15)).await;
    let each = |read: fn(&Daemon) -> Result<f64>| cluster.nodes.iter().map(read).collect::<Result<Vec<_>>>();
    let (daemons, supervisors, start) = (each(Daemon::cpu_time)?, each(supervisors_cpu_time)?, Instant::now());
    sleep(Duration::from_secs(60)).await;
    let shares = |before: Vec<f64>, after: Vec<f64>| {
        let spent = after.into_iter().zip(before).map(|(after, before)| after - before);
        Series(spent.map(|seconds| 100.0 * seconds / start.elapsed().as_secs_f64()).collect())
    };
    let (daemons, supervisors) =
        (shares(daemons, each(Daemon::cpu_time)?), shares(supervisors, each(supervisors_cpu_time)?));
    for id in jobs {
        let nodes = cluster.client().usage(id).await?.value.nodes;
        let is_sampled = nodes.iter().all(|node| node.now.is_some_and(|now| now.cpus.and(now.power_w).is_some()));
        ensure!(is_sampled, "job {id} is not being sampled on every node");
        cluster.client().cancel(id).await?;
        cluster.client().wait(id).await?;
    }
    state("A daemon's CPU with a job on each GPU, % of a core", &daemons, Target::AtMost(1.0));
    state("Its four supervisors' together, % of a core", &supervisors, Target::Unset);
    cluster.stop().await
}
