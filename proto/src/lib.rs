//! rackem's gRPC APIs and stored formats, generated from the .proto files beside this crate, and
//! the one way to dial a controller.

mod codec;
pub mod dial;
mod levels;
mod ranks;
mod usage;

pub use generated::node::v1 as node;
pub use generated::peer::v1 as peer;
pub use generated::store::v1 as store;
pub use generated::v1 as api;

#[allow(clippy::large_enum_variant, reason = "the generator chooses the layout")]
mod generated {
    pub mod v1 {
        tonic::include_proto!("rackem.v1");
    }
    pub mod node {
        pub mod v1 {
            tonic::include_proto!("rackem.node.v1");
        }
    }
    pub mod peer {
        pub mod v1 {
            tonic::include_proto!("rackem.peer.v1");
        }
    }
    pub mod store {
        pub mod v1 {
            tonic::include_proto!("rackem.store.v1");
        }
    }
}

/// The client API's descriptors, for gRPC reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The highest feature level that the node protocol here covers.
pub const NODE_FEATURE_LEVEL: u32 = 3;

/// The response header in which a controller gives the leader's address.
pub const LEADER_HEADER: &str = "rackem-leader";

/// The response header that tells a user who is over a limit on calls how many milliseconds to wait.
pub const RETRY_AFTER_HEADER: &str = "rackem-retry-after-ms";

/// The kind of the event that says that earlier ones are no longer kept.
pub const GAP: &str = "gap";

/// The largest request that a controller takes from a client.
pub const MAX_REQUEST_BYTES: usize = 2 << 20;

/// The resource limits that tasks can be given, with Linux's numbers, which x86-64 and arm64 share.
pub const RESOURCE_LIMITS: [(&str, u32); 7] =
    [("CPU", 0), ("FSIZE", 1), ("DATA", 2), ("STACK", 3), ("CORE", 4), ("NOFILE", 7), ("AS", 9)];

/// How far a step's input may get ahead of its tasks.
pub const INPUT_WINDOW_BYTES: usize = 256 << 10;

/// The most data in one message of a forwarded connection.
pub const PORT_CHUNK_BYTES: usize = 64 << 10;

/// How many forwarded connections a job can have on a node at once, and one `rackem port-forward` in all.
pub const PORT_CONNECTIONS: usize = 256;

/// How many of its latest signals a step's caller repeats.
pub const STEP_SIGNALS: usize = 16;

/// How much is kept of an attempt's steps that have ended.
pub const STEP_RECORD_BYTES: usize = 16 << 10;
/// Names the file to which a task appends a line for each step: `STEP`, or `STEP checkpoint`.
pub const PROGRESS_VARIABLE: &str = "RACKEM_PROGRESS_FILE";

/// How much of its launches' last lines a node sends to the leader, and of how many.
pub const LAST_LINES_BYTES_PER_NODE: usize = 8 << 10;
pub const LAST_LINES_LAUNCHES_PER_NODE: usize = 32;

/// How many of a launch's steps have their usage sampled at once.
pub const SAMPLED_STEPS: usize = 64;

/// The largest message of any other kind.
pub const MAX_MESSAGE_BYTES: usize = 64 << 20;

impl api::JobState {
    /// Whether the job has left the queue and its nodes.
    pub fn is_finished(self) -> bool {
        matches!(self, Self::Completed | Self::Failed | Self::Cancelled | Self::TimedOut)
    }
}

impl api::Controller {
    /// `https://host:port`, unless it is unreachable.
    pub fn http_origin(&self) -> Option<String> {
        Some(format!("https://{}:{}", self.address.rsplit_once(':')?.0, self.http_port?))
    }
}
