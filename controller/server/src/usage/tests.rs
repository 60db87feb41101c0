use prost::Message as _;
use rackem_state::bench::*;
use rackem_state::command::*;
use rackem_state::{ChannelId, Command, Liveness, Member, Outcome};

use super::*;

fn start(bench: &mut Bench) -> AttemptId {
    start_on(bench, &["r1t01"])
}

pub(crate) fn start_on(bench: &mut Bench, nodes: &[&str]) -> AttemptId {
    let job = bench.submit(spec(shape(nodes.len() as u32, None)));
    let member = |node: &&str| {
        let node = bench.node(node);
        let resources = node.free().take(&shape(1, None).ask.on(&node.inventory.total())).unwrap();
        Member::new(node, node.block.clone(), 0, resources, ChannelId(1))
    };
    let (attempt, members) = (bench.job(job).next_attempt(), Arc::new(Vec::from_iter(nodes.iter().map(member))));
    bench.must(Command::Allocate(Allocate { attempt, members, spares: Arc::default() }));
    bench.must(Command::Commit(Commit { attempt, master_port: 1, ports: Vec::new() }));
    attempt
}

fn hear(samples: &Samples, bench: &Bench, node: &str, id: AttemptId, cpu_s: f64) {
    let usage = Some(Usage { cpu_s: Some(cpu_s), ..Usage::default() });
    let step = pb::StepUsage { step: 0, role: String::new(), usage };
    let steps = Some(pb::StepUsages { script: None, steps: vec![step] });
    let sample = Some(pb::UsageSample { usage, now: Some(CurrentUsage::default()), steps });
    let id = Some(pb::AttemptId { job: id.job.0, attempt: id.number, launch: 0 });
    samples.hear(&bench.state, &name(node), bench.state.now(), vec![pb::LaunchUsage { id, sample }]);
}

/// Gives how many commands that took.
fn log(samples: &Samples, bench: &mut Bench, command: Command) -> usize {
    let commands = totals::ahead_of(samples, &bench.state, vec![command]);
    commands.into_iter().map(|command| bench.must(command)).count()
}

fn stored_cpu_ms(bench: &Bench, id: AttemptId) -> Option<u64> {
    bench.job(id.job).attempt_numbered(id.number)?.usage.as_ref()?.total().cpu_ms
}

#[test]
fn totals_are_logged_when_a_node_falls_silent_and_when_it_reboots() {
    let (mut bench, samples) = (Bench::with_racks(&[2]), Samples::default());
    let id = start(&mut bench);
    hear(&samples, &bench, "r1t01", id, 1.5);
    hear(&samples, &bench, "r1t02", id, 100.0);
    assert_eq!(log(&samples, &mut bench, Command::MarkStarted(MarkStarted { attempt: id })), 1);
    assert_eq!(samples.live(&bench.state, id, bench.state.now()).seats.len(), 1);

    log(
        &samples,
        &mut bench,
        Command::SetLiveness(SetLiveness { node: name("r1t01"), liveness: Liveness::Suspect, last_lines: Vec::new() }),
    );
    assert_eq!(stored_cpu_ms(&bench, id), Some(1_500));
    hear(&samples, &bench, "r1t01", id, 4.0);
    log(&samples, &mut bench, Command::Register(Register { boot_id: "another".into(), ..tray("r1t01", "r1") }));
    assert!(bench.node("r1t01").holds.is_empty());
    assert_eq!(stored_cpu_ms(&bench, id), Some(4_000));
}

#[test]
fn memory_follows_the_jobs_that_run() {
    let (mut bench, samples) = (Bench::with_racks(&[1]), Samples::default());
    let mut jobs = Vec::new();
    for _ in 0..RESTING_HISTORIES + 5 {
        let attempt = start(&mut bench);
        hear(&samples, &bench, "r1t01", attempt, 1.0);
        samples.tick(&bench.state, bench.state.now());
        bench.must(Command::Stop(Stop { attempt, outcome: Outcome::Cancelled, failure: None, blamed: Vec::new() }));
        let nodes = vec![Freed { node: name("r1t01"), acted_on: u64::MAX, succeeded: false, launch: LaunchNumber(0) }];
        let release = Release { attempt, nodes, failure: None, exit_code: None, steps: None };
        log(&samples, &mut bench, Command::Release(release));
        assert_eq!(stored_cpu_ms(&bench, attempt), Some(1_000));
        jobs.push(attempt.job);
    }
    samples.tick(&bench.state, bench.state.now() + Span::secs(1));
    assert!(lock(&samples.attempts).is_empty());
    assert!(lock(&samples.histories).keys().eq(&jobs[5..]));
}

#[test]
fn a_stragglers_share_of_a_step_does_not_replace_the_whole() {
    let (mut bench, samples) = (Bench::with_racks(&[2]), Samples::default());
    let attempt = start_on(&mut bench, &["r1t01", "r1t02"]);
    hear(&samples, &bench, "r1t01", attempt, 1.0);
    hear(&samples, &bench, "r1t02", attempt, 2.0);
    let release = |node: &str| {
        let nodes = vec![Freed { node: name(node), acted_on: u64::MAX, succeeded: false, launch: LaunchNumber(0) }];
        Command::Release(Release { attempt, nodes, failure: None, exit_code: None, steps: None })
    };
    bench.must(Command::Stop(Stop { attempt, outcome: Outcome::Cancelled, failure: None, blamed: Vec::new() }));
    log(&samples, &mut bench, release("r1t01"));
    bench.must(Command::Settle(Settle { attempt }));
    samples.tick(&bench.state, bench.state.now() + Span::secs(1));
    log(&samples, &mut bench, release("r1t02"));

    let usage = bench.job(attempt.job).attempt().unwrap().usage.as_ref().unwrap();
    let steps = pb::StepUsages::decode(usage.steps.as_deref().unwrap()).unwrap().steps;
    assert_eq!((steps[0].usage.unwrap().cpu_s, usage.total().cpu_ms), (Some(3.0), Some(3_000)));
}
