//! Daemons by the thousand in one process, for benchmarks. Each has the real link, reconciler and reports. Its node is
//! checked once, and its tasks are stand-ins that run until they are stopped.

use std::path::PathBuf;
use std::sync::Arc;

use rackem_proto::node as pb;
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::task::JoinSet;

use crate::attempt::{Orders, Start};
use crate::certificate::Certificate;
use crate::daemon::{Daemon, Event, Host, Tasks};
use crate::reconciler::{Goal, Id};
use crate::{health, link};

/// Handshakes at once. With more, they would hold up the heartbeats of the other daemons on this thread.
const DIALS: usize = 48;

/// Runs a daemon for each folder, until one fails.
pub fn run(folders: &[PathBuf]) -> anyhow::Result<()> {
    crate::raise_file_limit();
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let (mut daemons, turns) = (JoinSet::new(), Arc::new(Semaphore::new(DIALS)));
        for folder in folders {
            let host = Arc::new(Host::open(folder)?);
            health::check_all(&host).await;
            host.health.board.send_modify(|board| board.is_ready = true);
            daemons.spawn(serve(host, turns.clone()));
        }
        daemons.join_next().await.transpose()?.unwrap_or(Ok(()))
    })
}

async fn serve(host: Arc<Host>, turns: Arc<Semaphore>) -> anyhow::Result<()> {
    let certificate = Certificate::load(&host.folder, &host.settings.endpoints)?;
    let (events, mut inbox) = mpsc::channel(256);
    let mut daemon = Daemon::resume(host.clone(), events.clone(), Tasks::StandIn).await?;
    daemon.publish();
    let dialer = certificate.dialer.subscribe();
    let mut link = tokio::spawn(link::run(host, dialer, daemon.report.subscribe(), events, turns));
    loop {
        tokio::select! {
            Some(event) = inbox.recv() => daemon.handle(event)?,
            ended = &mut link => return ended?,
        }
    }
}

/// Does at once what it is told.
pub(crate) async fn attend(id: Id, start: Start, mut orders: watch::Receiver<Orders>, events: mpsc::Sender<Event>) {
    let mut progress = pb::Progress { sandboxed: true, prepared: true, ..Default::default() };
    loop {
        let goal = orders.borrow_and_update().goal;
        progress.started |= matches!(goal, Goal::Run { .. });
        progress.gone = matches!(goal, Goal::Stop(_)) || matches!(start, Start::Adopt);
        let is_heard = events.send(Event::Progress(id, progress.clone())).await.is_ok();
        if progress.gone || !is_heard || orders.changed().await.is_err() {
            return;
        }
    }
}
