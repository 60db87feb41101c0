//! The parts of a pass that are for running jobs: their slices, their spares and their sizes.

use std::sync::Arc;

use rackem_state::command::{AddSpares, AllocateSlice, ChangeSlice, ResizeGang, SliceStep, Stop, StopSlice};
use rackem_state::{AttemptId, Command, Job, JobId, Outcome, Place, Resize, RoleId, Slice, Time};
use rackem_text::count;

use super::Pass;
use super::pace::{Depth, SliceWait};
use crate::restarts::slices::{self, Search, Vicinity};
use crate::{caps, restarts, sizes};

/// The nodes by which a role grows in one pass. Each new extra costs time in proportion to the size of its job.
const GROWTH_PER_PASS: usize = 64;

impl Pass<'_> {
    fn changing_jobs(&self) -> Vec<JobId> {
        self.cache.changing.iter().copied().collect()
    }

    /// As it is after the decisions so far, unless one of those has stopped it.
    fn running_job(&self, id: JobId) -> Option<Arc<Job>> {
        self.cache.at_hand.set(Some(id));
        self.cache.state().job(id).filter(|job| job.active_attempt().is_some()).cloned()
    }

    fn wake_at(&mut self, times: impl IntoIterator<Item = Time>) {
        let later = times.into_iter().filter(|time| *time > self.now);
        self.pace.next_change = later.chain(self.pace.next_change).min();
    }

    fn change_slice(&mut self, job: &Job, first: Place, step: SliceStep) -> bool {
        let Some((attempt, own)) = job.live_attempt() else { return false };
        let launch = own.member_at(first).map(|member| member.launch).unwrap_or_default();
        self.issue(Command::ChangeSlice(ChangeSlice { attempt, first, launch, step }))
    }

    /// Finds nodes for the slices that have lost theirs.
    pub(super) fn restart_slices(&mut self) {
        let given = self.nodes_given;
        for id in self.changing_jobs() {
            let Some(job) = self.running_job(id).filter(|job| self.cache.state().may_start_slices(job)) else {
                continue;
            };
            let all = job.attempt().into_iter().flat_map(|attempt| &attempt.slices.list);
            for slice in all.filter(|slice| slices::needs_nodes(slice)) {
                self.wake_at(slices::wakes(slice));
                let Some(job) = self.running_job(id).filter(|_| !self.is_full()) else { break };
                self.restart_slice(&job, slice);
            }
        }
        // They may have taken nodes of the pool, which must have its new ones before the queue takes those.
        if self.nodes_given > given {
            self.cache.draw_pool();
        }
        self.cache.at_hand.set(None);
    }

    /// One that has found nothing looks again for free nodes when some may have come, and for victims in the next round.
    fn restart_slice(&mut self, job: &Job, slice: &Slice) {
        let Some((attempt, _)) = job.live_attempt() else { return };
        let wait = SliceWait { attempt, first: slice.first, since: slice.since };
        let has_searched = self.pace.unplaced_slices.contains(&wait);
        if has_searched && self.depth == Depth::Arrivals && !self.cache.events.opening {
            return;
        }
        let reach = if has_searched { Search::FreeNodes } else { Search::Victims };
        match slices::find(job, slice, reach, self.view().circumstances()) {
            Some(step) => {
                self.pace.unplaced_slices.remove(&wait);
                self.change_slice(job, slice.first, step);
                self.nodes_given += slice.nodes as usize;
            }
            None if slice.claim.is_empty() => _ = self.pace.unplaced_slices.insert(wait),
            None => {}
        }
    }

    /// Stops the extras whose nodes, or whose part of a cap, are wanted.
    pub(super) fn give_way(&mut self) {
        let mut yields = sizes::yields(&self.cache.snapshot);
        for claimant in self.cache.claimants.values() {
            yields.make_room_under_caps(&claimant.job, &self.cache.snapshot);
        }
        let sizes::Yields { places, next } = yields;
        self.wake_at(next);
        // From the top, so that an extra leaves no hole unless one above it stays.
        for ((attempt, place), by) in places.into_iter().rev() {
            self.stop_extra(attempt, place, by);
        }
        self.cache.at_hand.set(None);
    }

    fn stop_extra(&mut self, attempt: AttemptId, place: Place, by: String) {
        let Some(job) = self.running_job(attempt.job) else { return };
        if job.id.is_test() {
            self.issue(Command::Stop(Stop { attempt, outcome: Outcome::Cancelled, failure: None, blamed: Vec::new() }));
            return;
        }
        if job.spec.resize == Some(Resize::Restart) {
            self.issue(Command::ResizeGang(ResizeGang { attempt, by, grows: false }));
            return;
        }
        let slice = job.attempt().and_then(|own| own.slices.at(place));
        if let Some(slice) = slice.filter(|slice| slice.state.is_active() && !self.is_full()) {
            let stop = StopSlice { outcome: Outcome::Preempted, failure: None, by: Some(by) };
            self.change_slice(&job, slice.first, SliceStep::Stop(stop));
        }
    }

    /// Gives what the queue has left over to the jobs that lack spares, and then to those that can grow.
    pub(super) fn use_leftovers(&mut self) {
        if self.depth == Depth::Arrivals || self.cache.changing.is_empty() {
            return;
        }
        let jobs = self.changing_jobs();
        jobs.iter().for_each(|id| self.refill_spares(*id));
        let resizes = |id: &JobId| self.running_job(*id).is_some_and(|job| job.spec.resize.is_some());
        let growing = Vec::from_iter(jobs.into_iter().filter(resizes));
        // A job takes a whole segment however large that is, so the others may have as much.
        let steps = growing.iter().filter_map(|id| {
            self.running_job(*id)?.spec.shape.placed_roles().map(|(_, role)| role.step() as usize).max()
        });
        let most = steps.fold(GROWTH_PER_PASS, usize::max);
        // First each has an equal part, and then whatever the others could not use.
        for sharers in [growing.len(), 1].into_iter().take(growing.len()) {
            let (part, given) = (self.cache.snapshot.capacity.count_unused().div_ceil(sharers), self.nodes_given);
            if part > 0 {
                growing.iter().for_each(|id| self.grow(*id, part.min(most)));
            }
            if part > most && self.nodes_given > given {
                self.pace.cut_short(Depth::Starts);
                break;
            }
        }
        self.cache.at_hand.set(None);
    }

    fn refill_spares(&mut self, id: JobId) {
        let Some(job) =
            self.running_job(id).filter(|job| restarts::lacks_spares(job, self.cache.state()) && !self.is_full())
        else {
            return;
        };
        let spares = restarts::refill(&job, &self.cache.snapshot);
        let is_allowed = !spares.is_empty() && caps::may_add(&job, &spares, &self.cache.snapshot.capacity);
        if let Some((attempt, _)) = job.live_attempt().filter(|_| is_allowed) {
            self.issue(Command::AddSpares(AddSpares { attempt, spares }));
        }
    }

    fn grow(&mut self, id: JobId, most: usize) {
        let may_grow = |job: &Arc<Job>| self.cache.state().may_start_slices(job) && !self.is_full();
        let Some(job) = self.running_job(id).filter(may_grow) else { return };
        let Some((attempt, _)) = job.live_attempt() else { return };
        if job.spec.resize == Some(Resize::Restart) {
            let due = sizes::next_growth(&job, self.view().circumstances());
            self.wake_at(due);
            if due <= Some(self.now)
                && let Some(size) = sizes::size_worth_a_restart(&job, self.view().circumstances())
            {
                let by = format!("to grow to {}", count(size, "node"));
                self.issue(Command::ResizeGang(ResizeGang { attempt, by, grows: true }));
            }
            return;
        }
        for (role, _) in job.spec.shape.placed_roles().filter(|(_, role)| role.most.is_some()) {
            let Some(job) = self.running_job(id) else { return };
            let segments = sizes::grow_live(&job, role, most, self.view().circumstances()).unwrap_or_default();
            let _ = segments.iter().try_for_each(|nodes| self.add_extra(id, role, nodes));
            let next = self.running_job(id).and_then(|job| job.next_extra(role, self.now));
            self.wake_at(next.and_then(|next| next.not_before));
        }
    }

    fn add_extra(&mut self, id: JobId, role: RoleId, nodes: &[crate::cluster::NodeId]) -> Option<()> {
        let job = self.running_job(id).filter(|_| !self.is_full())?;
        let next = job.next_extra(role, self.now).filter(|next| next.not_before <= Some(self.now))?;
        let shape = restarts::ranked_shape(&job);
        let members =
            Vicinity::of(&job, &shape, &next, &self.cache.snapshot)?.equip(&shape, job.attempt()?, &next, nodes)?;
        if !caps::may_add(&job, &members, &self.cache.snapshot.capacity) {
            return None;
        }
        self.nodes_given += members.len();
        self.change_slice(&job, next.first, SliceStep::Allocate(AllocateSlice { members })).then_some(())
    }
}
