//! What a waiting job has been given a hold on ahead of time: nodes that its victims are leaving, or a promise.

use std::sync::Arc;

use serde::Serialize;

use crate::{Hold, JobId, Need, Node, NodeName, Resources, State, Time};

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Claim {
    /// In rank order.
    pub nodes: Arc<Vec<NodeName>>,
    /// When the leases on them will all have ended; for a firm claim, when it was made.
    pub due: Time,
    /// Its victims have been told to stop. It starts on exactly these nodes, and nobody else may take its part of them.
    pub firm: bool,
    /// Nodes that are free of leases by `spares_due`, in case some of `nodes` fail.
    pub spares: Arc<Vec<NodeName>>,
    pub spares_due: Time,
    /// What the job's whole nodes count for under caps. `apply` works it out, from level 3.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub whole_node_gpus: u64,
}

impl State {
    /// The jobs that have a firm claim on the node, or keep it.
    pub fn claimants(&self, node: &NodeName) -> &[JobId] {
        self.firm_claims.get(node).map_or(&[], Vec::as_slice)
    }

    /// Whether the hold will end with no further preemption: it is an extra's, or its whole attempt has been told to
    /// stop. A slice of the core that stops by itself keeps its nodes, to start on again.
    pub fn is_going(&self, hold: &Hold) -> bool {
        (hold.extra || hold.stopped_at.is_some())
            && self.holder(hold).is_some_and(|job| hold.extra || job.active_attempt().is_none())
    }

    /// What the node will have left once the jobs that are `leaving` and the holds that are going have left,
    /// and its claimants other than `job` have come. `None` if those do not fit.
    pub fn room(&self, node: &Node, job: JobId, leaving: impl Fn(JobId) -> bool) -> Option<Resources> {
        let total = node.inventory.total();
        let is_going = |hold: &Hold| self.is_going(hold) || (leaving(hold.attempt.job) && self.holder(hold).is_some());
        let left =
            node.holds.iter().filter(|hold| !is_going(hold)).fold(total, |left, hold| left.without(&hold.resources));
        let mut others = self.claimants(&node.name).iter().filter(|id| **id != job).filter_map(|id| self.job(*id));
        others.try_fold(left, |left, other| {
            let role = self.claimed_roles.get(&(other.id, node.name.clone())).copied().unwrap_or_default();
            Some(left.without(&left.take(&other.spec.shape.role(role).ask.on(&total))?))
        })
    }

    pub fn has_room(&self, node: &Node, job: JobId, need: &Need, leaving: impl Fn(JobId) -> bool) -> bool {
        self.room(node, job, leaving).is_some_and(|room| room.covers(need))
    }
}
