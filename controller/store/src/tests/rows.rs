//! What the rows cost, when they go, and which of them travel with a snapshot or a backup.

use rackem_proto::store::Shelf;
use rackem_proto::store::snapshot_record::Kind as Record;

use super::*;

const COMMAND_BYTES: usize = 26_000;

fn array(tasks: usize) -> Command {
    let mut spec = spec(shape(1, None));
    spec.first_step.command.push("x".repeat(COMMAND_BYTES));
    call(Action::Submit(Submit { array: format!("1-{tasks}").parse().ok(), ..submission(spec) }))
}

fn cancel_array(id: u64) -> Command {
    call(Action::ControlArray(ControlJob { job: JobId(id), action: JobAction::Cancel }))
}

fn with_environment(text: &str) -> Command {
    let mut spec = spec(shape(1, None));
    spec.first_step.environment = Digest::of(text.as_bytes());
    call(Action::Submit(Submit { environment: text.as_bytes().into(), ..submission(spec) }))
}

fn key(number: usize) -> RequestKey {
    RequestKey::new("owner", &number.to_string(), b"body")
}

fn keyed(number: usize, action: Action) -> Command {
    Command::Call(Call { caller: caller("owner", Role::User), request: Some(key(number)), action })
}

/// Enough finished jobs to push all earlier ones out of the state.
fn push_out(first: u64) -> [Command; 2] {
    let array = format!("1-{}", limits::FINISHED_JOBS).parse().ok();
    [call(Action::Submit(Submit { array, ..submission(spec(shape(1, None))) })), cancel_array(first)]
}

async fn founded(feature_level: u32) -> (TempDir, Store) {
    let ((folder, mut store), mut found) = (fresh(), found());
    found.cluster.feature_level = feature_level;
    store.commit(1, &[Command::Found(found)]).await;
    (folder, store)
}

fn backup_of(state: &State, rows: &Rows) -> Vec<u8> {
    let mut bytes = Vec::new();
    backup::write(BackupHeader::default(), state, rows, &mut bytes).unwrap();
    bytes
}

fn records(bytes: &[u8]) -> Vec<Record> {
    let mut all = Vec::new();
    stream::read(bytes, |record| {
        all.push(record);
        Ok(())
    })
    .unwrap();
    all
}

fn history(rows: &Rows) -> Vec<rackem_state::Job> {
    rows.jobs_after(JobId(0)).collect()
}

#[tokio::test]
async fn an_arrays_specification_is_stored_once_and_shared_again() {
    let (folder, mut store) = founded(FEATURE_LEVEL).await;
    store.commit(2, &[array(200), cancel_array(1), array(200)]).await;
    // Two hundred copies would take ten times as much.
    let little = 20 * COMMAND_BYTES;
    assert!(store.rows.new_bytes() < little as u64);
    store.compact().await;
    assert!(snapshot_bytes(folder.path()) < little as u64);
    assert!(store.snapshot_for(&State::default()).await.len() < little);
    let (state, backup) = (store.state(), backup_of(&store.state(), &store.rows));
    assert!(backup.len() < little);
    drop(store);

    let reopened = Store::open(folder.path()).unwrap();
    assert!(history(&reopened.rows).iter().eq(state.jobs().take(200).map(Arc::as_ref)));
    for loaded in [&*reopened.state(), &backup::read(&backup[..], None).unwrap().1] {
        assert!(loaded.jobs().eq(state.jobs()));
        let first = &loaded.job(JobId(201)).unwrap().spec;
        assert!(loaded.jobs_after(JobId(200)).all(|job| Arc::ptr_eq(&job.spec, first)));
    }
}

#[tokio::test]
async fn below_level_3_every_job_travels_with_its_specification_and_is_loaded_to_share_it() {
    let (_folder, mut store) = founded(2).await;
    store.commit(2, &[array(3), cancel_array(1)]).await;
    store.compact().await;
    let backup = backup_of(&store.state(), &store.rows);
    for bytes in [&store.snapshot_for(&State::default()).await, &backup] {
        assert_eq!(bytes.len() / COMMAND_BYTES, 6, "three jobs in the state, and three in the history");
    }
    let (_, loaded) = backup::read(&backup[..], None).unwrap();
    assert!(loaded.jobs().all(|job| Arc::ptr_eq(&job.spec, &loaded.job(JobId(1)).unwrap().spec)));
}

#[tokio::test]
async fn a_shared_specification_lasts_as_long_as_its_last_task() {
    let (folder, mut store) = founded(FEATURE_LEVEL).await;
    let kept = store.state().policy().history.0;
    store.commit(2, &[array(2), cancel(1)]).await;
    store.commit(kept, &[cancel(2)]).await;
    store.commit(kept + 10, &[]).await;
    store.compact().await;
    let last = rackem_state::Job::clone(store.state().job(JobId(2)).unwrap());
    drop(store);
    let mut store = Store::open(folder.path()).unwrap();
    assert_eq!(history(&store.rows), [last]);
    store.commit(3 * kept, &[]).await;
    store.compact().await;
    assert_eq!(store.rows.history_rows(), 0);
}

#[tokio::test]
async fn a_backup_is_whole_however_far_the_log_has_gone_on() {
    let (_folder, mut store) = founded(FEATURE_LEVEL).await;
    store.commit(2, &[with_environment("one"), with_environment("two"), cancel(1)]).await;
    let held = store.state();
    let at_once = backup_of(&held, &store.rows);

    let requeue = call(Action::ControlJob(ControlJob { job: JobId(1), action: JobAction::Requeue }));
    store.commit(3, &[requeue, cancel(1), cancel(2)]).await;
    store.commit(4, &push_out(3)).await;
    store.compact().await;
    assert!(!store.state().uses_blob(&Digest::of(b"two")));
    assert_eq!(records(&backup_of(&held, &store.rows)), records(&at_once));

    drop(held);
    store.commit(5, &[]).await;
    store.compact().await;
    assert_eq!(
        [&b"one"[..], b"two", b""].map(|text| store.rows.blob(&Digest::of(text)).is_some()),
        [false, false, true]
    );
}

#[tokio::test]
async fn an_environment_that_is_used_again_outlasts_an_earlier_snapshot() {
    let (_folder, mut store) = founded(FEATURE_LEVEL).await;
    store.commit(2, &[with_environment("one"), cancel(1)]).await;
    store.commit(3, &push_out(2)).await;
    let earlier = State::clone(&store.state());
    // As between the writing of an entry's rows and the publishing of its state.
    let (hash, index) = (Digest::of(b"one"), earlier.index() + 1);
    let blob = rackem_proto::store::Blob { hash: hash.0.to_vec().into(), data: "one".into(), index };
    store.rows.put([super::super::rows::Row::Blob(blob)]);
    store.rows.sweep_blobs(&earlier);
    assert!(store.rows.blob(&hash).is_some());
}

#[tokio::test]
async fn a_follower_is_sent_only_the_rows_that_it_lacks() {
    let ((_from, mut leader), (_to, mut follower)) = (founded(FEATURE_LEVEL).await, fresh());
    leader.commit(2, &[with_environment("old"), with_environment("late")]).await;
    leader.commit(3, &push_out(3)).await;
    leader.commit(4, &[]).await;
    leader.compact().await;
    follower.install(&leader.snapshot_for(&follower.state()).await).await;

    let requeue = |job| call(Action::ControlJob(ControlJob { job: JobId(job), action: JobAction::Requeue }));
    let throttle = Update { job: JobId(3), whole_array: true, throttle: Some(1), ..Update::default() };
    // The second changes finished jobs, and leaves the times of their ends as they were.
    let changes =
        [(vec![cancel(2), requeue(10), cancel(10), requeue(11)], 2), (vec![call(Action::Update(throttle))], 1_998)];
    for (round, (mut commands, changed)) in (0..).zip(changes) {
        commands.push(with_environment(&format!("new {round}")));
        leader.commit(5 + round, &commands).await;
        leader.compact().await;
        let bytes = leader.snapshot_for(&follower.state()).await;
        let sent = records(&bytes);
        let count = |is_counted: &dyn Fn(&Record) -> bool| sent.iter().filter(|record| is_counted(record)).count();
        assert_eq!(count(&|record| matches!(record, Record::Row(_))), changed);
        assert_eq!(count(&|record| matches!(record, Record::Blob(_))), 1);
        assert_eq!(count(&|record| matches!(record, Record::Journal(row) if row.index < leader.state().index())), 0);
        follower.install(&bytes).await;

        assert_eq!(history(&follower.rows), history(&leader.rows));
        assert!(follower.state().jobs().all(|job| follower.rows.blob(&job.spec.first_step.environment).is_some()));
        let end = Position::end_of(&leader.state());
        for shelf in [Shelf::Changes, Shelf::OwnJobs, Shelf::Events] {
            assert!(follower.rows.lines_before(shelf, end).eq(leader.rows.lines_before(shelf, end)));
        }
    }
}

#[tokio::test]
async fn older_request_keys_are_rows_which_travel_and_expire() {
    const KEYS: usize = 4_200;
    let ((_from, mut store), (_to, mut follower), (_restored, restored)) = (founded(3).await, fresh(), fresh());
    store.commit(2, &[keyed(0, submit(spec(shape(1, None))))]).await;
    let notes = Vec::from_iter((1..KEYS).map(|number| keyed(number, Action::Note(Note::default()))));
    store.commit(3, &notes).await;
    store.commit(4, &[]).await;
    store.compact().await;
    follower.install(&store.snapshot_for(&follower.state()).await).await;
    let state = store.state();
    backup::read(&backup_of(&state, &store.rows)[..], Some(&restored.rows)).unwrap();

    let set_aside = |rows: &Rows, now| Vec::from_iter((0..KEYS).filter(|n| rows.request(&key(*n).key, now).is_some()));
    let left_the_state = Vec::from_iter((0..KEYS).filter(|number| state.earlier_answer(&key(*number)).is_none()));
    assert!(left_the_state.iter().copied().eq(0..104));
    for rows in [&store.rows, &follower.rows, &restored.rows] {
        assert_eq!(set_aside(rows, Time(4)), left_the_state);
    }
    let answer = |later| store.rows.request(&key(0).key, Time(4)).unwrap().answer_to(&later);
    assert_eq!(answer(key(0)).unwrap().job, Some(JobId(1)));
    assert!(answer(RequestKey::new("owner", "0", b"other")).is_err());

    let a_day_on = Time(2) + limits::REQUEST_WINDOW;
    assert_eq!(set_aside(&store.rows, a_day_on), left_the_state);
    assert_eq!(set_aside(&store.rows, a_day_on + Span(1)), left_the_state[1..]);
    store.rows.expire_requests(Time(4), 50);
    assert_eq!(set_aside(&store.rows, Time(4)).len(), 50);
    store.commit(a_day_on.0 + 10, &[]).await;
    store.compact().await;
    assert!(set_aside(&store.rows, Time(4)).is_empty());
}

#[tokio::test]
async fn the_room_that_expired_jobs_leave_is_counted_until_it_is_used() {
    let (folder, mut store) = founded(FEATURE_LEVEL).await;
    let kept = store.state().policy().history.0;
    store.commit(2, &[array(2), cancel_array(1)]).await;
    store.rows.make_room(&store.state());
    assert_eq!((history(&store.rows).len(), store.rows.reusable_bytes()), (2, 0));
    store.commit(kept + 10, &[]).await;
    store.rows.make_room(&store.state());
    assert!(history(&store.rows).is_empty());
    drop(store);

    let rows = Rows::open(folder.path()).unwrap();
    assert!(rows.reusable_bytes() > COMMAND_BYTES as u64);
    let blob = rackem_proto::store::Blob { data: vec![0; 2 * COMMAND_BYTES].into(), ..Default::default() };
    rows.put([crate::rows::Row::Blob(blob)]);
    assert_eq!(rows.reusable_bytes(), 0);
}
