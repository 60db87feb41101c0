//! How long all of an attempt's GPUs on this node have been idle. Pure.

use std::time::{Duration, Instant};

/// With no sample for this long, nobody knows what the GPUs have done.
const LONGEST_GAP: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Idleness {
    /// The times of the first and the last in an unbroken run of idle samples.
    run: Option<(Instant, Instant)>,
}

impl Idleness {
    /// Takes each GPU's utilisation in percent, or `None` for one that could not be sampled.
    pub fn sampled(&mut self, gpus: impl ExactSizeIterator<Item = Option<u32>>, now: Instant) {
        let is_idle = gpus.len() > 0 && { gpus }.all(|percent| percent == Some(0));
        let first = self.unbroken(now).map_or(now, |(first, _)| first);
        self.run = is_idle.then_some((first, now));
    }

    pub fn has_lasted(&self, timeout: Duration, now: Instant) -> bool {
        self.unbroken(now).is_some_and(|(first, last)| last - first >= timeout)
    }

    fn unbroken(&self, now: Instant) -> Option<(Instant, Instant)> {
        self.run.filter(|(_, last)| now - *last <= LONGEST_GAP)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDLE: &[Option<u32>] = &[Some(0), Some(0)];

    /// Whether the GPUs count as idle for 20 s at the second `asked`, after these samples.
    fn is_idle(samples: &[(u64, &[Option<u32>])], asked: u64) -> bool {
        let (start, mut idleness) = (Instant::now(), Idleness::default());
        let at = |second| start + Duration::from_secs(second);
        samples.iter().for_each(|(second, gpus)| idleness.sampled(gpus.iter().copied(), at(*second)));
        idleness.has_lasted(Duration::from_secs(20), at(asked))
    }

    #[test]
    fn every_gpu_must_be_seen_idle_throughout() {
        assert!(is_idle(&[(0, IDLE), (10, IDLE), (20, IDLE)], 20));
        assert!(!is_idle(&[(0, IDLE), (10, IDLE)], 25));
        for other in [[Some(0), Some(1)], [Some(0), None]] {
            assert!(!is_idle(&[(0, IDLE), (10, &other), (20, IDLE)], 20));
            assert!(!is_idle(&[(0, IDLE), (20, IDLE), (21, &other)], 21));
        }
        assert!(!is_idle(&[(0, &[]), (20, &[])], 20));
    }

    #[test]
    fn a_gap_in_the_samples_proves_nothing() {
        assert!(!is_idle(&[(0, IDLE), (31, IDLE)], 31));
        assert!(!is_idle(&[(0, IDLE), (20, IDLE)], 51));
    }
}
