//! What runs on a compute tray. Four kinds of process, all the one binary:
//!
//! - the daemon ([`run`]) talks to the leader and reconciles. It can die at any time, at the cost of a pause if it stays away;
//! - a supervisor ([`supervise`]) for each attempt builds the sandbox, and waits for the tasks;
//! - each task begins as [`task_init`], which enters the sandbox, becomes the user, and waits for the commit;
//! - a helper ([`run_hook`]) runs a prolog, an epilog or a repair hook, and records how it ended.
//!
//! A [`login`] host's daemon is here too, since it keeps its certificate as a node does.

mod activity;
mod affinity;
mod attempt;
mod certificate;
pub mod checkup;
mod container;
pub mod countdown;
mod daemon;
pub mod fence;
mod first_step;
mod folder;
mod frames;
mod health;
mod heartbeat;
mod hooks;
mod link;
pub mod login;
mod output;
mod pace;
pub mod permit;
mod portion;
mod probe;
mod processes;
mod reboot;
pub mod reconciler;
pub mod repair;
mod sandbox;
pub mod settings;
pub mod stand_in;
mod supervisor;
mod task;
mod temporary;
mod tunnel;
pub mod witness;

pub use attempt::stop_all;
pub use daemon::run;
pub use health::board::severity_word;
pub use health::inspect;
pub use hooks::once::run_hook;
pub use sandbox::check_enforcement;
pub use sandbox::ipc::check_output_file;
pub use supervisor::supervise;
pub use task::task_init;

/// The hidden subcommands under which the binary must call [`supervise`], [`task_init`] and [`run_hook`].
pub const SUPERVISE_COMMAND: &str = "supervise";
pub const TASK_INIT_COMMAND: &str = "task-init";
pub const HOOK_COMMAND: &str = "run-hook";

use rackem_proto::node::{Failure, failure::Kind};

fn failure(kind: Kind, exit_code: Option<u32>, message: impl std::fmt::Display) -> Failure {
    let unix_ms = std::time::SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as u64);
    let message = rackem_text::excerpt(&format!("{message:#}"), 1_000);
    Failure { kind: kind.into(), rank: None, exit_code, message, unix_ms, output: String::new() }
}

/// Milliseconds since the boot. All of a node's processes share this clock, and nobody can set it.
fn uptime_ms() -> u64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
    now.tv_sec as u64 * 1_000 + now.tv_nsec as u64 / 1_000_000
}

/// A supervisor takes several descriptors for each task, and a daemon one for each step. Tasks
/// inherit the limit, and collectives need many too.
fn raise_file_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(most.unwrap_or(u64::MAX).min(1 << 20)), maximum: most });
}

/// This very program, even if an upgrade has replaced its file.
fn own_program(subcommand: &str) -> std::process::Command {
    use std::os::unix::process::CommandExt;
    let mut command = std::process::Command::new("/proc/self/exe");
    command.arg0("rackem").arg(subcommand);
    command
}
