//! Opens sled with the settings under which it keeps what it has flushed.

use std::io::ErrorKind;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};

/// A flush compresses and rewrites every leaf that has changed, whole. So leaves are small, above all the log's, whose
/// entries can be large. sled fixes these when it creates a database.
pub type LogDb = sled::Db<8>;
/// Only read, to be migrated.
pub type RowsDb = sled::Db<64>;

const CACHE_BYTES: usize = 16 << 20;
/// Damaged metadata can make sled spin for ever, so opening has a deadline that grows with the size.
const OPEN_PATIENCE: Duration = Duration::from_secs(10);
const OPEN_BYTES_PER_SECOND: u64 = 5 << 20;
/// sled begins by running `sync`, for all of the host's file systems, and then writes this empty file.
pub(super) const BEGUN: &str = "DO_NOT_PUT_YOUR_FILES_HERE";
/// A process that was just killed lets go of its folder's lock before it lets go of sled's.
const LOCK_PATIENCE: Duration = Duration::from_secs(5);

fn config(path: &Path) -> sled::Config {
    sled::Config::new().path(path).flush_every_ms(None).cache_capacity_bytes(CACHE_BYTES).zstd_compression_level(1)
}

pub fn create<const FANOUT: usize>(path: &Path) -> anyhow::Result<sled::Db<FANOUT>> {
    let db = config(path).open().with_context(|| format!("cannot create {}", path.display()))?;
    db.flush()?;
    Ok(db)
}

/// Opens an existing database and runs its first `scan`.
pub fn open<const FANOUT: usize, T: Send + 'static>(
    path: &Path,
    scan: impl FnOnce(&sled::Db<FANOUT>) -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<(sled::Db<FANOUT>, T)> {
    ensure!(path.is_dir(), "it is missing");
    let patience = OPEN_PATIENCE + Duration::from_secs(size(path)? / OPEN_BYTES_PER_SECOND);
    let (done, outcome) = mpsc::channel();
    // With no interval, sled flushes whenever a handle is dropped, and every iterator has a handle. This one never ends.
    let config = config(path).flush_every_ms(Some(usize::MAX));
    // What a killed process had written must be on the disk before anything is built on it.
    rustix::fs::syncfs(std::fs::File::open(path)?)?;
    let begun = path.join(BEGUN);
    if begun.try_exists()? {
        std::fs::remove_file(&begun)?;
    }
    let opening = std::thread::Builder::new().name("store-open".into()).spawn(move || {
        let opened = open_once_unlocked(&config).map_err(anyhow::Error::from).and_then(|db| match scan(&db) {
            Ok(scanned) => Ok((db, scanned)),
            Err(error) => {
                // Dropping it would flush, and write to a store that someone may want to examine.
                std::mem::forget(db);
                Err(error)
            }
        });
        let _ = done.send(opened);
    })?;
    // A busy host's `sync` does not count against the deadline.
    while !begun.exists() && !opening.is_finished() {
        std::thread::sleep(Duration::from_millis(1));
    }
    match outcome.recv_timeout(patience) {
        Ok(opened) => opened,
        Err(RecvTimeoutError::Timeout) => bail!("it did not open within {} s", patience.as_secs()),
        Err(RecvTimeoutError::Disconnected) => bail!("sled cannot make sense of it"),
    }
}

fn open_once_unlocked<const FANOUT: usize>(config: &sled::Config) -> std::io::Result<sled::Db<FANOUT>> {
    let start = Instant::now();
    loop {
        match config.open() {
            Err(error) if error.kind() == ErrorKind::WouldBlock && start.elapsed() < LOCK_PATIENCE => {
                std::thread::sleep(Duration::from_millis(100));
            }
            opened => return opened,
        }
    }
}

fn size(path: &Path) -> std::io::Result<u64> {
    let metadata = path.symlink_metadata()?;
    if !metadata.is_dir() {
        return Ok(metadata.len());
    }
    path.read_dir()?.map(|entry| size(&entry?.path())).sum()
}
