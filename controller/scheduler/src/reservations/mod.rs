//! Nodes set aside for waiting jobs: who gets them, and from when.
//!
//! Until a reservation starts, its nodes go only to jobs whose leases end before then. What is past its lease runs on.

mod earliest;
mod grants;

pub(crate) use earliest::{Plan, earliest};
pub(crate) use grants::{FirstWaiting, gangs_by_urgency, has_large_reservation, is_needless, may_reserve};
