//! Runs the operator's stall hook, once for each stall that the leader declares.

use std::path::PathBuf;
use std::sync::Arc;

use rackem_disk::record;
use rackem_proto::node as pb;
use rackem_supervisor::folder::{OUTPUT_STALL_HOOK, entries};
use rackem_supervisor::{Id, script};
use tokio::sync::{mpsc, watch};
use tokio::task::spawn_blocking;

use super::once;
use crate::attempt::Orders;
use crate::daemon::Event;
use crate::health::attempts::variables;
use crate::host::Host;
use crate::processes;

/// Linux takes no variable over 128 KiB.
const MAX_PIDS: usize = 8_192;

pub fn is_installed(host: &Host) -> bool {
    host.settings.stall.as_ref().is_some_and(|hook| !script::is_empty(&hook.run))
}

/// Ends when the daemon forgets the launch.
pub async fn serve(
    host: Arc<Host>,
    launch: pb::Launch,
    mut orders: watch::Receiver<Orders>,
    events: mpsc::Sender<Event>,
) {
    let mut last = None;
    loop {
        let is_new = |orders: &Orders| orders.stalled_since_ms.is_some() && orders.stalled_since_ms != last;
        let next = orders.wait_for(is_new).await.map(|orders| orders.stalled_since_ms);
        let Ok(Some(since_ms)) = next else { return };
        if let Err(error) = run(&host, &launch, since_ms).await {
            tracing::warn!(attempt = %Id::from(launch.id), "cannot run the stall hook: {error:#}");
        }
        last = Some(since_ms);
        let _ = events.send(Event::StallHookRan(launch.id.into(), since_ms)).await;
    }
}

async fn run(host: &Host, launch: &pb::Launch, since_ms: u64) -> anyhow::Result<()> {
    let Some(hook) = host.settings.stall.as_ref().filter(|_| is_installed(host)) else { return Ok(()) };
    let id = Id::from(launch.id);
    let (folder, output) = (host.attempt(id), host.output().join(id.to_string()));
    let (plan, file): (pb::Plan, _) = (record::load(&folder.plan())?, folder.stalls().join(since_ms.to_string()));
    // An earlier daemon may have left the run for an earlier stall.
    for earlier in runs(host, id).into_iter().filter(|run| *run != file) {
        once::wait(&earlier).await;
        let _ = std::fs::remove_file(earlier.with_extension("lock"));
        let _ = std::fs::remove_file(earlier);
    }
    rackem_disk::private_folder(&folder.stalls())?;
    let cgroups = plan.sandbox.and_then(|sandbox| sandbox.cgroups);
    let pids = spawn_blocking(move || processes::of_launch(&folder, cgroups.as_ref())).await?;
    let pids = Vec::from_iter(pids.iter().take(MAX_PIDS).map(i32::to_string)).join(" ");
    let variables = variables(host, launch).into_iter().chain([("RACKEM_PIDS", pids)]);
    let transcript = Some(output.join(OUTPUT_STALL_HOOK).display().to_string());
    let script = pb::Script { transcript, ..super::describe(&hook.run, hook.timeout, variables) };
    let outcome = once::run(&host.launcher, &file, script).await;
    anyhow::ensure!(outcome.status == Some(0), "{}", outcome.message);
    Ok(())
}

fn runs(host: &Host, id: Id) -> Vec<PathBuf> {
    let is_run = |file: &PathBuf| file.file_name().and_then(|name| name.to_str()?.parse::<u64>().ok()).is_some();
    entries(&host.attempt(id).stalls()).filter(is_run).collect()
}

/// The owner reads what the hook prints, so the node must not pass to another job while it runs.
pub async fn wait(host: &Host, id: Id) {
    for run in runs(host, id) {
        once::wait(&run).await;
    }
}
