//! Takes an attempt that has not been told to stop as far as its nodes have got.

use std::collections::{BTreeMap, BTreeSet};

use rackem_state::command::{Commit, EndGrowth, Flag, MarkStarted, Stop};
use rackem_state::limits::MAX_START_TIMEOUT;
use rackem_state::{
    Attempt, AttemptId, Command, Failure, Hold, Job, Liveness, Member, Node, NodeName, Outcome, Place, SliceState,
    Span, Time,
};
use rackem_text::excerpt;
use rackem_topology::hostlist;

use super::Gatherings;
use super::view::{View, first_failure};
use crate::blame::{self, Crashes, FalseStart, Starts};
use crate::{Blame, Progress, ReportedFailure, stalls};

/// From the allocation, how long a failure to start waits to be compared with how the other members fare.
const COMPARISON_PATIENCE: Span = Span::secs(10);
/// A node ends its stall hook after 10 minutes at most. This is for one that fails to say so.
const STALL_HOOK_PATIENCE: Span = Span::minutes(11);

/// One attempt, with what its nodes have reported.
pub(super) struct Gang<'a> {
    pub view: View<'a>,
    pub job: &'a Job,
    pub id: AttemptId,
    pub attempt: &'a Attempt,
    /// Its holds on the nodes that have reported or changed since the last plan.
    pub news: &'a [(&'a Node, &'a Hold)],
}

/// What a failure of running tasks, or of their node, stops them as.
pub(super) fn outcome_of(first: &ReportedFailure) -> Outcome {
    if first.blame == Blame::Job { Outcome::Failed } else { Outcome::NodeFailed }
}

impl<'a> Gang<'a> {
    /// Gives the next deadline.
    pub fn advance(
        &self,
        starts: &mut Starts,
        crashes: &mut Crashes,
        gatherings: &mut Gatherings,
        commands: &mut Vec<Command>,
    ) -> Option<Time> {
        let Gang { view, job, id, attempt, .. } = *self;
        if let Some(verdict) = self.stop_for_slices() {
            commands.extend(verdict);
            return None;
        }
        let of_slices = self.advance_slices(starts, crashes, gatherings, commands);
        let started = attempt.started || (self.is_committed() && self.all(|progress| progress.started));
        if started && !attempt.started {
            commands.extend(starts.started(view.state, job, attempt));
            commands.push(Command::MarkStarted(MarkStarted { attempt: id }));
        }
        let is_judged_by_slice = attempt.started && job.spec.has_slices();
        if !is_judged_by_slice && let Some(first) = first_failure(self.progress().flatten()) {
            if started || (self.is_committed() && first.blame == Blame::Job) {
                commands.push(self.stop(outcome_of(first), Some(first.failure.clone())));
                return None;
            }
            // An outage of the controllers is no fault of the nodes.
            if first.is_fence {
                commands.push(self.stop(Outcome::Aborted, Some(first.failure.clone())));
                return None;
            }
            return self.judge_false_start(first, starts, commands);
        }
        if started && self.is_complete() {
            commands.push(self.stop(Outcome::Completed, None));
            return None;
        }
        if let Some(stop) = blame::judge_idle_attempt(job) {
            commands.push(stop);
            return None;
        }
        commands.extend(self.is_finishing().then_some(Command::EndGrowth(EndGrowth { attempt: id })));
        if !self.is_committed() && self.all(|progress| progress.prepared) {
            let master_port = self.progress().flatten().next().map_or(0, |first| first.master_port);
            let has_several = !job.spec.roles.is_empty() || job.spec.has_membership();
            let ports = if has_several { view.ports(id, self.first_members()) } else { Vec::new() };
            commands.push(Command::Commit(Commit { attempt: id, master_port, ports }));
            return None;
        }

        let start_by = (!started).then(|| attempt.allocated_at + self.start_timeout(self.progress()));
        let end_by = job.spec.time_limit.and_then(|limit| attempt.deadline(limit));
        let has_passed = |deadline: Option<Time>| deadline.is_some_and(|at| at <= view.now) && self.is_informed();
        if has_passed(end_by) {
            commands.push(self.stop(Outcome::TimedOut, None));
            return None;
        }
        if has_passed(start_by) {
            commands.extend(self.judge_late_start(starts));
            return None;
        }
        let wait = self.last_wait();
        if let Some((_, slice)) = wait.filter(|(until, _)| has_passed(Some(*until))) {
            commands.extend(blame::end_wait(job, id, slice));
            return None;
        }
        commands.extend(self.judge_stall());
        let deadlines = [start_by, end_by, of_slices, self.stall_hooks_due(), wait.map(|(until, _)| until)];
        deadlines.into_iter().flatten().filter(|deadline| *deadline > view.now).min()
    }

    /// Whether every task that the job waits for has succeeded.
    fn is_complete(&self) -> bool {
        let mut stood_in = BTreeMap::<_, u32>::new();
        // A slice whose work is done still waits for nodes if it has a sidecar to start again.
        let done = self.attempt.slices.list.iter().filter(|slice| self.job.has_work_done_in(slice));
        let done = BTreeSet::from_iter(done.map(|slice| slice.first));
        self.attempt.placed_members().all(|(place, member)| {
            let role = self.job.spec.role(place.role);
            let slice = self.attempt.slices.at(self.job.spec.host_of(place));
            match slice.map(|slice| slice.state) {
                _ if role.sidecar => true,
                None | Some(SliceState::Starting | SliceState::Running) => {
                    self.view.progress_of(self.id, member).is_some_and(|own| own.succeeded)
                }
                Some(SliceState::Completed) => true,
                Some(_) if slice.is_some_and(|slice| done.contains(&slice.first)) => true,
                // These have no work of their own that must be done.
                Some(_) if member.extra || role.step.kind.is_some() => true,
                Some(_) => {
                    let count = stood_in.entry((place.role, member.segment)).or_default();
                    *count += 1;
                    slice.is_some_and(|slice| slice.stopped_for_node) && *count <= role.recovery.running_spares
                }
            }
        })
    }

    /// Whether a job that could grow has just begun to end.
    fn is_finishing(&self) -> bool {
        let Gang { view, job, attempt, .. } = *self;
        let is_done = |(node, hold): &(&Node, &Hold)| {
            !job.spec.role(hold.role).sidecar && view.progress(&node.name, hold.id()).is_some_and(|own| own.succeeded)
        };
        let can_grow = job.spec.resize.is_some() && job.spec.first_step.kind.is_none() && !attempt.slices.is_finishing;
        can_grow && self.news.iter().any(is_done)
    }

    /// For nodes that start together. An image may take the longest that any start may, while it makes progress and
    /// each of them has done its own part.
    pub(super) fn start_timeout(&self, progress: impl Iterator<Item = Option<&'a Progress>>) -> Span {
        let progress = Vec::from_iter(progress);
        let is_pulling = progress.iter().flatten().any(|own| own.pulling)
            && progress.iter().all(|own| own.is_some_and(|own| own.sandboxed));
        if is_pulling { MAX_START_TIMEOUT } else { self.job.spec.start_timeout(self.view.state.config()) }
    }

    /// Gives the time until which the verdict waits, if it does.
    fn judge_false_start(
        &self,
        first: &ReportedFailure,
        starts: &mut Starts,
        commands: &mut Vec<Command>,
    ) -> Option<Time> {
        let Gang { view, job, id, attempt, .. } = *self;
        let blame = first.blame;
        let failed =
            self.nodes_where(|own| own.and_then(|own| own.failure.as_ref()).is_some_and(|own| own.blame == blame));
        let prepared = self.progress().flatten().filter(|own| own.prepared && own.failure.is_none()).count();
        let is_compared =
            self.all(|own| own.prepared || own.failure.is_some()) || (blame == Blame::Node && prepared >= failed.len());
        let compared_by = attempt.allocated_at + COMPARISON_PATIENCE;
        if !is_compared && view.now < compared_by {
            return Some(compared_by);
        }
        // A new leader's scheduler has yet to make its first pass, or it is pausing after a panic.
        if view.capacity.is_empty() {
            return Some(view.now + rackem_state::Span(20));
        }
        let start = FalseStart { failure: first.failure.clone(), blame, failed, prepared };
        commands.extend(starts.judge(view, job, (id, attempt), start));
        None
    }

    fn judge_late_start(&self, starts: &mut Starts) -> Vec<Command> {
        let Gang { view, job, id, attempt, .. } = *self;
        let timeout = self.start_timeout(self.progress());
        let container = job.spec.all_roles().find_map(|role| role.step.container.as_ref());
        // A slow registry is no fault of the nodes that did not have the image yet.
        let is_in_time = |own: &Progress| match (self.is_committed(), container) {
            (true, _) => own.started,
            (false, Some(_)) if !self.all(|own| own.sandboxed) => own.sandboxed,
            (false, _) => own.prepared,
        };
        let late = self.nodes_where(|own| !own.is_some_and(is_in_time));
        // With none, it would have been committed or marked as started.
        let Some(first) = late.first() else { return Vec::new() };

        let awaits_image = self.all(|own| own.sandboxed) && !self.all(|own| own.prepared);
        if let Some(container) = container.filter(|_| awaits_image) {
            let image = excerpt(&container.image, 300);
            let cause = match timeout == MAX_START_TIMEOUT {
                true => format!("the image {image} was not ready within {timeout}"),
                false => format!("the image {image} has made no progress for {timeout}; --start-timeout allows more"),
            };
            return vec![self.stop(Outcome::Failed, Some(Failure::of_node(first, cause)))];
        }
        let (blame, cause) = if self.all(|own| own.sandboxed && !own.prepared) {
            (Blame::Job, format!("the job's folder, program or output file did not open within {timeout}"))
        } else {
            (Blame::Node, format!("not ready within {timeout}: {}", excerpt(&hostlist::compress(&late), 500)))
        };
        let failure = Failure::of_node(first, cause);
        let prepared = self.first_members().count() - late.len();
        // A limit of the job's own that no node meets says nothing about the nodes.
        let is_hasty = timeout < view.state.policy().start_timeout && prepared == 0 && !self.is_committed();
        if is_hasty && blame == Blame::Node {
            return vec![self.stop(Outcome::Aborted, Some(failure))];
        }
        starts.judge(view, job, (id, attempt), FalseStart { failure, blame, failed: late, prepared })
    }

    fn judge_stall(&self) -> Option<Command> {
        let Gang { view, job, id, attempt, .. } = *self;
        let has_sign = |(node, hold): &(&Node, &Hold)| {
            view.progress(&node.name, hold.id()).is_some_and(|own| own.activity.has_sign())
        };
        // Each step of a slice would otherwise cost a look at every node.
        let is_unchanged = job.spec.has_slices() && attempt.stall.is_none() && !self.news.iter().any(has_sign);
        if !attempt.started || is_unchanged {
            return None;
        }
        let worlds = job.spec.all_roles().take(if job.spec.has_worlds() { usize::MAX } else { 1 });
        let mut stall = None;
        // A sidecar waits for work, and so may those whose job lacks a part.
        let is_whole = attempt
            .slices
            .list
            .iter()
            .all(|slice| slice.extra || matches!(slice.state, SliceState::Running | SliceState::Completed));
        for role in worlds.filter(|role| !role.sidecar && is_whole) {
            let members = Vec::from_iter(job.world(attempt, role.id).iter().filter(|member| !member.vacant));
            let progress = members.iter().map(|member| view.progress_of(id, member)).collect::<Option<Vec<_>>>()?;
            let found = stalls::judge(role, &members, &progress, job.spec.stall_timeout(view.state.config()));
            stall = stall.or(found);
        }
        if stall.is_some() && job.spec.retry.stall && !self.awaits_stall_hook() {
            return Some(self.stop(Outcome::Stalled, stall));
        }
        let reason = stall.map(|stall| stall.message);
        let is_news = reason.as_ref() != attempt.stall.as_ref().map(|flagged| &flagged.reason);
        is_news.then_some(Command::Flag(Flag { attempt: id, reason }))
    }

    fn stall_hooks_due(&self) -> Option<Time> {
        self.attempt.stall.as_ref().map(|stall| stall.since + STALL_HOOK_PATIENCE)
    }

    /// The flag starts the hooks. No node is stopped until all are done, or its end would crash the ranks on the rest.
    fn awaits_stall_hook(&self) -> bool {
        let since = self.attempt.stall.as_ref().map(|stall| stall.since);
        let members = self.attempt.members.iter().filter(|member| !member.vacant);
        let running = members.filter_map(|member| self.view.progress_of(self.id, member));
        let mut hooks = running.filter(|own| own.started && !own.gone).filter_map(|own| own.activity.stall_hook);
        let is_late = self.stall_hooks_due().is_some_and(|due| due <= self.view.now);
        !is_late && hooks.any(|hook| since.is_none() || hook.ran_for != since)
    }

    /// A new leader judges nothing late before the nodes have told it how far they are.
    fn is_informed(&self) -> bool {
        self.attempt.members.iter().filter(|member| !member.vacant).all(|member| {
            self.view.report(&member.node).is_some()
                || self.view.state.node(&member.node).is_some_and(|node| node.liveness != Liveness::Alive)
        })
    }

    fn is_committed(&self) -> bool {
        self.attempt.committed_at.is_some()
    }

    /// Those with which it began, and which have not started again since.
    fn first_members(&self) -> impl Iterator<Item = (Place, &'a Member)> {
        self.attempt.placed_members().filter(|(place, _)| self.attempt.slices.at(*place).is_none())
    }

    /// For each of [`Gang::first_members`].
    fn progress(&self) -> impl Iterator<Item = Option<&'a Progress>> {
        self.first_members().map(|(_, member)| self.view.progress_of(self.id, member))
    }

    fn all(&self, is_so: fn(&Progress) -> bool) -> bool {
        self.progress().all(|progress| progress.is_some_and(is_so))
    }

    fn nodes_where(&self, is_chosen: impl Fn(Option<&Progress>) -> bool) -> Vec<NodeName> {
        let members = self.first_members().zip(self.progress());
        members.filter(|(_, progress)| is_chosen(*progress)).map(|((_, member), _)| member.node.clone()).collect()
    }

    pub fn stop(&self, outcome: Outcome, failure: Option<Failure>) -> Command {
        Command::Stop(Stop { attempt: self.id, outcome, failure, blamed: Vec::new() })
    }
}
