//! Chooses a gang's nodes from those that are available to it.
//!
//! A request means what it means in Slurm's `topology/block`. The choice among the valid placements
//! is exact, by the costs in `knapsack`, except for segments larger than a block.

mod knapsack;
mod layout;
mod wide;

use std::collections::BTreeMap;

use knapsack::Offer;
use layout::Layout;
use rackem_state::{Need, Resources, Shape};
use rackem_text::{count, excerpt};
use rackem_topology::hostlist;

use crate::Capacity;
use crate::terrain::Terrain;

/// How one node stands for one job at one time.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Look {
    pub available: bool,
    /// Nobody else has a use for it, so taking it costs later jobs a node.
    pub idle: bool,
    /// Of a unit's nodes that are not idle, the lowest goes first.
    pub preference: u64,
}

/// The cluster as one job sees it at one time.
pub(crate) trait Outlook {
    /// At least every node that is available or idle.
    fn nodes(&self) -> impl Iterator<Item = usize>;
    fn look(&self, node: usize) -> Look;
    /// Whether no other job is in the unit. Asked only for an exclusive job.
    fn is_clear(&self, unit: usize) -> bool;
    /// Whether every node is taken to be in its block's NVLink domain.
    fn is_repaired(&self) -> bool {
        false
    }
}

/// The cluster with no job on it.
pub(crate) struct Empty<'a> {
    pub capacity: &'a Capacity,
    /// Whether nodes that are out of service count too.
    pub repaired: bool,
    /// Nodes to leave out.
    pub but: &'a [usize],
}

impl Outlook for Empty<'_> {
    fn nodes(&self) -> impl Iterator<Item = usize> {
        0..self.capacity.spots.len()
    }

    fn look(&self, node: usize) -> Look {
        let there = (self.repaired || self.capacity.spots[node].in_service) && !self.but.contains(&node);
        Look { available: there, idle: there, preference: 0 }
    }

    fn is_clear(&self, _: usize) -> bool {
        true
    }

    fn is_repaired(&self) -> bool {
        self.repaired
    }
}

/// A shape, resolved against its partition.
pub(crate) struct Request<'a> {
    pub shape: &'a Shape,
    pub capacity: &'a Capacity,
    pub terrain: &'a Terrain,
    layout: Layout,
    /// For each class of node, unless the job could never use one.
    needs: Vec<Option<Need>>,
    /// These three are sorted.
    required: Vec<usize>,
    only: Option<Vec<usize>>,
    excluded: Vec<usize>,
}

impl<'a> Request<'a> {
    /// Fails, with the reason, if the shape asks for something that its partition does not have.
    pub fn new(shape: &'a Shape, capacity: &'a Capacity) -> Result<Request<'a>, String> {
        let terrain = capacity.terrain(shape.partition.as_deref())?;
        let whose = || terrain.describe();
        if shape.segment.is_some() && !terrain.has_blocks() {
            return Err(format!("--segment needs blocks, and the topology of {} has none", whose()));
        }
        if shape.exclusive && terrain.kind == crate::terrain::Kind::Flat {
            return Err(format!("--exclusive=topo needs blocks or switches, and the topology of {} is flat", whose()));
        }
        let inside = |name| capacity.place_of(name).filter(|node| terrain.unit_of[*node].is_some());
        if shape.nodelist.iter().any(|name| inside(name).is_none()) {
            let strangers = hostlist::compress(shape.nodelist.iter().filter(|name| inside(name).is_none()));
            return Err(format!("--nodelist names {}, which {} does not have", excerpt(&strangers, 200), whose()));
        }
        let listed: Vec<usize> = shape.nodelist.iter().filter_map(inside).collect();
        let excluded: Vec<usize> = shape.exclude.iter().filter_map(inside).collect();
        let clash = listed.iter().find(|node| excluded.binary_search(node).is_ok());
        if let Some(node) = clash.filter(|_| listed.len() <= shape.nodes as usize) {
            return Err(format!("{} is in both --nodelist and --exclude", capacity.spots[*node].node.name));
        }
        let (required, only) =
            if listed.len() < shape.nodes as usize { (listed, None) } else { (Vec::new(), Some(listed)) };

        let need = |total: &Resources| {
            // "All of the GPUs" does not mean none, where other nodes have some.
            let lacks_gpus = shape.ask.gpus.is_none() && total.gpus.count() == 0 && terrain.has_gpus;
            Some(shape.ask.on(total)).filter(|need| !lacks_gpus && total.covers(need))
        };
        let needs = capacity.classes.iter().map(need).collect();
        let mut request =
            Request { shape, capacity, terrain, layout: Layout::of(shape, terrain), needs, required, only, excluded };
        // Slurm sizes a consolidated job's aggregate as if segments packed without waste, and then rejects it.
        while request.layout.is_confined() && !request.fits(&Empty { capacity, repaired: true, but: &[] }) {
            request.layout.widen(terrain);
        }
        Ok(request)
    }

    /// The same, with only these sorted nodes to choose from.
    pub fn within(self, nodes: Vec<usize>) -> Request<'a> {
        Request { only: Some(nodes), ..self }
    }

    /// What the job would take of the node, if that is large enough.
    #[inline]
    pub fn need(&self, node: usize) -> Option<&Need> {
        self.needs[self.capacity.spots[node].class].as_ref()
    }

    /// Whether the job could use this node, if it were free and in service.
    #[inline]
    pub fn suits(&self, node: usize) -> bool {
        self.could_suit(node)
            && (self.shape.nodes == 1 || self.terrain.strays.is_empty() || !self.terrain.strays.contains_key(&node))
    }

    #[inline]
    fn could_suit(&self, node: usize) -> bool {
        self.terrain.unit_of[node].is_some_and(|unit| self.shape.nodes == 1 || Some(unit) != self.terrain.loose)
            && self.need(node).is_some()
            && self.shape.accepts(&self.capacity.spots[node].node.inventory)
            && self.excluded.binary_search(&node).is_err()
            && self.only.as_ref().is_none_or(|only| only.binary_search(&node).is_ok())
    }

    fn is_required(&self, node: usize) -> bool {
        self.required.binary_search(&node).is_ok()
    }

    /// In the units' order, for those with any node available.
    fn offers(&self, outlook: &impl Outlook) -> Vec<Offer> {
        let mut offers = vec![Offer::default(); self.terrain.units.len()];
        for node in outlook.nodes() {
            let Some(unit) = self.terrain.unit_of[node] else { continue };
            let (offer, look) = (&mut offers[unit], outlook.look(node));
            offer.idle += usize::from(look.idle);
            if look.available && if outlook.is_repaired() { self.could_suit(node) } else { self.suits(node) } {
                (offer.unit, offer.size) = (unit, self.terrain.units[unit].nodes.len());
                offer.fitting += 1;
                offer.shared += usize::from(!look.idle);
                offer.required += usize::from(self.is_required(node));
            }
        }
        offers.retain(|offer| offer.fitting > 0 && (!self.shape.exclusive || outlook.is_clear(offer.unit)));
        offers
    }

    /// The number of available nodes in each unit that has any.
    pub fn available(&self, outlook: &impl Outlook) -> Vec<(&'a str, usize)> {
        self.offers(outlook).iter().map(|offer| (self.terrain.units[offer.unit].name.as_str(), offer.fitting)).collect()
    }

    /// The offers, if they pass the quick tests.
    fn enough(&self, outlook: &impl Outlook) -> Option<Vec<Offer>> {
        let mut offers = self.offers(outlook);
        if offers.len() > 1 {
            offers.retain(|offer| Some(offer.unit) != self.terrain.loose);
        }
        let sum = |count: fn(&Offer) -> usize| offers.iter().map(count).sum::<usize>();
        (sum(|offer| offer.fitting) >= self.shape.nodes as usize && sum(|offer| offer.required) == self.required.len())
            .then_some(offers)
    }

    pub fn fits(&self, outlook: &impl Outlook) -> bool {
        self.enough(outlook).is_some_and(|offers| self.layout.fits(&offers, self.terrain))
    }

    /// Given when each node comes free, a time before which the job cannot fit. Mostly it does fit then.
    pub fn lower_bound<T: Ord + Copy>(&self, ready: &[T]) -> Option<T> {
        let piece = self.layout.piece();
        let (mut slots, mut times) = (Vec::new(), Vec::new());
        for unit in &self.terrain.units {
            times.clear();
            times.extend(unit.nodes.iter().map(|node| ready[*node]));
            times.sort_unstable();
            slots.extend(times.iter().skip(piece - 1).step_by(piece));
        }
        let last = (self.shape.nodes as usize / piece).checked_sub(1).filter(|last| *last < slots.len())?;
        Some(*slots.select_nth_unstable(last).1)
    }

    /// The nodes, in rank order.
    pub fn place(&self, outlook: &impl Outlook) -> Option<Vec<usize>> {
        let takes = self.layout.choose(&self.enough(outlook)?, self.terrain)?;
        let mut totals = BTreeMap::<usize, usize>::new();
        takes.iter().for_each(|(unit, count)| *totals.entry(*unit).or_default() += count);
        let choose = |(unit, total): (usize, usize)| {
            let looks = self.terrain.units[unit].nodes.iter().map(|node| (*node, outlook.look(*node)));
            let mut looks: Vec<_> = looks.filter(|(node, look)| look.available && self.suits(*node)).collect();
            looks.sort_by_key(|(node, look)| (!self.is_required(*node), look.idle, look.preference));
            let mut nodes: Vec<usize> = looks.into_iter().take(total).map(|(node, _)| node).collect();
            nodes.sort_unstable();
            (unit, nodes.into_iter())
        };
        let mut chosen: BTreeMap<_, _> = totals.into_iter().map(choose).collect();
        let mut ranked = Vec::with_capacity(self.shape.nodes as usize);
        for (unit, count) in takes {
            ranked.extend(chosen.get_mut(&unit)?.take(count));
        }
        Some(ranked)
    }

    /// Such as `2 segments of 16 nodes, each in a block of its own`.
    pub fn describe(&self) -> String {
        let mut text = self.layout.describe();
        if self.shape.spares > 0 {
            text += &format!(", counting {} in each", count(self.shape.spares, "spare"));
        }
        if self.shape.exclusive {
            text += ", with no other job beside it";
        }
        match (&self.only, self.required.len()) {
            (Some(_), _) => text += ", from --nodelist",
            (None, 0) => {}
            (None, required) => text += &format!(", with the {} of --nodelist", count(required, "node")),
        }
        if !self.excluded.is_empty() {
            text += ", outside --exclude";
        }
        text
    }
}
