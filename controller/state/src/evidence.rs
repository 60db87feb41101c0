//! What is remembered across a job's attempts, for the planner to decide whose fault their failures are.

use serde::Serialize;

use crate::{NodeName, Shape, Span, Time};

/// A job's attempts since it last ran, none of which could start.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct FalseStarts {
    /// Those that failed on a node that none before them had.
    pub attempts: u32,
    /// When the first was allocated.
    pub since: Time,
    /// Where they failed. Sorted.
    pub nodes: Vec<NodeName>,
    /// Those of `nodes` that are at fault if the job starts elsewhere.
    pub suspects: Vec<NodeName>,
    /// The job's own, less the nodes that its next attempt keeps off.
    pub shape: Shape,
    /// How long it waits before it is queued again.
    pub pause: Option<Span>,
}

/// A node that failed under an attempt.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Casualty {
    pub node: NodeName,
    /// It reported a fatal trouble. Otherwise it fell silent or rebooted.
    pub fatal: bool,
}
