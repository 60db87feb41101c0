//! Names an attempt's private `TMPDIR`, which its supervisor makes, and removes it afterwards.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use rackem_disk::record;
use rackem_proto::node as pb;
use rackem_supervisor::folder::{self, AttemptFolder};
use rackem_supervisor::temporary::{INNER, PREFIX, VARIABLE};
use sha2::{Digest, Sha256};
use tokio::task::spawn_blocking;

use crate::host::Host;

/// The removal of a large tree goes on after the attempt has been reported gone.
const PATIENCE: Duration = Duration::from_secs(2);

/// Tells this daemon's folders from those of others on the host.
fn own_prefix(host: &Host) -> String {
    let digest = Sha256::digest(format!("{}\0{}", host.name, host.folder.display()));
    format!("{PREFIX}{}-", hex::encode(&digest[..4]))
}

/// A name that nobody can have taken first.
pub fn choose_folder(host: &Host) -> String {
    let name = format!("{}{:08x}", own_prefix(host), rand::random::<u32>());
    host.settings.paths.temporary.join(name).display().to_string()
}

/// Once the attempt has no process left.
pub async fn remove(attempt: &AttemptFolder) {
    let Some(outer) = record::load::<pb::Plan>(&attempt.plan()).ok().and_then(|plan| plan.temporary_folder) else {
        return;
    };
    let _ = tokio::time::timeout(PATIENCE, spawn_blocking(move || remove_or_warn(Path::new(&outer)))).await;
}

/// Removes what a power cut or an interrupted removal has left. To be called before any new attempt starts.
pub fn remove_leftovers(host: &Host) {
    let prefix = own_prefix(host);
    let is_ours = |path: &PathBuf| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(&prefix));
    let found: Vec<PathBuf> = folder::entries(&host.settings.paths.temporary).filter(is_ours).collect();
    spawn_blocking(move || {
        for outer in found.iter().filter(|outer| is_daemons(outer)) {
            if let Ok(lock) = File::open(outer)
                && lock.try_lock().is_ok()
            {
                remove_or_warn(outer);
            }
        }
    });
}

/// Anyone can take a name in `/tmp` that is free.
fn is_daemons(outer: &Path) -> bool {
    outer.symlink_metadata().is_ok_and(|found| found.is_dir() && found.uid() == rustix::process::geteuid().as_raw())
}

fn remove_or_warn(outer: &Path) {
    if let Err(error) = remove_now(outer) {
        tracing::warn!(path = %outer.display(), error = format!("{error:#}"), "cannot remove a job's {VARIABLE}");
    }
}

fn remove_now(outer: &Path) -> anyhow::Result<()> {
    // Most are empty, and need no process for it.
    if !is_daemons(outer) || fs::remove_dir(outer.join(INNER)).and_then(|()| fs::remove_dir(outer)).is_ok() {
        return Ok(());
    }
    // `rm` keeps out of other file systems, but cannot tell a bind mount from a folder.
    let inside = format!("/{}/", outer.file_name().unwrap_or_default().display());
    let mounts = fs::read("/proc/self/mounts").context("cannot list the mounts")?;
    let is_inside = |line: &str| line.split(' ').nth(1).is_some_and(|point| point.contains(&inside));
    ensure!(!String::from_utf8_lossy(&mounts).lines().any(is_inside), "something is mounted in it");
    rackem_supervisor::container::remove_tree(outer)
}
