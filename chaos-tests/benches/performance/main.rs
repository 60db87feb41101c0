//! rackem against Slurm, Nomad and etcd, and against itself at ten times the size. docs/contributor/performance.md gives the methods.
//!
//! `cargo bench --bench performance [-- MEASURE...]`, as root.

mod cluster;
mod figures;
mod jobs;
mod measures;
mod peers;
mod processes;

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum, value_parser};
use measures::{
    churn, failover, growth, history, large, launches, listings, mpi, overload, scale, segments, streams, submissions,
};

const INSIDE: &str = "RACKEM_BENCH_INSIDE";
/// Slurm resolves names with AI_ADDRCONFIG, which finds nothing on a host that has only 127.0.0.1.
const SET_UP: &str = "ip link set lo up && ip address add 192.0.2.1/32 dev lo && hostname localhost \
    && mount -t tmpfs none /dev/shm && \"$@\"; exit $?";

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
enum Measure {
    /// Submissions a second, against Slurm, Nomad and etcd
    Submissions,
    /// Submissions, planning and memory on 4,608 nodes, against Slurm
    Large,
    /// Launch times and trivial jobs, against Slurm and Nomad
    Launches,
    /// MPI's start-up, against Slurm
    Mpi,
    /// From a killed leader to the next write, against etcd and Nomad
    Failover,
    /// Elections at full load
    Elections,
    /// The state and the planner at 10,000 and 100,000 nodes
    Scale,
    /// The scheduler with ten times the jobs, shapes, limits, teams or nodes
    Growth,
    /// 10,000 node streams through a large launch and a leader kill
    Streams,
    /// A segment's restart in a job of 2,048 nodes and in one of 32
    Segments,
    /// Submissions during snapshots
    Snapshots,
    /// More calls than the cluster can take
    Overload,
    /// The memory of the commands that list jobs
    Listings,
    /// An idle node daemon
    Idle,
    /// A node daemon and its supervisors, as they sample running jobs
    Sampling,
    /// What grows under a long churn of jobs
    Churn,
    /// Controllers' memory as the history grows tenfold
    History,
}

#[derive(Parser)]
pub struct Options {
    /// Default: all
    measures: Vec<Measure>,
    /// How many times each side is measured, in turn
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..=100))]
    rounds: u32,
    /// How long `elections` and `churn` last, in place of 10 and 30 minutes
    #[arg(long, value_parser = value_parser!(u64).range(1..=1_440))]
    minutes: Option<u64>,
    /// How many finished jobs `history` ends with
    #[arg(long, default_value_t = 2_000_000, value_parser = value_parser!(u64).range(10_000..))]
    jobs: u64,
    /// Leave out Slurm, Nomad and etcd, as for a profile
    #[arg(long)]
    alone: bool,
    /// One of this program's own children: daemons with stand-in tasks, in the folders that this file lists.
    #[arg(long, hide = true)]
    hollow: Option<PathBuf>,
    /// Another: one size of `scale`.
    #[arg(long, hide = true)]
    trial: Option<String>,
    /// `cargo bench` passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    rackem_proto::dial::prefer_cheap_handshakes();
    let options = Options::parse();
    if let Some(list) = &options.hollow {
        let folders = Vec::from_iter(std::fs::read_to_string(list)?.lines().map(PathBuf::from));
        return rackem_stand_ins::hollow::run(&folders);
    }
    if let Some(trial) = &options.trial {
        return scale::trial(trial);
    }
    if std::env::var_os(INSIDE).is_none() {
        // In namespaces of its own it meets no other Slurm, Nomad or etcd, and leaves no process behind.
        ensure!(rustix::process::geteuid().is_root(), "the benchmarks need root, for the sandbox and for slurmd");
        let mut unshare = Command::new("unshare");
        unshare.args("--net --uts --pid --mount-proc --fork --kill-child sh -c".split(' ')).args([SET_UP, "sh"]);
        unshare.arg(std::env::current_exe()?).args(std::env::args_os().skip(1)).env(INSIDE, "1");
        return Err(unshare.exec()).context("cannot run unshare");
    }
    figures::heading();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let chosen = |measure: &&Measure| options.measures.is_empty() || options.measures.contains(measure);
    for measure in Measure::value_variants().iter().filter(chosen) {
        runtime.block_on(run(*measure, &options)).with_context(|| format!("{measure:?}"))?;
    }
    Ok(())
}

async fn run(measure: Measure, options: &Options) -> Result<()> {
    match measure {
        Measure::Submissions => submissions::run(options).await,
        Measure::Large => large::run(options).await,
        Measure::Launches => launches::run(options).await,
        Measure::Mpi => mpi::run(options).await,
        Measure::Failover => failover::run(options).await,
        Measure::Elections => failover::elections(options).await,
        Measure::Scale => scale::run(options).await,
        Measure::Growth => growth::run(options),
        Measure::Streams => streams::run().await,
        Measure::Segments => segments::run(options).await,
        Measure::Snapshots => submissions::during_snapshots().await,
        Measure::Overload => overload::run().await,
        Measure::Listings => listings::run().await,
        Measure::Idle => churn::idle().await,
        Measure::Sampling => measures::usage::run().await,
        Measure::Churn => churn::run(options).await,
        Measure::History => history::run(options).await,
    }
}
