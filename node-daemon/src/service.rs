//! Starts all parts of a daemon, and runs them until it is signalled.

use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use futures_util::FutureExt;
use rackem_disk::lock::FolderLock;
use rackem_proto::node as pb;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Semaphore;

use crate::certificate::Certificate;
use crate::daemon::Daemon;
use crate::host::Host;
use crate::probe::ChooseDriver;
use crate::repair::Mechanic;
use crate::settings::Flags;
use crate::{attempt, containers, health, output, reboot, temporary, witness};

/// Runs the daemon whose `node.toml` and certificates are in `folder`, until it is signalled. Its jobs go on.
///
/// `cloud` is its instance id and its region, which count unless `node.toml` gives them.
pub fn run(folder: &Path, flags: Flags, cloud: Option<(String, String)>, choose: ChooseDriver) -> anyhow::Result<()> {
    let mut host = Host::open(folder, choose)?;
    host.settings.add(flags)?;
    if let Some((instance, region)) = cloud {
        host.settings.instance.get_or_insert(instance);
        host.settings.region.get_or_insert(region);
    }
    let host = Arc::new(host);
    let _lock = FolderLock::take(folder)?;
    rackem_supervisor::raise_file_limit();
    let certificate = Certificate::load(folder, &host.settings.endpoints)?;
    if !host.settings.enforces() {
        let why = if host.settings.unenforced { "`unenforced` is set" } else { "the daemon is not root" };
        tracing::warn!("isolation is not enforced, because {why}: jobs get no cgroup, device filter or private mounts");
    }
    host.launcher.start().context("cannot start the launcher")?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(serve(host, certificate));
    // A read of a hung file system must not keep the daemon from stopping.
    runtime.shutdown_background();
    outcome
}

async fn serve(host: Arc<Host>, certificate: Certificate) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut daemon = Daemon::resume(host.clone(), |assignment| attempt::attend(assignment).boxed()).await?;
    let socket = witness::bind(&host.settings, daemon.witnesses.port as u16)?;
    daemon.record_witnesses(pb::Witnesses { port: socket.local_addr()?.port().into(), ..daemon.witnesses.clone() });
    tokio::spawn(witness::serve(host.clone(), socket, daemon.needs.subscribe(), daemon.events.clone()));
    tokio::spawn(health::recheck(host.clone(), daemon.recheck.subscribe()));
    let dialer = certificate.dialer.subscribe();
    let doubter = host.clone();
    tokio::spawn(async move { certificate.keep_fresh(&doubter.certificate_doubts).await });
    tokio::spawn(crate::client_files::keep_current(host.clone()));
    tokio::spawn(Mechanic::resume(host.clone(), daemon.wish.subscribe())?.serve());
    tokio::spawn(reboot::serve(host.clone(), daemon.due_reboot.subscribe()));
    let checks = health::watch(host.clone(), daemon.uses_gpus.subscribe());
    tokio::spawn(crate::usage::sample(host.clone()));
    temporary::remove_leftovers(&host);
    tokio::spawn(output::prune(host.clone(), daemon.report.subscribe()));
    tokio::spawn(containers::tidy(host.clone(), daemon.forgotten.subscribe()));
    tracing::info!(node = host.name, adopted = daemon.held(), "node daemon started");
    tokio::select! {
        ended = daemon.serve(dialer, Arc::new(Semaphore::new(1))) => ended,
        () = checks => Ok(()),
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    }
}
