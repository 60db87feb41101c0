//! What a pass reads as it decides.

use std::collections::BTreeMap;

use super::pace::Depth;
use crate::Tuning;
use crate::cache::Cache;
use crate::cluster::jobs::Rank;
use crate::fair_share::Standings;
use crate::preemption::Circumstances;
use crate::queue::{Arrival, ClassId};

#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    pub cache: &'a Cache,
    pub standings: &'a Standings,
    pub tuning: &'a Tuning,
    pub depth: Depth,
    pub arrivals: &'a BTreeMap<ClassId, Arrival>,
}

impl<'a> View<'a> {
    pub fn circumstances(&self) -> Circumstances<'a> {
        let Cache { snapshot, running, .. } = self.cache;
        Circumstances { snapshot, running, standings: self.standings, tuning: self.tuning }
    }

    /// With no budgets, the first jobs in the queue have reservations. Between rounds only the very first gets a new one.
    pub fn is_near_the_front(&self, rank: Rank) -> bool {
        let most = if self.depth >= Depth::Round { self.tuning.reservations } else { self.tuning.reservations.min(1) };
        self.cache.snapshot.timeline.reservations().filter(|other| other.rank < rank).take(most).count() < most
    }

    /// Whether the class gets a search for victims and a reservation in this pass.
    pub fn searches_for(&self, class: ClassId) -> bool {
        self.depth >= Depth::Round || self.arrivals.get(&class) == Some(&Arrival::InFront)
    }
}
