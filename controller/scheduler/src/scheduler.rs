//! Decides who runs where. The controller and the simulator both drive this.

use rackem_state::{Applied, Command, State, Time};

use crate::cache::Cache;
use crate::pass::{Decisions, Pace, Pass};
use crate::{Capacity, Tuning};

/// It has a copy of the state. Call [`Scheduler::plan`] whenever that has changed, and at [`Scheduler::next_wake`].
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

    /// With its own decisions applied.
    pub fn state(&self) -> &State {
        self.cache.state()
    }

    /// Takes `state` for its own.
    pub fn follow(&mut self, state: &State, now: Time) {
        self.cache.follow(state, now, &self.tuning);
    }

    /// Applies a log entry to its state, for a caller that keeps no other.
    pub fn apply(&mut self, commands: Vec<Command>, now: Time) -> Applied {
        self.cache.apply(self.state().index() + 1, now, commands, &self.tuning)
    }

    pub fn plan(&mut self, now: Time) -> Decisions {
        Pass::run(&mut self.cache, &mut self.pace, &self.tuning, now)
    }

    /// When it may have more to decide with no other event.
    pub fn next_wake(&self) -> Option<Time> {
        self.pace.next_wake(&self.cache, &self.tuning)
    }

    pub fn capacity(&self) -> &Capacity {
        &self.cache.snapshot.capacity
    }
}
