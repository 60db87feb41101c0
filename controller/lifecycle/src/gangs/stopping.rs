//! Waits for the nodes of an attempt or a slice that has been told to stop, and in the end gives up on them.

use rackem_state::command::{Freed, Release};
use rackem_state::{AttemptId, Command, Hold, Job, Liveness, Member, Node, NodeName, Span, Time};

use super::view::{View, first_failure};
use crate::{Blame, Progress};

/// Nodes that have stopped wait this long for the rest, to share their log entry.
const GATHER: Span = Span::secs(1);
/// How long a process gets to die after the kill, before its job goes on without that node.
pub(crate) const KILL_PATIENCE: Span = Span::minutes(1);
/// The same on a failed node, where tasks are killed at once and are likely to be stuck in the driver.
const FAILED_PATIENCE: Span = Span::secs(2);
/// Added to a fence. It covers the age of a deposed leader's last confirmation, a step of cluster
/// time, the second that fenced tasks get after SIGTERM, and their dying.
const FENCE_MARGIN: Span = Span::secs(4);

pub(super) struct Stopping<'a> {
    pub view: View<'a>,
    pub job: &'a Job,
    pub stopped_at: Time,
    pub may_have_run: bool,
    /// Those that are left.
    pub holds: Vec<(&'a Node, &'a Hold)>,
}

pub(super) enum Next<'a> {
    /// Some nodes are done, and have waited since then for the others.
    Gather {
        since: Time,
        until: Time,
    },
    Release(Vec<(Freed, &'a Progress)>),
    /// Until this deadline, or until something changes.
    Wait(Option<Time>),
    GiveUp,
}

pub(super) fn holds<'a>(
    view: View<'a>,
    id: AttemptId,
    members: impl Iterator<Item = &'a Member>,
) -> Vec<(&'a Node, &'a Hold)> {
    let hold = |member: &Member| {
        let node = view.state.node(&member.node)?;
        Some((&**node, node.hold(id.launch(member.launch)).filter(|hold| !hold.abandoned)?))
    };
    members.filter_map(hold).collect()
}

/// What one of these nodes saw of its fabric, IMEX and GPUs around the end.
pub(super) fn sign<'a>(freed: &'a [(Freed, &Progress)]) -> Option<(&'a NodeName, &'a String)> {
    freed.iter().find_map(|(freed, progress)| Some((&freed.node, progress.sign.as_ref()?)))
}

pub(super) fn release(attempt: AttemptId, freed: Vec<(Freed, &Progress)>) -> Command {
    let first = first_failure(freed.iter().map(|(_, progress)| *progress));
    let steps = Vec::from_iter(freed.iter().filter_map(|(_, progress)| progress.steps.as_deref()));
    Command::Release(Release {
        attempt,
        failure: first.filter(|first| first.blame != Blame::Stop).map(|first| first.failure.clone()),
        exit_code: first.and_then(|first| first.failure.exit_code),
        steps: (!steps.is_empty()).then(|| steps.concat().into()),
        nodes: freed.into_iter().map(|(freed, _)| freed).collect(),
    })
}

impl<'a> Stopping<'a> {
    pub fn next(&self, gathering_since: Option<Time>) -> Next<'a> {
        let (view, now) = (self.view, self.view.now);
        let freed = Vec::from_iter(self.holds.iter().filter_map(|(node, hold)| view.freed(node, hold)));
        if freed.is_empty() {
            return match self.deadline() {
                Some(deadline) if deadline <= now => Next::GiveUp,
                deadline => Next::Wait(deadline),
            };
        }
        let since = gathering_since.unwrap_or(now);
        let is_awaited = self.any(|node, hold| node.liveness == Liveness::Alive && view.freed(node, hold).is_none());
        if is_awaited && now < since + GATHER {
            Next::Gather { since, until: since + GATHER }
        } else {
            Next::Release(freed)
        }
    }

    fn any(&self, is_so: impl Fn(&Node, &Hold) -> bool) -> bool {
        self.holds.iter().any(|(node, hold)| is_so(node, hold))
    }

    fn all(&self, is_so: impl Fn(&Node, &Hold) -> bool) -> bool {
        !self.any(|node, hold| !is_so(node, hold))
    }

    /// When to go on without the nodes that have not confirmed the stop.
    fn deadline(&self) -> Option<Time> {
        let Stopping { view, job, stopped_at, may_have_run, .. } = *self;
        let (policy, all_down) = (view.state.policy(), self.all(|node, _| node.liveness == Liveness::Down));
        Some(match job.spec.fence_after.filter(|_| may_have_run) {
            Some(_) if self.all(|_, hold| hold.fenced) => stopped_at,
            // One part in a hundred is for clocks that run at different rates.
            Some(after) if all_down => {
                let last_heard = self.holds.iter().map(|(node, _)| view.watch.last_heard(&node.name)).max()?;
                last_heard + after + Span(after.0 / 100) + FENCE_MARGIN
            }
            // A node that answers keeps its fence open, so only its word will do.
            Some(_) => return None,
            // Its word that it has killed them, or its fence, is a change that wakes the job.
            None if may_have_run && self.any(|node, hold| view.may_run(node, hold)) => return None,
            None if !all_down
                && self.all(|node, hold| node.liveness == Liveness::Down || view.has_killed(node, hold)) =>
            {
                stopped_at + FAILED_PATIENCE
            }
            None if self.any(|node, _| node.liveness == Liveness::Alive) => {
                stopped_at + job.notice(policy) + KILL_PATIENCE
            }
            None if all_down => stopped_at + policy.lost_timeout,
            // A suspect node will either answer or be declared down.
            None => return None,
        })
    }
}
