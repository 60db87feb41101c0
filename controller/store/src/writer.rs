//! The one thread that writes the log and the mark. It takes all that has queued up, writes it in
//! order, flushes once, and only then says that any of it is durable.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use openraft::storage::IOFlushed;
use prometheus_client::metrics::histogram::Histogram;
use rackem_disk::{Survive, record};
use rackem_proto::store as pb;
use tokio::sync::{oneshot, watch};

use super::db::LogDb;
use super::{MARK, must};
use crate::codec::Wire;
use crate::raft::{Entry, LogId, Types, Vote};

pub const PURGED_KEY: &[u8] = b"purged";
/// A vote is written at once; the mark's other fields at most this often.
const MARK_INTERVAL: Duration = Duration::from_secs(1);
const WRITES_PER_FLUSH: usize = 4_096;

pub fn entry_key(index: u64) -> Vec<u8> {
    [&b"e"[..], &index.to_be_bytes()].concat()
}

pub enum Write {
    Append(Vec<Entry>, IOFlushed<Types>),
    Vote(Vote, oneshot::Sender<()>),
    Committed(Option<LogId>),
    TruncateFrom(u64),
    Purge(LogId),
}

/// When the use of the disk that is now in progress began.
pub type BusySince = watch::Sender<Option<Instant>>;

/// Dropping it waits for the queue to be written.
pub struct Writer(Option<(Sender<Write>, JoinHandle<()>)>);

impl Writer {
    pub fn start(
        folder: &Path,
        db: LogDb,
        mark: pb::Mark,
        busy_since: BusySince,
        flushes: Histogram,
    ) -> io::Result<Writer> {
        let (sender, queue) = mpsc::channel();
        let disk = Disk {
            folder: folder.to_owned(),
            db,
            saved: mark,
            saved_at: Instant::now(),
            mark,
            dirty: false,
            waiting: Vec::new(),
            busy_since,
            flushes,
        };
        Ok(Writer(Some((sender, std::thread::Builder::new().name("log-writer".into()).spawn(|| disk.run(queue))?))))
    }

    pub fn send(&self, write: Write) -> io::Result<()> {
        let sent = self.0.as_ref().and_then(|(sender, _)| sender.send(write).ok());
        sent.ok_or_else(|| io::Error::other("the log's writer has stopped"))
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.0.take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}

struct Disk {
    folder: PathBuf,
    db: LogDb,
    /// True of the disk as of the next flush.
    mark: pb::Mark,
    saved: pb::Mark,
    saved_at: Instant,
    dirty: bool,
    waiting: Vec<IOFlushed<Types>>,
    busy_since: BusySince,
    flushes: Histogram,
}

impl Disk {
    fn run(mut self, queue: Receiver<Write>) {
        crate::priority::urgent();
        loop {
            let first = queue.recv_timeout(MARK_INTERVAL);
            let closed = matches!(first, Err(RecvTimeoutError::Disconnected));
            self.busy_since.send_replace(Some(Instant::now()));
            let written = (|| {
                first
                    .into_iter()
                    .chain(queue.try_iter())
                    .take(WRITES_PER_FLUSH)
                    .try_for_each(|write| self.write(write))?;
                self.flush()?;
                if closed || self.saved_at.elapsed() >= MARK_INTERVAL { self.save_mark() } else { Ok(()) }
            })();
            must(&self.folder, "writing the log", written);
            self.busy_since.send_replace(None);
            if closed {
                return;
            }
        }
    }

    fn write(&mut self, write: Write) -> anyhow::Result<()> {
        match write {
            Write::Append(entries, flushed) => {
                let mut batch = sled::Batch::default();
                for entry in entries {
                    batch.insert(entry_key(entry.log_id.index), record::encode(&Wire::<pb::Entry>::to_wire(&entry)));
                    self.mark.durable_below = entry.log_id.index + 1;
                }
                self.db.apply_batch(batch)?;
                self.dirty = true;
                self.waiting.push(flushed);
            }
            Write::Vote(vote, done) => {
                self.mark.vote = vote.to_wire();
                self.save_mark()?;
                let _ = done.send(());
            }
            Write::Committed(committed) => self.mark.committed = committed.to_wire(),
            Write::TruncateFrom(from) => {
                // The mark is lowered first, or a crash in between would look like lost entries.
                self.mark.durable_below = self.mark.durable_below.min(from);
                self.save_mark()?;
                self.remove(from, u64::MAX)?;
            }
            Write::Purge(through) => {
                self.db.insert(PURGED_KEY, record::encode(&Wire::<pb::LogId>::to_wire(&through)))?;
                self.mark.durable_below = self.mark.durable_below.max(through.index + 1);
                self.remove(0, through.index)?;
            }
        }
        Ok(())
    }

    /// Key by key, because a batch of removals leaves its empty leaves behind for ever.
    fn remove(&mut self, first: u64, last: u64) -> io::Result<()> {
        let keys: Vec<_> = self.db.range(entry_key(first)..=entry_key(last)).keys().collect::<Result<_, _>>()?;
        self.dirty = true;
        keys.into_iter().rev().try_for_each(|key| self.db.remove(key).map(drop))
    }

    fn flush(&mut self) -> anyhow::Result<()> {
        if std::mem::take(&mut self.dirty) {
            let began = Instant::now();
            self.db.flush()?;
            self.flushes.observe(began.elapsed().as_secs_f64());
        }
        self.waiting.drain(..).for_each(|flushed| flushed.io_completed(Ok(())));
        Ok(())
    }

    fn save_mark(&mut self) -> anyhow::Result<()> {
        self.flush()?;
        if self.mark != self.saved {
            record::save(&self.folder.join(MARK), Survive::PowerCut, &self.mark)?;
            (self.saved, self.saved_at) = (self.mark, Instant::now());
        }
        Ok(())
    }
}
