//! The nodes of an attempt that goes on while they stop and are replaced.

use rackem_proto::api::StepNode;
use rackem_proto::node::RosterNode;
use rackem_state::{Attempt, Job, Member, Place, SliceState};

use super::supervisors::Supervisors;

/// Whether the job is whole without the slice, so that no step waits for it.
fn has_left(state: SliceState, is_extra: bool) -> bool {
    state == SliceState::Completed || (is_extra && !state.is_active())
}

fn describe(job: &Job, attempt: &Attempt, world: &[Member], index: usize) -> Option<RosterNode> {
    let member = world.get(index)?;
    let rank = (index - world.partition_point(|other| other.role < member.role)) as u32;
    let slice = attempt.slices.at(job.spec.host_of(Place { role: member.role, rank }));
    Some(RosterNode {
        name: member.node.to_string(),
        cpus: member.resources.cpus,
        gpus: member.resources.gpus.count(),
        absent: member.vacant || slice.is_some_and(|slice| slice.state != SliceState::Running),
        is_starting: slice.is_some_and(|slice| matches!(slice.state, SliceState::Preparing | SliceState::Starting)),
        joined_ms: slice.map_or(0, |slice| slice.since.0),
        has_left: slice.map_or(member.vacant && member.extra, |slice| has_left(slice.state, slice.extra)),
    })
}

impl Supervisors {
    /// `None` if the attempt's nodes cannot change, or all of it is stopping.
    fn read_gang<T>(&self, read: impl FnOnce(&Job, &Attempt, &[Member]) -> T) -> Option<T> {
        let state = self.controller.state();
        let job = state.live_job(self.id).filter(|job| job.spec.has_slices())?;
        let attempt = job.attempt().filter(|attempt| attempt.stopped.is_none())?;
        Some(read(job, attempt, job.world(attempt, self.role)))
    }

    /// Empty if the first node has known them all since its launch.
    pub fn roster(&self) -> Vec<RosterNode> {
        let all = self.read_gang(|job, attempt, world| {
            (0..world.len()).filter_map(|index| describe(job, attempt, world, index)).collect()
        });
        all.unwrap_or_default()
    }

    /// Whether the first node may have stopped by itself, and lost its record of the steps.
    pub fn may_have_lost_steps(&self) -> bool {
        let first = self.read_gang(|job, attempt, world| describe(job, attempt, world, 0));
        first.flatten().is_some_and(|first| first.joined_ms > 0)
    }

    /// Whether the job goes on without what ran on the node when the step was laid out.
    pub fn has_lost(&self, node: &StepNode) -> bool {
        let Some(now) = self.read_gang(|job, attempt, world| describe(job, attempt, world, node.node_rank as usize))
        else {
            return false;
        };
        let is_same = now.is_some_and(|now| !now.absent && now.name == node.name && now.joined_ms == node.joined_ms);
        !is_same || node.name.parse().is_ok_and(|name| !self.is_up(&name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_waits_for_what_starts_or_must_come_back() {
        use SliceState::*;
        let left = |is_extra| {
            let states = [Preparing, Starting, Running, Stopping, Waiting, Completed];
            Vec::from_iter(states.into_iter().filter(|state| has_left(*state, is_extra)))
        };
        assert_eq!(left(false), [Completed]);
        assert_eq!(left(true), [Stopping, Waiting, Completed]);
    }
}
