//! The Rust SDK for rackem.
//!
//! A [`Client`] finds the leader among the controllers and follows it through failovers. Every call
//! that changes something carries a request id, so its retries take effect once.
//!
//! ```no_run
//! use futures_util::TryStreamExt;
//! use rackem_client::{Client, Submission};
//!
//! # async fn example() -> Result<(), rackem_client::Error> {
//! let client = Client::from_env()?;
//! let gang = Submission::new(["torchrun", "train.py"]).nodes(32).segment(16).inherit()?;
//! let id = client.submit(gang).await?.job_id;
//!
//! let mut changes = client.watch(id);
//! while let Some(job) = changes.try_next().await? {
//!     println!("job {id} is {:?}", job.state());
//! }
//! # Ok(())
//! # }
//! ```
//!
//! The SDK needs a tokio runtime. Jobs, nodes and the rest are the API's own messages, in [`api`].

#![warn(missing_docs)]

mod access;
mod arrays;
mod audit;
mod calls;
mod config;
mod connection;
mod controllers;
mod error;
mod forward;
mod group_checks;
mod levels;
mod oidc;
pub mod options;
pub mod progress;
mod role;
mod steps;
mod streams;
mod submission;

pub use access::{Lifetime, new_secret};
pub use calls::{JobFilter, JobPages, Read};
pub use config::Config;
pub use connection::Client;
pub use error::Error;
pub use forward::{Forward, ForwardOptions, PortConnection};
pub use rackem_proto::{GAP, RESOURCE_LIMITS, api};
pub use rackem_slurm_variables as slurm;
pub use rackem_text::array::JobRef;
pub use role::RoleSpec;
pub use steps::{Step, StepEvent};
pub use streams::{Output, OutputOptions};
pub use submission::Submission;
pub use tonic::Code;
