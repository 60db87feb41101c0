//! How soon a killed leader is replaced, and whether a busy one ever is.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::sleep;

use crate::Options;
use crate::cluster::{CONNECTIONS, Cluster, Nodes};
use crate::figures::{Series, Target, compare, ms, single};
use crate::jobs::{CALLERS, Extent, Job, drive};
use crate::peers::etcd::{self, Etcd};

const KILLS: usize = 7;

/// Long enough for the member that has come back to catch up, and at no fixed point between heartbeats.
async fn rest() {
    sleep(Duration::from_secs(2).mul_f64(rand::random_range(1.0..1.25))).await;
}

async fn kill_rackem(times: &mut Series) -> Result<()> {
    let mut cluster = Cluster::start(1, Nodes::Hollow, "").await?;
    for _ in 0..KILLS {
        rest().await;
        cluster.client().submit(Job::TRIVIAL.submission()).await?;
        let (leader, _) = cluster.leader().await?;
        let start = Instant::now();
        cluster.controllers[leader].kill().await?;
        cluster.client().submit(Job::TRIVIAL.submission()).await?;
        times.push(ms(start.elapsed()));
        cluster.controllers[leader] = cluster.start_controller(leader)?;
    }
    cluster.stop().await
}

async fn kill_etcd(times: &mut Series) -> Result<()> {
    let mut cluster = Etcd::start().await?;
    for _ in 0..KILLS {
        rest().await;
        let leader = cluster.leader().await?;
        let survivor = cluster.connect((leader + 1) % 3).await?;
        let start = Instant::now();
        cluster.members[leader].kill().await?;
        // A write that was passed to the dead leader hangs for seconds, so another is sent every 10 ms.
        let mut writes = FuturesUnordered::new();
        loop {
            writes.push(etcd::put(&survivor, 0));
            if let Ok(Some(Ok(()))) = tokio::time::timeout(Duration::from_millis(10), writes.next()).await {
                break;
            }
        }
        times.push(ms(start.elapsed()));
        cluster.members[leader] = cluster.start_member(leader)?;
    }
    cluster.stop().await
}

pub async fn run(options: &Options) -> Result<()> {
    let [mut ours, mut theirs] = <[Series; 2]>::default();
    for _ in 0..options.rounds {
        kill_rackem(&mut ours).await?;
        if !options.alone {
            kill_etcd(&mut theirs).await?;
        }
    }
    compare("Leader killed to next accepted job, ms", &ours, "etcd", &theirs, Target::AtMost(0.5));
    Ok(())
}

/// Each job is cancelled, since the queue would be at its limit within minutes.
pub async fn elections(options: &Options) -> Result<()> {
    let (cluster, minutes) = (Cluster::start(4, Nodes::Hollow, "").await?, options.minutes.unwrap_or(10));
    cluster.fill().await?;
    let (_, term) = cluster.leader().await?;
    let pairs = drive(CALLERS, Extent::Seconds(minutes * 60), async |number: usize| {
        let client = &cluster.clients[number % CONNECTIONS];
        Ok(client.cancel(client.submit(Job::TRIVIAL.submission()).await?.job_id).await?)
    });
    let writes = 2.0 * pairs.await?;
    let elections = cluster.leader().await?.1 - term;
    single(&format!("Elections in {minutes} minutes at full load"), elections as f64, Target::AtMost(0.0));
    single("Writes a second meanwhile", writes, Target::Unset);
    cluster.stop().await
}
