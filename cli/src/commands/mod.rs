//! One module for each family of commands: its arguments, and what it does with them.

pub mod audit;
pub mod budgets;
pub mod chaos;
pub mod cluster;
pub mod config;
pub mod container;
pub mod daemons;
pub mod discovery;
pub mod events;
pub mod exec;
pub mod explain;
pub mod hosts;
pub mod jobs;
pub mod login;
pub mod logs;
pub mod nodes;
pub mod placement;
pub mod report;
pub mod reservations;
pub mod simulate;
pub mod submit;
pub mod tokens;
pub mod topology;
pub mod update;
pub mod web;
