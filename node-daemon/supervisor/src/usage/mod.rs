//! Measures the CPU time and the memory of a launch and of its steps, and writes them down for the daemon.
//!
//! The counts live here, so they outlast the daemon. That samples the GPUs, and writes those down for the steps.

mod kernel;
mod meter;
mod step;

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::time::Duration;

use rackem_disk::record;
use rackem_proto::api::{CurrentUsage, JobKind, Usage};
use rackem_proto::node::{self as pb, Cgroups, GpuMeter};
use rustix::time::{ClockId, clock_gettime};

pub(crate) use self::kernel::{Exited, reap};
pub(crate) use self::meter::Meter;
pub(crate) use self::step::StepMeter;
use crate::folder::AttemptFolder;
use crate::sandbox::cgroup;
use crate::steps::Steps;
use crate::task::Task;
use crate::{first_step, processes, uptime_ms};

const INTERVAL: Duration = Duration::from_secs(1);
/// A sample that reads many processes is followed by a rest this many times as long, which keeps it to 0.2% of a core.
const REST: u32 = 500;
const LONGEST_REST: Duration = Duration::from_secs(60);

pub fn gpu_usage(meter: &GpuMeter) -> Usage {
    let is_sampled = meter.sampled_ms > 0;
    Usage {
        gpu_s: is_sampled.then_some(meter.sampled_ms as f64 / 1e3),
        idle_gpu_s: is_sampled.then_some(meter.idle_ms as f64 / 1e3),
        gpu_busy_pct: is_sampled.then(|| 100.0 * meter.busy_ms / meter.sampled_ms as f64),
        max_gpu_memory_bytes: meter.max_memory_bytes,
        energy_j: meter.energy_mj.map(|energy| energy as f64 / 1e3),
        ..Usage::default()
    }
}

/// Finds processes for one sample. Without cgroups that takes a pass over `/proc`, which is made at most once.
#[derive(Default)]
pub(crate) struct Processes(OnceCell<BTreeMap<i32, Vec<i32>>>);

impl Processes {
    fn families(&self) -> &BTreeMap<i32, Vec<i32>> {
        self.0.get_or_init(processes::families)
    }

    /// Those in the cgroup, or else those that the tasks have started.
    fn of(&self, cgroups: Option<&Cgroups>, tasks: &[Task]) -> Vec<i32> {
        let Some(cgroups) = cgroups else {
            return tasks.iter().filter_map(|task| self.families().get(&task.process.pid)).flatten().copied().collect();
        };
        let mut pids = cgroup::processes(cgroups);
        pids.sort_unstable();
        pids
    }

    /// All but the supervisor's own helpers.
    fn of_launch(&self) -> Vec<i32> {
        let own = rustix::process::getpid().as_raw_pid();
        self.families().iter().filter(|(session, _)| **session != own).flat_map(|(_, pids)| pids).copied().collect()
    }
}

impl Exited {
    /// Whether it is one of these tasks, or was left behind by one.
    pub fn is_of(&self, tasks: &[Task]) -> bool {
        tasks.iter().any(|task| Some(task.process.pid) == self.session)
    }
}

pub(crate) struct LaunchMeter {
    folder: AttemptFolder,
    cgroups: Option<Cgroups>,
    all: Meter,
    /// Only on a batch job's first node.
    script: Option<Meter>,
    /// Absent until the tasks start.
    pace: Option<Pace>,
}

struct Pace {
    /// The time of the last sample, and the CPU time then.
    last_ms: u64,
    last_cpu_s: f64,
    due_ms: u64,
}

fn own_cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

impl LaunchMeter {
    pub fn new(folder: AttemptFolder, plan: &pb::Plan) -> LaunchMeter {
        let has_script =
            |launch: &pb::Launch| first_step::kind(launch) == JobKind::Batch && !first_step::only_hosts(launch);
        LaunchMeter {
            folder,
            cgroups: plan.sandbox.as_ref().and_then(|sandbox| sandbox.cgroups.clone()),
            all: Meter::default(),
            script: plan.launch.as_ref().is_some_and(has_script).then(Meter::default),
            pace: None,
        }
    }

    /// It reads nothing, so a launch does not wait for it.
    pub fn start(&mut self, now_ms: u64) {
        self.pace = Some(Pace { last_ms: now_ms, last_cpu_s: 0.0, due_ms: now_ms + INTERVAL.as_millis() as u64 });
    }

    pub fn count_exited(&mut self, child: &Exited, tasks: &[Task], mut steps: Option<&mut Steps>) {
        self.all.count_exited(child);
        let is_of_a_part = match &mut self.script {
            Some(script) if child.is_of(tasks) => {
                script.count_exited(child);
                true
            }
            _ => steps.as_mut().is_some_and(|steps| steps.count_exited(child)),
        };
        if is_of_a_part {
            // A step may end before the next sample, and the last one may have missed its peak.
            self.read_cgroup();
            self.bound_parts(steps);
        }
    }

    fn bound_parts(&mut self, steps: Option<&mut Steps>) {
        if let Some(script) = &mut self.script {
            script.keep_within(&self.all);
        }
        if let Some(steps) = steps {
            steps.keep_within(&self.all);
        }
    }

    /// Takes a sample if one is due, and gives the time until the next.
    pub fn advance(&mut self, tasks: &[Task], mut steps: Option<&mut Steps>) -> Option<u64> {
        let (now_ms, &Pace { last_ms, last_cpu_s, due_ms }) = (uptime_ms(), self.pace.as_ref()?);
        if now_ms < due_ms {
            return Some(due_ms - now_ms);
        }
        let (began, processes) = (own_cpu_time(), Processes::default());
        let memory_bytes = self.all.sample(self.cgroups.as_ref(), || processes.of_launch());
        if let Some(script) = &mut self.script {
            // Its cgroup's counts include the steps.
            let own = self.cgroups.as_ref().map(|attempt| cgroup::to_join(attempt, None));
            script.sample(None, || processes.of(own.as_ref(), tasks));
        }
        if let Some(steps) = &mut steps {
            steps.sample(&processes, record::load(&self.folder.gpu_usage()).ok());
        }
        self.bound_parts(steps.as_deref_mut());
        let cpu_s = self.all.usage().cpu_s();
        let cpus = (cpu_s - last_cpu_s) * 1e3 / (now_ms - last_ms) as f64;
        let now = CurrentUsage { cpus: Some(cpus), memory_bytes: Some(memory_bytes), ..CurrentUsage::default() };
        self.save(Some(now), steps.as_deref());

        let rest_ms = (own_cpu_time().saturating_sub(began) * REST).clamp(INTERVAL, LONGEST_REST).as_millis() as u64;
        self.pace = Some(Pace { last_ms: now_ms, last_cpu_s: cpu_s, due_ms: now_ms + rest_ms });
        Some(rest_ms)
    }

    /// The cgroup's counts go with it, so this comes before each try to remove it.
    pub fn read_cgroup(&mut self) {
        if let Some(cgroups) = &self.cgroups {
            self.all.read_cgroup(cgroups);
        }
    }

    /// Every process has been collected.
    pub fn finish(&self, steps: Option<&Steps>) {
        if self.pace.is_some() {
            self.save(None, steps);
        }
    }

    fn save(&self, now: Option<CurrentUsage>, steps: Option<&Steps>) {
        let script = self.script.as_ref().map(Meter::step_usage);
        let steps = pb::StepUsages { script, steps: steps.map(Steps::usage).unwrap_or_default() };
        let sample = pb::UsageSample { usage: Some(self.all.usage()), now, steps: Some(steps) };
        // On a full disk the job goes on, and the daemon keeps the last figures.
        let _ = record::overwrite(&self.folder.usage(), &sample);
    }
}
