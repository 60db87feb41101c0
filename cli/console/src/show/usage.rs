//! Usage, as text and as JSON.

use rackem_client::api::{CurrentUsage, Usage};
use rackem_text::Span;
use serde_json::{Value, json};

use super::or_dash;

/// Those of [`cells`].
pub const HEADINGS: [&str; 5] = ["CPU TIME", "MAX MEMORY", "MEAN GPU", "MAX GPU MEMORY", "ENERGY"];
/// Those of [`current_cells`].
pub const CURRENT_HEADINGS: [&str; 5] = ["CPUS", "MEMORY", "GPU", "GPU MEMORY", "POWER"];

pub fn to_json(usage: Option<Usage>) -> Value {
    let usage = usage.unwrap_or_default();
    json!({
        "cpu_s": usage.cpu_s, "max_memory_bytes": usage.max_memory_bytes, "gpu_busy_pct": usage.gpu_busy_pct,
        "max_gpu_memory_bytes": usage.max_gpu_memory_bytes, "energy_j": usage.energy_j,
        "system_cpu_s": usage.system_cpu_s, "gpu_s": usage.gpu_s, "idle_gpu_s": usage.idle_gpu_s,
    })
}

pub fn current_json(now: Option<CurrentUsage>) -> Value {
    json!(now.map(|CurrentUsage { cpus, memory_bytes, gpu_busy_pct, gpu_memory_bytes, power_w }| json!({
        "cpus": cpus, "memory_bytes": memory_bytes, "gpu_busy_pct": gpu_busy_pct, "gpu_memory_bytes": gpu_memory_bytes,
        "power_w": power_w,
    })))
}

/// The value in the largest of the units that it fills, each `base` times the last.
pub fn scaled<'a>(mut value: f64, base: f64, units: &[&'a str]) -> (f64, &'a str) {
    let mut place = 0;
    while value >= base && place + 1 < units.len() {
        (value, place) = (value / base, place + 1);
    }
    (value, units[place])
}

fn size(bytes: u64) -> String {
    let (value, unit) = scaled(bytes as f64 / f64::from(1 << 20), 1_024.0, &["M", "G", "T"]);
    format!("{value:.1}{unit}")
}

fn power(watts: f64) -> String {
    let (value, unit) = scaled(watts, 1e3, &["W", "kW", "MW"]);
    format!("{value:.1} {unit}")
}

pub fn energy(joules: f64) -> String {
    power(joules / 3_600.0) + "h"
}

fn cpu_time(seconds: f64) -> String {
    if seconds < 60.0 { format!("{seconds:.2}s") } else { Span::secs(seconds as u64).to_string() }
}

fn percent(value: f64) -> String {
    format!("{value:.0}%")
}

fn figures(usage: Option<Usage>) -> [Option<String>; 5] {
    let usage = usage.unwrap_or_default();
    [
        usage.cpu_s.map(cpu_time),
        usage.max_memory_bytes.map(size),
        usage.gpu_busy_pct.map(percent),
        usage.max_gpu_memory_bytes.map(size),
        usage.energy_j.map(energy),
    ]
}

pub fn cells(usage: Option<Usage>) -> [String; 5] {
    figures(usage).map(or_dash)
}

pub fn current_cells(now: Option<CurrentUsage>) -> [String; 5] {
    let now = now.unwrap_or_default();
    let figures = [
        now.cpus.map(|cpus| format!("{cpus:.2}")),
        now.memory_bytes.map(size),
        now.gpu_busy_pct.map(percent),
        now.gpu_memory_bytes.map(size),
        now.power_w.map(power),
    ];
    figures.map(or_dash)
}

/// For a job's details.
pub fn facts(usage: Option<Usage>) -> impl Iterator<Item = (&'static str, Option<String>)> {
    ["CPU time", "Peak memory", "GPU utilisation", "Peak GPU memory", "GPU energy"].into_iter().zip(figures(usage))
}
