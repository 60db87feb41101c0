//! How many nodes may back off on jobs' word alone.

use rackem_state::{NodeName, State};

use super::FEW;

/// No more than this share of the nodes, or a few.
const PERCENT: usize = 5;

pub(super) fn most_nodes(state: &State) -> usize {
    (state.node_count() * PERCENT / 100).max(FEW)
}

/// It is counted once in each plan.
#[derive(Default)]
pub(crate) struct Allowance {
    left: Option<usize>,
}

impl Allowance {
    /// As many of the nodes as may still back off.
    pub fn take(&mut self, state: &State, nodes: &[NodeName]) -> Vec<NodeName> {
        let most = most_nodes(state);
        let backed_off = || state.nodes().filter(|node| node.backoff.is_some()).count();
        let left = self.left.get_or_insert_with(|| most.saturating_sub(backed_off()));
        let chosen = nodes[..nodes.len().min(FEW).min(*left)].to_vec();
        *left -= chosen.len();
        chosen
    }
}
