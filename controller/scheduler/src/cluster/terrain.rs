//! One partition's nodes as its topology arranges them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use rackem_state::{Liveness, State};
use rackem_topology::{Blocks, Layout, Tree, hostlist};

use super::nodes::Nodes;
use super::table::NodeId;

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
#[derive(Debug, Clone)]
pub(crate) struct Unit {
    pub name: String,
    /// Those in the partition.
    pub nodes: Vec<NodeId>,
    /// Those of other partitions too.
    pub all_nodes: Vec<NodeId>,
    /// The lowest of `near` that it shares with another unit.
    pub group: usize,
    /// Its place in the fabric's order.
    pub order: usize,
}

/// The units below one switch, or in one aggregate.
#[derive(Debug, Clone)]
pub(crate) struct Scope {
    pub level: usize,
    pub units: BTreeSet<usize>,
}

#[derive(Debug, Clone)]
pub(crate) struct Terrain {
    pub partition: Option<String>,
    pub kind: Kind,
    pub units: Vec<Unit>,
    /// The unit of the nodes that the topology leaves out. They take only one-node jobs that fit nowhere else.
    pub loose: Option<usize>,
    /// For every node of the cluster; `None` outside the partition.
    units_by_node: Vec<Option<usize>>,
    /// Lowest first.
    pub near: Vec<Scope>,
    /// The size of its largest block.
    pub largest: usize,
    /// A segment up to this size is never split, even if no block has so many nodes yet.
    pub largest_whole: usize,
    /// A job up to this size lies in one block, even with no segment.
    pub one_block: usize,
    /// How many nodes it has.
    pub size: usize,
    pub has_gpus: bool,
    /// The most that one of its nodes has. It is kept true only while there are caps.
    pub most_gpus: u32,
    /// The nodes that take no multi-node work.
    pub strays: BTreeMap<NodeId, Stray>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stray {
    /// Its NVLink domain is not its block's, which this other node has.
    Unlike(NodeId),
    /// It says itself that it cannot work with others.
    CutOff,
}

impl Terrain {
    pub fn of(state: &State, nodes: &Nodes, partition: Option<&str>) -> Terrain {
        let listed =
            state.config().partition(partition).and_then(|partition| hostlist::nodes(partition.nodes.as_ref()?).ok());
        let mut members = vec![listed.is_none(); nodes.len()];
        nodes.ids_of(listed.iter().flatten()).iter().for_each(|node| members[node.index()] = true);
        let is_member = |node: &NodeId| members[node.index()];

        let layout = state.layout(partition);
        let tree = if let Some(Layout::Tree(own)) = layout { Some(own) } else { state.tree() };
        let fabric = tree.map(|tree| Fabric::of(tree, nodes));
        let (mut kind, mut groups) = match (layout, &fabric) {
            (Some(Layout::Blocks(blocks)), _) => {
                (Kind::Listed { base: blocks.base(), widths: blocks.widths() }, by_block(blocks, nodes))
            }
            (Some(Layout::Tree(tree)), Some(fabric)) => (Kind::Tree, fabric.by_leaves(tree)),
            (Some(_), _) => (Kind::Flat, Vec::new()),
            (None, _) => {
                (Kind::Reported, state.blocks().map(|(name, own)| (name.to_string(), nodes.ids_of(own))).collect())
            }
        };
        // A partition that its topology knows nothing of, such as one of CPU nodes, is simply flat.
        if kind != Kind::Reported && !groups.iter().flat_map(|(_, own)| own).any(is_member) {
            (kind, groups) = (Kind::Flat, vec![("the partition".into(), nodes.ids().collect())]);
        }
        let mut is_placed = vec![false; nodes.len()];
        groups.iter().flat_map(|(_, own)| own).for_each(|node| is_placed[node.index()] = true);
        let unplaced = Vec::from_iter(nodes.ids().filter(|node| !is_placed[node.index()]));
        let loose = (!unplaced.is_empty()).then_some(groups.len());
        groups.extend(loose.map(|_| ("no block".into(), unplaced)));

        let (mut units, mut units_by_node) = (Vec::new(), vec![None; nodes.len()]);
        for (order, (name, all_nodes)) in groups.into_iter().enumerate() {
            let own = Vec::from_iter(all_nodes.iter().copied().filter(is_member));
            own.iter().for_each(|node| units_by_node[node.index()] = Some(order));
            units.push(Unit { name, nodes: own, all_nodes, group: usize::MAX, order });
        }
        let gpus = nodes.iter().filter(|(node, _)| is_member(node)).map(|(_, info)| info.total.gpus.count());
        let mut terrain = Terrain {
            most_gpus: gpus.max().unwrap_or(0),
            partition: partition.map(Into::into),
            one_block: match kind {
                Kind::Listed { base, .. } => base,
                Kind::Reported => units.iter().map(|unit| unit.nodes.len()).max().unwrap_or(0),
                Kind::Tree | Kind::Flat => 0,
            },
            size: units.iter().map(|unit| unit.nodes.len()).sum(),
            kind,
            units,
            loose,
            units_by_node,
            near: Vec::new(),
            strays: BTreeMap::new(),
            largest: state.largest_block(partition),
            largest_whole: state.largest_whole_segment(partition),
            has_gpus: nodes.iter().any(|(node, info)| is_member(&node) && info.total.gpus.count() > 0),
        };
        terrain.find_neighbours(fabric.as_ref());
        terrain.strays = (0..terrain.units.len()).flat_map(|unit| terrain.strays_in(unit, nodes)).collect();
        terrain
    }

    #[inline]
    pub fn unit_of(&self, node: NodeId) -> Option<usize> {
        self.units_by_node[node.index()]
    }

    /// The nodes, and all others of their blocks. Sorted.
    pub fn with_their_blocks(&self, nodes: &[NodeId]) -> Vec<NodeId> {
        let units = nodes.iter().filter_map(|node| self.unit_of(*node)).filter(|unit| Some(*unit) != self.loose);
        let others = BTreeSet::from_iter(units).into_iter().flat_map(|unit| &self.units[unit].all_nodes);
        BTreeSet::from_iter(others.chain(nodes).copied()).into_iter().collect()
    }

    /// What messages call it.
    pub fn describe(&self) -> String {
        self.partition.as_ref().map_or("the cluster".into(), |name| format!("partition {name}"))
    }

    pub fn has_blocks(&self) -> bool {
        matches!(self.kind, Kind::Listed { .. } | Kind::Reported)
    }

    pub fn strays_in(&self, unit: usize, nodes: &Nodes) -> Vec<(NodeId, Stray)> {
        let cut_off = self.units[unit].all_nodes.iter().filter(|node| nodes[**node].node.inventory.cut_off.is_some());
        let strays = self.outside_its_domain(unit, nodes).into_iter().chain(cut_off.map(|node| (*node, Stray::CutOff)));
        BTreeMap::from_iter(strays).into_iter().collect()
    }

    /// A block's domain is the one that most of its GPU nodes report, leaving out those that are down.
    fn outside_its_domain(&self, unit: usize, nodes: &Nodes) -> Vec<(NodeId, Stray)> {
        if !self.has_blocks() || Some(unit) == self.loose {
            return Vec::new();
        }
        let domain =
            |node: NodeId| nodes[node].node.inventory.fabric.as_ref().map(|own| (&own.cluster_uuid, own.clique));
        let with_gpus =
            || self.units[unit].all_nodes.iter().copied().filter(|node| nodes[*node].total.gpus.count() > 0);
        let mut votes = BTreeMap::new();
        for node in with_gpus().filter(|node| nodes[*node].node.liveness != Liveness::Down) {
            votes.entry(domain(node)).or_insert((0, node)).0 += 1;
        }
        let winner = votes.iter().max_by_key(|(domain, (count, first))| (*count, domain.is_some(), Reverse(*first)));
        let Some((_, &(_, typical))) = winner else { return Vec::new() };
        with_gpus().filter(|node| domain(*node) != domain(typical)).map(|node| (node, Stray::Unlike(typical))).collect()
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

fn by_block(blocks: &Blocks, nodes: &Nodes) -> Vec<(String, Vec<NodeId>)> {
    let known = |block: &rackem_topology::Block| BTreeSet::from_iter(nodes.ids_of(&block.nodes));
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
    fn of(tree: &Tree, nodes: &Nodes) -> Fabric {
        let levels: Vec<usize> = tree.levels().into_iter().map(|level| level.unwrap_or(Tree::MAX_LEVELS)).collect();
        let mut leaves_of = vec![Vec::new(); nodes.len()];
        for (leaf, switch) in tree.switches.iter().enumerate() {
            nodes.ids_of(&switch.nodes).iter().for_each(|node| leaves_of[node.index()].push(leaf));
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

    fn by_leaves(&self, tree: &Tree) -> Vec<(String, Vec<NodeId>)> {
        let mut alike = BTreeMap::<&[usize], Vec<NodeId>>::new();
        for (node, leaves) in self.leaves_of.iter().enumerate().filter(|(_, leaves)| !leaves.is_empty()) {
            alike.entry(leaves).or_default().push(NodeId::new(node));
        }
        let name = |leaves: &[usize]| hostlist::compress(leaves.iter().map(|leaf| &tree.switches[*leaf].name));
        alike.into_iter().map(|(leaves, nodes)| (name(leaves), nodes)).collect()
    }

    /// The switches that have every one of these nodes below them.
    fn above_all(&self, nodes: &[NodeId]) -> BTreeSet<usize> {
        let distinct: BTreeSet<&Vec<usize>> = nodes.iter().map(|node| &self.leaves_of[node.index()]).collect();
        let each = distinct
            .into_iter()
            .map(|leaves| leaves.iter().flat_map(|leaf| &self.above[*leaf]).copied().collect::<BTreeSet<_>>());
        each.reduce(|a, b| &a & &b).unwrap_or_default()
    }
}
