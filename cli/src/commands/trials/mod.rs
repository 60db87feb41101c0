//! Clusters on this host, to try rackem with.

pub mod chaos;
pub mod demo;
pub mod dev;
mod fault;
