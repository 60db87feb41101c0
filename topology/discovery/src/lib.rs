//! Finds out how the nodes are connected, and tells whoever schedules on them.
//!
//! A [`providers::Provider`] reports instances. `identity` names them as nodes, which gives the one [`Model`], and an
//! [`engines::Engine`] publishes that.

pub mod engines;
mod error;
mod exec;
mod generate;
mod identity;
mod kubernetes;
mod model;
mod params;
pub mod providers;
mod request;
mod web;

pub use error::{Error, Result};
pub use generate::generate;
pub use identity::Member;
pub use model::{Instance, Model, Tier};
pub use params::{Credentials, Params};
pub use request::Request;

/// Tells the service that the topology may have changed, and why.
pub type Nudge = std::sync::Arc<dyn Fn(&str) + Send + Sync>;
