//! What a waiting job has been given a hold on ahead of time: nodes that its victims are leaving, or a promise.

use std::sync::Arc;

use serde::Serialize;

use crate::{JobId, Need, Node, NodeName, Resources, State, Time};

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
}

impl State {
    /// The jobs with a firm claim on the node.
    pub fn claimants(&self, node: &NodeName) -> &[JobId] {
        self.firm_claims.get(node).map_or(&[], Vec::as_slice)
    }

    /// Whether `need` would still fit on the node once the attempts that are `leaving` or told to
    /// stop have left, and its claimants other than `job` have come.
    pub fn has_room(&self, node: &Node, job: JobId, need: &Need, leaving: impl Fn(JobId) -> bool) -> bool {
        let total = node.inventory.total();
        let staying = node.holds.iter().filter(|hold| match self.live_job(hold.attempt) {
            Some(_) => hold.stopped_at.is_none() && !leaving(hold.attempt.job),
            None => true,
        });
        let left = staying.fold(total, |left, hold| left.without(&hold.resources));
        let mut others = self.claimants(&node.name).iter().filter(|id| **id != job).filter_map(|id| self.job(*id));
        let take = |left: Resources, other: &Arc<crate::Job>| {
            Some(left.without(&left.take(&other.spec.shape.ask.on(&total))?))
        };
        others.try_fold(left, take).is_some_and(|left| left.covers(need))
    }
}
