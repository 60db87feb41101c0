//! How soon a node dials again.
//!
//! A refusal costs a controller little, so tries that fail quickly are repeated quickly. One that times out may have met
//! a controller that is busy with thousands of handshakes, and if all nodes repeated those, none would ever finish.

use std::time::Duration;

use tokio::time::Instant;

const STEP: Duration = Duration::from_millis(150);
const LONGEST_AFTER_REFUSAL: Duration = Duration::from_secs(1);
/// A try that has taken this long has run into a timeout.
const SLOW: Duration = Duration::from_secs(2);
/// The longest pause is then 8 s, or 8 heartbeats if those are quicker, which is inside `node_timeout`.
const DOUBLINGS: u32 = 3;

pub struct Pace {
    /// As the leader last asked.
    pub heartbeat: Duration,
    /// Of the current try.
    pub began: Instant,
    /// Tries since the last one that got through.
    pub failures: u32,
    timeouts: u32,
    was_attached: bool,
}

impl Pace {
    pub fn new() -> Pace {
        Pace { heartbeat: Duration::from_secs(1), began: Instant::now(), failures: 0, timeouts: 0, was_attached: false }
    }

    pub fn succeed(&mut self) {
        (self.failures, self.timeouts, self.was_attached) = (0, 0, true);
    }

    /// Whether to dial one controller at a time.
    pub fn is_congested(&self) -> bool {
        self.timeouts > 0
    }

    /// The try has failed, or its stream has ended. Gives the longest to wait before the next.
    pub fn fail(&mut self, now: Instant) -> Duration {
        self.failures += 1;
        let quick = (STEP * self.failures).min(LONGEST_AFTER_REFUSAL);
        if std::mem::take(&mut self.was_attached) || now - self.began < SLOW {
            return quick;
        }
        self.timeouts += 1;
        quick.max(self.heartbeat.min(LONGEST_AFTER_REFUSAL) * (1 << (self.timeouts + 1).min(DOUBLINGS)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_timeouts_make_the_pause_long() {
        let mut pace = Pace::new();
        let fail = |pace: &mut Pace, took_s| pace.fail(pace.began + Duration::from_secs(took_s)).as_millis();
        assert_eq!([0; 8].map(|took| fail(&mut pace, took)), [150, 300, 450, 600, 750, 900, 1_000, 1_000]);
        assert!(!pace.is_congested());
        assert_eq!([3, 3, 3, 0].map(|took| fail(&mut pace, took)), [4_000, 8_000, 8_000, 1_000]);
        assert!(pace.is_congested());
        pace.succeed();
        assert_eq!(fail(&mut pace, 86_400), 150);
        assert!(!pace.is_congested());
    }
}
