//! Hostlists that name parts of a topology, as Slurm's controller takes them: `block{r1}`,
//! `blockwith{r1t01}`, `switch{leaf1}` and `switchwith{r1t01}`.

use std::collections::BTreeSet;

use rackem_text::excerpt;

use crate::{Error, NodeName, Topologies, Tree, hostlist};

const MAX_GROUPS: usize = 256;

impl Topologies {
    /// The nodes of a hostlist that may name blocks and switches, sorted and without repeats.
    pub fn resolve(&self, list: &str) -> Result<BTreeSet<NodeName>, Error> {
        let (mut plain, mut rest, mut nodes) = (String::new(), list, BTreeSet::new());
        let mut done = BTreeSet::new();
        while let Some((before, after)) = rest.split_once('{') {
            let unclosed = || Error(format!("bad hostlist {:?}: a {{ is not closed", excerpt(list, 60)));
            let (name, after) = after.split_once('}').ok_or_else(unclosed)?;
            let kind = before.rsplit(|c: char| c == ',' || c.is_whitespace()).next().unwrap_or(before);
            if done.len() >= MAX_GROUPS {
                return Err(Error(format!("a hostlist can name at most {MAX_GROUPS} blocks and switches")));
            }
            if done.insert((kind, name)) {
                nodes.extend(self.group(kind, name)?.into_iter().cloned());
            }
            plain += &before[..before.len() - kind.len()];
            plain.push(',');
            rest = after;
        }
        nodes.extend(hostlist::nodes(&(plain + rest))?);
        Ok(nodes)
    }

    fn group(&self, kind: &str, name: &str) -> Result<Vec<&NodeName>, Error> {
        let has = |nodes: &[NodeName]| nodes.iter().any(|node| node.as_str() == name);
        let mut blocks = self.blocks().into_iter().flat_map(|blocks| blocks.blocks());
        let switch = |chosen: &dyn Fn(&crate::Switch) -> bool| {
            let tree = self.tree()?;
            Some(tree.nodes_below(tree.switches.iter().position(chosen)?))
        };
        let found = match kind.to_ascii_lowercase().as_str() {
            "block" => blocks.find(|block| block.name.as_str() == name).map(|block| block.nodes.iter().collect()),
            "blockwith" => blocks.find(|block| has(&block.nodes)).map(|block| block.nodes.iter().collect()),
            "switch" => switch(&|switch| switch.name.as_str() == name),
            "switchwith" => switch(&|switch| has(&switch.nodes)),
            _ => return Err(Error("before { a hostlist takes block, blockwith, switch or switchwith".into())),
        };
        found.ok_or_else(|| Error(format!("the topology has no {}{{{}}}", excerpt(kind, 20), excerpt(name, 80))))
    }
}

impl Tree {
    fn nodes_below(&self, top: usize) -> Vec<&NodeName> {
        let (children, mut seen, mut waiting) = (self.children(), BTreeSet::from([top]), vec![top]);
        while let Some(switch) = waiting.pop() {
            waiting.extend(children[switch].iter().filter(|child| seen.insert(**child)));
        }
        seen.into_iter().flat_map(|switch| &self.switches[switch].nodes).collect()
    }
}
