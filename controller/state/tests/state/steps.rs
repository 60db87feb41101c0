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
            role: Default::default(),
            launch: Default::default(),
            extra: Default::default(),
            vacant: Default::default(),
            ports: Default::default(),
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
    bench.must(Command::Commit(Commit { attempt, master_port: 1, ports: Default::default() }));
    assert_eq!(bench.job(job).state, JobState::Preparing);
    bench.must(Command::MarkStarted(MarkStarted { attempt }));
    attempt
}

pub fn release(attempt: AttemptId, node: &str, acted_on: u64, succeeded: bool) -> Command {
    let nodes = vec![Freed { node: name(node), acted_on, succeeded, launch: Default::default() }];
    Command::Release(Release { attempt, nodes, failure: None, exit_code: None, steps: None })
}

pub fn set(node: &str, liveness: Liveness) -> Command {
    Command::SetLiveness(SetLiveness { node: name(node), liveness, last_lines: Vec::new() })
}

/// One rack, on a cluster of this feature level.
pub fn rack_at_level(trays: u32, feature_level: u32) -> Bench {
    let mut founding = found();
    founding.cluster.feature_level = feature_level;
    let mut bench = Bench::founded(founding);
    for slot in 1..=trays {
        bench.must(Command::Register(tray(&format!("r1t{slot:02}"), "r1")));
    }
    bench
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

/// Starts a waiting job of one node on the first that has room.
pub fn launch(bench: &mut Bench, job: JobId) {
    let (attempt, ask) = (bench.job(job).next_attempt(), bench.job(job).spec.shape.ask);
    let node = bench.state.nodes().find(|node| node.free().covers(&ask.on(&node.inventory.total()))).unwrap().clone();
    let channel = bench.state.free_channels(&node.domain(), 2_048).next().unwrap();
    bench.must(allocation(bench, job, &[node.name.as_str()], channel.0));
    bench.must(Command::Commit(Commit { attempt, master_port: 1, ports: Default::default() }));
    bench.must(Command::MarkStarted(MarkStarted { attempt }));
}

/// Ends the attempt of a job of one node. One that has been told to stop keeps the outcome that it has.
pub fn conclude(bench: &mut Bench, job: JobId, outcome: Outcome) {
    let (attempt, node) = bench.job(job).live_attempt().map(|(id, it)| (id, it.members[0].node.clone())).unwrap();
    let _ = bench.apply(Command::Stop(Stop { attempt, outcome, failure: None, blamed: Vec::new() }));
    bench.must(release(attempt, node.as_str(), u64::MAX, false));
}

pub fn update(bench: &mut Bench, update: Update) -> Result<Reply, Refusal> {
    bench.call(caller("owner", Role::User), Action::Update(update))
}

/// An update of the job or array that changes nothing yet.
pub fn patch(job: JobId) -> Update {
    Update { job, whole_array: true, ..Update::default() }
}

pub fn control_array(bench: &mut Bench, job: JobId, action: JobAction) -> Result<Reply, Refusal> {
    bench.call(caller("owner", Role::User), Action::ControlArray(ControlJob { job, action }))
}

pub fn queued(bench: &Bench) -> Vec<u64> {
    bench.state.queue().map(|job| job.id.0).collect()
}
