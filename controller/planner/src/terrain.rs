//! One partition's nodes as its topology arranges them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use rackem_state::{Liveness, State};
use rackem_topology::{Blocks, Layout, Tree, hostlist};

use crate::Capacity;
use crate::capacity::Spot;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A topology's blocks, under Slurm's rules. A unit's place is its block's place in the file.
    Listed { base: usize, widths: Vec<usize> },
    /// Blocks as discovery or the nodes report them.
    Reported,
    /// A unit is the nodes below one leaf switch, or below one set of them.
    Tree,
    /// One unit.
    Flat,
}

/// Nodes that placement counts together: a block, if there are blocks.
#[derive(Debug, Default)]
pub(crate) struct Unit {
    pub name: String,
    /// Those in the partition.
    pub nodes: Vec<usize>,
    /// Those of other partitions too.
    pub all_nodes: Vec<usize>,
    /// The lowest of `near` that it shares with another unit.
    pub group: usize,
    /// Its place in the fabric's order.
    pub order: usize,
}

/// The units below one switch, or in one aggregate.
#[derive(Debug)]
pub(crate) struct Scope {
    pub level: usize,
    pub units: BTreeSet<usize>,
}

#[derive(Debug)]
pub(crate) struct Terrain {
    pub partition: Option<String>,
    pub kind: Kind,
    pub units: Vec<Unit>,
    /// The unit of the nodes that the topology leaves out. They take only one-node jobs that fit nowhere else.
    pub loose: Option<usize>,
    /// For every node of the cluster; `None` outside the partition.
    pub unit_of: Vec<Option<usize>>,
    /// Lowest first.
    pub near: Vec<Scope>,
    /// The size of its largest block.
    pub largest: usize,
    /// A segment up to this size is never split, even if no block has so many nodes yet.
    pub largest_whole: usize,
    pub has_gpus: bool,
    /// The nodes whose NVLink domain is not their block's, each with one whose is. They take no multi-node work.
    pub strays: BTreeMap<usize, usize>,
}

impl Terrain {
    pub fn of(state: &State, capacity: &Capacity, partition: Option<&str>) -> Terrain {
        let listed =
            state.config().partition(partition).and_then(|partition| hostlist::nodes(partition.nodes.as_ref()?).ok());
        let mut is_member = vec![listed.is_none(); capacity.spots.len()];
        listed.iter().flatten().filter_map(|name| capacity.place_of(name)).for_each(|node| is_member[node] = true);

        let layout = state.layout(partition);
        let tree = if let Some(Layout::Tree(own)) = layout { Some(own) } else { state.tree() };
        let fabric = tree.map(|tree| Fabric::of(tree, capacity));
        let (mut kind, mut groups) = match (layout, &fabric) {
            (Some(Layout::Blocks(blocks)), _) => {
                (Kind::Listed { base: blocks.base(), widths: blocks.widths() }, by_block(blocks, capacity))
            }
            (Some(Layout::Tree(tree)), Some(fabric)) => (Kind::Tree, fabric.by_leaves(tree)),
            (Some(_), _) => (Kind::Flat, Vec::new()),
            (None, _) => {
                let blocks = state.blocks().map(|(name, nodes)| {
                    (name.to_string(), nodes.filter_map(|node| capacity.place_of(node)).collect())
                });
                (Kind::Reported, blocks.collect())
            }
        };
        // A partition that its topology knows nothing of, such as one of CPU nodes, is simply flat.
        if kind != Kind::Reported && !groups.iter().flat_map(|(_, nodes)| nodes).any(|node| is_member[*node]) {
            (kind, groups) = (Kind::Flat, vec![("the partition".into(), (0..is_member.len()).collect())]);
        }
        let mut unplaced: BTreeSet<usize> = (0..is_member.len()).collect();
        groups.iter().flat_map(|(_, nodes)| nodes).for_each(|node| _ = unplaced.remove(node));
        let loose = (!unplaced.is_empty()).then_some(groups.len());
        groups.extend(loose.map(|_| ("no block".into(), unplaced.into_iter().collect())));

        let mut terrain = Terrain {
            partition: partition.map(Into::into),
            kind,
            units: Vec::new(),
            loose,
            unit_of: vec![None; is_member.len()],
            near: Vec::new(),
            strays: BTreeMap::new(),
            largest: state.largest_block(partition),
            largest_whole: state.largest_whole_segment(partition),
            has_gpus: capacity
                .spots
                .iter()
                .zip(&is_member)
                .any(|(spot, member)| *member && spot.total.gpus.count() > 0),
        };
        for (order, (name, all_nodes)) in groups.into_iter().enumerate() {
            let nodes: Vec<usize> = all_nodes.iter().copied().filter(|node| is_member[*node]).collect();
            nodes.iter().for_each(|node| terrain.unit_of[*node] = Some(order));
            terrain.units.push(Unit { name, nodes, all_nodes, group: usize::MAX, order });
        }
        terrain.find_neighbours(fabric.as_ref());
        (0..terrain.units.len()).for_each(|unit| terrain.find_strays(unit, &capacity.spots));
        terrain
    }

    /// What messages call it.
    pub fn describe(&self) -> String {
        self.partition.as_ref().map_or("the cluster".into(), |name| format!("partition {name}"))
    }

    pub fn has_blocks(&self) -> bool {
        matches!(self.kind, Kind::Listed { .. } | Kind::Reported)
    }

    pub fn size(&self) -> usize {
        self.units.iter().map(|unit| unit.nodes.len()).sum()
    }

    /// A block's domain is the one that most of its GPU nodes report, leaving out those that are down.
    pub fn find_strays(&mut self, unit: usize, spots: &[Spot]) {
        if !self.has_blocks() || Some(unit) == self.loose {
            return;
        }
        let domain =
            |node: usize| spots[node].node.inventory.fabric.as_ref().map(|own| (&own.cluster_uuid, own.clique));
        let nodes = || self.units[unit].all_nodes.iter().copied().filter(|node| spots[*node].total.gpus.count() > 0);
        let mut votes = BTreeMap::new();
        for node in nodes().filter(|node| spots[*node].node.liveness != Liveness::Down) {
            votes.entry(domain(node)).or_insert((0, node)).0 += 1;
        }
        let winner = votes.iter().max_by_key(|(domain, (count, first))| (*count, domain.is_some(), Reverse(*first)));
        let typical = winner.map(|(_, (_, first))| *first);
        for node in nodes() {
            match typical.filter(|typical| domain(*typical) != domain(node)) {
                Some(typical) => self.strays.insert(node, typical),
                None => self.strays.remove(&node),
            };
        }
    }

    fn find_neighbours(&mut self, fabric: Option<&Fabric>) {
        let units =
            || (0..self.units.len()).filter(|unit| Some(*unit) != self.loose && !self.units[*unit].nodes.is_empty());
        let mut below = BTreeMap::<(usize, usize), BTreeSet<usize>>::new();
        match (&self.kind, fabric) {
            (Kind::Flat, _) | (Kind::Reported | Kind::Tree, None) => {}
            (_, Some(fabric)) => units().for_each(|unit| {
                for switch in fabric.above_all(&self.units[unit].nodes) {
                    below.entry((fabric.levels[switch], switch)).or_default().insert(unit);
                }
            }),
            // With no tree, aggregates say what is near.
            (Kind::Listed { widths, .. }, None) => units().for_each(|unit| {
                widths[1..].iter().for_each(|width| _ = below.entry((*width, unit / width)).or_default().insert(unit));
            }),
        }
        let mut distinct = BTreeSet::new();
        let scopes = below.into_iter().filter(|(_, units)| distinct.insert(units.clone()));
        self.near = scopes.map(|((level, _), units)| Scope { level, units }).collect();

        // Each unit's path from the top of the fabric down gives the order.
        let mut paths = vec![Vec::new(); self.units.len()];
        for (i, scope) in self.near.iter().enumerate().rev().filter(|(_, scope)| scope.units.len() > 1) {
            for unit in &scope.units {
                self.units[*unit].group = i;
                paths[*unit].extend(scope.units.first());
            }
        }
        let mut in_order: Vec<usize> = (0..self.units.len()).collect();
        in_order.sort_by_cached_key(|unit| [&paths[*unit][..], &[*unit]].concat());
        in_order.into_iter().enumerate().for_each(|(order, unit)| self.units[unit].order = order);
    }
}

fn by_block(blocks: &Blocks, capacity: &Capacity) -> Vec<(String, Vec<usize>)> {
    let known = |block: &rackem_topology::Block| {
        block.nodes.iter().filter_map(|name| capacity.place_of(name)).collect::<BTreeSet<_>>()
    };
    blocks.blocks().iter().map(|block| (block.name.to_string(), known(block).into_iter().collect())).collect()
}

/// A switch tree, from each node's point of view.
struct Fabric {
    levels: Vec<usize>,
    leaves_of: Vec<Vec<usize>>,
    /// For each switch: itself and all above it.
    above: Vec<BTreeSet<usize>>,
}

impl Fabric {
    fn of(tree: &Tree, capacity: &Capacity) -> Fabric {
        let levels: Vec<usize> = tree.levels().into_iter().map(|level| level.unwrap_or(Tree::MAX_LEVELS)).collect();
        let mut leaves_of = vec![Vec::new(); capacity.spots.len()];
        for (leaf, switch) in tree.switches.iter().enumerate() {
            switch.nodes.iter().filter_map(|name| capacity.place_of(name)).for_each(|node| leaves_of[node].push(leaf));
        }
        let (children, mut top_down) = (tree.children(), Vec::from_iter(0..levels.len()));
        top_down.sort_by_key(|switch| std::cmp::Reverse(levels[*switch]));
        let mut above: Vec<BTreeSet<usize>> = (0..levels.len()).map(|switch| [switch].into()).collect();
        for switch in top_down {
            let own = above[switch].clone();
            children[switch].iter().for_each(|child| above[*child].extend(&own));
        }
        Fabric { levels, leaves_of, above }
    }

    fn by_leaves(&self, tree: &Tree) -> Vec<(String, Vec<usize>)> {
        let mut alike = BTreeMap::<&[usize], Vec<usize>>::new();
        for (node, leaves) in self.leaves_of.iter().enumerate().filter(|(_, leaves)| !leaves.is_empty()) {
            alike.entry(leaves).or_default().push(node);
        }
        let name = |leaves: &[usize]| hostlist::compress(leaves.iter().map(|leaf| &tree.switches[*leaf].name));
        alike.into_iter().map(|(leaves, nodes)| (name(leaves), nodes)).collect()
    }

    /// The switches that have every one of these nodes below them.
    fn above_all(&self, nodes: &[usize]) -> BTreeSet<usize> {
        let distinct: BTreeSet<&Vec<usize>> = nodes.iter().map(|node| &self.leaves_of[*node]).collect();
        let each = distinct
            .into_iter()
            .map(|leaves| leaves.iter().flat_map(|leaf| &self.above[*leaf]).copied().collect::<BTreeSet<_>>());
        each.reduce(|a, b| &a & &b).unwrap_or_default()
    }
}
