//! What reading the rows costs, by sled's own counters.

use super::*;

fn fill(rows: &Rows, count: u32) {
    let key = |number: u32| [&b"x"[..], &number.to_be_bytes()].concat();
    (0..count).for_each(|number| rows.with(|db| Ok(db.insert(key(number), vec![0; 1_000]).map(drop)?)));
}

fn read_all(rows: &Rows) -> usize {
    rows.range(b"x".to_vec(), b"y".to_vec()).count()
}

/// A flush under the rows' lock would hold up `apply`, and pass for a stalled disk.
#[test]
fn a_listing_does_not_flush() {
    let (_folder, Store { rows, .. }) = fresh();
    let flushed = || rows.with(|db| Ok(db.storage_stats().cache.flush_sum.objects_flushed));
    fill(&rows, 100);
    let before = flushed();
    assert_eq!((read_all(&rows), flushed()), (100, before));
    rows.flush(1);
    assert!(flushed() > before);
}

#[test]
fn a_long_history_is_read_only_as_far_as_asked_and_then_let_go() {
    let (folder, store) = fresh();
    fill(&store.rows, 50_000);
    drop(store);
    let rows = Rows::open(folder.path()).unwrap();
    let misses = || rows.with(|db| Ok(db.storage_stats().cache.cache_misses));
    assert_eq!((rows.blobs().count(), rows.history().count(), rows.journal(u64::MAX).count()), (0, 0, 0));
    assert!(misses() < 5, "{} leaves were read for nothing", misses());
    let leaves_read = || {
        let before = misses();
        assert_eq!(read_all(&rows), 50_000);
        misses() - before
    };
    let [first, second] = [leaves_read(), leaves_read()];
    assert!(second > first / 2, "of {first} leaves, only {second} had left memory");
}
