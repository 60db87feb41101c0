//! What stays out of the state: jobs' environments, finished jobs, older request keys, and the journal.
//!
//! Rows follow from the log and can be written twice without harm, so they are made durable only before
//! a snapshot lets the log be purged. They have a database of their own, so that the log's flushes
//! do not wait for them.
//!
//! No transaction is long. redb reuses no page while an older reader lives, so a backup that held one
//! open would let the file grow at the speed of the log.

mod blobs;
mod export;
mod history;
mod journal;
mod migration;
mod requests;
mod tables;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use anyhow::{Context, ensure};
pub use export::baseline;
pub use history::JobEnd;
pub use journal::{Line, Position};
use rackem_proto::store as pb;
use rackem_state::{Effect, Job, State};
use redb::{Database, Durability};

use self::tables::{Table, Writer};
use super::writer::BusySince;
use super::{ROWS, must};
use crate::codec::Wire;

/// The kernel's page cache stands behind this one, and gives way when memory is short.
const CACHE_BYTES: usize = 4 << 20;
/// Bounds the time for which one transaction keeps out the next.
const TRANSACTION_BYTES: u64 = 4 << 20;
/// redb keeps a note of each page until it is durable. Only an import or a large expiry changes so much between snapshots.
const UNSYNCED_BYTES: u64 = 128 << 20;
const FLUSHED: &[u8] = b"flushed";
const REUSABLE: &[u8] = b"reusable";

pub enum Row {
    Blob(pb::Blob),
    /// As of the log entry that last changed it.
    Job {
        index: u64,
        job: Arc<Job>,
    },
    Request(pb::RequestRow),
    Journal(pb::JournalRow),
}

impl Row {
    /// What a log entry with these effects adds, as it leads from `earlier` to `state`.
    pub(super) fn of_entry(earlier: &State, state: &State, effects: Vec<Effect>) -> Vec<Row> {
        let index = state.index();
        let of_effects = effects.into_iter().map(|effect| match effect {
            Effect::StoreBlob(hash, data) => Row::Blob(pb::Blob { hash: hash.to_wire(), data: data.to_wire(), index }),
            Effect::Archive(job) => Row::Job { index, job },
        });
        let requests = state.requests_set_aside_since(earlier);
        let requests = requests.map(|request| Row::Request(pb::RequestRow { index, request: request.to_wire() }));
        of_effects.chain(requests).collect()
    }
}

struct Inner {
    folder: PathBuf,
    db: Database,
    /// The database's own, to sync it outside of a transaction.
    file: File,
    busy_since: BusySince,
    /// Written since the last snapshot, and since the last sync.
    new_bytes: AtomicU64,
    unsynced_bytes: AtomicU64,
    reusable_bytes: AtomicU64,
    last_spec: Mutex<Option<history::SharedSpec>>,
    /// The published states, which keep their blobs for as long as anyone holds them.
    readers: Mutex<Vec<Weak<State>>>,
}

#[derive(Clone)]
pub struct Rows(Arc<Inner>);

fn builder() -> redb::Builder {
    let mut builder = Database::builder();
    builder.set_cache_size(CACHE_BYTES);
    builder
}

impl Rows {
    /// Makes an empty database at `path`, for the store in `folder`.
    pub(super) fn create(folder: &Path, path: &Path) -> anyhow::Result<Rows> {
        let db = builder().create(path).with_context(|| format!("cannot create {}", path.display()))?;
        tables::create(&db)?;
        Rows::new(folder, path, db)
    }

    pub(super) fn open(folder: &Path) -> anyhow::Result<Rows> {
        migration::run(folder)?;
        let path = folder.join(ROWS);
        let open = || {
            ensure!(path.try_exists()?, "it is missing");
            // redb checks no page as it reads, so damage to a key would otherwise hide a row in silence.
            let db = builder().set_check_integrity_on_open(true).open(&path)?;
            Rows::new(folder, &path, db)
        };
        open().context(ROWS)
    }

    fn new(folder: &Path, path: &Path, db: Database) -> anyhow::Result<Rows> {
        let rows = Rows(Arc::new(Inner {
            folder: folder.to_owned(),
            db,
            file: File::open(path)?,
            busy_since: BusySince::default(),
            new_bytes: AtomicU64::new(0),
            unsynced_bytes: AtomicU64::new(0),
            reusable_bytes: AtomicU64::new(0),
            last_spec: Mutex::default(),
            readers: Mutex::default(),
        }));
        rows.0.reusable_bytes.store(rows.get(Table::Marks, REUSABLE).unwrap_or(0), Relaxed);
        Ok(rows)
    }

    fn must<T>(&self, result: anyhow::Result<T>) -> T {
        must(&self.0.folder, ROWS, result)
    }

    fn transact(
        &self,
        durability: Durability,
        work: impl FnOnce(&mut Writer) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let mut transaction = self.0.db.begin_write()?;
        transaction.set_durability(durability)?;
        let began = Some(Instant::now());
        self.0.busy_since.send_replace(began);
        let mut writer = Writer::new(&transaction);
        work(&mut writer)?;
        self.0.new_bytes.fetch_add(writer.bytes(), Relaxed);
        self.0.unsynced_bytes.fetch_add(writer.bytes(), Relaxed);
        // There is one transaction at a time.
        self.0.reusable_bytes.store(self.reusable_bytes().saturating_add_signed(-writer.growth()), Relaxed);
        drop(writer);
        transaction.commit()?;
        // The next transaction may have begun by now.
        self.0.busy_since.send_modify(|since| *since = since.filter(|since| Some(*since) != began));
        Ok(())
    }

    /// Readers see the change at once. It is durable after the next `flush`.
    fn change(&self, work: impl FnOnce(&mut Writer) -> anyhow::Result<()>) {
        self.must(self.try_change(work));
    }

    fn try_change(&self, work: impl FnOnce(&mut Writer) -> anyhow::Result<()>) -> anyhow::Result<()> {
        self.transact(Durability::None, work)?;
        if self.0.unsynced_bytes.load(Relaxed) > UNSYNCED_BYTES { self.sync(None) } else { Ok(()) }
    }

    /// Makes every change durable. `flushed` is a log index up to which all rows have been written.
    fn sync(&self, flushed: Option<u64>) -> anyhow::Result<()> {
        // The commit keeps `apply` waiting, so the bulk of the file is synced before it.
        self.0.file.sync_data()?;
        self.0.unsynced_bytes.store(0, Relaxed);
        self.transact(Durability::Immediate, |writer| {
            if let Some(index) = flushed {
                writer.put(Table::Marks, FLUSHED, &index)?;
            }
            writer.put(Table::Marks, REUSABLE, &self.reusable_bytes())
        })
    }

    /// About the room that removed rows have left in the file, which seldom shrinks. redb would read every page to say.
    pub fn reusable_bytes(&self) -> u64 {
        self.0.reusable_bytes.load(Relaxed)
    }

    /// When the write now in progress began.
    pub fn busy_since(&self) -> Option<Instant> {
        *self.0.busy_since.borrow()
    }

    /// What has been written since the last snapshot, and a restart would have to write again.
    pub fn new_bytes(&self) -> u64 {
        self.0.new_bytes.load(Relaxed)
    }

    pub(super) fn put(&self, rows: impl IntoIterator<Item = Row>) {
        self.must(self.try_put(rows));
    }

    fn try_put(&self, rows: impl IntoIterator<Item = Row>) -> anyhow::Result<()> {
        let mut rows = rows.into_iter().peekable();
        while rows.peek().is_some() {
            self.try_change(|writer| {
                let mut last_spec = None;
                while writer.bytes() < TRANSACTION_BYTES
                    && let Some(row) = rows.next()
                {
                    match row {
                        Row::Blob(blob) => blobs::put(writer, &blob)?,
                        Row::Job { index, job } => history::put(writer, index, &job, &mut last_spec)?,
                        Row::Request(row) => requests::put(writer, &row)?,
                        Row::Journal(row) => journal::put(writer, &row)?,
                    }
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Makes durable every row up to this log index.
    pub(super) fn flush(&self, index: u64) {
        let index = index.max(self.flushed_index().unwrap_or(0));
        self.0.new_bytes.store(0, Relaxed);
        self.must(self.sync(Some(index)));
    }

    pub(super) fn flushed_index(&self) -> Option<u64> {
        self.get(Table::Marks, FLUSHED)
    }

    /// Forgets what the state's retention no longer covers.
    pub(super) fn expire(&self, state: &State) {
        self.expire_history(state);
        self.expire_requests(state.now(), rackem_state::limits::REQUEST_KEYS as u64);
        self.expire_journal(state);
    }

    /// Expires the history with no snapshot, which would itself need room.
    pub fn make_room(&self, state: &State) {
        let before = self.reusable_bytes();
        self.expire_history(state);
        if self.reusable_bytes() > before {
            // redb reuses a page only once its removal is durable.
            self.must(self.sync(None));
        }
    }
}

#[cfg(test)]
impl Rows {
    /// Keeps every other write waiting, as a slow disk would.
    pub(super) fn while_busy(&self, work: impl FnOnce()) {
        self.change(|_| {
            work();
            Ok(())
        });
    }

    /// In all the tables that the history takes.
    pub(super) fn history_rows(&self) -> u64 {
        let tables = [Table::Jobs, Table::JobEnds, Table::Specs, Table::SpecUsers];
        self.read(|reader| tables.into_iter().map(|table| reader.count(table)).sum())
    }
}
