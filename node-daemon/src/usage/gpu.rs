//! Adds one GPU's samples up. Pure.

use rackem_proto::node::GpuMeter;

use crate::probe::readings::Sample;

/// A sample of utilisation says nothing of a longer gap before it. The count of energy covers any.
const LONGEST_GAP_MS: u64 = 10_000;
/// The count of energy moves in steps, so a shorter gap gives no fair figure for power.
const SHORTEST_GAP_MS: u64 = 500;

pub fn advance(meter: &mut GpuMeter, sample: Option<Sample>, now_ms: u64) {
    let Some(Sample { busy_pct, memory_bytes, energy_mj, .. }) = sample else {
        meter.now = None;
        return;
    };
    let gap_ms = meter.read_ms.replace(now_ms).map_or(0, |last| now_ms.saturating_sub(last));
    if let Some(percent) = busy_pct.filter(|_| gap_ms <= LONGEST_GAP_MS) {
        meter.sampled_ms += gap_ms;
        meter.busy_ms += gap_ms as f64 * f64::from(percent) / 100.0;
        meter.idle_ms += if percent == 0 { gap_ms } else { 0 };
    }
    meter.max_memory_bytes = meter.max_memory_bytes.max(memory_bytes);
    let now = meter.now.get_or_insert_default();
    (now.gpu_busy_pct, now.gpu_memory_bytes) = (busy_pct.map(f64::from), memory_bytes);

    // The count begins anew when the driver is reloaded.
    let drawn_mj = energy_mj.zip(meter.counter_mj).and_then(|(count, last)| count.checked_sub(last));
    meter.counter_mj = energy_mj.or(meter.counter_mj);
    if let Some(drawn_mj) = drawn_mj {
        *meter.energy_mj.get_or_insert(0) += drawn_mj;
    }
    if gap_ms >= SHORTEST_GAP_MS {
        now.power_w = drawn_mj.map(|drawn_mj| drawn_mj as f64 / gap_ms as f64);
    }
}

#[cfg(test)]
mod tests {
    use rackem_supervisor::usage::gpu_usage;

    use super::*;

    #[test]
    fn energy_covers_a_gap_and_utilisation_does_not() {
        let mut meter = GpuMeter::default();
        let mut sample = |second: u64, percent, joules: u64| {
            let sample = Sample { busy_pct: Some(percent), energy_mj: Some(joules * 1_000), ..Sample::default() };
            advance(&mut meter, Some(sample), second * 1_000);
            (gpu_usage(&meter), meter.now.unwrap().power_w)
        };
        assert_eq!(sample(100, 50, 9_000), (Default::default(), None));
        assert_eq!(sample(103, 80, 9_900).1, Some(300.0));
        sample(104, 0, 10_000);
        sample(204, 100, 20_000);
        // The driver has been reloaded.
        let (usage, power) = sample(205, 60, 5);
        assert_eq!((usage.gpu_s, usage.gpu_busy_pct, usage.idle_gpu_s), (Some(5.0), Some(60.0), Some(1.0)));
        assert_eq!((usage.energy_j, usage.max_gpu_memory_bytes, power), (Some(11_000.0), None, None));
    }
}
