//! P8 and progress: every interruption has a cause that allows it, and all work gets done.

use super::Findings;
use crate::History;
use crate::history::{Call, Harm, Micros, Op, Phase, Preemption, SECOND, Setup, Task};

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

/// A real task notes its success before it exits, and one that exits after its node is told to stop has not succeeded.
fn may_have_met_a_stop(history: &History, calls: &[&Call], task: &Task) -> bool {
    let Setup { slack, node_timeout, .. } = history.setup;
    if slack == 0 {
        return false;
    }
    let exited = task.last_seen + slack;
    let Causes { broken, fenced, .. } = causes(history, calls, task, exited);
    let is_evicted = |one: &Preemption| (one.job, one.attempt) == (task.job, task.attempt) && one.at <= exited;
    let is_down = |node| exited.checked_sub(node_timeout).is_some_and(|by| was_silenced(history, node, task.began, by));
    broken || fenced || history.preemptions.iter().any(is_evicted) || task.gang.iter().any(is_down)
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
            let is_in_doubt = || tasks.iter().any(|task| may_have_met_a_stop(history, &calls[view.plan], task));
            findings.require(is_settled || cancelled || rebooted || is_in_doubt(), || {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::history::{Fault, Plan, View};

    const ENDED: Micros = 20 * SECOND;

    /// The one task of a job that is never requeued noted its success at [`ENDED`], and yet the job failed.
    fn lost_success() -> History {
        let plan = Plan {
            nodes: 1,
            segment: None,
            gpus: 4,
            share: [1; 3],
            run_ms: 20_000,
            failing_rank: None,
            stubborn: false,
            fence_ms: Some(15_000),
            requeue: false,
            spares: 0,
            max_attempts: None,
            sharing: None,
        };
        let gang = vec!["t1".into()];
        History {
            setup: Setup { node_timeout: 8 * SECOND, slack: SECOND, ..Setup::default() },
            plans: vec![plan],
            tasks: vec![Task { job: 1, attempt: 1, gang, last_seen: ENDED, exit: Some(0), ..Task::default() }],
            jobs: vec![View { job: 1, plan: 0, phase: Phase::Failed, held: false, attempt: 1 }],
            ended: 100 * SECOND,
            ..History::default()
        }
    }

    fn violations(history: &History) -> usize {
        let mut findings = Findings::default();
        check(history, &mut findings);
        findings.violations.len()
    }

    #[test]
    fn only_a_stop_that_came_as_a_real_task_exited_excuses_a_lost_success() {
        let evicted = |at| {
            let one = Preemption { plan: 0, job: 1, attempt: 1, nodes: Vec::new(), ran_ms: None, at, successor: None };
            History { preemptions: vec![one], ..lost_success() }
        };
        let harmed = |harm: &Harm, begin| {
            let fault = Fault { harm: harm.clone(), begin, end: 60 * SECOND, ..Fault::default() };
            History { faults: vec![fault], ..lost_success() }
        };
        let (breaks, silence) = (Harm::Sickens { node: "t1".into(), fatal: true }, Harm::Silences(vec!["t1".into()]));
        let unfenced = |mut history: History| {
            history.plans[0].fence_ms = None;
            history
        };
        let later = ENDED + 2 * SECOND;
        assert_eq!(violations(&lost_success()), 1);
        for (cause, mut meets, misses) in [
            ("eviction", evicted(ENDED - 18_000), evicted(later)),
            ("broken GPU", harmed(&breaks, ENDED), harmed(&breaks, later)),
            ("fence", harmed(&Harm::None, 5 * SECOND), harmed(&Harm::None, later)),
            ("silence", unfenced(harmed(&silence, 12 * SECOND)), unfenced(harmed(&silence, 14 * SECOND))),
        ] {
            assert_eq!((violations(&meets), violations(&misses)), (0, 1), "{cause}");
            // A simulated task's word is exact.
            meets.setup.slack = 0;
            assert_eq!(violations(&meets), 1, "{cause}");
        }
    }
}
