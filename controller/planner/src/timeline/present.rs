//! The cluster as a job sees it that would start right now.

use std::collections::BTreeSet;

use super::{Owner, Seeker, Timeline};
use crate::placement::{Look, Outlook, Request};

impl Timeline {
    /// The cluster for a start right now, heeding the windows that `heeds` picks.
    pub fn present<'a>(&'a self, request: &'a Request, seeker: &'a Seeker, heeds: fn(&Owner) -> bool) -> Present<'a> {
        Present { timeline: self, request, seeker, heeds, shunned: BTreeSet::new() }
    }
}

pub(crate) struct Present<'a> {
    timeline: &'a Timeline,
    request: &'a Request<'a>,
    seeker: &'a Seeker<'a>,
    heeds: fn(&Owner) -> bool,
    /// Nodes to leave out for some other reason.
    pub shunned: BTreeSet<usize>,
}

impl Outlook for Present<'_> {
    fn nodes(&self) -> impl Iterator<Item = usize> {
        self.request.capacity.open.iter().copied()
    }

    #[inline]
    fn look(&self, node: usize) -> Look {
        let spot = &self.request.capacity.spots[node];
        let usable = spot.in_service
            && !self.shunned.contains(&node)
            && !self.timeline.is_barred(node, self.seeker, self.timeline.now, self.heeds);
        Look {
            available: usable && self.request.need(node).is_some_and(|need| spot.free.covers(need)),
            idle: usable && spot.is_idle() && !self.timeline.is_spoken_for(node, self.seeker),
            preference: u64::from(spot.free.gpus.count()) << 32 | u64::from(spot.free.cpus),
        }
    }

    fn is_clear(&self, unit: usize) -> bool {
        self.timeline.is_clear(self.request, self.seeker, unit, self.timeline.now, self.heeds)
    }
}
