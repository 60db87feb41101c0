//! When a job starts again after a fault of its own, and how a crash loop is slowed down.

use serde::Serialize;

use crate::{Outcome, Span, limits};

/// What `--requeue-on` and `--max-attempts` ask for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Retry {
    pub failure: bool,
    pub timeout: bool,
    pub stall: bool,
    /// Counts only the attempts that end by the job's own fault.
    pub max_attempts: Option<u32>,
}

/// A job's own faults since it was submitted, or requeued by hand after it had finished.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Strikes {
    pub all: u32,
    /// Quick failures in a row.
    pub quick: u32,
}

impl Strikes {
    /// An attempt that fails or stalls sooner than this is a quick failure.
    pub const QUICK: Span = Span::minutes(10);
    /// A requeue that comes sooner than this after the start counts like a quick failure.
    pub const QUICK_REQUEUE: Span = Span::minutes(1);
    /// This many quick failures are a crash loop.
    pub const LOOP: u32 = 3;
    /// With no `--max-attempts`, a job ends after this many.
    pub const HOPELESS: u32 = 10;
    pub(crate) const FIRST_PAUSE: Span = Span::secs(10);

    pub fn is_looping(self) -> bool {
        self.quick >= Strikes::LOOP
    }

    /// How long the job waits before it is queued again.
    pub(crate) fn pause(self) -> Option<Span> {
        let doublings = self.quick.checked_sub(Strikes::LOOP)?.min(20);
        Some(Span(Strikes::FIRST_PAUSE.0 << doublings).min(limits::MAX_BACKOFF))
    }
}

impl Retry {
    pub fn covers(self, outcome: Outcome) -> bool {
        match outcome {
            Outcome::Failed => self.failure,
            Outcome::TimedOut => self.timeout,
            Outcome::Stalled => self.stall,
            _ => false,
        }
    }

    pub fn is_spent(self, strikes: Strikes) -> bool {
        self.max_attempts.map_or(strikes.quick >= Strikes::HOPELESS, |most| strikes.all >= most)
    }
}
