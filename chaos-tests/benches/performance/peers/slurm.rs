//! A Slurm cluster on this host: munged, slurmctld, and perhaps a slurmd for each node.

use std::fmt::Write;
use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};
use tempfile::TempDir;
use tokio::process::Command;

use crate::cluster::Nodes;
use crate::jobs::{Extent, Job, TRAYS, node_name};
use crate::processes::{Daemon, output, scratch, until};

/// Its client is tried with each of these, and the best counts.
pub const THREADS: [u32; 3] = [4, 16, 64];
/// Jobs on cloud nodes hold them while they wait for a boot that never comes.
const CLOUD: &str = "SuspendProgram=/bin/true\nResumeProgram=/bin/true\nSuspendTime=60000\nResumeTimeout=60000\n\
    SlurmdTimeout=0\nPrivateData=cloud\n";

pub struct Slurm {
    pub controller: Daemon,
    others: Vec<Daemon>,
    pub folder: TempDir,
}

fn write_settings(folder: &TempDir, racks: u32, nodes: Nodes) -> Result<()> {
    let at = folder.path().display();
    let mut settings = format!(
        "AuthInfo=socket={at}/munge\nStateSaveLocation={at}/state\nSlurmctldPidFile={at}/slurmctld.pid\n\
         SlurmdSpoolDir={at}/spool-%n\nSlurmdPidFile={at}/%n.pid\nTmpFS={at}/spool-%n\n"
    );
    let mut topology = format!("SwitchName=spine Switches=r[1-{racks}]\n");
    for rack in 1..=racks {
        writeln!(topology, "SwitchName=r{rack} Nodes=r{rack}t[01-{TRAYS}]")?;
        for tray in 1..=TRAYS {
            let place = match nodes {
                Nodes::Real => format!("NodeHostname=localhost NodeAddr=127.0.0.1 Port={}", 17_000 + rack * 20 + tray),
                Nodes::Hollow => "State=CLOUD".into(),
            };
            writeln!(settings, "NodeName={} CPUs=1 {place}", node_name(rack, tray))?;
        }
    }
    let cloud = if nodes == Nodes::Hollow { CLOUD } else { "" };
    fs::write(folder.path().join("slurm.conf"), [&settings, cloud, include_str!("slurm.conf")].concat())?;
    Ok(fs::write(folder.path().join("topology.conf"), topology)?)
}

impl Slurm {
    pub async fn start(racks: u32, nodes: Nodes) -> Result<Slurm> {
        let folder = scratch()?;
        let (at, log) = (folder.path(), folder.path().join("log"));
        write_settings(&folder, racks, nodes)?;
        fs::write(at.join("client.c"), include_str!("slurm_client.c"))?;
        output(Command::new("cc").args("-O2 -o client client.c -lslurm -pthread".split(' ')).current_dir(at)).await?;
        rackem_disk::replace(&at.join("key"), rackem_disk::Survive::Crash, rackem_client::new_secret().as_bytes())?;
        let files = [("socket", "munge"), ("key-file", "key"), ("pid-file", "munged.pid"), ("seed-file", "seed")];
        let files = files.map(|(flag, name)| format!("--{flag}={}", at.join(name).display()));
        let munge =
            Daemon::start(Command::new("munged").args(["-F", "--force", "--num-threads=10"]).args(files), &log)?;
        until("munged listens", 20, async || Ok(at.join("munge").exists())).await?;

        let command = |program| {
            let mut command = Command::new(program);
            command.arg("-D").env("SLURM_CONF", at.join("slurm.conf"));
            command
        };
        let (controller, mut others) = (Daemon::start(&mut command("slurmctld"), &log)?, vec![munge]);
        for (rack, tray) in (1..=racks).flat_map(|rack| (1..=TRAYS).map(move |tray| (rack, tray))) {
            if nodes == Nodes::Real {
                others.push(Daemon::start_node(command("slurmd").args(["-N", &node_name(rack, tray)]), &log)?);
            }
        }
        let slurm = Slurm { controller, others, folder };
        slurm.until_idle(racks * TRAYS).await?;
        Ok(slurm)
    }

    pub fn command(&self, words: &str) -> Command {
        let mut words = words.split(' ');
        let mut command = Command::new(words.next().unwrap_or_default());
        command.args(words).env("SLURM_CONF", self.folder.path().join("slurm.conf")).current_dir(&self.folder);
        command
    }

    pub async fn until_idle(&self, nodes: u32) -> Result<()> {
        let idle = async || output(&mut self.command("sinfo -h -N -o %t")).await.unwrap_or_default();
        let count = |states: String| states.lines().filter(|state| ["idle", "idle~"].contains(state)).count();
        until("Slurm's nodes are idle", 100, async || Ok(count(idle().await) == nodes as usize)).await
    }

    /// How many are in these states, such as `PD,R`.
    pub async fn count(&self, states: &str) -> Result<usize> {
        Ok(output(&mut self.command(&format!("squeue -h -o %i -t {states}"))).await?.lines().count())
    }

    /// Gives the submissions a second.
    pub async fn submit(&self, threads: u32, extent: Extent, job: impl Fn(usize) -> Job) -> Result<f64> {
        let (count, seconds) = match extent {
            Extent::Calls(count) => (count, 3_600),
            Extent::Seconds(seconds) => (seconds as usize * 20_000, seconds),
        };
        let lines = (0..count).map(job).map(|Job { nodes, minutes }| format!("{nodes} {minutes}\n"));
        fs::write(self.folder.path().join("jobs"), String::from_iter(lines))?;
        let client = format!("{}/client jobs {threads} {seconds}", self.folder.path().display());
        Ok(output(&mut self.command(&client)).await?.trim().parse()?)
    }

    /// The time of a backfill cycle that begins after the call, and how many jobs it looked at.
    pub async fn backfill_cycle(&self) -> Result<(Duration, f64)> {
        let read = async |name: &str| {
            let report = output(&mut self.command("sdiag")).await?;
            let (_, section) = report.split_once("Backfilling stats").context("sdiag says nothing of backfill")?;
            let line = section.lines().find_map(|line| line.trim().strip_prefix(name));
            anyhow::Ok(line.with_context(|| format!("sdiag lacks {name}"))?.trim().parse::<f64>()?)
        };
        let before = read("Total cycles:").await?;
        // One may be under way already.
        until("Slurm has backfilled", 2_000, async || Ok(read("Total cycles:").await? >= before + 2.0)).await?;
        Ok((Duration::from_micros(read("Last cycle:").await? as u64), read("Last depth cycle:").await?))
    }

    pub async fn stop(mut self) -> Result<()> {
        for daemon in [&mut self.controller].into_iter().chain(&mut self.others) {
            daemon.kill().await?;
        }
        Ok(())
    }
}
