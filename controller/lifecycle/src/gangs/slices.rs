//! Takes each slice of a running attempt as far as its nodes have got.

use std::collections::BTreeMap;

use rackem_scheduler::Tuning;
use rackem_state::command::{ChangeSlice, CommitSlice, MarkSliceStarted, SettleSlice, SliceStep, StopSlice};
use rackem_state::{Command, Failure, Liveness, Member, Outcome, Place, Slice, SliceState, Span, Time};

use super::Gatherings;
use super::advance::{Gang, outcome_of};
use super::stopping::{self, Next, Stopping};
use super::view::first_failure;
use crate::blame::{self, Crashes, Starts};
use crate::{Progress, ReportedFailure};

/// However short `keep_gang` is, the scheduler has this long to find a slice its nodes.
const LEAST_WAIT: Span = Span::secs(15);

impl<'a> Gang<'a> {
    /// The commands that stop the whole attempt, for a failure that is in no slice or a slice that has used up its chances.
    pub(super) fn stop_for_slices(&self) -> Option<Vec<Command>> {
        match self.new_failures().find(|(place, _)| self.job.slice_at(*place).is_none()) {
            Some((_, own)) => Some(vec![self.stop(outcome_of(own), Some(own.failure.clone()))]),
            None => {
                let mut slices = self.attempt.slices.list.iter();
                slices.find_map(|slice| blame::judge_slice(self.id, slice).or_else(|| self.stop_for_tests(slice)))
            }
        }
    }

    /// It waits until the slice's nodes have stopped, since a tray's fault often shows only after the crash.
    fn stop_for_tests(&self, slice: &Slice) -> Option<Vec<Command>> {
        let Gang { view, job, id, .. } = *self;
        if slice.state != SliceState::Stopping || slice.outcome() != Some(Outcome::Failed) {
            return None;
        }
        let holds = stopping::holds(view, id, self.slice_members(slice).into_iter().map(|(_, member)| member));
        let mut freed = holds.iter().map(|(node, hold)| view.freed(node, hold));
        if holds.is_empty() || !freed.all(|freed| freed.is_some_and(|(_, own)| own.sign.is_none())) {
            return None;
        }
        let crash = blame::crash_to_test(view.state, job, slice, view.now)?;
        Some(vec![self.stop(Outcome::Failed, Some(crash.clone()))])
    }

    /// Gives the next deadline.
    pub(super) fn advance_slices(
        &self,
        starts: &mut Starts,
        crashes: &mut Crashes,
        gatherings: &mut Gatherings,
        commands: &mut Vec<Command>,
    ) -> Option<Time> {
        let mut failed = BTreeMap::new();
        for (place, own) in self.new_failures() {
            let Some(slice) = self.job.slice_at(place).filter(|slice| slice.state == SliceState::Running) else {
                continue;
            };
            failed.entry(slice.first).or_insert_with(|| {
                (first_failure(self.slice_progress(&slice).into_iter().flatten()).unwrap_or(own), slice.clone())
            });
        }
        // The one that failed first goes first, since it may be what the job ends for.
        let mut failed = Vec::from_iter(failed.into_values());
        failed.sort_by_key(|(first, _)| (first.blame, first.unix_ms));
        for (first, slice) in failed {
            commands.push(self.stop_slice(&slice, outcome_of(first), Some(first.failure.clone())));
        }
        let advance = |slice: &std::sync::Arc<Slice>| match slice.state {
            SliceState::Preparing | SliceState::Starting => self.start_slice(slice, starts, commands),
            SliceState::Stopping => self.wind_down_slice(slice, crashes, gatherings, commands),
            SliceState::Running | SliceState::Waiting | SliceState::Completed => None,
        };
        self.attempt.slices.list.iter().filter_map(advance).min()
    }

    /// If slices that find no nodes are all that the job has left to do: until when it waits, and for which.
    pub(super) fn last_wait(&self) -> Option<(Time, &'a Slice)> {
        let Gang { view, job, id, attempt, .. } = *self;
        let due = |slice: &Slice| slice.not_before.map_or(slice.since, |time| time.max(slice.since));
        let waiting = attempt.slices.list.iter().filter(|slice| !slice.extra && slice.state == SliceState::Waiting);
        let latest = waiting.max_by_key(|slice| due(slice))?;
        let is_idle = |(place, member): (Place, &Member)| match attempt.slices.at(job.spec.host_of(place)) {
            _ if job.spec.role(place.role).sidecar => true,
            Some(slice) if slice.state == SliceState::Completed => true,
            Some(slice) if slice.state == SliceState::Waiting => slice.claim.is_empty(),
            Some(slice) if slice.state != SliceState::Running => false,
            _ => view.progress_of(id, member).is_some_and(|own| own.succeeded),
        };
        let patience = rackem_scheduler::longest_wait(job, view.state, &Tuning::default()).max(LEAST_WAIT);
        attempt.placed_members().all(is_idle).then(|| (due(latest) + patience, &**latest))
    }

    /// What has just failed on nodes that may be in slices. Until the gang has started, that is judged as a whole.
    fn new_failures(&self) -> impl Iterator<Item = (Place, &'a ReportedFailure)> {
        let is_judged_here = self.job.spec.has_slices();
        let news = self.news.iter().filter(move |(_, hold)| {
            is_judged_here && hold.stopped_at.is_none() && (self.attempt.started || hold.extra)
        });
        news.filter_map(|(node, hold)| {
            Some((hold.place(), self.view.progress(&node.name, hold.id())?.failure.as_ref()?))
        })
    }

    /// With the roles that ride on it.
    fn slice_members(&self, slice: &Slice) -> Vec<(Place, &'a Member)> {
        let places = self.job.spec.places_of(slice).into_iter();
        places.filter_map(|place| Some((place, self.attempt.member_at(place)?))).collect()
    }

    fn slice_progress(&self, slice: &Slice) -> Vec<Option<&'a Progress>> {
        self.slice_members(slice).into_iter().map(|(_, member)| self.view.progress_of(self.id, member)).collect()
    }

    fn change(&self, slice: &Slice, step: SliceStep) -> Command {
        let launch = self.attempt.member_at(slice.first).map(|member| member.launch).unwrap_or_default();
        Command::ChangeSlice(ChangeSlice { attempt: self.id, first: slice.first, launch, step })
    }

    fn stop_slice(&self, slice: &Slice, outcome: Outcome, failure: Option<Failure>) -> Command {
        let by = (outcome == Outcome::Preempted).then(|| "the end of its job".into());
        self.change(slice, SliceStep::Stop(StopSlice { outcome, failure, by }))
    }

    /// Whether a node that restarts alone must let the first of its role or segment go first, which chooses their port.
    fn awaits_ports(&self, slice: &Slice) -> bool {
        let (Place { role, rank }, own) = (slice.first, self.job.spec.role(slice.first.role));
        let is_preparing = |rank| {
            self.attempt
                .slices
                .at(Place { role, rank })
                .is_some_and(|first| first.first != slice.first && first.state == SliceState::Preparing)
        };
        let step = own.shape.ranked().step();
        own.recovery.restart == rackem_state::Restart::Node && [0, rank / step * step].into_iter().any(is_preparing)
    }

    /// Gives the next deadline.
    fn start_slice(&self, slice: &Slice, starts: &mut Starts, commands: &mut Vec<Command>) -> Option<Time> {
        let (view, members, progress) = (self.view, self.slice_members(slice), self.slice_progress(slice));
        let all = |is_so: fn(&Progress) -> bool| progress.iter().all(|own| own.is_some_and(is_so));
        let is_committed = slice.state == SliceState::Starting;
        if let Some(first) = first_failure(progress.iter().copied().flatten()) {
            commands.push(self.stop_slice(slice, outcome_of(first), Some(first.failure.clone())));
            return None;
        }
        if is_committed && all(|own| own.started) {
            commands.extend(starts.slice_started(view.state, self.job, slice));
            commands.push(self.change(slice, SliceStep::MarkStarted(MarkSliceStarted {})));
            return None;
        }
        if !is_committed && slice.extra && self.attempt.slices.is_finishing {
            commands.push(self.stop_slice(slice, Outcome::Preempted, None));
            return None;
        }
        // An extra that was allocated with the gang starts after it, and the commit of that wakes the job.
        let gang_began = self.attempt.committed_at?;
        if !is_committed && all(|own| own.prepared) && !self.awaits_ports(slice) {
            let ports = view.ports(self.id, members.into_iter());
            commands.push(self.change(slice, SliceStep::Commit(CommitSlice { ports })));
            return None;
        }
        let timeout = self.start_timeout(progress.iter().copied());
        let deadline = slice.since.max(gang_began) + timeout;
        if view.now < deadline {
            return Some(deadline);
        }
        // A new leader judges no node late before that has told it how far it is.
        let is_late = |((_, member), own): &(&(Place, &Member), &Option<&Progress>)| {
            let is_silent = view.state.node(&member.node).is_some_and(|node| node.liveness != Liveness::Alive);
            let is_in_time = own.is_some_and(|own| if is_committed { own.started } else { own.prepared });
            !is_in_time && (is_silent || view.report(&member.node).is_some())
        };
        let ((_, late), _) = members.iter().zip(&progress).find(is_late)?;
        let failure = Failure::of_node(&late.node, format!("not ready within {timeout}"));
        commands.push(self.stop_slice(slice, Outcome::Aborted, Some(failure)));
        None
    }

    /// Gives the next deadline.
    fn wind_down_slice(
        &self,
        slice: &Slice,
        crashes: &mut Crashes,
        gatherings: &mut Gatherings,
        commands: &mut Vec<Command>,
    ) -> Option<Time> {
        let Gang { view, job, id, .. } = *self;
        let holds = stopping::holds(view, id, self.slice_members(slice).into_iter().map(|(_, member)| member));
        let stopping =
            Stopping { view, job, stopped_at: slice.since, may_have_run: slice.committed_at.is_some(), holds };
        match stopping.next(gatherings.remove(&Some(slice.first))) {
            Next::Gather { since, until } => {
                gatherings.insert(Some(slice.first), since);
                return Some(until);
            }
            Next::Release(freed) => {
                if let Some((node, sign)) = stopping::sign(&freed).filter(|_| slice.outcome() == Some(Outcome::Failed))
                {
                    let excuse = self.stop_slice(slice, Outcome::NodeFailed, Some(Failure::of_node(node, sign)));
                    commands.extend(crashes.judge_slice(view, (id, slice), (node, sign), excuse));
                }
                commands.push(stopping::release(id, freed));
            }
            Next::Wait(deadline) => return deadline,
            Next::GiveUp => commands.push(self.change(slice, SliceStep::Settle(SettleSlice {}))),
        }
        None
    }
}
