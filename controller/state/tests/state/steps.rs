//! The commands that a planner would give, made by hand.

use std::sync::Arc;

use rackem_state::bench::*;
use rackem_state::command::*;
use rackem_state::*;

pub fn allocation(bench: &Bench, job: JobId, nodes: &[&str], channel: u32) -> Command {
    let shape = &bench.job(job).spec.shape;
    let members = nodes.iter().enumerate().map(|(rank, node)| {
        let node = bench.node(node);
        let total = node.inventory.total();
        let need = shape.ask.on(&total);
        Member {
            node: node.name.clone(),
            block: node.block.clone(),
            segment: shape.segment_of(rank),
            resources: node.free().take(&need).or(total.take(&need)).unwrap(),
            channel: ChannelId(channel),
            isolated: true,
        }
    });
    Command::Allocate(Allocate {
        attempt: bench.job(job).next_attempt(),
        members: Arc::new(members.collect()),
        spares: Arc::default(),
    })
}

pub fn start(bench: &mut Bench, spec: JobSpec, nodes: &[&str], channel: u32) -> AttemptId {
    let job = bench.submit(spec);
    let attempt = bench.job(job).next_attempt();
    bench.must(allocation(bench, job, nodes, channel));
    bench.must(Command::Commit(Commit { attempt, master_port: 1 }));
    assert_eq!(bench.job(job).state, JobState::Preparing);
    bench.must(Command::MarkStarted(MarkStarted { attempt }));
    attempt
}

pub fn release(attempt: AttemptId, node: &str, acted_on: u64, succeeded: bool) -> Command {
    let nodes = vec![Freed { node: name(node), acted_on, succeeded }];
    Command::Release(Release { attempt, nodes, failure: None, exit_code: None })
}

pub fn set(node: &str, liveness: Liveness) -> Command {
    Command::SetLiveness(SetLiveness { node: name(node), liveness })
}

pub fn one_gpu() -> JobSpec {
    spec(Shape { ask: Ask { gpus: Some(1), ..Ask::default() }, ..shape(1, None) })
}

pub fn configure(bench: &mut Bench, toml: &str) {
    let config = Config::parse(toml.as_bytes()).unwrap();
    bench.call(caller("operator", Role::Operator), Action::Configure(config)).unwrap();
}

/// As a snapshot would have it.
pub fn rebuilt(state: &State) -> State {
    let mut copy = State::default();
    state.parts().for_each(|part| copy.restore(part));
    copy
}
