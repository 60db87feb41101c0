//! A short share of the simulation's seeds.

use rackem_chaos::checkers::{Conclusion, Scope, Verdict};
use rackem_chaos::{report, sim};

#[test]
fn no_seed_breaks_a_promise_and_every_checker_has_work() {
    let judge = |seeds: std::ops::Range<u64>| {
        Vec::from_iter(seeds.map(|seed| (seed, Verdict::of(&sim::run(seed).history, Scope::Seed))))
    };
    let halves = [0..80, 80..160].map(|seeds| std::thread::spawn(move || judge(seeds)));
    let mut all = Verdict::new(Scope::Seeds);
    for (seed, verdict) in halves.into_iter().flat_map(|half| half.join().unwrap()) {
        assert!(!verdict.has_violations(), "replay it: rackem chaos simulate --seed {seed} --out chaos-{seed}");
        all.add(verdict);
    }
    assert_eq!(all.conclusion(), Conclusion::Clean);
    all.rows().for_each(|(checker, findings)| assert!(findings.judged > 100, "{} judged too little", checker.name));
}

#[test]
fn seeds_that_have_found_a_fault_are_clean() {
    let seeds = [
        (7_487, "the debug pool is in a job's only block"),
        (8_147, "two claimants have room for one"),
        (38_837, "a job whose reservation was delayed claims its nodes between rounds"),
        (87, "a job has succeeded unheard, and an extra is still stopping"),
        (279, "a lost slice has new nodes before the crashes that it caused are judged"),
        (1_296, "with no budgets, an extra leaves a node that is reserved"),
        (1_351, "the debug pool moves for a slice with no lease"),
        (2_947, "a tray's crash spreads to a role that restarts the gang"),
        (3_101, "a resize keeps nodes that a promised job is to share"),
        (3_145, "a victim's stopping segment counts once"),
        (4_949, "nothing claims a stopping segment's tray"),
        (5_367, "a resize keeps its nodes through an outage"),
        (5_515, "sidecars are not warned when a segment waits in vain"),
        (5_994, "with no budgets, a resize yields to no reservation"),
        (8_248, "a tray has come back at another rank, and its old rank still names it"),
        (9_172, "a fenced segment has succeeded after all"),
        (9_470, "a late success reaches a job that is back in the queue"),
        (12_170, "a crash after a segment's loss is no strike"),
    ];
    for (seed, what) in seeds {
        assert!(!Verdict::of(&sim::run(seed).history, Scope::Seed).has_violations(), "{what}");
    }
}

#[test]
fn a_seed_decides_everything() {
    let [first, second, other] = [7, 7, 8].map(|seed| serde_json::to_string(&sim::run(seed).history).unwrap());
    assert!(first == second && first != other);
}

#[test]
fn the_report_shows_violations_as_text() {
    let mut history = sim::run(1).history;
    history.troubles.push("<script>".into());
    let page = report::page("a <title>", &history, &Verdict::of(&history, Scope::Seed));
    assert!(page.contains("promises were broken") && page.contains("&lt;script&gt;") && !page.contains("<script"));
    assert!(page.matches("<rect").count() >= history.tasks.len() + history.faults.len() + history.leaders.len());
}
