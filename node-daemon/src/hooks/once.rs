//! Runs a script exactly once, whatever becomes of the daemon.
//!
//! A helper process runs it and adds the outcome to the script's file. The helper holds a lock from
//! before it exists until it ends, so a later daemon can wait for it.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use rackem_disk::{Survive, record};
use rackem_proto::node::{Script, ScriptOutcome, ScriptRun};
use tokio::time::timeout;

use rackem_supervisor::launcher::Launcher;
use rackem_supervisor::script::undecided;

/// Beyond the script's own timeout, for a helper that hangs.
const HELPER_PATIENCE: Duration = Duration::from_secs(10);

async fn lock(file: &Path) -> anyhow::Result<File> {
    let lock = File::create(file.with_extension("lock"))?;
    Ok(tokio::task::spawn_blocking(move || lock.lock().map(|()| lock)).await??)
}

/// The outcome of the run that `file` records, once that has ended. `None` if there is no such run.
pub async fn wait(file: &Path) -> Option<ScriptOutcome> {
    let timeout_ms = match record::load::<ScriptRun>(file) {
        Err(error) if error.is_not_found() || !file.exists() => return None,
        loaded => loaded.ok().and_then(|run| run.script).map_or(0, |script| script.timeout_ms),
    };
    let _ = timeout(Duration::from_millis(timeout_ms) + HELPER_PATIENCE, lock(file)).await;
    let outcome = record::load::<ScriptRun>(file).ok().and_then(|run| run.outcome);
    Some(outcome.unwrap_or_else(|| undecided("it was interrupted")))
}

/// Starts the script unless `file` says that it has been started, and gives its outcome.
pub async fn run(launcher: &Launcher, file: &Path, script: Script) -> ScriptOutcome {
    let start = async {
        let lock = lock(file).await?;
        record::save(file, Survive::Crash, &ScriptRun { script: Some(script), outcome: None })?;
        anyhow::Ok(launcher.run_hook(file, lock).await?)
    };
    if !file.exists()
        && let Err(error) = start.await.with_context(|| format!("cannot start it in {}", file.display()))
    {
        return undecided(error);
    }
    wait(file).await.unwrap_or_else(|| undecided("its record was removed"))
}
