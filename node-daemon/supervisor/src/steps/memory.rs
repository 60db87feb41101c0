//! A step's own limit on memory.

use std::ops::Add;

use rackem_proto::node::Cgroups;
use rackem_text::quantity::show_size;

use crate::sandbox::cgroup;

/// The kernel counts a kill in its victim's cgroup, whichever limit was passed. These are those of steps that have
/// a limit of their own.
#[derive(Debug, Clone, Copy, Default)]
pub struct Kills {
    pub for_steps_limit: u64,
    pub for_jobs_limit: u64,
}

impl Add for Kills {
    type Output = Kills;

    fn add(self, other: Kills) -> Kills {
        Kills {
            for_steps_limit: self.for_steps_limit + other.for_steps_limit,
            for_jobs_limit: self.for_jobs_limit + other.for_jobs_limit,
        }
    }
}

pub struct MemoryLimit {
    bytes: u64,
    cgroup: Cgroups,
    /// At the last look, since the cgroup goes with the step.
    seen: Kills,
}

impl MemoryLimit {
    pub fn new(bytes: u64, cgroup: Cgroups) -> MemoryLimit {
        MemoryLimit { bytes, cgroup, seen: Kills::default() }
    }

    pub fn kills(&self) -> Kills {
        let Kills { for_steps_limit, for_jobs_limit } = self.seen;
        let new = cgroup::memory_kills(&self.cgroup).saturating_sub(for_steps_limit + for_jobs_limit);
        match new > 0 && cgroup::has_reached_memory_limit(&self.cgroup, self.bytes) {
            true => Kills { for_steps_limit: for_steps_limit + new, for_jobs_limit },
            false => Kills { for_steps_limit, for_jobs_limit: for_jobs_limit + new },
        }
    }

    /// Gives the failure, the first time that the limit is seen to have been passed.
    pub fn watch(&mut self) -> Option<String> {
        let before = self.seen;
        self.seen = self.kills();
        let is_news = before.for_steps_limit == 0 && self.seen.for_steps_limit > 0;
        is_news
            .then(|| format!("out of memory: the step was killed for passing its limit of {}", show_size(self.bytes)))
    }
}
