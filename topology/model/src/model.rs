//! A cluster's named topologies. Each is blocks, a tree of switches, or flat, as in Slurm.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::{BlockName, NodeName, SwitchName};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Topologies {
    pub list: Vec<Topology>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Topology {
    pub name: String,
    pub default: bool,
    pub layout: Layout,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub enum Layout {
    Blocks(Blocks),
    Tree(Tree),
    Flat(()),
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Blocks {
    /// As written: the base, then the base times powers of two. Perhaps none.
    sizes: Vec<u32>,
    /// Their order defines the aggregates.
    blocks: Vec<Block>,
    #[serde(skip)]
    place_of: BTreeMap<NodeName, usize>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Block {
    pub name: BlockName,
    pub nodes: Vec<NodeName>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Tree {
    pub switches: Vec<Switch>,
}

/// It has nodes or switches below it, not both. Either may have several parents.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Switch {
    pub name: SwitchName,
    pub nodes: Vec<NodeName>,
    pub switches: Vec<SwitchName>,
}

impl Topologies {
    /// With no name, or with `default` if nothing has that name, the default topology.
    pub fn get(&self, name: Option<&str>) -> Option<&Topology> {
        let default = || self.list.iter().find(|topology| topology.default).or(self.list.first());
        match name {
            Some(name) => self
                .list
                .iter()
                .find(|topology| topology.name == name)
                .or_else(|| default().filter(|_| name == "default")),
            None => default(),
        }
    }

    fn default_first(&self) -> impl Iterator<Item = &Layout> {
        self.get(None).into_iter().chain(&self.list).map(|topology| &topology.layout)
    }

    /// The blocks that nodes are said to be in: the default topology's, else the first that there are.
    pub fn blocks(&self) -> Option<&Blocks> {
        self.default_first().find_map(|layout| if let Layout::Blocks(blocks) = layout { Some(blocks) } else { None })
    }

    /// The tree that says which blocks are near each other, chosen in the same way.
    pub fn tree(&self) -> Option<&Tree> {
        self.default_first().find_map(|layout| if let Layout::Tree(tree) = layout { Some(tree) } else { None })
    }

    pub fn nodes(&self) -> BTreeSet<&NodeName> {
        self.list.iter().flat_map(|topology| topology.layout.nodes()).collect()
    }
}

impl Layout {
    pub fn nodes(&self) -> BTreeSet<&NodeName> {
        match self {
            Layout::Blocks(blocks) => blocks.place_of.keys().collect(),
            Layout::Tree(tree) => tree.switches.iter().flat_map(|switch| &switch.nodes).collect(),
            Layout::Flat(()) => BTreeSet::new(),
        }
    }
}

impl Blocks {
    pub fn new(sizes: Vec<u32>, blocks: Vec<Block>) -> Blocks {
        let places =
            blocks.iter().enumerate().flat_map(|(i, block)| block.nodes.iter().map(move |node| (node.clone(), i)));
        Blocks { sizes, place_of: places.collect(), blocks }
    }

    pub fn sizes(&self) -> &Vec<u32> {
        &self.sizes
    }

    pub fn blocks(&self) -> &Vec<Block> {
        &self.blocks
    }

    /// A node that is in no block is a block by itself.
    pub fn name_for(&self, node: &NodeName) -> BlockName {
        self.place_of(node).map_or_else(|| node.into(), |place| self.blocks[place].name.clone())
    }

    pub fn place_of(&self, node: &NodeName) -> Option<usize> {
        self.place_of.get(node).copied()
    }

    /// The size that a block counts as. Without sizes, Slurm takes that of the first block with any nodes.
    pub fn base(&self) -> usize {
        let first = || self.blocks.iter().map(|block| block.nodes.len()).find(|size| *size > 0);
        self.sizes.first().map(|size| *size as usize).or_else(first).unwrap_or(1).max(1)
    }

    /// How many blocks each level of aggregate has, from 1 upwards. Leaving the sizes out turns five levels on.
    pub fn widths(&self) -> Vec<usize> {
        let given: BTreeSet<usize> = self.sizes.iter().map(|size| (*size as usize / self.base()).max(1)).collect();
        if given.is_empty() { vec![1, 2, 4, 8, 16] } else { given.into_iter().collect() }
    }
}

impl Tree {
    /// The most levels that a tree may have.
    pub const MAX_LEVELS: usize = 16;

    /// Each switch's children, by their places in the list.
    pub fn children(&self) -> Vec<Vec<usize>> {
        let places: BTreeMap<_, _> = self.switches.iter().enumerate().map(|(i, switch)| (&switch.name, i)).collect();
        let children = |switch: &Switch| switch.switches.iter().filter_map(|name| places.get(name).copied()).collect();
        self.switches.iter().map(children).collect()
    }

    /// Each switch's height above the leaves; `None` in or above a cycle, or above too many levels.
    pub fn levels(&self) -> Vec<Option<usize>> {
        let (children, mut levels) = (self.children(), vec![None; self.switches.len()]);
        for level in 0..Self::MAX_LEVELS {
            for i in 0..levels.len() {
                if levels[i].is_none()
                    && children[i].iter().all(|child| levels[*child].is_some_and(|below| below < level))
                {
                    levels[i] = Some(level);
                }
            }
        }
        levels
    }
}
