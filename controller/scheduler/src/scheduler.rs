//! Decides who runs where. The controller and the simulator both drive this.

use rackem_state::{State, Time};

use crate::cache::Cache;
use crate::pass::{Decisions, Pace, Pass};
use crate::{Capacity, Tuning};

/// Call [`Scheduler::plan`] whenever the state has changed, and at [`Scheduler::next_wake`].
#[derive(Debug, Default)]
pub struct Scheduler {
    cache: Cache,
    pace: Pace,
    tuning: Tuning,
}

impl Scheduler {
    pub fn new(tuning: Tuning) -> Scheduler {
        Scheduler { tuning, ..Scheduler::default() }
    }

    /// Applies its decisions to `state`.
    pub fn plan(&mut self, state: &mut State, now: Time) -> Decisions {
        Pass::run(&mut self.cache, &mut self.pace, &self.tuning, state, now)
    }

    /// When it may have more to decide with no other event.
    pub fn next_wake(&self) -> Option<Time> {
        self.pace.next_wake(&self.cache, &self.tuning)
    }

    /// As of the last pass.
    pub fn capacity(&self) -> &Capacity {
        &self.cache.snapshot.capacity
    }
}
