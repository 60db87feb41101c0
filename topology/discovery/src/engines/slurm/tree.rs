//! A tree topology: its switches in the order of their lines, and their names.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::names::{comment, distinct, legal, likeness, numbered};
use crate::Instance;

/// How many switches that have gone keep their numbers.
const MAX_ABSENT: usize = 1_024;

#[derive(Default)]
pub struct Tree {
    pub switches: Vec<Switch>,
    /// The numbered names of switches that have gone, with their keys.
    pub absent: Vec<(String, String)>,
}

/// It has nodes or switches below it, never both.
#[derive(Default)]
pub struct Switch {
    pub name: String,
    /// Its id as a comment gives it, if that is not its name.
    pub key: Option<String>,
    /// The names from its root down to itself, joined by colons.
    pub path: String,
    pub switches: Vec<String>,
    pub nodes: Vec<String>,
}

#[derive(Default)]
struct Vertex<'a> {
    shown: &'a str,
    children: BTreeSet<&'a str>,
    nodes: Vec<String>,
}

type Vertices<'a> = BTreeMap<&'a str, Vertex<'a>>;

/// `switch.2.` of `switch.2.7`. A provider gives such names by counting, so they shift when a switch comes or goes.
fn series(name: &str) -> Option<&str> {
    let (series, number) = numbered(name);
    let tier = series.strip_prefix("switch.")?.strip_suffix('.')?;
    number.and(tier.parse::<u8>().ok()).map(|_| series).filter(|_| legal(name) == name)
}

impl Tree {
    /// `known` has the last output's names, each with its key.
    pub fn new(instances: &[&Instance], display_names: bool, known: &[(&str, &str)]) -> Tree {
        let (mut vertices, mut roots, mut unplaced) = (Vertices::new(), BTreeSet::new(), Vec::new());
        for Instance { node, tiers, .. } in instances {
            for (level, tier) in tiers.iter().enumerate() {
                let shown = tier.name.as_ref().filter(|_| display_names).unwrap_or(&tier.id);
                let vertex = vertices.entry(&tier.id).or_insert_with(|| Vertex { shown, ..Vertex::default() });
                match level {
                    0 => vertex.nodes.push(node.clone()),
                    _ => vertex.children.extend([tiers[level - 1].id.as_str()]),
                }
            }
            match tiers.last() {
                Some(root) => roots.extend([root.id.as_str()]),
                None => unplaced.push(node.clone()),
            }
        }

        let (mut tree, mut taken) = (Tree::default(), BTreeSet::new());
        let names = tree.name_all(&vertices, known, &mut taken);
        let mut waiting: VecDeque<_> = roots.into_iter().map(|root| (root, names[root].clone())).collect();
        while let Some((id, path)) = waiting.pop_front() {
            let Vertex { children, nodes, .. } = vertices.remove(id).expect("a switch has one parent");
            waiting.extend(children.iter().map(|child| (*child, format!("{path}:{}", names[child]))));
            let (name, switches) = (names[id].clone(), children.iter().map(|child| names[child].clone()).collect());
            let mut switch = Switch { key: (name != id).then(|| comment(id)), name, path, switches, nodes };
            // Slurm refuses a switch with both, so its nodes get a leaf of their own.
            let leaf = (!switch.nodes.is_empty() && !children.is_empty()).then(|| {
                let name = claim(&format!("{}-nodes", switch.name), id, &mut taken);
                switch.switches.push(name.clone());
                let (path, nodes) = (format!("{}:{name}", switch.path), std::mem::take(&mut switch.nodes));
                Switch { name, path, nodes, ..Switch::default() }
            });
            tree.switches.extend([switch].into_iter().chain(leaf));
        }
        if !unplaced.is_empty() {
            let name = claim("no-topology", "", &mut taken);
            tree.switches.push(Switch { path: name.clone(), name, nodes: unplaced, ..Switch::default() });
        }
        tree
    }

    fn name_all<'a>(
        &mut self,
        vertices: &Vertices<'a>,
        known: &[(&str, &str)],
        taken: &mut BTreeSet<String>,
    ) -> BTreeMap<&'a str, String> {
        let ids: BTreeMap<String, &str> = vertices.keys().map(|id| (comment(id), *id)).collect();
        let mut names = BTreeMap::new();
        for &(name, key) in known {
            let Some(&id) = ids.get(key).filter(|id| !names.contains_key(*id)) else { continue };
            let shown = vertices[id].shown;
            let is_counted = shown != id && series(name).is_some() && series(name) == series(shown);
            if is_counted || name == legal(shown) || name == likeness(shown, id) {
                names.insert(id, distinct(name.into(), taken));
            }
        }
        let counted: BTreeSet<_> =
            vertices.iter().filter(|(id, vertex)| vertex.shown != **id).map(|(_, v)| series(v.shown)).collect();
        let absent = known.iter().filter(|(_, key)| !ids.contains_key(*key));
        let absent = absent.filter(|(name, _)| series(name).is_some() && counted.contains(&series(name)));
        self.absent = absent.take(MAX_ABSENT).map(|(name, key)| (name.to_string(), key.to_string())).collect();
        taken.extend(self.absent.iter().map(|(name, _)| name.clone()));

        // A switch that goes by its id has the first claim to that name.
        let mut unnamed: Vec<_> = vertices.iter().filter(|(id, _)| !names.contains_key(*id)).collect();
        unnamed.sort_by_key(|(id, vertex)| vertex.shown != **id);
        let mut next_numbers = BTreeMap::new();
        for (id, Vertex { shown, .. }) in unnamed {
            let name = match series(shown).filter(|_| shown != id && taken.contains(*shown)) {
                Some(series) => {
                    let mut free = next_numbers.entry(series).or_insert(1u64..).map(|n| format!("{series}{n}"));
                    free.find(|name| taken.insert(name.clone())).expect("the numbers do not end")
                }
                None => claim(shown, id, taken),
            };
            names.insert(id, name);
        }
        names
    }
}

/// A legal name like `wanted` that no other switch has.
fn claim(wanted: &str, id: &str, taken: &mut BTreeSet<String>) -> String {
    let name = Some(legal(wanted)).filter(|name| !taken.contains(name));
    distinct(name.unwrap_or_else(|| likeness(wanted, id)), taken)
}
