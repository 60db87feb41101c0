//! Submissions to a small, full cluster.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::Options;
use crate::cluster::{Cluster, Nodes};
use crate::figures::{Series, Target, compare, ms, single};
use crate::jobs::{Extent, Job, TRAYS};
use crate::peers::etcd::Etcd;
use crate::peers::nomad::Nomad;
use crate::peers::slurm::{Slurm, THREADS};

const RACKS: u32 = 4;
const RUN: Extent = Extent::Seconds(5);

pub async fn run(options: &Options) -> Result<()> {
    let [mut ours, mut slurm, mut nomad, mut etcd] = <[Series; 4]>::default();
    for _ in 0..options.rounds {
        let cluster = Cluster::start(RACKS, Nodes::Hollow, "").await?;
        cluster.fill().await?;
        ours.push(cluster.submit(RUN, |_| Job::TRIVIAL).await?);
        cluster.stop().await?;
        if options.alone {
            continue;
        }
        let mut best = 0.0;
        for threads in THREADS {
            let peer = Slurm::start(RACKS, Nodes::Hollow).await?;
            peer.submit(1, Extent::Calls(1), |_| Job { nodes: RACKS * TRAYS, minutes: 1_440 }).await?;
            best = peer.submit(threads, RUN, |_| Job::TRIVIAL).await?.max(best);
            peer.stop().await?;
        }
        slurm.push(best);
        let peer = Nomad::start(0).await?;
        nomad.push(peer.submit(RUN).await?);
        peer.stop().await?;
        let peer = Etcd::start().await?;
        etcd.push(peer.submit(RUN).await?);
        peer.stop().await?;
    }
    compare("Submissions a second", &ours, "Slurm", &slurm, Target::AtLeast(5.0));
    compare("Submissions a second", &ours, "Nomad", &nomad, Target::Unset);
    compare("Submissions a second", &ours, "etcd's writes", &etcd, Target::AtLeast(1.0));
    Ok(())
}

/// One caller makes a log entry with each submission, so a snapshot of the large queue falls due again and again.
pub async fn during_snapshots() -> Result<()> {
    const QUEUED: usize = 300_000;
    let cluster = Cluster::start(RACKS, Nodes::Hollow, "").await?;
    cluster.fill().await?;
    cluster.submit(Extent::Calls(QUEUED), |_| Job::TRIVIAL).await?;
    let unfinished = cluster.controller_folder(cluster.leader().await?.0).join("store/snapshot.new");
    let ([mut during, mut between], snapshots) = (<[Series; 2]>::default(), Cell::new(0));
    let (start, mut was_writing) = (Instant::now(), false);
    while snapshots.get() < 3 {
        ensure!(start.elapsed() < Duration::from_secs(600), "the leader wrote too few snapshots");
        let began = Instant::now();
        cluster.client().submit(Job::TRIVIAL.submission()).await?;
        let (took, is_writing) = (ms(began.elapsed()), unfinished.exists());
        if is_writing || was_writing { &mut during } else { &mut between }.push(took);
        snapshots.set(snapshots.get() + u32::from(was_writing && !is_writing));
        was_writing = is_writing;
    }
    for (name, percent) in [("p50", 50), ("p99", 99), ("longest", 100)] {
        let [during, between] = [&during, &between].map(|series| Series::one(series.percentile(percent)));
        let measure = format!("A submission during a snapshot of 300,000 jobs, {name}, ms");
        compare(&measure, &during, "between snapshots", &between, Target::Unset);
    }
    single("Submissions during each of 3 snapshots", during.0.len() as f64 / 3.0, Target::Unset);
    cluster.stop().await
}
