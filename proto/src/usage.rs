//! How usage adds up, over GPUs, nodes and attempts. A figure is known if any part of it is.

use std::iter::Sum;
use std::ops::Add;

use prost::Message;

use crate::api::{CurrentUsage, StepRecord, Usage};

fn sum(a: Option<f64>, b: Option<f64>) -> Option<f64> {
    a.into_iter().chain(b).reduce(f64::add)
}

fn percent(part: f64, whole: Option<f64>) -> Option<f64> {
    whole.filter(|whole| *whole > 0.0).map(|whole| 100.0 * part / whole)
}

impl Usage {
    /// The sampled GPU time, weighted by utilisation.
    pub fn busy_gpu_s(&self) -> f64 {
        self.gpu_s() * self.gpu_busy_pct() / 100.0
    }
}

impl Add for Usage {
    type Output = Usage;

    fn add(self, other: Usage) -> Usage {
        let gpu_s = sum(self.gpu_s, other.gpu_s);
        let busy_gpu_s = self.busy_gpu_s() + other.busy_gpu_s();
        let summed_memory = self.summed_memory_bytes.into_iter().chain(other.summed_memory_bytes);
        Usage {
            cpu_s: sum(self.cpu_s, other.cpu_s),
            system_cpu_s: sum(self.system_cpu_s, other.system_cpu_s),
            max_memory_bytes: self.max_memory_bytes.max(other.max_memory_bytes),
            summed_memory_bytes: summed_memory.reduce(u64::saturating_add),
            gpu_s,
            gpu_busy_pct: percent(busy_gpu_s, gpu_s),
            idle_gpu_s: sum(self.idle_gpu_s, other.idle_gpu_s),
            max_gpu_memory_bytes: self.max_gpu_memory_bytes.max(other.max_gpu_memory_bytes),
            energy_j: sum(self.energy_j, other.energy_j),
        }
    }
}

impl Sum for Usage {
    fn sum<I: Iterator<Item = Usage>>(parts: I) -> Usage {
        parts.fold(Usage::default(), Usage::add)
    }
}

impl CurrentUsage {
    /// Of GPUs or nodes side by side. `None` if there are none.
    pub fn of_all(parts: impl IntoIterator<Item = CurrentUsage>) -> Option<CurrentUsage> {
        let mut with_gpus = 0.0;
        let parts = parts.into_iter().inspect(|part| with_gpus += f64::from(part.gpu_busy_pct.is_some()));
        let all = parts.reduce(|a, b| CurrentUsage {
            cpus: sum(a.cpus, b.cpus),
            memory_bytes: a.memory_bytes.max(b.memory_bytes),
            gpu_busy_pct: sum(a.gpu_busy_pct, b.gpu_busy_pct),
            gpu_memory_bytes: a.gpu_memory_bytes.max(b.gpu_memory_bytes),
            power_w: sum(a.power_w, b.power_w),
        })?;
        Some(CurrentUsage { gpu_busy_pct: all.gpu_busy_pct.map(|percents| percents / with_gpus), ..all })
    }
}

impl StepRecord {
    /// What it takes of [`crate::STEP_RECORD_BYTES`]. Its usage has a small bound, and does not count.
    pub fn counted_bytes(&self) -> usize {
        StepRecord { usage: None, ..self.clone() }.encoded_len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_add_up_peaks_do_not_and_utilisation_is_weighted() {
        let node = |cpu_s, bytes, gpu_s, percent| Usage {
            cpu_s: Some(cpu_s),
            max_memory_bytes: Some(bytes),
            gpu_s,
            gpu_busy_pct: percent,
            ..Usage::default()
        };
        let nodes =
            [node(1.0, 5, Some(30.0), Some(100.0)), node(2.0, 9, Some(10.0), Some(20.0)), node(4.0, 1, None, None)];
        assert_eq!(nodes.into_iter().sum::<Usage>(), node(7.0, 9, Some(40.0), Some(80.0)));

        let busy = |gpu_busy_pct| CurrentUsage { cpus: Some(2.0), gpu_busy_pct, ..CurrentUsage::default() };
        let all = CurrentUsage::of_all([Some(90.0), None, Some(10.0)].map(busy)).unwrap();
        assert_eq!((all.cpus, all.gpu_busy_pct, all.power_w), (Some(6.0), Some(50.0), None));
    }
}
