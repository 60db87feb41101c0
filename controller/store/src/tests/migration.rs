//! Rows in sled, as the stored fixtures have them, on their way to redb.

use rackem_proto::store::Shelf;

use super::*;

fn unmigrated() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    copy(&Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/store-v1-level-2"), folder.path());
    folder
}

fn edit_sled(folder: &Path, edit: impl FnOnce(&db::RowsDb)) {
    let (db, ()) = db::open(&folder.join(SLED_ROWS), |_| Ok(())).unwrap();
    edit(&db);
    db.flush().unwrap();
}

/// Replay does not bring back the rows from before the snapshot.
async fn assert_migrated(folder: &Path) {
    let mut store = Store::open(folder).unwrap();
    assert!(store.rows.job(JobId(1)).is_some());
    store.assert_filled().await;
    assert!(!folder.join(SLED_ROWS).exists() && !folder.join(format!("{ROWS}.new")).exists());
}

#[tokio::test]
async fn every_row_is_moved_and_an_arrays_specification_only_once() {
    let (folder, (_other, mut source)) = (unmigrated(), fresh());
    let mut spec = spec(shape(1, None));
    spec.first_step.command.push("x".repeat(26_000));
    let array = call(Action::Submit(Submit { array: "1-300".parse().ok(), ..submission(spec) }));
    let cancel = call(Action::ControlArray(ControlJob { job: JobId(1), action: JobAction::Cancel }));
    source.commit(1, &[Command::Found(found()), array, cancel]).await;
    let tasks = Vec::from_iter(source.rows.jobs_after(JobId(10)));
    let lines = (1..=100).map(|index| rackem_proto::store::JournalRow {
        shelf: Shelf::Events.into(),
        index,
        lines: vec![Default::default()],
        ..Default::default()
    });
    edit_sled(folder.path(), |db| {
        for job in &tasks {
            let row = rackem_proto::store::HistoryRow { job: crate::codec::Wire::to_wire(job), ..Default::default() };
            db.insert([&b"j"[..], &job.id.0.to_be_bytes()].concat(), record::encode(&row)).unwrap();
        }
        for row in lines {
            db.insert([&b"t"[..], &row.index.to_be_bytes()].concat(), record::encode(&row)).unwrap();
        }
    });

    let store = Store::open(folder.path()).unwrap();
    assert!(store.rows.jobs_after(JobId(10)).eq(tasks.iter().cloned()));
    assert_eq!(store.rows.ended_since(Time(0)).filter(|id| id.0 > 10).count(), tasks.len());
    assert_eq!(store.rows.lines_before(Shelf::Events, "1-0-0".parse().unwrap()).count(), 100);
    assert!(folder.path().join(ROWS).metadata().unwrap().len() < 26_000 * 100);
}

#[tokio::test]
async fn a_migration_that_was_cut_short_at_any_step_is_finished() {
    let halfway = unmigrated();
    fs::write(halfway.path().join(format!("{ROWS}.new")), "half of a database").unwrap();
    assert_migrated(halfway.path()).await;

    let (renamed, spare) = (unmigrated(), unmigrated());
    drop(Rows::open(renamed.path()).unwrap());
    // Its removal had begun.
    copy(&spare.path().join("rows/slabs"), &renamed.path().join("rows/slabs"));
    assert_migrated(renamed.path()).await;
}

#[test]
fn a_damaged_row_stops_the_migration_and_is_left_in_place() {
    let folder = unmigrated();
    edit_sled(folder.path(), |db| drop(db.insert("j-damaged", &[0; 40][..]).unwrap()));
    let message = Store::open(folder.path()).err().unwrap().to_string();
    assert!(message.contains("is damaged: rows: the record's checksum"), "{message}");
    assert!(folder.path().join(SLED_ROWS).exists() && !folder.path().join(ROWS).exists());
    assert!(!folder.path().join(format!("{ROWS}.new")).exists());
}
