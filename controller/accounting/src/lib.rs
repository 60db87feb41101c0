//! Usage, waits and occupancy, from a [`Record`] of what ran. Pure: no files and no clock.
//!
//! The simulator and a live controller each make a record, so both are measured by the same code.
//! A [`Query`] chooses a period and perhaps an account, and gives a [`Summary`] or [`Row`]s.

mod bins;
mod capped;
mod goodput;
mod holdings;
mod owed;
mod query;
mod record;
mod rows;
mod runs;
mod summary;
mod tally;
mod trays;
pub mod usage;

pub use goodput::{Goodput, write_goodput};
pub use query::Query;
pub use record::{Cause, Job, Loss, LossKind, Node, Outage, Outcome, Record, Repair, Run, Size, Split, Team};
pub use rows::{Grouping, Row};
pub use runs::write_runs;
pub use summary::{ClassWaits, Summary};
pub use tally::Waits;

const HOUR_MS: u64 = 3_600_000;

fn rounded(value: f64, decimals: i32) -> f64 {
    let scale = 10f64.powi(decimals);
    // Adding zero turns the -0 of an empty sum into 0.
    (value * scale).round() / scale + 0.0
}

/// Inside this crate GPU time is in GPU-milliseconds.
fn gpu_hours(gpu_ms: f64) -> f64 {
    rounded(gpu_ms / HOUR_MS as f64, 4)
}

fn percent(part: f64, whole: f64) -> Option<f64> {
    (whole > 0.0).then(|| rounded(100.0 * part / whole, 2))
}
