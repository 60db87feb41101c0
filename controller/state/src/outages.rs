//! When nodes were out of service, so that a report can say how much GPU time there was.

use serde::Serialize;

use crate::{Liveness, Node, NodeName, State, Time, limits};

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Outage {
    pub node: NodeName,
    pub from: Time,
    pub until: Time,
}

impl State {
    /// Those that are over, in the order that they ended. A node tells of its present one itself.
    pub fn outages(&self) -> impl Iterator<Item = &Outage> {
        self.outages.iter()
    }

    /// The time, for what feature level 1 did not date.
    pub(crate) fn stamp(&self) -> Option<Time> {
        self.at_level(2).then(|| self.now())
    }

    /// Begins or ends the outage of a node that may have changed, and dates its conditions.
    pub(crate) fn note_service(&mut self, node: &mut Node) {
        let (now, stamp) = (self.now(), self.stamp());
        for (since, holds) in [
            (&mut node.since.silence, node.liveness != Liveness::Alive),
            (&mut node.since.fault, node.fault.is_some()),
            (&mut node.since.drain, node.drain.is_some()),
            (&mut node.since.backoff, node.backoff.is_some()),
        ] {
            *since = since.or(stamp).filter(|_| holds);
        }
        if !node.is_healthy() {
            node.out_since = node.out_since.or(stamp);
        } else if let Some(from) = node.out_since.take() {
            self.outages.push_back(Outage { node: node.name.clone(), from, until: now });
            let history = self.policy().history;
            while self.outages.len() > limits::OUTAGES
                || self.outages.front().is_some_and(|oldest| now.since(oldest.until) > history)
            {
                self.outages.pop_front();
            }
        }
    }
}
