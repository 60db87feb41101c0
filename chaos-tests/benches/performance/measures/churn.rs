//! What real daemons use: when idle, and over a long run of jobs that complete, fail and are cancelled.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rackem_client::Submission;
use rackem_client::api::JobState;
use tokio::time::sleep;

use crate::Options;
use crate::cluster::{Cluster, Nodes};
use crate::figures::{Series, Target, compare, single, state};
use crate::jobs::{Extent, drive};
use crate::processes::{Daemon, memory};

const CALLERS: usize = 4;
const PAUSE: Duration = Duration::from_millis(250);
const GAUGES: [&str; 7] = [
    "controllers' memory, MB",
    "controllers' disk, MB",
    "controllers' descriptors",
    "daemons' memory, MB",
    "daemons' disk, MB",
    "daemons' descriptors",
    "cgroups",
];

pub async fn idle() -> Result<()> {
    let cluster = Cluster::start(1, Nodes::Real, "").await?;
    let id = cluster.client().submit(Submission::new(["true"]).nodes(18)).await?.job_id;
    cluster.client().wait(id).await?;
    let each =
        |read: &dyn Fn(&Daemon) -> Result<f64>| cluster.nodes.iter().map(read).collect::<Result<_>>().map(Series);
    // Threads that have helped with the job end first, since their time would go with them.
    sleep(Duration::from_secs(15)).await;
    let (before, start) = (each(&Daemon::cpu_time)?, Instant::now());
    sleep(Duration::from_secs(60)).await;
    let spent = each(&Daemon::cpu_time)?.0.into_iter().zip(before.0).map(|(after, before)| after - before);
    let shares = Series(spent.map(|seconds| 100.0 * seconds / start.elapsed().as_secs_f64()).collect());
    state("An idle daemon's memory, MB", &each(&|daemon| daemon.memory("VmRSS"))?, Target::AtMost(10.0));
    let of_launcher = |daemon: &Daemon| daemon.children()?.iter().map(|child| memory(child, "VmRSS")).sum();
    state("Its launcher's, MB", &each(&of_launcher)?, Target::Unset);
    state("Of the daemon's, not the binary's pages, MB", &each(&|daemon| daemon.memory("RssAnon"))?, Target::Unset);
    state("An idle daemon's CPU, % of a core", &shares, Target::AtMost(0.5));
    cluster.stop().await
}

/// Visits a tree whose entries come and go, and sums what `weigh` gives.
fn sum(path: &Path, weigh: &dyn Fn(&Path, &std::fs::Metadata) -> f64) -> f64 {
    let Ok(metadata) = path.symlink_metadata() else { return 0.0 };
    let entries = metadata.is_dir().then(|| path.read_dir().ok()).flatten().into_iter().flatten().flatten();
    weigh(path, &metadata) + entries.map(|entry| sum(&entry.path(), weigh)).sum::<f64>()
}

fn gauges(cluster: &Cluster, id: &str) -> Result<Vec<f64>> {
    let mut all = Vec::new();
    for (daemons, folder) in
        [(&cluster.controllers, cluster.folder.controllers()), (&cluster.nodes, cluster.folder.nodes())]
    {
        let bytes = |path: &Path, file: &std::fs::Metadata| match path.extension().is_some_and(|end| end == "log") {
            true => 0.0,
            false => std::os::unix::fs::MetadataExt::blocks(file) as f64 * 512.0,
        };
        all.push(daemons.iter().map(|daemon| daemon.memory("VmRSS")).sum::<Result<f64>>()?);
        all.push(sum(&folder, &bytes) / 1e6);
        all.push(daemons.iter().map(Daemon::descriptors).sum::<Result<usize>>()? as f64);
    }
    let is_ours = |path: &Path| path.to_string_lossy().contains(id);
    all.push(sum(Path::new("/sys/fs/cgroup"), &|path, entry| f64::from(entry.is_dir() && is_ours(path))));
    Ok(all)
}

/// History and output are kept for a minute, so that what is kept on purpose reaches its level early.
pub async fn run(options: &Options) -> Result<()> {
    let minutes = options.minutes.unwrap_or(30);
    let mut cluster = Cluster::start(1, Nodes::Real, "history = '1m'").await?;
    cluster.reset_nodes("output_retention = '1m'").await?;
    let (client, id) = (cluster.client(), cluster.client().cluster().await?.value.cluster_id);
    let churn = drive(CALLERS, Extent::Seconds(minutes * 60), async |number: usize| {
        let (script, ending) =
            [("echo hello", JobState::Completed), ("exit 1", JobState::Failed), ("sleep 600", JobState::Cancelled)]
                [number % 3];
        let gang = Submission::new(["/bin/sh", "-c", script]).nodes(1 << (number % 4 / 2)).gpus_per_node(1);
        let id = client.submit(gang).await?.job_id;
        if ending == JobState::Cancelled {
            client.wait_for(id, |job| job.started_at.is_some()).await?;
            client.cancel(id).await?;
        }
        let job = client.wait(id).await?;
        ensure!(job.state() == ending, "job {id} is {:?}: {}", job.state(), job.reason());
        sleep(PAUSE).await;
        Ok(())
    });
    let sample = async {
        let mut samples = Vec::new();
        for _ in 0..90 {
            sleep(Duration::from_secs(minutes * 60) / 91).await;
            samples.push(gauges(&cluster, &id)?);
        }
        Ok(samples)
    };
    let (rate, samples) = tokio::try_join!(churn, sample)?;
    single(&format!("Jobs in a churn of {minutes} minutes"), rate * 60.0 * minutes as f64, Target::Unset);
    for (place, name) in GAUGES.iter().enumerate() {
        let third = |third: usize| Series(samples[third * 30..][..30].iter().map(|sample| sample[place]).collect());
        compare(&format!("Its last third: {name}"), &third(2), "its second", &third(1), Target::AtMost(1.1));
    }
    cluster.stop().await
}
