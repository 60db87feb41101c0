//! The real state and planner with no processes around them. Nodes do at once what they are asked.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rackem_lifecycle::{Planner, Progress, Report};
use rackem_state::bench::{Bench, caller, found, shape, spec, submit, tray};
use rackem_state::command::Call;
use rackem_state::{Command, Config, Hold, JobId, JobSpec, Node, RequestKey, Role, Span, State};

use crate::jobs::{Job, TRAYS, node_name};

pub const TEAMS: usize = 20;
/// A team that has used nothing, and so may preempt.
pub const OWED: &str = "owed";
/// One whose share is so large that no other may preempt it.
const MODEST: &str = "modest";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Policy {
    Queue,
    Budgets,
}

pub struct Model {
    pub bench: Bench,
    policy: Policy,
    planner: Planner,
    /// As the nodes last saw it.
    seen: State,
    submitted: usize,
    pub finished: BTreeSet<JobId>,
    pub preemptions: usize,
    /// In `plan` and `apply`.
    pub busy: Duration,
}

impl Model {
    /// Every node is taken. With budgets, a third of the jobs are past their leases.
    pub fn new(racks: u32, policy: Policy) -> Result<Model> {
        let teams = (0..TEAMS).map(|team| (format!("t{team}"), 1));
        let teams = teams.chain([(MODEST.into(), 1_000), (OWED.into(), 100_000)]).filter(|_| policy == Policy::Budgets);
        let budgets = teams.map(|(team, share)| format!("budgets.{team}.share = {share}\n"));
        let config = Config::parse(String::from_iter(budgets).as_bytes())?;
        let mut bench = Bench::founded(rackem_state::command::Found { config, ..found() });
        for (rack, slot) in (1..=racks).flat_map(|rack| (1..=TRAYS).map(move |slot| (rack, slot))) {
            bench.must(Command::Register(tray(&node_name(rack, slot), &format!("r{rack}"))));
        }
        let mut model = Model::of(bench, policy);
        let mut asked = 0;
        while asked < racks * TRAYS {
            let mut spec = model.next_spec();
            if policy == Policy::Budgets && model.submitted.is_multiple_of(3) {
                spec.min_runtime = Some(Span::minutes(5));
                spec.account = if model.submitted.is_multiple_of(2) { Some(MODEST.into()) } else { spec.account };
            }
            asked += spec.shape.nodes;
            model.submit(spec)?;
        }
        model.settle()?;
        // Single nodes take what the gangs have left.
        for _ in 0..model.bench.state.nodes().filter(|node| node.holds.is_empty()).count() {
            let spec = JobSpec { shape: shape(1, None), ..model.next_spec() };
            model.submit(spec)?;
        }
        model.settle()?;
        model.wait(Span::minutes(20));
        model.settle()?;
        Ok(model)
    }

    pub fn of(bench: Bench, policy: Policy) -> Model {
        Model {
            policy,
            planner: Planner::new(bench.now),
            seen: State::default(),
            submitted: bench.state.last_job().0 as usize,
            bench,
            finished: BTreeSet::new(),
            preemptions: 0,
            busy: Duration::ZERO,
        }
    }

    pub fn next_spec(&self) -> JobSpec {
        let job = Job::mixed(self.submitted);
        JobSpec {
            account: (self.policy == Policy::Budgets).then(|| format!("t{}", self.submitted % TEAMS)),
            time_limit: Some(Span::minutes(job.minutes.into())),
            ..spec(shape(job.nodes, job.segment()))
        }
    }

    /// With a request key, as the SDKs do.
    pub fn submit(&mut self, spec: JobSpec) -> Result<()> {
        self.submitted += 1;
        let user = format!("user{}", self.submitted % 150);
        let request = Some(RequestKey::new(&user, &self.submitted.to_string(), b""));
        let call = Call { caller: caller(&user, Role::Operator), request, action: submit(spec) };
        self.apply(vec![Command::Call(call)])
    }

    /// Submits, and does not plan.
    pub fn queue(&mut self, jobs: usize) -> Result<()> {
        (0..jobs).try_for_each(|_| self.submit(self.next_spec()))
    }

    pub fn apply(&mut self, commands: Vec<Command>) -> Result<()> {
        self.preemptions += commands.iter().filter(|command| matches!(command, Command::Preempt(_))).count();
        let (start, state) = (Instant::now(), &mut self.bench.state);
        let applied = state.apply(state.index() + 1, self.bench.now, commands);
        self.busy += start.elapsed();
        applied.results.into_iter().try_for_each(|result| Ok(_ = result?))
    }

    /// Each node sends a heartbeat as each second ends.
    pub fn wait(&mut self, span: Span) {
        let before = self.bench.now;
        self.bench.wait(span);
        if before.0 / 1_000 != self.bench.now.0 / 1_000 {
            self.bench.state.nodes().for_each(|node| self.planner.heard(&node.name, self.bench.now, None));
        }
    }

    fn report(&self, node: &Node) -> Report {
        let progress = |hold: &Hold| {
            let attempt = self.bench.job(hold.attempt.job).attempt_numbered(hold.attempt.number);
            let started = attempt.is_some_and(|attempt| attempt.committed_at.is_some());
            let succeeded = started && self.finished.contains(&hold.attempt.job);
            let gone = succeeded || hold.stopped_at.is_some();
            (hold.id(), Progress { sandboxed: true, prepared: true, started, succeeded, gone, ..Progress::default() })
        };
        Report {
            drain: None,
            failing_checks: Vec::new(),
            rechecked: 0,
            witness: Default::default(),
            boot_id: node.boot_id.clone(),
            acted_on: self.bench.state.index(),
            inventory: node.inventory.clone(),
            fault: None,
            held: node.working_holds().map(progress).map(|(id, progress)| (id, progress.into())).collect(),
            troubles: Vec::new(),
            repaired: None,
        }
    }

    /// The nodes that have news send it. `also` is a job whose nodes have.
    pub fn hear(&mut self, also: Option<JobId>) {
        let state = self.bench.state.clone();
        let mut nodes = BTreeSet::from_iter(state.nodes_changed_since(&self.seen));
        for job in state.jobs_changed_since(&self.seen).into_iter().chain(also).filter_map(|id| state.job(id)) {
            let members = job.live_attempt().into_iter().flat_map(|(_, attempt)| attempt.members.iter());
            nodes.extend(members.map(|member| member.node.clone()));
        }
        for node in nodes.iter().filter_map(|name| state.node(name)) {
            self.planner.heard(&node.name, self.bench.now, Some(self.report(node)));
        }
        self.seen = state;
    }

    /// Plans once, and applies the plan. Gives whether there was anything in it.
    pub fn step(&mut self) -> Result<bool> {
        self.hear(None);
        let start = Instant::now();
        let commands = self.planner.plan(&self.bench.state, self.bench.now);
        self.busy += start.elapsed();
        ensure!(self.planner.take_faults().is_empty(), "the scheduler has a bug");
        let has_work = !commands.is_empty();
        if has_work {
            self.apply(commands)?;
        }
        Ok(has_work)
    }

    pub fn settle(&mut self) -> Result<()> {
        for steps in 0.. {
            ensure!(steps < 100_000, "the planner never rests");
            if !self.step()? {
                break;
            }
        }
        Ok(())
    }
}
