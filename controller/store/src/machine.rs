//! openraft's state machine: it owns the one [`State`] that changes, and publishes copies of it.

use std::collections::VecDeque;
use std::io;
use std::mem::take;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use futures_util::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::{EntryPayload, RaftSnapshotBuilder};
use rackem_state::{Refusal, Reply, State, Time};
use tokio::sync::watch;
use tokio::task::spawn_blocking;

use super::rows::Row;
use super::snapshot::SnapshotFile;
use super::{Rows, SNAPSHOT, SnapshotData, check_level, must};
use crate::codec;
use crate::journal;
use crate::priority;
use crate::raft::{Entry, LogId, Snapshot, SnapshotMeta, StoredMembership, Types};

/// What has been applied is published at least this often, which also bounds the rows that wait to be written.
const BATCH_TIME: Duration = Duration::from_millis(20);
/// Taken from openraft at a time.
const BATCH_ENTRIES: usize = 256;

type Results = Vec<Result<Reply, Refusal>>;

pub struct Machine {
    folder: PathBuf,
    pub(super) state: State,
    pub(super) meta: SnapshotMeta,
    rows: Rows,
    snapshot: Arc<SnapshotFile>,
    published: watch::Sender<Arc<State>>,
}

impl Machine {
    pub(super) fn open(folder: &Path, rows: Rows) -> anyhow::Result<Machine> {
        let (snapshot, meta, state) = SnapshotFile::open(folder, rows.clone()).context(SNAPSHOT)?;
        let published = watch::Sender::new(Arc::new(state.clone()));
        rows.keep_blobs_of(&published.borrow());
        Ok(Machine { folder: folder.to_owned(), state, meta, rows, snapshot: Arc::new(snapshot), published })
    }

    /// Sees an entry before its proposer is answered, and after its rows are written.
    pub fn subscribe(&self) -> watch::Receiver<Arc<State>> {
        self.published.subscribe()
    }

    pub(super) fn applied_index(&self) -> Option<u64> {
        self.meta.last_log_id.map(|id| id.index)
    }

    /// Lends the state to work on another thread, and publishes what that makes of it. On one of Raft's own threads, a
    /// wait for the rows' disk would hold up the heartbeats: tokio does not hand on all of a blocked thread's tasks.
    async fn change<T: Send + 'static>(
        &mut self,
        what: &'static str,
        work: impl FnOnce(&mut State, &mut SnapshotMeta, &Rows) -> anyhow::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let (mut state, mut meta) = (take(&mut self.state), take(&mut self.meta));
        let (rows, published) = (self.rows.clone(), self.published.clone());
        let change = move || {
            let done = work(&mut state, &mut meta, &rows)?;
            let copy = Arc::new(state.clone());
            rows.keep_blobs_of(&copy);
            published.send_replace(copy);
            Ok((state, meta, done))
        };
        let done;
        (self.state, self.meta, done) = must(&self.folder, what, spawn_blocking(change).await?);
        Ok(done)
    }
}

/// Applies entries from the front of the queue, for a short time, and writes their rows.
pub(super) fn apply_some(
    state: &mut State,
    meta: &mut SnapshotMeta,
    rows: &Rows,
    entries: &mut VecDeque<Entry>,
) -> anyhow::Result<Vec<Results>> {
    let (began, mut results, mut new_rows) = (Instant::now(), Vec::new(), Vec::new());
    while let Some(entry) = entries.pop_front() {
        results.push(apply(state, meta, entry, &mut new_rows)?);
        if began.elapsed() >= BATCH_TIME {
            break;
        }
    }
    rows.put(new_rows);
    Ok(results)
}

fn apply(state: &mut State, meta: &mut SnapshotMeta, entry: Entry, rows: &mut Vec<Row>) -> anyhow::Result<Results> {
    let index = entry.log_id.index;
    meta.last_log_id = Some(entry.log_id);
    let mut former = None;
    let (at, commands) = match entry.payload {
        EntryPayload::Normal(proposal) => codec::decode_batch(proposal.0).with_context(|| format!("entry {index}"))?,
        EntryPayload::Membership(membership) => {
            let members = StoredMembership::new(Some(entry.log_id), membership);
            former = Some(std::mem::replace(&mut meta.last_membership, members));
            (Time(0), Vec::new())
        }
        EntryPayload::Blank => (Time(0), Vec::new()),
    };
    let members = former.as_ref().map(|former| (former.membership(), meta.last_membership.membership()));
    let earlier = state.clone();
    let (applied, journal) = journal::apply(state, (index, at, commands), members);
    check_level(state)?;
    rows.extend(Row::of_entry(&earlier, state, applied.effects));
    rows.extend(journal.into_iter().map(Row::Journal));
    Ok(applied.results)
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotData = SnapshotData;
    type SnapshotBuilder = Builder;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembership)> {
        Ok((self.meta.last_log_id, self.meta.last_membership.clone()))
    }

    async fn apply<S>(&mut self, entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        let mut chunks = entries.try_ready_chunks(BATCH_ENTRIES);
        while let Some(chunk) = chunks.try_next().await.map_err(|error| error.1)? {
            let (mut entries, mut responders): (VecDeque<_>, VecDeque<_>) = chunk.into_iter().unzip();
            while !entries.is_empty() {
                let applied = self.change("applying the log", move |state, meta, rows| {
                    Ok((apply_some(state, meta, rows, &mut entries)?, entries))
                });
                let answers;
                (answers, entries) = applied.await?;
                for results in answers {
                    if let Some(responder) = responders.pop_front().flatten() {
                        responder.send(results);
                    }
                }
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Builder {
        Builder {
            meta: self.meta.clone(),
            state: Some(self.state.clone()),
            rows: self.rows.clone(),
            file: self.snapshot.clone(),
        }
    }

    async fn install_snapshot(&mut self, _: &SnapshotMeta, data: SnapshotData) -> io::Result<()> {
        let file = self.snapshot.clone();
        let installed = self.change("installing a snapshot", move |state, meta, _| {
            (*meta, *state) = file.install(data)?;
            Ok(())
        });
        installed.await?;
        tracing::info!(index = self.state.index(), "installed a snapshot");
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        Ok(self.snapshot.current())
    }
}

/// Writes a copy of the state while the log goes on.
pub struct Builder {
    meta: SnapshotMeta,
    /// Taken by the build, so that Raft's threads do not have to free it.
    state: Option<State>,
    rows: Rows,
    file: Arc<SnapshotFile>,
}

impl RaftSnapshotBuilder<Types> for Builder {
    type SnapshotData = SnapshotData;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        let state = self.state.take().ok_or_else(|| io::Error::other("this snapshot has been built"))?;
        let (meta, rows, file) = (self.meta.clone(), self.rows.clone(), self.file.clone());
        let build = move || {
            rows.expire(&state);
            file.save(&meta, &state);
            file.current()
        };
        let built = spawn_blocking(|| priority::unhurried(build)).await?;
        built.ok_or_else(|| io::Error::other("the snapshot was not written"))
    }
}
