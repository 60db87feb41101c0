//! A planner, a state, and made-up nodes.

use std::collections::{BTreeMap, BTreeSet};

use rackem_lifecycle::*;
use rackem_scheduler::{Admission, Application, Capacity, Forecast, Rejection};
use rackem_state::bench::*;
use rackem_state::*;

/// Nodes do at once what the state asks of them, unless they are silent or stuck.
pub struct Rig {
    pub bench: Bench,
    pub planner: Planner,
    /// Of the planner's last pass.
    pub forecast: Forecast,
    pub silent: BTreeSet<NodeName>,
    /// They answer, but never prepare and never stop.
    pub stuck: BTreeSet<NodeName>,
    /// Stuck nodes have done their own part of preparing.
    pub hangs_on_files: bool,
    /// The job's image makes progress there, so they have done their own part of preparing.
    pub pulling: BTreeSet<NodeName>,
    pub finished: BTreeSet<JobId>,
    /// Every task has succeeded there.
    pub done_on: BTreeSet<NodeName>,
    /// A task of each crashes on its first node, in every attempt.
    pub crashing: BTreeSet<JobId>,
    /// Every task crashes there.
    pub black_holes: BTreeSet<NodeName>,
    /// They say that they can take no work.
    pub faulty: BTreeSet<NodeName>,
    pub troubles: BTreeMap<NodeName, Vec<Trouble>>,
    pub repaired: BTreeMap<NodeName, Repaired>,
    pub activity: BTreeMap<NodeName, Activity>,
    /// A launch there reports those that came after its start.
    pub step_reports: BTreeMap<NodeName, Vec<StepReport>>,
    /// They cannot reach the witnesses.
    pub firewalled: BTreeSet<NodeName>,
    /// Jobs that cannot prepare on a node, and whose fault it says that is. With no job, all of them.
    pub refusals: BTreeMap<(NodeName, Option<JobId>), Blame>,
    pub refusal_words: &'static str,
    pub signs: BTreeMap<NodeName, String>,
    pub secrets: crate::group_checks::Secrets,
    /// Of every failure.
    pub exit_code: Option<u32>,
    /// Every task crashes there, in this way.
    pub crashes: BTreeMap<NodeName, Crash>,
}

#[derive(Clone, Copy)]
pub struct Crash {
    pub unix_ms: u64,
    pub exit_code: u32,
}

impl Rig {
    pub fn new(racks: &[u32]) -> Rig {
        let bench = Bench::with_racks(racks);
        let planner = Planner::new(bench.now);
        Rig {
            forecast: rackem_scheduler::Scheduler::rehearse(&bench.state, bench.now),
            bench,
            planner,
            silent: BTreeSet::new(),
            stuck: BTreeSet::new(),
            hangs_on_files: true,
            pulling: BTreeSet::new(),
            finished: BTreeSet::new(),
            done_on: BTreeSet::new(),
            crashing: BTreeSet::new(),
            black_holes: BTreeSet::new(),
            faulty: BTreeSet::new(),
            troubles: BTreeMap::new(),
            repaired: BTreeMap::new(),
            activity: BTreeMap::new(),
            step_reports: BTreeMap::new(),
            firewalled: BTreeSet::new(),
            refusals: BTreeMap::new(),
            refusal_words: "no such folder",
            signs: BTreeMap::new(),
            secrets: Default::default(),
            exit_code: None,
            crashes: BTreeMap::new(),
        }
    }

    pub fn report(&self, node: &Node) -> Report {
        let progress = |hold: &Hold| {
            let job = self.bench.job(hold.attempt.job);
            let (working, started) = (!self.stuck.contains(&node.name), job.commit_of(hold).is_some());
            let is_done = self.finished.contains(&job.id) || self.done_on.contains(&node.name);
            let succeeded = started && is_done && !job.spec.role(hold.role).sidecar;
            let gone = working && hold.stopped_at.is_some();
            let refusal = |job| self.refusals.get(&(node.name.clone(), job)).filter(|_| !started);
            let refused = refusal(None).or(refusal(Some(hold.attempt.job))).map(|blame| (*blame, self.refusal_words));
            let crashes = hold.rank == 0 && self.crashing.contains(&hold.attempt.job);
            let crash = self.crashes.get(&node.name);
            let has_crashed = started && (crashes || crash.is_some() || self.black_holes.contains(&node.name));
            let failure = refused.or(has_crashed.then_some((Blame::Job, "exited with 1")));
            let step_reports = self.step_reports.get(&node.name).into_iter().flatten().copied();
            let progress = Progress {
                step_reports: step_reports.filter(|one| started && Some(one.at) > job.commit_of(hold)).collect(),
                sandboxed: working || started || self.hangs_on_files || self.pulling.contains(&node.name),
                pulling: self.pulling.contains(&node.name),
                prepared: (working || started) && refused.is_none(),
                started,
                succeeded,
                gone,
                killed: hold.stopped_at.is_some(),
                sign: self.signs.get(&node.name).filter(|_| gone).cloned(),
                failure: failure.map(|(blame, message)| ReportedFailure {
                    blame,
                    is_fence: false,
                    unix_ms: crash.map_or(0, |crash| crash.unix_ms),
                    failure: Failure {
                        role: hold.role,
                        last_lines: crash.map(|_| "Traceback".into()).unwrap_or_default(),
                        exit_code: crash.map(|crash| crash.exit_code).or(self.exit_code),
                        ..Failure::of_node(&node.name, message)
                    },
                }),
                activity: self.activity.get(&node.name).cloned().unwrap_or_default(),
                ..Progress::default()
            };
            (hold.id(), self.secrets.shape(job, hold, &node.name, progress))
        };
        Report {
            drain: None,
            boot_id: node.boot_id.clone(),
            acted_on: self.bench.state.index(),
            inventory: node.inventory.clone(),
            fault: self.faulty.contains(&node.name).then(|| "Xid 79".into()),
            held: node.working_holds().map(progress).map(|(id, progress)| (id, progress.into())).collect(),
            troubles: self.troubles.get(&node.name).cloned().unwrap_or_default(),
            repaired: self.repaired.get(&node.name).cloned(),
            failing_checks: Vec::new(),
            rechecked: node.recheck.filter(|_| !self.stuck.contains(&node.name)).unwrap_or(0),
            witness: WitnessReport { port: Some(7403), reaches_panel: Some(!self.firewalled.contains(&node.name)) },
        }
    }

    /// Plans until nothing is left to do. No decision may be refused.
    pub fn settle(&mut self) {
        for plans in 0.. {
            for node in self.bench.state.nodes().filter(|node| !self.silent.contains(&node.name)) {
                self.planner.heard(&node.name, self.bench.now, Some(self.report(node)));
                self.planner.testify(&node.name, Testimony::new(self.bench.now, Span::MAX, self.bench.now));
            }
            let commands = self.planner.plan(&self.bench.state, self.bench.now);
            assert_eq!(self.planner.take_faults(), []);
            if let Some(forecast) = self.planner.take_forecast() {
                self.forecast = forecast;
            }
            if commands.is_empty() {
                return;
            }
            assert!(plans < 1_000, "the planner never rests: {commands:?}");
            let applied = self.bench.state.apply(self.bench.state.index() + 1, self.bench.now, commands.clone());
            assert!(applied.results.iter().all(Result::is_ok), "{commands:?} {:?}", applied.results);
        }
    }

    pub fn pass(&mut self, seconds: u64) {
        for _ in 0..seconds {
            self.bench.wait(Span::secs(1));
            self.settle();
        }
    }

    pub fn submit(&mut self, spec: JobSpec) -> JobId {
        let job = self.bench.submit(spec);
        self.settle();
        job
    }

    pub fn gang(&mut self, nodes: u32, segment: Option<u32>) -> JobId {
        self.submit(spec(shape(nodes, segment)))
    }

    pub fn finish(&mut self, job: JobId) {
        self.finished.insert(job);
        self.settle();
    }

    pub fn state(&self, job: JobId) -> JobState {
        self.bench.job(job).state
    }

    /// Such as `r1:16 r2:16`.
    pub fn blocks(&self, job: JobId) -> String {
        let members = &self.bench.job(job).attempt().expect("the job has started").members;
        let runs = members.chunk_by(|a, b| a.block == b.block).map(|run| format!("{}:{}", run[0].block, run.len()));
        runs.collect::<Vec<_>>().join(" ")
    }

    pub fn reason(&self, job: JobId) -> String {
        self.why(job).reason.unwrap()
    }

    pub fn why(&self, job: JobId) -> Why {
        why(&self.bench.state, self.bench.now, self.bench.job(job), &self.forecast)
    }

    pub fn node_reason(&self, node: &str) -> String {
        node_reason(&conditions(
            &self.bench.state,
            Capacity::default().follow(&self.bench.state),
            self.bench.node(node),
        ))
        .unwrap_or_default()
    }

    /// A hostlist in rank order.
    pub fn nodes(&self, job: JobId) -> String {
        let members = &self.bench.job(job).attempt().expect("the job has started").members;
        rackem_topology::hostlist::compress(members.iter().map(|member| &member.node))
    }

    /// For each member, the number of its launch.
    pub fn launches(&self, job: JobId) -> Vec<u32> {
        self.bench.job(job).attempt().expect("the job has started").members.iter().map(|one| one.launch.0).collect()
    }

    /// The nodes that it has now, or last had.
    pub fn size(&self, job: JobId) -> usize {
        self.bench.job(job).attempt().map_or(0, |attempt| attempt.members.iter().filter(|one| !one.vacant).count())
    }

    /// As `rackem submit` would have it, with these spares for each role.
    pub fn admit(&mut self, spec: JobSpec, spares: &[u32]) -> Result<JobId, String> {
        let (user, application) = (caller("ada", Role::User), Application::New { spares });
        let admitted = Admission::default().admit(&self.bench.state, &user, spec, application);
        Ok(self.submit(admitted.map_err(Rejection::into_message)?.spec))
    }

    pub fn timed(&mut self, nodes: u32, minutes: u64) -> JobId {
        self.submit(JobSpec { time_limit: Some(Span::minutes(minutes)), ..spec(shape(nodes, None)) })
    }

    pub fn silence(&mut self, hostlist: &str) {
        self.silent.extend(rackem_topology::hostlist::nodes(hostlist).unwrap());
    }

    /// The nodes' checks find one trouble.
    pub fn sicken(&mut self, hostlist: &str, fatal: bool) {
        let trouble = Trouble { check: "xid".into(), fatal, message: "Xid 79".into() };
        self.troubles.extend(names(hostlist).into_iter().map(|node| (node, vec![trouble.clone()])));
        self.pass(1);
    }

    /// The node carries out its repair order. Its troubles end unless the hook has a `failure`.
    pub fn repair(&mut self, node: &str, failure: Option<&str>) {
        let order = repair_order(self.bench.node(node)).expect("it has been told to repair itself").number;
        self.repaired.insert(name(node), Repaired { order, failure: failure.map(Into::into) });
        self.troubles.retain(|sick, _| *sick != name(node) || failure.is_some());
        self.pass(1);
    }

    /// The tasks on these nodes crash once, at the same time.
    pub fn crash(&mut self, hostlist: &str) {
        let nodes = names(hostlist);
        self.bench.wait(Span::secs(1));
        self.black_holes.extend(nodes.clone());
        for node in nodes.iter().filter_map(|name| self.bench.state.node(name)) {
            self.planner.heard(&node.name, self.bench.now, Some(self.report(node)));
        }
        self.black_holes.retain(|node| !nodes.contains(node));
        let commands = self.planner.plan(&self.bench.state, self.bench.now);
        self.bench.state.apply(self.bench.state.index() + 1, self.bench.now, commands);
        self.settle();
    }

    /// How each attempt has ended.
    pub fn outcomes(&self, job: JobId) -> Vec<Outcome> {
        self.bench.job(job).attempts.iter().filter_map(|attempt| Some(attempt.stopped.as_ref()?.outcome)).collect()
    }

    pub fn count(&self, liveness: Liveness) -> usize {
        self.bench.state.nodes().filter(|node| node.liveness == liveness).count()
    }
}

pub fn with_gpus(gpus: u32, shape: Shape) -> JobSpec {
    spec(Shape { ask: Ask { gpus: Some(gpus), ..Ask::default() }, ..shape })
}

pub fn names(hostlist: &str) -> Vec<NodeName> {
    rackem_topology::hostlist::nodes(hostlist).unwrap()
}

impl Rig {
    /// With the teams `a`, `b` and `c` at equal shares, and these further lines under `[policy]`.
    pub fn shared(racks: &[u32], policy: &str) -> Rig {
        let mut rig = Rig::new(racks);
        rig.configure(&format!("[policy]\n{policy}\n[budgets.a]\n[budgets.b]\n[budgets.c]"));
        rig
    }

    pub fn configure(&mut self, config: &str) {
        let action = command::Action::Configure(Config::parse(config.as_bytes()).unwrap());
        self.bench.call(caller("operator", Role::Operator), action).unwrap();
        self.settle();
    }

    pub fn lease(&mut self, account: &str, nodes: u32, minutes: u64) -> JobId {
        self.submit(leased(account, shape(nodes, None), minutes))
    }

    pub fn pass_minutes(&mut self, minutes: u64) {
        for _ in 0..minutes {
            self.bench.wait(Span::minutes(1));
            self.settle();
        }
    }

    /// The jobs that have been preempted, each once for every time.
    pub fn victims(&self) -> Vec<JobId> {
        let attempts = self.bench.state.jobs().flat_map(|job| job.attempts.iter().map(|attempt| (job.id, attempt)));
        let is_preempted =
            |attempt: &Attempt| attempt.stopped.as_ref().is_some_and(|stopped| stopped.outcome == Outcome::Preempted);
        attempts.filter(|(_, attempt)| is_preempted(attempt)).map(|(job, _)| job).collect()
    }
}

pub fn leased(account: &str, shape: Shape, minutes: u64) -> JobSpec {
    JobSpec { account: Some(account.into()), min_runtime: Some(Span::minutes(minutes)), ..spec(shape) }
}

pub fn restarting(restart: Restart, spec: JobSpec) -> JobSpec {
    JobSpec { recovery: Recovery { restart, running_spares: 0 }, ..spec }
}

pub fn resizing(resize: Option<Resize>, most: u32, spec: JobSpec) -> JobSpec {
    JobSpec { resize, shape: Shape { most: Some(most), ..spec.shape.clone() }, ..spec }
}

pub fn no_gpus(nodes: u32) -> Shape {
    with_gpus(0, shape(nodes, None)).shape
}

/// The roles at these places share a block.
pub fn in_one_block(roles: &[u32], mut spec: JobSpec) -> JobSpec {
    let group = RoleGroup { roles: roles.iter().copied().map(RoleId).collect() };
    spec.shape.roles.iter_mut().for_each(|own| std::sync::Arc::make_mut(own).same_block.push(group.clone()));
    spec
}
