//! Samples, and the rows of the Markdown table that the benchmarks print.

use std::fmt;

#[derive(Debug, Clone, Default)]
pub struct Series(pub Vec<f64>);

impl Series {
    pub fn one(value: f64) -> Series {
        Series(vec![value])
    }

    pub fn push(&mut self, value: f64) {
        self.0.push(value);
    }

    /// By nearest rank, so with 100 samples or fewer the 99th is the largest.
    pub fn percentile(&self, percent: usize) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted.get((sorted.len() * percent / 100).min(sorted.len().saturating_sub(1))).copied().unwrap_or(f64::NAN)
    }

    pub fn median(&self) -> f64 {
        self.percentile(50)
    }
}

fn short(value: f64) -> String {
    let decimals = if value == 0.0 { 0.0 } else { 2.0 - value.abs().log10().floor() };
    format!("{value:.*}", decimals.clamp(0.0, 6.0) as usize)
}

/// The median, and the range.
impl fmt::Display for Series {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [median, least, most] = [50, 0, 100].map(|percent| short(self.percentile(percent)));
        if self.0.len() > 1 { write!(f, "{median} ({least} to {most})") } else { f.write_str(&median) }
    }
}

#[derive(Clone, Copy)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
    Unset,
}

impl Target {
    fn judge(self, value: f64) -> String {
        let (sign, bound, is_met) = match self {
            Target::AtLeast(bound) => ("≥", bound, value >= bound),
            Target::AtMost(bound) => ("≤", bound, value <= bound),
            Target::Unset => return String::new(),
        };
        format!("{sign} {}: {}", (bound * 100.0).round() / 100.0, if is_met { "met" } else { "**missed**" })
    }
}

pub fn heading() {
    let cpu = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpu.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':')).unwrap_or_default().1;
    println!("{} cores:{model}\n", std::thread::available_parallelism().map_or(0, usize::from));
    println!("| Measure | rackem | Against | Ratio | Target |\n|---|---|---|---|---|");
}

/// The target is for the ratio of the medians.
pub fn compare(measure: &str, ours: &Series, other: &str, theirs: &Series, target: Target) {
    if theirs.0.is_empty() {
        return state(measure, ours, Target::Unset);
    }
    // None of something, against none, is the same amount.
    let ratio = if ours.median() == theirs.median() { 1.0 } else { ours.median() / theirs.median() };
    println!("| {measure} | {ours} | {other}: {theirs} | {} | {} |", short(ratio), target.judge(ratio));
}

pub fn state(measure: &str, ours: &Series, target: Target) {
    println!("| {measure} | {ours} | | | {} |", target.judge(ours.median()));
}

pub fn single(measure: &str, value: f64, target: Target) {
    state(measure, &Series::one(value), target);
}

pub fn ms(time: std::time::Duration) -> f64 {
    time.as_secs_f64() * 1e3
}
