//! `topology.yaml`: a list of named topologies.

use super::Place;
use super::build::{At, BlockLine, Builder, SwitchLine};
use super::yaml_tree::{self, Node, Value};
use crate::{Error, Layout, Topology};

pub fn read(file: &Place, text: &str, builder: &mut Builder) -> Result<(), Error> {
    yaml_tree::parse(file, text)?.iter().flat_map(Node::items).try_for_each(|entry| topology(entry, builder))
}

/// The values of these keys, in their order. A key with nothing after it counts as absent.
fn fields<'a, const N: usize>(
    node: &'a Node,
    what: &str,
    keys: [&str; N],
    builder: &mut Builder,
) -> Result<[Option<&'a Node>; N], Error> {
    let Value::Map(items) = &*node.value else {
        return Err(node.place.error(format!("{what} must be a mapping with the keys {}", keys.join(", "))));
    };
    let mut found = [None; N];
    for [key, value] in items.as_chunks().0 {
        let (place, written) = key.text("a key")?;
        let folded = written.to_lowercase().replace('-', "_");
        let Some(i) = keys.iter().position(|key| *key == folded) else {
            return Err(place.error(format!(
                "unknown key {written}, which Slurm would drop in silence; {what} takes {}",
                keys.join(", ")
            )));
        };
        if written != folded {
            builder.warn(&place, format!("{written} is read as {folded}, though Slurm would drop it in silence"));
        }
        if found[i].replace(value).is_some() {
            return Err(place.error(format!("{folded} is given twice")));
        }
    }
    Ok(found.map(|value| value.filter(|value| !matches!(*value.value, Value::Null))))
}

fn name(value: Option<&Node>, key: &str, parent: &Node) -> Result<At<String>, Error> {
    value.ok_or_else(|| parent.place.error(format!("this entry has no `{key}: NAME`")))?.text(key)
}

/// A hostlist, or a YAML list of them.
fn hostlist(value: Option<&Node>, key: &str) -> Result<Option<At<String>>, Error> {
    let Some(value) = value else { return Ok(None) };
    let lists = value.items().iter().map(|item| Ok(item.text(key)?.1)).collect::<Result<Vec<_>, Error>>()?;
    Ok(Some((value.place.clone(), lists.join(","))))
}

fn items(value: Option<&Node>) -> &[Node] {
    value.map_or(&[], Node::items)
}

fn topology(entry: &Node, builder: &mut Builder) -> Result<(), Error> {
    let keys = ["topology", "cluster_default", "block", "tree", "flat", "ring", "torus3d"];
    let [name, default, block, tree, flat, ring, torus] = fields(entry, "a topology", keys, builder)?;
    let name = name.map_or(Ok("default".to_owned()), |name| name.text("topology").map(|(_, name)| name))?;
    let default = default.map_or(Ok(false), |default| default.flag("cluster_default"))?;
    let flat = match flat {
        // It orders ranks by name, which a flat topology here always does.
        Some(flat) if matches!(*flat.value, Value::Map(_)) => {
            fields(flat, "flat", ["alpha_step_rank"], builder).map(|_| true)?
        }
        Some(flat) => flat.flag("flat")?,
        None => false,
    };
    let layout = match (block, tree, flat, ring, torus) {
        (Some(block), None, false, None, None) => blocks(block, builder)?,
        (None, Some(tree), false, None, None) => switches(tree, builder)?,
        (None, None, true, None, None) => Layout::Flat(()),
        (None, None, false, Some(_), None) | (None, None, false, None, Some(_)) => {
            builder.unsupported(&entry.place, if ring.is_some() { "ring" } else { "torus" }, &name, default);
            return Ok(());
        }
        _ => return Err(entry.place.error(format!("topology {name} must have exactly one of block, tree and flat"))),
    };
    builder.add(&entry.place, Topology { name, default, layout })
}

fn blocks(node: &Node, builder: &mut Builder) -> Result<Layout, Error> {
    let [sizes, blocks] = fields(node, "a block topology", ["block_sizes", "blocks"], builder)?;
    let mut numbers = Vec::new();
    for item in items(sizes) {
        let (place, text) = item.text("a block size")?;
        numbers.extend(text.split(',').map(|size| (place.clone(), size.to_owned())));
    }
    let lines = items(blocks).iter().map(|entry| {
        let [block, nodes] = fields(entry, "a block", ["block", "nodes"], builder)?;
        Ok(BlockLine { name: name(block, "block", entry)?, nodes: hostlist(nodes, "nodes")? })
    });
    let lines = lines.collect::<Result<_, Error>>()?;
    builder.blocks(&node.place, numbers, lines)
}

fn switches(node: &Node, builder: &mut Builder) -> Result<Layout, Error> {
    let [switches] = fields(node, "a tree", ["switches"], builder)?;
    let lines = items(switches).iter().map(|entry| {
        let [switch, nodes, children] = fields(entry, "a switch", ["switch", "nodes", "children"], builder)?;
        Ok(SwitchLine {
            name: name(switch, "switch", entry)?,
            nodes: hostlist(nodes, "nodes")?,
            switches: hostlist(children, "children")?,
        })
    });
    let lines = lines.collect::<Result<_, Error>>()?;
    builder.tree(&node.place, lines)
}
