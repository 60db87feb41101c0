//! When nodes were out of service, so that a report can say how much GPU time there was.

use serde::Serialize;

use crate::{Node, NodeName, State, Time, limits};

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

    pub(crate) fn keeps_outages(&self) -> bool {
        self.feature_level() >= 2
    }

    /// Begins or ends the outage of a node that may have changed.
    pub(crate) fn note_service(&mut self, node: &mut Node) {
        let now = self.now();
        if !node.is_healthy() {
            node.out_since = node.out_since.or(self.keeps_outages().then_some(now));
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
