//! The store against openraft's suite, across restarts, under damage, and against stored fixtures.

mod filling;
mod journal;
mod migration;
mod rows;

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use openraft::storage::{IOFlushed, RaftLogStorage, RaftStateMachine};
use openraft::testing::log::{StoreBuilder, Suite};
use openraft::{EntryPayload, RaftLogReader, RaftSnapshotBuilder, StorageError};
use rackem_lifecycle::{Planner, Progress, Report};
use rackem_proto::store::BackupHeader;
use rackem_state::bench::{caller, found, name, shape, spec, submission, submit, tray_with};
use rackem_state::command::*;
use rackem_state::{
    After, AttemptId, Config, Container, Dependency, Digest, JobId, JobSpec, JobState, Kind, OpenMode, Prerequisite,
    RequestKey, RestartRules, Role, Shape, Share, Span, State, Step, Target, Time, Warning, limits,
};
use tempfile::TempDir;

use self::filling::*;
use super::*;
use crate::codec::encode_batch;
use crate::raft::{Entry, LeaderId, LogId, Proposal, Types, Vote};

struct Builder;

impl StoreBuilder<Types, Log, Machine, TempDir> for Builder {
    async fn build(&self) -> Result<(TempDir, Log, Machine), StorageError<Types>> {
        let (folder, store) = fresh();
        Ok((folder, store.log, store.machine))
    }
}

#[tokio::test]
async fn passes_openrafts_storage_suite() {
    Suite::test_all(Builder).await.unwrap();
}

fn copy(from: &Path, to: &Path) {
    if from.is_file() {
        // sled makes some 80 empty files in each database, and makes them again if they are missing.
        if from.metadata().unwrap().len() > 0 {
            fs::copy(from, to).unwrap();
        }
        return;
    }
    fs::create_dir_all(to).unwrap();
    from.read_dir().unwrap().map(Result::unwrap).for_each(|entry| copy(&entry.path(), &to.join(entry.file_name())));
}

#[tokio::test]
async fn reopens_after_compaction() {
    let (folder, hash) = filled().await;
    let mut store = Store::open(folder.path()).unwrap();
    assert!(store.log.purged_index().is_some());
    store.assert_filled().await;
    assert_eq!(store.state().hash(), hash);
}

/// The test has one thread, which stands for Raft's.
#[tokio::test]
async fn rafts_thread_goes_on_while_an_entry_waits_for_the_rows() {
    let (_folder, mut store) = fresh();
    store.commit(1, &[Command::Found(found())]).await;
    let ((held, is_held), (release, released)) = (std::sync::mpsc::channel(), std::sync::mpsc::channel::<()>());
    let rows = store.rows.clone();
    let disk = std::thread::spawn(move || {
        let mut outcome = None;
        rows.while_busy(|| {
            held.send(()).unwrap();
            outcome = Some(released.recv_timeout(std::time::Duration::from_secs(60)));
        });
        outcome
    });
    is_held.recv().unwrap();
    let payload = EntryPayload::Normal(Proposal(encode_batch(Time(2), &[call(submit(spec(shape(1, None))))])));
    let applying = store.machine.apply(futures_util::stream::iter([Ok((Entry { log_id: log_id(1), payload }, None))]));
    let (applied, _) = tokio::join!(biased; applying, async { release.send(()) });
    applied.unwrap();
    assert_eq!(disk.join().unwrap(), Some(Ok(())));
    assert!(store.state().job(JobId(1)).is_some());
}

#[tokio::test]
async fn the_log_is_measured_in_bytes() {
    let (_folder, mut store) = fresh();
    let note = call(Action::Note(Note { detail: "x".repeat(100_000), ..Note::default() }));
    for commands in [vec![Command::Found(found())], vec![note.clone()], vec![note], vec![]] {
        store.commit(1, &commands).await;
    }
    let log = store.log.reader();
    assert_eq!([0..4, 2..9, 3..4, 4..4].map(|indexes| log.bytes_of(indexes) / 100_000), [2, 1, 0, 0]);
    assert_eq!([10, 1_000, 150_000, 900_000].map(|bytes| log.start_within(bytes, 4)), [4, 3, 2, 0]);
    store.log.truncate_after(Some(log_id(1))).await.unwrap();
    assert_eq!(log.bytes_of(0..9) / 100_000, 1);
}

#[tokio::test]
async fn a_truncated_log_reopens_truncated() {
    let (folder, _) = filled().await;
    let mut store = Store::open(folder.path()).unwrap();
    let last = log_id(store.log.get_log_state().await.unwrap().last_log_id.unwrap().index - 2);
    store.log.truncate_after(Some(last)).await.unwrap();
    drop(store);
    assert_eq!(Store::open(folder.path()).unwrap().log.get_log_state().await.unwrap().last_log_id, Some(last));
}

#[tokio::test]
async fn damage_is_named_and_never_skipped() {
    fn flip(path: PathBuf) {
        let mut bytes = fs::read(&path).unwrap();
        let middle = bytes.len() / 2;
        bytes[middle] ^= 4;
        fs::write(path, bytes).unwrap();
    }
    fn empty(path: PathBuf) {
        if path.ends_with(LOG) {
            fs::remove_dir_all(&path).unwrap();
            drop::<db::LogDb>(db::create(&path).unwrap());
        } else {
            fs::remove_file(&path).unwrap();
            Rows::create(path.parent().unwrap(), &path).unwrap();
        }
    }
    /// A key has no checksum of ours.
    fn flip_key(path: PathBuf, key: Digest) {
        let mut bytes = fs::read(&path).unwrap();
        let is_key = |at: &usize| bytes[*at..].starts_with(&key.0) && bytes[*at - 2..*at] != [0x0a, 32];
        for at in Vec::from_iter((2..bytes.len()).filter(is_key)) {
            bytes[at] ^= 4;
        }
        fs::write(path, bytes).unwrap();
    }
    fn edit_log(folder: &Path, edit: fn(&db::LogDb, Vec<u8>)) {
        let (db, ()) = db::open(&folder.join(LOG), |_| Ok(())).unwrap();
        let last = db.get_lt(writer::entry_key(u64::MAX)).unwrap().unwrap().0;
        edit(&db, db.get_lt(last).unwrap().unwrap().0.to_vec());
    }
    type Harm = fn(&Path);
    let harms: [(Harm, &str); 13] = [
        (|at| flip(at.join(RUNS)), "runs: the record"),
        (|at| flip(at.join(IDENTITY)), "identity: the record"),
        (|at| flip(at.join(MARK)), "mark: the record"),
        (|at| flip(at.join(SNAPSHOT)), "snapshot: record"),
        (|at| fs::write(at.join(SNAPSHOT), "").unwrap(), "snapshot: it is cut short"),
        (|at| fs::remove_file(at.join(SNAPSHOT)).unwrap(), "snapshot: it is missing"),
        (|at| fs::remove_dir_all(at.join(LOG)).unwrap(), "log: it is missing"),
        (|at| empty(at.join(LOG)), "were written and are gone"),
        (|at| empty(at.join(ROWS)), "rows.redb: it is older than the snapshot"),
        (|at| fs::remove_file(at.join(ROWS)).unwrap(), "rows.redb: it is missing"),
        (|at| flip_key(at.join(ROWS), Digest::of(b"")), "rows.redb: "),
        (|at| edit_log(at, |db, key| drop(db.remove(key))), "is missing"),
        (|at| edit_log(at, |db, key| drop(db.insert(key, &[0; 40][..]))), "checksum does not match"),
    ];
    let (good, _) = filled().await;
    for (harm, expected) in harms {
        let folder = tempfile::tempdir().unwrap();
        copy(good.path(), folder.path());
        harm(folder.path());
        let message = Store::open(folder.path()).err().expect(expected).to_string();
        assert!(message.contains("is damaged") && message.contains(expected), "{message}");
    }
}

#[tokio::test]
async fn a_locked_log_is_waited_for_and_is_not_called_damaged() {
    let (folder, (good, _)) = (tempfile::tempdir().unwrap(), filled().await);
    copy(good.path(), folder.path());
    let lock = fs::File::open(folder.path().join(LOG)).unwrap();
    lock.lock().unwrap();
    let message = Store::open(folder.path()).err().expect("it is locked").to_string();
    assert!(message.starts_with("cannot use the store"), "{message}");

    let begun = folder.path().join(LOG).join(super::db::BEGUN);
    fs::remove_file(&begun).unwrap();
    let holder = std::thread::spawn(move || {
        // sled writes the file before each try of the lock, so after the second one try has failed.
        for _ in 0..2 {
            while fs::remove_file(&begun).is_err() {
                std::thread::sleep(std::time::Duration::from_millis(5));
            }
        }
        drop(lock);
    });
    Store::open(folder.path()).unwrap();
    holder.join().unwrap();
}

#[tokio::test]
async fn a_snapshot_carries_history_that_has_left_the_state() {
    let ((_from, mut sender), (to, mut receiver)) = (fresh(), fresh());
    sender.commit(1, &[Command::Found(found())]).await;
    let jobs = 1..=limits::FINISHED_JOBS as u64 + 5;
    let commands: Vec<_> = jobs.clone().flat_map(|job| [call(submit(spec(shape(1, None)))), cancel(job)]).collect();
    sender.commit(2, &commands).await;
    sender.compact().await;
    let hash = sender.state().hash();
    sender.commit(3, &[call(submit(spec(shape(1, None)))), cancel(jobs.end() + 1)]).await;

    let bytes = sender.snapshot_for(&receiver.state()).await;
    assert!(arrive(&bytes[..bytes.len() - 1]).is_err());
    receiver.install(&bytes).await;
    drop(receiver);

    let receiver = Store::open(to.path()).unwrap();
    assert_eq!(receiver.state().hash(), hash);
    assert!(receiver.state().job(JobId(1)).is_none());
    assert!(receiver.rows.jobs_after(JobId(0)).map(|job| job.id.0).eq(jobs));
    assert!(receiver.rows.blob(&Digest::of(b"")).is_some());
}

#[tokio::test]
async fn history_expires_at_a_snapshot() {
    let (_folder, mut store) = fresh();
    store.fill().await;
    store.commit(4_000 + store.state().policy().history.0, &[]).await;
    store.compact().await;
    assert_eq!(store.rows.jobs_after(JobId(0)).map(|job| job.id.0).collect::<Vec<_>>(), [3]);
}

#[tokio::test]
async fn a_store_of_a_later_feature_level_is_refused_and_not_called_damaged() {
    let (folder, mut store) = fresh();
    store.commit(1, &[Command::Found(found())]).await;
    let raise = Command::RaiseLevel(RaiseLevel { level: FEATURE_LEVEL + 1 });
    let entry = Entry { log_id: log_id(1), payload: EntryPayload::Normal(Proposal(encode_batch(Time(2), &[raise]))) };
    let (state, meta) = (&mut store.machine.state, &mut store.machine.meta);
    assert!(machine::apply_some(state, meta, &store.rows, &mut [entry].into()).unwrap_err().is::<LevelTooHigh>());
    store.compact().await;
    drop(store);
    let message = Store::open(folder.path()).err().unwrap().to_string();
    assert!(message.contains("run a newer rackem") && !message.contains("damaged"), "{message}");
}

/// The fixtures whose names begin with `kind`. `RACKEM_WRITE_FIXTURE=1` has `write` make the current
/// format's and level's, if that is missing. A released one is never written again.
fn fixtures(kind: &str, write: impl FnOnce(&Path)) -> Vec<PathBuf> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures");
    let current = folder.join(format!("{kind}-v{}-level-{FEATURE_LEVEL}", record::FORMAT_VERSION));
    if std::env::var_os("RACKEM_WRITE_FIXTURE").is_some() && !current.exists() {
        write(&current);
    }
    assert!(current.exists());
    let entries = folder.read_dir().unwrap().map(Result::unwrap);
    entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(kind)).map(|entry| entry.path()).collect()
}

/// Every released format must open, whole, and replay to the hash that it had.
#[tokio::test]
async fn stored_fixtures_open() {
    let (made, hash) = filled().await;
    let write = |current: &Path| {
        copy(made.path(), current);
        fs::write(current.join("state-hash"), hash.to_string()).unwrap();
    };
    for fixture in fixtures("store", write) {
        let folder = tempfile::tempdir().unwrap();
        copy(&fixture, folder.path());
        let mut store = Store::open(folder.path()).unwrap();
        store.assert_filled().await;
        assert_eq!(store.state().hash().to_string(), fs::read_to_string(fixture.join("state-hash")).unwrap());
        assert_eq!(store.runs.met(2).map(|run| run.nonce), (store.state().feature_level() > 1).then_some(9));
    }
}

#[tokio::test]
async fn stored_backups_restore() {
    let (_folder, mut store) = fresh();
    store.fill().await;
    let write = |current: &Path| {
        let header = BackupHeader { index: store.state().index(), taken_at: 7_000, ..BackupHeader::default() };
        backup::write(header, &store.state(), &store.rows, fs::File::create(current).unwrap()).unwrap();
    };
    for fixture in fixtures("backup", write) {
        let folder = tempfile::tempdir().unwrap();
        let fill = |rows: &_| Ok(backup::read(fs::File::open(&fixture)?, Some(rows))?.1);
        let restore = |state: &State| {
            assert_shared(state);
            vec![Command::Restore(Restore { epoch: 2, last_job: JobId(99), skipped_attempts: 10 })]
        };
        Store::create_from(folder.path(), &Identity::default(), &Membership::default(), fill, restore).unwrap();
        let restored = Store::open(folder.path()).unwrap();
        let jobs: Vec<_> = restored.state().jobs().take(4).map(|job| (job.state, job.held_by.is_some())).collect();
        use JobState::*;
        assert_eq!(jobs, [(Completed, false), (Running, true), (Cancelled, false), (Pending, true)]);
        assert_eq!(restored.rows.jobs_after(JobId(0)).map(|job| job.id.0).collect::<Vec<_>>(), [1, 3]);
        assert!(restored.rows.blob(&Digest::of(b"")).is_some() && restored.state().last_job() == JobId(99));
    }
}
