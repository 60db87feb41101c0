//! Jobs, and the states that they go through.
//!
//! ```text
//! pending -> preparing -> running -> stopping -> completed | failed | cancelled | timed_out
//!    ^           |                       |
//!    +-----------+-----------------------+      abort, preemption, node failure, requeue
//! ```
//!
//! Every way out of `preparing` and `running` passes through `stopping`.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::Serialize;

use crate::{
    ArrayTask, Attempt, AttemptId, Claim, Config, Dependency, FalseStarts, JobId, JobSpec, NodeName, Outcome, Policy,
    RoleId, Shape, Span, Stall, Strikes, Time,
};

/// Who holds the jobs of a restored cluster. No user's name has a space.
pub const RESTORE: &str = "the restore";
/// Who cancels a job whose dependency can never be met.
pub const DEPENDENCY: &str = "its dependency";
/// Who holds a job that brings down its nodes, or whose reservation is over.
pub const CONTROLLER: &str = "the controller";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub enum JobState {
    Pending,
    /// Allocated; until every node has started its tasks.
    Preparing,
    Running,
    Stopping,
    Completed,
    Failed,
    Cancelled,
    TimedOut,
}

impl JobState {
    pub fn is_finished(self) -> bool {
        matches!(self, Self::Completed | Self::Failed | Self::Cancelled | Self::TimedOut)
    }

    pub fn has_nodes(self) -> bool {
        matches!(self, Self::Preparing | Self::Running | Self::Stopping)
    }
}

impl fmt::Display for JobState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Pending => "pending",
            Self::Preparing => "preparing",
            Self::Running => "running",
            Self::Stopping => "stopping",
            Self::Completed => "completed",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
            Self::TimedOut => "timed out",
        })
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Job {
    pub id: JobId,
    pub user: String,
    pub spec: Arc<JobSpec>,
    pub state: JobState,
    /// A held job stays pending. A hold on a started job matters if it returns to the queue.
    pub held_by: Option<String>,
    /// Its owner cannot release it.
    pub held_by_operator: bool,
    /// It will not return to the queue.
    pub cancelled_by: Option<String>,
    pub submitted_at: Time,
    pub ended: Option<Ended>,
    /// Oldest first.
    pub attempts: Vec<Arc<Attempt>>,
    /// Where the time of those before them went.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub forgotten: Option<Arc<crate::ForgottenAttempts>>,
    /// Attempt numbers up to this one may have been used before a restore.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub skipped_attempts: u32,
    /// Only while it is queued.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub claim: Option<Claim>,
    /// The start that a reservation first promised for its next attempt.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub promised: Option<Time>,
    /// Nodes that nobody else may take between a node's fault and the restart: its own, and replacements. Sorted.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub kept: Option<Arc<Vec<NodeName>>>,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub strikes: Strikes,
    /// It is pending, and joins the queue only then.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub not_before: Option<Time>,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub task: Option<Arc<ArrayTask>>,
    /// Until it is met.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub dependency: Option<Arc<Dependency>>,
    /// It is pending, and has no place under its array's throttle.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub throttled: bool,
    /// When the last of its gates opened, or it was cancelled behind one, before its first attempt.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub ungated_at: Option<Time>,
    /// The size of its stored environment and script. 0 if it was submitted at feature level 1.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub environment_bytes: u64,
    /// That of the attempts before those in `attempts`.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub forgotten_usage: Option<Arc<crate::ResourceUsage>>,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub false_starts: Option<Arc<FalseStarts>>,
    /// Why [`CONTROLLER`] holds it.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub hold_reason: Option<Arc<String>>,
    /// The one that it waits for. For a test's gang, the one that it is a part of.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub investigation: Option<crate::InvestigationId>,
    /// It has gone to the back of the queue, by a requeue or a retry.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub requeued: Option<QueuePlace>,
    /// A user has raised its priority with no budgets to bound that, so it counts only among that user's jobs.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub has_own_priority: bool,
    /// The place that it has from another of its user's jobs, in exchange for its own.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub traded: Option<QueuePlace>,
}

/// Orders the jobs of one priority.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct QueuePlace {
    /// The newest job when it took its place.
    pub newest: JobId,
    /// Zero for that job itself.
    pub sequence: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Ended {
    pub at: Time,
    /// Orders finished jobs, the oldest of which leaves the state first.
    pub sequence: u64,
}

impl Job {
    /// The current or last attempt.
    pub fn attempt(&self) -> Option<&Attempt> {
        self.attempts.last().map(Arc::as_ref)
    }

    pub fn attempt_numbered(&self, number: u32) -> Option<&Attempt> {
        self.attempts.iter().rev().find(|attempt| attempt.number == number).map(Arc::as_ref)
    }

    /// The attempt that has its nodes now.
    pub fn live_attempt(&self) -> Option<(AttemptId, &Attempt)> {
        let attempt = self.attempt().filter(|_| self.state.has_nodes())?;
        Some((AttemptId { job: self.id, number: attempt.number }, attempt))
    }

    pub fn next_attempt(&self) -> AttemptId {
        let last = self.attempt().map_or(0, |attempt| attempt.number).max(self.skipped_attempts);
        AttemptId { job: self.id, number: last.saturating_add(1) }
    }

    /// Whether user code may have started in the current or last attempt. A backup may be older than the commit.
    pub fn may_have_run(&self) -> bool {
        self.attempt().is_some_and(|attempt| attempt.committed_at.is_some() || attempt.number <= self.skipped_attempts)
    }

    /// How many attempts before the current one started user code. Forgotten ones are taken to have.
    pub fn restarts(&self) -> u32 {
        let current = self.attempt().filter(|_| self.state != JobState::Pending);
        let number = current.map_or(self.next_attempt().number, |attempt| attempt.number);
        let aborted = self.attempts.iter().filter(|one| one.number < number && one.committed_at.is_none());
        number.saturating_sub(1 + aborted.count() as u32)
    }

    pub fn is_queued(&self) -> bool {
        self.state == JobState::Pending
            && self.held_by.is_none()
            && self.not_before.is_none()
            && self.dependency.is_none()
            && !self.throttled
    }

    /// Roughly the memory that its parts of no fixed size take.
    pub(crate) fn bytes(&self) -> u64 {
        let conditions = self.dependency.as_ref().map_or(0, |dependency| dependency.open.len());
        self.spec.bytes() + conditions as u64 * crate::limits::CONDITION_BYTES
    }

    pub fn grace(&self, policy: &Policy) -> Span {
        self.spec.grace.map_or(policy.grace, |grace| grace.min(policy.grace))
    }

    /// How long after its warning signal a preempted attempt is told to stop.
    pub fn preemption_warning(&self, policy: &Policy) -> Span {
        self.spec.warning.map_or(Span::ZERO, |warning| warning.lead.min(policy.max_warning()))
    }

    /// The longest that the current or last attempt takes to leave once it is stopped, or if it were preempted.
    pub fn notice(&self, policy: &Policy) -> Span {
        let stopped = self.attempt().and_then(|attempt| attempt.stopped.as_ref());
        let is_warned = stopped.is_none_or(|stopped| stopped.outcome == Outcome::Preempted);
        Span(self.grace(policy).0 + if is_warned { self.preemption_warning(policy).0 } else { 0 })
    }

    pub fn firm_claim(&self) -> Option<&Claim> {
        self.claim.as_ref().filter(|claim| claim.firm)
    }

    /// The nodes on which nobody else may take its part. One may come twice.
    pub fn claimed_nodes(&self) -> impl Iterator<Item = &NodeName> {
        let own = self.firm_claim().map(|claim| &claim.nodes).into_iter().chain(&self.kept);
        own.flat_map(|nodes| nodes.iter()).chain(self.slice_claims().map(|(name, _)| name))
    }

    /// The nodes that its segments have claimed, to start on while the others run.
    pub fn slice_claims(&self) -> impl Iterator<Item = (&NodeName, RoleId)> {
        let slices = self.attempt().into_iter().flat_map(|attempt| attempt.slices.list.iter());
        slices.flat_map(|slice| slice.claim.iter().map(|name| (name, slice.first.role)))
    }

    /// The role for which it has each of its claimed nodes. Empty for a job with no roles.
    pub(crate) fn claimed_roles(&self) -> BTreeMap<&NodeName, RoleId> {
        let mut roles = BTreeMap::new();
        if self.spec.roles.is_empty() {
            return roles;
        }
        if let Some((kept, attempt)) = self.kept.as_ref().zip(self.attempt()) {
            let placed = attempt.core().filter(|one| !self.spec.shape.role(one.role).rides);
            roles.extend(placed.filter(|one| kept.binary_search(&one.node).is_ok()).map(|one| (&one.node, one.role)));
        }
        if let Some(claim) = self.firm_claim() {
            roles.extend(claim.nodes.iter().zip(self.next_shape().roles_by_rank()));
        }
        roles.extend(self.slice_claims());
        roles
    }

    /// The attempt that it follows straight on from, at another size.
    pub fn resized_attempt(&self) -> Option<&Attempt> {
        let attempt = self.attempt().filter(|_| self.kept.is_some())?;
        attempt.stopped.as_ref().is_some_and(|stopped| stopped.resizes).then_some(attempt)
    }

    /// The lease of an attempt that began now. A change of size must not be a way to a new one.
    pub fn next_lease(&self, config: &Config, now: Time) -> Option<Span> {
        let whole = self.spec.lease(config)?;
        let end_of = |last: &Attempt| last.lease_end().or(Some(last.allocated_at + last.lease?));
        let Some(end) = self.resized_attempt().and_then(end_of) else { return Some(whole) };
        // A lease of zero is never charged, and one that has run out still is.
        Some(whole.min(end.since(now).max(Span(1))))
    }

    /// How much of its time limit its next attempt has used before it begins.
    pub fn next_time_used(&self) -> Span {
        let Some(attempt) = self.resized_attempt() else { return Span::ZERO };
        let ran = attempt.committed_at.zip(attempt.ended_at).map_or(Span::ZERO, |(start, end)| end.since(start));
        Span(attempt.time_used.0.saturating_add(ran.0))
    }

    /// As its victims are told.
    pub fn as_claimant(&self) -> String {
        let account = self.spec.account.as_ref().map(|account| format!(", {account}")).unwrap_or_default();
        format!("job {} ({}{account})", self.id, self.user)
    }

    pub fn queue_place(&self) -> QueuePlace {
        self.traded.unwrap_or(self.own_place())
    }

    /// By its age.
    pub fn own_place(&self) -> QueuePlace {
        self.requeued.unwrap_or(QueuePlace { newest: self.id, sequence: 0 })
    }

    /// What it asks for, less the nodes on which it has just failed to start.
    pub fn shape(&self) -> &Shape {
        self.false_starts.as_ref().map_or(&self.spec.shape, |record| &record.shape)
    }

    /// What its next attempt must have. A kept gang restarts with whatever spares are left.
    pub fn next_shape(&self) -> Cow<'_, Shape> {
        let shape = self.shape();
        if self.kept.is_none() || !shape.has_spares() {
            return Cow::Borrowed(shape);
        }
        Cow::Owned(shape.map_roles(|role| {
            let mut ranked = role.with_spares(0);
            // A spare stands in even for a node that the job must have.
            if role.spares > 0 && role.nodelist.len() < role.nodes as usize {
                ranked.nodelist.clear();
            }
            ranked
        }))
    }

    pub fn stall(&self) -> Option<&Stall> {
        self.attempt().filter(|attempt| attempt.stopped.is_none())?.stall.as_ref()
    }

    /// Once finished: 0 if completed, else the status of the first task to fail, else 1.
    pub fn exit_code(&self) -> Option<u32> {
        let of_task = self.attempt().and_then(|attempt| attempt.exit_code).filter(|code| *code != 0);
        self.state.is_finished().then(|| if self.state == JobState::Completed { 0 } else { of_task.unwrap_or(1) })
    }
}
