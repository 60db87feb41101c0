//! Each attempt with its tasks and its job's calls, and what may have stopped it at a given moment.

use std::collections::BTreeMap;

use super::outages::{Span, heard_by, parts, unheard_since, was_harmed, was_outage, was_silenced};
use super::permits::cause_of_freeze;
use super::{Excuse, RESTORED};
use crate::History;
use crate::history::{Answer, Call, Fault, Harm, Micros, Op, Plan, SECOND, Task, View};
use crate::roles::Resize;

/// The longest that a daemon takes to find a fatal trouble.
const DETECTION: Micros = 5 * SECOND;

pub struct Attempt<'a> {
    pub history: &'a History,
    pub job: u64,
    pub number: u32,
    pub plan: &'a Plan,
    /// In rank order. The tasks' word, or with no task the controllers'. With roles or slices, all that it ever had.
    pub nodes: Vec<String>,
    pub tasks: Vec<&'a Task>,
    pub calls: Vec<&'a Call>,
}

/// By job and number.
pub fn all(history: &History) -> BTreeMap<(u64, u32), Attempt<'_>> {
    let (calls, mut attempts) = (history.calls_by_plan(), BTreeMap::new());
    let new = |job, number, plan: usize, nodes: &[String]| Attempt {
        history,
        job,
        number,
        plan: &history.plans[plan],
        nodes: nodes.to_vec(),
        tasks: Vec::new(),
        calls: calls[plan].clone(),
    };
    for task in &history.tasks {
        let attempt = attempts.entry((task.job, task.attempt));
        attempt.or_insert_with(|| new(task.job, task.attempt, task.plan, &task.gang)).tasks.push(task);
    }
    // P2 objects to a job that nobody submitted.
    for placed in history.placements.iter().filter(|placed| placed.plan < history.plans.len()) {
        let attempt = attempts.entry((placed.job, placed.attempt));
        attempt.or_insert_with(|| new(placed.job, placed.attempt, placed.plan, &placed.nodes));
    }
    for attempt in attempts.values_mut().filter(|attempt| !attempt.plan.roles.is_empty()) {
        let id = (attempt.job, attempt.number);
        let seen = attempt.tasks.clone().into_iter().map(|task| &task.gang);
        let placed = history.placements.iter().filter(|one| (one.job, one.attempt) == id).map(|one| &one.nodes);
        let granted = history.grants.iter().filter(|one| (one.job, one.attempt) == id).map(|one| &one.nodes);
        seen.chain(placed).chain(granted).for_each(|nodes| attempt.add_nodes(nodes));
    }
    attempts
}

/// Those of one job, in order.
pub fn of<'a>(attempts: &'a BTreeMap<(u64, u32), Attempt<'a>>, job: u64) -> Vec<&'a Attempt<'a>> {
    attempts.range((job, 0)..=(job, u32::MAX)).map(|(_, attempt)| attempt).collect()
}

impl std::fmt::Display for Attempt<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "job {} attempt {}", self.job, self.number)
    }
}

impl Attempt<'_> {
    pub fn began(&self) -> Option<Micros> {
        self.tasks.iter().map(|task| task.began).min()
    }

    pub fn last_seen(&self) -> Option<Micros> {
        self.tasks.iter().map(|task| task.last_seen).max()
    }

    pub fn add_nodes(&mut self, nodes: &[String]) {
        for node in nodes {
            if !self.nodes.contains(node) {
                self.nodes.push(node.clone());
            }
        }
    }

    /// How many nodes the role began with.
    pub fn size_of(&self, index: u32) -> u32 {
        let role = self.plan.role(index);
        let may_be_larger = role.most.is_some() && self.plan.resize != Some(Resize::Live);
        let seen = self.tasks.iter().find(|task| may_be_larger && task.role == index);
        seen.map_or(role.nodes, |task| task.gang.len() as u32)
    }

    /// For each rank that the role began with, its tasks, oldest first.
    fn ranks_of(&self, role: u32) -> impl Iterator<Item = Vec<&Task>> {
        let at = move |rank| self.tasks.iter().copied().filter(move |task| (task.role, task.rank) == (role, rank));
        (0..self.size_of(role)).map(move |rank| at(rank).collect())
    }

    /// When each rank of each role had begun a task.
    pub fn started(&self) -> Option<Micros> {
        let mut ranks = self.plan.all_roles().flat_map(|(role, _)| self.ranks_of(role));
        ranks.try_fold(0, |latest, tasks| Some(tasks.iter().map(|task| task.began).min()?.max(latest)))
    }

    pub fn is_whole(&self) -> bool {
        self.started().is_some()
    }

    /// Whether it may be shown completed by then.
    pub fn has_done_its_work(&self, by: Micros) -> bool {
        self.plan.all_roles().filter(|(_, role)| !role.sidecar).all(|(index, role)| {
            let ranks = Vec::from_iter(self.ranks_of(index));
            ranks.chunks(role.segment.unwrap_or(u32::MAX) as usize).all(|segment| {
                let is_done = |tasks: &[&Task]| tasks.iter().any(|task| task.exit == Some(0) && task.last_seen <= by);
                let missing = Vec::from_iter(segment.iter().filter(|tasks| !is_done(tasks)));
                missing.len() <= role.running_spares as usize && missing.iter().all(|tasks| self.was_taken(tasks, by))
            })
        })
    }

    /// Whether a fault may have taken the rank that had these tasks.
    fn was_taken(&self, tasks: &[&Task], by: Micros) -> bool {
        let Some(last) = tasks.iter().rfind(|task| task.began <= by) else { return false };
        let node = std::slice::from_ref(&last.node);
        let span = (last.began, heard_by(self.history, node, last.last_seen));
        let was_restored = self.history.restore().is_some_and(|restore| (last.began..=by).contains(&restore.begin));
        was_harmed(self.history, node, span) || self.was_fenced(span) || was_restored
    }

    /// When the last task that it waits for succeeded, if they all have. It must then complete.
    pub fn succeeded(&self) -> Option<Micros> {
        let roles = self.plan.all_roles().filter(|(_, role)| !role.sidecar);
        let success = |tasks: Vec<&Task>| tasks.last().filter(|task| task.exit == Some(0)).map(|task| task.last_seen);
        let mut ranks = roles.flat_map(|(role, _)| self.ranks_of(role));
        let core = ranks.try_fold(0, |latest, tasks| Some(success(tasks)?.max(latest)))?;
        let mut extras = self.tasks.iter().filter(|task| self.plan.is_extra(task) && task.last_seen > core);
        let all = extras.try_fold(core, |latest, task| (task.exit == Some(0)).then(|| task.last_seen.max(latest)));
        all.filter(|_| self.is_whole())
    }

    /// The reads that showed it as the job's latest attempt.
    pub fn sightings(&self) -> impl Iterator<Item = (&Call, View)> {
        self.calls.iter().filter_map(|call| match call.answer {
            Answer::Seen(view) if (view.job, view.attempt) == (self.job, self.number) => Some((*call, view)),
            _ => None,
        })
    }

    pub fn was_cancelled(&self, span: Span) -> bool {
        self.calls.iter().any(|call| call.op == Op::Cancel && call.may_have_acted(self.history, span))
    }

    fn began_on(&self, node: &String) -> Option<Micros> {
        self.tasks.iter().filter(|task| task.node == *node).map(|task| task.began).min()
    }

    /// A reboot before a node's task began is nothing to the attempt.
    pub fn was_rebooted(&self, (from, to): Span) -> bool {
        self.history.faults.iter().any(|fault| {
            let Harm::Reboots(node) = &fault.harm else { return false };
            let is_over = self.began_on(node) > Some(fault.end);
            self.nodes.contains(node) && !is_over && fault.begin <= to && fault.end >= from
        })
    }

    /// Whether one of its nodes may have found a fatal trouble in the span.
    pub fn was_broken(&self, (from, to): Span) -> bool {
        self.history.faults.iter().any(|fault| {
            let Harm::Sickens { node, fatal: true } = &fault.harm else { return false };
            let is_over = self.began_on(node) > Some(fault.end);
            self.nodes.contains(node) && !is_over && fault.begin <= to && fault.begin + DETECTION >= from
        })
    }

    pub fn was_silenced(&self, (from, to): Span) -> bool {
        // A node that the controllers have given up on gets no new attempt.
        let began = self.began().map_or(0, |began| unheard_since(self.history, &self.nodes, began));
        self.nodes.iter().any(|node| was_silenced(self.history, node, (from.max(began), to)))
    }

    pub fn was_fenced(&self, span: Span) -> bool {
        let Some(fence_ms) = self.plan.fence_ms else { return false };
        self.nodes.iter().any(|node| was_outage(self.history, |harm| parts(harm, node), fence_ms * 1_000, span))
    }

    /// Whether the task had been frozen by then. A real one that is killed while frozen leaves no note of either.
    pub fn was_frozen(&self, task: &Task, at: Micros) -> bool {
        let is_real = self.history.setup.slack > 0;
        task.freezes.iter().any(|began| *began <= at) || (is_real && cause_of_freeze(self.history, task, at).is_some())
    }

    /// When the task was told to stop. One that is frozen is last seen before that, and gets no signal.
    pub fn stop_of(&self, task: &Task) -> Span {
        match task.warned.into_iter().chain(task.stopped_frozen).min() {
            Some(at) => (at, at),
            None if self.history.setup.slack > 0 && self.was_frozen(task, task.last_seen) => {
                (task.last_seen, heard_by(self.history, std::slice::from_ref(&task.node), task.last_seen))
            }
            None => (task.last_seen, task.last_seen),
        }
    }

    /// When a cause must have arisen, for its stop to reach a node in the span.
    pub fn lead_up(&self, (from, to): Span) -> Span {
        (unheard_since(self.history, &self.nodes, from), to + self.history.setup.slack)
    }

    /// Whether a preemption's stop may have reached a node in the span.
    pub fn was_preempted(&self, at: Span) -> bool {
        let (from, to) = self.lead_up(at);
        let mut preemptions = self.history.preemptions.iter();
        preemptions.any(|one| (one.job, one.attempt) == (self.job, self.number) && (from..=to).contains(&one.at))
    }

    /// What allows a task to be told to stop in the span, if all of them stop together.
    pub fn cause_of_stop(&self, at: Span) -> Option<Excuse> {
        if self.was_preempted(at) { Some("a preemption") } else { self.cause_of_sudden_stop(at) }
    }

    /// The same, for the causes that owe the task no warning.
    pub fn cause_of_sudden_stop(&self, at: Span) -> Option<Excuse> {
        let cancel = self.was_cancelled(self.lead_up(at)).then_some("a cancel");
        cancel.or_else(|| self.fault_that_stops(at)).or_else(|| self.restore_that_stops(at))
    }

    /// One of its tasks or of its nodes.
    pub fn fault_that_stops(&self, at: Span) -> Option<Excuse> {
        let span @ (from, to) = self.lead_up(at);
        let has_failed = |task: &&Task| (task.crashed || task.has_failed()) && (from..=to).contains(&task.last_seen);
        if self.tasks.iter().any(has_failed) {
            Some("a peer's failure")
        } else if self.was_rebooted(span) {
            Some("a reboot")
        } else if self.was_broken(span) {
            Some("a fatal trouble")
        } else if self.was_silenced(span) {
            Some("a silent node")
        } else {
            self.was_fenced(span).then_some("a fence")
        }
    }

    /// A restore stops a gang that it finds half started, half stopped or frozen.
    pub fn restore_that_stops(&self, at: Span) -> Option<Excuse> {
        let is_half_started = self.restore_in(at).is_some() && !self.is_whole();
        (is_half_started || self.was_upset_by_restore(at)).then_some(RESTORED)
    }

    /// The restore, if its stops may have reached a node in the span.
    pub fn restore_in(&self, at: Span) -> Option<&Fault> {
        let (from, to) = self.lead_up(at);
        self.history.restore().filter(|fault| fault.begin <= to && fault.end >= from)
    }

    /// Whether that restore found one of the tasks stopping, frozen, or of a start that its backup lacks.
    pub fn was_upset_by_restore(&self, at: Span) -> bool {
        let Some(restore) = self.restore_in(at) else { return false };
        let was_stopping = |task: &Task| task.warned.is_some_and(|warned| warned < restore.end.min(at.0));
        let was_frozen = |task: &Task| task.freezes.last().is_some_and(|frozen| *frozen < at.0);
        let is_unknown =
            |task: &Task| (task.start > 1 || self.plan.is_extra(task)) && Some(task.began) >= self.history.backup;
        self.tasks.iter().any(|task| was_stopping(task) || was_frozen(task) || is_unknown(task))
    }
}
