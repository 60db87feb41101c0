//! The one stop path: stop, release each node, end the attempt, and then finish or requeue the job.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::RefusalKind::{Conflict, Invalid};
use super::launch::last_attempt;
use super::slice_stop::Crash;
use super::{Change, Refusal};
use crate::command::{Freed, Release, Settle, Stop};
use crate::{
    AttemptId, Backoff, ChannelUse, Ended, Failure, Hold, Job, JobState, Liveness, Node, NodeName, Outcome, Place,
    SliceState, Stopped,
};

/// Whether a stop must go on waiting for this hold.
pub(super) fn is_awaited(job: &Job, node: &Node, hold: &Hold, may_have_run: bool) -> bool {
    let silent = node.liveness == Liveness::Down || (node.liveness == Liveness::Suspect && !may_have_run);
    // Only the planner knows when a silent node's tasks have been frozen, or stopped by `--fence-after`.
    let may_run = may_have_run && (hold.awaits_fence() || job.spec.fence_after.is_some());
    !hold.fenced && (!silent || may_run)
}

/// With no node reachable and no permit to go by, a gang or a slice may be running well behind a partition, and may yet
/// complete. `left` are its holds that have not ended.
pub(super) fn could_run_twice<'a>(job: &Job, stopped: &Stopped, mut left: impl Iterator<Item = &'a Hold>) -> bool {
    // The nodes that could be reached may all have been released with their slices.
    let is_all_fenced = job.spec.has_slices() && left.all(|hold| hold.fenced);
    stopped.released == 0 && !is_all_fenced
}

/// Whether the stopped attempt's work is done only if its own count has the success of the tasks at this place. A slice
/// that had been stopped by itself keeps its own.
fn must_succeed(job: &Job, id: AttemptId, place: Place) -> bool {
    let slice = job.attempt_numbered(id.number).and_then(|attempt| attempt.slices.at(job.spec.host_of(place)));
    let has_work = slice.is_none_or(|slice| match slice.state {
        SliceState::Stopping | SliceState::Waiting | SliceState::Completed => false,
        SliceState::Starting | SliceState::Running => true,
        SliceState::Preparing => !slice.extra,
    });
    has_work && !job.spec.role(place.role).sidecar
}

/// Whether each slice that the attempt cannot do without, and that had been stopped by itself, has done its work.
fn are_stopped_slices_done(job: &Job, id: AttemptId) -> bool {
    let slices = job.attempt_numbered(id.number).into_iter().flat_map(|attempt| &attempt.slices.list);
    slices.filter(|slice| !slice.extra && slice.stopped.is_some()).all(|slice| job.has_work_done_in(slice))
}

/// Makes a success of the stopped attempt if all of its work turns out to be done. Returns whether it did.
fn complete_if_done(job: &mut Job, id: AttemptId) -> bool {
    let members = job.attempt_numbered(id.number).into_iter().flat_map(|attempt| attempt.placed_members());
    let awaited = members.filter(|(place, _)| must_succeed(job, id, *place)).count();
    let are_slices_done = are_stopped_slices_done(job, id);
    let Some(attempt) = job.attempts.iter_mut().find(|attempt| attempt.number == id.number) else { return false };
    let attempt = Arc::make_mut(attempt);
    let Some(stopped) = &mut attempt.stopped else { return false };
    // The stop came from not knowing that the work was done, unless a person asked for it by the job's name.
    let unaware =
        matches!(stopped.outcome, Outcome::NodeFailed | Outcome::TimedOut | Outcome::Preempted | Outcome::Stalled)
            || (stopped.outcome == Outcome::Requeued && attempt.first_failure.is_some());
    let done_after_all = unaware && stopped.succeeded as usize == awaited && are_slices_done;
    if done_after_all {
        (stopped.outcome, attempt.first_failure) = (Outcome::Completed, None);
    }
    done_after_all
}

impl Change<'_> {
    pub(super) fn stop(&mut self, Stop { attempt: id, outcome, failure, blamed }: Stop) -> Result<(), Refusal> {
        let mut job = self.job_at(id, |attempt| attempt.stopped.is_none())?;
        if outcome == Outcome::Completed && job.state != JobState::Running {
            return Err(Invalid.because(format!("{id} cannot complete before it has started")));
        }
        if outcome == Outcome::Preempted {
            return Err(Invalid.because("a preemption has its own command, which checks the lease"));
        }
        for name in &blamed {
            let own = failure.as_ref().filter(|failure| failure.node == *name);
            self.back_off(name, format!("{id}: {}", own.map_or("it did not prepare", |failure| &failure.message)));
        }
        if outcome == Outcome::Aborted && job.state == JobState::Running && job.spec.has_slices() {
            self.requeue_for_slice(&mut job, failure, None);
            self.save(job);
            return Ok(());
        }
        // A job with no tasks of its own cannot crash. It fails when its caller has gone.
        let has_tasks = matches!(job.spec.first_step.kind, None | Some(crate::Kind::Batch));
        if outcome == Outcome::Failed && job.state == JobState::Running && job.spec.has_slices() && has_tasks {
            let crash = Crash::of_gang(&job, self.state.now(), failure);
            self.stop_for_crash(&mut job, crash);
            self.save(job);
            return Ok(());
        }
        self.begin_stop(&mut job, outcome, failure, None);
        // A job that is diverted to other nodes waits only if its record says so.
        let pauses = outcome == Outcome::Aborted && blamed.is_empty() && job.false_starts.is_none();
        if let Some(attempt) = last_attempt(&mut job).filter(|_| pauses) {
            attempt.stopped.iter_mut().for_each(|stopped| stopped.pauses = self.state.at_level(2));
        }
        self.save(job);
        Ok(())
    }

    pub(super) fn back_off(&mut self, name: &NodeName, reason: String) {
        // Several jobs that fail together on one node are one failure.
        let Some(node) = self.state.node(name).filter(|node| node.backoff.is_none()) else { return };
        let strikes = node.strikes.saturating_add(1);
        let until = self.state.now() + self.state.policy().backoff(strikes, self.state.restart_rules());
        self.state.edit_node(name, |node| (node.strikes, node.backoff) = (strikes, Some(Backoff { until, reason })));
    }

    /// Tells every node of the job's live attempt to stop. The caller saves the job.
    pub(super) fn begin_stop(&mut self, job: &mut Job, outcome: Outcome, failure: Option<Failure>, by: Option<String>) {
        let outcome = match outcome {
            Outcome::NodeFailed | Outcome::Aborted if job.may_have_run() => Outcome::NodeFailed,
            Outcome::NodeFailed => Outcome::Aborted,
            outcome => outcome,
        };
        self.stop_as(job, Stopped::new(outcome, self.state.now(), by), failure);
    }

    /// The same, for a slice that has crashed by itself and cannot start again. The job goes through the queue.
    pub(super) fn requeue_for_slice(&mut self, job: &mut Job, failure: Option<Failure>, by: Option<String>) {
        // Another slice's crash that has yet to be booked would otherwise never count.
        let unbooked = job.unbooked_crashes().min_by_key(|slice| slice.stop_sequence).map(Crash::of);
        if let Some(crash) = unbooked {
            return self.stop_for_crash(job, crash);
        }
        self.stop_as(job, Stopped { pauses: true, ..Stopped::new(Outcome::Requeued, self.state.now(), by) }, failure);
    }

    fn stop_as(&mut self, job: &mut Job, stopped: Stopped, failure: Option<Failure>) {
        if job.awaits_checks() {
            job.investigation = None;
        }
        let (job_id, index, may_have_run) = (job.id, self.state.index(), job.may_have_run());
        let Some(attempt) = last_attempt(job) else { return };
        let Stopped { outcome, pauses, .. } = stopped;
        attempt.stopped = Some(stopped);
        attempt.exit_code = failure.as_ref().and_then(|failure| failure.exit_code);
        attempt.first_failure = failure;
        let id = AttemptId { job: job_id, number: attempt.number };
        for member in attempt.with_spares() {
            self.state.edit_node(&member.node, |node| {
                node.holds.retain(|hold| hold.attempt != id || !hold.spare);
                let own = node.holds.iter_mut().filter(|hold| hold.attempt == id);
                own.for_each(|hold| hold.stopped_at = hold.stopped_at.or(Some(index)));
            });
        }
        for slice in attempt.slices.list.iter_mut().filter(|slice| !slice.claim.is_empty()) {
            Arc::make_mut(slice).claim.clear();
        }
        // A task's failure or a stall may yet turn out to be a node's. A first start that is aborted has no place to keep.
        let may_be_mended = match outcome {
            Outcome::NodeFailed | Outcome::Failed | Outcome::Stalled => may_have_run,
            Outcome::Aborted => attempt.mended || !attempt.spares.is_empty(),
            Outcome::Requeued => attempt.first_failure.is_some() && may_have_run && !pauses,
            Outcome::Completed | Outcome::Cancelled | Outcome::TimedOut | Outcome::Preempted => false,
        };
        if may_be_mended {
            self.keep_gang(job);
        }
        // The last slice's success may have come since the stop was decided, and left no hold to be released.
        if job.spec.has_slices() {
            complete_if_done(job, id);
        }
        job.state = JobState::Stopping;
        self.end_if_stopped(job);
    }

    pub(super) fn release(&mut self, mut release: Release) -> Result<(), Refusal> {
        // A look that the node took before it knew of the stop proves nothing: it might start the tasks afterwards.
        release.nodes.retain(|freed| {
            let hold = self.state.node(&freed.node).and_then(|node| node.hold(release.attempt.launch(freed.launch)));
            hold.and_then(|hold| hold.stopped_at).is_some_and(|stop| freed.acted_on >= stop)
        });
        if release.nodes.is_empty() {
            return Err(Conflict.because(format!("none of these nodes has confirmed the stop of {}", release.attempt)));
        }
        self.free(release);
        Ok(())
    }

    /// Ends holds whose processes are known to be gone, and records how they ended.
    pub(super) fn free(&mut self, Release { attempt: id, nodes, failure, exit_code, steps }: Release) {
        let sequence = self.state.next_sequence();
        let (mut ended, mut has_late_success) = (Vec::new(), false);
        for Freed { node: name, succeeded, launch, .. } in nodes {
            let Some(hold) = self.state.node(&name).and_then(|node| node.hold(id.launch(launch))).cloned() else {
                continue;
            };
            self.state.channels.note_use(ChannelUse { domain: hold.domain.clone(), channel: hold.channel, sequence });
            self.state.edit_node(&name, |node| node.holds.retain(|other| other.id() != hold.id()));
            has_late_success |= succeeded && !hold.adopted && self.note_late_success(&hold);
            ended.extend((!hold.adopted && !hold.abandoned).then_some((name, hold, succeeded)));
        }
        if let Ok(job) = self.job_at(id, |attempt| attempt.stopped.is_none() && !ended.is_empty()) {
            return self.free_slices(job, ended);
        }
        let counts = |hold: &Hold| self.state.job(id.job).is_some_and(|job| must_succeed(job, id, hold.place()));
        let released = ended.len() as u32;
        let succeeded = ended.iter().filter(|(_, hold, succeeded)| *succeeded && counts(hold)).count() as u32;

        let is_news = released > 0 || has_late_success;
        let Some(mut job) = self.state.job(id.job).filter(|_| is_news).map(|job| Job::clone(job)) else { return };
        let is_last = job.attempt().is_some_and(|attempt| attempt.number == id.number);
        let Some(attempt) = job.attempts.iter_mut().find(|attempt| attempt.number == id.number) else { return };
        let attempt = Arc::make_mut(attempt);
        let Some(stopped) = &mut attempt.stopped else { return };
        stopped.released += released;
        stopped.succeeded += succeeded;
        attempt.exit_code = attempt.exit_code.or(exit_code);
        attempt.first_failure = attempt.first_failure.take().or(failure);
        // Each role's first node has a list of its own.
        let lists = Vec::from_iter(attempt.steps.take().into_iter().chain(steps));
        attempt.steps = (is_last && !lists.is_empty()).then(|| lists.concat().into());

        let done_after_all = complete_if_done(&mut job, id);
        if is_last && job.state == JobState::Stopping {
            self.end_if_stopped(&mut job);
        } else if is_last && done_after_all && job.state != JobState::Cancelled {
            self.finish(&mut job, JobState::Completed);
        }
        self.save(job);
    }

    /// The attempt runs on, so these holds were of slices that have stopped.
    fn free_slices(&mut self, mut job: Job, ended: Vec<(NodeName, Hold, bool)>) {
        let mut slices = BTreeMap::new();
        for (name, hold, succeeded) in ended {
            let Some(known) = job.slice_of(&hold).cloned() else { continue };
            self.note_slice_release(&mut job, slices.entry(known.first).or_insert(known), &name, hold, succeeded);
        }
        for slice in slices.into_values() {
            // An earlier one may have taken the attempt with it.
            if job.active_attempt().is_some() {
                self.end_slice_if_stopped(&mut job, slice);
            }
        }
        self.save(job);
    }

    /// Ends a stopping attempt once every node that can answer has. The caller saves the job.
    pub(super) fn end_if_stopped(&mut self, job: &mut Job) {
        let Some((id, attempt)) = job.live_attempt() else { return };
        let Some(stopped) = &attempt.stopped else { return };
        let may_have_run = job.may_have_run();
        let holds = || {
            attempt.members.iter().filter(|member| !member.vacant).filter_map(|member| {
                let node = self.state.node(&member.node)?;
                Some((node, node.hold(id.launch(member.launch))?))
            })
        };
        let awaited = holds().any(|(node, hold)| is_awaited(job, node, hold, may_have_run));
        let would_restart = matches!(stopped.outcome, Outcome::NodeFailed | Outcome::Requeued | Outcome::Preempted)
            || job.spec.retry.covers(stopped.outcome, attempt.exit_code);
        let could_run_twice = may_have_run
            && would_restart
            && job.cancelled_by.is_none()
            && could_run_twice(job, stopped, holds().map(|(_, hold)| hold));
        if !awaited && !could_run_twice {
            self.end_attempt(job);
        }
    }

    pub(super) fn settle(&mut self, Settle { attempt: id }: Settle) -> Result<(), Refusal> {
        let mut job = self.job_at(id, |attempt| attempt.stopped.is_some())?;
        self.end_attempt(&mut job);
        self.save(job);
        Ok(())
    }

    pub(super) fn end_attempt(&mut self, job: &mut Job) {
        let may_have_run = job.may_have_run();
        let Some(attempt) = last_attempt(job) else { return };
        attempt.ended_at.get_or_insert(self.state.now());
        let outcome = attempt.stopped.as_ref().map(|stopped| stopped.outcome);
        if job.awaits_checks() {
            // It stays stopping until they have shown whose fault its crash was.
            if job.cancelled_by.is_none() {
                return;
            }
            job.investigation = None;
        }
        self.note_evidence(job);
        let tries_again = self.reckon(job);
        match outcome {
            _ if tries_again => job.state = JobState::Pending,
            Some(Outcome::Completed) => self.finish(job, JobState::Completed),
            Some(Outcome::Failed | Outcome::Stalled) => self.finish(job, JobState::Failed),
            Some(Outcome::TimedOut) => self.finish(job, JobState::TimedOut),
            Some(Outcome::Cancelled) => self.finish(job, JobState::Cancelled),
            _ if job.cancelled_by.is_some() => self.finish(job, JobState::Cancelled),
            _ if may_have_run && !job.spec.requeue => self.finish(job, JobState::Failed),
            _ => job.state = JobState::Pending,
        }
    }

    pub(super) fn finish(&mut self, job: &mut Job, state: JobState) {
        job.state = state;
        job.ended = Some(Ended { at: self.state.now(), sequence: self.state.next_sequence() });
        // An operator's hold stays, or cancel and requeue would shake it off.
        if !job.held_by_operator {
            job.held_by = None;
        }
    }
}
