//! GPU time shared out over consecutive stretches, at a cost that does not depend on how many a job spans.

use rackem_state::Time;

/// The stretch that has `at`. Times outside fall to the first or the last.
pub fn bin_of(edges: &[Time], at: Time) -> usize {
    edges[1..edges.len() - 1].partition_point(|edge| *edge <= at)
}

pub struct Bins<'a> {
    edges: &'a [Time],
    /// For each stretch, how the number of GPUs changes in it, and the GPU time from those changes to its end.
    changes: Vec<(f64, f64)>,
}

impl<'a> Bins<'a> {
    pub fn new(edges: &'a [Time]) -> Bins<'a> {
        Bins { edges, changes: vec![(0.0, 0.0); edges.len() - 1] }
    }

    pub fn add(&mut self, from: Time, until: Time, gpus: impl Into<f64>) {
        let gpus: f64 = gpus.into();
        for (at, change) in [(from, gpus), (until.max(from), -gpus)] {
            let bin = bin_of(self.edges, at);
            self.changes[bin].0 += change;
            self.changes[bin].1 += change * self.edges[bin + 1].since(at.max(self.edges[0])).0 as f64;
        }
    }

    pub fn gpu_ms(&self) -> impl Iterator<Item = f64> {
        self.changes.iter().zip(self.edges.windows(2)).scan(0.0, |level, ((change, rest), ends)| {
            let total = *level * ends[1].since(ends[0]).0 as f64 + rest;
            *level += change;
            Some(total)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_falls_in_the_stretches_that_it_spans() {
        let edges = [10, 20, 30, 35].map(Time);
        let mut bins = Bins::new(&edges);
        for (from, until, gpus) in [(0, 12, 1), (15, 99, 10), (20, 30, 100), (0, 5, 7), (40, 50, 7)] {
            bins.add(Time(from), Time(until), gpus);
        }
        assert_eq!(bins.gpu_ms().collect::<Vec<_>>(), [52.0, 1100.0, 50.0]);
    }
}
