//! `scontrol show topology`.

use std::collections::BTreeSet;

use rackem_topology::{Layout, NodeName, Topologies, hostlist};

use super::choose;
use crate::{client, nodes};
use rackem_console::exit::{Exit, Outcome};

pub async fn lines(words: &[String]) -> Outcome<Vec<String>> {
    let (mut name, mut unit, mut among) = (None, None, None);
    for word in words {
        match word.split_once('=') {
            None => name = Some(word.as_str()),
            Some((key, value)) => match choose(Some(&key.into()), "node unit block switch")? {
                "node" => among = Some(hostlist::nodes(value).map_err(Exit::bad_input)?),
                _ => unit = Some(value),
            },
        }
    }
    let topologies = nodes::topologies(&client(None)?).await?;
    let chosen = rackem_console::named::topology(&topologies, name)?;
    let mut lines = Vec::new();
    let mut add = |name: &str, nodes: BTreeSet<&NodeName>, before: String, after: String| {
        if unit.is_none_or(|unit| unit == name) && among.iter().flatten().all(|node| nodes.contains(node)) {
            let nodes = if nodes.is_empty() { String::new() } else { format!(" Nodes={}", hostlist::compress(nodes)) };
            lines.push(format!("{before}{nodes}{after}"));
        }
    };
    match &chosen.layout {
        Layout::Blocks(all) => {
            let (blocks, mut index) = (all.blocks(), 0);
            for width in all.widths() {
                // Slurm leaves out a run that is the same as one of the level below.
                for run in blocks.chunks(width).filter(|run| run.len() > width / 2) {
                    let name = hostlist::compress(run.iter().map(|block| &block.name));
                    let key = if width == 1 { "BlockName" } else { "AggregatedBlock" };
                    let nodes = run.iter().flat_map(|block| &block.nodes).collect();
                    add(
                        &name,
                        nodes,
                        format!("{key}={name} BlockIndex={index}"),
                        format!(" BlockSize={}", width * all.base()),
                    );
                    index += 1;
                }
            }
        }
        Layout::Tree(tree) => {
            let alone = Topologies { list: vec![chosen.clone()] };
            for (switch, level) in tree.switches.iter().zip(tree.levels()) {
                let nodes = alone.resolve(&format!("switch{{{}}}", switch.name)).map_err(anyhow::Error::from)?;
                let below = (!switch.switches.is_empty())
                    .then(|| format!(" Switches={}", hostlist::compress(&switch.switches)));
                let before = format!("SwitchName={} Level={} LinkSpeed=1", switch.name, level.unwrap_or(0));
                add(switch.name.as_str(), nodes.iter().collect(), before, below.unwrap_or_default());
            }
        }
        Layout::Flat(()) => {}
    }
    match lines.is_empty() && (unit.is_some() || among.is_some()) {
        true => Err(Exit::bad_input(format!("the topology {} has no such block or switch", chosen.name))),
        false => Ok(lines),
    }
}
