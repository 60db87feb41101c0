//! The log of a cluster whose jobs have roles, slices and sizes, with every step that a slice can take.

use std::collections::BTreeSet;

use rackem_lifecycle::{Planner, Progress, Report};
use rackem_state::bench::*;
use rackem_state::command::*;
use rackem_state::*;

use crate::Log;

struct Run {
    state: State,
    now: Time,
    log: Log,
    planner: Planner,
    /// Nothing there ever ends.
    stuck: BTreeSet<NodeName>,
    /// The tasks there have succeeded.
    done: BTreeSet<NodeName>,
}

impl Run {
    fn report(&self, node: &Node) -> Report {
        let progress = |hold: &Hold| {
            let started = self.state.job(hold.attempt.job).is_some_and(|job| job.commit_of(hold).is_some());
            let (killed, succeeded) = (hold.stopped_at.is_some(), started && self.done.contains(&node.name));
            let gone = killed && !self.stuck.contains(&node.name);
            let (master_port, segment_port) = (20_000 + hold.launch.0, 21_000 + hold.launch.0);
            let own = Progress { prepared: true, started, succeeded, killed, gone, ..Progress::default() };
            (hold.id(), Box::new(Progress { master_port, segment_port, ..own }))
        };
        Report {
            drain: None,
            boot_id: node.boot_id.clone(),
            acted_on: self.state.index(),
            inventory: node.inventory.clone(),
            fault: None,
            held: node.working_holds().map(progress).collect(),
            troubles: Vec::new(),
            repaired: None,
            failing_checks: Vec::new(),
            rechecked: 0,
            witness: Default::default(),
        }
    }

    /// Logs these, and then all that the planner makes of them.
    fn log(&mut self, mut commands: Vec<Command>) {
        loop {
            let results = self.state.apply(self.log.len() as u64 + 1, self.now, commands.clone()).results;
            assert!(results.iter().all(Result::is_ok), "{results:?}");
            self.log.push((self.now, commands));
            for node in self.state.nodes() {
                self.planner.heard(&node.name, self.now, Some(self.report(node)));
            }
            commands = self.planner.plan(&self.state, self.now);
            if commands.is_empty() {
                return;
            }
        }
    }

    fn call(&mut self, action: Action) {
        self.now = self.now + Span::minutes(2);
        self.log(vec![Command::Call(Call { caller: caller("operator", Role::Operator), request: None, action })]);
    }

    fn submit(&mut self, spec: JobSpec) -> JobId {
        self.call(submit(JobSpec { account: Some("a".into()), ..spec }));
        self.state.last_job()
    }

    fn cancel(&mut self, job: JobId) {
        self.call(Action::ControlJob(ControlJob { job, action: JobAction::Cancel }));
    }

    fn node_of(&self, job: JobId, member: usize) -> NodeName {
        self.state.job(job).unwrap().attempt().unwrap().members[member].node.clone()
    }

    fn drain(&mut self, node: NodeName) {
        let drain = |action| ControlNodes { nodes: vec![node.clone()], action, reason: String::new() };
        self.call(Action::ControlNodes(drain(NodeAction::DrainNow)));
        self.call(Action::ControlNodes(drain(NodeAction::Resume)));
    }
}

pub fn log() -> Log {
    let (now, config) = (Time(1_000_000), Config::parse(b"[budgets.a]").unwrap());
    let (stuck, done) = Default::default();
    let mut run = Run { state: State::default(), now, log: Log::new(), planner: Planner::new(now), stuck, done };
    let trays = (1..=8).map(|slot| Command::Register(tray(&format!("r1t{slot:02}"), "r1")));
    run.log([Command::Found(Found { config, ..found() })].into_iter().chain(trays).collect());

    let rider = Shape { ask: Ask { gpus: Some(0), ..Ask::default() }, rides: true, ..shape(1, None) };
    let mut roles = spec_of_roles(&[("train", shape(4, Some(2)).with_spares(1)), ("store", rider)]);
    (roles.roles[0].recovery.restart, roles.roles[1].sidecar) = (Restart::Segment, true);
    roles.retry = Retry { on_exit: "3".parse().unwrap(), never_on_exit: "4-5".parse().unwrap(), ..Retry::default() };
    let job = run.submit(roles);
    run.drain(run.node_of(job, 0));
    run.cancel(job);

    let job = run
        .submit(JobSpec { recovery: Recovery { restart: Restart::Node, running_spares: 1 }, ..spec(shape(4, None)) });
    let victim = run.submit(JobSpec { min_runtime: Some(Span::ZERO), ..spec(shape(4, None)) });
    run.stuck.insert(run.node_of(job, 1));
    run.drain(run.node_of(job, 1));
    run.stuck.clear();
    [job, victim].into_iter().for_each(|job| run.cancel(job));

    for resize in [Resize::Live, Resize::Restart] {
        let job = run.submit(JobSpec { resize: Some(resize), ..spec(Shape { most: Some(8), ..shape(2, Some(2)) }) });
        let other = run.submit(spec(shape(4, None)));
        run.cancel(other);
        run.done.insert(run.node_of(job, 0));
        run.log(Vec::new());
        run.done.clear();
        run.cancel(job);
    }

    let job = run.submit(spec(shape(2, None)));
    run.log(crate::last_lines::lose_first_node(&run.state, job));
    let steps = run.log.iter().flat_map(|(_, commands)| commands).filter_map(|command| match command {
        Command::ChangeSlice(change) => format!("{:?}", change.step).split('(').next().map(String::from),
        _ => None,
    });
    assert_eq!(
        Vec::from_iter(BTreeSet::from_iter(steps)),
        ["Allocate", "Claim", "Commit", "MarkStarted", "Settle", "Stop"]
    );
    run.log
}
