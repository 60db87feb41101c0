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
use rackem_state::{Config, NodeName, Span};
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
}

impl Workload {
    /// The run ends at the last submit.
    pub fn end_s(&self) -> u64 {
        self.jobs.iter().map(|job| job.submit_s).max().unwrap_or(0)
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
    /// The work that it needs, perhaps none. The scheduler never sees this.
    pub runtime_s: u64,
    /// `None` is the default lease.
    pub min_runtime_s: Option<u64>,
    /// Per attempt. Never zero.
    pub time_limit_s: Option<u64>,
    pub priority: i32,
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
