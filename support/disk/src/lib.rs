//! What controllers, node daemons and clients share about files: checksummed records, atomic
//! replacement, settings files, and the lock that gives a folder to one process.

pub mod lock;
pub mod record;

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use anyhow::Context;
use rackem_text::settings;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde::de::DeserializeOwned;

/// What a replaced file must survive.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Survive {
    /// The writer's death. A power cut may undo or tear the write.
    Crash,
    /// A power cut too.
    PowerCut,
}

/// Replaces `path` by rename, so that readers see all of the old or all of the new. Only the owner can read it.
pub fn replace(path: &Path, survive: Survive, bytes: &[u8]) -> io::Result<()> {
    replace_with(path, survive, |file| file.write_all(bytes))
}

/// [`replace`] for contents too large to hold in memory.
pub fn replace_with(
    path: &Path,
    survive: Survive,
    fill: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
) -> io::Result<()> {
    let mut temporary = path.as_os_str().to_owned();
    temporary.push(".new");
    let mut file =
        BufWriter::new(OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&temporary)?);
    fill(&mut file)?;
    let file = file.into_inner()?;
    if survive == Survive::PowerCut {
        file.sync_all()?;
        fs::rename(&temporary, path)?;
        return sync_parent(path);
    }
    // ext4 starts writing a file out when it is renamed over another, and removing it later waits for that.
    let is_file = path.symlink_metadata().is_ok_and(|old| old.is_file());
    match is_file && renameat_with(CWD, &temporary, CWD, path, RenameFlags::EXCHANGE).is_ok() {
        true => fs::remove_file(&temporary),
        false => fs::rename(&temporary, path),
    }
}

/// Makes `path`'s entry in its folder durable.
pub fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new(".")))?.sync_all()
}

/// Creates a folder, and any missing parents, that only the owner can enter.
pub fn private_folder(path: &Path) -> anyhow::Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
        .with_context(|| format!("cannot create {}", path.display()))
}

/// Reads a file of at most `limit` bytes, and no further into a larger one.
pub fn read_limited(path: &Path, limit: usize) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(limit as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    anyhow::ensure!(bytes.len() <= limit, "{} is larger than the limit of {} MiB", path.display(), limit >> 20);
    Ok(bytes)
}

/// Reads a TOML file; see [`rackem_text::settings::parse`].
pub fn read_settings<T: DeserializeOwned>(path: &Path, named: &[&str]) -> anyhow::Result<T> {
    settings::parse(&read_limited(path, settings::MAX_BYTES)?, named).with_context(|| path.display().to_string())
}
