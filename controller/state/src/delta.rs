//! What has changed from one state to another, for those who keep indexes of it.

use std::sync::Arc;

use crate::{Applied, Command, Job, JobId, Node, State, Time};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Delta {
    /// Each as it was before, in order of id. The gangs of group checks are among them.
    pub jobs: Vec<(JobId, Option<Arc<Job>>)>,
    /// As they have become. One may come more than once, and the last counts.
    pub nodes: Vec<Arc<Node>>,
    pub has_lost_nodes: bool,
    pub is_reconfigured: bool,
    /// The configuration or the topologies differ.
    pub is_rearranged: bool,
    pub is_rebooked: bool,
}

impl State {
    /// The cost follows the number of changes. `earlier` may be later, too.
    pub fn changes_since(&self, earlier: &State) -> Delta {
        let names = self.nodes_changed_since(earlier);
        let nodes = Vec::from_iter(names.iter().filter_map(|name| self.node(name)).cloned());
        Delta {
            jobs: self.gangs_changed_since(earlier).into_iter().map(|id| (id, earlier.job(id).cloned())).collect(),
            has_lost_nodes: nodes.len() < names.len(),
            nodes,
            is_reconfigured: self.config() != earlier.config(),
            is_rearranged: !self.is_arranged_like(earlier),
            is_rebooked: !self.bookings().eq(earlier.bookings()),
        }
    }

    /// [`State::apply`], and what it has changed. This is much quicker than keeping a copy to compare with.
    pub fn apply_noting(
        &mut self,
        index: u64,
        at: Time,
        commands: impl IntoIterator<Item = Command>,
    ) -> (Applied, Delta) {
        let (config, topologies) = (self.config().clone(), [self.topologies().clone(), self.discovered().clone()]);
        let (bookings, nodes) = (Vec::from_iter(self.bookings().cloned()), self.node_count());
        self.noted = Some(Delta::default());
        let applied = self.apply(index, at, commands);
        let mut delta = self.noted.take().unwrap_or_default();
        delta.jobs.sort_by_key(|(id, _)| *id);
        delta.jobs.dedup_by_key(|(id, _)| *id);
        delta.has_lost_nodes = self.node_count() < nodes;
        delta.is_reconfigured = *self.config() != config;
        delta.is_rearranged = delta.is_reconfigured || [self.topologies(), self.discovered()] != topologies.each_ref();
        delta.is_rebooked = !self.bookings().eq(&bookings);
        (applied, delta)
    }
}
