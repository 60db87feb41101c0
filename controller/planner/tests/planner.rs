//! The planner and the state together, with made-up nodes on a virtual clock.

use std::collections::{BTreeMap, BTreeSet};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rackem_planner::*;
use rackem_state::command::{JobAction, NodeAction};
use rackem_state::testing::*;
use rackem_state::*;

/// Nodes do at once what the state asks of them, unless they are silent or stuck.
struct Rig {
    bench: Bench,
    planner: Planner,
    silent: BTreeSet<NodeName>,
    /// They answer, but never prepare and never stop.
    stuck: BTreeSet<NodeName>,
    finished: BTreeSet<JobId>,
}

impl Rig {
    fn new(racks: &[u32]) -> Rig {
        let bench = Bench::with_racks(racks);
        let planner = Planner::new(bench.now);
        Rig { bench, planner, silent: BTreeSet::new(), stuck: BTreeSet::new(), finished: BTreeSet::new() }
    }

    fn report(&self, node: &Node) -> Report {
        let progress = |hold: &Hold| {
            let attempt = self.bench.job(hold.attempt.job).attempt_numbered(hold.attempt.number).unwrap();
            let (working, started) = (!self.stuck.contains(&node.name), attempt.committed_at.is_some());
            let succeeded = started && self.finished.contains(&hold.attempt.job);
            let gone = working && hold.stopped_at.is_some();
            (
                hold.attempt,
                Progress {
                    sandboxed: true,
                    prepared: working || started,
                    started,
                    succeeded,
                    gone,
                    ..Progress::default()
                },
            )
        };
        Report {
            boot_id: node.boot_id.clone(),
            acted_on: self.bench.state.index(),
            inventory: node.inventory.clone(),
            fault: None,
            held: node.holds.iter().map(progress).collect(),
        }
    }

    /// Plans until nothing is left to do. No decision may be refused.
    fn settle(&mut self) {
        loop {
            for node in self.bench.state.nodes().filter(|node| !self.silent.contains(&node.name)) {
                self.planner.heard(&node.name, self.bench.now, Some(self.report(node)));
            }
            let commands = self.planner.plan(&self.bench.state, self.bench.now);
            if commands.is_empty() {
                return;
            }
            let applied = self.bench.state.apply(self.bench.state.index() + 1, self.bench.now, commands.clone());
            assert!(applied.results.iter().all(Result::is_ok), "{commands:?} {:?}", applied.results);
        }
    }

    fn pass(&mut self, seconds: u64) {
        for _ in 0..seconds {
            self.bench.wait(Span::secs(1));
            self.settle();
        }
    }

    fn submit(&mut self, spec: JobSpec) -> JobId {
        let job = self.bench.submit(spec);
        self.settle();
        job
    }

    fn gang(&mut self, nodes: u32, segment: Option<u32>) -> JobId {
        self.submit(spec(shape(nodes, segment)))
    }

    fn finish(&mut self, job: JobId) {
        self.finished.insert(job);
        self.settle();
    }

    fn state(&self, job: JobId) -> JobState {
        self.bench.job(job).state
    }

    /// Such as `r1:16 r2:16`.
    fn blocks(&self, job: JobId) -> String {
        let members = &self.bench.job(job).attempt().expect("the job has started").members;
        let runs = members.chunk_by(|a, b| a.block == b.block).map(|run| format!("{}:{}", run[0].block, run.len()));
        runs.collect::<Vec<_>>().join(" ")
    }

    fn reason(&self, job: JobId) -> String {
        Explainer::new(Capacity::default().follow(&self.bench.state)).reason(self.bench.job(job)).unwrap()
    }

    fn silence(&mut self, hostlist: &str) {
        self.silent.extend(rackem_topology::hostlist::nodes(hostlist).unwrap());
    }

    fn count(&self, liveness: Liveness) -> usize {
        self.bench.state.nodes().filter(|node| node.liveness == liveness).count()
    }
}

fn with_gpus(gpus: u32, shape: Shape) -> JobSpec {
    spec(Shape { ask: Ask { gpus: Some(gpus), ..Ask::default() }, ..shape })
}

#[test]
fn a_gang_costs_the_same_entries_whatever_its_size() {
    let entries = [1, 72].map(|nodes| {
        let mut rig = Rig::new(&[18; 4]);
        let before = rig.bench.state.index();
        let job = rig.gang(nodes, None);
        rig.finish(job);
        assert_eq!(rig.state(job), JobState::Completed);
        rig.bench.state.index() - before
    });
    assert_eq!(entries, [6, 6]);
}

#[test]
fn an_unsegmented_job_waits_for_the_fewest_blocks() {
    let mut rig = Rig::new(&[18, 18]);
    let first = rig.gang(10, None);
    rig.gang(10, None);
    let third = rig.gang(10, None);
    assert_eq!(rig.reason(third), "waiting for resources: needs 10 nodes within 1 block; free: 8 in r1, 8 in r2");
    rig.finish(first);
    assert_eq!(rig.blocks(third), "r1:10");
}

#[test]
fn segments_spare_the_large_slots() {
    let mut rig = Rig::new(&[18, 18, 18]);
    let big = rig.gang(32, Some(16));
    assert_eq!(rig.blocks(big), "r1:16 r2:16");
    let small = rig.gang(4, Some(2));
    assert_eq!(rig.blocks(small), "r1:2 r2:2");
}

#[test]
fn segments_larger_than_a_block_take_the_fewest() {
    let mut rig = Rig::new(&[18, 18, 18]);
    let job = rig.gang(48, Some(24));
    assert_eq!(rig.blocks(job), "r1:18 r2:6 r3:18 r2:6");
}

#[test]
fn small_jobs_share_a_node_and_then_a_rack() {
    let mut rig = Rig::new(&[18, 18]);
    let jobs: Vec<_> = (0..20).map(|_| rig.submit(with_gpus(1, shape(1, None)))).collect();
    let members: Vec<_> = jobs.iter().map(|job| &rig.bench.job(*job).attempt().unwrap().members[0]).collect();
    let nodes: BTreeSet<_> = members.iter().map(|member| &member.node).collect();
    assert_eq!(rackem_topology::hostlist::compress(nodes), "r1t[01-05]");
    assert_eq!(members.iter().map(|member| member.channel).collect::<BTreeSet<_>>().len(), 20);
}

#[test]
fn order_is_priority_then_age() {
    let mut rig = Rig::new(&[3]);
    let running = rig.gang(2, None);
    let [old, small] = [3, 1].map(|nodes| rig.gang(nodes, None));
    let urgent = rig.submit(JobSpec { priority: 1, ..spec(shape(3, None)) });
    assert_eq!(rig.reason(small), format!("queued behind job {urgent}"));
    for (ends, starts) in [(running, urgent), (urgent, old), (old, small)] {
        assert_eq!(rig.state(starts), JobState::Pending);
        rig.finish(ends);
        assert_eq!(rig.state(starts), JobState::Running);
    }
}

#[test]
fn a_job_that_waits_for_a_repair_blocks_nobody() {
    let mut rig = Rig::new(&[4]);
    rig.bench.control_nodes("r1t04", NodeAction::Drain).unwrap();
    let [whole, small] = [4, 1].map(|nodes| rig.gang(nodes, None));
    assert_eq!(rig.state(small), JobState::Running);
    assert!(rig.reason(whole).ends_with("needs 4 nodes within 1 block; in service: 3 in r1"));
}

#[test]
fn impossible_jobs_get_their_reason() {
    let bench = Bench::with_racks(&[18, 18]);
    let mut capacity = Capacity::default();
    capacity.follow(&bench.state);
    for (shape, reason) in [
        (shape(37, None), "the job needs 37 nodes, and the cluster has 36"),
        (shape(30, Some(10)), "the job needs 3 segments of 10 nodes, and the cluster's blocks hold 2"),
        (
            with_gpus(8, shape(1, None)).shape,
            "the job needs 8 GPUs on each node, and the most that a node has is 4 GPUs",
        ),
    ] {
        assert_eq!(check_possible(&shape, &capacity).unwrap_err(), reason);
    }
}

#[test]
fn a_time_limit_survives_a_new_leader() {
    let mut rig = Rig::new(&[1]);
    let job = rig.submit(JobSpec { time_limit: Some(Span::secs(60)), ..spec(shape(1, None)) });
    rig.pass(59);
    rig.planner = Planner::new(rig.bench.now);
    rig.settle();
    assert_eq!(rig.state(job), JobState::Running);
    rig.pass(1);
    assert_eq!(rig.state(job), JobState::TimedOut);
}

#[test]
fn a_new_leader_restarts_every_nodes_clock() {
    let mut rig = Rig::new(&[3]);
    let job = rig.gang(2, None);
    rig.silence("r1t02");
    rig.pass(29);
    rig.planner = Planner::new(rig.bench.now);
    rig.pass(29);
    assert_eq!((rig.count(Liveness::Suspect), rig.state(job)), (1, JobState::Running));
    rig.pass(1);
    assert_eq!((rig.count(Liveness::Down), rig.state(job)), (1, JobState::Running));
    assert_eq!(rig.bench.job(job).attempt().unwrap().number, 2);
}

#[test]
fn a_mass_silence_gets_the_longer_timeout() {
    let mut rig = Rig::new(&[6]);
    rig.settle();
    rig.silence("r1t[01-05]");
    rig.pass(100);
    assert_eq!(rig.count(Liveness::Suspect), 5);
    rig.silent = BTreeSet::from([name("r1t01")]);
    rig.pass(29);
    assert_eq!((rig.count(Liveness::Alive), rig.count(Liveness::Suspect)), (5, 1));
    rig.silence("r1t[01-06]");
    rig.pass(301);
    assert_eq!(rig.count(Liveness::Down), 6);
}

#[test]
fn a_gang_with_no_reachable_node_waits_out_the_lost_timeout() {
    let mut rig = Rig::new(&[2]);
    let job = rig.gang(1, None);
    rig.silence("r1t01");
    rig.pass(30 + 299);
    assert_eq!(rig.reason(job), "r1t01: the node stopped answering; no answer from r1t01");
    rig.pass(1);
    assert_eq!(rig.bench.job(job).attempt().unwrap().members[0].node, name("r1t02"));
}

#[test]
fn a_node_that_never_prepares_is_named_and_avoided() {
    let mut rig = Rig::new(&[3]);
    rig.stuck.insert(name("r1t02"));
    let job = rig.gang(2, None);
    rig.pass(299);
    assert_eq!(rig.state(job), JobState::Preparing);
    rig.pass(1);
    rig.stuck.clear();
    rig.settle();
    let attempts = &rig.bench.job(job).attempts;
    assert_eq!(attempts[0].first_failure.as_ref().unwrap().to_string(), "r1t02: not ready within 5m: r1t02");
    assert_eq!((rig.state(job), attempts[1].members[1].node.as_str()), (JobState::Running, "r1t03"));
    rig.pass(10);
    assert!(rig.bench.node("r1t02").takes_work());
}

#[test]
fn a_job_that_hangs_every_node_is_itself_to_blame() {
    let mut rig = Rig::new(&[2]);
    rig.stuck.extend(["r1t01", "r1t02"].map(name));
    let job = rig.gang(2, None);
    rig.pass(300);
    rig.stuck.clear();
    rig.settle();
    assert_eq!(rig.state(job), JobState::Failed);
    assert!(rig.bench.state.nodes().all(|node| node.takes_work()));
}

#[test]
fn a_process_that_will_not_die_withholds_only_its_node() {
    let mut rig = Rig::new(&[2]);
    let job = rig.gang(2, None);
    rig.stuck.insert(name("r1t02"));
    rig.bench.control(job, JobAction::Cancel).unwrap();
    rig.pass(2);
    assert!(rig.bench.node("r1t01").holds.is_empty());
    rig.pass(90);
    assert_eq!(rig.state(job), JobState::Cancelled);
    assert!(node_reason(&rig.bench.state, rig.bench.node("r1t02")).unwrap().contains("channel 1 are withheld"));
    rig.stuck.clear();
    rig.settle();
    assert!(rig.bench.node("r1t02").holds.is_empty());
}

/// No GPU and no channel has two holders, and no segment is split.
fn check_promises(state: &State) {
    let mut channels = BTreeMap::new();
    for node in state.nodes() {
        let gpus: Vec<u32> = node.holds.iter().flat_map(|hold| hold.resources.gpus.iter()).collect();
        assert_eq!(gpus.len(), gpus.iter().collect::<BTreeSet<_>>().len());
        assert!(node.holds.iter().map(|hold| hold.resources.cpus).sum::<u32>() <= node.inventory.cpus);
        for hold in &node.holds {
            assert_eq!(*channels.entry((node.domain(), hold.channel)).or_insert(hold.attempt), hold.attempt);
        }
    }
    for job in state.jobs().filter(|job| job.spec.shape.segment.is_some()) {
        let members = job.attempt().map_or(&[][..], |attempt| &attempt.members);
        for segment in members.chunks(job.spec.shape.segment.unwrap() as usize) {
            assert!(segment.iter().all(|member| member.block == segment[0].block));
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]
    #[test]
    fn any_history_keeps_the_promises_and_drains(
        events in proptest::collection::vec((0..9u32, 1..=3u32, 0..=3u32, 1..=4u32), 1..40)
    ) {
        let mut rig = Rig::new(&[4, 4, 3]);
        for (kind, a, b, gpus) in events {
            let (job, node) = (JobId((a * 3 + b - 2).into()), format!("r{a}t0{}", b.max(1)));
            match kind {
                0..=2 => drop(rig.submit(with_gpus(gpus, shape(a * b.max(1), (b > 0).then_some(b))))),
                3 => rig.finish(job),
                4 => drop(rig.bench.control(job, if gpus > 2 { JobAction::Cancel } else { JobAction::Requeue })),
                5 => rig.silence(&node),
                6 => drop(rig.bench.control_nodes(&node, NodeAction::DrainNow)),
                7 => rig.planner = Planner::new(rig.bench.now),
                _ => rig.pass(u64::from(gpus) * 10),
            }
            rig.settle();
            check_promises(&rig.bench.state);
            let mut restored = State::default();
            rig.bench.state.parts().for_each(|part| restored.restore(part));
            prop_assert!(restored == rig.bench.state);
        }
        rig.silent.clear();
        rig.bench.control_nodes("r[1-3]t[01-03]", NodeAction::Resume).unwrap();
        rig.finished.extend((1..=40).map(JobId));
        rig.pass(3);
        prop_assert!(rig.bench.state.jobs().all(|job| job.state.is_finished()));
        prop_assert!(rig.bench.state.nodes().all(|node| node.holds.is_empty()));
    }
}
