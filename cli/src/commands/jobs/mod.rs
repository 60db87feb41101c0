//! Submitting jobs, following them and changing them.

pub mod control;
pub mod exec;
pub mod explain;
pub mod forward;
pub mod logs;
pub mod options;
pub mod progress;
mod pty;
pub mod submit;
pub mod update;
pub mod usage;
