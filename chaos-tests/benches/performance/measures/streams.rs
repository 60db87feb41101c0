//! 10,008 node streams: a large gang is launched, and the leader is killed under it.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rackem_client::api::{JobState, NodeState};
use rackem_client::{JobFilter, Submission};

use crate::cluster::{Cluster, Nodes};
use crate::figures::{Series, Target, ms, single, state};
use crate::jobs::Job;

const RACKS: u32 = 556;
/// Longer than `node_timeout`.
const WATCH: Duration = Duration::from_secs(45);

pub async fn run() -> Result<()> {
    let start = Instant::now();
    let mut cluster = Cluster::start(RACKS, Nodes::Hollow, "").await?;
    single("10,008 nodes, from founding until all are ready, s", start.elapsed().as_secs_f64(), Target::Unset);
    let (client, mut launches, mut accepted) = (cluster.client().clone(), Series::default(), Vec::new());
    for _ in 0..3 {
        let start = Instant::now();
        let id = client.submit(Submission::new(["true"]).nodes(2_048).segment(16)).await?.job_id;
        let runs = client.wait_for(id, |job| job.state() == JobState::Running);
        let job = tokio::time::timeout(WATCH, runs).await.context("a gang did not start")??;
        ensure!(job.attempt == 1, "a gang started only at attempt {}", job.attempt);
        launches.push(ms(start.elapsed()));
        accepted.push(id);
    }
    let gangs = accepted.clone();
    let (leader, term) = cluster.leader().await?;
    let (cpu, start) = (cluster.controllers[leader].cpu_time()?, Instant::now());
    tokio::time::sleep(Duration::from_secs(10)).await;
    let busy = (cluster.controllers[leader].cpu_time()? - cpu) / start.elapsed().as_secs_f64();
    state("A 2,048-node gang among 10,008 streams, submitted to running, ms", &launches, Target::Unset);
    single("The leader's memory, MB", cluster.controllers[leader].memory("VmRSS")?, Target::Unset);
    single("The leader's CPU, % of a core", busy * 100.0, Target::Unset);

    let killed = Instant::now();
    cluster.controllers[leader].kill().await?;
    let (mut first, mut unready_at, mut down) = (None, Duration::ZERO, BTreeSet::new());
    while killed.elapsed() < WATCH {
        accepted.push(client.submit(Job::TRIVIAL.submission()).await?.job_id);
        first.get_or_insert(killed.elapsed());
        for node in client.nodes().await?.value.into_iter().filter(|node| node.state() != NodeState::Ready) {
            unready_at = killed.elapsed();
            down.extend((node.state() == NodeState::Down).then_some(node.name));
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    let jobs = client.jobs(&JobFilter::default()).await?.value;
    let is_whole = |id: &u64| {
        let job = jobs.iter().find(|job| job.id == *id);
        job.is_some_and(|job| !gangs.contains(id) || (job.state(), job.attempt) == (JobState::Running, 1))
    };
    ensure!(cluster.count(NodeState::Ready).await? == cluster.size(), "some nodes have not come back");
    single("Leader killed to next accepted job, ms", ms(first.unwrap_or_default()), Target::Unset);
    single("Leader killed to the last sight of a suspect node, ms", ms(unready_at), Target::Unset);
    single("Nodes marked down", down.len() as f64, Target::AtMost(0.0));
    single("Jobs lost or restarted", accepted.iter().filter(|id| !is_whole(id)).count() as f64, Target::AtMost(0.0));
    single("Terms that the failover took", (cluster.leader().await?.1 - term) as f64, Target::Unset);
    cluster.controllers[leader] = cluster.start_controller(leader)?;
    cluster.stop().await
}
