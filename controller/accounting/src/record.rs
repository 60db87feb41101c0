//! What happened on a cluster, real or simulated.

use std::ops::Range;
use std::sync::Arc;

use rackem_state::{BlockName, Config, Fraction, LossCause, NodeName, Span, Time};

/// Nothing in it is later than `end`, but promises and the ends of outages.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Record {
    /// When the record was taken. Whatever was going on then is cut off here.
    pub end: Time,
    /// How many nodes a whole block has.
    pub block_size: u32,
    pub nodes: Vec<Node>,
    /// In any order. They may overlap.
    pub outages: Vec<Outage>,
    /// In any order, whether over or not.
    pub repairs: Vec<Repair>,
    /// Empty without budgets.
    pub teams: Vec<Team>,
    /// The configuration, if it has caps on GPUs. Like the teams' shares, they are taken to have held all along.
    pub caps: Option<Arc<Config>>,
    pub jobs: Vec<Job>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Node {
    pub name: NodeName,
    pub block: BlockName,
    pub gpus: u32,
    pub joined: Time,
}

/// A node took no work for `from <= t < until`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Outage {
    /// An index into [`Record::nodes`].
    pub node: u32,
    pub from: Time,
    pub until: Time,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Repair {
    pub from: Time,
    pub needed_person: bool,
}

/// A leaf of the budget tree.
#[derive(Debug, Clone, PartialEq)]
pub struct Team {
    pub account: String,
    /// Its part of the cluster, from 0 to 1.
    pub fraction: f64,
}

impl Team {
    pub fn all_of(config: &Config) -> Vec<Team> {
        let leaves = config.budgets.iter().zip(config.tree()).filter(|(_, branch)| branch.is_team);
        let part = |fraction: Fraction| fraction.0 as f64 / Fraction::WHOLE.0 as f64;
        leaves
            .map(|(budget, branch)| Team { account: budget.account.clone(), fraction: part(branch.fraction) })
            .collect()
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Job {
    pub id: u64,
    /// Empty if it has none.
    pub account: String,
    pub user: String,
    /// With a range of sizes, the least.
    pub nodes: u32,
    /// On all of those nodes together.
    pub gpus: u32,
    pub segment: Option<u32>,
    /// After the cap. Zero is free and unprotected; `None` never runs out, as without budgets.
    pub lease: Option<Span>,
    pub submitted: Time,
    /// When it had finished for good and its GPUs were free. `None` if it is still queued or running.
    pub left: Option<Time>,
    /// Oldest first.
    pub runs: Vec<Run>,
    /// The start first promised to its next attempt, if that had not begun by the end.
    pub promised: Option<Time>,
    /// When a partition of its was closed, in the order that they began. They may overlap.
    pub closures: Vec<Range<Time>>,
}

/// One attempt, with `start <= stop <= end`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Run {
    /// From 1.
    pub attempt: u32,
    pub start: Time,
    /// When it ended or was told to.
    pub stop: Time,
    /// When its GPUs were free.
    pub end: Time,
    pub outcome: Outcome,
    /// What stopped it, unless it runs or has completed.
    pub cause: Option<LossCause>,
    /// The start that a reservation first promised.
    pub promised: Option<Time>,
    /// Indices into [`Record::nodes`], in rank order.
    pub nodes: Vec<u32>,
    /// Apart from the grace between `stop` and `end`. Empty if unknown.
    pub losses: Vec<Loss>,
    /// Oldest first, and the first is from `start`. Empty if all along it had its `nodes` and its job's GPUs.
    pub sizes: Vec<Size>,
    /// `None` if nothing is known of its progress.
    pub split: Option<Split>,
    /// With [`Split::InOrder`], what it lost while it ran on. Their times are not known, so they are spread evenly.
    pub setbacks: Vec<rackem_state::Loss>,
}

impl Run {
    /// Of what is lost from its last checkpoint until the next run works.
    pub fn end_cause(&self) -> Cause {
        self.cause.map_or(Cause::Other, Cause::from)
    }
}

/// Which of a run's time was productive.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Split {
    /// All from its start to its stop, but for its `losses`.
    ByLosses,
    /// These follow each other from its start, on all that it held. Time after them is not yet known, and is left out.
    /// `working` is productive but for the run's `setbacks`.
    InOrder { before_work: Span, working: Span, redone: Span, recovering: Span },
}

/// Why time was not productive.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    /// The first start of a job, or a start of its extras.
    Start,
    /// A node's.
    Fault,
    Preemption,
    /// The job's own crash or stall.
    Failure,
    /// A time limit, a cancel, a requeue or a restart to grow.
    Other,
}

impl From<LossCause> for Cause {
    fn from(cause: LossCause) -> Cause {
        match cause {
            LossCause::NodeFault => Cause::Fault,
            LossCause::Preemption => Cause::Preemption,
            LossCause::Failure | LossCause::Stall => Cause::Failure,
            LossCause::TimeLimit | LossCause::Resize | LossCause::Request => Cause::Other,
        }
    }
}

/// Some of a run's GPUs did no lasting work for a while.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Loss {
    pub kind: LossKind,
    pub cause: Cause,
    pub from: Time,
    pub until: Time,
    pub gpus: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LossKind {
    /// They were leaving, while the rest ran on.
    Grace,
    /// They were getting back to where the job had stopped, or waiting for the rest of their segment.
    Restart,
    /// A fault destroyed their work.
    Undone,
}

/// What a run has from some time on.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Size {
    pub from: Time,
    /// Those under its job's lease.
    pub gpus: u32,
    /// Those beyond its job's least size, which are free.
    pub extra_gpus: u32,
    /// Indices into [`Record::nodes`], each once.
    pub nodes: Vec<u32>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Outcome {
    /// It stops and ends at the record's end.
    #[default]
    Running,
    Completed,
    Preempted,
    NodeFailed,
    TimedOut,
    Failed,
    Cancelled,
    Requeued,
}

impl Outcome {
    pub fn name(self) -> &'static str {
        match self {
            Outcome::Running => "running",
            Outcome::Completed => "completed",
            Outcome::Preempted => "preempted",
            Outcome::NodeFailed => "node_failed",
            Outcome::TimedOut => "timed_out",
            Outcome::Failed => "failed",
            Outcome::Cancelled => "cancelled",
            Outcome::Requeued => "requeued",
        }
    }
}
