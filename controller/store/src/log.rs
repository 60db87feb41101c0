//! The Raft log. Reads come from memory; writes go, in order, through the one thread in `writer`.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io;
use std::ops::{Range, RangeBounds};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Context, ensure};
use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::{EntryPayload, LogState, RaftLogReader};
use prometheus_client::metrics::histogram::Histogram;
use rackem_disk::record;
use rackem_proto::store as pb;
use tokio::sync::oneshot;

use super::writer::{self, BusySince, Write, Writer};
use super::{LOG, MARK, db};
use crate::codec::Wire;
use crate::raft::{Entry, LogId, Types, Vote};

/// Keeps one call to a follower well under the limit on messages.
const READ_BYTES: u64 = 2 << 20;
/// Roughly what an entry takes in memory beside its payload.
const ENTRY_OVERHEAD: u64 = 256;

struct Held {
    entry: Entry,
    /// The memory that all entries before it take or took, so that a difference gives that of a range.
    offset: u64,
}

#[derive(Default)]
struct Memory {
    entries: BTreeMap<u64, Held>,
    /// Of the next entry.
    end_offset: u64,
    vote: Option<Vote>,
    committed: Option<LogId>,
    purged: Option<LogId>,
    appended_bytes: u64,
}

impl Memory {
    fn last(&self) -> Option<LogId> {
        self.entries.values().next_back().map(|held| held.entry.log_id).or(self.purged)
    }

    fn push(&mut self, entry: Entry) {
        let offset = self.end_offset;
        self.end_offset += size(&entry) as u64 + ENTRY_OVERHEAD;
        self.entries.insert(entry.log_id.index, Held { entry, offset });
    }

    fn offset(&self, index: u64) -> u64 {
        self.entries.range(index..).next().map_or(self.end_offset, |(_, held)| held.offset)
    }
}

fn size(entry: &Entry) -> usize {
    if let EntryPayload::Normal(proposal) = &entry.payload { proposal.0.len() } else { 0 }
}

#[derive(Clone)]
pub struct Reader(Arc<Mutex<Memory>>, BusySince, Histogram);

impl Reader {
    fn memory(&self) -> MutexGuard<'_, Memory> {
        self.0.lock().expect("a panic stops the process")
    }

    /// Since this process started.
    pub fn appended_bytes(&self) -> u64 {
        self.memory().appended_bytes
    }

    /// The vote, and the last entry's id.
    pub fn extent(&self) -> (Option<Vote>, Option<LogId>) {
        let memory = self.memory();
        (memory.vote, memory.last())
    }

    /// The memory that these entries take.
    pub fn bytes_of(&self, indexes: Range<u64>) -> u64 {
        let memory = self.memory();
        memory.offset(indexes.end).saturating_sub(memory.offset(indexes.start))
    }

    /// The first index from which the entries below `end` take no more than so much memory.
    pub fn start_within(&self, bytes: u64, end: u64) -> u64 {
        let memory = self.memory();
        let lowest = memory.offset(end).saturating_sub(bytes);
        let last_too_early = memory.entries.range(..end).take_while(|(_, held)| held.offset < lowest).last();
        last_too_early.map_or(0, |(index, _)| index + 1)
    }

    /// The entries below this index are known to be committed.
    pub fn committed_below(&self) -> u64 {
        self.memory().committed.map_or(0, |id| id.index + 1)
    }

    /// When the write now in progress began.
    pub fn busy_since(&self) -> Option<std::time::Instant> {
        *self.1.borrow()
    }

    /// How long each flush of entries has taken.
    pub fn flushes(&self) -> Histogram {
        self.2.clone()
    }

    pub(super) fn entries_from(&self, index: u64) -> Vec<Entry> {
        self.memory().entries.range(index..).map(|(_, held)| held.entry.clone()).collect()
    }
}

pub struct Log {
    reader: Reader,
    writer: Writer,
}

impl Log {
    pub(super) fn open(folder: &Path) -> anyhow::Result<Log> {
        let mut mark: pb::Mark = record::load(&folder.join(MARK)).context(MARK)?;
        let durable_below = mark.durable_below;
        let (db, mut memory) = db::open(&folder.join(LOG), move |db| scan(db, durable_below)).context(LOG)?;
        memory.vote = Wire::from_wire(mark.vote)?;
        // Only a hint, which lets a controller without a quorum answer reads from more than its snapshot.
        memory.committed = Option::<LogId>::from_wire(mark.committed)?
            .filter(|id| memory.entries.get(&id.index).is_some_and(|held| held.entry.log_id == *id));
        mark.durable_below = memory.last().map_or(0, |id| id.index + 1);
        let reader = Reader(Arc::new(Mutex::new(memory)), BusySince::default(), crate::latencies());
        Ok(Log { writer: Writer::start(folder, db, mark, reader.1.clone(), reader.flushes())?, reader })
    }

    pub fn reader(&self) -> Reader {
        self.reader.clone()
    }

    pub(super) fn purged_index(&self) -> Option<u64> {
        self.reader.memory().purged.map(|id| id.index)
    }
}

fn scan(db: &db::LogDb, durable_below: u64) -> anyhow::Result<Memory> {
    let purged = db.get(writer::PURGED_KEY)?.map(|bytes| record::decode::<pb::LogId>(&bytes)).transpose();
    let mut memory = Memory { purged: Wire::from_wire(purged.context("the purge point")?)?, ..Memory::default() };
    let mut next = memory.purged.map_or(0, |id| id.index + 1);
    for row in db.range(writer::entry_key(next)..=writer::entry_key(u64::MAX)) {
        let entry =
            (|| Entry::from_wire(record::decode::<pb::Entry>(&row?.1)?))().with_context(|| format!("entry {next}"))?;
        ensure!(entry.log_id.index == next, "entry {next} is missing");
        memory.push(entry);
        next += 1;
    }
    ensure!(next >= durable_below, "entries {next} to {} were written and are gone", durable_below - 1);
    Ok(memory)
}

impl RaftLogReader<Types> for Reader {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<Entry>> {
        let from = (range.start_bound().cloned(), std::ops::Bound::Unbounded);
        let memory = self.memory();
        Ok(memory
            .entries
            .range(from)
            .take_while(|(index, _)| range.contains(*index))
            .map(|(_, held)| held.entry.clone())
            .collect())
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        let memory = self.memory();
        let limit = memory.offset(start) + READ_BYTES;
        let entries = memory.entries.range(start..end.max(start)).map(|(_, held)| held);
        Ok(entries.take_while(|held| held.offset < limit).map(|held| held.entry.clone()).collect())
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.memory().vote)
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Reader;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let memory = self.reader.memory();
        Ok(LogState { last_purged_log_id: memory.purged, last_log_id: memory.last() })
    }

    async fn get_log_reader(&mut self) -> Reader {
        self.reader()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        self.reader.memory().vote = Some(*vote);
        let (done, durable) = oneshot::channel();
        self.writer.send(Write::Vote(*vote, done))?;
        durable.await.map_err(io::Error::other)
    }

    async fn save_committed(&mut self, committed: Option<LogId>) -> io::Result<()> {
        self.reader.memory().committed = committed;
        self.writer.send(Write::Committed(committed))
    }

    async fn read_committed(&mut self) -> io::Result<Option<LogId>> {
        Ok(self.reader.memory().committed)
    }

    async fn append<I>(&mut self, entries: I, flushed: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + Send,
        I::IntoIter: Send,
    {
        let entries: Vec<Entry> = entries.into_iter().collect();
        let mut memory = self.reader.memory();
        memory.appended_bytes += entries.iter().map(size).sum::<usize>() as u64;
        entries.iter().for_each(|entry| memory.push(entry.clone()));
        self.writer.send(Write::Append(entries, flushed))
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        let from = last.map_or(0, |id| id.index + 1);
        let mut memory = self.reader.memory();
        memory.end_offset = memory.offset(from);
        memory.entries.split_off(&from);
        self.writer.send(Write::TruncateFrom(from))
    }

    async fn purge(&mut self, through: LogId) -> io::Result<()> {
        let mut memory = self.reader.memory();
        memory.entries = memory.entries.split_off(&(through.index + 1));
        memory.purged = Some(through);
        self.writer.send(Write::Purge(through))
    }
}
