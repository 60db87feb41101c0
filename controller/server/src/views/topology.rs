//! The cluster's blocks and switches, as hostlists and topology files name them.

use rackem_state::{NodeName, State};
use rackem_topology::{Block, Blocks, Layout, Topologies, Topology, Tree};

/// The blocks that nodes are in and the switches that were discovered, as topologies that could be applied.
pub fn reported(state: &State) -> Topologies {
    let blocks: Vec<_> =
        state.blocks().map(|(name, nodes)| Block { name: name.clone(), nodes: nodes.cloned().collect() }).collect();
    let layout = match blocks.is_empty() {
        true => Layout::Flat(()),
        false => Layout::Blocks(Blocks::new(vec![state.largest_block(None) as u32], blocks)),
    };
    let switches =
        |tree: &Tree| Topology { name: "switches".into(), default: false, layout: Layout::Tree(tree.clone()) };
    let blocks = Topology { name: "default".into(), default: true, layout };
    Topologies { list: [blocks].into_iter().chain(state.tree().map(switches)).collect() }
}

/// The nodes of a hostlist, which may name the cluster's blocks and switches.
pub fn hosts(state: &State, list: &str) -> Result<Vec<NodeName>, String> {
    let needs_reported = list.contains('{') && state.topologies().list.is_empty();
    let nodes = if needs_reported { reported(state).resolve(list) } else { state.topologies().resolve(list) };
    Ok(nodes.map_err(|error| error.0)?.into_iter().collect())
}
