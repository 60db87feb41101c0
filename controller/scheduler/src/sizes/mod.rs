//! Jobs that change their size while they run.
//!
//! What such a job has beyond its smallest size are its extras. The rest of the scheduler takes their nodes for free
//! ones, so no plan and no promise depends on them. A job that is to have those nodes claims them, and the extras leave.

mod giving_way;
mod growth;

pub(crate) use giving_way::{Yields, on_highest_extras, over_extras, yields};
pub(crate) use growth::{for_large_start, grow_live, next_growth, size_worth_a_restart, starts_large};
