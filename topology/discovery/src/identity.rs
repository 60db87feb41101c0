//! The one map from instances to node names, which lets every provider work with every engine.

use std::collections::BTreeMap;

use crate::Instance;

/// A node that an engine wants to know about.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
pub struct Member {
    pub node: String,
    /// Its cloud's id for it. Without one, it is found by name.
    pub instance: Option<String>,
    /// For Google Cloud, the zone.
    pub region: Option<String>,
}

impl Member {
    pub fn named(node: impl Into<String>) -> Member {
        Member { node: node.into(), ..Member::default() }
    }

    pub(crate) fn of(Instance { id, node, region, .. }: &Instance) -> Member {
        Member { node: node.clone(), instance: (id != node).then(|| id.clone()), region: region.clone() }
    }

    pub fn id(&self) -> &str {
        self.instance.as_deref().unwrap_or(&self.node)
    }
}

/// Finds a member's instance: by id, else by name in any letter case, else by the name's first label.
pub(crate) struct Directory<'a> {
    by_id: BTreeMap<&'a str, &'a Instance>,
    /// `None` if several share the key.
    by_name: BTreeMap<String, Option<&'a Instance>>,
    by_short_name: BTreeMap<String, Option<&'a Instance>>,
    /// How many members have each short name.
    claims: BTreeMap<String, usize>,
}

fn name_of(instance: &Instance) -> &str {
    if instance.node.is_empty() { &instance.id } else { &instance.node }
}

fn short(name: &str) -> String {
    name.split('.').next().unwrap_or_default().to_lowercase()
}

impl<'a> Directory<'a> {
    pub fn new(found: &'a [Instance], members: &[Member]) -> Directory<'a> {
        let index = |key: fn(&str) -> String| {
            let mut index = BTreeMap::new();
            for instance in found {
                index.entry(key(name_of(instance))).and_modify(|only| *only = None).or_insert(Some(instance));
            }
            index
        };
        let mut claims = BTreeMap::new();
        members.iter().for_each(|member| *claims.entry(short(&member.node)).or_default() += 1);
        let by_id = found.iter().map(|instance| (instance.id.as_str(), instance)).collect();
        Directory { by_id, by_name: index(str::to_lowercase), by_short_name: index(short), claims }
    }

    pub fn find(&self, member: &Member) -> Option<&'a Instance> {
        let by_name = |name: &str| *self.by_name.get(&name.to_lowercase())?;
        // `n1` may be `n1.example.org`, but `n1.east` is not `n1.west`.
        let by_short_name = || {
            let key = short(&member.node);
            let instance = (*self.by_short_name.get(&key)?)?;
            let one_is_short = !member.node.contains('.') || !name_of(instance).contains('.');
            (one_is_short && self.claims.get(&key) == Some(&1)).then_some(instance)
        };
        let by_id = self.by_id.get(member.id()).copied();
        by_id.or_else(|| by_name(member.id())).or_else(|| by_name(&member.node)).or_else(by_short_name)
    }
}

/// One instance for each member, under the member's name. With no members, all that were found, under their own.
pub(crate) fn join(found: &[Instance], members: &[Member]) -> Vec<Instance> {
    let named = |instance: &Instance, node: &str| {
        let id = if instance.id.is_empty() { node } else { &instance.id };
        Instance { id: id.into(), node: node.into(), ..instance.clone() }
    };
    if members.is_empty() {
        return found.iter().map(|instance| named(instance, name_of(instance))).collect();
    }
    let (directory, unknown) = (Directory::new(found, members), Instance::default());
    let of = |member: &Member| {
        let mut instance = named(directory.find(member).unwrap_or(&unknown), &member.node);
        instance.id = member.instance.clone().unwrap_or(instance.id);
        instance.region = instance.region.or_else(|| member.region.clone());
        instance
    };
    members.iter().map(of).collect()
}
