//! Jobs and their attempts.
//!
//! ```text
//! pending -> preparing -> running -> stopping -> completed | failed | cancelled | timed_out
//!    ^           |                       |
//!    +-----------+-----------------------+      abort, preemption, node failure, requeue
//! ```
//!
//! Every way out of `preparing` and `running` passes through `stopping`.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use serde::Serialize;

use crate::{
    ArrayTask, AttemptId, BlockName, Casualty, ChannelId, Claim, Dependency, FalseStarts, JobId, JobSpec, NodeName,
    Policy, Resources, Shape, Span, Strikes, Time,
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
    #[serde(skip_serializing_if = "crate::is_default")]
    pub false_starts: Option<Arc<FalseStarts>>,
    /// Why [`CONTROLLER`] holds it.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub hold_reason: Option<Arc<String>>,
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
        self.firm_claim().map(|claim| &claim.nodes).into_iter().chain(&self.kept).flat_map(|nodes| nodes.iter())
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
        if self.kept.is_none() || shape.spares == 0 {
            return Cow::Borrowed(shape);
        }
        let mut ranked = shape.with_spares(0);
        // A spare stands in even for a node that the job must have.
        if shape.nodelist.len() < shape.nodes as usize {
            ranked.nodelist.clear();
        }
        Cow::Owned(ranked)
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

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Attempt {
    pub number: u32,
    /// In rank order.
    pub members: Arc<Vec<Member>>,
    pub allocated_at: Time,
    /// Every node had prepared, and user code may have started from here on.
    pub committed_at: Option<Time>,
    pub master_port: u32,
    /// Every node has started its tasks.
    pub started: bool,
    pub stopped: Option<Stopped>,
    pub first_failure: Option<Failure>,
    /// Of the first task to fail, even if that was by the stop signal.
    pub exit_code: Option<u32>,
    pub ended_at: Option<Time>,
    /// `None` if it began with no budgets configured, and so is never preempted.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub lease: Option<Span>,
    /// The start that a reservation first promised.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub promised: Option<Time>,
    /// Those that are still of use.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub spares: Arc<Vec<Member>>,
    /// It began on the nodes that the job had kept.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub mended: bool,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub stall: Option<Stall>,
    /// Until the job has been held for them.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub casualties: Vec<Casualty>,
    /// The first node's record of the steps, which the state does not read. Only the last attempt keeps it.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub steps: Option<Arc<[u8]>>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Stall {
    /// When it was first flagged.
    pub since: Time,
    pub reason: String,
}

impl Attempt {
    /// From when it can be preempted. A lease runs from the commit, so until then there is no telling.
    pub fn lease_end(&self) -> Option<Time> {
        match self.lease? {
            Span::ZERO => Some(self.allocated_at),
            lease => Some(self.committed_at? + lease),
        }
    }

    /// Whether it was stopped for a crash or a stall of its tasks.
    pub fn has_crashed(&self) -> bool {
        let outcome = self.stopped.as_ref().map(|stopped| stopped.outcome);
        self.committed_at.is_some() && matches!(outcome, Some(Outcome::Failed | Outcome::Stalled))
    }

    /// The members, then the spares.
    pub fn with_spares(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().chain(self.spares.iter())
    }

    pub fn gpus(&self) -> u64 {
        self.with_spares().map(|member| u64::from(member.resources.gpus.count())).sum()
    }
}

/// One node of an attempt, and what the attempt has there.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Member {
    pub node: NodeName,
    pub block: BlockName,
    pub segment: u32,
    pub resources: Resources,
    pub channel: ChannelId,
    pub isolated: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Stopped {
    pub outcome: Outcome,
    pub at: Time,
    /// The user who asked, if one did; for a preemption, in words, who or what needed the place.
    pub by: Option<String>,
    /// Nodes known to have no process left.
    pub released: u32,
    /// Of those, the ones whose tasks had all succeeded by themselves.
    pub succeeded: u32,
    /// The job that it was preempted for.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub successor: Option<JobId>,
    /// No node is to blame for the abort, so it is a quick failure of the job, which waits before it tries again.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub pauses: bool,
    /// Its tasks crashed or stalled, and a sign on one of its nodes made that the node's fault.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub excused: bool,
}

/// Why an attempt was told to stop.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub enum Outcome {
    Completed,
    /// The job's own fault.
    Failed,
    Cancelled,
    TimedOut,
    /// A node's fault, after the commit.
    NodeFailed,
    /// A node's fault, before the commit, so no user code ran.
    Aborted,
    Requeued,
    Preempted,
    /// It had stalled, and its job asks for a restart then.
    Stalled,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Failure {
    pub node: NodeName,
    pub rank: Option<u32>,
    pub exit_code: Option<u32>,
    pub message: String,
    /// What the task wrote last. It is its owner's to read.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub last_lines: String,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub out_of_memory: bool,
}

impl Failure {
    pub fn of_node(node: &NodeName, message: impl Into<String>) -> Failure {
        let (node, message) = (node.clone(), message.into());
        Failure { node, rank: None, exit_code: None, message, last_lines: String::new(), out_of_memory: false }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.rank {
            Some(rank) => write!(f, "rank {rank} on {}: {}", self.node, self.message),
            None => write!(f, "{}: {}", self.node, self.message),
        }
    }
}
