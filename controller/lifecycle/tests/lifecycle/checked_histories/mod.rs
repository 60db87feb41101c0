//! Random histories of a cluster with group checks and secretly bad trays, judged after every log entry.
//!
//! `RACKEM_SEEDS=0..5000` runs more of them. A range of one seed prints its events and its log.

mod events;
mod judge;
mod world;

use std::ops::Range;

use self::world::World;

const SEEDS: Range<u64> = 0..20;
const EVENTS: u32 = 60;

fn run(seed: u64, narrates: bool) {
    let mut world = World::new(seed, narrates);
    for _ in 0..EVENTS {
        events::take_one(&mut world);
    }
    events::end_faults(&mut world);
    judge::the_end(&world);
}

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("RACKEM_SEEDS") else { return SEEDS };
    let range = text.split_once("..").and_then(|(first, end)| Some(first.parse().ok()?..end.parse().ok()?));
    range.expect("RACKEM_SEEDS is a range such as 0..5000")
}

#[test]
fn any_history_with_group_checks_keeps_the_promises_and_drains() {
    let seeds = seeds();
    let narrates = seeds.end == seeds.start + 1;
    let has_failed = |seed: &u64| {
        // A panic's message has the name of its thread.
        let thread = std::thread::Builder::new().name(format!("seed {seed}"));
        std::thread::scope(|scope| thread.spawn_scoped(scope, || run(*seed, narrates)).unwrap().join().is_err())
    };
    let failed = Vec::from_iter(seeds.filter(has_failed));
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}
