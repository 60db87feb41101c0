//! Stops one slice, and decides what follows: it waits for nodes, or it takes the whole attempt with it.

use std::sync::Arc;

use super::RefusalKind::{Conflict, Invalid};
use super::launch::last_attempt;
use super::stop::{could_run_twice, is_awaited};
use super::{Change, Refusal};
use crate::attempt::gpus_of;
use crate::command::StopSlice;
use crate::{
    AttemptId, ChannelId, Failure, Hold, Job, NodeName, Outcome, PastLaunch, Place, Slice, SliceOutage, SliceState,
    Span, Stopped, Strikes, Time, limits,
};

/// A slice that has run for this long may have its crashes excused anew.
const EXCUSES_LAST: Span = Span::days(1);

/// An outage explains no quick crash of a slice that has had this many excused, or it could loop for ever.
const MOST_EXCUSES: u32 = 3;

/// How long a slice may have been back when its peers crash for its loss. PyTorch gives NCCL 10 minutes.
const AFTERMATH: Span = Span::minutes(15);

fn note_mishap(nodes: &mut Vec<NodeName>, node: &NodeName) {
    nodes.push(node.clone());
    nodes.drain(..nodes.len().saturating_sub(limits::MISHAPS_KEPT));
}

/// The crash of one slice's tasks, or of those that are in no slice.
pub(super) struct Crash {
    /// When they were told to start.
    committed_at: Option<Time>,
    at: Time,
    failure: Option<Failure>,
    /// See [`Slice::first_crash`].
    first: Option<Failure>,
}

impl Crash {
    pub(super) fn of_gang(job: &Job, at: Time, failure: Option<Failure>) -> Crash {
        Crash { committed_at: job.attempt().and_then(|attempt| attempt.committed_at), at, failure, first: None }
    }

    /// That for which the slice was stopped.
    pub(super) fn of(slice: &Slice) -> Crash {
        let at = slice.stopped.as_ref().map_or(slice.since, |stopped| stopped.at);
        Crash { committed_at: slice.committed_at, at, failure: slice.failure.clone(), first: slice.first_crash.clone() }
    }
}

fn outage(outcome: Outcome, cause: Option<Failure>) -> Option<SliceOutage> {
    Some(SliceOutage { cause: cause?, is_planned: outcome == Outcome::Requeued, ended_at: None })
}

impl Job {
    /// Whether any node outside the slice has work to go on with.
    pub(super) fn runs_on_without(&self, slice: &Slice) -> bool {
        self.active_places().any(|place| !slice.has(place))
    }

    /// Those of the current attempt that have a node of their own, and have not been told to stop by themselves.
    pub fn active_places(&self) -> impl Iterator<Item = Place> {
        self.attempt().into_iter().flat_map(move |attempt| {
            let places = attempt.placed_members().map(|(place, _)| place);
            places.filter(move |place| !self.spec.shape.role(place.role).rides && attempt.slices.is_active_at(*place))
        })
    }

    /// The outage of a slice that is away through a node's fault, or had been shortly before this time.
    pub fn outage_before(&self, time: Time) -> Option<&SliceOutage> {
        let outages = self.core_slices().filter_map(|one| one.outage.as_ref());
        let recent = outages.filter(|outage| outage.ended_at.is_none_or(|end| time.since(end) < AFTERMATH));
        recent.max_by_key(|outage| (outage.ended_at.is_none(), outage.ended_at))
    }

    /// The slices that have crashed and are still stopping. A crash is booked only at the end of its stop.
    pub(super) fn unbooked_crashes(&self) -> impl Iterator<Item = &Slice> {
        self.core_slices().filter(|one| one.state == SliceState::Stopping && one.outcome() == Some(Outcome::Failed))
    }

    /// Of the crashes since then whose slices have not started again, the one that began them.
    fn first_crash_since(&self, time: Time) -> Option<Failure> {
        let is_recent_crash = |stopped: &Stopped| stopped.outcome == Outcome::Failed && stopped.at >= time;
        let crashed = self.core_slices().filter(|one| one.stopped.as_ref().is_some_and(is_recent_crash));
        let first = crashed.min_by_key(|one| one.stop_sequence)?;
        first.first_crash.clone().or_else(|| first.failure.clone())
    }

    /// A node's fault has explained that crash, so those that followed it stand by themselves.
    fn excuse_crash(&mut self, crash: &Option<Failure>) {
        let slices = last_attempt(self).into_iter().flat_map(|attempt| &mut attempt.slices.list);
        for follower in slices.filter(|one| crash.is_some() && one.first_crash == *crash) {
            Arc::make_mut(follower).first_crash = None;
        }
    }

    fn core_slices(&self) -> impl Iterator<Item = &Slice> {
        self.attempt().into_iter().flat_map(|attempt| &attempt.slices.list).map(Arc::as_ref).filter(|one| !one.extra)
    }
}

impl Change<'_> {
    pub(super) fn order_slice_stop(&mut self, job: &mut Job, mut slice: Slice, stop: StopSlice) -> Result<(), Refusal> {
        let StopSlice { outcome, failure, by } = stop;
        let is_allowed = match outcome {
            Outcome::Preempted => slice.extra,
            Outcome::Failed | Outcome::NodeFailed | Outcome::Aborted | Outcome::Requeued => failure.is_some(),
            Outcome::Completed | Outcome::Cancelled | Outcome::TimedOut | Outcome::Stalled => false,
        };
        if !is_allowed {
            return Err(Invalid.because("a slice does not stop by itself for that"));
        }
        if slice.state == SliceState::Stopping
            && (slice.outcome(), outcome) != (Some(Outcome::Failed), Outcome::NodeFailed)
        {
            return Err(Conflict.because(format!("that part of job {} is stopping already", job.id)));
        }
        slice.excuses += u32::from(slice.state == SliceState::Stopping);
        self.stop_slice(job, slice, outcome, failure, by);
        Ok(())
    }

    fn first_recent_crash(&self, job: &Job) -> Option<Failure> {
        let recent = self.state.restart_rules().quick_failure;
        job.first_crash_since(Time(self.state.now().0.saturating_sub(recent.0)))
    }

    /// Stops the whole attempt for a crash, or for whatever led to that.
    pub(super) fn stop_for_crash(&mut self, job: &mut Job, Crash { committed_at, at, failure, first }: Crash) {
        let (now, rules) = (self.state.now(), *self.state.restart_rules());
        let failure = first.or_else(|| self.first_recent_crash(job)).or(failure);
        let status = failure.as_ref().and_then(|failure| failure.exit_code);
        let is_final = status.is_some_and(|status| job.spec.retry.never_on_exit.contains(status));
        // A program that cannot do without the segment that a node's fault took is not to blame.
        if let Some(outage) = job.outage_before(at).filter(|_| !is_final) {
            let cause = failure.map_or_else(|| outage.cause.clone(), |crash| outage.explain(crash));
            return self.begin_stop(job, Outcome::NodeFailed, Some(cause), None);
        }
        // The attempt's end goes by when the gang began, which would take a new crash for part of an earlier one.
        let latest_start = job.unbooked_crashes().map(|one| one.committed_at).fold(committed_at, Ord::max);
        if let Some(attempt) = last_attempt(job).filter(|own| !own.slices.has_counted(latest_start, now, &rules)) {
            attempt.slices.struck_at = None;
        }
        self.begin_stop(job, Outcome::Failed, failure, None);
    }

    /// Tells the slice's nodes to stop, unless they have been told. The caller saves the job.
    pub(super) fn stop_slice(
        &mut self,
        job: &mut Job,
        mut slice: Slice,
        outcome: Outcome,
        failure: Option<Failure>,
        by: Option<String>,
    ) {
        let Some((id, _)) = job.live_attempt() else { return };
        if let Some(stopped) = slice.stopped.as_mut().filter(|_| slice.state == SliceState::Stopping) {
            // When a tray dies, tasks crash long before it is declared failed.
            if (stopped.outcome, outcome) == (Outcome::Failed, Outcome::NodeFailed) {
                job.excuse_crash(&slice.failure);
                slice.outage = outage(outcome, failure.clone());
                (stopped.outcome, slice.failure, slice.stopped_for_node) = (outcome, failure, true);
            }
            return self.end_slice_if_stopped(job, slice);
        }
        // An extra keeps the attempt alive while its core is away. One that gives way has its warning first, and may be
        // making room for that core, so the planner judges the attempt once it has left.
        let is_away = |core: &Slice| matches!(core.state, SliceState::Stopping | SliceState::Waiting);
        let is_needed = !slice.extra || (outcome != Outcome::Preempted && job.core_slices().any(is_away));
        let (now, index) = (self.state.now(), self.state.index());
        if is_needed && !job.runs_on_without(&slice) {
            let follows_crash = job.unbooked_crashes().next().is_some() || job.outage_before(now).is_none();
            return match outcome {
                // It was starting again after a crash of its own, which earns no refund and keeps no nodes.
                _ if slice.committed_at.is_none() && follows_crash => self.requeue_for_slice(job, failure, by),
                Outcome::Failed => {
                    self.stop_for_crash(job, Crash { committed_at: slice.committed_at, at: now, failure, first: None })
                }
                _ => self.begin_stop(job, outcome, failure, by),
            };
        }
        let outcome = match (outcome, slice.committed_at) {
            (Outcome::Aborted, Some(_)) => Outcome::NodeFailed,
            (Outcome::NodeFailed | Outcome::Failed, None) => Outcome::Aborted,
            (outcome, _) => outcome,
        };
        if slice.committed_at.is_some() {
            slice.stopped_for_node = matches!(outcome, Outcome::NodeFailed | Outcome::Requeued);
            if slice.stopped_for_node {
                slice.outage = outage(outcome, failure.clone());
            }
        }
        slice.first_crash = self.first_recent_crash(job).filter(|_| outcome == Outcome::Failed && !slice.extra);
        (slice.state, slice.since, slice.stop_sequence) = (SliceState::Stopping, now, self.state.next_sequence());
        (slice.stopped, slice.failure) = (Some(Stopped::new(outcome, now, by)), failure);
        for (name, launch) in self.launches_of(id, job, &slice) {
            self.state.edit_node(&name, |node| {
                node.holds.iter_mut().filter(|hold| hold.id() == launch).for_each(|hold| hold.stopped_at = Some(index));
            });
        }
        self.end_slice_if_stopped(job, slice);
    }

    fn launches_of(&self, id: AttemptId, job: &Job, slice: &Slice) -> Vec<(NodeName, crate::LaunchId)> {
        let members = job.spec.places_of(slice).into_iter().filter_map(|place| job.attempt()?.member_at(place));
        members.map(|member| (member.node.clone(), id.launch(member.launch))).collect()
    }

    /// A hold of the stopping slice has ended. The slice keeps the node if it can use that again.
    pub(super) fn note_slice_release(
        &mut self,
        job: &mut Job,
        slice: &mut Slice,
        name: &NodeName,
        hold: Hold,
        succeeded: bool,
    ) {
        let is_kept = !slice.extra && self.state.node(name).is_some_and(|node| node.takes_work());
        if let Some(stopped) = &mut slice.stopped {
            stopped.released += 1;
        }
        if succeeded {
            slice.note_success(job.spec.role(hold.role).sidecar);
        }
        if is_kept {
            let kept =
                Hold { spare: true, stopped_at: None, channel: ChannelId(0), panel: None, fenced: false, ..hold };
            self.state.edit_node(name, |node| node.holds.push(kept));
        } else if let Some(member) = last_attempt(job).and_then(|attempt| attempt.member_at_mut(hold.place())) {
            member.vacant = true;
        }
    }

    /// Records the slice, and ends its stop once every node that can answer has. The caller saves the job.
    pub(super) fn end_slice_if_stopped(&mut self, job: &mut Job, slice: Slice) {
        let Some((id, _)) = job.live_attempt() else { return };
        let (launches, may_have_run) = (self.launches_of(id, job, &slice), slice.committed_at.is_some());
        let holds = launches.iter().filter_map(|(name, launch)| {
            let node = self.state.node(name)?;
            Some((node, node.hold(*launch)?))
        });
        let holds = Vec::from_iter(holds);
        let is_awaited = holds.iter().any(|(node, hold)| is_awaited(job, node, hold, may_have_run));
        let left = holds.iter().map(|(_, hold)| *hold);
        let could_run_twice =
            may_have_run && slice.stopped.as_ref().is_some_and(|stopped| could_run_twice(job, stopped, left));
        if !is_awaited && !could_run_twice {
            self.end_slice(job, slice);
        } else if let Some(attempt) = last_attempt(job) {
            attempt.slices.put(slice);
        }
    }

    pub(super) fn end_slice(&mut self, job: &mut Job, mut slice: Slice) {
        let Some((id, _)) = job.live_attempt() else { return };
        self.abandon(id, job, &slice);
        (slice.state, slice.since) = (SliceState::Waiting, self.state.now());
        let is_done = self.complete_slice_if_done(id, job, &mut slice);
        let tries_again = is_done || self.reckon_slice(job, &mut slice);
        let crash = Crash::of(&slice);
        let Some(attempt) = last_attempt(job) else { return };
        let role = slice.first.role;
        attempt.slices.put(slice);
        // The job shrinks by the extras at its end that it no longer has.
        while let Some(last) = attempt.members_of(role).len().checked_sub(1)
            && let Some(gone) = attempt.slices.at(Place { role, rank: last as u32 })
            && gone.extra
            && gone.state == SliceState::Waiting
        {
            let (range, rank) = (attempt.range_of(role), gone.first.rank as usize);
            Arc::make_mut(&mut attempt.members).drain(range.start + rank..range.end);
        }
        self.note_change(job);
        if tries_again {
            self.lift_hold_of_restore(job);
        } else {
            self.stop_for_crash(job, crash);
        }
    }

    /// Returns whether all tasks of the waiting slice have succeeded. The caller records the slice.
    fn complete_slice_if_done(&mut self, id: AttemptId, job: &mut Job, slice: &mut Slice) -> bool {
        let succeeded = slice.stopped.as_ref().map_or(0, |stopped| stopped.succeeded) + slice.sidecars_done;
        // A node that only hosts steps says from the start that it has succeeded.
        let is_done = succeeded as usize == job.spec.places_of(slice).len() && job.spec.first_step.kind.is_none();
        if is_done {
            (slice.state, slice.since, slice.not_before) = (SliceState::Completed, self.state.now(), None);
            (slice.failure, slice.claim, slice.stopped_for_node, slice.outage) = Default::default();
            self.let_go_of_kept(id, job, slice);
        }
        is_done
    }

    /// Credits a slice with the success of a hold that has outlasted its stop, or the attempt's run. Returns whether
    /// that counts, which it does until the slice or the job is given nodes again.
    pub(super) fn note_late_success(&mut self, hold: &Hold) -> bool {
        let (id, place) = (hold.attempt, hold.place());
        let Some(job) = self.state.job(id.job) else { return false };
        let Some(attempt) = job.attempt().filter(|attempt| attempt.number == id.number) else { return false };
        let is_late = hold.abandoned || attempt.stopped.is_some();
        let is_current = attempt.member_at(place).is_some_and(|member| member.launch == hold.launch);
        let slice = attempt.slices.at(job.spec.host_of(place)).filter(|slice| !slice.extra && slice.stopped.is_some());
        let Some(mut slice) = slice.filter(|_| is_late && is_current).cloned() else { return false };
        let mut job = Job::clone(job);
        slice.note_success(job.spec.role(place.role).sidecar);
        let is_done = job.active_attempt().is_some() && self.complete_slice_if_done(id, &mut job, &mut slice);
        if let Some(attempt) = last_attempt(&mut job) {
            attempt.slices.put(slice);
        }
        if is_done {
            self.note_change(&mut job);
            self.lift_hold_of_restore(&mut job);
        }
        self.save(job);
        true
    }

    /// Gives up on the slice's holds that have not ended, and notes where its output is.
    fn abandon(&mut self, id: AttemptId, job: &mut Job, slice: &Slice) {
        let places = job.spec.places_of(slice);
        let Some(attempt) = last_attempt(job) else { return };
        let mut past: Vec<PastLaunch> = Vec::new();
        for place in places {
            let Some(member) = attempt.member_at_mut(place) else { continue };
            let launch = id.launch(member.launch);
            if self.state.node(&member.node).is_some_and(|node| node.hold(launch).is_some()) {
                member.vacant = true;
                self.state.edit_node(&member.node, |node| {
                    node.holds.iter_mut().filter(|hold| hold.id() == launch).for_each(|hold| hold.abandoned = true);
                });
            }
            match past.last_mut().filter(|_| slice.has(place)) {
                Some(own) => own.nodes.push(member.node.clone()),
                None => past.push(PastLaunch { number: member.launch, first: place, nodes: vec![member.node.clone()] }),
            }
        }
        if slice.committed_at.is_some() {
            let all = Arc::make_mut(&mut attempt.slices.past_launches);
            all.extend(past);
            all.drain(..all.len().saturating_sub(limits::PAST_LAUNCHES_KEPT));
        }
    }

    /// Books the launch that has just ended against its job, or refunds it. Returns whether the slice may start again.
    fn reckon_slice(&mut self, job: &mut Job, slice: &mut Slice) -> bool {
        let (Some(stopped), Some(attempt)) = (&slice.stopped, job.attempts.last().cloned()) else { return true };
        let (rules, now) = (*self.state.restart_rules(), self.state.now());
        let ran = slice.committed_at.map_or(Span::ZERO, |start| stopped.at.since(start));
        let is_quick = ran < rules.quick_failure;
        if !is_quick {
            (slice.losses, slice.false_starts) = Default::default();
        }
        if ran >= EXCUSES_LAST {
            (slice.excuses, slice.outage_excuses) = (0, 0);
        }
        let Some(failure) = &slice.failure else { return true };
        match stopped.outcome {
            Outcome::NodeFailed => {
                if let Some(account) =
                    job.spec.account.as_ref().filter(|_| !slice.extra && attempt.lease > Some(Span::ZERO))
                {
                    let gpus = gpus_of(attempt.members_in(slice).iter());
                    let lost = attempt.unsaved(ran, stopped.at).min(rules.refund);
                    self.state.ledger.refund(account, gpus.saturating_mul(lost.0));
                }
                if is_quick {
                    if slice.losses.is_empty() {
                        slice.losses_since = slice.committed_at.unwrap_or(now);
                    }
                    note_mishap(&mut slice.losses, &failure.node);
                }
            }
            // The job can do without an extra at any time, so one that fails only waits longer each time.
            Outcome::Failed | Outcome::Aborted if slice.extra => {
                note_mishap(&mut slice.false_starts, &failure.node);
                let strikes = Strikes { all: 0, quick: rules.crash_loop + slice.false_starts.len() as u32 - 1 };
                slice.not_before = strikes.pause(&rules).map(|pause| now + pause);
            }
            Outcome::Aborted => note_mishap(&mut slice.false_starts, &failure.node),
            Outcome::Failed => {
                let quick = if is_quick { job.strikes.quick.saturating_add(1) } else { 0 };
                let is_counted = attempt.slices.has_counted(slice.committed_at, stopped.at, &rules);
                let strikes =
                    if is_counted { job.strikes } else { Strikes { all: job.strikes.all.saturating_add(1), quick } };
                if !job.spec.retry.covers(Outcome::Failed, failure.exit_code)
                    || job.spec.retry.is_spent(strikes, &rules)
                {
                    return false;
                }
                let may_be_excused = !is_counted && (!is_quick || slice.outage_excuses < MOST_EXCUSES);
                if may_be_excused && job.outage_before(stopped.at).is_some() {
                    slice.outage_excuses += u32::from(is_quick);
                    return true;
                }
                if self.state.check_may_run_again(job).is_err() {
                    return false;
                }
                job.strikes = strikes;
                if let Some(attempt) = last_attempt(job).filter(|_| !is_counted) {
                    attempt.slices.struck_at = Some(now);
                }
                slice.not_before = strikes.pause(&rules).map(|pause| now + pause);
            }
            _ => {}
        }
        true
    }
}
