//! The commands that carry out a verdict on whose fault a failure is.

use std::sync::Arc;

use crate::{AttemptId, Failure, FalseStarts, JobId, NodeName, Time};

/// Records that this attempt could not start, and where the next one must not try. Its stop follows.
/// For the attempt that a pending job waits for, it revises the record.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Divert {
    pub attempt: AttemptId,
    pub record: Arc<FalseStarts>,
}

/// Keeps work off a node for a while, and for longer each time in a row.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BackOff {
    pub node: NodeName,
    pub reason: String,
    /// It counts as at least this many in a row. A node on which jobs do start forgets its own count.
    pub strikes: u32,
}

/// What has gone wrong on these nodes since then was a job's doing. Their back-offs end, and their repairs do not count.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Acquit {
    pub nodes: Vec<NodeName>,
    pub since: Time,
}

/// Holds jobs that bring down nodes, and closes the account of their casualties.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Detain {
    pub jobs: Vec<JobId>,
    pub reason: Arc<String>,
}

/// The crash or stall of a stopping attempt was this failure's doing.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Excuse {
    pub attempt: AttemptId,
    pub failure: Failure,
}

/// Asks nodes to run their checks now.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Recheck {
    pub nodes: Vec<NodeName>,
}
