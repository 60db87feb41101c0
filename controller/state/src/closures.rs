//! When partitions were closed, so that a report can tell which waits were owed nothing.

use std::ops::Range;
use std::sync::Arc;

use serde::Serialize;

use crate::{Job, State, Time, limits};

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Closure {
    pub partition: String,
    pub from: Time,
    /// `None` while it is closed.
    pub until: Option<Time>,
}

impl State {
    /// When a partition of the job was closed during its life, in the order that they began. They may overlap.
    pub fn closures_for(&self, job: &Job, now: Time) -> Vec<Range<Time>> {
        if self.header.closures.is_empty() {
            return Vec::new();
        }
        let (partitions, end) = (self.config().partitions_of(&job.spec.shape), job.ended.map_or(now, |ended| ended.at));
        let own = self.header.closures.iter().filter(|one| partitions.iter().any(|own| own.name == one.partition));
        let spells = own.map(|one| one.from..one.until.unwrap_or(now));
        spells.filter(|spell| spell.start < end && job.submitted_at < spell.end).collect()
    }

    /// After the configuration has changed.
    pub(crate) fn note_closures(&mut self) {
        let (now, config) = (self.now(), self.config().clone());
        let closed = Vec::from_iter(config.partitions.iter().filter(|one| one.closed).map(|one| &one.name));
        let closures = Arc::make_mut(&mut self.header.closures);
        for reopened in closures.iter_mut().filter(|one| !closed.contains(&&one.partition)) {
            reopened.until = reopened.until.or(Some(now));
        }
        for partition in closed {
            if !closures.iter().any(|one| one.partition == *partition && one.until.is_none()) {
                closures.push(Closure { partition: partition.clone(), from: now, until: None });
            }
        }
        closures.retain(|one| one.until.is_none_or(|until| now.since(until) <= config.policy.history));
        while closures.len() > limits::CLOSURES
            && let Some(oldest) = closures.iter().position(|one| one.until.is_some())
        {
            closures.remove(oldest);
        }
    }
}
