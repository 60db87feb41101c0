//! How a cluster's parts are named and listed. Pure: no files and no clock.

pub mod hostlist;
mod name;

pub use name::{BlockName, NodeName};

/// A name or list that does not mean anything. The message names the cause and the place.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);
