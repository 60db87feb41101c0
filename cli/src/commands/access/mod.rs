//! Who may use the cluster: people and their tokens, and hosts and their certificates.

pub mod hosts;
pub mod login;
pub mod ssh;
pub mod tokens;
pub mod users;
