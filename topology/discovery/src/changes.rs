//! What differs between two versions of the model.

use std::collections::BTreeMap;

use rackem_text::count;
use serde::Serialize;

use crate::{Instance, Model};

/// One thing that happened to some nodes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Change {
    /// `added`, `removed`, `domain`, `switches`, `instance` or `labels`.
    pub change: &'static str,
    pub nodes: Vec<String>,
    pub from: Option<String>,
    pub to: Option<String>,
}

fn domain(instance: &Instance) -> Option<String> {
    let part = instance.sub_domain.as_ref().map(|part| format!(" ({part})")).unwrap_or_default();
    instance.domain.as_ref().map(|domain| format!("{domain}{part}"))
}

fn switches(instance: &Instance) -> Option<String> {
    let ids = Vec::from_iter(instance.tiers.iter().map(|tier| match &tier.name {
        Some(name) => format!("{} ({name})", tier.id),
        None => tier.id.clone(),
    }));
    (!ids.is_empty()).then(|| ids.join(" < "))
}

fn place(instance: &Instance) -> Option<String> {
    [domain(instance), switches(instance)]
        .into_iter()
        .flatten()
        .reduce(|domain, switches| format!("{domain}, {switches}"))
}

fn identity(Instance { id, region, .. }: &Instance) -> Option<String> {
    Some(region.as_ref().map_or_else(|| id.clone(), |region| format!("{id} in {region}")))
}

/// The labels and annotations of `one` that `other` does not have alike.
fn own_labels(one: &Instance, other: &Instance) -> Option<String> {
    let maps = [(&one.labels, &other.labels), (&one.annotations, &other.annotations)];
    let own =
        maps.into_iter().flat_map(|(own, others)| own.iter().filter(|(key, value)| others.get(*key) != Some(value)));
    own.map(|(key, value)| format!("{key}={value}")).reduce(|all, next| format!("{all}, {next}"))
}

/// Nodes to which the same happened share an entry.
pub fn changes(old: &Model, new: &Model) -> Vec<Change> {
    let mut grouped = BTreeMap::<_, Vec<String>>::new();
    let mut note = |node: &str, change, from, to| grouped.entry((change, from, to)).or_default().push(node.into());
    let mut earlier: BTreeMap<&str, &Instance> = old.instances().iter().map(|one| (one.node.as_str(), one)).collect();
    for now in new.instances() {
        match earlier.remove(now.node.as_str()) {
            None => note(&now.node, "added", None, place(now)),
            Some(was) if was == now => {}
            Some(was) => {
                let aspects = [
                    ("domain", domain(was), domain(now)),
                    ("switches", switches(was), switches(now)),
                    ("instance", identity(was), identity(now)),
                    ("labels", own_labels(was, now), own_labels(now, was)),
                ];
                aspects
                    .into_iter()
                    .filter(|(_, from, to)| from != to)
                    .for_each(|(what, from, to)| note(&now.node, what, from, to));
            }
        }
    }
    for gone in old.instances().iter().filter(|one| earlier.contains_key(one.node.as_str())) {
        note(&gone.node, "removed", place(gone), None);
    }
    grouped.into_iter().map(|((change, from, to), nodes)| Change { change, nodes, from, to }).collect()
}

/// In one line: `18 nodes added, 1 node with another domain`.
pub fn summary(changes: &[Change]) -> String {
    let kinds = changes.chunk_by(|a, b| a.change == b.change).map(|alike| {
        let nodes = count(alike.iter().map(|change| change.nodes.len()).sum::<usize>(), "node");
        match alike[0].change {
            done @ ("added" | "removed") => format!("{nodes} {done}"),
            several @ ("switches" | "labels") => format!("{nodes} with other {several}"),
            one => format!("{nodes} with another {one}"),
        }
    });
    Vec::from_iter(kinds).join(", ")
}
