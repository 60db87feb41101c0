//! The memory that a command takes to list ten times the jobs.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::process::Command;

use crate::cluster::{Cluster, Nodes};
use crate::figures::{Series, Target, compare};
use crate::jobs::{Extent, Job};
use crate::processes::{memory, output};

const JOBS: [usize; 2] = [20_000, 200_000];
const COMMANDS: [&str; 5] = ["rackem jobs", "rackem jobs --json", "sacct", "scontrol show job", "squeue"];

/// In MB.
async fn peak(command: &mut Command) -> Result<f64> {
    let (mut child, mut most) = (command.stdout(Stdio::null()).spawn()?, 0.0);
    let pid = child.id().unwrap_or(0).to_string();
    loop {
        most = memory(&pid, "VmHWM").unwrap_or(most);
        if let Ok(status) = tokio::time::timeout(Duration::from_millis(1), child.wait()).await {
            ensure!(status?.success(), "{command:?} failed");
            return Ok(most);
        }
    }
}

pub async fn run() -> Result<()> {
    let cluster = Cluster::start(1, Nodes::Hollow, "").await?;
    cluster.fill().await?;
    let links = cluster.folder.0.join("bin");
    output(cluster.command().args(["slurm", "install"]).arg(&links)).await?;
    std::os::unix::fs::symlink(links.join("squeue").read_link()?, links.join("rackem"))?;
    let (mut peaks, mut queued) = (<[[Series; 2]; COMMANDS.len()]>::default(), 0);
    for (size, jobs) in JOBS.into_iter().enumerate() {
        cluster.submit(Extent::Calls(jobs - std::mem::replace(&mut queued, jobs)), |_| Job::TRIVIAL).await?;
        for (line, peaks) in COMMANDS.iter().zip(&mut peaks) {
            let mut words = line.split(' ');
            let mut command = Command::new(links.join(words.next().unwrap_or_default()));
            cluster.enter(command.args(words));
            peaks[size].push(peak(&mut command).await?);
        }
    }
    for (line, [small, large]) in COMMANDS.iter().zip(peaks) {
        compare(&format!("`{line}` with 200,000 jobs, peak MB"), &large, "20,000", &small, Target::Unset);
    }
    cluster.stop().await
}
