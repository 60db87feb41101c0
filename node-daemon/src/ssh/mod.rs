//! ssh into a node: a user gets in only where they have a job, and the session runs in that job's sandbox.
//!
//! ```text
//! sshd -> pam_rackem.so -> gate -> the job's supervisor
//! ```
//!
//! The daemon has no part in a login, so it may be down. [`setup`] turns this on and off, and checks it.

pub mod gate;
mod pam_file;
pub mod setup;

pub use pam_file::Admin;
