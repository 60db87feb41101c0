//! A block topology: its sizes, the order and padding of its domains, and its blocks' names.
//!
//! With several sizes, each domain is padded with empty blocks to the aggregate that would hold the largest, and the
//! list to a multiple of the last size, so that aggregates stay aligned with domains. Sub-domains are padded likewise.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use rackem_text::{count, excerpt};
use regex::Regex;

use super::domains::Domain;
use super::names::{legal, numbered};
use super::{domains, kept};
use crate::{Error, Instance, Result};

/// With the padding.
const MAX_BLOCKS: usize = 200_000;

/// What the parameters say about one block topology.
#[derive(Default)]
pub struct Rules {
    /// Empty if they are to be inferred.
    pub sizes: Vec<usize>,
    /// A pattern for a node's name, and the format that makes its block's name from the captures.
    pub naming: Option<(Regex, String)>,
}

pub struct Blocks {
    pub sizes: Vec<usize>,
    pub slots: Vec<Slot>,
    /// Whether empty blocks were added to keep the aggregates aligned.
    pub is_padded: bool,
    /// What a Slurm that takes no short blocks is told, if not `sizes`.
    pub lowered_sizes: Option<Vec<usize>>,
}

impl Blocks {
    /// Whether every block has at least the first size.
    pub fn have_no_gaps(&self) -> bool {
        self.slots.iter().all(|slot| slot.nodes.len() >= self.sizes[0])
    }
}

/// A block. Its place in the list decides its aggregates, so an empty one has its use.
#[derive(Debug, Clone, Default)]
pub struct Slot {
    pub name: String,
    /// The domain or sub-domain whose it is, as a comment gives it.
    pub key: Option<String>,
    pub nodes: Vec<String>,
    /// The nodes that it is kept for, which may come back under another domain id.
    pub had: Vec<String>,
    /// It is written only as a comment, since Slurm might not read it.
    pub is_withheld: bool,
}

/// How domains are cut and padded. Widths count blocks.
pub struct Shape {
    sizes: Vec<usize>,
    /// The most nodes in one block. Only given sizes cut a rack.
    pub cut: usize,
    /// Whether each domain fills an aggregate, and the list ends with a whole one.
    pub is_padded: bool,
    has_sub_domains: bool,
    largest_domain: usize,
}

impl Shape {
    /// The width of the smallest aggregate that could hold so many nodes.
    fn holding(&self, nodes: usize) -> usize {
        nodes.div_ceil(self.sizes[0]).next_power_of_two()
    }

    fn last_size(&self) -> usize {
        self.sizes[self.sizes.len() - 1]
    }

    /// What each of the domain's parts is padded to.
    pub fn part_width(&self, domain: &Domain) -> usize {
        let largest = domain.parts.iter().map(|part| part.nodes.len()).max().unwrap_or(0);
        let is_padded = self.has_sub_domains && largest <= self.last_size();
        if is_padded { largest.div_ceil(self.cut).next_power_of_two() } else { 1 }
    }

    pub fn domain_width(&self, domain: &Domain) -> usize {
        let part_width = self.part_width(domain);
        let used = domain.parts.iter().map(|part| part.nodes.len().div_ceil(self.cut).max(part_width)).sum();
        match (self.is_padded, self.has_sub_domains) {
            (false, _) => used,
            (true, false) => self.holding(self.largest_domain),
            (true, true) => {
                let usual = self.largest_domain.min(self.last_size());
                let mut widths = [usual].into_iter().chain(self.sizes[1..].to_vec()).map(|size| self.holding(size));
                widths.find(|width| *width >= used).unwrap_or(used.next_power_of_two())
            }
        }
    }

    /// The domain's blocks, without the padding after the last part.
    pub fn cut_up(&self, domain: &Domain) -> Vec<Slot> {
        let (mut slots, part_width) = (Vec::new(), self.part_width(domain));
        for part in &domain.parts {
            let end = slots.len() + part_width;
            slots.extend(part.nodes.chunks(self.cut).map(|nodes| part.slot(nodes)));
            slots.resize(end.max(slots.len()), Slot::default());
        }
        slots
    }

    pub fn pad_tail(&self, slots: &mut Vec<Slot>) -> Result<()> {
        let width = if self.is_padded { self.holding(self.last_size()) } else { 1 };
        pad(slots, slots.len().next_multiple_of(width))
    }
}

/// Adds empty blocks until there are `length`.
pub fn pad(slots: &mut Vec<Slot>, length: usize) -> Result<()> {
    if length > MAX_BLOCKS {
        return Err(Error::invalid(format!("these blockSizes need more than the limit of {MAX_BLOCKS} blocks")));
    }
    slots.resize(length.max(slots.len()), Slot::default());
    Ok(())
}

impl Rules {
    /// `None` if there are no domains, and were none.
    pub fn lay_out(
        &self,
        instances: &[&Instance],
        old: Option<Blocks>,
        is_yaml: bool,
        warnings: &mut Vec<String>,
    ) -> Result<Option<Blocks>> {
        let has_sub_domains = instances.iter().any(|instance| instance.sub_domain.is_some());
        let is_plain = self.sizes.is_empty() && !has_sub_domains;
        let mut domains = domains::gather(instances, is_plain);
        let wanted = if self.sizes.is_empty() { domains::sizes(&domains, has_sub_domains) } else { self.sizes.clone() };
        let old = old.filter(|old| {
            let fits = self.fits(old, &wanted);
            warnings.extend((!fits).then(|| "the block sizes have changed, so the blocks are laid out afresh".into()));
            fits
        });
        let sizes = match &old {
            Some(old) if self.sizes.is_empty() && !old.sizes.is_empty() => grown(&old.sizes, &wanted, &domains),
            _ => wanted,
        };
        if sizes.is_empty() || (domains.is_empty() && old.is_none()) {
            return Ok(None);
        }
        if is_plain || sizes.len() > 1 {
            domains::follow_fabric(&mut domains);
        }
        let shape = Shape {
            cut: self.sizes.first().copied().unwrap_or(usize::MAX),
            is_padded: sizes.len() > 1 && !is_plain,
            largest_domain: domains.iter().map(Domain::size).max().unwrap_or(0),
            has_sub_domains,
            sizes,
        };
        // Topograph's topology.conf numbers plain blocks by their domains' names, whatever their order.
        let numbers_follow_keys = is_plain && old.is_none() && !is_yaml;
        let mut slots = match old {
            Some(old) => kept::carry_over(old.slots, &domains, &shape, warnings)?,
            None => afresh(&domains, &shape)?,
        };
        self.name_by_nodes(&mut slots, warnings)?;
        number(&mut slots, if is_yaml { 1 } else { 3 }, numbers_follow_keys);
        Ok(Some(Blocks { sizes: shape.sizes, slots, is_padded: shape.is_padded, lowered_sizes: None }))
    }

    /// Whether blocks made for the old sizes can serve the `wanted` ones.
    fn fits(&self, old: &Blocks, wanted: &[usize]) -> bool {
        let Some((old_base, base)) = old.sizes.first().zip(wanted.first()) else { return true };
        if self.sizes.is_empty() {
            let mut keys = BTreeSet::new();
            let was_cut = !old.slots.iter().filter_map(|slot| slot.key.as_ref()).all(|key| keys.insert(key));
            return !was_cut || base <= old_base;
        }
        // With one size, nothing was padded or put in the fabric's order.
        base == old_base && (old.sizes.len() > 1 || wanted.len() == 1)
    }

    /// A block that gets no name of its own this way keeps the one that it had, or is numbered later.
    fn name_by_nodes(&self, slots: &mut [Slot], warnings: &mut Vec<String>) -> Result<()> {
        let Some((pattern, format)) = &self.naming else { return Ok(()) };
        let (mut claims, mut faults) = (Vec::new(), Vec::new());
        for (place, slot) in slots.iter().enumerate().filter(|(_, slot)| !slot.nodes.is_empty()) {
            match majority_name(&slot.nodes, pattern, format) {
                Ok((name, votes)) => claims.push((place, name, votes)),
                Err(fault) => faults.push(fault),
            }
        }
        let names_any = slots.iter().flat_map(|slot| &slot.nodes).any(|node| name_for(node, pattern, format).is_ok());
        if let Some(fault) = faults.first().filter(|_| !names_any) {
            return Err(Error::invalid(format!("blockName: {}", excerpt(fault, 500))));
        }
        // A tray that strays from its rack does not take the rack's name with it.
        claims.sort_by_key(|(place, name, votes)| Reverse((*votes, slots[*place].name == *name)));
        let mut owners = BTreeMap::<String, usize>::new();
        for (place, name, _) in claims {
            let owner = *owners.entry(name.clone()).or_insert(place);
            if owner != place {
                let [one, other] = [owner, place].map(|place| &slots[place].nodes[0]);
                faults.push(format!("{one} and {other} are in different blocks, but both give {name}"));
            }
        }
        slots.iter_mut().filter(|slot| owners.contains_key(&slot.name)).for_each(|slot| slot.name.clear());
        owners.into_iter().for_each(|(name, place)| slots[place].name = name);
        if let Some(fault) = faults.first() {
            warnings.push(format!("blockName cannot name {}; {}", count(faults.len(), "block"), excerpt(fault, 500)));
        }
        Ok(())
    }
}

fn name_for(node: &str, pattern: &Regex, format: &str) -> Result<String, String> {
    let captures = pattern.captures(node).ok_or_else(|| format!("{node} does not match {pattern}"))?;
    let mut name = String::new();
    captures.expand(format, &mut name);
    if name.is_empty() { Err(format!("the format gives {node} an empty name")) } else { Ok(name) }
}

/// The name that more than half of a block's `nodes` give it, and how many do. There is at least one node.
fn majority_name(nodes: &[String], pattern: &Regex, format: &str) -> Result<(String, usize), String> {
    let (mut votes, mut first_fault) = (BTreeMap::<String, usize>::new(), None);
    for node in nodes {
        match name_for(node, pattern, format) {
            Ok(name) => *votes.entry(name).or_default() += 1,
            Err(fault) => _ = first_fault.get_or_insert(fault),
        }
    }
    match votes.into_iter().find(|(_, votes)| 2 * votes > nodes.len()) {
        Some((name, votes)) => Ok((legal(&name), votes)),
        None => Err(first_fault.unwrap_or_else(|| format!("no name has a majority in the block of {}", nodes[0]))),
    }
}

/// Inferred sizes keep their levels, and rise only once most racks have outgrown the first.
fn grown(old: &[usize], inferred: &[usize], domains: &[Domain]) -> Vec<usize> {
    let parts = || domains.iter().flat_map(|domain| &domain.parts);
    let is_outgrown = 2 * parts().filter(|part| part.nodes.len() > old[0]).count() > parts().count();
    let base = if is_outgrown { inferred[0].max(old[0]) } else { old[0] };
    old.iter().map(|size| size / old[0] * base).collect()
}

fn afresh(domains: &[Domain], shape: &Shape) -> Result<Vec<Slot>> {
    let mut slots = Vec::new();
    for domain in domains {
        let start = slots.len();
        pad(&mut slots, start + shape.domain_width(domain))?;
        slots[start..].iter_mut().zip(shape.cut_up(domain)).for_each(|(place, slot)| *place = slot);
    }
    shape.pad_tail(&mut slots)?;
    Ok(slots)
}

/// Names each nameless block by its place, or by a later number if that one is taken.
fn number(slots: &mut [Slot], digits: usize, by_key: bool) {
    let numbers = slots.iter().map(|slot| numbered(&slot.name)).filter(|(prefix, _)| *prefix == "block");
    let mut taken: BTreeSet<u64> = numbers.filter_map(|(_, number)| number).collect();
    let mut spare = slots.len() as u64 + 1..;
    let mut slots: Vec<_> = slots.iter_mut().collect();
    if by_key {
        slots.sort_by(|a, b| a.key.cmp(&b.key));
    }
    for (place, slot) in (1..).zip(slots).filter(|(_, slot)| slot.name.is_empty()) {
        let number = [place].into_iter().chain(&mut spare).find(|number| taken.insert(*number));
        slot.name = format!("block{:0digits$}", number.expect("the numbers do not end"));
    }
}
