//! How soon a gang runs on a spare once a tray has been declared failed, against the survivors' exit
//! time plus twice a normal launch. docs/contributor/performance.md gives the method.
//!
//! `cargo bench --bench spare_swap`

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use clap::{Parser, value_parser};
use comfy_table::{Table, presets};
use rackem_client::api::{GetReportRequest, Job, JobState, NodeState};
use rackem_client::{Client, Config, Submission};
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::{Child, Command};

const BINARY: &str = env!("CARGO_BIN_EXE_rackem");
const TRAYS: u32 = 16;
const PATIENCE: Duration = Duration::from_secs(120);
/// The wait for a silent tray is no part of the target, so it is short. The same trays fail again and again.
const CONFIG: &str = "[policy]\nnode_timeout = '3s'\n[health]\nrepair_window = '1s'\n";

#[derive(Parser)]
struct Options {
    /// How many times each case is measured
    #[arg(long, default_value_t = 7, value_parser = value_parser!(u32).range(1..=1_000))]
    rounds: u32,
    /// `cargo bench` passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Debug, Clone, Copy)]
enum Fault {
    Silent,
    Xid,
}

/// The fault, and how long each task takes to exit after SIGTERM.
const CASES: [(Fault, f64); 4] = [(Fault::Silent, 0.0), (Fault::Xid, 0.0), (Fault::Silent, 1.5), (Fault::Xid, 1.5)];

/// In seconds. All but `detection` run from the time in a log entry until a client has seen the result.
#[derive(Clone, Copy)]
struct Sample {
    launch: f64,
    detection: f64,
    recovery: f64,
    exit: f64,
}

impl Sample {
    fn ratio(&self) -> f64 {
        self.recovery / (self.exit + 2.0 * self.launch)
    }
}

struct Cluster {
    folder: PathBuf,
    client: Client,
}

fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

fn seconds(time: Option<prost_types::Timestamp>) -> Result<f64> {
    time.map(|time| time.seconds as f64 + f64::from(time.nanos) / 1e9).context("an answer lacks a time")
}

async fn until(what: &str, mut holds: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    let wait = async {
        while !holds().await? {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Ok(())
    };
    tokio::time::timeout(PATIENCE, wait).await.with_context(|| format!("this never came true: {what}"))?
}

impl Cluster {
    async fn attach(folder: &Path, dev: &mut Child) -> Result<Cluster> {
        until("the cluster is ready", async || {
            ensure!(dev.try_wait()?.is_none(), "`rackem dev` has stopped");
            Ok(folder.join("dev/cluster.json").exists())
        })
        .await?;
        Ok(Cluster { folder: folder.into(), client: Client::new(Config::load(&folder.join("dev/client.toml"))?)? })
    }

    async fn rackem(&self, words: &str) -> Result<()> {
        let mut command = Command::new(BINARY);
        let ran =
            command.args(words.split(' ')).env("RACKEM_CONFIG", self.folder.join("dev/client.toml")).output().await?;
        ensure!(ran.status.success(), "rackem {words}: {}", String::from_utf8_lossy(&ran.stderr));
        Ok(())
    }

    /// How far the cluster's time is ahead of this clock, by the quickest of several calls.
    async fn skew(&self) -> Result<f64> {
        let (mut quickest, mut skew) = (f64::MAX, 0.0);
        for _ in 0..10 {
            let asked = now();
            // A report's period ends at the cluster's present.
            let present = seconds(self.client.report(GetReportRequest::default()).await?.value.until)?;
            let took = now() - asked;
            if took < quickest {
                (quickest, skew) = (took, present - (asked + took / 2.0));
            }
        }
        Ok(skew)
    }

    /// The job, and the time at which it was seen in this state.
    async fn reach(&self, id: u64, attempt: u32, state: JobState) -> Result<(Job, f64)> {
        let wait = self.client.wait_for(id, |job| job.attempt >= attempt && job.state() == state);
        let job =
            tokio::time::timeout(PATIENCE, wait).await.with_context(|| format!("job {id} is never {state:?}"))??;
        ensure!((job.attempt, job.state()) == (attempt, state), "job {id} went astray: {:?}", job.attempts);
        Ok((job, now()))
    }

    /// Waits until every task can handle SIGTERM, and a little longer, so that no two measurements overlap.
    async fn settle(&self, job: &Job) -> Result<()> {
        let is_ready = |rank| self.folder.join(format!("ready.{}.{}.{rank}", job.id, job.attempt)).exists();
        until("the tasks are ready", async || Ok((0..TRAYS).all(is_ready))).await?;
        tokio::time::sleep(Duration::from_millis(rand::random_range(300..600))).await;
        Ok(())
    }

    /// One job's life: it is launched, loses a tray, runs on a spare, and is cancelled.
    async fn measure(&self, (fault, exit_s): (Fault, f64), rank: usize) -> Result<Sample> {
        let on_signal = if exit_s > 0.0 { format!("sleep {exit_s}; exit") } else { "exit".into() };
        let script =
            format!("trap '{on_signal}' TERM; sleep 3600 & : > ready.$RACKEM_JOB_ID.$RACKEM_ATTEMPT.$RANK; wait");
        let gang = Submission::new(["sh", "-c", &script]).nodes(TRAYS).spares(2).working_dir(&self.folder)?;
        let skew = self.skew().await?;
        let id = self.client.submit(gang).await?.job_id;
        let (first, running) = self.reach(id, 1, JobState::Running).await?;
        self.settle(&first).await?;

        let tray = &first.nodes[rank].name;
        // Or a made-up tray would be mended at once, and keep its place.
        self.rackem(&format!("dev fault {tray} repair fails")).await?;
        let broken = now();
        let harm = match fault {
            Fault::Silent => format!("dev kill {tray} --power-off"),
            Fault::Xid => format!("dev fault {tray} xid 79"),
        };
        let ((), (second, recovered)) = tokio::try_join!(self.rackem(&harm), self.reach(id, 2, JobState::Running))?;
        let swapped = first.spares.iter().any(|spare| spare.name == second.nodes[rank].name);
        ensure!(swapped, "no spare took the place of {tray}");
        // The entry that declares a tray failed is the one that stops its gangs.
        let declared = seconds(second.attempts[0].stopped_at)? - skew;
        self.settle(&second).await?;

        let cancel = async { Ok(self.client.cancel(id).await?) };
        let ((), (last, ended)) = tokio::try_join!(cancel, self.reach(id, 2, JobState::Cancelled))?;
        self.mend(tray, fault).await?;
        Ok(Sample {
            launch: running - (seconds(first.submitted_at)? - skew),
            detection: declared - broken,
            recovery: recovered - declared,
            exit: ended - (seconds(last.attempts[1].stopped_at)? - skew),
        })
    }

    async fn mend(&self, tray: &str, fault: Fault) -> Result<()> {
        self.rackem(&format!("dev fault {tray} clear")).await?;
        match fault {
            Fault::Silent => self.rackem(&format!("dev restart {tray}")).await?,
            Fault::Xid => self.rackem(&format!("node resume {tray}")).await?,
        }
        until("every tray is ready", async || {
            let nodes = self.client.nodes().await?.value;
            Ok(nodes.iter().all(|node| node.state() == NodeState::Ready && node.reason.is_none()))
        })
        .await?;
        tokio::time::sleep(Duration::from_millis(300)).await;
        Ok(())
    }
}

fn median(samples: &[Sample], part: impl Fn(&Sample) -> f64) -> f64 {
    let mut values: Vec<f64> = samples.iter().map(part).collect();
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

fn print(samples: &[Vec<Sample>]) {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table.set_header(["FAULT", "TASKS TAKE", "DETECTION", "LAUNCH", "EXIT", "RECOVERY", "RATIO", "WORST", "STRICT"]);
    for ((fault, exit_s), samples) in CASES.iter().zip(samples) {
        let parts: [fn(&Sample) -> f64; 4] = [|s| s.detection, |s| s.launch, |s| s.exit, |s| s.recovery];
        let [detection, launch, exit, recovery] = parts.map(|part| median(samples, part));
        let typical = Sample { launch, detection, recovery, exit };
        let worst = samples.iter().map(Sample::ratio).fold(0.0, f64::max);
        let times = [*exit_s, detection, launch, exit, recovery].map(|time| format!("{:.0} ms", time * 1e3));
        let ratios =
            [typical.ratio(), worst, Sample { exit: *exit_s, ..typical }.ratio()].map(|one| format!("{one:.2}"));
        table.add_row([format!("{fault:?}")].into_iter().chain(times).chain(ratios));
    }
    println!("{}\n", table.trim_fmt());
    println!("Times are medians. RATIO is RECOVERY / (EXIT + 2 x LAUNCH), and its target is at most 1.");
    println!("WORST is that of the worst round. STRICT puts TASKS TAKE in the place of EXIT.");
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let Options { rounds, .. } = Options::parse();
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("config.toml"), CONFIG)?;
    let words = "dev --dir dev --config config.toml --racks 1 --trays 18 --controllers 3".split(' ');
    let mut dev = Command::new(BINARY).args(words).current_dir(&folder).stdout(Stdio::null()).spawn()?;
    let run = async {
        let cluster = Cluster::attach(folder.path(), &mut dev).await?;
        // The first launch is slow, which would flatter the ratio.
        cluster.measure(CASES[0], 0).await?;
        let mut samples = vec![Vec::new(); CASES.len()];
        for round in 0..rounds as usize {
            eprintln!("round {} of {rounds}", round + 1);
            for case in (0..CASES.len()).map(|turn| (turn + round) % CASES.len()) {
                samples[case].push(cluster.measure(CASES[case], (round * CASES.len() + case) % TRAYS as usize).await?);
            }
        }
        anyhow::Ok(samples)
    };
    let samples = tokio::select! {
        samples = run => samples,
        _ = tokio::signal::ctrl_c() => Err(anyhow::anyhow!("interrupted")),
    };
    if let Some(pid) = dev.id().and_then(|pid| Pid::from_raw(pid as i32)) {
        kill_process(pid, Signal::TERM)?;
        dev.wait().await?;
    }
    print(&samples?);
    Ok(())
}
