//! The checks that both formats share, made while each part still has its place in the file.

use std::collections::{BTreeMap, BTreeSet};

use super::{Parsed, Place};
use crate::{
    Block, BlockName, Blocks, Error, Layout, NodeName, Switch, SwitchName, Topologies, Topology, Tree, hostlist,
};

const MAX_TOPOLOGIES: usize = 64;
const MAX_WARNINGS: usize = 50;
/// Over all of a file's hostlists.
const MAX_NAMES: usize = 2 * hostlist::MAX_NAMES;
/// Slurm's limit on a size, as a multiple of the base.
const MAX_WIDTH: u32 = 1 << 15;

/// A value, and where it was written.
pub type At<T> = (Place, T);

pub struct BlockLine {
    pub name: At<String>,
    pub nodes: Option<At<String>>,
}

pub struct SwitchLine {
    pub name: At<String>,
    pub nodes: Option<At<String>>,
    pub switches: Option<At<String>>,
}

#[derive(Default)]
pub struct Builder {
    list: Vec<Topology>,
    warnings: Vec<String>,
    /// Ring and torus entries: the message for each, and whether it is marked as the default.
    unsupported: Vec<(Error, bool)>,
    starts_unsupported: bool,
    names: usize,
}

impl Builder {
    pub fn warn(&mut self, place: &Place, cause: impl std::fmt::Display) {
        if self.warnings.len() < MAX_WARNINGS {
            self.warnings.push(place.error(cause).0);
        }
    }

    pub fn unsupported(&mut self, place: &Place, kind: &str, name: &str, default: bool) {
        self.starts_unsupported |= self.list.is_empty();
        let cause = format!("topology {name} is a {kind}, which rackem does not support; it has block, tree and flat");
        self.unsupported.push((place.error(cause), default && !self.list.iter().any(|topology| topology.default)));
    }

    pub fn add(&mut self, place: &Place, mut topology: Topology) -> Result<(), Error> {
        if topology.name.is_empty()
            || topology.name.len() > 253
            || topology.name.contains(|c| !(' '..='~').contains(&c))
        {
            return Err(place.error("a topology's name has 1 to 253 printable ASCII characters"));
        }
        if self.list.len() >= MAX_TOPOLOGIES {
            return Err(place.error(format!("a file can have at most {MAX_TOPOLOGIES} topologies")));
        }
        if self.list.iter().any(|earlier| earlier.name == topology.name) {
            if topology.default && !self.list.iter().any(|earlier| earlier.default) {
                return Err(place.error(format!("the default topology repeats the name {}", topology.name)));
            }
            self.warn(place, format!("an earlier topology is named {} too, so this one is left out", topology.name));
            return Ok(());
        }
        if topology.default && self.list.iter().any(|earlier| earlier.default) {
            self.warn(place, format!("an earlier topology is the default, so {} is not", topology.name));
            topology.default = false;
        }
        self.list.push(topology);
        Ok(())
    }

    pub fn finish(mut self, file: &Place) -> Result<Parsed, Error> {
        let marked = self.list.iter().any(|topology| topology.default);
        for (i, (error, default)) in std::mem::take(&mut self.unsupported).into_iter().enumerate() {
            if default || (i == 0 && self.starts_unsupported && !marked) {
                return Err(error);
            }
            self.warnings.push(format!("{error}, so it is left out"));
        }
        self.list.first_mut().ok_or_else(|| file.error("it has no topology"))?.default |= !marked;
        Ok(Parsed { topologies: Topologies { list: self.list }, warnings: self.warnings })
    }

    /// Without repeats, which are warned about.
    fn hostlist<T: std::str::FromStr<Err = Error> + Ord + Clone + std::fmt::Display>(
        &mut self,
        list: &Option<At<String>>,
    ) -> Result<Vec<T>, Error> {
        let Some((place, text)) = list else { return Ok(Vec::new()) };
        let names = hostlist::expand(text).map_err(|error| place.error(error))?;
        self.names += names.len();
        if self.names > MAX_NAMES {
            return Err(place.error(format!("the file's hostlists stand for more than the limit of {MAX_NAMES} names")));
        }
        if text == "ALL" {
            self.warn(place, "ALL is not special here; it is a name like any other");
        }
        let (mut seen, mut unique) = (BTreeSet::new(), Vec::new());
        for name in names {
            let name: T = name.parse().map_err(|error| place.error(error))?;
            if seen.insert(name.clone()) {
                unique.push(name)
            } else {
                self.warn(place, format!("{name} is listed twice"))
            }
        }
        Ok(unique)
    }

    pub fn blocks(&mut self, place: &Place, sizes: Vec<At<String>>, lines: Vec<BlockLine>) -> Result<Layout, Error> {
        let mut numbers: Vec<u32> = Vec::new();
        for (place, text) in sizes {
            let size = text.trim().parse().ok().filter(|size| *size > 0);
            let size: u32 =
                size.ok_or_else(|| place.error(format!("the block size {text:?} is not a number above 0")))?;
            let base = numbers.first().copied().unwrap_or(size);
            if !size.is_multiple_of(base) || !(size / base).is_power_of_two() || size / base > MAX_WIDTH {
                return Err(
                    place.error(format!("the block size {size} is not the first size, {base}, times a power of two"))
                );
            }
            numbers.push(size);
        }

        let mut blocks: Vec<Block> = Vec::new();
        let (mut named, mut home) = (BTreeMap::<BlockName, Place>::new(), BTreeMap::<NodeName, usize>::new());
        for BlockLine { name: (place, name), nodes: list } in lines {
            let name: BlockName = name.parse().map_err(|error| place.error(error))?;
            if let Some(first) = named.insert(name.clone(), place.clone()) {
                return Err(place.error(format!("block {name} is defined already, at {first}")));
            }
            if name.as_str().contains('[') {
                self.warn(&place, format!("a block's name is not a hostlist, so this is one block named {name}"));
            }
            let nodes: Vec<NodeName> = self.hostlist(&list)?;
            if let Some((node, other)) =
                nodes.iter().find_map(|node| Some((node, &blocks[home.insert(node.clone(), blocks.len())?])))
            {
                let here = list.as_ref().map_or(&place, |(place, _)| place);
                return Err(here.error(format!(
                    "{node} is in block {name} and also in block {}, at {}",
                    other.name, named[&other.name]
                )));
            }
            blocks.push(Block { name, nodes });
        }
        if blocks.is_empty() || (home.is_empty() && numbers.is_empty()) {
            return Err(place.error("a block topology needs at least one block, and either some nodes or a block size"));
        }
        let blocks = Blocks::new(numbers, blocks);
        let largest = blocks.blocks().iter().map(|block| block.nodes.len()).max().unwrap_or(0);
        if blocks.sizes().is_empty() && blocks.base() < largest {
            let base = blocks.base();
            self.warn(place, format!("with no block sizes, every block counts as the first one's {base} nodes, though some have {largest}"));
        }
        Ok(Layout::Blocks(blocks))
    }

    pub fn tree(&mut self, place: &Place, lines: Vec<SwitchLine>) -> Result<Layout, Error> {
        let (mut tree, mut named) = (Tree::default(), BTreeMap::<SwitchName, Place>::new());
        for SwitchLine { name: (place, name), nodes, switches } in &lines {
            let name: SwitchName = name.parse().map_err(|error| place.error(error))?;
            if let Some(first) = named.insert(name.clone(), place.clone()) {
                return Err(place.error(format!("switch {name} is defined already, at {first}")));
            }
            let switch = Switch { name, nodes: self.hostlist(nodes)?, switches: self.hostlist(switches)? };
            if !switch.nodes.is_empty() && !switch.switches.is_empty() {
                return Err(place.error(format!("switch {} has both nodes and switches below it", switch.name)));
            }
            tree.switches.push(switch);
        }
        for (switch, line) in tree.switches.iter().zip(&lines) {
            if let Some((child, (place, _))) =
                switch.switches.iter().find(|child| !named.contains_key(child)).zip(line.switches.as_ref())
            {
                return Err(place.error(format!("switch {} has {child} below it, which is not defined", switch.name)));
            }
        }
        if let Some((switch, _)) = tree.switches.iter().zip(tree.levels()).find(|(_, level)| level.is_none()) {
            let cause =
                format!("switch {} has a cycle below it, or more than {} levels", switch.name, Tree::MAX_LEVELS);
            return Err(named[&switch.name].error(cause));
        }
        if tree.switches.is_empty() {
            return Err(place.error("a tree needs at least one switch"));
        }
        Ok(Layout::Tree(tree))
    }
}
