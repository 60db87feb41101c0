//! One module for each group of rows in docs/contributor/performance.md.

pub mod churn;
pub mod failover;
pub mod growth;
pub mod history;
pub mod large;
pub mod launches;
pub mod listings;
mod model;
pub mod mpi;
pub mod overload;
pub mod scale;
pub mod segments;
pub mod streams;
pub mod submissions;
pub mod usage;
