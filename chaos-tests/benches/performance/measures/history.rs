//! What a controller's memory owes to its history: the same trials after a tenth of the jobs, and after all of them.
//!
//! Half of the jobs are submitted and cancelled one by one, each call with a request key. The rest are arrays
//! with a command of 5 kB.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rackem_client::Submission;
use rackem_client::api::JobAction;

use crate::Options;
use crate::cluster::{CONNECTIONS, Cluster, Nodes};
use crate::figures::{Series, Target, compare, ms, single};
use crate::jobs::{Extent, Job, drive};
use crate::processes::until;

const CALLERS: usize = 128;
const COMMAND_BYTES: usize = 5_000;
const MAX_ARRAY_TASKS: u64 = 10_000;
/// A small run has smaller arrays, so as to have this many.
const MIN_ARRAYS: u64 = 20;
const SAMPLE_EVERY: Duration = Duration::from_millis(100);
const FLAT: Target = Target::AtMost(1.1);

/// Each round finishes one array, and as many single jobs as that has tasks.
struct Load {
    tasks: u64,
    finished: Cell<u64>,
}

/// Memory is resident, in MB.
struct Trials {
    /// Each controller's, sampled during the last rounds.
    working: [Series; 3],
    /// The peak of a follower that has been restarted, and has caught up under load from a snapshot.
    catching_up: f64,
    catch_up_ms: f64,
    /// The largest peak of the three, from a kill of them all until they are level.
    restarted: f64,
    restart_ms: f64,
}

pub async fn run(options: &Options) -> Result<()> {
    let mut cluster = Cluster::start(1, Nodes::Hollow, "").await?;
    cluster.fill().await?;
    let load = Load { tasks: MAX_ARRAY_TASKS.min(options.jobs / 2 / MIN_ARRAYS), finished: Cell::new(0) };
    let sizes = [options.jobs / 10, options.jobs];
    // Both sizes are sampled over as many jobs, and the trials themselves add some.
    let sampled = sizes[0] / 2;
    let mut trials = Vec::new();
    for size in sizes {
        finish_jobs(&cluster, &load, size - sampled).await?;
        let working = sample(&cluster, finish_jobs(&cluster, &load, size.max(load.finished.get() + sampled))).await?;
        let (catching_up, catch_up_ms) = catch_up(&mut cluster, &load).await?;
        let (restarted, restart_ms) = restart(&mut cluster).await?;
        trials.push(Trials { working, catching_up, catch_up_ms, restarted, restart_ms });
    }

    let (small, large, against) = (&trials[0], &trials[1], format!("{} jobs", sizes[0]));
    let row = |what: &str, of: &dyn Fn(&Trials) -> Series, target| {
        compare(&format!("After {} finished jobs: {what}", sizes[1]), &of(large), &against, &of(small), target);
    };
    for (place, who) in ["the leader's", "a follower's", "the other follower's"].into_iter().enumerate() {
        row(&format!("{who} memory under load, MB"), &|trials| trials.working[place].clone(), FLAT);
    }
    row("a follower's peak as it catches up under load, MB", &|trials| Series::one(trials.catching_up), FLAT);
    row("from its start until it is level, ms", &|trials| Series::one(trials.catch_up_ms), Target::Unset);
    row("the peak of a restart, MB", &|trials| Series::one(trials.restarted), FLAT);
    row("from a restart of all until they are level, ms", &|trials| Series::one(trials.restart_ms), Target::Unset);
    let rows = std::fs::metadata(cluster.controller_folder(0).join("store/rows.redb"))?;
    let on_disk = std::os::unix::fs::MetadataExt::blocks(&rows) * 512;
    single("Bytes of rows for each finished job", on_disk as f64 / load.finished.get() as f64, Target::Unset);
    cluster.stop().await
}

async fn round(cluster: &Cluster, load: &Load) -> Result<()> {
    let long =
        |number: u64| Submission::new(["echo".to_owned(), format!("{:0COMMAND_BYTES$}", load.finished.get() + number)]);
    let single = async |number: usize| {
        let client = &cluster.clients[number % CONNECTIONS];
        let submission = if number.is_multiple_of(10) { long(number as u64) } else { Job::TRIVIAL.submission() };
        let id = client.submit(submission).await?.job_id;
        Ok(client.cancel(id).await?)
    };
    drive(CALLERS, Extent::Calls(load.tasks as usize), single).await?;
    let array = long(0).array(format!("1-{}", load.tasks));
    let id = cluster.client().submit(array).await?.job_id;
    cluster.client().control_array(id, JobAction::Cancel).await?;
    load.finished.set(load.finished.get() + 2 * load.tasks);
    Ok(())
}

async fn finish_jobs(cluster: &Cluster, load: &Load, total: u64) -> Result<()> {
    while load.finished.get() < total {
        round(cluster, load).await?;
    }
    Ok(())
}

/// Each controller's memory during the work, the leader's first.
async fn sample(cluster: &Cluster, work: impl Future<Output = Result<()>>) -> Result<[Series; 3]> {
    let ((leader, term), samples) = (cluster.leader().await?, RefCell::new(<[Series; 3]>::default()));
    let sampling = async {
        loop {
            for (place, series) in samples.borrow_mut().iter_mut().enumerate() {
                series.push(cluster.controllers[(leader + place) % 3].memory("VmRSS")?);
            }
            tokio::time::sleep(SAMPLE_EVERY).await;
        }
    };
    tokio::select! {
        done = work => done?,
        failed = sampling => return failed,
    }
    ensure!(cluster.leader().await? == (leader, term), "the leader changed while memory was sampled");
    Ok(samples.into_inner())
}

/// Each controller's last applied and last purged entries.
async fn progress(cluster: &Cluster) -> Result<Vec<(Option<u64>, Option<u64>)>> {
    Ok(cluster.client().cluster().await?.value.controllers.iter().map(|one| (one.applied, one.purged)).collect())
}

/// Keeps a follower away until it needs a snapshot. Gives its peak memory, and the time until it has what the leader
/// had a moment before, while the load goes on.
async fn catch_up(cluster: &mut Cluster, load: &Load) -> Result<(f64, f64)> {
    let (leader, _) = cluster.leader().await?;
    let away = (leader + 1) % 3;
    cluster.controllers[away].kill().await?;
    let (left_at, _) = progress(cluster).await?[leader];
    while progress(cluster).await?[leader].1 <= left_at {
        round(cluster, load).await?;
    }

    let began = Instant::now();
    cluster.controllers[away] = cluster.start_controller(away)?;
    let (cluster, took) = (&*cluster, Cell::new(None));
    let work = async {
        while took.get().is_none() {
            round(cluster, load).await?;
        }
        anyhow::Ok(())
    };
    let watch = async {
        let mut earlier = Some(u64::MAX);
        let is_level = async || {
            let now = progress(cluster).await?;
            Ok(now[away].0 >= std::mem::replace(&mut earlier, now[leader].0))
        };
        until("the follower has caught up", 500, is_level).await?;
        took.set(Some(ms(began.elapsed())));
        anyhow::Ok(())
    };
    tokio::try_join!(work, watch)?;
    Ok((cluster.controllers[away].memory("VmHWM")?, took.get().unwrap_or(f64::NAN)))
}

/// Gives the largest peak of memory, and the time taken.
async fn restart(cluster: &mut Cluster) -> Result<(f64, f64)> {
    for controller in &mut cluster.controllers {
        controller.kill().await?;
    }
    let began = Instant::now();
    cluster.controllers = (0..3).map(|place| cluster.start_controller(place)).collect::<Result<_>>()?;
    cluster.leader().await?;
    let is_level = async || Ok(progress(cluster).await?.windows(2).all(|pair| pair[0].0 == pair[1].0));
    until("the controllers are level", 100, is_level).await?;
    let peaks = cluster.controllers.iter().map(|controller| controller.memory("VmHWM")).collect::<Result<Vec<_>>>()?;
    Ok((Series(peaks).percentile(100), ms(began.elapsed())))
}
