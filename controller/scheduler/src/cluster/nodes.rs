//! Each node, with what placement asks of it worked out.

use std::sync::Arc;

use rackem_state::{Clearance, Domain, Hold, Inventory, JobId, Liveness, Node, NodeName, Resources, State};

use super::table::{NodeId, NodeTable};

/// Nodes that are alike to any job: they have the same resources, features and type of GPU.
#[derive(Debug, Clone)]
pub(crate) struct NodeKind {
    pub total: Resources,
    /// Of one such node.
    pub inventory: Arc<Inventory>,
}

type KindKey = (Resources, Vec<String>, Option<String>);

#[derive(Debug, Clone)]
pub(crate) struct NodeInfo {
    pub node: Arc<Node>,
    /// Its place in [`Nodes::kinds`].
    pub kind: usize,
    pub domain: Domain,
    pub total: Resources,
    /// Free, and not claimed.
    pub free: Resources,
    /// What will be free once the attempts that have been told to stop have left.
    pub soon: Resources,
    pub in_service: bool,
    pub is_claimed: bool,
    pub holds: usize,
    /// An extra is on it. That gives way to anyone, so the other fields are as if it had left.
    pub is_borrowed: bool,
}

impl NodeInfo {
    pub fn is_idle(&self) -> bool {
        self.holds == 0 && !self.is_claimed
    }

    /// It is only silent, and will soon have answered or be down.
    pub fn is_away(&self) -> bool {
        self.node.liveness == Liveness::Suspect && self.node.is_fit()
    }

    /// It is only silent or kept for group checks, and a waiting gang must not lose its place to that.
    pub fn is_back_soon(&self) -> bool {
        let record = &self.node.record;
        self.is_away() || (record.kept_for.is_some() && record.clearance == Clearance::Clear && self.node.is_healthy())
    }

    fn of(node: &Arc<Node>, kind: usize, domain: Domain, state: &State) -> NodeInfo {
        let is_claimed = !state.claimants(&node.name).is_empty();
        let is_changing = is_claimed || node.holds.iter().any(|hold| hold.stopped_at.is_some());
        let is_lent = |hold: &&Hold| hold.extra && state.holder(hold).is_some();
        let lasting = node.holds.iter().filter(|hold| !is_lent(hold));
        let holds = lasting.clone().count();
        let mut free = lasting.fold(node.inventory.total(), |free, hold| free.without(&hold.resources));
        let soon = if is_changing { state.room(node, JobId(0), |_| false).unwrap_or_default() } else { free };
        if is_claimed {
            free = free.take(&free.amounts().least(&soon.amounts())).unwrap_or_default();
        }
        NodeInfo {
            node: node.clone(),
            kind,
            domain,
            total: node.inventory.total(),
            free,
            soon,
            in_service: node.takes_work(),
            is_claimed,
            holds,
            is_borrowed: holds < node.holds.len(),
        }
    }
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Nodes {
    table: NodeTable<NodeInfo>,
    names: Arc<[NodeName]>,
    kinds: Arc<Vec<NodeKind>>,
    kinds_by_key: imbl::OrdMap<KindKey, usize>,
    /// The most that any node has had.
    pub most_gpus: u32,
}

impl Nodes {
    pub fn of(state: &State) -> Nodes {
        let mut nodes = Nodes { names: state.nodes().map(|node| node.name.clone()).collect(), ..Nodes::default() };
        let info = |node: &Arc<Node>| NodeInfo::of(node, nodes.kind_of(&node.inventory), node.domain(), state);
        nodes.table = Vec::from_iter(state.nodes().map(info)).into();
        nodes
    }

    /// Takes in a change to a node that is still in its block. Gives the node as it was.
    pub fn replace(&mut self, id: NodeId, node: &Arc<Node>, state: &State) -> NodeInfo {
        let old = &self.table[id];
        let (kind, domain) = match Arc::ptr_eq(&old.node.inventory, &node.inventory) {
            true => (old.kind, old.domain.clone()),
            false => (self.kind_of(&node.inventory), node.domain()),
        };
        std::mem::replace(&mut self.table[id], NodeInfo::of(node, kind, domain, state))
    }

    fn kind_of(&mut self, inventory: &Arc<Inventory>) -> usize {
        let total = inventory.total();
        let key = (total, inventory.features.clone(), inventory.gpu_type.clone());
        *self.kinds_by_key.entry(key).or_insert_with(|| {
            self.most_gpus = self.most_gpus.max(total.gpus.count());
            Arc::make_mut(&mut self.kinds).push(NodeKind { total, inventory: inventory.clone() });
            self.kinds.len() - 1
        })
    }

    pub fn kinds(&self) -> &[NodeKind] {
        &self.kinds
    }

    pub fn name(&self, node: NodeId) -> &NodeName {
        &self.names[node.index()]
    }

    pub fn names(&self, nodes: &[NodeId]) -> Vec<NodeName> {
        nodes.iter().map(|node| self.name(*node).clone()).collect()
    }

    pub fn id(&self, name: &NodeName) -> Option<NodeId> {
        self.names.binary_search(name).ok().map(NodeId::new)
    }

    /// Of those that the cluster has. A gang's nodes mostly follow each other, so the next is tried first.
    pub fn ids_of<'a>(&self, names: impl IntoIterator<Item = &'a NodeName>) -> Vec<NodeId> {
        let mut next = 0;
        let find = |name| {
            let node = if self.names.get(next) == Some(name) { NodeId::new(next) } else { self.id(name)? };
            next = node.index() + 1;
            Some(node)
        };
        names.into_iter().filter_map(find).collect()
    }
}

impl std::ops::Deref for Nodes {
    type Target = NodeTable<NodeInfo>;

    #[inline]
    fn deref(&self) -> &NodeTable<NodeInfo> {
        &self.table
    }
}
