//! The controller: Raft around the store, the planner on the leader, and the gRPC and HTTPS services.
//!
//! A job's way through it: `layers`, `api`, `leader::proposer`, `raft`, the store, `leader::coordinator`,
//! the log again, and `link`.

mod api;
mod auth;
mod controller;
pub mod discovery;
mod layers;
mod leader;
mod link;
pub mod metrics;
mod notify;
pub mod oidc;
mod ports;
mod raft;
mod serve;
mod usage;
mod views;
pub mod web;

pub use serve::{Options, run};
pub use views::description::read_shape;
