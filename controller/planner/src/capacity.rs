//! What every node has free, and each partition's blocks. It follows the state at a cost that follows
//! what changed, and is rebuilt only when the nodes' arrangement does.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rackem_state::{JobId, Node, NodeName, Resources, State};

use crate::terrain::Terrain;

/// A node, with what placement asks of it worked out. Nodes are known by their place in name order.
#[derive(Debug)]
pub(crate) struct Spot {
    pub node: Arc<Node>,
    pub total: Resources,
    pub free: Resources,
    pub in_service: bool,
}

impl Spot {
    fn of(node: &Arc<Node>) -> Spot {
        Spot { node: node.clone(), total: node.inventory.total(), free: node.free(), in_service: node.takes_work() }
    }

    pub fn is_idle(&self) -> bool {
        self.node.holds.is_empty()
    }
}

#[derive(Debug, Default)]
pub struct Capacity {
    seen: State,
    pub(crate) spots: Vec<Spot>,
    /// The nodes in service with anything free. On a busy cluster these are few, and all that a start looks at.
    pub(crate) open: BTreeSet<usize>,
    /// The jobs that have nodes and keep others out of their blocks.
    pub(crate) exclusive: BTreeSet<JobId>,
    terrains: BTreeMap<Option<String>, Terrain>,
}

impl Capacity {
    /// Brings the index to `state`, which may be later or earlier than the last one.
    pub fn follow(&mut self, state: &State) -> &Capacity {
        let changed = state.nodes_changed_since(&self.seen);
        let block =
            |state: &State, name| state.node(name).map(|node| (node.block.clone(), node.inventory.gpus.is_empty()));
        let rearranged = self.terrains.is_empty()
            || state.config() != self.seen.config()
            || state.topologies() != self.seen.topologies()
            || changed.iter().any(|name| block(state, name) != block(&self.seen, name));
        if rearranged {
            self.spots = state.nodes().map(Spot::of).collect();
            self.open.clear();
            (0..self.spots.len()).for_each(|place| self.note_openness(place));
            let named = state.config().partitions.iter().map(|partition| Some(partition.name.clone()));
            let names = named.chain(state.config().partitions.is_empty().then_some(None));
            self.terrains = names.map(|name| (name.clone(), Terrain::of(state, self, name.as_deref()))).collect();
        } else {
            for node in changed.iter().filter_map(|name| state.node(name)) {
                let Some(place) = self.place_of(&node.name) else { continue };
                self.spots[place] = Spot::of(node);
                self.note_openness(place);
            }
        }
        for id in state.jobs_changed_since(&self.seen) {
            match state.job(id).is_some_and(|job| job.spec.shape.exclusive && job.state.has_nodes()) {
                true => self.exclusive.insert(id),
                false => self.exclusive.remove(&id),
            };
        }
        self.seen = state.clone();
        self
    }

    fn note_openness(&mut self, place: usize) {
        match self.spots[place].in_service && self.spots[place].free.cpus > 0 {
            true => self.open.insert(place),
            false => self.open.remove(&place),
        };
    }

    pub(crate) fn state(&self) -> &State {
        &self.seen
    }

    pub(crate) fn place_of(&self, name: &NodeName) -> Option<usize> {
        self.spots.binary_search_by(|spot| spot.node.name.cmp(name)).ok()
    }

    pub(crate) fn terrain(&self, partition: Option<&str>) -> Result<&Terrain, String> {
        let config = self.seen.config();
        let name = config.partition(partition).map(|found| found.name.as_str()).or(partition);
        self.terrains.get(&name.map(String::from)).ok_or_else(|| {
            let names: Vec<_> = config.partitions.iter().map(|partition| partition.name.as_str()).collect();
            let known = if names.is_empty() {
                "the cluster has none".into()
            } else {
                format!("there are {}", names.join(", "))
            };
            format!("there is no partition {}; {known}", rackem_text::excerpt(name.unwrap_or_default(), 80))
        })
    }
}
