//! The snapshot file, and a snapshot's way to a peer.
//!
//! The file holds only the state. The rows that the peer lacks join it as it is sent.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};

use anyhow::{Context, bail};
use rackem_disk::{Survive, record};
use rackem_proto::store::snapshot_record::Kind;
use rackem_proto::store::{Baseline, SnapshotRecord, part};
use rackem_state::State;

use super::contents::{Encoder, Loader};
use super::stream::{self, Records};
use super::{Rows, SNAPSHOT, check_level, must};
use crate::codec::Wire;
use crate::raft::{Snapshot, SnapshotMeta};

const BYTES_PER_SYNC: usize = 4 << 20;

/// An open snapshot: this controller's own, or one that has arrived with its rows inside.
pub struct SnapshotData {
    file: File,
    /// The store's folder and rows, if it is this controller's own.
    own: Option<(PathBuf, Rows)>,
}

impl SnapshotData {
    /// Checks a whole transfer, so that a broken one is refused and not installed.
    pub fn received(file: File) -> anyhow::Result<Snapshot> {
        let mut snapshot = SnapshotData { file, own: None };
        let meta = snapshot.read(|_| Ok(()))?;
        Ok(Snapshot { meta, snapshot })
    }

    /// Visits every record but the last.
    fn read(&mut self, mut visit: impl FnMut(Kind) -> anyhow::Result<()>) -> anyhow::Result<SnapshotMeta> {
        self.file.rewind()?;
        let mut meta = None;
        stream::read(BufReader::new(&self.file), |kind| {
            if let Kind::Meta(stored) = &kind {
                meta = Some(SnapshotMeta::from_wire(stored.clone())?);
            }
            visit(kind)
        })?;
        meta.context("it has no header")
    }

    /// Builds the state, and writes any rows to `rows`.
    fn load(mut self, rows: Option<&Rows>) -> anyhow::Result<(SnapshotMeta, State)> {
        let mut loader = Loader::new(rows);
        let meta = self.read(|kind| loader.take(kind))?;
        let state = loader.finish();
        check_level(&state)?;
        Ok((meta, state))
    }

    /// Hands over the records in chunks, with the rows beyond the peer's `baseline`, until `deliver` returns false.
    /// It blocks.
    pub fn send(mut self, baseline: Baseline, deliver: impl FnMut(Vec<u8>) -> bool) {
        let Some((folder, rows)) = self.own.take() else { return };
        let (mut records, mut abandoned, mut level) = (Records::new(stream::chunked(deliver)), false, 0);
        let read = self.read(|kind| {
            if let Kind::Part(part) = &kind
                && let Some(part::Kind::Header(header)) = &part.kind
            {
                level = header.cluster.as_ref().map_or(0, |cluster| cluster.feature_level);
            }
            Ok(records.push(kind).inspect_err(|_| abandoned = true)?)
        });
        if abandoned {
            return;
        }
        let through = must(&folder, SNAPSHOT, read).last_log_id.map_or(0, |id| id.index);
        let mut encoder = Encoder::new(level);
        if rows.export(baseline, through).try_for_each(|row| records.push(encoder.row(row))).is_ok() {
            let _ = records.finish();
        }
    }
}

/// Syncs as it goes, because the log's flushes would wait behind one sync of the whole.
struct Paced<'a> {
    file: &'a mut BufWriter<File>,
    unsynced: usize,
}

impl Write for Paced<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.unsynced >= BYTES_PER_SYNC {
            self.file.get_ref().sync_data()?;
            self.unsynced = 0;
        }
        self.file.write(bytes).inspect(|written| self.unsynced += written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

fn write(path: &Path, meta: &SnapshotMeta, state: &State) -> io::Result<()> {
    rackem_disk::replace_with(path, Survive::PowerCut, |file| {
        let mut records = Records::new(Paced { file, unsynced: 0 });
        records.push(Kind::Meta(meta.to_wire()))?;
        let mut encoder = Encoder::new(state.feature_level());
        state.parts().try_for_each(|part| records.push(encoder.part(part)))?;
        records.finish()
    })
}

/// Writes a snapshot file that belongs to no store, to measure what one costs.
pub fn write_state(path: &Path, state: &State) -> io::Result<()> {
    write(path, &SnapshotMeta::default(), state)
}

/// The state in a snapshot file.
pub fn read_state(path: &Path) -> anyhow::Result<State> {
    let (_, state) = SnapshotData { file: File::open(path)?, own: None }.load(None)?;
    Ok(state)
}

/// The store's one snapshot. Building one and installing one can run at the same time; the later index wins.
pub(super) struct SnapshotFile {
    folder: PathBuf,
    rows: Rows,
    writing: Mutex<()>,
    current: Mutex<Option<SnapshotMeta>>,
}

impl SnapshotFile {
    pub fn open(folder: &Path, rows: Rows) -> anyhow::Result<(SnapshotFile, SnapshotMeta, State)> {
        let loaded = match File::open(folder.join(SNAPSHOT)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            opened => Some(SnapshotData { file: opened?, own: None }.load(None)?),
        };
        let current = Mutex::new(loaded.as_ref().map(|(meta, _)| meta.clone()));
        let (meta, state) = loaded.unwrap_or_default();
        Ok((SnapshotFile { folder: folder.to_owned(), rows, writing: Mutex::new(()), current }, meta, state))
    }

    pub fn current(&self) -> Option<Snapshot> {
        self.current.lock().expect("a panic stops the process").as_ref()?;
        // The header is read from the file, which may be replaced at any moment.
        let opened = (|| {
            let mut file = File::open(self.folder.join(SNAPSHOT))?;
            let Some(SnapshotRecord { kind: Some(Kind::Meta(meta)) }) = record::read_next(&mut file)? else {
                bail!("it has no header");
            };
            let own = Some((self.folder.clone(), self.rows.clone()));
            Ok(Snapshot { meta: Wire::from_wire(meta)?, snapshot: SnapshotData { file, own } })
        })();
        Some(must(&self.folder, SNAPSHOT, opened))
    }

    /// Returns once the snapshot, and every row that the log before it stands for, is durable.
    pub fn save(&self, meta: &SnapshotMeta, state: &State) {
        self.replace(&self.alone(), meta, state);
    }

    /// Takes in a peer's snapshot and its rows. No other is saved meanwhile, whose sweep would take the new blobs.
    pub fn install(&self, data: SnapshotData) -> anyhow::Result<(SnapshotMeta, State)> {
        let alone = self.alone();
        let (meta, state) = data.load(Some(&self.rows))?;
        self.replace(&alone, &meta, &state);
        Ok((meta, state))
    }

    fn alone(&self) -> MutexGuard<'_, ()> {
        self.writing.lock().expect("a panic stops the process")
    }

    fn replace(&self, _alone: &MutexGuard<'_, ()>, meta: &SnapshotMeta, state: &State) {
        let current = || self.current.lock().expect("a panic stops the process");
        if current().as_ref().is_some_and(|current| current.last_log_id >= meta.last_log_id) {
            return;
        }
        self.rows.flush(meta.last_log_id.map_or(0, |id| id.index));
        let written = write(&self.folder.join(SNAPSHOT), meta, state);
        must(&self.folder, "writing the snapshot", written.map_err(Into::into));
        *current() = Some(meta.clone());
        self.rows.sweep_blobs(state);
    }
}
