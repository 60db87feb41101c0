//! A job's usage over time, in a fixed number of points. Pure.

use rackem_proto::api::{CurrentUsage, UsagePoint};
use rackem_state::Time;

const POINTS: usize = 120;

#[derive(Clone, Copy)]
struct Point {
    at: Time,
    samples: u32,
    usage: CurrentUsage,
}

impl Point {
    fn followed_by(self, next: Point) -> Point {
        let (a, b, samples) = (self.usage, next.usage, self.samples + next.samples);
        let later_share = f64::from(next.samples) / f64::from(samples);
        let mean = |a: Option<f64>, b: Option<f64>| a.into_iter().chain(b).reduce(|a, b| a + (b - a) * later_share);
        let usage = CurrentUsage {
            cpus: mean(a.cpus, b.cpus),
            memory_bytes: a.memory_bytes.max(b.memory_bytes),
            gpu_busy_pct: mean(a.gpu_busy_pct, b.gpu_busy_pct),
            gpu_memory_bytes: a.gpu_memory_bytes.max(b.gpu_memory_bytes),
            power_w: mean(a.power_w, b.power_w),
        };
        Point { at: self.at, samples, usage }
    }
}

/// When it is full, neighbours are joined, so it always covers the whole run.
#[derive(Default)]
pub struct History {
    points: Vec<Point>,
    joinings: u32,
}

impl History {
    pub fn push(&mut self, at: Time, usage: CurrentUsage) {
        let new = Point { at, samples: 1, usage };
        if let Some(last) = self.points.last_mut().filter(|last| last.samples < 1 << self.joinings) {
            *last = last.followed_by(new);
            return;
        }
        if self.points.len() == POINTS {
            self.points = self.points.chunks_exact(2).map(|pair| pair[0].followed_by(pair[1])).collect();
            self.points.reserve_exact(POINTS / 2);
            self.joinings += 1;
        }
        self.points.push(new);
    }

    pub fn last_at(&self) -> Option<Time> {
        self.points.last().map(|point| point.at)
    }

    pub fn points(&self) -> Vec<UsagePoint> {
        let shown =
            |point: &Point| UsagePoint { at: Some(crate::views::timestamp(point.at)), usage: Some(point.usage) };
        self.points.iter().map(shown).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_run_keeps_its_start_its_means_and_its_peaks() {
        let mut history = History::default();
        for second in 0..960 {
            let usage =
                CurrentUsage { cpus: Some((second % 2) as f64), memory_bytes: Some(second), ..Default::default() };
            history.push(Time(second * 1_000), usage);
            assert!(history.points.len() <= POINTS);
        }
        assert_eq!(history.points.len(), POINTS);
        for (place, Point { at, usage, .. }) in (0..).zip(&history.points) {
            assert_eq!((*at, usage.memory_bytes, usage.power_w), (Time(place * 8_000), Some(place * 8 + 7), None));
            assert!((usage.cpus() - 0.5).abs() < 1e-9);
        }
    }
}
