//! Blocks, switches, hostlists, and Slurm's topology files. Pure: no files and no clock.

pub mod files;
mod groups;
pub mod hostlist;
mod model;
mod name;

pub use model::{Block, Blocks, Layout, Switch, Topologies, Topology, Tree};
pub use name::{BlockName, NodeName, SwitchName};

/// Text that does not mean anything. The message names the cause and the place.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);
