//! A controller's store: the Raft log, the snapshot, and the rows that stay out of the state.
//!
//! Nothing damaged is ever skipped. Whatever fails a check stops the controller with a message.

pub mod backup;
pub mod codec;
mod contents;
mod db;
pub mod journal;
mod log;
mod machine;
pub mod priority;
mod process;
pub mod raft;
mod rows;
pub mod runs;
mod snapshot;
pub mod stream;
#[cfg(test)]
mod tests;
mod writer;

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
pub use log::{Log, Reader};
pub use machine::Machine;
pub use process::{fatal, latencies, unix_ms};
use rackem_disk::{Survive, record};
use rackem_proto::store::{Identity, Mark};
use rackem_state::{FEATURE_LEVEL, State};
pub use rows::{JobEnd, Line, Position, Rows, baseline};
pub use runs::Runs;
use rustix::io::Errno;
pub use snapshot::{SnapshotData, read_state, write_state};

use crate::raft::{Entry, Membership};

/// Its name in a controller's folder.
pub const FOLDER: &str = "store";
const IDENTITY: &str = "identity";
const MARK: &str = "mark";
const LOG: &str = "log";
const ROWS: &str = "rows.redb";
/// Where a store has its rows until they are migrated.
const SLED_ROWS: &str = "rows";
const RUNS: &str = "runs";
const SNAPSHOT: &str = "snapshot";

pub struct Store {
    pub identity: Identity,
    pub log: Log,
    pub machine: Machine,
    pub rows: Rows,
    pub runs: Arc<Runs>,
}

impl Store {
    /// Makes an empty store. Only this does, so a controller whose disk was wiped cannot vote as if it were new.
    pub fn create(folder: &Path, identity: &Identity) -> anyhow::Result<()> {
        rackem_disk::private_folder(folder)?;
        let _: db::LogDb = db::create(&folder.join(LOG))?;
        Rows::create(folder, &folder.join(ROWS))?;
        record::save(&folder.join(MARK), Survive::PowerCut, &Mark::default())?;
        record::save(&folder.join(IDENTITY), Survive::PowerCut, identity)?;
        Ok(rackem_disk::sync_parent(folder)?)
    }

    pub fn exists(folder: &Path) -> bool {
        !matches!(folder.join(IDENTITY).try_exists(), Ok(false))
    }

    /// Whether no controller has ever run on it.
    pub fn is_unused(folder: &Path) -> bool {
        !folder.join(RUNS).exists()
    }

    pub fn identity(folder: &Path) -> anyhow::Result<Identity> {
        record::load(&folder.join(IDENTITY)).context(IDENTITY)
    }

    /// Why the store must not take part, and what to do, if it has been retired. Its controller may be running.
    pub fn retirement(folder: &Path, name: &str) -> anyhow::Result<Option<String>> {
        Ok(Runs::open(folder, name)?.retirement())
    }

    pub fn open(folder: &Path) -> anyhow::Result<Store> {
        ensure!(Store::exists(folder), "there is no store in {}", folder.display());
        let opened = Store::identity(folder).and_then(|identity| Self::open_parts(folder, identity));
        opened.map_err(|error| anyhow::anyhow!(diagnosis(folder, &error)))
    }

    fn open_parts(folder: &Path, identity: Identity) -> anyhow::Result<Store> {
        let log = Log::open(folder)?;
        let rows = Rows::open(folder)?;
        let machine = Machine::open(folder, rows.clone())?;
        let snapshot = machine.applied_index();
        ensure!(log.purged_index() <= snapshot, "{SNAPSHOT}: it is missing or older than the start of the log");
        ensure!(snapshot <= rows.flushed_index(), "{ROWS}: it is older than the snapshot");
        Ok(Store { runs: Arc::new(Runs::open(folder, &identity.name)?), identity, log, machine, rows })
    }

    /// The log after the snapshot.
    fn unapplied(&self) -> Vec<Entry> {
        self.log.reader().entries_from(self.machine.applied_index().map_or(0, |index| index + 1))
    }

    /// The last that the log names, and the term and index of its last entry.
    pub fn members(&self) -> (Membership, (u64, u64)) {
        let entries = self.unapplied();
        let logged = entries.iter().rev().find_map(|entry| match &entry.payload {
            openraft::EntryPayload::Membership(members) => Some(members.clone()),
            _ => None,
        });
        let last = entries.last().map(|entry| entry.log_id).or(self.machine.meta.last_log_id);
        let last = last.map(|id| (id.leader_id.term, id.index));
        (logged.unwrap_or_else(|| self.machine.meta.last_membership.membership().clone()), last.unwrap_or_default())
    }
}

/// The size of the store's snapshot. 0 if it has none.
pub fn snapshot_bytes(folder: &Path) -> u64 {
    folder.join(SNAPSHOT).metadata().map_or(0, |file| file.len())
}

#[derive(Debug)]
struct LevelTooHigh(u32);

impl std::error::Error for LevelTooHigh {}

impl Display for LevelTooHigh {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "the cluster is at feature level {}, and this release knows up to {FEATURE_LEVEL}; run a newer rackem",
            self.0
        )
    }
}

fn check_level(state: &State) -> Result<(), LevelTooHigh> {
    if state.feature_level() > FEATURE_LEVEL { Err(LevelTooHigh(state.feature_level())) } else { Ok(()) }
}

/// The command that gives a controller a new identity and an empty store.
pub fn remedy(folder: &Path, name: &str) -> String {
    let own = folder.parent().unwrap_or(folder).display();
    format!("To bring it back from the others' copies, run: rackem cluster add {name} --replace --dir {own}")
}

/// Tells damage, for which the controller must be replaced, from troubles that leave the store whole.
fn diagnosis(folder: &Path, error: &anyhow::Error) -> String {
    let (at, mut cause) = (folder.display(), format!("{error:#}"));
    // sled puts its own source lines before an error.
    while let Some((before, rest)) = cause.split_once("sled:/")
        && let Some((_, after)) = rest.split_once(" -> ")
    {
        cause = format!("{before}{after}");
    }
    let cause = cause.trim_end_matches('.');
    let is_newer = error.is::<LevelTooHigh>() || matches!(error.downcast_ref(), Some(record::Error::Newer(_)));
    // sled passes on only the text of some errors.
    let says = |errno: Errno| cause.contains(&format!("(os error {})", errno.raw_os_error()));
    // redb says this to every other thread once one has met an error, which may be a full disk.
    let is_echo = cause.contains("Previous I/O error");
    if says(Errno::NOSPC) || says(Errno::DQUOT) {
        format!("the disk of {at} is full: {cause}. Make room and start the controller again")
    } else if is_newer || is_echo || [Errno::ACCESS, Errno::ROFS, Errno::MFILE, Errno::AGAIN].into_iter().any(says) {
        format!("cannot use the store in {at}: {cause}")
    } else {
        let name = Store::identity(folder).map_or_else(|_| "NAME".into(), |identity| identity.name);
        format!("the store in {at} is damaged: {cause}. {}", remedy(folder, &name))
    }
}

/// What has been promised cannot be kept without the store, so any failure of it is the end.
fn must<T>(folder: &Path, doing: &str, result: anyhow::Result<T>) -> T {
    result.unwrap_or_else(|error| crate::fatal(diagnosis(folder, &error.context(doing.to_owned()))))
}
