//! The cluster as a job sees it that would start right now, and preempt nobody.

use super::request::Outlook;
use super::role::{NodeOffer, Role};
use crate::cluster::{Candidate, NodeId, Snapshot, Unit, Window};

pub(crate) struct FreeNow<'a> {
    snapshot: &'a Snapshot,
    candidate: &'a Candidate<'a>,
    heeds: fn(&Window) -> bool,
}

impl<'a> FreeNow<'a> {
    pub fn new(snapshot: &'a Snapshot, candidate: &'a Candidate) -> FreeNow<'a> {
        FreeNow::heeding(snapshot, candidate, |_| true)
    }

    /// As if there were only the windows that `heeds` picks.
    pub fn heeding(snapshot: &'a Snapshot, candidate: &'a Candidate, heeds: fn(&Window) -> bool) -> FreeNow<'a> {
        FreeNow { snapshot, candidate, heeds }
    }

    fn is_barred(&self, node: NodeId) -> bool {
        self.snapshot.timeline.conflicts(node, self.candidate, self.snapshot.now()).any(self.heeds)
    }
}

impl Outlook for FreeNow<'_> {
    fn offers(&self, role: &Role) -> Vec<NodeOffer> {
        let Snapshot { capacity, timeline } = self.snapshot;
        let offer = |node: NodeId| {
            let info = &capacity.nodes[node];
            NodeOffer {
                node,
                available: role.need(node).is_some_and(|need| info.free.covers(need)),
                idle: info.is_idle() && !timeline.is_spoken_for(node, self.candidate),
                // The fullest first.
                preference: u64::from(info.free.gpus.count()) << 32 | u64::from(info.free.cpus),
                price: None,
            }
        };
        let offers = capacity.open().filter(|node| !self.is_barred(*node)).map(offer);
        offers.filter(|offer| offer.available || offer.idle).collect()
    }

    fn is_clear(&self, unit: &Unit) -> bool {
        let Snapshot { capacity, timeline } = self.snapshot;
        let is_empty = |node: &NodeId| {
            let info = &capacity.nodes[*node];
            let claimants = capacity.state().claimants(&info.node.name);
            let mut windows = timeline.conflicts(*node, self.candidate, timeline.now);
            (info.holds == 0 || info.node.liveness == rackem_state::Liveness::Down)
                && claimants.iter().all(|job| *job == self.candidate.rank.job)
                && !windows.any(|window| (self.heeds)(window) && window.brings_jobs())
        };
        unit.all_nodes.iter().all(is_empty)
    }
}
