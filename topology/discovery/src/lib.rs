//! Finds out how the nodes are connected, and tells whoever schedules on them.
//!
//! A [`providers::Provider`] reports instances. `identity` names them as nodes, which gives the one [`Model`], and an
//! [`engines::Engine`] publishes that. `site` opens these as a `job` for a request, and [`service`] runs jobs, keeps their
//! versions and answers Topograph's API.

mod changes;
mod cluster;
mod credentials;
pub mod engines;
mod error;
mod exec;
mod identity;
mod job;
mod json;
mod kubernetes;
mod last_known;
mod model;
mod params;
mod pdsh;
pub mod providers;
mod request;
mod salvage;
pub mod service;
mod settings;
mod site;
mod warnings;
mod web;

pub use changes::{Change, changes};
pub use cluster::{Cluster, Scheduler, Tray};
pub use credentials::Credentials;
pub use error::{Error, Result};
pub use exec::Program;
pub use identity::Member;
pub use model::{Instance, Model, Tier};
pub use params::Params;
pub use request::{MAX_REQUEST_BYTES, Request};
pub use service::generate;
pub use settings::Settings;
pub use warnings::Warnings;
pub use web::{choose_tls_provider, http_client, http_client_trusting, innermost, retry_after};

/// Tells the service that the topology may have changed, and why.
pub type Nudge = std::sync::Arc<dyn Fn(&str) + Send + Sync>;

/// FNV-1a 64, with which Topograph makes its request ids and shortens labels.
fn hash(text: &str) -> u64 {
    let mut hasher = fnv::FnvHasher::default();
    std::hash::Hasher::write(&mut hasher, text.as_bytes());
    std::hash::Hasher::finish(&hasher)
}
