//! The cluster's metrics on made-up states.

use std::collections::BTreeMap;
use std::sync::Arc;

use rackem_scheduler::Scheduler;
use rackem_state::bench::{Bench, caller, name, shape, spec};
use rackem_state::command::{
    Action, BeginSearch, CheckNodes, Conclude, Conviction, InquiryStep, JobAction, NodeAction, Pursue,
};
use rackem_state::{Command, Config, Finding, JobSpec, Role, Span};

use super::{Jobs, Meters, Sheet, budgets, cluster, nodes};

struct Rig {
    bench: Bench,
    jobs: Jobs,
    meters: Meters,
}

impl Rig {
    fn new(bench: Bench) -> Rig {
        let jobs = Jobs::of(&Arc::new(bench.state.clone()));
        Rig { bench, jobs, meters: Meters::default() }
    }

    fn plan(&mut self) {
        for command in Scheduler::default().plan_guarded(&self.bench.state, self.bench.now).unwrap().commands {
            self.bench.must(command);
        }
    }

    fn scrape(&mut self) -> BTreeMap<String, f64> {
        self.jobs.follow(&Arc::new(self.bench.state.clone()), &self.meters);
        let mut sheet: Sheet =
            cluster(&self.jobs, &Scheduler::rehearse(&self.bench.state, self.bench.now), self.bench.now);
        self.meters.write(&mut sheet);
        let text = sheet.text();
        let samples = text.lines().filter(|line| !line.starts_with('#')).map(|line| line.rsplit_once(' ').unwrap());
        samples.map(|(series, value)| (series.replace('"', ""), value.parse().unwrap())).collect()
    }

    #[track_caller]
    fn expect(&mut self, expected: &[(&str, u32)]) {
        let found = self.scrape();
        for (series, value) in expected {
            assert_eq!(found.get(&format!("rackem_{series}")), Some(&f64::from(*value)), "{series}");
        }
    }
}

#[test]
fn the_tally_follows_jobs_and_counts_each_event_once() {
    let mut rig = Rig::new(Bench::with_racks(&[18, 18]));
    let [first, _, waiting] = [(); 3].map(|()| rig.bench.submit(spec(shape(16, Some(16)))));
    let held = rig.bench.submit(spec(shape(1, None)));
    rig.bench.control(held, JobAction::Hold).unwrap();
    rig.bench.submit_gated(spec(shape(1, None)), "", &format!("afterok:{waiting}")).unwrap();
    rig.bench.wait(Span::secs(30));
    rig.expect(&[("jobs{state=queued}", 3), ("jobs{state=held}", 1), ("jobs{state=gated}", 1), ("trays_stranded", 0)]);

    rig.plan();
    rig.bench.wait(Span::secs(60));
    for _ in 0..2 {
        rig.expect(&[
            ("jobs_submitted_total", 5),
            ("jobs{state=preparing}", 2),
            ("queue_nodes{size=medium}", 16),
            ("queue_longest_wait_seconds{size=medium}", 90),
            ("queue_longest_wait_seconds{size=small}", 0),
            ("queue_wait_seconds_count{size=medium}", 2),
            ("queue_wait_seconds_sum{size=medium}", 60),
            ("gpus{state=held}", 128),
            ("trays_stranded", 4),
            ("block_trays{block=r2,state=busy}", 16),
            ("imex_channels{state=in_use}", 2),
            ("imex_channels_fewest_free", 2_046),
        ]);
    }

    // A job that can use the leftovers makes them idle, and no longer stranded.
    rig.bench.control(held, JobAction::Release).unwrap();
    rig.bench.control(first, JobAction::Cancel).unwrap();
    rig.bench.control_nodes("r1t18", NodeAction::Drain).unwrap();
    rig.expect(&[
        ("trays_stranded", 0),
        ("trays_idle", 3),
        ("gpus{state=out_of_service}", 4),
        ("nodes{state=drained}", 1),
        ("node_condition{node=r1t18,kind=drain}", 1),
        ("attempts_stopped_total{outcome=cancelled}", 1),
    ]);

    // A new leader finds the same levels, and counts no event again.
    let levels = |rig: &mut Rig| {
        let is_event = |name: &str| ["_total", "_count", "_sum", "_bucket"].iter().any(|end| name.contains(end));
        rig.scrape().into_iter().filter(|(name, _)| !is_event(name)).collect::<Vec<_>>()
    };
    let mut successor = Rig::new(rig.bench.clone());
    assert_eq!(levels(&mut successor), levels(&mut rig));
    successor.expect(&[("attempts_stopped_total{outcome=cancelled}", 0), ("jobs_submitted_total", 0)]);
}

#[test]
fn series_are_bounded_however_large_the_cluster() {
    let mut bench = Bench::with_racks(&[9; 556]);
    let teams = (0..300).map(|team| format!("[budgets.'all/t{team}']\n"));
    let config = Config::parse(format!("[budgets.all]\n[budgets.zoo]\n{}", String::from_iter(teams)).as_bytes());
    let operator = caller("operator", Role::Operator);
    bench.call(operator, Action::Configure(config.unwrap())).unwrap();
    bench.control_nodes("r[1-100]t[01-09]", NodeAction::Drain).unwrap();
    let job = JobSpec { name: "secret".into(), account: Some("all/t99".into()), ..spec(shape(2, None)) };
    bench.submit_gated(job, "1-1000", "").unwrap();

    let mut rig = Rig::new(bench);
    rig.expect(&[
        ("nodes{state=ready}", 4_104),
        ("nodes_with_condition{kind=drain}", 900),
        ("budgets", 302),
        ("budget_wanted_gpus{account=all}", 8_000),
        ("budget_wanted_gpus{account=zoo}", 0),
    ]);
    let found = rig.scrape();
    let count = |name: &str| found.keys().filter(|series| series.starts_with(name)).count();
    assert_eq!(count("rackem_block_trays{"), 3 * nodes::NAMED_BLOCKS);
    assert_eq!(count("rackem_node_condition{"), nodes::NAMED_CONDITIONS);
    assert_eq!(count("rackem_budget_held_gpus{"), budgets::NAMED_BUDGETS);
    assert!(found.len() < 4_000 && found.keys().all(|series| !series.contains("secret") && !series.contains("owner")));
}

#[test]
fn a_label_cannot_break_out_and_a_caller_cannot_invent_one() {
    let mut sheet = Sheet::default();
    sheet.gauges("name", "Help", ["key"], [(["a\"} 1\nb\\"], 2.0)]);
    assert!(sheet.text().ends_with("name{key=\"a\\\"} 1\\nb\\\\\"} 2.0\n"), "{}", sheet.text());
    let meters = Meters::default();
    assert_eq!(
        ["Submit", "Invented"].map(|name| meters.method(&format!("/rackem.v1.Scheduler/{name}"))),
        ["Submit", "other"]
    );
}

#[test]
fn group_checks_show_while_they_run_and_until_what_they_found_is_mended() {
    let (mut rig, operator) = (Rig::new(Bench::with_racks(&[2, 2])), caller("operator", Role::Operator));
    let config = Config::parse(b"[group_checks.ring]\nrun = 'ring'").unwrap();
    rig.bench.call(operator.clone(), Action::Configure(config)).unwrap();
    let trays = Vec::from(["r1t01", "r2t01", "r2t02"].map(name));
    let asked = rig.bench.call(operator, Action::CheckNodes(CheckNodes { nodes: trays.clone() }));
    let investigation = asked.unwrap().investigation.unwrap();
    rig.expect(&[("trays_under_test", 3), ("trays_convicted", 0), ("blocks_suspect", 0)]);

    let suspect_blocks = vec![rig.bench.node("r2t01").block.clone()];
    let conviction = Conviction { node: name("r1t01"), message: "it fails".into(), at_once: true };
    let search = [
        InquiryStep::Begin(BeginSearch { check: "ring".into(), suspects: trays }),
        InquiryStep::Find(Finding { bad: vec![name("r1t01")], suspect_blocks, untested: Vec::new() }),
        InquiryStep::Conclude(Conclude { convictions: vec![conviction], is_abandoned: false }),
    ];
    for (steps, step) in (0..).zip(search) {
        rig.bench.must(Command::Pursue(Pursue { investigation, steps, step }));
    }
    rig.expect(&[("trays_under_test", 0), ("trays_convicted", 1), ("blocks_suspect", 1)]);
    rig.expect(&[("node_condition{node=r2t02,kind=suspect-block}", 1)]);

    rig.bench.control_nodes("r[1-2]t[01-02]", NodeAction::Resume).unwrap();
    rig.expect(&[("trays_convicted", 0), ("blocks_suspect", 0), ("nodes_with_condition{kind=suspect-block}", 0)]);
}
