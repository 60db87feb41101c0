//! Hosts topology discovery: on the leading controller, or [`alone`].
//!
//! On the leader, a new version is an `Archive` entry and the scheduler's share of it is a `Redraw`. A new leader begins
//! with a full regeneration, and engines write only what differs, so a crash between the two needs no recovery.

pub mod alone;
mod cluster;
mod routes;

use std::path::Path;

pub(crate) use cluster::{open, records};
use rackem_discovery::Settings;
pub(crate) use routes::{admit, routes};
use tokio::runtime::{Builder, Runtime};

pub(crate) const THREAD: &str = "discovery";

/// What a controller has ready for whenever it leads.
pub(crate) struct Host {
    settings: Settings,
    /// Its own, so that a large model or a hung file system cannot delay a heartbeat.
    threads: Runtime,
}

impl Host {
    pub fn new(file: Option<&Path>, folder: &Path) -> anyhow::Result<Host> {
        let settings = Settings::load(file, Some(folder))?;
        let threads = Builder::new_multi_thread().worker_threads(2).thread_name(THREAD).enable_all().build()?;
        Ok(Host { settings, threads })
    }
}
