//! What attempts have used. Only totals are state, and they are logged when a node ends its part or falls silent.

use std::ops::Add;
use std::sync::Arc;

use serde::Serialize;

use crate::{LaunchNumber, NodeName};

/// `None` is not known.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct ResourceUsage {
    pub cpu_ms: Option<u64>,
    /// The kernel's part of `cpu_ms`.
    pub system_cpu_ms: Option<u64>,
    /// On any one node.
    pub max_memory: Option<u64>,
    /// The GPU time that has been sampled.
    pub gpu_ms: u64,
    /// The same, weighted by utilisation.
    pub busy_gpu_ms: u64,
    /// The part of `gpu_ms` with a utilisation of 0.
    pub idle_gpu_ms: u64,
    /// On any one GPU.
    pub max_gpu_memory: Option<u64>,
    pub energy_mj: Option<u64>,
}

impl Add for ResourceUsage {
    type Output = ResourceUsage;

    fn add(self, other: ResourceUsage) -> ResourceUsage {
        let sum = |a: Option<u64>, b: Option<u64>| a.into_iter().chain(b).reduce(u64::saturating_add);
        ResourceUsage {
            cpu_ms: sum(self.cpu_ms, other.cpu_ms),
            system_cpu_ms: sum(self.system_cpu_ms, other.system_cpu_ms),
            max_memory: self.max_memory.max(other.max_memory),
            gpu_ms: self.gpu_ms.saturating_add(other.gpu_ms),
            busy_gpu_ms: self.busy_gpu_ms.saturating_add(other.busy_gpu_ms),
            idle_gpu_ms: self.idle_gpu_ms.saturating_add(other.idle_gpu_ms),
            max_gpu_memory: self.max_gpu_memory.max(other.max_gpu_memory),
            energy_mj: sum(self.energy_mj, other.energy_mj),
        }
    }
}

/// One launch on one node, from its start.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct NodeUsage {
    pub node: NodeName,
    pub launch: LaunchNumber,
    pub usage: ResourceUsage,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct AttemptUsage {
    /// By node and launch. A later figure replaces an earlier one, so a repeat counts nothing twice.
    pub nodes: Vec<NodeUsage>,
    /// The sum of the launches that have ended and are no longer listed.
    pub departed: ResourceUsage,
    /// Of the script and the steps that ran to the attempt's end, which the state does not read. Only the last attempt
    /// keeps it.
    pub steps: Option<Arc<[u8]>>,
}

impl AttemptUsage {
    pub fn total(&self) -> ResourceUsage {
        self.nodes.iter().fold(self.departed, |total, one| total + one.usage)
    }

    pub fn of_launch(&self, node: &NodeName, launch: LaunchNumber) -> Option<ResourceUsage> {
        let place = self.nodes.binary_search_by(|one| (&one.node, one.launch).cmp(&(node, launch))).ok()?;
        Some(self.nodes[place].usage)
    }

    /// Moves the other launches into `departed`.
    pub(crate) fn list_only(&mut self, is_listed: impl Fn(&NodeUsage) -> bool) {
        let (listed, others): (Vec<_>, Vec<_>) = std::mem::take(&mut self.nodes).into_iter().partition(is_listed);
        self.departed = others.iter().fold(self.departed, |total, one| total + one.usage);
        self.nodes = listed;
    }
}
