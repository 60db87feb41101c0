//! Daemons by the thousand in one process, for benchmarks. Each is the real one, with its link, its reconciler and its
//! reports. Its node is checked once, and it has no supervisors: its attempts run until they are stopped.

use std::path::PathBuf;
use std::sync::Arc;

use futures_util::FutureExt;
use rackem_node_daemon::attempt::{Assignment, Start};
use rackem_node_daemon::certificate::Certificate;
use rackem_node_daemon::daemon::{Daemon, Event};
use rackem_node_daemon::health;
use rackem_node_daemon::host::Host;
use rackem_node_daemon::reconciler::Goal;
use rackem_proto::node as pb;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

/// Handshakes at once. With more, they would hold up the heartbeats of the other daemons on this thread.
const DIALS: usize = 48;

/// Runs a daemon for each folder, until one fails.
pub fn run(folders: &[PathBuf]) -> anyhow::Result<()> {
    rackem_supervisor::raise_file_limit();
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let (mut daemons, turns) = (JoinSet::new(), Arc::new(Semaphore::new(DIALS)));
        for folder in folders {
            let host = Arc::new(Host::open(folder, crate::driver)?);
            health::check_all(&host).await;
            host.health.board.send_modify(|board| board.is_ready = true);
            daemons.spawn(serve(host, turns.clone()));
        }
        daemons.join_next().await.transpose()?.unwrap_or(Ok(()))
    })
}

async fn serve(host: Arc<Host>, turns: Arc<Semaphore>) -> anyhow::Result<()> {
    let certificate = Certificate::load(&host.folder, &host.settings.endpoints)?;
    let daemon = Daemon::resume(host, |assignment| attend(assignment).boxed()).await?;
    daemon.serve(certificate.dialer.subscribe(), turns).await
}

/// Does at once what it is told.
async fn attend(Assignment { id, start, mut goals, events, .. }: Assignment) {
    let mut told = pb::Progress::default();
    loop {
        let goal = goals.borrow_and_update().goal;
        let progress = pb::Progress {
            sandboxed: true,
            prepared: true,
            started: told.started || matches!(goal, Goal::Run { .. }),
            gone: matches!(goal, Goal::Stop(_)) || matches!(start, Start::Adopt),
            ..Default::default()
        };
        if progress != told {
            told = progress.clone();
            let _ = events.send(Event::Progress(id, progress)).await;
        }
        if told.gone || goals.changed().await.is_err() {
            return;
        }
    }
}
