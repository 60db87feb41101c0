//! Fits today's domains into the last output's blocks. No block moves, is renamed or is taken away.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::blocks::{Shape, Slot, pad};
use super::domains::{Domain, Part};
use crate::Result;
use crate::engines::heirs::{Group, heirs};

/// How many empty blocks are kept for racks that have gone. Beyond that, new racks may take them.
const MAX_ABSENT: usize = 256;

pub fn carry_over(old: Vec<Slot>, domains: &[Domain], shape: &Shape, warnings: &mut Vec<String>) -> Result<Vec<Slot>> {
    let parts: Vec<&Part> = domains.iter().flat_map(|domain| &domain.parts).collect();
    let homes = (0..).zip(&parts).flat_map(|(i, part)| part.nodes.iter().map(move |node| (*node, i))).collect();
    let owned = owned_places(&old, &parts, &homes, shape.cut);
    let (old_length, mut shelf) = (old.len(), Shelf::new(old, &owned, &homes));

    let (mut owned, mut newcomers) = (owned.into_iter(), Vec::new());
    for domain in domains {
        let places: Vec<Vec<usize>> = owned.by_ref().take(domain.parts.len()).collect();
        if places.iter().all(Vec::is_empty) {
            newcomers.push(domain);
        } else if !shelf.refill(domain, &places, shape)? {
            let name = rackem_text::excerpt(domain.name, 80);
            warnings.push(format!("domain {name} has outgrown its aggregate; startAfresh would join its blocks"));
        }
    }
    for domain in newcomers {
        let width = shape.domain_width(domain);
        let start = shelf.open(width, if shape.is_padded { width } else { 1 })?;
        (start..).zip(shape.cut_up(domain)).for_each(|(place, slot)| shelf.put(place, slot));
    }
    if shelf.slots.len() > old_length {
        shape.pad_tail(&mut shelf.slots)?;
    }
    Ok(shelf.slots)
}

/// For each part, the old blocks that are its own. `homes` has each node's part.
fn owned_places(old: &[Slot], parts: &[&Part], homes: &BTreeMap<&str, usize>, cut: usize) -> Vec<Vec<usize>> {
    // The blocks that one rack was cut into are inherited together.
    let mut estates = BTreeMap::<Result<&str, usize>, Vec<usize>>::new();
    for (place, slot) in old.iter().enumerate() {
        estates.entry(slot.key.as_deref().ok_or(place)).or_default().push(place);
    }
    let had = |places: &[usize]| places.iter().flat_map(|place| &old[*place].had).map(String::as_str).collect();
    let before: Vec<_> = estates.iter().map(|(key, places)| Group { key: key.ok(), nodes: had(places) }).collect();
    let now: Vec<_> = parts.iter().map(|part| Group { key: Some(&part.key), nodes: part.nodes.clone() }).collect();
    let mut estates: Vec<_> = estates.into_values().collect();
    let inherit = |estate: Option<usize>| estate.map(|i| std::mem::take(&mut estates[i])).unwrap_or_default();
    let mut owned: Vec<_> = heirs(&before, &now).into_iter().map(inherit).collect();

    // A file without comments does not say which blocks belong together.
    for place in estates.into_iter().flatten() {
        if let Some(&part) = old[place].had.iter().find_map(|node| homes.get(node.as_str()))
            && owned[part].len() < parts[part].nodes.len().div_ceil(cut)
        {
            owned[part].push(place);
        }
    }
    owned.iter_mut().for_each(|places| places.sort_unstable());
    owned
}

/// The list of blocks, and which of them are nobody's.
struct Shelf {
    slots: Vec<Slot>,
    free: BTreeSet<usize>,
    /// Where the search for a new domain's place goes on.
    searched: usize,
}

impl Shelf {
    fn new(mut slots: Vec<Slot>, owned: &[Vec<usize>], homes: &BTreeMap<&str, usize>) -> Shelf {
        let owned: BTreeSet<_> = owned.iter().flatten().collect();
        let (mut free, mut absent) = (BTreeSet::new(), 0);
        for (place, slot) in slots.iter_mut().enumerate().filter(|(place, _)| !owned.contains(place)) {
            // A rack whose nodes are all in other blocks has not gone away.
            let is_awaited = if slot.had.is_empty() {
                slot.key.is_some()
            } else {
                slot.had.retain(|node| !homes.contains_key(node.as_str()));
                !slot.had.is_empty()
            };
            absent += usize::from(is_awaited);
            if !is_awaited || absent > MAX_ABSENT {
                (slot.key, slot.had) = (None, Vec::new());
                free.insert(place);
            }
        }
        Shelf { slots, free, searched: 0 }
    }

    fn put(&mut self, place: usize, slot: Slot) {
        self.free.remove(&place);
        self.slots[place] = Slot { name: std::mem::take(&mut self.slots[place].name), ..slot };
    }

    /// The start of the first `width` free blocks in a row, at a multiple of `step`.
    fn find(&self, within: Range<usize>, width: usize, step: usize) -> Option<usize> {
        let is_free = |place: usize| place >= self.slots.len() || self.free.contains(&place);
        self.free.range(within).copied().find(|start| start % step == 0 && (*start..start + width).all(is_free))
    }

    /// As [`Shelf::find`], anywhere, and at the end of the list if need be.
    fn open(&mut self, width: usize, step: usize) -> Result<usize> {
        let length = self.slots.len();
        let start = self.find(self.searched..usize::MAX, width, step).unwrap_or(length.next_multiple_of(step));
        pad(&mut self.slots, start + width)?;
        self.free.extend(length..self.slots.len());
        self.searched = start + width;
        Ok(start)
    }

    /// Puts a known domain's nodes in its parts' `places`, and finds more if need be. False if those had to be far away.
    fn refill(&mut self, domain: &Domain, places: &[Vec<usize>], shape: &Shape) -> Result<bool> {
        let around = |place: usize, width: usize| place / width * width..(place / width + 1) * width;
        let (part_width, width) =
            (shape.part_width(domain), if shape.is_padded { shape.domain_width(domain) } else { 1 });
        let mut aggregates: BTreeSet<usize> = places.iter().flatten().map(|place| place / width * width).collect();
        let mut is_near = true;
        for (part, places) in domain.parts.iter().zip(places) {
            let mut last = places.last().copied();
            for nodes in self.seat(part, places, shape.cut).chunks(shape.cut) {
                let in_domain = |run| aggregates.iter().find_map(|start| self.find(around(*start, width), run, run));
                let in_part = last.and_then(|last| self.find(around(last, part_width), 1, 1));
                let near = in_part.or_else(|| shape.is_padded.then(|| in_domain(part_width).or(in_domain(1)))?);
                is_near &= near.is_some() || !shape.is_padded;
                let place = near.map_or_else(|| self.open(width, width), Ok)?;
                self.put(place, part.slot(nodes));
                aggregates.insert(place / width * width);
                last = Some(place);
            }
        }
        Ok(is_near)
    }

    /// Leaves each node in the block that had it, fills the gaps with new ones, and gives those that do not fit.
    fn seat<'a>(&mut self, part: &Part<'a>, places: &[usize], cut: usize) -> Vec<&'a str> {
        let mut standing: BTreeSet<&str> = part.nodes.iter().copied().collect();
        let stayers = |place: &usize| -> Vec<&str> {
            self.slots[*place].had.iter().filter_map(|node| standing.take(node.as_str())).take(cut).collect()
        };
        let seated: Vec<_> = places.iter().map(stayers).collect();
        let mut rest = part.nodes.iter().copied().filter(|node| standing.contains(node));
        for (place, mut nodes) in places.iter().zip(seated) {
            nodes.extend(rest.by_ref().take(cut - nodes.len()));
            self.put(*place, part.slot(&nodes));
        }
        rest.collect()
    }
}
