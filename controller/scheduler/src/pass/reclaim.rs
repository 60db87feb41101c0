//! Preemptions that are for no job: of nodes that an operator has booked, and for the debug pool.

use std::collections::BTreeSet;

use rackem_state::{Booking, JobId, Shape};

use crate::cluster::jobs::DEBUG_NODES;
use crate::cluster::{NodeId, RunningJob, closing};
use crate::debug_pool::{self, DebugPool};
use crate::placement::Request;
use crate::preemption::{Circumstances, Rule, VictimSearch, victims};

/// Those past their leases on nodes that have closed to them.
pub(super) fn from_booking(booking: &Booking, at: Circumstances) -> Vec<JobId> {
    let (state, now) = (at.snapshot.state(), at.snapshot.now());
    if now < closing(booking, state) || booking.end <= now {
        return Vec::new();
    }
    let holds = booking.nodes.iter().filter_map(|name| state.node(name)).flat_map(|node| &node.holds);
    let jobs = holds.filter(|hold| !hold.extra).filter_map(|hold| state.holder(hold));
    let jobs = jobs.filter(|job| at.running.has_expired(job.id) && !booking.admits_job(job));
    BTreeSet::from_iter(jobs.map(|job| job.id)).into_iter().collect()
}

/// Those whose nodes would make one more pair of the pool whole.
pub(super) fn for_pool(pool: &DebugPool, at: Circumstances) -> Option<Vec<JobId>> {
    let capacity = &at.snapshot.capacity;
    let missing = Some(debug_pool::size(capacity) - pool.sound.len()).filter(|missing| *missing > 0)?;
    let shape = Shape { nodes: missing.min(DEBUG_NODES) as u32, ..Shape::default() };
    let request = Request::of(&shape, capacity).ok()?;
    // One that only fits by using the pool would be back on it at once.
    let leaves_room = |(running, _): &(&RunningJob, f64)| {
        capacity.state().job(running.id.job).is_some_and(|job| !debug_pool::is_crowded_by(job, capacity))
    };
    let (rule, is_open) = (Rule::for_debug_jobs(at.tuning), |node: NodeId| !pool.sound.contains(&node));
    let mut search = VictimSearch::new(at.snapshot, debug_pool::candidate());
    let eviction = search.run(&request, victims(&rule, at).filter(leaves_room), &is_open)?;
    Some(eviction.victims).filter(|victims| !victims.is_empty())
}
