//! A backup file, and the making of a store in a new epoch, from a backup or from another store.

use std::io::{self, Read, Write};
use std::path::Path;

use anyhow::{Context, bail, ensure};
use rackem_disk::{Survive, record};
use rackem_proto::store::snapshot_record::Kind;
use rackem_proto::store::{BackupHeader, Identity, JournalRow, Mark};
use rackem_state::command::RaiseLevel;
use rackem_state::{Command, FEATURE_LEVEL, State};

use super::snapshot::{SnapshotFile, take_in};
use super::stream::{self, Records};
use super::{MARK, Rows, Store, check_level, machine};
use crate::codec::Wire;
use crate::journal;
use crate::raft::{LeaderId, LogId, Membership, SnapshotMeta, StoredMembership, Vote, unix_ms};

/// Writes the state, and the rows as of its index. It blocks.
pub fn write(header: BackupHeader, state: &State, rows: &Rows, output: impl Write) -> io::Result<()> {
    let mut records = Records::new(output);
    records.push(Kind::Backup(header))?;
    // Blobs go first, because the rows move on while a backup is written, and old blobs are dropped.
    let mut blobs =
        rows.blobs().filter(|blob| Wire::from_wire(blob.hash.clone()).is_ok_and(|hash| state.uses_blob(&hash)));
    if blobs.try_fold(0, |count, blob| records.push(Kind::Blob(blob)).map(|()| count + 1))? != state.blob_count() {
        return Err(io::Error::other("the state moved on too far while the backup was being written"));
    }
    state.parts().try_for_each(|part| records.push(Kind::Part(part.to_wire())))?;
    rows.history().filter(|row| row.index <= state.index()).try_for_each(|row| records.push(Kind::Row(row)))?;
    rows.journal(state.index()).try_for_each(|row| records.push(Kind::Journal(row)))?;
    records.finish()
}

/// Checks a whole backup, and gives its header and its state. Its rows go to `rows`, if there are any to go to.
pub fn read(input: impl Read, rows: Option<&Rows>) -> anyhow::Result<(BackupHeader, State)> {
    let (mut header, mut state) = (None, State::default());
    stream::read(io::BufReader::new(input), |kind| match (kind, &header, rows) {
        (Kind::Backup(first), None, _) => {
            header = Some(first);
            Ok(())
        }
        (_, None, _) => bail!("it is not a backup's header"),
        (kind, _, Some(rows)) => take_in(kind, &mut state, rows),
        (Kind::Part(part), ..) => Wire::from_wire(part).map(|part| state.restore(part)),
        _ => Ok(()),
    })?;
    check_level(&state)?;
    ensure!(state.cluster().is_some(), "it holds no cluster");
    Ok((header.context("it has no header")?, state))
}

impl Store {
    /// The state after every entry of the log, committed or not: with the quorum
    /// gone, nobody can say which of the last ones were acknowledged. The rows are copied to `rows`.
    pub fn salvage(&self, rows: &Rows) -> anyhow::Result<State> {
        self.rows.blobs().for_each(|blob| rows.put_blob(&blob));
        self.rows.history().for_each(|row| rows.put_row(&row));
        self.rows.journal(u64::MAX).for_each(|row| rows.put_journal(&row));
        let (mut state, mut meta) = (self.machine.state.clone(), self.machine.meta.clone());
        for entry in self.unapplied() {
            machine::apply(&mut state, &mut meta, rows, entry)?;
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
        let entry = (index, state.now(), commands);
        let (applied, journal) = journal::apply(&mut state, entry, None);
        applied.results.into_iter().try_for_each(|result| result.map(drop))?;
        applied.effects.into_iter().for_each(|effect| rows.write(index, effect));
        // Cluster time stays the backup's until a leader moves it on, but the restore is happening now.
        let at = state.now().0.max(unix_ms());
        journal.into_iter().for_each(|row| rows.put_journal(&JournalRow { at, ..row }));

        let last = Some(LogId::new(LeaderId { term: 1, node_id: 0 }, index));
        let meta = SnapshotMeta { last_log_id: last, last_membership: StoredMembership::new(last, members.clone()) };
        SnapshotFile::open(folder, rows)?.0.save(&meta, &state);
        let mark = Mark { vote: Vote::new(1, 0).to_wire(), ..Mark::default() };
        record::save(&folder.join(MARK), Survive::PowerCut, &mark)?;
        Ok(state)
    }
}
