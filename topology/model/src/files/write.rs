//! Writes topologies in forms that both Slurm and [`super::parse`] read.

use crate::hostlist::compress;
use crate::{Error, Layout, Topology};

/// Quoted unless YAML could only take it for this text.
pub fn scalar(text: &str) -> String {
    let plain = text.starts_with(|c: char| c.is_ascii_alphabetic())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-,[]/".contains(c))
        && !["true", "false", "yes", "no", "y", "n", "on", "off", "null"].contains(&text.to_ascii_lowercase().as_str());
    if plain { text.to_owned() } else { format!("'{}'", text.replace('\'', "''")) }
}

fn sizes(sizes: &[u32], separator: &str) -> String {
    sizes.iter().map(u32::to_string).collect::<Vec<_>>().join(separator)
}

/// `before`, then the value, unless that is empty.
fn unless_empty(before: &str, value: String, show: fn(&str) -> String) -> String {
    if value.is_empty() { value } else { format!("{before}{}", show(&value)) }
}

pub fn to_yaml<'a>(topologies: impl IntoIterator<Item = &'a Topology>) -> String {
    let mut lines = Vec::new();
    for Topology { name, default, layout } in topologies {
        lines.push(format!("- topology: {}\n  cluster_default: {default}", scalar(name)));
        match layout {
            Layout::Flat(()) => lines.push("  flat: true".into()),
            Layout::Blocks(blocks) => {
                let sizes =
                    unless_empty("\n    block_sizes: ", sizes(blocks.sizes(), ", "), |list| format!("[{list}]"));
                lines.push(format!("  block:{sizes}\n    blocks:"));
                lines.extend(blocks.blocks().iter().map(|block| {
                    format!(
                        "      - block: {}{}",
                        scalar(block.name.as_str()),
                        unless_empty("\n        nodes: ", compress(&block.nodes), scalar)
                    )
                }));
            }
            Layout::Tree(tree) => {
                lines.push("  tree:\n    switches:".into());
                lines.extend(tree.switches.iter().map(|switch| {
                    let nodes = unless_empty("\n        nodes: ", compress(&switch.nodes), scalar);
                    let children = unless_empty("\n        children: ", compress(&switch.switches), scalar);
                    format!("      - switch: {}{nodes}{children}", scalar(switch.name.as_str()))
                }));
            }
        }
    }
    lines.into_iter().map(|line| line + "\n").collect()
}

pub fn to_conf(topology: &Topology) -> Result<String, Error> {
    let pair = |key, value| unless_empty(key, value, str::to_owned);
    let lines: Vec<String> = match &topology.layout {
        Layout::Flat(()) => {
            return Err(Error(format!("topology {} is flat, which a topology.conf cannot say", topology.name)));
        }
        Layout::Blocks(blocks) => {
            let lines = blocks
                .blocks()
                .iter()
                .map(|block| format!("BlockName={}{}", block.name, pair(" Nodes=", compress(&block.nodes))));
            lines.chain([pair("BlockSizes=", sizes(blocks.sizes(), ","))]).filter(|line| !line.is_empty()).collect()
        }
        Layout::Tree(tree) => (tree.switches.iter())
            .map(|switch| {
                format!(
                    "SwitchName={}{}{}",
                    switch.name,
                    pair(" Nodes=", compress(&switch.nodes)),
                    pair(" Switches=", compress(&switch.switches))
                )
            })
            .collect(),
    };
    Ok(lines.into_iter().map(|line| line + "\n").collect())
}
