//! Each attempt with its tasks and its job's calls, and what may have stopped it at a given moment.

use std::collections::BTreeMap;

use super::outages::{Span, heard_by, parts, unheard_since, was_outage, was_silenced};
use super::permits::cause_of_freeze;
use super::{Excuse, RESTORED};
use crate::History;
use crate::history::{Answer, Call, Harm, Micros, Op, Plan, SECOND, Task, View};

/// The longest that a daemon takes to find a fatal trouble.
const DETECTION: Micros = 5 * SECOND;

pub struct Attempt<'a> {
    pub history: &'a History,
    pub job: u64,
    pub number: u32,
    pub plan: &'a Plan,
    /// In rank order. The tasks' word, or with no task the controllers'.
    pub nodes: &'a [String],
    pub tasks: Vec<&'a Task>,
    pub calls: Vec<&'a Call>,
}

/// By job and number.
pub fn all(history: &History) -> BTreeMap<(u64, u32), Attempt<'_>> {
    let (calls, mut attempts) = (history.calls_by_plan(), BTreeMap::new());
    let new = |job, number, plan: usize, nodes| Attempt {
        history,
        job,
        number,
        plan: &history.plans[plan],
        nodes,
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

    pub fn is_whole(&self) -> bool {
        self.tasks.len() >= self.plan.nodes as usize
    }

    pub fn has_succeeded(&self) -> bool {
        self.is_whole() && self.tasks.iter().all(|task| task.exit == Some(0))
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

    /// A reboot before a node's task began is nothing to the attempt.
    pub fn was_rebooted(&self, (from, to): Span) -> bool {
        self.history.faults.iter().any(|fault| {
            let Harm::Reboots(node) = &fault.harm else { return false };
            let is_over = self.tasks.iter().any(|task| task.node == *node && task.began > fault.end);
            self.nodes.contains(node) && !is_over && fault.begin <= to && fault.end >= from
        })
    }

    /// Whether one of its nodes may have found a fatal trouble in the span.
    pub fn was_broken(&self, (from, to): Span) -> bool {
        self.history.faults.iter().any(|fault| {
            let Harm::Sickens { node, fatal: true } = &fault.harm else { return false };
            let is_over = self.tasks.iter().any(|task| task.node == *node && task.began > fault.end);
            self.nodes.contains(node) && !is_over && fault.begin <= to && fault.begin + DETECTION >= from
        })
    }

    pub fn was_silenced(&self, (from, to): Span) -> bool {
        // A node that the controllers have given up on gets no new attempt.
        let began = self.began().map_or(0, |began| unheard_since(self.history, self.nodes, began));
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
    fn lead_up(&self, (from, to): Span) -> Span {
        (unheard_since(self.history, self.nodes, from), to + self.history.setup.slack)
    }

    /// What allows a task to be told to stop in the span.
    pub fn cause_of_stop(&self, at: Span) -> Option<Excuse> {
        let (from, to) = self.lead_up(at);
        let mut preemptions = self.history.preemptions.iter();
        let was_preempted =
            preemptions.any(|one| (one.job, one.attempt) == (self.job, self.number) && (from..=to).contains(&one.at));
        if was_preempted { Some("a preemption") } else { self.cause_of_sudden_stop(at) }
    }

    /// The same, for the causes that owe the task no warning.
    pub fn cause_of_sudden_stop(&self, at: Span) -> Option<Excuse> {
        let span @ (from, to) = self.lead_up(at);
        let has_failed = |task: &&Task| (task.crashed || task.has_failed()) && (from..=to).contains(&task.last_seen);
        if self.tasks.iter().any(has_failed) {
            Some("a peer's failure")
        } else if self.was_cancelled(span) {
            Some("a cancel")
        } else if self.was_rebooted(span) {
            Some("a reboot")
        } else if self.was_broken(span) {
            Some("a fatal trouble")
        } else if self.was_silenced(span) {
            Some("a silent node")
        } else if self.was_fenced(span) {
            Some("a fence")
        } else {
            // A restore stops a gang that it finds half started, half stopped or frozen.
            let restore = self.history.restore().filter(|fault| fault.begin <= to && fault.end >= from)?;
            let was_stopping = |task: &&Task| task.warned.is_some_and(|warned| warned < restore.end.min(at.0));
            let was_frozen = |task: &&Task| task.freezes.last().is_some_and(|frozen| *frozen < at.0);
            (!self.is_whole() || self.tasks.iter().any(|task| was_stopping(task) || was_frozen(task)))
                .then_some(RESTORED)
        }
    }
}
