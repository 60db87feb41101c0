//! Who could be preempted, and what their nodes would then have free.
//!
//! Nobody is chosen unless the whole gang then fits, by the same placement that starts jobs.

mod auction;

use rackem_state::{JobId, Need};

use crate::books::Books;
use crate::sieve::Room;
use crate::tenants::Tenant;

#[derive(Debug)]
pub(crate) struct Eviction {
    /// In rank order.
    pub nodes: Vec<usize>,
    pub victims: Vec<JobId>,
}

#[derive(Debug, Clone, Copy)]
struct Victim {
    job: JobId,
    nodes: usize,
    cost: u64,
}

/// A node that is free in part, soon will be, or has jobs that could be preempted.
#[derive(Debug)]
struct Lot {
    node: usize,
    /// Where its victims lie in [`Field::holds`].
    holds: std::ops::Range<usize>,
}

/// All that could be had by preempting some set of jobs. It serves for any shape, until the state changes.
#[derive(Debug, Default)]
pub(crate) struct Field {
    /// By job id.
    victims: Vec<Victim>,
    /// By node, and the cheapest first.
    holds: Vec<(usize, Need)>,
    lots: Vec<Lot>,
    pub room: Room,
}

impl Field {
    /// Each victim comes with what one of its GPUs costs.
    pub fn new<'a>(books: &Books, victims: impl Iterator<Item = (&'a Tenant, u64)>) -> Field {
        let mut tenants: Vec<_> = victims.collect();
        tenants.sort_unstable_by_key(|(tenant, _)| tenant.id);
        let (capacity, mut field) = (&books.capacity, Field::default());
        let mut places: Vec<(u32, u32)> = Vec::new();
        for (tenant, price) in &tenants {
            let cost = tenant.gpus.max(1) * price;
            places.extend(tenant.nodes.iter().map(|node| (*node as u32, field.victims.len() as u32)));
            field.victims.push(Victim { job: tenant.id.job, nodes: tenant.nodes.len(), cost });
        }
        places.extend(capacity.open.union(&capacity.vacating).map(|node| (*node as u32, u32::MAX)));
        places.sort_unstable();
        for on_node in
            places.chunk_by(|a, b| a.0 == b.0).filter(|on_node| capacity.spots[on_node[0].0 as usize].in_service)
        {
            let (spot, first) = (&capacity.spots[on_node[0].0 as usize], field.holds.len());
            let held = |victim: usize| {
                let (tenant, _) = tenants.get(victim)?;
                Some((victim, tenant.each.or_else(|| Some(spot.node.hold(tenant.id)?.resources.amounts()))?))
            };
            field.holds.extend(on_node.iter().filter_map(|(_, victim)| held(*victim as usize)));
            field.holds[first..].sort_by_key(|(victim, _)| field.victims[*victim].cost);
            let gpus: u32 = field.holds[first..].iter().map(|(_, held)| held.gpus).sum();
            field.room.add(
                books.timeline.due(on_node[0].0 as usize),
                books.timeline.now,
                spot.soon.gpus.count() + gpus,
                spot.total.gpus.count(),
            );
            field.lots.push(Lot { node: on_node[0].0 as usize, holds: first..field.holds.len() });
        }
        field
    }

    fn victim_of(&self, job: JobId) -> Option<usize> {
        self.victims.binary_search_by_key(&job, |victim| victim.job).ok()
    }
}
