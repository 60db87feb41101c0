//! `cluster`, and its `status`.

mod backup;
pub mod ca;
pub mod config;
mod init;
mod members;

use clap::Subcommand;
pub use members::repeatable;
use rackem_client::api::GetClusterResponse;
use serde_json::json;

use crate::Reading;
use rackem_console::exit::Outcome;
use rackem_console::show::{self, or_dash};

#[derive(Subcommand)]
pub enum Cluster {
    /// Show the leader, and how far each controller has got
    Status(Reading),
    /// Make a new cluster's CA, first token, and a folder to copy to each controller and node
    Init(init::Init),
    /// Print a token with which nodes and login hosts can `enrol`, or a controller can `cluster add`
    JoinToken(super::access::hosts::JoinToken),
    /// On a new or wiped controller's host: join the cluster, and make its folder
    Add(members::Add),
    /// Take a controller out of the cluster for good
    Remove(members::Remove),
    /// Move leadership to another controller
    Transfer(members::Transfer),
    /// Show the CA's fingerprint, and update this client's copy of the CA
    Ca(ca::Show),
    /// Replace the CA while jobs run. If this is interrupted the rotation goes on, and a repeat follows it
    RotateCa(ca::Rotate),
    /// Write the cluster's whole state to a file
    Backup(backup::Backup),
    /// Make controllers' folders from a backup, in a new epoch
    Restore(backup::Restore),
    /// On a stopped controller's host, after the others are lost: make it a cluster by itself
    Recover(backup::Recover),
}

/// sled runs the program `sync` as it opens, which waits for every file system of the host, and for ever on a stuck
/// NFS mount. It goes on without it if `PATH` has none, and the store syncs its own files.
#[expect(unsafe_code, reason = "sled has no setting for this")]
fn hide_sync() {
    // SAFETY: there is no other thread. The command's runtime starts none before the first blocking task.
    unsafe { std::env::set_var("PATH", "/dev/null") };
}

impl Cluster {
    pub async fn run(self) -> Outcome {
        if matches!(self, Cluster::Init(_) | Cluster::Add(_) | Cluster::Restore(_) | Cluster::Recover(_)) {
            hide_sync();
        }
        match self {
            Cluster::Status(reading) => {
                let status = show::fresh(reading.reach.client()?.cluster().await?);
                Ok(if reading.json { status_json(&status) } else { status_table(&status) }?)
            }
            Cluster::Init(init) => init.run(),
            Cluster::JoinToken(token) => token.run().await,
            Cluster::Add(add) => add.run().await,
            Cluster::Remove(remove) => remove.run().await,
            Cluster::Transfer(transfer) => transfer.run().await,
            Cluster::Ca(ca) => ca.run().await,
            Cluster::RotateCa(rotate) => rotate.run().await,
            Cluster::Backup(backup) => backup.run().await,
            Cluster::Restore(restore) => restore.run(),
            Cluster::Recover(recover) => recover.run().await,
        }
    }
}

fn status_json(status: &GetClusterResponse) -> std::io::Result<()> {
    let controllers = status.controllers.iter().map(|one| {
        json!({
            "name": one.name, "role": one.role, "version": one.version, "applied": one.applied,
            "state_hash": one.state_hash, "address": one.address, "term": one.term, "snapshot": one.snapshot,
            "purged": one.purged, "feature_level": one.feature_level,
        })
    });
    show::json(&json!({
        "leader": status.leader, "controllers": controllers.collect::<Vec<_>>(), "cluster_id": status.cluster_id,
        "epoch": status.epoch, "feature_level": status.feature_level, "ca": status.ca.as_ref().map(ca::to_json),
    }))
}

pub fn status_table(status: &GetClusterResponse) -> std::io::Result<()> {
    let rows = status.controllers.iter().map(|one| {
        let hash = or_dash(one.state_hash.as_ref().map(|hash| format!("{hash:.12}")));
        vec![
            one.name.clone(),
            one.role.clone(),
            one.address.clone(),
            or_dash(one.version.as_ref()),
            or_dash(one.term),
            or_dash(one.applied),
            hash,
        ]
    });
    show::table(&["CONTROLLER", "ROLE", "ADDRESS", "VERSION", "TERM", "APPLIED", "STATE HASH"], rows)?;
    show::line(format_args!(
        "Cluster {}, epoch {}, feature level {}",
        status.cluster_id, status.epoch, status.feature_level
    ))?;
    match status.ca.as_ref().and_then(ca::progress) {
        Some(progress) => show::line(format_args!("The CA is being rotated: {progress}")),
        None => Ok(()),
    }
}
