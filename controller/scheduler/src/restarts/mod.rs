//! Restarts in place the gangs that keep their nodes after a fault, ahead of the queue.
//!
//! A gang that finds no replacement keeps its nodes for up to `keep_gang`, and is then queued like any other.

mod gaps;
mod spares;
mod window;

use gaps::GapSearch;
use rackem_state::{Job, JobState};
pub(crate) use spares::gang_of;
pub(crate) use window::{deadline, patience};

use crate::cluster::Candidate;
use crate::cluster::jobs::has_budgets;
use crate::decision::Decision;
use crate::placement::{Claimants, Request, equip, short_of_channels};
use crate::preemption::{Circumstances, Rule};

pub(crate) fn find(job: &Job, candidate: Candidate, rule: &Rule, claimants: &Claimants, at: Circumstances) -> Decision {
    let (snapshot, shape, is_early) = (at.snapshot, job.next_shape(), window::is_early(job, at.tuning));
    let Ok(request) = Request::of(&shape, &snapshot.capacity) else { return Decision::Disband };
    let with_pool = Candidate { may_use_pool: candidate.may_use_pool || is_early, ..candidate };
    let Some(search) = GapSearch::new(job, &request.roles[0], with_pool, is_early, at) else {
        return Decision::Disband;
    };
    let may_wait = deadline(job, snapshot.state(), at.tuning).is_some_and(|time| snapshot.now() < time);
    let otherwise = if may_wait { Decision::Wait } else { Decision::Disband };
    if job.state == JobState::Stopping {
        // The queue would take a free tray while the survivors stop.
        let nodes = snapshot.capacity.nodes.names(&search.free_replacements());
        return if may_wait && !nodes.is_empty() { Decision::Keep(nodes) } else { otherwise };
    }
    let Some(eviction) = search.run(has_budgets(snapshot.state()).then_some(rule)) else { return otherwise };
    match equip(&request, &eviction.placement, |info| info.node.free()) {
        Ok(members) if eviction.victims.is_empty() && members.len() == request.size() => {
            Decision::Start(gang_of(job, members, &candidate, snapshot))
        }
        _ if short_of_channels(&request, &eviction.placement, claimants, &eviction.victims).is_some() => otherwise,
        _ => Decision::Preempt(eviction),
    }
}
