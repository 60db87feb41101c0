//! One allocation of a job: its nodes, and how it ended.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use serde::Serialize;

use crate::{
    BlockName, Casualty, ChannelId, JobId, LaunchNumber, NodeName, Place, Resources, RoleId, Slices, Span, Time,
};

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Attempt {
    pub number: u32,
    /// Role after role, each in rank order.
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
    /// Once its tasks have reported a step.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub training: Option<Arc<crate::Training>>,
    /// Until the job has been held for them.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub casualties: Vec<Casualty>,
    /// The first node's record of the steps, which the state does not read. Only the last attempt keeps it.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub steps: Option<Arc<[u8]>>,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub usage: Option<Arc<crate::AttemptUsage>>,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub slices: Slices,
    /// How much of the time limit the attempts before it have used, which ended only to change the job's size.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub time_used: Span,
    /// Of the CA that signed tokens when it began.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub ca_generation: u32,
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

    /// When it reaches this time limit, once it has been committed.
    pub fn deadline(&self, limit: Span) -> Option<Time> {
        Some(self.committed_at? + Span(limit.0.saturating_sub(self.time_used.0)))
    }

    /// The members, then the spares.
    pub fn with_spares(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().chain(self.spares.iter())
    }

    /// Those of [`Attempt::with_spares`] that it has, and that are under its lease.
    pub fn core(&self) -> impl Iterator<Item = &Member> {
        self.with_spares().filter(|member| !member.extra && !member.vacant)
    }

    /// The members that it has beyond its smallest size.
    pub fn extras(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| member.extra && !member.vacant)
    }

    /// Those of its core.
    pub fn gpus(&self) -> u64 {
        gpus_of(self.core())
    }

    pub fn extra_gpus(&self) -> u64 {
        gpus_of(self.extras())
    }

    /// Where the role's nodes are among the members.
    pub fn range_of(&self, role: RoleId) -> Range<usize> {
        self.members.partition_point(|one| one.role < role)..self.members.partition_point(|one| one.role <= role)
    }

    /// In rank order.
    pub fn members_of(&self, role: RoleId) -> &[Member] {
        &self.members[self.range_of(role)]
    }

    pub fn member_at(&self, place: Place) -> Option<&Member> {
        self.members_of(place.role).get(place.rank as usize)
    }

    pub(crate) fn member_at_mut(&mut self, place: Place) -> Option<&mut Member> {
        let range = self.range_of(place.role);
        Arc::make_mut(&mut self.members)[range].get_mut(place.rank as usize)
    }

    /// Each member, with its place.
    pub fn placed_members(&self) -> impl Iterator<Item = (Place, &Member)> {
        placed(&self.members)
    }
}

pub fn gpus_of<'a>(members: impl Iterator<Item = &'a Member>) -> u64 {
    members.map(|member| u64::from(member.resources.gpus.count())).sum()
}

/// `members` are role after role.
pub(crate) fn placed(members: &[Member]) -> impl Iterator<Item = (Place, &Member)> {
    let roles = members.chunk_by(|a, b| a.role == b.role);
    roles.flat_map(|own| (0..).zip(own).map(|(rank, member)| (Place { role: member.role, rank }, member)))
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
    #[serde(skip_serializing_if = "crate::is_default")]
    pub role: RoleId,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub launch: LaunchNumber,
    /// It is beyond the smallest size of a job that resizes, so it has no lease and gives way to anyone.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub extra: bool,
    /// The attempt no longer has this node. Its rank waits for another.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub vacant: bool,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub ports: Ports,
}

impl Member {
    /// Of the first role, as the scheduler proposes it.
    pub fn new(node: &crate::Node, block: BlockName, segment: u32, resources: Resources, channel: ChannelId) -> Member {
        Member {
            node: node.name.clone(),
            block,
            segment,
            resources,
            channel,
            isolated: node.inventory.isolated,
            role: RoleId::default(),
            launch: LaunchNumber::default(),
            extra: false,
            vacant: false,
            ports: Ports::default(),
        }
    }
}

/// The free ports that a node has found as the first of its role, and of its segment. Zero where it is not.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Ports {
    pub master: u32,
    pub segment: u32,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Stopped {
    pub outcome: Outcome,
    pub at: Time,
    /// The user who asked, if one did; for a preemption, in words, who or what needed the place, or the size
    /// to grow to.
    pub by: Option<String>,
    /// Nodes known to have no process left.
    pub released: u32,
    /// Of those, the ones whose tasks had all succeeded by themselves.
    pub succeeded: u32,
    /// The job that it was preempted for.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub successor: Option<JobId>,
    /// No node is to blame for the abort or the requeue, so it is a quick failure of the job, which waits before it tries again.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub pauses: bool,
    /// Its tasks crashed or stalled, and a sign on one of its nodes made that the node's fault.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub excused: bool,
    /// It is preempted only to start again at another size, with what is left of its lease and its time limit.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub resizes: bool,
    /// That size is larger, so it has given way to nobody.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub grows: bool,
}

impl Stopped {
    pub(crate) fn new(outcome: Outcome, at: Time, by: Option<String>) -> Stopped {
        Stopped {
            outcome,
            at,
            by,
            released: 0,
            succeeded: 0,
            successor: None,
            pauses: false,
            excused: false,
            resizes: false,
            grows: false,
        }
    }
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
    /// That of the rank.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub role: RoleId,
}

impl Failure {
    /// The message for a node that has gone silent. The last lines of such a failure are that node's.
    pub const SILENT: &str = "the node stopped answering";

    pub fn of_node(node: &NodeName, message: impl Into<String>) -> Failure {
        let (node, message) = (node.clone(), message.into());
        Failure {
            node,
            rank: None,
            exit_code: None,
            message,
            last_lines: String::new(),
            out_of_memory: false,
            role: RoleId::default(),
        }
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
