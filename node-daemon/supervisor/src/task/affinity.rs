//! `srun --cpu-bind`. The masks come in the variable in which Slurm tells a task of them.

use anyhow::Context;
use rackem_proto::api::Variable;
use rustix::thread::{CpuSet, sched_setaffinity};

/// Binds this process to the mask of its local rank, if its step has masks.
pub fn bind(variables: &[Variable]) -> anyhow::Result<()> {
    let value = |name: &str| str::from_utf8(&variables.iter().rfind(|one| one.name == name.as_bytes())?.value).ok();
    // A job that a bound task submits inherits its variables.
    let masks =
        value(rackem_slurm_variables::CPU_BIND_LIST).filter(|_| value("SLURM_JOB_ID") == value("RACKEM_JOB_ID"));
    let Some((masks, rank)) = masks.zip(value("SLURM_LOCALID").and_then(|rank| rank.parse::<u16>().ok())) else {
        return Ok(());
    };
    let mask = masks.split(',').cycle().nth(rank.into()).unwrap_or_default();
    let mut cpus = CpuSet::new();
    for (place, digit) in mask.trim_start_matches("0x").chars().rev().take(CpuSet::MAX_CPU / 4).enumerate() {
        let bits = digit.to_digit(16).unwrap_or(0);
        (0..4).filter(|bit| bits >> bit & 1 == 1).for_each(|bit| cpus.set(place * 4 + bit));
    }
    let shown = rackem_text::excerpt(mask, 80);
    sched_setaffinity(None, &cpus).with_context(|| format!("--cpu-bind: the node has none of the CPUs in {shown}"))
}
