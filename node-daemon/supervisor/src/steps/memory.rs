//! A step's own limit on memory.

use rackem_proto::node::Cgroups;
use rackem_text::quantity::show_size;

use crate::sandbox::cgroup;

pub struct MemoryLimit {
    bytes: u64,
    cgroup: Cgroups,
    /// At the last look, since the cgroup goes with the step.
    kills: u64,
}

impl MemoryLimit {
    pub fn new(bytes: u64, cgroup: Cgroups) -> MemoryLimit {
        MemoryLimit { bytes, cgroup, kills: 0 }
    }

    fn kills(&self) -> u64 {
        self.kills.max(cgroup::memory_kills(&self.cgroup))
    }

    /// Gives the failure, the first time that the limit is seen to have been passed.
    pub fn watch(&mut self) -> Option<String> {
        let now = self.kills();
        let is_news = std::mem::replace(&mut self.kills, now) == 0 && now > 0;
        is_news
            .then(|| format!("out of memory: the step was killed for passing its limit of {}", show_size(self.bytes)))
    }

    /// Those of its kills that the attempt's cgroup counts too.
    pub fn kills_counted_above(&self) -> u64 {
        if self.cgroup.memory_v1.is_some() { 0 } else { self.kills() }
    }
}
