//! The search for one gang's victims: first its blocks, then the cheapest whole jobs in each.

use std::collections::{BTreeMap, BTreeSet};

use rackem_state::{JobId, Liveness};

use super::{Eviction, Field, Lot, Victim};
use crate::books::Books;
use crate::placement::{Look, Outlook, Request};
use crate::timeline::{Owner, Seeker};

impl Field {
    /// The cheapest eviction that lets the job start, sparing the `barred` nodes.
    pub fn search(&self, books: &Books, request: &Request, seeker: &Seeker, barred: &[usize]) -> Option<Eviction> {
        let mut auction = Auction {
            field: self,
            books,
            request,
            seeker,
            bids: Vec::new(),
            place_of: Vec::new(),
            wanted: Vec::new(),
            chosen: Vec::new(),
        };
        self.lots.iter().filter(|lot| !barred.contains(&lot.node)).for_each(|lot| auction.bid(lot));
        if auction.bids.len() < request.shape.nodes as usize {
            return None;
        }
        auction.place_of = vec![u32::MAX; books.capacity.spots.len()];
        auction.bids.iter().enumerate().for_each(|(place, bid)| auction.place_of[bid.node] = place as u32);
        auction.chosen = vec![true; self.victims.len()];
        if !request.fits(&auction) {
            return None;
        }
        let nodes = auction.by_blocks().or_else(|| {
            auction.chosen.fill(true);
            request.place(&auction)
        })?;
        let mut victims = BTreeSet::from_iter(
            nodes.iter().flat_map(|node| auction.wanted_on(*node)).map(|victim| self.victims[*victim].job),
        );
        if request.shape.exclusive {
            let units = BTreeSet::from_iter(nodes.iter().filter_map(|node| request.terrain.unit_of[*node]));
            let spots = units
                .iter()
                .flat_map(|unit| &request.terrain.units[*unit].all_nodes)
                .map(|node| &books.capacity.spots[*node]);
            victims.extend(
                spots
                    .flat_map(|spot| &spot.node.holds)
                    .map(|hold| hold.attempt.job)
                    .filter(|job| self.victim_of(*job).is_some()),
            );
        }
        Some(Eviction { nodes, victims: victims.into_iter().collect() })
    }
}

/// A node that the job could have, and where the victims that this takes lie in [`Auction::wanted`].
#[derive(Debug, Clone)]
struct Bid {
    node: usize,
    victims: std::ops::Range<usize>,
    /// Its block has been passed over.
    is_out: bool,
}

struct Auction<'a> {
    field: &'a Field,
    books: &'a Books,
    request: &'a Request<'a>,
    seeker: &'a Seeker<'a>,
    /// By node.
    bids: Vec<Bid>,
    /// For each node, where its bid is.
    place_of: Vec<u32>,
    wanted: Vec<usize>,
    /// For each victim.
    chosen: Vec<bool>,
}

/// The cheapest way found to clear some nodes of one block.
#[derive(Debug, Clone)]
struct Clearing {
    take: usize,
    cost: u64,
    victims: Vec<usize>,
}

impl Auction<'_> {
    fn bid(&mut self, lot: &Lot) {
        let Some(need) = self.request.need(lot.node).filter(|_| self.request.suits(lot.node)) else { return };
        let (field, first) = (self.field, self.wanted.len());
        let holds = || field.holds[lot.holds.clone()].iter();
        let spot = &self.books.capacity.spots[lot.node];
        let mut room = holds().fold(spot.soon.amounts(), |room, (_, held)| room.plus(held));
        let Books { timeline, capacity, .. } = self.books;
        if !room.covers(need)
            || timeline.is_barred(lot.node, self.seeker, timeline.now, |owner| !matches!(owner, Owner::Exclusive(_)))
        {
            return;
        }
        for window in (!capacity.exclusive.is_empty())
            .then(|| timeline.conflicts(lot.node, self.seeker, timeline.now))
            .into_iter()
            .flatten()
        {
            match window.owner {
                Owner::Exclusive(job) if self.books.is_leaving(job) => {}
                Owner::Exclusive(job) if field.victim_of(job).is_some() => self.wanted.extend(field.victim_of(job)),
                _ => return self.wanted.truncate(first),
            }
        }
        for (victim, held) in holds().rev() {
            match room.minus(held) {
                rest if rest.covers(need) => room = rest,
                _ => self.wanted.push(*victim),
            }
        }
        self.bids.push(Bid { node: lot.node, victims: first..self.wanted.len(), is_out: false });
    }

    fn bid_on(&self, node: usize) -> Option<&Bid> {
        self.bids.get(self.place_of[node] as usize)
    }

    fn wanted_on(&self, node: usize) -> &[usize] {
        self.bid_on(node).map_or(&[], |bid| &self.wanted[bid.victims.clone()])
    }

    fn is_won(&self, bid: &Bid) -> bool {
        self.wanted[bid.victims.clone()].iter().all(|victim| self.chosen[*victim])
    }

    /// A knapsack over the block's jobs. One that reaches into other blocks is charged in part, if the gang needs those too.
    fn clear(&self, bids: &[usize], take: usize) -> Clearing {
        let gang = self.request.shape.nodes as usize;
        if take == 1 {
            let whole =
                |victim: &usize| if self.chosen[*victim] { 0 } else { 1 + 64 * self.field.victims[*victim].cost };
            let wanted = bids.iter().map(|bid| &self.wanted[self.bids[*bid].victims.clone()]);
            let (cost, victims) =
                wanted.map(|victims| (victims.iter().map(whole).sum(), victims)).min().unwrap_or((u64::MAX, &[]));
            return Clearing { take, cost, victims: victims.to_vec() };
        }
        let mut groups: Vec<(&[usize], usize)> = Vec::new();
        for victims in bids.iter().map(|bid| &self.wanted[self.bids[*bid].victims.clone()]) {
            match groups.iter_mut().find(|(others, _)| *others == victims) {
                Some((_, nodes)) => *nodes += 1,
                None => groups.push((victims, 1)),
            }
        }
        let price = |victim: &usize, here: usize| {
            let Victim { cost, nodes, .. } = self.field.victims[*victim];
            let of_use = nodes.min(here + gang - take).max(here);
            if self.chosen[*victim] { 0 } else { 1 + 64 * cost * here as u64 / of_use as u64 }
        };
        // For each number of nodes: the least cost, and the groups as bits.
        let mut best = vec![(u64::MAX, 0u128); take + 1];
        best[0].0 = 0;
        for (bit, (victims, nodes)) in groups.iter().enumerate().take(128) {
            let cost: u64 = victims.iter().map(|victim| price(victim, *nodes)).sum();
            for count in (1..=take).rev() {
                let (before, bits) = best[count.saturating_sub(*nodes)];
                if before.saturating_add(cost) < best[count].0 {
                    best[count] = (before + cost, bits | 1 << bit);
                }
            }
        }
        let (cost, bits) = best[take];
        let picked = groups.iter().take(128).enumerate().filter(|(bit, _)| bits >> bit & 1 == 1);
        Clearing { take, cost, victims: picked.flat_map(|(_, (victims, _))| victims.iter().copied()).collect() }
    }

    /// Takes the block with the least cost for each node, again and again. It can fail where a shape has further rules.
    fn by_blocks(&mut self) -> Option<Vec<usize>> {
        let (shape, terrain) = (self.request.shape, self.request.terrain);
        let (mut left, largest) =
            (shape.nodes as usize, if terrain.has_blocks() { terrain.largest.max(1) } else { usize::MAX });
        let piece = shape
            .segment
            .map(|size| size as usize)
            .or(Some(left).filter(|_| terrain.has_blocks()))
            .filter(|size| *size <= largest);
        let (piece, is_whole) = piece.map_or((1, terrain.has_blocks()), |size| (size, false));
        let most = if shape.spread { piece } else { largest / piece * piece };
        let unit = |bid: &usize| terrain.unit_of[self.bids[*bid].node];
        let mut in_order = Vec::from_iter(0..self.bids.len());
        in_order.sort_by_key(unit);
        let blocks = in_order.chunk_by(|a, b| unit(a) == unit(b)).filter(|bids| bids.len() >= piece);
        let mut blocks: Vec<(&[usize], Option<Clearing>)> = blocks.map(|bids| (bids, None)).collect();
        self.chosen.fill(false);
        let mut taken = Vec::new();
        while left > 0 {
            // With less than this, the gang would need one block more than the fewest.
            let enough = left - (left.div_ceil(most) - 1) * most;
            for (bids, clearing) in &mut blocks {
                let take = (bids.len() / piece * piece).min(most).min(left);
                if clearing.as_ref().is_none_or(|clearing| clearing.take != take) {
                    *clearing = Some(self.clear(bids, take));
                }
            }
            let offers = blocks
                .iter()
                .enumerate()
                .filter_map(|(place, (bids, clearing))| Some((place, bids.len(), clearing.as_ref()?)));
            let (place, ..) = offers
                .filter(|(.., clearing)| clearing.cost < u64::MAX && (!is_whole || clearing.take >= enough))
                .min_by_key(|(_, size, clearing)| {
                    (
                        clearing.take < enough,
                        clearing.cost / clearing.take as u64,
                        std::cmp::Reverse(clearing.take),
                        *size,
                    )
                })?;
            let (bids, clearing) = blocks.remove(place);
            let Clearing { take, victims, .. } = clearing?;
            let newly: Vec<usize> =
                victims.into_iter().filter(|victim| !std::mem::replace(&mut self.chosen[*victim], true)).collect();
            if newly.iter().any(|victim| self.field.victims[*victim].nodes > 1) {
                for (bids, clearing) in &mut blocks {
                    let mut wanted = bids.iter().flat_map(|bid| &self.wanted[self.bids[*bid].victims.clone()]);
                    clearing.take_if(|_| wanted.any(|victim| newly.contains(victim)));
                }
            }
            left -= take;
            taken.push((bids, take));
        }
        self.spare_the_needless(&taken);
        self.bids.iter_mut().for_each(|bid| bid.is_out = true);
        taken.iter().flat_map(|(bids, _)| *bids).for_each(|bid| self.bids[*bid].is_out = false);
        let nodes = self.request.place(self);
        self.bids.iter_mut().for_each(|bid| bid.is_out = false);
        nodes
    }

    /// A victim chosen late can make one chosen early needless. The dearest are spared first.
    fn spare_the_needless(&mut self, taken: &[(&[usize], usize)]) {
        let mut blocks_of = BTreeMap::<(std::cmp::Reverse<u64>, usize), BTreeSet<usize>>::new();
        for (block, (bids, _)) in taken.iter().enumerate() {
            for victim in bids
                .iter()
                .flat_map(|bid| &self.wanted[self.bids[*bid].victims.clone()])
                .filter(|victim| self.chosen[**victim])
            {
                blocks_of
                    .entry((std::cmp::Reverse(self.field.victims[*victim].cost), *victim))
                    .or_default()
                    .insert(block);
            }
        }
        for ((_, victim), blocks) in blocks_of {
            self.chosen[victim] = false;
            let is_short = |(bids, take): &(&[usize], usize)| {
                bids.iter().filter(|bid| self.is_won(&self.bids[**bid])).count() < *take
            };
            self.chosen[victim] = blocks.iter().any(|block| is_short(&taken[*block]));
        }
    }
}

impl Outlook for Auction<'_> {
    fn nodes(&self) -> impl Iterator<Item = usize> {
        self.bids.iter().map(|bid| bid.node)
    }

    fn look(&self, node: usize) -> Look {
        let Some(bid) = self.bid_on(node).filter(|bid| !bid.is_out && self.is_won(bid)) else { return Look::default() };
        let victims = self.wanted[bid.victims.clone()].iter().map(|victim| &self.field.victims[*victim]);
        // One victim's nodes go together, so that as few as possible are touched.
        let preference = victims.fold(0, |sum, victim| {
            sum + ((victim.cost / victim.nodes.max(1) as u64) << 32) + (victim.job.0 & 0xff_ffff)
        });
        Look { available: true, idle: !bid.victims.is_empty(), preference }
    }

    fn is_clear(&self, unit: usize) -> bool {
        let Books { capacity, timeline, .. } = self.books;
        let gives_way = |job: JobId| {
            self.field.victim_of(job).is_some()
                || (self.books.is_leaving(job) && capacity.state().job(job).is_some_and(|job| job.state.has_nodes()))
        };
        self.request.terrain.units[unit].all_nodes.iter().all(|node| {
            let spot = &capacity.spots[*node];
            !spot.is_claimed
                && (spot.node.liveness == Liveness::Down
                    || spot.node.holds.iter().all(|hold| gives_way(hold.attempt.job)))
                && timeline.conflicts(*node, self.seeker, timeline.now).all(|window| match window.owner {
                    Owner::Exclusive(job) => gives_way(job),
                    ref other => !other.brings_jobs(),
                })
        })
    }
}
