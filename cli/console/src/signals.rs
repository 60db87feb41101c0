//! The signals that ask a foreground command to stop.

use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};

/// SIGINT, SIGTERM and SIGHUP, counted from when this is made.
pub struct StopSignals(Vec<Signal>);

impl StopSignals {
    pub fn listen() -> io::Result<StopSignals> {
        // Under nohup, a hangup is to be outlived.
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let ignored =
            status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
        let hangup = ignored.is_none_or(|mask| mask & 1 == 0).then(SignalKind::hangup);
        let kinds = [SignalKind::interrupt(), SignalKind::terminate()].into_iter().chain(hangup);
        kinds.map(signal).collect::<io::Result<_>>().map(StopSignals)
    }

    pub async fn next(&mut self) {
        self.next_is_interrupt().await;
    }

    /// Waits for the next, and says whether it is SIGINT.
    pub async fn next_is_interrupt(&mut self) -> bool {
        futures_util::future::select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv()))).await.1 == 0
    }
}
