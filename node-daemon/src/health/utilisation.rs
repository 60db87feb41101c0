//! Samples how busy the GPUs are, while attempts run.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::host::Host;

const INTERVAL: Duration = Duration::from_secs(1);
/// An older sample says nothing about the present.
const STALE: Duration = Duration::from_secs(3);

/// Fills [`Host::utilisation`] while `is_running` holds, and leaves it empty otherwise.
pub async fn sample(host: Arc<Host>, mut is_running: watch::Receiver<bool>) {
    while is_running.wait_for(|is_running| *is_running).await.is_ok() {
        while *is_running.borrow() {
            let read = async {
                let (prober, host) = (host.health.prober.clone().lock_owned().await, host.clone());
                let sample = move || {
                    let _turn = prober;
                    host.gpus.utilisation()
                };
                tokio::task::spawn_blocking(sample).await.ok()
            };
            host.utilisation.send_replace(timeout(STALE, read).await.ok().flatten().unwrap_or_default());
            sleep(INTERVAL).await;
        }
        host.utilisation.send_replace(BTreeMap::new());
    }
}
