//! 10,008 node streams: gangs are launched, and the leader is killed under them.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rackem_client::api::{JobState, Node, NodeState};
use rackem_client::{Client, JobFilter, Submission};
use rustix::process::Signal;

use crate::cluster::{Cluster, Nodes, STANDING_BY};
use crate::figures::{Series, Target, compare, ms, single, state};
use crate::jobs::Job;
use crate::processes::until;

const RACKS: u32 = 556;
/// Longer than `node_timeout`.
const WATCH: Duration = Duration::from_secs(45);

async fn until_running(client: &Client, id: u64) -> Result<()> {
    let runs = client.wait_for(id, |job| job.state() == JobState::Running);
    let job = tokio::time::timeout(WATCH, runs).await.context("a gang did not start")??;
    ensure!(job.attempt == 1, "a gang started only at attempt {}", job.attempt);
    Ok(())
}

async fn launch(client: &Client, gang: Submission) -> Result<u64> {
    let id = client.submit(gang).await?.job_id;
    until_running(client, id).await.map(|()| id)
}

/// All that has passed between the processes of this namespace, in MB.
fn traffic() -> Result<f64> {
    let table = std::fs::read_to_string("/proc/net/dev")?;
    let bytes = table.lines().find_map(|line| line.trim().strip_prefix("lo:")?.split_whitespace().next());
    Ok(bytes.context("there is no loopback")?.parse::<f64>()? / 1e6)
}

async fn gang_sizes(client: &Client) -> Result<()> {
    let (before, start) = (traffic()?, Instant::now());
    tokio::time::sleep(Duration::from_secs(4)).await;
    let heartbeats = (traffic()? - before) / start.elapsed().as_secs_f64();
    let [mut times, mut sizes] = <[[Series; 2]; 2]>::default();
    for (place, nodes) in [1_000, 10_000].into_iter().enumerate().cycle().take(6) {
        let (before, start) = (traffic()?, Instant::now());
        let id = launch(client, Submission::new(["true"]).nodes(nodes).segment(2)).await?;
        times[place].push(ms(start.elapsed()));
        sizes[place].push(traffic()? - before - heartbeats * start.elapsed().as_secs_f64());
        client.cancel(id).await?;
        client.wait(id).await?;
        let is_free = |node: &Node| node.free == node.total;
        until("the nodes are free", 500, async || Ok(client.nodes().await?.value.iter().all(is_free))).await?;
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
    for (what, [small, large]) in [("submitted to running, ms", times), ("MB sent", sizes)] {
        compare(&format!("A 10,000-node gang, {what}"), &large, "1,000 nodes", &small, Target::AtMost(12.0));
    }
    Ok(())
}

pub async fn run() -> Result<()> {
    let start = Instant::now();
    let mut cluster = Cluster::start(RACKS, Nodes::Hollow, "").await?;
    single("10,008 nodes, from founding until all are ready, s", start.elapsed().as_secs_f64(), Target::Unset);
    tokio::time::sleep(STANDING_BY).await;
    gang_sizes(cluster.client()).await?;
    let (client, mut launches, mut accepted) = (cluster.client().clone(), Series::default(), Vec::new());
    for _ in 0..3 {
        let start = Instant::now();
        accepted.push(launch(&client, Submission::new(["true"]).nodes(2_048).segment(16)).await?);
        launches.push(ms(start.elapsed()));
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
    cluster.controllers[leader].signal(Signal::KILL)?;
    let first = client.submit(Job::TRIVIAL.submission()).await?.job_id;
    let failover = Series::one(ms(killed.elapsed()));
    until_running(&client, first).await?;
    let restart = Series::one(ms(killed.elapsed()));
    let (mut unready_at, mut down) = (Duration::ZERO, BTreeSet::new());
    while killed.elapsed() < WATCH {
        accepted.push(client.submit(Job::TRIVIAL.submission()).await?.job_id);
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
    compare("Leader killed until a new job runs, ms", &restart, "until it is accepted", &failover, Target::AtMost(4.0));
    single("Leader killed to the last sight of a suspect node, ms", ms(unready_at), Target::Unset);
    single("Nodes marked down", down.len() as f64, Target::AtMost(0.0));
    single("Jobs lost or restarted", accepted.iter().filter(|id| !is_whole(id)).count() as f64, Target::AtMost(0.0));
    single("Terms that the failover took", (cluster.leader().await?.1 - term) as f64, Target::Unset);
    cluster.controllers[leader] = cluster.start_controller(leader)?;
    cluster.stop().await
}
