//! What rackem's own commands and Slurm's share.

pub mod attend;
pub mod exit;
pub mod named;
pub mod show;
pub mod signals;

use crate::exit::Outcome;

/// Runs a command to its end, on this thread.
pub fn block_on<T>(command: impl Future<Output = Outcome<T>>) -> Outcome<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(command);
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    outcome
}
