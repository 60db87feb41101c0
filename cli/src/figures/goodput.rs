//! Goodput in words, and its columns.

use rackem_accounting::Goodput;

use super::{Column, amount, percent};

pub const COLUMNS: [Column; 11] = [
    ("goodput_ratio", "GOODPUT", ratio, |row| row.goodput?.ratio),
    ("goodput_covered_pct", "", percent, |row| row.goodput?.covered_pct),
    ("queued_gpu_hours", "", amount, |row| Some(row.goodput?.queued_gpu_hours)),
    ("starting_gpu_hours", "", amount, |row| Some(row.goodput?.starting_gpu_hours)),
    ("productive_gpu_hours", "", amount, |row| Some(row.goodput?.productive_gpu_hours)),
    ("redone_gpu_hours", "", amount, |row| Some(row.goodput?.redone_gpu_hours)),
    ("recovering_gpu_hours", "", amount, |row| Some(row.goodput?.recovering_gpu_hours)),
    ("lost_to_faults_gpu_hours", "", amount, |row| Some(row.goodput?.lost_to_faults_gpu_hours)),
    ("lost_to_preemptions_gpu_hours", "", amount, |row| Some(row.goodput?.lost_to_preemptions_gpu_hours)),
    ("lost_to_failures_gpu_hours", "", amount, |row| Some(row.goodput?.lost_to_failures_gpu_hours)),
    ("lost_to_other_gpu_hours", "", amount, |row| Some(row.goodput?.lost_to_other_gpu_hours)),
];

pub fn ratio(ratio: f64) -> String {
    percent(100.0 * ratio)
}

pub fn headline(of: Goodput) -> Option<String> {
    let scope = match of.covered_pct {
        Some(covered @ ..100.0) => {
            format!(", for the jobs that tell of their progress ({} of the time held)", percent(covered))
        }
        _ => String::new(),
    };
    Some(format!("{} of the GPU time since jobs' first starts{scope}", ratio(of.ratio?)))
}

pub fn split(of: Goodput) -> String {
    let parts = [
        ("queued", of.queued_gpu_hours),
        ("starting", of.starting_gpu_hours),
        ("productive", of.productive_gpu_hours),
        ("redone", of.redone_gpu_hours),
        ("recovering", of.recovering_gpu_hours),
    ];
    parts.map(|(name, hours)| format!("{name} {}", amount(hours))).join("; ")
}

/// The largest first. `None` if nothing was lost.
pub fn causes(of: Goodput) -> Option<String> {
    let mut causes = vec![
        ("starting", of.starting_gpu_hours),
        ("faults", of.lost_to_faults_gpu_hours),
        ("preemptions", of.lost_to_preemptions_gpu_hours),
        ("jobs' own failures", of.lost_to_failures_gpu_hours),
        ("other stops", of.lost_to_other_gpu_hours),
    ];
    causes.retain(|(_, hours)| *hours > 0.0);
    causes.sort_by(|a, b| b.1.total_cmp(&a.1));
    let whole = of.productive_gpu_hours + causes.iter().map(|(_, hours)| hours).sum::<f64>();
    let shares = Vec::from_iter(causes.iter().map(|(name, hours)| format!("{name} {}", ratio(hours / whole))));
    (!shares.is_empty()).then(|| shares.join("; "))
}
