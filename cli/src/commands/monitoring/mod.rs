//! What has happened, and who did it.

pub mod audit;
pub mod events;
pub mod web;
