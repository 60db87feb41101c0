//! The cheapest way to take nodes from blocks, found exactly.

use std::collections::BTreeMap;

use super::clearing::Clearing;

/// What one unit has for one job.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Offer {
    pub unit: usize,
    pub size: usize,
    /// Nodes that nobody uses, whether or not they suit this job.
    pub idle: usize,
    /// Nodes that the job could take.
    pub fitting: usize,
    /// Of those, the ones that are not idle.
    pub shared: usize,
    /// Of those, the ones that the job must take.
    pub required: usize,
    /// If any of them has a price: the unit's place in [`Prices::clearings`].
    pub clearing: Option<usize>,
}

/// Summed over a placement's blocks, and compared in order. Nearness ranks between the third and the fourth.
pub type Cost = [usize; 5];

/// What matters most to a job. After these come the fewest idle nodes taken, and the tightest fit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Aim {
    /// For a job that fits in one block: fill used blocks before breaking a whole one.
    OneBlock,
    FewestBlocks,
    /// For a job that has declared the locality it needs, and so need not be picky.
    SpareSlots,
    /// For a job that preempts: the fewest blocks, and then the cheapest victims.
    Cheapest,
}

#[derive(Debug, Clone, Copy)]
pub struct Prices<'a> {
    pub aim: Aim,
    /// A large free slot: the largest power of two that a block holds, so 16 in an NVL72 rack.
    pub slot: usize,
    pub clearings: &'a [Clearing],
}

impl Prices<'_> {
    pub fn of(&self, offer: &Offer, take: usize) -> Cost {
        let idle_taken = take.saturating_sub(offer.shared);
        let idle_left = offer.idle - idle_taken;
        let slots_lost = offer.idle / self.slot - idle_left / self.slot;
        let broken = usize::from(offer.idle == offer.size);
        match self.aim {
            Aim::OneBlock => [1, broken, slots_lost, idle_taken, idle_left],
            Aim::FewestBlocks => [1, slots_lost, broken, idle_taken, idle_left],
            Aim::SpareSlots => [slots_lost, 1, broken, idle_taken, idle_left],
            Aim::Cheapest => {
                let price = offer.clearing.map_or(0, |place| self.clearings[place].price(take));
                [1, price as usize, slots_lost, idle_taken, idle_left]
            }
        }
    }
}

pub fn add(a: Cost, b: Cost) -> Cost {
    std::array::from_fn(|i| a[i] + b[i])
}

#[derive(Debug, Clone)]
pub struct Choice {
    pub cost: Cost,
    /// Units, and how many nodes of each.
    pub takes: Vec<(usize, usize)>,
}

/// Takes `pieces` of `piece` nodes, at most `per_unit` of them from one unit. Ties go to the earlier offers.
pub fn cheapest(offers: &[Offer], pieces: usize, piece: usize, per_unit: usize, prices: Prices) -> Option<Choice> {
    // Units that are alike are interchangeable, so only as many as could be needed take part.
    let mut alike = BTreeMap::<Offer, usize>::new();
    let mut is_candidate = |offer: &Offer| {
        let seen = alike.entry(Offer { unit: 0, ..*offer }).or_default();
        *seen += 1;
        offer.required > 0 || (offer.fitting >= piece && *seen <= pieces)
    };
    let candidates: Vec<&Offer> = offers.iter().filter(|offer| is_candidate(offer)).collect();

    let mut best: Vec<Option<Cost>> = vec![None; pieces + 1];
    best[0] = Some(Cost::default());
    let mut taken = Vec::with_capacity(candidates.len());
    for offer in &candidates {
        let counts = offer.required.div_ceil(piece).max(1)..=(offer.fitting / piece).min(per_unit).min(pieces);
        let options: Vec<(usize, Cost)> = counts.map(|n| (n, prices.of(offer, n * piece))).collect();
        let mut here = vec![0u16; pieces + 1];
        for total in (0..=pieces).rev() {
            let mut least = best[total].filter(|_| offer.required == 0);
            for (n, added) in options.iter().take_while(|(n, _)| *n <= total) {
                if let Some(sum) = best[total - n]
                    .map(|before| add(before, *added))
                    .filter(|sum| least.is_none_or(|least| *sum < least))
                {
                    (least, here[total]) = (Some(sum), *n as u16);
                }
            }
            best[total] = least;
        }
        taken.push(here);
    }

    let (cost, mut left, mut takes) = (best[pieces]?, pieces, Vec::new());
    for (offer, here) in candidates.into_iter().zip(taken).rev() {
        let n = usize::from(here[left]);
        takes.extend((n > 0).then_some((offer.unit, n * piece)));
        left -= n;
    }
    Some(Choice { cost, takes })
}
