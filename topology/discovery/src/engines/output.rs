//! Where an engine's text goes: into the answer, or into the file that `topologyConfigPath` names.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use super::Published;
use crate::{Error, Params, Result};

pub struct Output(Option<PathBuf>);

impl Output {
    pub fn from_params(params: &Params) -> Result<Output> {
        params.path("topologyConfigPath").map(Output)
    }

    pub fn is_file(&self) -> bool {
        self.0.is_some()
    }

    /// What the file holds now, if there is one.
    pub fn current(&self) -> Result<Option<Vec<u8>>> {
        let Some(path) = &self.0 else { return Ok(None) };
        match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            read => read.map(Some).map_err(|error| Error::internal(format!("cannot read {}: {error}", path.display()))),
        }
    }

    /// Replaces the file whole, and only if it differs.
    pub fn deliver(&self, text: String) -> Result<Published> {
        let Some(path) = &self.0 else { return Ok(Published { answer: text, ..Published::default() }) };
        let differs = self.current()?.is_none_or(|current| current != text.as_bytes());
        if differs {
            replace(path, &text)
                .map_err(|error| Error::internal(format!("cannot write {}: {error}", path.display())))?;
        }
        Ok(Published { answer: "OK\n".into(), writes: differs.into(), ..Published::default() })
    }
}

/// Other programs read the file, so it keeps its mode, its owner and any link to it.
fn replace(path: &Path, text: &str) -> io::Result<()> {
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
    file.write_all(text.as_bytes())?;
    let old = fs::metadata(&path).ok();
    // Only root can give a file away.
    old.as_ref().map(|old| fchown(file.as_file(), Some(old.uid()), Some(old.gid())));
    file.as_file().set_permissions(old.map_or(Permissions::from_mode(0o644), |old| old.permissions()))?;
    file.as_file().sync_all()?;
    file.persist(&path)?;
    rackem_disk::sync_parent(&path)
}
