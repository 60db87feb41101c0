//! Usage, waits and occupancy, from a [`Record`] of what ran. Pure: no files and no clock.
//!
//! The simulator and a live controller each make a record, so both are measured by the same code.

mod record;
mod runs;

pub use record::{Job, Node, Outage, Outcome, Record, Run, Team};
pub use runs::write_runs;
