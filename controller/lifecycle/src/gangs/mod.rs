//! Decisions about attempts that have nodes: commit, mark started, flag, stop, release and settle.
//!
//! Each waits for the whole gang, so a gang costs a few log entries however many nodes it has.

mod advance;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rackem_scheduler::Capacity;
use rackem_state::command::{Freed, Release, Settle, Wake};
use rackem_state::{Attempt, AttemptId, Command, Hold, Job, JobId, Liveness, Node, NodeName, Span, State, Time};

use self::advance::Gang;
use crate::blame::{self, Crashes, Starts};
use crate::liveness::Watch;
use crate::{Blame, Progress, Report, ReportedFailure};

/// Nodes that have stopped wait this long for the rest, to share their log entry.
const GATHER: Span = Span::secs(1);
/// How long a process gets to die after the kill, before its job goes on without that node.
pub(crate) const KILL_PATIENCE: Span = Span::minutes(1);
/// The same on a failed node, where tasks are killed at once and are likely to be stuck in the driver.
const FAILED_PATIENCE: Span = Span::secs(2);
/// Added to a fence. It covers the age of a deposed leader's last confirmation, a step of cluster
/// time, the second that fenced tasks get after SIGTERM, and their dying.
const FENCE_MARGIN: Span = Span::secs(4);

#[derive(Default)]
pub(crate) struct Gangs {
    starts: Starts,
    crashes: Crashes,
    wakes: BTreeSet<(Time, JobId)>,
    wake_of: BTreeMap<JobId, Time>,
    gathering_since: BTreeMap<JobId, Time>,
}

/// The state and the reports, read together.
#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    pub state: &'a State,
    pub reports: &'a BTreeMap<NodeName, Report>,
    pub watch: &'a Watch,
    /// As of the scheduler's last pass.
    pub capacity: &'a Capacity,
    pub now: Time,
}

impl<'a> View<'a> {
    /// A report from another boot says nothing about the state's holds, nor does one that is yet to be adopted.
    pub fn report(&self, node: &NodeName) -> Option<&'a Report> {
        let known = self.state.node(node).filter(|node| !node.unreported)?;
        self.reports.get(node).filter(|report| known.boot_id == report.boot_id)
    }

    pub fn progress(&self, node: &NodeName, id: AttemptId) -> Option<&'a Progress> {
        self.report(node)?.held.get(&id).map(Box::as_ref)
    }

    /// Whether it is a failed node that has acted on the stop.
    fn has_killed(&self, node: &Node, id: AttemptId) -> bool {
        let stopped_at = node.hold(id).and_then(|hold| hold.stopped_at).filter(|_| node.has_failed());
        stopped_at.zip(self.report(&node.name)).is_some_and(|(stop, report)| report.acted_on >= stop)
    }

    /// Whether the attempt's tasks may still be doing something there, as far as they have a permit to go by.
    fn may_run(&self, node: &Node, id: AttemptId) -> bool {
        node.hold(id).is_some_and(Hold::awaits_fence) && !self.progress(&node.name, id).is_some_and(|own| own.killed)
    }

    /// The node's word that the attempt is gone, if it gave it knowing of the stop.
    fn freed(&self, node: &NodeName, id: AttemptId) -> Option<(Freed, &'a Progress)> {
        let stopped_at = self.state.node(node)?.hold(id)?.stopped_at?;
        let report = self.report(node).filter(|report| report.acted_on >= stopped_at)?;
        let progress = report.held.get(&id).filter(|progress| progress.gone)?;
        Some((Freed { node: node.clone(), acted_on: report.acted_on, succeeded: progress.succeeded }, progress))
    }
}

fn first_failure<'a>(progress: impl Iterator<Item = &'a Progress>) -> Option<&'a ReportedFailure> {
    progress.filter_map(|progress| progress.failure.as_ref()).min_by_key(|failure| (failure.blame, failure.unix_ms))
}

fn release(attempt: AttemptId, freed: Vec<(Freed, &Progress)>) -> Command {
    let first = first_failure(freed.iter().map(|(_, progress)| *progress));
    Command::Release(Release {
        attempt,
        failure: first.filter(|first| first.blame != Blame::Stop).map(|first| first.failure.clone()),
        exit_code: first.and_then(|first| first.failure.exit_code),
        steps: freed.iter().find_map(|(_, progress)| progress.steps.clone()),
        nodes: freed.into_iter().map(|(freed, _)| freed).collect(),
    })
}

impl Gangs {
    pub fn next_wake(&self) -> Option<Time> {
        self.wakes.first().map(|(time, _)| *time)
    }

    pub fn plan(&mut self, view: View, changed_jobs: &[JobId], changed_nodes: &BTreeSet<NodeName>) -> Vec<Command> {
        let View { state, now, .. } = view;
        self.starts.begin_plan();
        self.crashes.begin_plan();
        let mut commands = Vec::new();
        let mut due: BTreeSet<JobId> = changed_jobs.iter().copied().collect();
        due.extend(self.wakes.iter().take_while(|(time, _)| *time <= now).map(|(_, job)| *job));
        for node in changed_nodes.iter().filter_map(|name| state.node(name)) {
            for &Hold { attempt: id, adopted, .. } in &node.holds {
                if !adopted && state.live_job(id).is_some() {
                    due.insert(id.job);
                } else if let Some(straggler) = view.freed(&node.name, id) {
                    commands.push(release(id, vec![straggler]));
                }
            }
        }
        for job_id in due {
            if let Some(time) = self.wake_of.remove(&job_id) {
                self.wakes.remove(&(time, job_id));
            }
            let gathering_since = self.gathering_since.remove(&job_id);
            let Some(job) = state.job(job_id) else { continue };
            let wake = match job.live_attempt() {
                Some((id, attempt)) => match &attempt.stopped {
                    None => Gang { view, job, id, attempt }.advance(&mut self.starts, &mut commands),
                    Some(stopped) => {
                        self.wind_down(view, job, (id, attempt), stopped.at, gathering_since, &mut commands)
                    }
                },
                None if job.not_before.is_some_and(|time| time <= now) => {
                    commands.push(Command::Wake(Wake { job: job_id }));
                    None
                }
                None => match blame::diverted_until(job) {
                    Some(due) if due <= now => {
                        commands.extend(blame::end_diversion(job));
                        job.not_before
                    }
                    due => due.into_iter().chain(job.not_before).min(),
                },
            };
            if let Some(time) = wake {
                self.wakes.insert((time, job_id));
                self.wake_of.insert(job_id, time);
            }
        }
        commands
    }

    /// Releases the nodes that have stopped, and in the end gives up on the rest. Gives the next deadline.
    fn wind_down(
        &mut self,
        view: View,
        job: &Job,
        (id, attempt): (AttemptId, &Attempt),
        stopped_at: Time,
        gathering_since: Option<Time>,
        commands: &mut Vec<Command>,
    ) -> Option<Time> {
        let holders = || {
            let nodes = attempt.members.iter().filter_map(|member| view.state.node(&member.node));
            nodes.filter(|node| node.hold(id).is_some())
        };
        let freed: Vec<_> = holders().filter_map(|node| view.freed(&node.name, id)).collect();
        if !freed.is_empty() {
            let since = gathering_since.unwrap_or(view.now);
            let awaited =
                holders().any(|node| node.liveness == Liveness::Alive && view.freed(&node.name, id).is_none());
            if awaited && view.now < since + GATHER {
                self.gathering_since.insert(job.id, since);
                return Some(since + GATHER);
            }
            let sign = freed.iter().find_map(|(freed, progress)| Some((&freed.node, progress.sign.as_ref()?)));
            commands.extend(self.crashes.judge(view, job, (id, attempt), sign));
            commands.push(release(id, freed));
            return None;
        }
        let policy = view.state.policy();
        let all_down = holders().all(|node| node.liveness == Liveness::Down);
        let is_fenced = |node: &Arc<Node>| node.hold(id).is_some_and(|hold| hold.fenced);
        let deadline = match job.spec.fence_after.filter(|_| job.may_have_run()) {
            Some(_) if holders().all(is_fenced) => stopped_at,
            // One part in a hundred is for clocks that run at different rates.
            Some(after) if all_down => {
                holders().map(|node| view.watch.last_heard(&node.name)).max()?
                    + after
                    + Span(after.0 / 100)
                    + FENCE_MARGIN
            }
            // A node that answers keeps its fence open, so only its word will do.
            Some(_) => return None,
            // Its word that it has killed them, or its fence, is a change that wakes the job.
            None if job.may_have_run() && holders().any(|node| view.may_run(node, id)) => return None,
            None if !all_down && holders().all(|node| node.liveness == Liveness::Down || view.has_killed(node, id)) => {
                stopped_at + FAILED_PATIENCE
            }
            None if holders().any(|node| node.liveness == Liveness::Alive) => {
                stopped_at + job.notice(policy) + KILL_PATIENCE
            }
            None if all_down => stopped_at + policy.lost_timeout,
            // A suspect node will either answer or be declared down.
            None => return None,
        };
        if view.now < deadline {
            return Some(deadline);
        }
        commands.push(Command::Settle(Settle { attempt: id }));
        None
    }
}
