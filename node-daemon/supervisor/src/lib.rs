//! What a launch runs on a node. It links no gRPC or TLS, and a launch executes nothing but the user's program.
//!
//! - A daemon starts one [`launcher`], which forks a supervisor for each attempt, and a helper for each run of a hook.
//! - A supervisor builds the sandbox, forks the tasks, and waits for them. It outlives the daemon.
//! - A task enters the sandbox, becomes the user, and waits for the commit.
//!
//! The daemon reads a supervisor's files and cleans up after a dead one, so those modules are public.

mod attempt;
pub mod client_file;
pub mod container;
pub mod countdown;
pub mod fence;
pub mod first_step;
pub mod folder;
mod forker;
mod forward;
pub mod frames;
pub mod gang;
pub mod heartbeat;
mod helpers;
mod id;
pub mod launcher;
mod membership;
pub mod mpi;
pub mod output;
pub mod permit;
pub mod processes;
pub mod ras;
mod rendezvous;
pub mod sandbox;
pub mod script;
mod steps;
mod supervise;
mod task;
pub mod temporary;
mod training;
pub mod usage;

pub use id::Id;
use rackem_proto::node::{Failure, failure::Kind};
pub use task::affinity::bind_memory;
pub use task::environment::marks;

pub fn failure(kind: Kind, exit_code: Option<u32>, message: impl std::fmt::Display) -> Failure {
    let unix_ms = std::time::SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as u64);
    let message = rackem_text::excerpt(&format!("{message:#}"), 1_000);
    Failure { kind: kind.into(), exit_code, message, unix_ms, ..Failure::default() }
}

/// Milliseconds since the boot. All of a node's processes share this clock, and nobody can set it.
pub fn uptime_ms() -> u64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
    now.tv_sec as u64 * 1_000 + now.tv_nsec as u64 / 1_000_000
}

/// A supervisor takes several descriptors for each task, and a daemon one for each step. Tasks
/// inherit the limit, and collectives need many too.
pub fn raise_file_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(most.unwrap_or(u64::MAX).min(1 << 20)), maximum: most });
}

/// RDMA pins memory, and tasks inherit the limit. Gives what it is now, in bytes, if it could not be lifted.
pub fn raise_locked_memory_limit() -> Option<u64> {
    use rustix::process::{Resource::Memlock, Rlimit, getrlimit, setrlimit};
    let _ = setrlimit(Memlock, Rlimit { current: None, maximum: None });
    let most = getrlimit(Memlock).maximum;
    let _ = setrlimit(Memlock, Rlimit { current: most, maximum: most });
    most
}
