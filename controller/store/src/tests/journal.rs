//! The journal's rows: read both ways, and expired.

use rackem_proto::store::Shelf;

use super::*;

fn positions(lines: impl Iterator<Item = Line>) -> Vec<Position> {
    lines.map(|line| line.position).collect()
}

#[tokio::test]
async fn lines_are_read_from_any_position_in_both_directions() {
    let (_folder, mut store) = fresh();
    store.commit(1, &[Command::Found(found())]).await;
    // More rows than are read at a time, and entries that take several rows.
    for at in 0..150 {
        store.commit(at, &vec![call(submit(spec(shape(1, None)))); if at % 50 == 7 { 150 } else { 1 }]).await;
    }
    let (rows, end) = (&store.rows, Position::end_of(&store.state()));
    let all = positions(rows.lines_after(Shelf::Events, Position::default(), end));
    assert!(all.len() == 597 && all.is_sorted_by(|a, b| a < b));
    for (place, position) in all.iter().enumerate().step_by(7) {
        assert_eq!(positions(rows.lines_after(Shelf::Events, *position, end)), all[place + 1..]);
        assert!(positions(rows.lines_before(Shelf::Events, *position)).iter().rev().eq(&all[..place]));
        assert_eq!(position.to_string().parse(), Ok(*position));
    }
}

#[tokio::test]
async fn each_shelf_expires_at_its_own_age_and_leaves_a_mark() {
    let (_folder, mut store) = fresh();
    store.commit(1, &[Command::Found(found()), call(submit(spec(shape(1, None)))), cancel(1)]).await;
    for (days, expected) in [(7, [1, 2, 2]), (8, [1, 2, 0]), (91, [1, 0, 0]), (401, [0, 0, 0])] {
        store.commit(Span::days(days).0, &[]).await;
        store.compact().await;
        for (shelf, kept) in [Shelf::Changes, Shelf::OwnJobs, Shelf::Events].into_iter().zip(expected) {
            let lines = Vec::from_iter(store.rows.lines_before(shelf, Position::end_of(&store.state())));
            let is_kept = Vec::from_iter(lines.iter().map(|line| line.item.is_some()));
            assert_eq!(is_kept, if kept == 0 { vec![false] } else { vec![true; kept] }, "{shelf:?} after {days} days");
        }
    }
}
