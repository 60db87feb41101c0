//! Who runs where. `docs/researcher/sharing.md` gives the policy to its users, and `docs/contributor/architecture.md` maps the folders.
//!
//! Pure, like the state: a state and the time go in, commands come out. None of it is replicated, and `apply` refuses
//! a decision that has gone stale, so policy can change without a new feature level.

mod admission;
mod burn_in;
mod cache;
mod caps;
mod claims;
mod cluster;
mod debug_pool;
mod decision;
mod fair_share;
mod forecast;
pub mod offline;
mod pass;
mod placement;
mod preemption;
mod queue;
mod reservations;
mod restarts;
mod scheduler;
mod sizes;
mod tuning;

pub use admission::{
    Admission, Admitted, Application, Rejection, Verdict, add_spares, check_possible, fits_on, fragility,
    settle_account,
};
pub use cluster::Capacity;
pub use debug_pool::debug_pool_may_bar;
pub use fair_share::{Standing, standings};
pub use forecast::{Earmark, Fit, Forecast, Prospect, Reasons, Survey, Tray};
pub use pass::Decisions;
pub use restarts::longest_wait;
pub use scheduler::{Panic, Scheduler, catches_panics, guarded};
pub use tuning::Tuning;
