//! When nodes were out of service, so that a report can say how much GPU time there was.

use std::sync::Arc;

use serde::Serialize;

use crate::{BlockName, Liveness, Node, NodeName, State, Time, limits};

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Outage {
    pub node: NodeName,
    pub from: Time,
    pub until: Time,
}

/// What a report needs to know of a node that has been removed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct RemovedNode {
    pub name: NodeName,
    pub block: BlockName,
    pub gpus: u32,
    pub joined_at: Time,
    /// When it left service for good.
    pub out_since: Time,
    pub removed_at: Time,
}

impl State {
    /// Oldest first. A name comes again if it has been given to another tray.
    pub fn removed_nodes(&self) -> &[RemovedNode] {
        &self.header.removed_nodes
    }

    pub(crate) fn note_removal(&mut self, node: &Node) {
        let (now, history) = (self.now(), self.policy().history);
        let removed = Arc::make_mut(&mut self.header.removed_nodes);
        removed.push(RemovedNode {
            name: node.name.clone(),
            block: node.block.clone(),
            gpus: node.inventory.gpus.len() as u32,
            joined_at: node.joined_at,
            out_since: node.out_since.unwrap_or(now),
            removed_at: now,
        });
        let forgotten = removed.partition_point(|one| now.since(one.removed_at) > history);
        let surplus = removed.len().saturating_sub(limits::REMOVED_NODES);
        removed.drain(..forgotten.max(surplus));
    }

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
