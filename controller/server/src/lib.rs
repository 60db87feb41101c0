//! The controller: openraft and the store around the state, the planner on the leader, and the gRPC services.
//!
//! A job's way through it: `layers`, `api`, `leader::proposer`, `raft`, `store`, `leader::coordinator`,
//! the log again, and `link`.

mod api;
mod attempt_tokens;
mod codec;
mod controller;
pub mod discovery;
pub mod folders;
mod forecasts;
mod hosts;
mod https;
mod journal;
mod layers;
mod leader;
mod link;
pub mod metrics;
mod pki;
mod priority;
mod probe;
mod raft;
mod serve;
pub mod settings;
mod state_hash;
mod store;
mod tls;
pub mod web;

pub use codec::{decode_batch, encode_batch};
pub use serve::{Options, run};
pub use store::{read_state, write_state};
pub use tls::prefer_cheap_handshakes;

/// Stops the controller with a message, running no destructor: sled flushes when it is dropped, and
/// after a storage error that can hang or write more damage.
fn fatal(cause: impl std::fmt::Display) -> ! {
    if tracing::enabled!(tracing::Level::ERROR) {
        tracing::error!("the controller stops: {cause}");
    } else {
        eprintln!("the controller stops: {cause}");
    }
    std::process::exit(1)
}
