//! The lock that gives a folder to one process, and tells others which process that is.
//!
//! It is a POSIX record lock, because children do not inherit those and the kernel names the holder.

use std::fs::{File, OpenOptions};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::process::{FlockType, Pid, fcntl_getlk};

/// How long a process that was just killed gets to finish dying.
const PATIENCE: Duration = Duration::from_secs(2);

/// Held until dropped, or until the process ends.
#[derive(Debug)]
pub struct FolderLock(#[expect(dead_code, reason = "closing the file releases the lock")] File);

impl FolderLock {
    pub fn take(folder: &Path) -> anyhow::Result<FolderLock> {
        let path = folder.join("lock");
        let file = OpenOptions::new()
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .open(&path)
            .with_context(|| format!("cannot open {}", path.display()))?;
        let start = Instant::now();
        while let Err(error) = fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
            if start.elapsed() > PATIENCE {
                match holder(folder) {
                    Some(pid) => bail!("{} is in use by process {}", folder.display(), pid.as_raw_pid()),
                    None => bail!("cannot lock {}: {error}", path.display()),
                }
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(FolderLock(file))
    }
}

/// The process that holds `folder`. Its holder must not ask: closing any descriptor of the file drops the lock.
pub fn holder(folder: &Path) -> Option<Pid> {
    let file = File::open(folder.join("lock")).ok()?;
    fcntl_getlk(&file, &FlockType::WriteLock.into()).ok()??.pid
}
