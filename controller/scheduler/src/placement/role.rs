//! Nodes of one shape, resolved against their partition, and the choice among the nodes on offer.

use std::collections::{BTreeMap, BTreeSet};

use rackem_state::{Need, NodeName, RoleId, Shape};
use rackem_text::{count, excerpt};
use rackem_topology::hostlist;

use super::clearing::{Clearing, Price};
use super::knapsack::Offer;
use super::layout::Layout;
use crate::cluster::{Capacity, Kind, NodeId, Terrain};

/// How one node stands for one role at one time.
#[derive(Debug, Clone, Copy)]
pub(crate) struct NodeOffer {
    pub node: NodeId,
    /// The role could have it.
    pub available: bool,
    /// Nobody else has a use for it, so taking it costs later jobs a node.
    pub idle: bool,
    /// Of a unit's nodes that are not idle, the lowest goes first.
    pub preference: u64,
    /// If jobs must be preempted for it.
    pub price: Option<Price>,
}

impl NodeOffer {
    pub fn plain(node: NodeId, idle: bool) -> NodeOffer {
        NodeOffer { node, available: true, idle, preference: 0, price: None }
    }
}

#[derive(Clone)]
pub(crate) struct Role<'a> {
    pub id: RoleId,
    pub shape: &'a Shape,
    pub capacity: &'a Capacity,
    pub terrain: &'a Terrain,
    /// Its job has no other node, so it can use one that is cut off from the rest.
    is_alone: bool,
    layout: Layout,
    /// For each kind of node, unless the role could never use one.
    needs: Vec<Option<Need>>,
    /// These three are sorted.
    required: Vec<NodeId>,
    only: Option<Vec<NodeId>>,
    excluded: Vec<NodeId>,
}

/// The nodes on offer, by unit.
struct Stock<'o> {
    offers: Vec<Offer>,
    /// For each of `offers`.
    nodes: Vec<&'o [NodeOffer]>,
}

impl<'a> Role<'a> {
    /// Fails, with the reason, if the shape asks for something that its partition does not have.
    pub fn new(shape: &'a Shape, capacity: &'a Capacity) -> Result<Role<'a>, String> {
        Role::of(shape, RoleId::default(), capacity)
    }

    /// The same, for one role of a job.
    pub fn of(job: &'a Shape, id: RoleId, capacity: &'a Capacity) -> Result<Role<'a>, String> {
        let shape = job.role(id);
        let terrain = capacity.terrain(shape.partition.as_deref())?;
        let whose = || terrain.describe();
        if shape.segment.is_some() && !terrain.has_blocks() {
            return Err(format!("--segment needs blocks, and the topology of {} has none", whose()));
        }
        if shape.exclusive && terrain.kind == Kind::Flat {
            return Err(format!("--exclusive=topo needs blocks or switches, and the topology of {} is flat", whose()));
        }
        let inside = |name| capacity.nodes.id(name).filter(|node| terrain.unit_of(*node).is_some());
        let size = shape.nodes as usize;
        let listed = Vec::from_iter(shape.nodelist.iter().filter_map(inside));
        if listed.len() < shape.nodelist.len() {
            let (state, has_choice) = (capacity.state(), !shape.adds_to_nodelist() && listed.len() >= size);
            let is_removed = |name: &NodeName| state.node(name).is_none() && state.is_shut_out(name);
            let missing = shape.nodelist.iter().filter(|name| inside(name).is_none());
            let missing = Vec::from_iter(missing.filter(|name| !has_choice || !is_removed(name)));
            let unknown = hostlist::compress(missing.iter().copied().filter(|name| state.node(name).is_none()));
            if !unknown.is_empty() {
                return Err(format!("--nodelist: there is no node {}", excerpt(&unknown, 200)));
            }
            let strangers = hostlist::compress(missing);
            if !strangers.is_empty() {
                return Err(format!("--nodelist names {}, which {} does not have", excerpt(&strangers, 200), whose()));
            }
        }
        let mut excluded = Vec::from_iter(shape.exclude.iter().filter_map(inside));
        let clash = listed.iter().find(|node| excluded.binary_search(node).is_ok());
        if let Some(node) = clash.filter(|_| listed.len() <= size) {
            return Err(format!("{} is in both --nodelist and --exclude", capacity.nodes.name(*node)));
        }
        let (required, mut only) = if shape.adds_to_nodelist() { (listed, None) } else { (Vec::new(), Some(listed)) };
        if job.roles.is_some() {
            excluded.extend(job.exclude.iter().filter_map(inside));
            excluded.sort_unstable();
            if !job.nodelist.is_empty() {
                let is_own = |node: &NodeId| only.as_ref().is_none_or(|own| own.binary_search(node).is_ok());
                only = Some(job.nodelist.iter().filter_map(inside).filter(is_own).collect());
            }
        }

        let needs = capacity.nodes.kinds().iter().map(|kind| {
            // "All of the GPUs" does not mean none, where other nodes have some.
            let lacks_gpus = shape.ask.gpus.is_none() && kind.total.gpus.count() == 0 && terrain.has_gpus;
            Some(shape.ask.on(&kind.total))
                .filter(|need| !lacks_gpus && kind.total.covers(need) && shape.accepts(&kind.inventory))
        });
        let (needs, layout) = (needs.collect(), Layout::of(shape, size, terrain));
        let is_alone = job.nodes <= 1 && shape.most.is_none();
        let mut role = Role { id, shape, capacity, terrain, is_alone, layout, needs, required, only, excluded };
        role.widen();
        Ok(role)
    }

    /// Slurm sizes a consolidated job's aggregate as if segments packed without waste, and then rejects it.
    fn widen(&mut self) {
        while self.layout.is_confined() && !self.fits(self.repaired_cluster()) {
            self.layout.widen(self.terrain);
        }
    }

    pub fn size(&self) -> usize {
        self.layout.nodes
    }

    /// Its nodes come in runs of this many, each within one unit.
    pub fn piece(&self) -> usize {
        self.layout.piece()
    }

    pub fn required(&self) -> &[NodeId] {
        &self.required
    }

    /// Whether it matters which units it has, and not only how many nodes in each.
    pub fn tells_units_apart(&self) -> bool {
        !self.required.is_empty() || self.layout.tells_units_apart()
    }

    /// Whether it can lie on so many nodes in each of these units, which are in order.
    pub fn can_lie(&self, counts: impl Iterator<Item = (usize, usize)>) -> bool {
        let offer = |(unit, fitting): (usize, usize)| {
            let required = self.required.iter().filter(|node| self.terrain.unit_of(**node) == Some(unit)).count();
            Offer { unit, size: self.terrain.units[unit].nodes.len(), fitting, required, ..Offer::default() }
        };
        let offers = Vec::from_iter(counts.map(offer));
        offers.iter().map(|offer| offer.required).sum::<usize>() == self.required.len()
            && offers.iter().all(|offer| offer.required <= offer.fitting)
            && self.layout.fits(&offers, self.terrain)
    }

    /// The same role at the largest size above its own that fits on these nodes, if there is one.
    pub fn largest_on(&self, mut nodes: Vec<NodeOffer>) -> Option<Role<'a>> {
        let (stock, step) = (self.enough(&mut nodes)?, self.shape.step() as usize);
        let most = stock.offers.iter().map(|offer| offer.fitting).sum::<usize>().min(self.shape.largest() as usize);
        let mut larger = self.clone();
        let fits = |size: &usize| {
            larger.layout = Layout::of(self.shape, *size, self.terrain);
            larger.widen();
            larger.layout.fits(&stock.offers, self.terrain)
        };
        (self.size()..most + 1).step_by(step).skip(1).rev().find(fits)?;
        Some(larger)
    }

    pub fn at_size(&self, size: usize) -> Role<'a> {
        let mut role = Role { layout: Layout::of(self.shape, size, self.terrain), ..self.clone() };
        role.widen();
        role
    }

    /// The most of `others` that it can have beside `core`, in rank order.
    pub fn additions(&self, core: &[NodeId], mut others: Vec<NodeOffer>) -> Option<Vec<NodeId>> {
        if self.shape.spread {
            let used = BTreeSet::from_iter(core.iter().map(|node| self.terrain.unit_of(*node)));
            others.retain(|offer| !used.contains(&self.terrain.unit_of(offer.node)));
        }
        let plain = |node: &NodeId| NodeOffer::plain(*node, false);
        others.extend(core.iter().map(plain));
        let mut pinned = Role { required: core.to_vec(), ..self.at_size(core.len()) };
        pinned.required.sort_unstable();
        let larger = pinned.largest_on(others.clone())?;
        let mut added = larger.place(others)?;
        added.retain(|node| !pinned.is_required(*node));
        // Segments that span blocks may have been cut otherwise than the core's are.
        let rest = Role { layout: larger.layout.part(added.len()), required: Vec::new(), ..larger };
        rest.place(added.iter().map(plain).collect())
    }

    /// Reorders the nodes of a larger size, if the smallest would lack one that is required. Those beyond it may have to go.
    pub fn with_required_first(&self, mut nodes: Vec<NodeId>) -> Vec<NodeId> {
        if !nodes.iter().skip(self.size()).any(|node| self.is_required(*node)) {
            return nodes;
        }
        for in_unit in nodes.chunk_by_mut(|a, b| self.terrain.unit_of(*a) == self.terrain.unit_of(*b)) {
            in_unit.sort_by_key(|node| !self.is_required(*node));
        }
        let mut segments = Vec::from_iter(nodes.chunks(self.shape.step() as usize));
        segments.sort_by_key(|segment| !segment.iter().any(|node| self.is_required(*node)));
        segments.concat()
    }

    /// Reorders the nodes of a larger size with no segments, if the first of them could not be the smallest by themselves.
    pub fn with_core_first(&self, mut nodes: Vec<NodeId>) -> Vec<NodeId> {
        let plain = |nodes: &[NodeId]| nodes.iter().map(|node| NodeOffer::plain(*node, false)).collect();
        if self.shape.segment.is_some() || self.fits(plain(&nodes[..self.size()])) {
            return nodes;
        }
        let core = BTreeSet::from_iter(self.place(plain(&nodes)).unwrap_or_default());
        let units = BTreeSet::from_iter(core.iter().map(|node| self.terrain.unit_of(*node)));
        nodes.sort_by_key(|node| (!core.contains(node), !units.contains(&self.terrain.unit_of(*node))));
        nodes
    }

    /// What it would take of the node, if it could use that once it was free and in service.
    #[inline]
    pub fn need(&self, node: NodeId) -> Option<&Need> {
        let is_stray = !self.is_alone && !self.terrain.strays.is_empty() && self.terrain.strays.contains_key(&node);
        self.need_once_repaired(node).filter(|_| !is_stray)
    }

    /// The same, as if every node were in its block's NVLink domain.
    #[inline]
    fn need_once_repaired(&self, node: NodeId) -> Option<&Need> {
        let suits = self.terrain.unit_of(node).is_some_and(|unit| self.is_alone || Some(unit) != self.terrain.loose)
            && (self.excluded.is_empty() || self.excluded.binary_search(&node).is_err())
            && self.only.as_ref().is_none_or(|only| only.binary_search(&node).is_ok());
        self.needs[self.capacity.nodes[node].kind].as_ref().filter(|_| suits)
    }

    /// The cluster with no job on it, and nothing wrong with any node.
    pub fn repaired_cluster(&self) -> Vec<NodeOffer> {
        let nodes = self.capacity.nodes.ids().filter(|node| self.need_once_repaired(*node).is_some());
        nodes.map(|node| NodeOffer::plain(node, true)).collect()
    }

    /// The cluster with no job on it, and only the nodes that `is_there` picks.
    pub fn empty_cluster(&self, is_there: impl Fn(NodeId) -> bool) -> Vec<NodeOffer> {
        let nodes = self.capacity.nodes.ids().filter(|node| self.need(*node).is_some() && is_there(*node));
        nodes.map(|node| NodeOffer::plain(node, true)).collect()
    }

    fn is_required(&self, node: NodeId) -> bool {
        !self.required.is_empty() && self.required.binary_search(&node).is_ok()
    }

    /// In the units' order, for those with any node available.
    fn stock<'o>(&self, nodes: &'o mut [NodeOffer]) -> Stock<'o> {
        let unit_of = |offer: &NodeOffer| self.terrain.unit_of(offer.node);
        if !nodes.is_sorted_by_key(unit_of) {
            nodes.sort_by_key(unit_of);
        }
        let mut stock = Stock { offers: Vec::new(), nodes: Vec::new() };
        for own in nodes.chunk_by(|a, b| unit_of(a) == unit_of(b)) {
            let Some(unit) = unit_of(&own[0]) else { continue };
            let mut offer = Offer { unit, size: self.terrain.units[unit].nodes.len(), ..Offer::default() };
            for node in own {
                offer.idle += usize::from(node.idle);
                offer.fitting += usize::from(node.available);
                offer.shared += usize::from(node.available && !node.idle);
                offer.required += usize::from(node.available && self.is_required(node.node));
            }
            if offer.fitting > 0 {
                stock.offers.push(offer);
                stock.nodes.push(own);
            }
        }
        stock
    }

    /// The stock, if it passes the quick tests.
    fn enough<'o>(&self, nodes: &'o mut [NodeOffer]) -> Option<Stock<'o>> {
        if nodes.len() < self.size() {
            return None;
        }
        let mut stock = self.stock(nodes);
        // The nodes in no block sort last, and take only what fits nowhere else.
        if stock.offers.len() > 1 && stock.offers.last().map(|offer| offer.unit) == self.terrain.loose {
            stock.offers.pop();
        }
        let sum = |count: fn(&Offer) -> usize| stock.offers.iter().map(count).sum::<usize>();
        let is_enough = sum(|offer| offer.fitting) >= self.size() && sum(|offer| offer.required) == self.required.len();
        is_enough.then_some(stock)
    }

    pub fn fits(&self, mut nodes: Vec<NodeOffer>) -> bool {
        self.enough(&mut nodes).is_some_and(|stock| self.layout.fits(&stock.offers, self.terrain))
    }

    /// The nodes, in rank order.
    pub fn place(&self, mut nodes: Vec<NodeOffer>) -> Option<Vec<NodeId>> {
        let mut stock = self.enough(&mut nodes).filter(|stock| self.layout.fits(&stock.offers, self.terrain))?;
        let clearings = self.clearings(&mut stock);
        let takes = self.layout.choose(&stock.offers, &clearings, self.terrain)?;
        let mut totals = BTreeMap::<usize, usize>::new();
        takes.iter().for_each(|(unit, count)| *totals.entry(*unit).or_default() += count);
        let mut chosen = BTreeMap::new();
        for (unit, total) in totals {
            let place = stock.offers.binary_search_by_key(&unit, |offer| offer.unit).ok()?;
            let bought = stock.offers[place].clearing.map(|own| clearings[own].lots(total)).unwrap_or_default();
            chosen.insert(unit, self.best_in_unit(stock.nodes[place], total, &bought).into_iter());
        }
        let mut ranked = Vec::with_capacity(self.size());
        for (unit, count) in takes {
            ranked.extend(chosen.get_mut(&unit)?.take(count));
        }
        Some(ranked)
    }

    fn clearings(&self, stock: &mut Stock) -> Vec<Clearing> {
        let (piece, mut clearings) = (self.layout.piece(), Vec::new());
        for (offer, nodes) in stock.offers.iter_mut().zip(&stock.nodes) {
            let prices = nodes.iter().filter(|node| node.available).map(|node| node.price);
            if offer.fitting >= piece && prices.clone().any(|price| price.is_some()) {
                offer.clearing = Some(clearings.len());
                clearings.push(Clearing::of(prices, self.size(), self.size() - piece));
            }
        }
        clearings
    }

    fn best_in_unit(&self, nodes: &[NodeOffer], count: usize, bought: &[usize]) -> Vec<NodeId> {
        let mut nodes = Vec::from_iter(nodes.iter().filter(|offer| offer.available));
        nodes.sort_by_key(|offer| {
            let is_unpaid = offer.price.is_some_and(|price| bought.binary_search(&price.lot).is_err());
            (!self.is_required(offer.node), is_unpaid, offer.idle, offer.preference, offer.node)
        });
        let mut best = Vec::from_iter(nodes.into_iter().take(count).map(|offer| offer.node));
        best.sort_unstable();
        best
    }

    /// Given when each node comes free, a time before which it cannot fit. Mostly it does fit then.
    pub fn lower_bound<T: Ord + Copy>(&self, ready: &[T]) -> Option<T> {
        let piece = self.layout.piece();
        let (mut slots, mut times) = (Vec::new(), Vec::new());
        for unit in &self.terrain.units {
            times.clear();
            times.extend(unit.nodes.iter().map(|node| ready[node.index()]));
            if piece > 1 {
                times.sort_unstable();
            }
            slots.extend(times.iter().skip(piece - 1).step_by(piece));
        }
        let last = (self.size() / piece).checked_sub(1).filter(|last| *last < slots.len())?;
        Some(*slots.select_nth_unstable(last).1)
    }

    /// The number of available nodes in each unit that has any.
    pub fn available(&self, mut nodes: Vec<NodeOffer>) -> Vec<(&'a str, usize)> {
        let offers = self.stock(&mut nodes).offers;
        offers.iter().map(|offer| (self.terrain.units[offer.unit].name.as_str(), offer.fitting)).collect()
    }

    /// Such as `18 in r2, 14 in r1`, for the fullest few.
    pub fn tally(&self, nodes: Vec<NodeOffer>) -> String {
        let mut by_unit = self.available(nodes);
        by_unit.sort_by_key(|(_, nodes)| std::cmp::Reverse(*nodes));
        let mut parts = Vec::from_iter(by_unit.iter().take(4).map(|(unit, nodes)| format!("{nodes} in {unit}")));
        if by_unit.len() > parts.len() {
            parts.push(format!("no more in each of {}", count(by_unit.len() - parts.len(), "other")));
        }
        if parts.is_empty() { "none".into() } else { parts.join(", ") }
    }

    /// Such as `2 segments of 16 nodes, each in a block of its own`.
    pub fn describe(&self) -> String {
        let mut text = self.layout.describe();
        if self.shape.spares > 0 {
            text += &format!(", counting {} in each", count(self.shape.spares, "spare"));
        }
        if let Some(constraints) = self.shape.describe_constraints() {
            text += &format!(", with {constraints}");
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
