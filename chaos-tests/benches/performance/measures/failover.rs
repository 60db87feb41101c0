//! How soon a killed leader is replaced, and whether a busy one ever is.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use rustix::process::Signal;
use tokio::time::sleep;

use crate::Options;
use crate::cluster::{CONNECTIONS, Cluster, Nodes};
use crate::figures::{Series, Target, compare, ms, single};
use crate::jobs::{CALLERS, Extent, Job, drive};
use crate::peers::Replicated;
use crate::peers::etcd::Etcd;
use crate::peers::nomad::Nomad;

const KILLS: usize = 7;

/// Long enough for the member that has come back to catch up, and at no fixed point between heartbeats.
async fn rest() {
    sleep(Duration::from_secs(2).mul_f64(rand::random_range(1.0..1.25))).await;
}

async fn fail_rackem(signal: Signal, times: &mut Series) -> Result<()> {
    let mut cluster = Cluster::start(1, Nodes::Hollow, "").await?;
    for _ in 0..KILLS {
        rest().await;
        cluster.client().submit(Job::TRIVIAL.submission()).await?;
        let (leader, _) = cluster.leader().await?;
        let start = Instant::now();
        cluster.controllers[leader].signal(signal)?;
        cluster.client().submit(Job::TRIVIAL.submission()).await?;
        times.push(ms(start.elapsed()));
        cluster.controllers[leader].kill().await?;
        cluster.controllers[leader] = cluster.start_controller(leader)?;
    }
    cluster.stop().await
}

async fn fail_peer(peer: &mut impl Replicated, signal: Signal, times: &mut Series) -> Result<()> {
    for _ in 0..KILLS {
        rest().await;
        let leader = peer.leader().await?;
        let survivor = (leader + 1) % 3;
        peer.write(survivor).await?;
        let start = Instant::now();
        peer.members()[leader].signal(signal)?;
        // A write that was passed to the dead leader hangs for seconds, so another is sent every 10 ms.
        let (mut writes, mut ticks) = (FuturesUnordered::new(), tokio::time::interval(Duration::from_millis(10)));
        loop {
            tokio::select! {
                _ = ticks.tick() => writes.push(peer.write(survivor)),
                Some(written) = writes.next() => if written.is_ok() {
                    break;
                },
            }
        }
        times.push(ms(start.elapsed()));
        drop(writes);
        peer.members()[leader].kill().await?;
        peer.members()[leader] = peer.start_member(leader)?;
    }
    Ok(())
}

pub async fn run(options: &Options) -> Result<()> {
    for (signal, how, target) in
        [(Signal::KILL, "killed", Target::AtMost(0.25)), (Signal::STOP, "frozen", Target::Unset)]
    {
        let [mut ours, mut etcd, mut nomad] = <[Series; 3]>::default();
        for _ in 0..options.rounds {
            fail_rackem(signal, &mut ours).await?;
            if options.alone {
                continue;
            }
            let mut peer = Etcd::start().await?;
            fail_peer(&mut peer, signal, &mut etcd).await?;
            peer.stop().await?;
            let mut peer = Nomad::start(0).await?;
            fail_peer(&mut peer, signal, &mut nomad).await?;
            peer.stop().await?;
        }
        let measure = format!("Leader {how} to next accepted job, ms");
        compare(&measure, &ours, "etcd", &etcd, target);
        compare(&measure, &ours, "Nomad", &nomad, Target::Unset);
    }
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
