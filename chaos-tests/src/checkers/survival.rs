//! P8 and progress: every interruption has a cause that allows it, and all work gets done.

use super::Findings;
use crate::History;
use crate::history::{Call, Harm, Micros, Op, Phase, SECOND, Task};

/// The longest that an attempt is taken to spend between its allocation and its first task.
const PREPARATION: Micros = 30 * SECOND;

/// Whether these faults, and reconnecting after each, add up to an outage of this length at some time in the span.
pub(super) fn was_outage(
    history: &History,
    counts: impl Fn(&Harm) -> bool,
    length: Micros,
    (from, to): (Micros, Micros),
) -> bool {
    let faults = history.faults.iter().filter(|fault| counts(&fault.harm));
    let mut spans: Vec<_> = faults.map(|fault| (fault.begin, fault.end + history.setup.reconnect)).collect();
    spans.sort_unstable();
    spans.dedup_by(|next, joined| {
        let touches = next.0 <= joined.1;
        joined.1 = if touches { joined.1.max(next.1) } else { joined.1 };
        touches
    });
    spans.iter().any(|&(begin, end)| end - begin >= length && begin <= to && end >= from)
}

pub(super) fn silences(harm: &Harm, node: &String) -> bool {
    matches!(harm, Harm::Silences(nodes) if nodes.contains(node)) || matches!(harm, Harm::Reboots(one) if one == node)
}

/// Whether the node may have been unheard for `node_timeout`, at some time in this span.
pub(super) fn was_silenced(history: &History, node: &String, from: Micros, to: Micros) -> bool {
    was_outage(history, |harm| silences(harm, node), history.setup.node_timeout, (from, to))
}

pub(super) fn was_rebooted(history: &History, task: &Task, from: Micros, to: Micros) -> bool {
    was_outage(history, |harm| matches!(harm, Harm::Reboots(node) if task.gang.contains(node)), 0, (from, to))
}

pub(super) fn was_broken(history: &History, task: &Task, from: Micros, to: Micros) -> bool {
    let breaks = |harm: &Harm| matches!(harm, Harm::Sickens { node, fatal: true } if task.gang.contains(node));
    was_outage(history, breaks, 0, (from, to))
}

/// What happened to the task's job and nodes, from its attempt's allocation until `at`.
pub(super) struct Causes {
    cancelled: bool,
    rebooted: bool,
    broken: bool,
    silenced: bool,
    fenced: bool,
}

impl Causes {
    pub fn any(&self) -> bool {
        self.cancelled || self.rebooted || self.broken || self.silenced || self.fenced
    }
}

pub(super) fn causes(history: &History, calls: &[&Call], task: &Task, at: Micros) -> Causes {
    let submitted = calls.iter().map(|call| call.begin).min().unwrap_or(0);
    let from = submitted.max(task.began.saturating_sub(PREPARATION));
    let is_unheard_for = |node, length| {
        was_outage(
            history,
            |harm| matches!(harm, Harm::None | Harm::Restores) || silences(harm, node),
            length,
            (from, at),
        )
    };
    Causes {
        cancelled: calls.iter().any(|call| call.op == Op::Cancel && call.begin <= at),
        rebooted: was_rebooted(history, task, from, at),
        broken: was_broken(history, task, from, at),
        silenced: task.gang.iter().any(|node| was_silenced(history, node, from, at)),
        fenced: history.plans[task.plan]
            .fence_ms
            .is_some_and(|ms| task.gang.iter().any(|node| is_unheard_for(node, ms * 1_000))),
    }
}

pub fn check(history: &History, findings: &mut Findings) {
    let (calls, attempts, undone) = (history.calls_by_plan(), history.attempts(), history.undone());
    // P9 judges these.
    let preempted = history.preempted();
    for tasks in attempts.values() {
        let plan = &history.plans[tasks[0].plan];
        let has_failed = tasks.iter().any(|task| task.exit.is_some_and(|status| status != 0));
        // A restore stops a gang that it finds half started.
        let is_torn = undone[tasks[0].plan] && tasks.len() < plan.nodes as usize;
        for task in tasks.iter().filter(|_| !has_failed && !is_torn) {
            let at = task.warned.unwrap_or(task.last_seen + history.setup.slack);
            let is_excused =
                || preempted.contains(&(task.job, task.attempt)) || causes(history, &calls[task.plan], task, at).any();
            findings.require(task.exit.is_some() || is_excused(), || {
                format!("{task} was stopped, and no fault allows that")
            });
        }
    }
    for view in history.jobs.iter().filter(|view| undone.get(view.plan) == Some(&false)) {
        let (plan, job) = (&history.plans[view.plan], view.job);
        let own = || attempts.range((job, 0)..=(job, u32::MAX));
        let has_failed = own().flat_map(|(_, tasks)| tasks).any(|task| task.exit.is_some_and(|status| status != 0));
        let is_wrong = view.phase == Phase::TimedOut || (view.phase == Phase::Failed && plan.requeue && !has_failed);
        findings.require(!is_wrong, || format!("job {job} is shown {:?}, and did nothing to earn it", view.phase));

        let succeeded =
            |tasks: &[&Task]| tasks.iter().filter(|task| task.exit == Some(0)).count() == plan.nodes as usize;
        for (&(_, attempt), tasks) in own().filter(|(_, tasks)| succeeded(tasks)) {
            let Causes { cancelled, rebooted, broken, silenced, .. } =
                causes(history, &calls[view.plan], tasks[0], history.ended);
            // A gang does not wait long to hear from a node that has failed.
            let is_settled = if view.attempt == attempt { view.phase == Phase::Completed } else { silenced || broken };
            findings.require(is_settled || cancelled || rebooted, || {
                format!(
                    "every task of job {job} attempt {attempt} succeeded, and it ended {:?} at attempt {}",
                    view.phase, view.attempt
                )
            });
        }
    }
}

pub fn progress(history: &History, findings: &mut Findings) {
    history.troubles.iter().for_each(|trouble| findings.require(false, || trouble.clone()));
    for view in &history.jobs {
        findings.require(view.phase.is_finished(), || format!("job {} is still {:?}", view.job, view.phase));
    }
    for task in &history.tasks {
        findings.require(task.last_seen < history.ended, || format!("{task} outlived its job"));
    }
    findings.require(!history.tasks.is_empty(), || "no task ever ran".into());
}
