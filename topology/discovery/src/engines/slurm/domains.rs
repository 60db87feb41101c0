//! The NVLink domains that blocks are made from: their parts, their order, and the sizes that they suggest.

use std::collections::{BTreeMap, BTreeSet};

use super::blocks::Slot;
use super::names::{comment, distinct};
use crate::Instance;

/// Slurm takes sizes up to the first times two to this power.
pub const MAX_DOUBLINGS: u32 = 15;

pub struct Domain<'a> {
    pub name: &'a str,
    pub parts: Vec<Part<'a>>,
}

/// A sub-domain, or the nodes of a domain that are in none. No block spans two.
pub struct Part<'a> {
    /// No other part has it. Sub-domains' names may repeat from domain to domain, so it has both.
    pub key: String,
    pub nodes: Vec<&'a str>,
    first: Position<'a>,
}

/// Where a walk of the tree meets a node: whether it never does, the switches from the root down, and the node's id.
type Position<'a> = (bool, Vec<&'a str>, Option<&'a str>);

impl Domain<'_> {
    pub fn size(&self) -> usize {
        self.parts.iter().map(|part| part.nodes.len()).sum()
    }
}

impl Part<'_> {
    /// A nameless block for some of its nodes.
    pub fn slot(&self, nodes: &[&str]) -> Slot {
        Slot { key: Some(self.key.clone()), nodes: nodes.iter().map(ToString::to_string).collect(), ..Slot::default() }
    }
}

/// Domains and parts by name. Below one leaf the fabric's order is that of the instances' ids if `by_id`, else none.
pub fn gather<'a>(instances: &[&'a Instance], by_id: bool) -> Vec<Domain<'a>> {
    let mut found = BTreeMap::<&str, BTreeMap<&str, Vec<&Instance>>>::new();
    for instance in instances {
        let Some(domain) = &instance.domain else { continue };
        let part = instance.sub_domain.as_ref().unwrap_or(domain);
        found.entry(domain).or_default().entry(part).or_default().push(instance);
    }
    let position = |Instance { id, tiers, .. }: &'a Instance| -> Position {
        let switches = tiers.iter().rev().map(|tier| tier.id.as_str()).collect();
        (tiers.is_empty(), switches, (by_id && !tiers.is_empty()).then_some(id))
    };
    let mut keys = BTreeSet::new();
    let mut part = |domain: &str, name: &str, members: Vec<&'a Instance>| Part {
        key: distinct(if name == domain { comment(name) } else { comment(&format!("{name} in {domain}")) }, &mut keys),
        nodes: members.iter().map(|instance| instance.node.as_str()).collect(),
        first: members.into_iter().map(position).min().unwrap_or_default(),
    };
    let domains = found.into_iter().map(|(domain, parts)| Domain {
        name: domain,
        parts: parts.into_iter().map(|(name, members)| part(domain, name, members)).collect(),
    });
    domains.collect()
}

/// Puts neighbours next to each other. Ties stay in the order of their names.
pub fn follow_fabric(domains: &mut [Domain]) {
    domains.iter_mut().for_each(|domain| domain.parts.sort_by(|a, b| a.first.cmp(&b.first)));
    domains.sort_by(|a, b| a.parts[0].first.cmp(&b.parts[0].first));
}

/// The sizes to use if none are given. Empty if there are no domains.
pub fn sizes(domains: &[Domain], has_sub_domains: bool) -> Vec<usize> {
    let mut counts = BTreeMap::<usize, usize>::new();
    domains.iter().flat_map(|domain| &domain.parts).for_each(|part| *counts.entry(part.nodes.len()).or_default() += 1);
    // Of equals this finds the last, which is the largest.
    let base = counts.into_iter().max_by_key(|(_, count)| if has_sub_domains { 0 } else { *count });
    let Some((base, _)) = base else { return Vec::new() };
    let doublings: BTreeSet<u32> = if has_sub_domains {
        let widest = domains.iter().map(|domain| domain.size().div_ceil(base)).max().unwrap_or(1);
        [0, widest.next_power_of_two().ilog2().min(MAX_DOUBLINGS)].into()
    } else {
        (0..=domains.len().ilog2().min(MAX_DOUBLINGS)).collect()
    };
    doublings.into_iter().map(|doublings| base << doublings).collect()
}
