//! What a node says that it holds. Reports stay on the leader and never enter the log.

use std::collections::BTreeMap;
use std::sync::Arc;

use rackem_state::{ChannelId, Failure, Inventory, LaunchId, NodeName, Time, Trouble};

use crate::Ras;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Report {
    pub boot_id: String,
    /// The highest log index of this epoch that the node has acted on.
    pub acted_on: u64,
    pub inventory: Arc<Inventory>,
    pub fault: Option<String>,
    /// Boxed, because a map sets room aside for eleven, and a leader has one for every node.
    pub held: BTreeMap<LaunchId, Box<Progress>>,
    pub troubles: Vec<Trouble>,
    pub repaired: Option<Repaired>,
    /// The operator's checks whose last run failed, however few times that has been.
    pub failing_checks: Vec<String>,
    /// The last request to run its checks that it has carried out.
    pub rechecked: u64,
    /// Why it was drained, as a leader last told it.
    pub drain: Option<String>,
    pub witness: WitnessReport,
}

/// The node as a witness, and as one that needs witnesses.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct WitnessReport {
    /// Where it answers other nodes.
    pub port: Option<u32>,
    /// Whether a majority of the panel answers it. `None` until it knows.
    pub reaches_panel: Option<bool>,
}

/// The node has carried out the repair order with this number, and has checked itself since.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Repaired {
    pub order: u64,
    /// The hook failed, or there is none.
    pub failure: Option<String>,
}

/// How far an attempt has got on one node.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Progress {
    /// The node's part of preparing is done. What is left is opening the job's own paths.
    pub sandboxed: bool,
    /// The job's image has made progress here within the start timeout. The node does the timing.
    pub pulling: bool,
    pub prepared: bool,
    /// From the node of rank 0.
    pub master_port: u32,
    /// From the first node of a segment that can start by itself.
    pub segment_port: u32,
    pub started: bool,
    /// Every task exited with 0, before any stop signal.
    pub succeeded: bool,
    pub failure: Option<ReportedFailure>,
    /// No process is left.
    pub gone: bool,
    /// Every process has had SIGKILL, so what is left runs none of the job's code.
    pub killed: bool,
    /// Its permit has lapsed.
    pub frozen: bool,
    /// Trouble with the fabric, IMEX or a GPU that the node saw around the end, if the tasks did not succeed.
    pub sign: Option<String>,
    /// What it was launched with, unless the node has no record of that.
    pub share: Option<Share>,
    pub activity: Activity,
    /// Oldest first.
    pub step_reports: Vec<crate::StepReport>,
    /// With `succeeded`, from a group check: the lowest that its tasks have printed.
    pub figure: Option<rackem_state::Figure>,
    /// With `gone`, from the first node, to be stored as it is.
    pub steps: Option<Arc<[u8]>>,
}

/// Signs of a stall. The node does the timing.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Activity {
    /// All of the attempt's GPUs here, for the stall timeout.
    pub gpus_idle: bool,
    /// They have stopped touching their heartbeat files.
    pub silent_ranks: Vec<u32>,
    /// They are silent or soon will be, which is no sign by itself.
    pub fading_ranks: Vec<u32>,
    pub communicators: Vec<Communicator>,
    pub ras: Ras,
    /// `None` on a node that has none.
    pub stall_hook: Option<StallHook>,
}

impl Activity {
    /// Whether it has anything that a stall could be judged from.
    pub fn has_sign(&self) -> bool {
        self.gpus_idle
            || !self.silent_ranks.is_empty()
            || !self.communicators.is_empty()
            || self.ras.standstill.is_some()
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct StallHook {
    /// When the stall was flagged for which it last ran to its end.
    pub ran_for: Option<Time>,
}

/// An NCCL communicator, as one node's tasks have logged it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Communicator {
    pub id: String,
    pub size: u32,
    pub joined: Vec<u32>,
    /// Those of `joined` whose init is not complete.
    pub waiting: Vec<u32>,
    /// One of them has waited for the stall timeout.
    pub overdue: bool,
}

/// Only a restored cluster needs to be told this.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Share {
    pub gpu_minors: Vec<u32>,
    pub cpus: u32,
    pub memory: u64,
    pub bandwidth: u64,
    pub channel: ChannelId,
    /// If it is there only for steps: the attempt's first node, with whose part it ends.
    pub hosts_for: Option<NodeName>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ReportedFailure {
    pub blame: Blame,
    /// The job's own `--fence-after` has run out.
    pub is_fence: bool,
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
