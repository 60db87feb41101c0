//! A controller's store: the Raft log, the snapshot, and the rows that stay out of memory.
//!
//! Nothing damaged is ever skipped. Whatever fails a check stops the controller with a message.

mod db;
mod log;
mod machine;
mod rows;
mod snapshot;
#[cfg(test)]
mod tests;
mod writer;

use std::fmt::Display;
use std::path::Path;

use anyhow::{Context, bail, ensure};
pub use log::Log;
pub use machine::Machine;
use rackem_disk::{Survive, record};
use rackem_proto::store::{Identity, Mark};
pub use rows::Rows;
pub use snapshot::SnapshotData;

const IDENTITY: &str = "identity";
const MARK: &str = "mark";
const LOG: &str = "log";
const ROWS: &str = "rows";
const SNAPSHOT: &str = "snapshot";

pub struct Store {
    pub identity: Identity,
    pub log: Log,
    pub machine: Machine,
    pub rows: Rows,
}

impl Store {
    /// Makes an empty store. Only this does, so a controller whose disk was wiped cannot vote as if it were new.
    pub fn create(folder: &Path, identity: &Identity) -> anyhow::Result<()> {
        rackem_disk::private_folder(folder)?;
        db::create(&folder.join(LOG))?;
        db::create(&folder.join(ROWS))?;
        record::save(&folder.join(MARK), Survive::PowerCut, &Mark::default())?;
        record::save(&folder.join(IDENTITY), Survive::PowerCut, identity)?;
        Ok(rackem_disk::sync_parent(folder)?)
    }

    pub fn open(folder: &Path) -> anyhow::Result<Store> {
        let identity = match record::load(&folder.join(IDENTITY)) {
            Err(error) if error.is_not_found() => bail!(
                "there is no store in {}. `rackem cluster init` makes a new cluster's stores. A controller that has \
                 lost its store must stay stopped, because it has forgotten its votes",
                folder.display()
            ),
            Err(error @ (record::Error::Newer(_) | record::Error::Io(_))) => {
                bail!("cannot open the store in {}: {error}", folder.display())
            }
            other => other.context(IDENTITY),
        };
        identity
            .and_then(|identity| Self::open_parts(folder, identity))
            .map_err(|error| anyhow::anyhow!(damaged(folder, error)))
    }

    fn open_parts(folder: &Path, identity: Identity) -> anyhow::Result<Store> {
        let log = Log::open(folder)?;
        let rows = Rows::open(folder)?;
        let machine = Machine::open(folder, rows.clone())?;
        let snapshot = machine.applied_index();
        ensure!(log.purged_index() <= snapshot, "{SNAPSHOT}: it is missing or older than the start of the log");
        ensure!(snapshot <= rows.flushed_index(), "{ROWS}: it is older than the snapshot");
        Ok(Store { identity, log, machine, rows })
    }
}

fn damaged(folder: &Path, cause: impl Display) -> String {
    format!("the store in {} is damaged: {cause:#}. The other controllers have their own copies", folder.display())
}

/// What has been promised cannot be kept without the store, so any failure of it is the end.
fn must<T>(folder: &Path, doing: &str, result: anyhow::Result<T>) -> T {
    result.unwrap_or_else(|error| {
        crate::fatal(format_args!(
            "the store in {} is damaged or its disk has failed: {doing}: {error:#}",
            folder.display()
        ))
    })
}
