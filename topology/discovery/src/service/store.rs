//! Where a service keeps its records: in a cluster's state, in a folder, or nowhere.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use rackem_disk::Survive;

use super::locked;
use crate::{Error, Result};

pub type Records = BTreeMap<String, Arc<[u8]>>;

#[async_trait]
pub trait Store: Send + Sync {
    fn records(&self) -> Records;

    /// Returns once the change will outlast a crash.
    async fn change(&self, put: Records, remove: Vec<String>) -> Result<()>;
}

/// A file for each record. The default has no folder, and forgets all when it is dropped.
#[derive(Default)]
pub struct Files {
    folder: Option<PathBuf>,
    records: Mutex<Records>,
}

impl Files {
    const FOLDER: &str = "history";

    /// Those below a service's folder. Only the holder of that folder's lock may change them.
    pub fn open(parent: &Path) -> Result<Files> {
        let folder = parent.join(Files::FOLDER);
        let failed = |error| Error::internal(format!("cannot read {}: {error}", folder.display()));
        let absent = |error: &io::Error| error.kind() == io::ErrorKind::NotFound;
        let entries = match folder.read_dir() {
            Err(error) if absent(&error) && parent.is_dir() => None,
            entries => Some(entries.map_err(failed)?),
        };
        let mut records = Records::new();
        for entry in entries.into_iter().flatten() {
            let entry = entry.map_err(failed)?;
            let key = entry.file_name().to_string_lossy().into_owned();
            match std::fs::read(entry.path()) {
                // A write that a crash cut short, or a record that a running service has just removed.
                _ if key.ends_with(".new") => {}
                Err(error) if absent(&error) => {}
                read => drop(records.insert(key, read.map_err(failed)?.into())),
            }
        }
        Ok(Files { folder: Some(folder), records: Mutex::new(records) })
    }
}

#[async_trait]
impl Store for Files {
    fn records(&self) -> Records {
        locked(&self.records).clone()
    }

    async fn change(&self, put: Records, remove: Vec<String>) -> Result<()> {
        if let Some(folder) = &self.folder {
            let failed = |error| Error::internal(format!("cannot write in {}: {error}", folder.display()));
            rackem_disk::private_folder(folder).map_err(Error::internal)?;
            for (key, bytes) in &put {
                rackem_disk::replace(&folder.join(key), Survive::PowerCut, bytes).map_err(failed)?;
            }
            // One that stays behind is read at the next start, and removed with the next change.
            remove.iter().for_each(|key| drop(std::fs::remove_file(folder.join(key))));
        }
        let mut records = locked(&self.records);
        remove.iter().for_each(|key| drop(records.remove(key)));
        records.extend(put);
        Ok(())
    }
}
