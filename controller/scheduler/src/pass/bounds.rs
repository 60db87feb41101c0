//! What the failures of one pass say of the jobs that it has yet to try.

use rackem_state::Span;

use crate::cluster::Snapshot;
use crate::placement::{Demand, Room};
use crate::preemption::Rule;
use crate::queue::JobClass;

/// Stands for any length.
pub(super) const ANY: Span = Span(u64::MAX);

#[derive(Debug)]
struct FailedSearch {
    terrain: usize,
    rule: Rule,
    room: Room,
}

#[derive(Debug, Default)]
pub(super) struct Bounds {
    /// For each terrain: the free nodes, and whether any have been taken since.
    free: Vec<Option<(Room, bool)>>,
    searches: Vec<FailedSearch>,
}

/// A job that may have the debug pool's nodes needs at least so many of the others.
fn demand_outside_pool(class: &JobClass, snapshot: &Snapshot) -> Option<Demand> {
    let demand = class.demand?;
    let spared = if class.is_confined { snapshot.timeline.debug_pool().len() * demand.piece } else { 0 };
    Some(Demand { nodes: demand.nodes.saturating_sub(spared), ..demand })
}

fn longest_in(room: Option<&mut Room>, demand: &Demand) -> Option<Span> {
    room.filter(|_| demand.nodes > 0).map_or(Some(ANY), |room| room.longest(demand))
}

impl Bounds {
    /// The longest job of the class that could start on free nodes.
    #[inline]
    pub fn longest_start(&mut self, class: &JobClass, snapshot: &Snapshot) -> Option<Span> {
        let demand = demand_outside_pool(class, snapshot)?;
        longest_in(self.free.get_mut(demand.terrain).and_then(Option::as_mut).map(|(room, _)| room), &demand)
    }

    /// The longest that could start by preempting, its victims' notice included.
    pub fn longest_preemptor(&mut self, class: &JobClass, rule: &Rule, snapshot: &Snapshot) -> Option<Span> {
        let demand = demand_outside_pool(class, snapshot)?;
        // Teams come in order of standing, so the last such search had the fewest victims.
        let mut searches = self.searches.iter_mut().rev();
        let search = searches.find(|one| one.terrain == demand.terrain && one.rule.covers(rule));
        longest_in(search.map(|search| &mut search.room), &demand)
    }

    pub fn start_failed(&mut self, terrain: usize, room: impl FnOnce() -> Room) {
        self.free.resize_with(self.free.len().max(terrain + 1), || None);
        if self.free[terrain].as_ref().is_none_or(|(_, is_loose)| *is_loose) {
            self.free[terrain] = Some((room(), false));
        }
    }

    pub fn search_failed(&mut self, terrain: usize, rule: Rule, room: Room) {
        self.searches.retain(|one| one.terrain != terrain || !rule.covers(&one.rule));
        self.searches.push(FailedSearch { terrain, rule, room });
    }

    /// Nodes have been taken or reserved.
    pub fn loosen(&mut self) {
        self.free.iter_mut().flatten().for_each(|(_, is_loose)| *is_loose = true);
    }

    /// Victims have been told to stop, and anyone may claim what their successor leaves over.
    pub fn forget_searches(&mut self) {
        self.searches.clear();
    }
}
