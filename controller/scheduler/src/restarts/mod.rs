//! Restarts in place, ahead of the queue, the gangs that keep their nodes after a fault, and the slices of running ones.
//!
//! A gang that finds no replacement keeps its nodes for up to `keep_gang`, and is then queued like any other.

mod gang;
mod gaps;
pub(crate) mod slices;
mod spares;
mod window;

pub(crate) use gang::find;
pub(crate) use spares::{gang_of, lacks_spares, ranked_shape, refill};
pub use window::longest_wait;
pub(crate) use window::{deadline, patience};
