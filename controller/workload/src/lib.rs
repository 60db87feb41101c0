//! What the simulator replays, and the logs that it is read from. Pure: it is given bytes, and opens no file.

mod faults;
mod formats;
mod history;
mod logged;
mod native;
mod notes;
mod number;
mod sacct;
mod swf;
mod table;

pub use faults::read_faults;
pub use formats::{Format, Import, read_jobs};
pub use native::read_jobs_csv;
use rackem_state::{Config, NodeName, Resize, Restart, Span};
use rackem_topology::Topologies;

/// Of every simulated node.
pub const GPUS_PER_NODE: u32 = 4;
/// Of one file.
pub const MAX_BYTES: usize = 512 << 20;
/// Jobs or faults in one file.
pub const MAX_ROWS: usize = rackem_state::limits::LIVE_JOBS;
/// No time or duration is larger: ten years.
pub const MAX_SECONDS: u64 = Span::MAX.0 / 1_000;

/// A file that cannot be replayed. Each line of the message names a place and a cause.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

/// What a file held, and what its user should know about how it was read.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Parsed<T> {
    pub rows: Vec<T>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Workload {
    pub topologies: Topologies,
    pub config: Config,
    /// In the file's order, which need not be that of time. No two have the same id.
    pub jobs: Vec<Arrival>,
    /// In order of `down_s`. Those of one node never overlap.
    pub faults: Vec<Fault>,
    pub checkpoints: Checkpoints,
}

/// How every job saves its work and takes it up again. Both are whole seconds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Checkpoints {
    /// Nodes that stop for a fault keep their work in multiples of this. Never zero.
    pub interval: Span,
    /// What every start but a job's first spends before it does any work.
    pub load_time: Span,
}

impl Default for Checkpoints {
    fn default() -> Checkpoints {
        Checkpoints { interval: Span::secs(1_800), load_time: Span::secs(120) }
    }
}

impl Workload {
    /// The run ends at the last submit.
    pub fn end_s(&self) -> u64 {
        self.jobs.iter().map(|job| job.submit_s).max().unwrap_or(0)
    }

    /// For every job that has segments, unless it says itself how it restarts or resizes by restarting whole.
    pub fn restart_by_segment(&mut self) {
        for job in self.jobs.iter_mut().filter(|job| job.segment.is_some() && job.resize != Some(Resize::Restart)) {
            job.restart.get_or_insert(Restart::Segment);
        }
    }
}

/// A job, and when it is submitted.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Arrival {
    pub id: u64,
    /// Where its file has it.
    pub line: usize,
    pub submit_s: u64,
    pub account: Option<String>,
    /// Never empty.
    pub user: String,
    /// At least 1. Up to [`GPUS_PER_NODE`] share one node; more take whole nodes.
    pub gpus: u32,
    /// Divides [`Arrival::nodes`].
    pub segment: Option<u32>,
    /// The work that it needs at its least size, perhaps none. The scheduler never sees this.
    pub runtime_s: u64,
    /// `None` is the default lease.
    pub min_runtime_s: Option<u64>,
    /// Per attempt. Never zero.
    pub time_limit_s: Option<u64>,
    pub priority: i32,
    /// The most that it can use, if that is more than [`Arrival::nodes`]. `segment` divides it, and they are whole.
    pub max_nodes: Option<u32>,
    /// Only with `max_nodes`.
    pub resize: Option<Resize>,
    /// `None` if the job does not say.
    pub restart: Option<Restart>,
}

impl Arrival {
    pub fn nodes(&self) -> u32 {
        self.gpus.div_ceil(GPUS_PER_NODE)
    }

    pub fn gpus_per_node(&self) -> u32 {
        self.gpus.min(GPUS_PER_NODE)
    }
}

/// The node is down for `down_s <= t < up_s`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Fault {
    pub node: NodeName,
    pub down_s: u64,
    pub up_s: u64,
}

/// The user of a job whose log names none.
const NO_USER: &str = "unknown";
