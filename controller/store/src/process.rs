//! What all parts of a controller share of its process: the wall clock, its timings, and the way out.

use std::time::SystemTime;

use prometheus_client::metrics::histogram::Histogram;

pub fn unix_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as u64)
}

/// For what should take a millisecond, and may take seconds.
pub fn latencies() -> Histogram {
    Histogram::new([0.000_25, 0.001, 0.002_5, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0])
}

/// Stops the controller with a message, running no destructor: sled flushes when it is dropped, and
/// after a storage error that can hang or write more damage.
pub fn fatal(cause: impl std::fmt::Display) -> ! {
    if tracing::enabled!(tracing::Level::ERROR) {
        tracing::error!("the controller stops: {cause}");
    } else {
        eprintln!("the controller stops: {cause}");
    }
    std::process::exit(1)
}
