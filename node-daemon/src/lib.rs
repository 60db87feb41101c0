//! A compute tray's daemon ([`run`]). It talks to the leader, checks the node's health, and reconciles.
//! It can die at any time, at the cost of a pause if it stays away. `rackem_supervisor` runs the attempts.
//!
//! A [`login`] host's daemon is here too, since it keeps its certificate as a node does.

mod activity;
pub mod attempt;
pub mod certificate;
pub mod checkup;
mod client_files;
mod containers;
mod cpu_sets;
pub mod daemon;
pub mod health;
mod hooks;
pub mod host;
mod link;
pub mod login;
mod output;
mod portion;
pub mod probe;
mod processes;
mod reboot;
pub mod reconciler;
pub mod repair;
mod sandbox;
mod service;
pub mod settings;
pub mod ssh;
mod temporary;
pub mod trial;
mod unix_groups;
mod usage;
pub mod witness;

pub use attempt::stop_all;
pub use health::board::severity_word;
pub use health::inspect;
pub use sandbox::check_enforcement;
pub use service::run;
