//! What a node says that it holds. Reports stay on the leader and never enter the log.

use std::collections::BTreeMap;
use std::sync::Arc;

use rackem_state::{AttemptId, ChannelId, Failure, Inventory};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Report {
    pub boot_id: String,
    /// The highest log index of this epoch that the node has acted on.
    pub acted_on: u64,
    pub inventory: Arc<Inventory>,
    pub fault: Option<String>,
    pub held: BTreeMap<AttemptId, Progress>,
}

/// How far an attempt has got on one node.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Progress {
    /// The node's part of preparing is done. What is left is opening the job's own paths.
    pub sandboxed: bool,
    pub prepared: bool,
    /// From the node of rank 0.
    pub master_port: u32,
    pub started: bool,
    /// Every task exited with 0, before any stop signal.
    pub succeeded: bool,
    pub failure: Option<ReportedFailure>,
    /// No process is left.
    pub gone: bool,
    /// What it was launched with, unless the node has no record of that.
    pub share: Option<Share>,
}

/// Only a restored cluster needs to be told this.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Share {
    pub gpu_minors: Vec<u32>,
    pub cpus: u32,
    pub memory: u64,
    pub bandwidth: u64,
    pub channel: ChannelId,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ReportedFailure {
    pub blame: Blame,
    /// By the node's clock.
    pub unix_ms: u64,
    pub failure: Failure,
}

/// Of failures reported together, the earlier kind here is taken as the cause of the later.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Blame {
    Node,
    Job,
    /// The stop signal.
    Stop,
}
