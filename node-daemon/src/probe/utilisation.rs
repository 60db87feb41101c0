//! Samples how busy the GPUs are, while attempts run.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::nvml::Library;
use crate::daemon::Host;

const INTERVAL: Duration = Duration::from_secs(1);
/// An older sample says nothing about the present.
const STALE: Duration = Duration::from_secs(3);

/// Fills [`Host::utilisation`] while `is_running` holds, and leaves it empty otherwise.
pub async fn sample(host: Arc<Host>, mut is_running: watch::Receiver<bool>) {
    while is_running.wait_for(|is_running| *is_running).await.is_ok() {
        let mut library = None;
        while *is_running.borrow() {
            let own = host.clone();
            let mut reading = tokio::task::spawn_blocking(move || (read(&own, &mut library), library));
            let done = match timeout(STALE, &mut reading).await {
                Ok(done) => done,
                Err(_) => {
                    host.utilisation.send_replace(BTreeMap::new());
                    reading.await
                }
            };
            let samples;
            (samples, library) = done.unwrap_or_default();
            host.utilisation.send_replace(samples);
            sleep(INTERVAL).await;
        }
        host.utilisation.send_replace(BTreeMap::new());
        // Closing it is a call into the driver too.
        let _ = tokio::task::spawn_blocking(move || drop(library)).await;
    }
}

fn read(host: &Host, library: &mut Option<Library>) -> BTreeMap<String, u32> {
    if let Some(made_up) = &host.settings.made_up {
        return made_up.utilisation(&host.name);
    }
    if library.is_none() {
        *library = Library::load(&host.settings.paths.nvml).ok();
    }
    library.as_ref().map(Library::utilisation).unwrap_or_default()
}
