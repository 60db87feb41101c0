//! What one node's part of a step uses.

use rackem_proto::api::Usage;
use rackem_proto::node::{Cgroups, GpuMeter, GpuMeters};

use super::{Meter, Processes, gpu_usage};
use crate::task::Task;
use crate::task::stage::{Part, Stage};

pub struct StepMeter {
    pub host: Meter,
    /// The GPUs that its tasks see: each one's place among the launch's, and its meter when the step began.
    gpus: Vec<(usize, GpuMeter)>,
    of_gpus: Usage,
}

impl StepMeter {
    pub fn new(stage: &Stage, part: &Part, now: &GpuMeters) -> StepMeter {
        let shape = part.spec.shape.as_ref();
        let is_choosy = shape.is_some_and(|shape| shape.gpus_per_node.or(shape.gpus_per_task).is_some());
        let chosen = part.open.own.as_ref().map_or(&[][..], |own| &own.gpus);
        let places = (0..stage.launch.gpus.len()).filter(|place| !is_choosy || chosen.contains(&(*place as u32)));
        let gpus = places.map(|place| (place, now.gpus.get(place).copied().unwrap_or_default())).collect();
        StepMeter { host: Meter::default(), gpus, of_gpus: Usage::default() }
    }

    pub fn sample(&mut self, cgroups: Option<&Cgroups>, tasks: &[Task], processes: &Processes, now: &GpuMeters) {
        self.host.sample(cgroups, || processes.of(cgroups, tasks));
        self.sample_gpus(now);
    }

    pub fn sample_gpus(&mut self, now: &GpuMeters) {
        let since_start = |(place, start): &(usize, GpuMeter)| {
            let now = now.gpus.get(*place).filter(|now| now.read_ms > start.read_ms)?;
            Some(gpu_usage(&GpuMeter {
                sampled_ms: now.sampled_ms.saturating_sub(start.sampled_ms),
                busy_ms: (now.busy_ms - start.busy_ms).max(0.0),
                idle_ms: now.idle_ms.saturating_sub(start.idle_ms),
                energy_mj: now.energy_mj.map(|energy| energy.saturating_sub(start.energy_mj())),
                max_memory_bytes: now.now.and_then(|now| now.gpu_memory_bytes),
                ..GpuMeter::default()
            }))
        };
        let peak = Usage { max_gpu_memory_bytes: self.of_gpus.max_gpu_memory_bytes, ..Usage::default() };
        self.of_gpus = peak + self.gpus.iter().filter_map(since_start).sum::<Usage>();
    }

    pub fn usage(&self) -> Usage {
        self.host.step_usage() + self.of_gpus
    }
}
