//! A job's standing in the queue, where a user's priority must not put it ahead of other people's jobs.

use crate::{Caller, Job, State};

impl Job {
    /// Its priority against other users' jobs.
    pub fn queue_priority(&self) -> i32 {
        if self.has_own_priority { 0 } else { self.spec.priority }
    }
}

impl State {
    /// Whether this priority, from this caller, counts only among the owner's jobs. With budgets, teams bound it.
    pub(crate) fn is_own_priority(&self, caller: &Caller, priority: i32) -> bool {
        self.at_level(3) && priority > 0 && !caller.is_operator() && self.config().budgets.is_empty()
    }
}
