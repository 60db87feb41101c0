//! The controller as a client of an OpenID Connect provider.
//!
//! Whoever logs in holds all that a login in progress needs, so any leader can finish what another began.

mod failure;
mod identity;
mod provider;
mod transport;

pub use self::failure::Failure;
pub use self::identity::Identity;
pub use self::provider::{Poll, Provider};
