//! A controller's calls to the others: Raft's, and its own questions.

mod network;
mod peers;

pub use network::Network;
pub use peers::{Lane, Link, Peers};
use serde::{Deserialize, Serialize};

/// Where a controller reaches another, if not where the cluster was told.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Addresses {
    pub api: Option<String>,
    pub peer: Option<String>,
}
