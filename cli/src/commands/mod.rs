//! A room for each subject, and in it a module for each family of commands: its arguments, and what it does with them.

pub mod access;
pub mod cluster;
pub mod completions;
pub mod daemons;
pub mod doctor;
pub mod jobs;
pub mod monitoring;
pub mod nodes;
pub mod sharing;
pub mod topology;
pub mod trials;
