//! The service: Topograph's API, regeneration, and the settings and records that it reads.

mod api;
mod files;
mod regeneration;
pub mod rig;
