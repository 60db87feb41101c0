//! Hosts topology discovery: on the leading controller, or [`alone`].

pub mod alone;
mod cluster;
mod routes;

pub(crate) use cluster::{open, records};
pub(crate) use routes::routes;
