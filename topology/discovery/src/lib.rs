//! Finds out how the nodes are connected, and tells whoever schedules on them.
//!
//! A [`providers::Provider`] reports instances. `identity` names them as nodes, which gives the one [`Model`], and an
//! [`engines::Engine`] publishes that. `site` opens these as a `job` for a request, and [`service`] runs jobs, keeps their
//! versions and answers Topograph's API.

mod changes;
mod cluster;
pub mod engines;
mod error;
mod exec;
mod identity;
mod job;
mod kubernetes;
mod model;
mod params;
pub mod providers;
mod request;
pub mod service;
mod settings;
mod site;
mod web;

pub use changes::{Change, changes};
pub use cluster::{Cluster, Scheduler, Tray};
pub use error::{Error, Result};
pub use identity::Member;
pub use model::{Instance, Model, Tier};
pub use params::{Credentials, Params};
pub use request::{MAX_REQUEST_BYTES, Request};
pub use service::generate;
pub use settings::Settings;
pub use web::choose_tls_provider;

/// Tells the service that the topology may have changed, and why.
pub type Nudge = std::sync::Arc<dyn Fn(&str) + Send + Sync>;

/// FNV-1a 64, with which Topograph makes its request ids and shortens labels.
fn hash(text: &str) -> u64 {
    let mut hasher = fnv::FnvHasher::default();
    std::hash::Hasher::write(&mut hasher, text.as_bytes());
    std::hash::Hasher::finish(&hasher)
}
