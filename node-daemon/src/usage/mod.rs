//! What each launch has used, for the link to send with its heartbeats.
//!
//! The daemon samples the GPUs, and reads the rest from the supervisors' files. Both are kept in the launch's folder, so
//! a daemon that restarts counts on.

mod gpu;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rackem_disk::record;
use rackem_proto::api::{CurrentUsage, Usage};
use rackem_proto::node as pb;
use rackem_supervisor::usage::gpu_usage;
use rackem_supervisor::{Id, uptime_ms};
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout, timeout_at};

use crate::attempt::Start;
use crate::host::Host;
use crate::probe::numa;
use crate::probe::readings::Sample;

const INTERVAL: Duration = Duration::from_secs(1);
/// An older sample says nothing about the present.
const STALE: Duration = Duration::from_secs(3);
/// A job's end waits no longer for the last look at its GPUs.
const LAST_LOOK: Duration = Duration::from_millis(250);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// This daemon has not seen its tasks run.
    Waiting,
    Running,
    Ended,
}

struct Launch {
    phase: Phase,
    uuids: Vec<String>,
    gpus: pb::GpuMeters,
    /// The supervisor's last.
    sample: pb::UsageSample,
}

impl Launch {
    /// `None` while nothing is known.
    fn latest(&self) -> Option<pb::UsageSample> {
        let usage: Usage = self.gpus.gpus.iter().map(gpu_usage).chain(self.sample.usage).sum();
        let now = CurrentUsage::of_all(self.gpus.gpus.iter().filter_map(|gpu| gpu.now).chain(self.sample.now));
        let now = now.filter(|_| self.phase == Phase::Running);
        (usage != Usage::default()).then(|| pb::UsageSample {
            usage: Some(usage),
            now,
            steps: self.sample.steps.clone(),
        })
    }
}

#[derive(Default)]
pub struct Meters {
    launches: Mutex<BTreeMap<Id, Launch>>,
    started: Notify,
}

impl Meters {
    fn launches(&self) -> MutexGuard<'_, BTreeMap<Id, Launch>> {
        self.launches.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn running(&self) -> Vec<Id> {
        self.launches().iter().filter(|(_, launch)| launch.phase == Phase::Running).map(|(id, _)| *id).collect()
    }

    fn uses_gpus(&self, id: Id) -> bool {
        self.launches().get(&id).is_some_and(|launch| launch.phase == Phase::Running && !launch.uuids.is_empty())
    }

    /// The tasks run. The GPUs are sampled at once, since energy counts from the first sample.
    pub fn start(&self, id: Id) {
        let is_first = self.running().is_empty();
        let mut launches = self.launches();
        let Some(launch) = launches.get_mut(&id).filter(|launch| launch.phase == Phase::Waiting) else { return };
        launch.phase = Phase::Running;
        if is_first || !launch.uuids.is_empty() {
            self.started.notify_one();
        }
    }

    pub fn forget(&self, id: Id) {
        self.launches().remove(&id);
    }

    pub fn latest(&self) -> Vec<pb::LaunchUsage> {
        let of_launch =
            |(id, launch): (&Id, &Launch)| Some(pb::LaunchUsage { id: (*id).into(), sample: Some(launch.latest()?) });
        self.launches().iter().filter_map(of_launch).collect()
    }
}

pub fn enlist(host: &Host, id: Id, launch: Option<&pb::Launch>, start: &Start) {
    let uuids = Vec::from_iter(launch.iter().flat_map(|launch| &launch.gpus).map(|gpu| gpu.uuid.clone()));
    let (mut gpus, mut sample) = (pb::GpuMeters::default(), pb::UsageSample::default());
    if matches!(start, Start::Adopt) {
        gpus = record::load(&host.attempt(id).gpu_usage()).unwrap_or_default();
        sample = record::load(&host.attempt(id).usage()).unwrap_or_default();
    }
    gpus.gpus.resize(uuids.len(), pb::GpuMeter::default());
    host.meters.launches().insert(id, Launch { phase: Phase::Waiting, uuids, gpus, sample });
}

/// Takes the last readings of a launch whose processes have gone. One that ended while no daemon ran gets none from its
/// GPUs, which would count the time since.
pub async fn finish(host: &Arc<Host>, id: Id) {
    if host.meters.uses_gpus(id) {
        let _ = timeout(LAST_LOOK, sample_gpus(host)).await;
    }
    host.meters.launches().entry(id).and_modify(|launch| launch.phase = Phase::Ended);
    exchange_files(host, id, Phase::Ended);
}

/// Samples for ever, while launches run. It also keeps [`Host::utilisation`].
pub async fn sample(host: Arc<Host>) {
    let (meters, mut due) = (&host.meters, Instant::now() + INTERVAL);
    loop {
        if meters.running().is_empty() {
            host.utilisation.send_replace(BTreeMap::new());
            meters.started.notified().await;
            due = Instant::now() + INTERVAL;
        }
        let running = meters.running();
        let percents = match running.iter().any(|id| meters.uses_gpus(*id)) {
            true => timeout(STALE, sample_gpus(&host)).await.ok().flatten(),
            false => None,
        };
        if percents.is_none() {
            count_samples(meters, &BTreeMap::new());
        }
        host.utilisation.send_replace(percents.unwrap_or_default());
        if Instant::now() >= due {
            due = Instant::now() + INTERVAL;
            let host = host.clone();
            let exchange = move || running.into_iter().for_each(|id| exchange_files(&host, id, Phase::Running));
            let _ = spawn_blocking(exchange).await;
        }
        let _ = timeout_at(due, meters.started.notified()).await;
    }
}

/// Gives the GPUs' utilisation. The samples are counted before the driver is let go of, and so in their order.
async fn sample_gpus(host: &Arc<Host>) -> Option<BTreeMap<String, u32>> {
    let (prober, host) = (host.health.prober.clone().lock_owned().await, host.clone());
    let sample = move || {
        let _turn = prober;
        let mut samples = host.gpus.samples();
        for sample in samples.values_mut() {
            // The driver counts what the host has put in a GPU's memory too.
            let hosts = sample.memory_node.map_or(0, |node| numa::hosts_bytes(&host.settings.paths.system, node));
            sample.memory_bytes = sample.memory_bytes.map(|bytes| bytes.saturating_sub(hosts));
        }
        count_samples(&host.meters, &samples);
        samples.into_iter().filter_map(|(uuid, sample)| Some((uuid, sample.busy_pct?))).collect()
    };
    spawn_blocking(sample).await.ok()
}

fn count_samples(meters: &Meters, samples: &BTreeMap<String, Sample>) {
    let now_ms = uptime_ms();
    for launch in meters.launches().values_mut().filter(|launch| launch.phase == Phase::Running) {
        for (uuid, meter) in launch.uuids.iter().zip(&mut launch.gpus.gpus) {
            gpu::advance(meter, samples.get(uuid).copied(), now_ms);
        }
    }
}

/// Reads the supervisor's file and writes the GPUs', unless the launch has left this phase meanwhile.
fn exchange_files(host: &Host, id: Id, phase: Phase) {
    let folder = host.attempt(id);
    // A read that meets a write fails its checksum, and the last sample stands.
    let sample = record::load(&folder.usage()).ok();
    let gpus = {
        let mut launches = host.meters.launches();
        let Some(launch) = launches.get_mut(&id).filter(|launch| launch.phase == phase) else { return };
        if let Some(sample) = sample {
            launch.sample = sample;
        }
        launch.gpus.clone()
    };
    if gpus.gpus.iter().any(|gpu| gpu.read_ms.is_some()) {
        // If this fails, only a restart loses anything.
        let _ = record::overwrite(&folder.gpu_usage(), &gpus);
    }
}
