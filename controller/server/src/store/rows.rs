//! What stays out of the state: jobs' environments, the history of finished jobs, and the journal.
//!
//! Rows follow from the log and can be written twice without harm, so they are flushed only before
//! a snapshot lets the log be purged. They have a database of their own, so that the log's flushes
//! do not wait for them.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::Context;
use bytes::Bytes;
use prost::Message;
use rackem_disk::record;
use rackem_proto::store as pb;
use rackem_state::{Digest, Effect, Job, JobId, State, Time};
use sled::InlineArray;

use super::db::{self, RowsDb};
use super::writer::BusySince;
use super::{ROWS, must};
use crate::codec::Wire;

const BLOB: &[u8] = b"b";
const JOB: &[u8] = b"j";
/// End time and job id, for expiry.
const END: &[u8] = b"e";
const FLUSHED: &[u8] = b"flushed";

fn job_key(id: u64) -> Vec<u8> {
    [JOB, &id.to_be_bytes()].concat()
}

fn end_key(job: &pb::Job) -> Vec<u8> {
    [END, &job.ended.map_or(0, |ended| ended.at).to_be_bytes(), &job.id.to_be_bytes()].concat()
}

fn decode<M: Message + Default>(bytes: Option<InlineArray>) -> anyhow::Result<Option<M>> {
    Ok(bytes.map(|bytes| record::decode(&bytes)).transpose()?)
}

struct Inner {
    folder: std::path::PathBuf,
    /// One handle for all, because a handle cannot be shared between threads. No hold of the lock is long.
    db: Mutex<RowsDb>,
    busy_since: BusySince,
}

#[derive(Clone)]
pub struct Rows(Arc<Inner>);

impl Rows {
    pub(super) fn open(folder: &Path) -> anyhow::Result<Rows> {
        let check = |db: &RowsDb| {
            db::between(db, BLOB, &[BLOB[0] + 1]).try_for_each(|row| decode::<pb::Blob>(Some(row?.1)).map(drop))
        };
        let (db, ()) = db::open(&folder.join(ROWS), check).context(ROWS)?;
        Ok(Rows(Arc::new(Inner { folder: folder.to_owned(), db: Mutex::new(db), busy_since: BusySince::default() })))
    }

    pub(super) fn must<T>(&self, result: anyhow::Result<T>) -> T {
        must(&self.0.folder, ROWS, result)
    }

    pub(super) fn with<T>(&self, work: impl FnOnce(&RowsDb) -> anyhow::Result<T>) -> T {
        let db = self.0.db.lock().expect("a panic stops the process");
        self.0.busy_since.send_replace(Some(Instant::now()));
        let result = work(&db);
        self.0.busy_since.send_replace(None);
        self.must(result)
    }

    /// When the read or write now in progress began.
    pub fn busy_since(&self) -> Option<Instant> {
        *self.0.busy_since.borrow()
    }

    /// The first few of these rows.
    pub(super) fn page<I>(&self, rows: impl FnOnce(&RowsDb) -> I) -> Vec<(InlineArray, InlineArray)>
    where
        I: Iterator<Item = db::Row>,
    {
        self.with(|db| {
            let page: Vec<_> = rows(db).take(32).collect::<Result<_, _>>()?;
            // sled's cache never hears of what a short iterator has read, and so would never let it go.
            page.iter().try_for_each(|(key, _)| db.contains_key(key).map(drop))?;
            Ok(page)
        })
    }

    /// The rows with keys from `from` up to but not including `to`, read a few at a time.
    pub(super) fn range(&self, mut from: Vec<u8>, to: Vec<u8>) -> impl Iterator<Item = (InlineArray, InlineArray)> {
        let pages = std::iter::from_fn(move || {
            let page = self.page(|db| db::between(db, &from, &to));
            from = [&page.last()?.0[..], &[0]].concat();
            Some(page)
        });
        pages.flatten()
    }

    /// The records from the key `from` to the end of its kind.
    pub(super) fn scan<M: Message + Default>(&self, from: &[u8]) -> impl Iterator<Item = M> + use<'_, M> {
        self.range(from.to_vec(), vec![from[0] + 1]).filter_map(|(_, value)| self.must(decode(Some(value))))
    }

    pub(super) fn write(&self, index: u64, effect: Effect) {
        match effect {
            Effect::StoreBlob(hash, data) => self.put_blob(&pb::Blob { hash: hash.to_wire(), data: data.to_wire() }),
            Effect::DropBlob(hash) => self.with(|db| Ok(db.remove([BLOB, &hash.0].concat()).map(drop)?)),
            Effect::Archive(job) => self.put_row(&pb::HistoryRow { index, job: job.to_wire() }),
        }
    }

    pub(super) fn put_blob(&self, blob: &pb::Blob) {
        self.with(|db| Ok(db.insert([BLOB, &blob.hash].concat(), record::encode(blob)).map(drop)?));
    }

    pub(super) fn put_row(&self, row: &pb::HistoryRow) {
        let Some(job) = &row.job else { return };
        self.with(|db| {
            let old = decode::<pb::HistoryRow>(db.get(job_key(job.id))?)?;
            if old.as_ref().is_some_and(|old| old.index > row.index) {
                return Ok(());
            }
            if let Some(old) = old.and_then(|old| old.job) {
                db.remove(end_key(&old))?;
            }
            let mut batch = sled::Batch::default();
            batch.insert(end_key(job), job_key(job.id));
            batch.insert(job_key(job.id), record::encode(row));
            Ok(db.apply_batch(batch)?)
        });
    }

    pub fn blob(&self, hash: &Digest) -> Option<Bytes> {
        self.with(|db| decode::<pb::Blob>(db.get([BLOB, &hash.0].concat())?)).map(|blob| blob.data)
    }

    pub fn job(&self, id: JobId) -> Option<Job> {
        self.with(|db| decode(db.get(job_key(id.0))?)).map(|row| self.job_of(row))
    }

    /// Finished jobs with higher ids, in order.
    pub fn jobs_after(&self, id: JobId) -> impl Iterator<Item = Job> {
        self.scan(&job_key(id.0.saturating_add(1))).map(|row| self.job_of(row))
    }

    /// The jobs that finished at this time or later, in the order that they did.
    pub fn ended_since(&self, time: Time) -> impl Iterator<Item = JobId> {
        let keys = self.range([END, &time.0.to_be_bytes()].concat(), vec![END[0] + 1]);
        keys.filter_map(|(key, _)| Some(JobId(u64::from_be_bytes(*key.last_chunk()?))))
    }

    fn job_of(&self, row: pb::HistoryRow) -> Job {
        self.must(Wire::from_wire(row.job))
    }

    pub(super) fn blobs(&self) -> impl Iterator<Item = pb::Blob> {
        self.scan(BLOB)
    }

    pub(super) fn history(&self) -> impl Iterator<Item = pb::HistoryRow> {
        self.scan(JOB)
    }

    /// Reads every row, so that damage stops the controller now and not when a peer needs the rows.
    pub fn scrub(&self) {
        self.history().for_each(drop);
        self.journal(u64::MAX).for_each(drop);
    }

    /// Makes durable every row up to this log index. It blocks, but not `apply`.
    pub(super) fn flush(&self, index: u64) {
        let index = index.max(self.flushed_index().unwrap_or(0));
        let db = self.with(|db| Ok(db.insert(FLUSHED, record::encode(&index)).map(|_| db.clone())?));
        self.must(db.flush().map_err(Into::into));
    }

    pub(super) fn flushed_index(&self) -> Option<u64> {
        self.with(|db| decode(db.get(FLUSHED)?))
    }

    /// Forgets the jobs that ended before `cutoff`.
    pub(super) fn expire(&self, cutoff: Time) {
        for (end, job) in self.range(END.to_vec(), [END, &cutoff.0.to_be_bytes()].concat()) {
            self.with(|db| {
                // Unless it has been requeued and has finished again in the meantime.
                if db.contains_key(&end)? {
                    db.remove(job)?;
                    db.remove(end)?;
                }
                Ok(())
            });
        }
    }

    /// After a snapshot has replaced the state, drops the blobs that only the old one used.
    pub(super) fn keep_blobs_of(&self, state: &State) {
        let hashes: Vec<Digest> = self.blobs().map(|blob| self.must(Wire::from_wire(blob.hash))).collect();
        hashes.into_iter().filter(|hash| !state.uses_blob(hash)).for_each(|hash| self.write(0, Effect::DropBlob(hash)));
    }

    /// For a blob that the state uses and that is not here.
    pub fn report_missing(&self, hash: &Digest) -> ! {
        crate::fatal(super::diagnosis(&self.0.folder, &anyhow::anyhow!("{ROWS}: the environment {hash} is missing")))
    }
}
