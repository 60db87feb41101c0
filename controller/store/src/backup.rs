//! A backup file, and the making of a store in a new epoch, from a backup or from another store.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::path::Path;

use anyhow::{Context, bail, ensure};
use rackem_disk::{Survive, record};
use rackem_proto::store::snapshot_record::Kind;
use rackem_proto::store::{BackupHeader, Baseline, Identity, JournalRow, Mark};
use rackem_state::command::RaiseLevel;
use rackem_state::{Command, FEATURE_LEVEL, State};

use super::contents::{Encoder, Loader};
use super::rows::Row;
use super::snapshot::SnapshotFile;
use super::stream::{self, Records};
use super::{MARK, Rows, Store, check_level, machine};
use crate::codec::Wire;
use crate::journal;
use crate::raft::{LeaderId, LogId, Membership, SnapshotMeta, StoredMembership, Vote};
use crate::unix_ms;

/// Writes a published state, which the caller holds, and the rows as of its index. It blocks.
pub fn write(header: BackupHeader, state: &State, rows: &Rows, output: impl Write) -> io::Result<()> {
    let (mut records, mut encoder) = (Records::new(output), Encoder::new(state.feature_level()));
    records.push(Kind::Backup(header))?;
    state.parts().try_for_each(|part| records.push(encoder.part(part)))?;
    let mut blobs = 0;
    for row in rows.export_with(state) {
        blobs += usize::from(matches!(row, Row::Blob(_)));
        records.push(encoder.row(row))?;
    }
    if blobs != state.blob_count() {
        return Err(io::Error::other(format!(
            "the store has {blobs} of the jobs' {} environments",
            state.blob_count()
        )));
    }
    records.finish()
}

/// Checks a whole backup, and gives its header and its state. Its rows go to `rows`, if there are any to go to.
pub fn read(input: impl Read, rows: Option<&Rows>) -> anyhow::Result<(BackupHeader, State)> {
    let (mut header, mut loader) = (None, Loader::new(rows));
    stream::read(io::BufReader::new(input), |kind| match (kind, &header) {
        (Kind::Backup(first), None) => {
            header = Some(first);
            Ok(())
        }
        (_, None) => bail!("it is not a backup's header"),
        (kind, Some(_)) => loader.take(kind),
    })?;
    let state = loader.finish();
    check_level(&state)?;
    ensure!(state.cluster().is_some(), "it holds no cluster");
    Ok((header.context("it has no header")?, state))
}

impl Store {
    /// The state after every entry of the log, committed or not: with the quorum
    /// gone, nobody can say which of the last ones were acknowledged. The rows are copied to `rows`.
    pub fn salvage(&self, rows: &Rows) -> anyhow::Result<State> {
        rows.put(self.rows.export(Baseline::default(), u64::MAX));
        let (mut state, mut meta) = (self.machine.state.clone(), self.machine.meta.clone());
        let mut entries = VecDeque::from(self.unapplied());
        while !entries.is_empty() {
            machine::apply_some(&mut state, &mut meta, rows, &mut entries)?;
        }
        ensure!(state.cluster().is_some(), "this controller has never had the cluster's state");
        Ok(state)
    }

    /// Makes a store whose snapshot is what `fill` gives, after the `commands` for that state.
    pub fn create_from(
        folder: &Path,
        identity: &Identity,
        members: &Membership,
        fill: impl FnOnce(&Rows) -> anyhow::Result<State>,
        commands: impl FnOnce(&State) -> Vec<Command>,
    ) -> anyhow::Result<State> {
        Store::create(folder, identity)?;
        let rows = Rows::open(folder)?;
        let mut state = fill(&rows)?;
        // No older controller belongs to the new epoch.
        let raise = (state.feature_level() < FEATURE_LEVEL).then_some(RaiseLevel { level: FEATURE_LEVEL });
        let commands: Vec<_> = raise.map(Command::RaiseLevel).into_iter().chain(commands(&state)).collect();
        // The index goes on from the old epoch's, because rows and stopped holds carry indexes.
        let index = state.index() + 1;
        let (earlier, entry) = (state.clone(), (index, state.now(), commands));
        let (applied, journal) = journal::apply(&mut state, entry, None);
        applied.results.into_iter().try_for_each(|result| result.map(drop))?;
        rows.put(Row::of_entry(&earlier, &state, applied.effects));
        // Cluster time stays the backup's until a leader moves it on, but the restore is happening now.
        let at = state.now().0.max(unix_ms());
        rows.put(journal.into_iter().map(|row| Row::Journal(JournalRow { at, ..row })));

        let last = Some(LogId::new(LeaderId { term: 1, node_id: 0 }, index));
        let meta = SnapshotMeta { last_log_id: last, last_membership: StoredMembership::new(last, members.clone()) };
        SnapshotFile::open(folder, rows)?.0.save(&meta, &state);
        let mark = Mark { vote: Vote::new(1, 0).to_wire(), ..Mark::default() };
        record::save(&folder.join(MARK), Survive::PowerCut, &mark)?;
        Ok(state)
    }
}
