//! The tables, as ordered maps from bytes to checksummed records.

use std::ops::Bound::{self, Excluded, Included, Unbounded};

use anyhow::Context;
use prost::Message;
use rackem_disk::record;
use redb::{Database, ReadableDatabase, ReadableTable, ReadableTableMetadata, TableDefinition, WriteTransaction};

use super::Rows;

/// What one transaction reads of a range.
const PAGE_ROWS: usize = 128;
const PAGE_BYTES: usize = 256 << 10;

type Bytes = &'static [u8];

/// Numbers in keys are big-endian, so that they sort.
#[derive(Debug, Clone, Copy)]
pub enum Table {
    /// Hash, to `Blob`.
    Blobs,
    /// Hash, to the blob's log index. It spares a search the reading of every blob.
    BlobIndexes,
    /// Job id, to `HistoryRow`.
    Jobs,
    /// End time and job id, to nothing.
    JobEnds,
    /// Array id and hash, to `JobSpec`.
    Specs,
    /// The same, to the number of rows that share it.
    SpecUsers,
    /// Log index and request key, to `RequestRow`.
    Requests,
    /// The first 8 bytes of a request key and the log index, to nothing.
    RequestIndexes,
    /// Shelf and position, to `JournalRow`.
    Journal,
    /// What the database says of itself.
    Marks,
}

impl Table {
    const ALL: [Table; 10] = {
        use Table::*;
        [Blobs, BlobIndexes, Jobs, JobEnds, Specs, SpecUsers, Requests, RequestIndexes, Journal, Marks]
    };

    fn definition(self) -> TableDefinition<'static, Bytes, Bytes> {
        TableDefinition::new(match self {
            Table::Blobs => "blobs",
            Table::BlobIndexes => "blob_indexes",
            Table::Jobs => "jobs",
            Table::JobEnds => "job_ends",
            Table::Specs => "specs",
            Table::SpecUsers => "spec_users",
            Table::Requests => "requests",
            Table::RequestIndexes => "request_indexes",
            Table::Journal => "journal",
            Table::Marks => "marks",
        })
    }
}

pub fn create(db: &Database) -> anyhow::Result<()> {
    let transaction = db.begin_write()?;
    for table in Table::ALL {
        transaction.open_table(table.definition())?;
    }
    Ok(transaction.commit()?)
}

/// The number with which a key ends.
pub fn last_number(key: &[u8]) -> anyhow::Result<u64> {
    Ok(u64::from_be_bytes(*key.last_chunk().context("a key is cut short")?))
}

/// One transaction's changes.
pub struct Writer<'t> {
    transaction: &'t WriteTransaction,
    open: [Option<redb::Table<'t, Bytes, Bytes>>; Table::ALL.len()],
    bytes: u64,
    growth: i64,
}

impl<'t> Writer<'t> {
    pub fn new(transaction: &'t WriteTransaction) -> Writer<'t> {
        Writer { transaction, open: Default::default(), bytes: 0, growth: 0 }
    }

    fn table(&mut self, table: Table) -> anyhow::Result<&mut redb::Table<'t, Bytes, Bytes>> {
        Ok(match &mut self.open[table as usize] {
            Some(open) => open,
            closed => closed.insert(self.transaction.open_table(table.definition())?),
        })
    }

    /// Of the keys and records that it has written or removed.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// By how many bytes the tables' keys and records have grown.
    pub fn growth(&self) -> i64 {
        self.growth
    }

    pub fn get<M: Message + Default>(&mut self, table: Table, key: &[u8]) -> anyhow::Result<Option<M>> {
        Ok(self.table(table)?.get(key)?.map(|value| record::decode(value.value())).transpose()?)
    }

    fn insert(&mut self, table: Table, key: &[u8], value: &[u8]) -> anyhow::Result<()> {
        let added = key.len() + value.len();
        let replaced = self.table(table)?.insert(key, value)?.map_or(0, |old| key.len() + old.value().len());
        self.bytes += added as u64;
        self.growth += added as i64 - replaced as i64;
        Ok(())
    }

    pub fn put(&mut self, table: Table, key: &[u8], message: &impl Message) -> anyhow::Result<()> {
        self.insert(table, key, &record::encode(message))
    }

    /// For a table whose keys say all.
    pub fn put_key(&mut self, table: Table, key: &[u8]) -> anyhow::Result<()> {
        self.insert(table, key, &[])
    }

    pub fn remove(&mut self, table: Table, key: &[u8]) -> anyhow::Result<()> {
        let removed = self.table(table)?.remove(key)?.map_or(0, |value| key.len() + value.value().len());
        self.bytes += removed as u64;
        self.growth -= removed as i64;
        Ok(())
    }
}

pub struct Pair {
    pub key: Vec<u8>,
    pub value: Vec<u8>,
}

#[derive(Clone, Copy)]
pub enum Direction {
    Forward,
    Backward,
}

/// The keys from `from` up to but not including `to`.
pub struct Keys {
    from: Bound<Vec<u8>>,
    to: Bound<Vec<u8>>,
}

impl Keys {
    pub const ALL: Keys = Keys { from: Unbounded, to: Unbounded };

    pub fn from(from: impl Into<Vec<u8>>) -> Keys {
        Keys { from: Included(from.into()), to: Unbounded }
    }

    pub fn between(from: impl Into<Vec<u8>>, to: impl Into<Vec<u8>>) -> Keys {
        Keys { from: Included(from.into()), to: Excluded(to.into()) }
    }
}

impl Rows {
    /// Reads several tables as they were at one moment.
    pub(super) fn read<T>(&self, look: impl FnOnce(&Reader) -> anyhow::Result<T>) -> T {
        let transaction = self.0.db.begin_read().map_err(Into::into);
        self.must(transaction.and_then(|transaction| look(&Reader(transaction))))
    }

    pub(super) fn get<M: Message + Default>(&self, table: Table, key: &[u8]) -> Option<M> {
        self.read(|reader| reader.get(table, key))
    }

    pub(super) fn decode<M: Message + Default>(&self, pair: &Pair) -> M {
        self.must(record::decode(&pair.value).map_err(Into::into))
    }

    /// A range, a page at a time. Each page is read as the table is by then.
    pub(super) fn pages(&self, table: Table, mut keys: Keys, direction: Direction) -> impl Iterator<Item = Vec<Pair>> {
        std::iter::from_fn(move || {
            let page = self.read(|reader| reader.page(table, &keys, direction));
            let passed = Excluded(page.last()?.key.clone());
            match direction {
                Direction::Forward => keys.from = passed,
                Direction::Backward => keys.to = passed,
            }
            Some(page)
        })
    }

    pub(super) fn range(&self, table: Table, keys: Keys) -> impl Iterator<Item = Pair> {
        self.pages(table, keys, Direction::Forward).flatten()
    }
}

pub struct Reader(redb::ReadTransaction);

impl Reader {
    pub fn get<M: Message + Default>(&self, table: Table, key: &[u8]) -> anyhow::Result<Option<M>> {
        let table = self.0.open_table(table.definition())?;
        Ok(table.get(key)?.map(|value| record::decode(value.value())).transpose()?)
    }

    pub fn count(&self, table: Table) -> anyhow::Result<u64> {
        Ok(self.0.open_table(table.definition())?.len()?)
    }

    /// The first few of a range.
    pub fn page(&self, table: Table, keys: &Keys, direction: Direction) -> anyhow::Result<Vec<Pair>> {
        let table = self.0.open_table(table.definition())?;
        let mut range = table.range((keys.from.as_ref().map(Vec::as_slice), keys.to.as_ref().map(Vec::as_slice)))?;
        let (mut page, mut bytes) = (Vec::new(), 0);
        while page.len() < PAGE_ROWS && bytes < PAGE_BYTES {
            let next = match direction {
                Direction::Forward => range.next(),
                Direction::Backward => range.next_back(),
            };
            let Some((key, value)) = next.transpose()? else { break };
            bytes += value.value().len();
            page.push(Pair { key: key.value().to_vec(), value: value.value().to_vec() });
        }
        Ok(page)
    }
}
