//! Free capacity, indexed by block. It follows the state at a cost that follows what changed.

use std::collections::{BTreeMap, BTreeSet};

use rackem_state::{Ask, BlockName, Node, NodeName, Resources, State};

/// Nodes that placement cannot tell apart. A block has only a few classes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Class {
    in_service: bool,
    idle: bool,
    total: Resources,
    free: Resources,
}

impl Class {
    fn of(node: &Node) -> Class {
        Class {
            in_service: node.takes_work(),
            idle: node.holds.is_empty(),
            total: node.inventory.total(),
            free: node.free(),
        }
    }
}

/// The cluster that a placement is tried on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum When {
    Now,
    /// Once every job has ended, with the same nodes out of service.
    Emptied,
    /// Empty, and with every node in service.
    Ideal,
}

/// What one block has for one job.
#[derive(Debug, Clone)]
pub(crate) struct Offer<'a> {
    pub block: &'a BlockName,
    pub size: usize,
    /// Nodes with no job on them, whether or not they suit this one.
    pub idle: usize,
    /// Nodes with room for the job.
    pub fitting: usize,
    /// Of those, the ones that other jobs use already.
    pub shared: usize,
    /// The fitting nodes, fullest first.
    groups: Vec<&'a BTreeSet<NodeName>>,
}

impl<'a> Offer<'a> {
    pub fn nodes(&self) -> impl Iterator<Item = &'a NodeName> + use<'a> {
        self.groups.clone().into_iter().flatten()
    }
}

#[derive(Debug, Default)]
pub struct Capacity {
    seen: State,
    blocks: BTreeMap<BlockName, BTreeMap<Class, BTreeSet<NodeName>>>,
}

impl Capacity {
    /// Brings the index to `state`, which may be later or earlier than the last one.
    pub fn follow(&mut self, state: &State) -> &Capacity {
        for name in state.nodes_changed_since(&self.seen) {
            if let Some(old) = self.seen.node(&name)
                && let Some(classes) = self.blocks.get_mut(&old.block)
            {
                classes.entry(Class::of(old)).or_default().remove(&name);
                classes.retain(|_, nodes| !nodes.is_empty());
                if classes.is_empty() {
                    self.blocks.remove(&old.block);
                }
            }
            if let Some(new) = state.node(&name) {
                self.blocks.entry(new.block.clone()).or_default().entry(Class::of(new)).or_default().insert(name);
            }
        }
        self.seen = state.clone();
        self
    }

    pub(crate) fn state(&self) -> &State {
        &self.seen
    }

    /// Each kind of node that the cluster has, perhaps more than once.
    pub(crate) fn totals(&self) -> impl Iterator<Item = &Resources> {
        self.blocks.values().flat_map(BTreeMap::keys).map(|class| &class.total)
    }

    /// One for each block, in their order.
    pub(crate) fn offers(&self, ask: &Ask, when: When) -> Vec<Offer<'_>> {
        let mut offers = Vec::with_capacity(self.blocks.len());
        for (block, classes) in &self.blocks {
            let size = classes.values().map(BTreeSet::len).sum();
            let mut offer = Offer { block, size, idle: 0, fitting: 0, shared: 0, groups: Vec::new() };
            let mut groups = Vec::new();
            for (class, nodes) in classes.iter().filter(|(class, _)| class.in_service || when == When::Ideal) {
                let (idle, free) = if when == When::Now { (class.idle, &class.free) } else { (true, &class.total) };
                offer.idle += if idle { nodes.len() } else { 0 };
                if free.covers(&ask.on(&class.total)) {
                    offer.fitting += nodes.len();
                    offer.shared += if idle { 0 } else { nodes.len() };
                    groups.push(((idle, free.gpus.count(), free.cpus), nodes));
                }
            }
            groups.sort_by_key(|(fullness, _)| *fullness);
            offer.groups = groups.into_iter().map(|(_, nodes)| nodes).collect();
            offers.push(offer);
        }
        offers
    }
}
