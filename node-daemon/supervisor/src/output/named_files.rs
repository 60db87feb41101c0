//! Watches the disks of the output files that a user names.
//!
//! Tasks write those themselves, so only they see a write fail, and most programs pass over that. What can be
//! seen from outside is that the disk is full, or that it refuses another block of the user's.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rackem_proto::node::{Account, TaskSetup};
use rackem_text::excerpt;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::output::Disk;
use crate::sandbox::account;

/// Each look may be a call to a file server, from every node.
const INTERVAL: Duration = Duration::from_secs(5);
/// For a file system that hangs.
const PATIENCE: Duration = Duration::from_secs(1);
/// A disk refuses writes before its last block is taken.
const FULL_BYTES: u64 = 1 << 20;
/// More than a file system keeps inside an inode.
const TRIAL_BYTES: usize = 4 << 10;

#[derive(Default)]
pub struct NamedFiles {
    owner: Option<Account>,
    /// One file for each folder.
    files: BTreeMap<PathBuf, PathBuf>,
}

impl NamedFiles {
    pub fn add(&mut self, setup: &TaskSetup) {
        for path in setup.output.iter().chain(&setup.error).map(Path::new).filter(|path| *path != "/dev/null") {
            self.add_file(path, setup.account.as_ref());
        }
    }

    pub fn add_file(&mut self, path: &Path, owner: Option<&Account>) {
        let Some(folder) = path.parent() else { return };
        self.owner = owner.cloned();
        self.files.entry(folder.into()).or_insert(path.into());
    }

    /// Looks now and then, until the watch is dropped. `None` if there is nothing to watch.
    pub fn watch(self) -> Option<Arc<Watch>> {
        if self.files.is_empty() {
            return None;
        }
        let watch = Arc::new(Watch { named: self, notice: OnceLock::new() });
        let weak = Arc::downgrade(&watch);
        tokio::spawn(async move {
            loop {
                sleep(INTERVAL).await;
                let Some(watch) = weak.upgrade().filter(|watch| watch.notice().is_none()) else { return };
                let _ = spawn_blocking(move || watch.look(Look::Glance)).await;
            }
        });
        Some(watch)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Look {
    Glance,
    /// Also writes a file with no name beside it, which is the only way to find a spent quota on any file system.
    Trial,
}

pub struct Watch {
    named: NamedFiles,
    notice: OnceLock<String>,
}

impl Watch {
    /// For the reader, once output may have been lost.
    pub fn notice(&self) -> Option<String> {
        self.notice.get().cloned()
    }

    /// Once no task is left.
    pub async fn conclude(self: &Arc<Self>) {
        let watch = self.clone();
        let _ = timeout(PATIENCE, spawn_blocking(move || watch.look(Look::Trial))).await;
    }

    fn look(&self, look: Look) {
        let mut files = self.named.files.iter();
        let found = files.find_map(|(folder, path)| Some((path, self.trouble(folder, path, look)?)));
        if let Some((path, error)) = found {
            let path = excerpt(&path.display().to_string(), 500);
            let _ = self.notice.set(format!("output may be missing from {path}, whose disk took no more: {error}"));
        }
    }

    fn trouble(&self, folder: &Path, path: &Path, look: Look) -> Option<io::Error> {
        let owner = self.named.owner.as_ref();
        // A pipe or a device has no disk, and a reader finds out by itself that a file is gone.
        let file = account::open_as(owner, path).ok()?;
        let disk = Disk::new(rustix::fs::fstatvfs(&file));
        if disk.free < FULL_BYTES.min(disk.size / 100) {
            return Some(io::Error::from_raw_os_error(libc::ENOSPC));
        }
        if look == Look::Glance {
            return None;
        }
        let error = account::act_as(owner, || write_on_trial(folder)).err()?;
        let is_disks = matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded);
        (is_disks || error.raw_os_error() == Some(libc::EIO)).then_some(error)
    }
}

fn write_on_trial(folder: &Path) -> io::Result<()> {
    let mut file = tempfile::tempfile_in(folder)?;
    file.write_all(&[b'\n'; TRIAL_BYTES])?;
    // NFS tells only now.
    Ok(nix::unistd::close(file)?)
}
