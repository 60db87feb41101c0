//! One look at what has changed: the nodes, the attempts, and last the queue.

use std::collections::{BTreeMap, BTreeSet};

use rackem_scheduler::{Forecast, Panic, Scheduler};
use rackem_state::{Command, NodeName, Refusal, Span, State, Time};

use crate::adoption;
use crate::blame::Casualties;
use crate::fencing::{Fencing, Testimony};
use crate::gangs::{Gangs, View};
use crate::investigations::Investigations;
use crate::liveness::Watch;
use crate::repairs::Repairs;
use crate::report::Report;
use crate::training::Recorder;

/// A bug in the scheduler, which the planner has outlived.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum SchedulerFault {
    Panic(Panic),
    /// `apply` would not take a decision, so it was left out of the plan.
    Refused(Refusal),
}

/// Call [`Planner::plan`] after any other call, after the state changes, and at [`Planner::next_wake`].
pub struct Planner {
    /// The state at the last plan. The work of a plan follows what has changed since.
    seen: State,
    scheduler: Scheduler,
    /// The scheduler has made a pass since its forecast was last taken.
    has_new_forecast: bool,
    faults: Vec<SchedulerFault>,
    watch: Watch,
    fencing: Fencing,
    casualties: Casualties,
    gangs: Gangs,
    repairs: Repairs,
    training: Recorder,
    investigations: Investigations,
    reports: BTreeMap<NodeName, Report>,
    reported: BTreeSet<NodeName>,
}

impl Planner {
    /// Every node's clock starts at `now`.
    pub fn new(now: Time) -> Planner {
        Planner {
            seen: State::default(),
            scheduler: Scheduler::default(),
            has_new_forecast: false,
            faults: Vec::new(),
            watch: Watch::new(now),
            fencing: Fencing::default(),
            casualties: Casualties::default(),
            gangs: Gangs::default(),
            repairs: Repairs::default(),
            training: Recorder::default(),
            investigations: Investigations::default(),
            reports: BTreeMap::new(),
            reported: BTreeSet::new(),
        }
    }

    /// The node has sent a report; `None` is one that repeats its last.
    pub fn heard(&mut self, node: &NodeName, at: Time, report: Option<Report>) {
        self.watch.heard(node, at);
        if report.is_some() || self.seen.node(node).is_none() {
            self.reported.insert(node.clone());
        }
        self.reports.extend(report.map(|report| (node.clone(), report)));
    }

    /// What the node's last report says of it as a witness.
    pub fn testify(&mut self, node: &NodeName, testimony: Testimony) {
        self.fencing.testify(node, testimony);
    }

    /// The node's stream has closed.
    pub fn detached(&mut self, node: &NodeName) {
        self.watch.detached(node);
    }

    /// The leader itself was not listening for this long, which says nothing about the nodes.
    pub fn excuse(&mut self, pause: Span, now: Time) {
        self.watch.excuse(pause, now);
        self.fencing.forget_times();
    }

    /// Some of the last plan may not have taken effect, so the next one looks at everything.
    pub fn doubt(&mut self) {
        // Any of them may have been removed, which no comparison would then show.
        self.reported.extend(self.seen.nodes().map(|node| node.name.clone()));
        self.seen = State::default();
        self.reported.extend(self.reports.keys().cloned());
    }

    /// The commands to log next, in order.
    pub fn plan(&mut self, state: &State, now: Time) -> Vec<Command> {
        let mut jobs = state.gangs_changed_since(&self.seen);
        let changed_nodes = state.nodes_changed_since(&self.seen);
        let queue_may_move = !jobs.is_empty()
            || !changed_nodes.is_empty()
            || self.investigations.are_due(state, now)
            || self.scheduler.next_wake().is_some_and(|wake| wake <= now)
            || !state.bookings().eq(self.seen.bookings())
            || !state.is_arranged_like(&self.seen);
        if state.config() != self.seen.config() {
            jobs.retain(|id| id.is_test());
            jobs.extend(state.jobs().filter(|job| job.state.has_nodes() || job.not_before.is_some()).map(|job| job.id));
        }
        self.seen = state.clone();
        let mut nodes = std::mem::take(&mut self.reported);
        nodes.extend(changed_nodes);

        let mut commands = self.watch.plan(state, &self.reports, &nodes, now);
        commands.extend(adoption::plan(state, &self.reports, &nodes));
        let capacity = self.scheduler.capacity();
        let view = View { state, reports: &self.reports, watch: &self.watch, capacity, now };
        commands.extend(self.fencing.plan(view, &nodes));
        commands.extend(self.repairs.plan(view, &nodes, &commands));
        // Ahead of the release, which books a refund by the last checkpoint.
        commands.extend(self.training.plan(view, &jobs, &nodes));
        commands.extend(self.gangs.plan(view, &jobs, &nodes));
        if !queue_may_move && commands.is_empty() {
            return self.fencing.appoint(state, &self.reports, &nodes).into_iter().collect();
        }
        // Planning on top of this entry's other commands lets it release a node and reuse it at once.
        let mut after = state.clone();
        after.apply(state.index() + 1, now, commands.iter().cloned());
        // A job may lose its last node in this very entry, and must be held before it is given others.
        jobs.extend(after.jobs_changed_since(state));
        jobs.retain(|id| !id.is_test());
        jobs.sort_unstable();
        jobs.dedup();
        let verdicts = self.casualties.plan(&after, &jobs, now);
        if !verdicts.is_empty() {
            after.apply(state.index() + 1, now, verdicts.iter().cloned());
            commands.extend(verdicts);
        }
        // Before any start, which would otherwise go without a permit.
        if let Some(appointment) = self.fencing.appoint(&after, &self.reports, &nodes) {
            after.apply(state.index() + 1, now, [appointment.clone()]);
            commands.push(appointment);
        }
        // Before the queue, which would take the trays that are to be tested.
        if Investigations::are_in_use(&after) {
            let forecast = self.scheduler.forecast();
            commands.extend(self.investigations.plan(state, &mut after, forecast.as_ref(), now));
        }
        // A stop that has gone stale backs off no node, and a claim must not be given up for nothing.
        if !commands.iter().any(|command| matches!(command, Command::Stop(stop) if !stop.blamed.is_empty())) {
            commands.extend(self.schedule(&after, now));
        }
        commands
    }

    fn schedule(&mut self, state: &State, now: Time) -> Vec<Command> {
        self.has_new_forecast = true;
        match self.scheduler.plan_guarded(state, now) {
            Ok(decisions) => {
                self.faults.extend(decisions.refused.into_iter().map(SchedulerFault::Refused));
                decisions.commands
            }
            Err(panic) => {
                self.faults.push(SchedulerFault::Panic(panic));
                Vec::new()
            }
        }
    }

    /// The scheduler's forecast, if it has made a pass since this was last asked.
    pub fn take_forecast(&mut self) -> Option<Forecast> {
        std::mem::take(&mut self.has_new_forecast).then(|| self.scheduler.forecast())?
    }

    /// Those since this was last asked.
    pub fn take_faults(&mut self) -> Vec<SchedulerFault> {
        std::mem::take(&mut self.faults)
    }

    /// When something may fall due with no other event.
    pub fn next_wake(&self) -> Time {
        [self.fencing.next_wake(), self.gangs.next_wake(), self.repairs.next_wake(), self.scheduler.next_wake()]
            .into_iter()
            .chain([self.training.next_wake()])
            .flatten()
            .chain(Investigations::are_in_use(&self.seen).then(|| self.investigations.next_wake()))
            .fold(self.watch.next_wake(), Time::min)
    }
}
