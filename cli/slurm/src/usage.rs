//! Usage in Slurm's fields, for `sacct` and `sstat`. What is not known is blank.

use rackem_client::api::Usage;
use serde_json::{Value, json};

use super::times::clock;

/// `MM:SS.mmm` below an hour, as TotalCPU has it.
fn cpu_time(seconds: f64) -> String {
    let ms = (seconds * 1e3).round() as i64;
    match ms {
        1..3_600_000 => format!("{:02}:{:02}.{:03}", ms / 60_000, ms / 1_000 % 60, ms % 1_000),
        _ => clock(Some(ms / 1_000)),
    }
}

fn whole_seconds(seconds: f64) -> String {
    clock(Some(seconds as i64))
}

fn mebibytes(bytes: u64) -> String {
    format!("{:.2}M", bytes as f64 / f64::from(1 << 20))
}

fn whole(value: f64) -> String {
    format!("{value:.0}")
}

fn user_cpu_s(usage: &Usage) -> Option<f64> {
    usage.cpu_s.map(|all| (all - usage.system_cpu_s()).max(0.0))
}

/// A field that jobs and steps both have.
pub fn of_any(field: &str, usage: Option<Usage>) -> String {
    let usage = usage.unwrap_or_default();
    let text = match field {
        "TotalCPU" => usage.cpu_s.map(cpu_time),
        "UserCPU" => user_cpu_s(&usage).map(cpu_time),
        "SystemCPU" => usage.system_cpu_s.map(cpu_time),
        "ConsumedEnergy" | "ConsumedEnergyRaw" => usage.energy_j.map(whole),
        "MaxRSS" => usage.max_memory_bytes.map(mebibytes),
        "TRESUsageInMax" => {
            let gpu_memory = usage.max_gpu_memory_bytes.map(mebibytes);
            Some(tres([("gres/gpumem", gpu_memory), ("mem", usage.max_memory_bytes.map(mebibytes))]))
        }
        "TRESUsageInTot" => Some(shared_out(&usage, 1, None)),
        _ => None,
    };
    text.unwrap_or_default()
}

pub fn of_step(field: &str, usage: Option<Usage>, tasks: u32, gpus: u32) -> String {
    let (known, tasks) = (usage.unwrap_or_default(), tasks.max(1));
    let text = match field {
        "AveCPU" => known.cpu_s.map(|all| whole_seconds(all / f64::from(tasks))),
        "AveRSS" => known.summed_memory_bytes.map(|all| mebibytes(all / u64::from(tasks))),
        "TRESUsageInAve" => Some(shared_out(&known, tasks, Some(gpus))),
        "TRESUsageInTot" => Some(shared_out(&known, 1, Some(gpus))),
        _ => Some(of_any(field, usage)),
    };
    text.unwrap_or_default()
}

/// The totals, divided among so many. As in Slurm, each GPU's utilisation adds up to 100.
fn shared_out(usage: &Usage, among: u32, gpus: Option<u32>) -> String {
    let share = |all: f64| all / f64::from(among);
    let utilisation = usage.gpu_busy_pct.zip(gpus).map(|(percent, gpus)| percent * f64::from(gpus));
    tres([
        ("cpu", usage.cpu_s.map(share).map(whole_seconds)),
        ("energy", usage.energy_j.map(share).map(whole)),
        ("gres/gpuutil", utilisation.map(share).map(whole)),
        ("mem", usage.summed_memory_bytes.map(|all| mebibytes(all / u64::from(among)))),
    ])
}

fn tres<const N: usize>(amounts: [(&str, Option<String>); N]) -> String {
    Vec::from_iter(amounts.into_iter().filter_map(|(name, amount)| Some(format!("{name}={}", amount?)))).join(",")
}

/// Adds `total`, `user` and `system` to the `time` of a job or a step in JSON.
pub fn with_cpu_times(mut time: Value, usage: Option<Usage>) -> Value {
    let usage = usage.unwrap_or_default();
    for (name, seconds) in [("total", usage.cpu_s), ("user", user_cpu_s(&usage)), ("system", usage.system_cpu_s)] {
        if let Some(micros) = seconds.map(|seconds| (seconds * 1e6).round() as u64) {
            time[name] = json!({"seconds": micros / 1_000_000, "microseconds": micros % 1_000_000});
        }
    }
    time
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_steps_fields_have_slurms_forms() {
        let usage = Usage {
            cpu_s: Some(3_725.5),
            system_cpu_s: Some(200.25),
            max_memory_bytes: Some(3 << 30),
            summed_memory_bytes: Some(4 << 30),
            gpu_busy_pct: Some(90.0),
            energy_j: Some(1_234.4),
            ..Usage::default()
        };
        for (field, expected) in [
            ("TotalCPU", "01:02:05"),
            ("UserCPU", "58:45.250"),
            ("SystemCPU", "03:20.250"),
            ("AveCPU", "00:15:31"),
            ("MaxRSS", "3072.00M"),
            ("AveRSS", "1024.00M"),
            ("ConsumedEnergy", "1234"),
            ("TRESUsageInTot", "cpu=01:02:05,energy=1234,gres/gpuutil=720,mem=4096.00M"),
            ("TRESUsageInAve", "cpu=00:15:31,energy=309,gres/gpuutil=180,mem=1024.00M"),
            ("TRESUsageInMax", "mem=3072.00M"),
        ] {
            assert_eq!(of_step(field, Some(usage), 4, 8), expected, "{field}");
            assert_eq!(of_step(field, None, 4, 8), "", "{field}");
        }
    }
}
