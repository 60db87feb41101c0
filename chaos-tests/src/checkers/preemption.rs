//! P9 and warnings: whom a preemption stopped, when, for whom, and with what notice.

use std::collections::BTreeSet;

use rackem_node_daemon::stand_in::GPUS;

use super::Findings;
use super::survival::{causes, silences, was_outage};
use crate::History;
use crate::history::{Answer, Call, Claim, Harm, Micros, Op, Plan, Preemption, SECOND, Successor, Task};
use crate::workload::TRAY;

/// With no fault, the longest that a commit takes to reach a node.
const DELIVERY: Micros = 3 * SECOND / 2;

/// Whether a fault touched the controllers or these nodes in the span.
fn was_disturbed(history: &History, nodes: &[String], span: (Micros, Micros)) -> bool {
    let counts = |harm: &Harm| match harm {
        Harm::None | Harm::Restores => true,
        Harm::Sickens { node, .. } => nodes.contains(node),
        _ => nodes.iter().any(|one| silences(harm, one)),
    };
    was_outage(history, counts, 0, span)
}

pub fn leases(history: &History, findings: &mut Findings) {
    let (attempts, calls) = (history.attempts(), history.calls_by_plan());
    for preemption in &history.preemptions {
        let lease_ms = history.plans[preemption.plan].lease_ms();
        findings.require(lease_ms.is_some_and(|lease| preemption.ran_ms.unwrap_or(0) >= lease), || {
            format!("{preemption}, {:?} ms into a lease of {lease_ms:?} ms", preemption.ran_ms)
        });
        // That was the controllers' word. The tasks can bear it out, unless a fault may have held up
        // their start or moved cluster time.
        let tasks = attempts.get(&(preemption.job, preemption.attempt)).map_or(&[][..], Vec::as_slice);
        let (began, warned) =
            (tasks.iter().map(|task| task.began).min(), tasks.iter().filter_map(|task| task.warned).min());
        if let Some((began, warned)) =
            began.zip(warned).filter(|span| !was_disturbed(history, &preemption.nodes, *span))
        {
            findings.require(warned + DELIVERY + history.setup.slack >= began + lease_ms.unwrap_or(0) * 1_000, || {
                format!("{preemption}, and its tasks had only {} ms of their lease", (warned - began) / 1_000)
            });
        }
        if let Some(successor) = &preemption.successor {
            successor.claim.iter().for_each(|claim| check_claim(history, preemption, successor, claim, findings));
            check_start(history, &calls[successor.plan], preemption, successor, findings);
        }
    }
}

fn check_claim(
    history: &History,
    preemption: &Preemption,
    successor: &Successor,
    claim: &Claim,
    findings: &mut Findings,
) {
    let (plan, nodes) = (&history.plans[successor.plan], &claim.nodes);
    let racks =
        |nodes: &[String]| nodes.iter().map(|node| history.setup.racks.get(node)).collect::<BTreeSet<_>>().len();
    let spares = plan.segment.map_or(0, |size| plan.nodes / size * claim.spares);
    let is_whole = BTreeSet::from_iter(nodes).len() == (plan.nodes + spares) as usize
        && plan
            .segment
            .is_none_or(|size| nodes.chunks((size + claim.spares) as usize).all(|segment| racks(segment) == 1));
    let has_room = claim.neighbours.iter().all(|others| {
        let plans = || others.iter().map(|other| &history.plans[*other]).chain([plan]);
        let sum = |amount: &dyn Fn(&Plan) -> u32| plans().map(amount).sum::<u32>();
        sum(&|one| one.gpus) <= GPUS && (0..TRAY.len()).all(|i| sum(&|one| one.share[i]) <= TRAY[i])
    });
    findings.require(is_whole && has_room, || {
        format!(
            "{preemption}, and the entry claimed [{}], where plan {} does not fit",
            nodes.join(", "),
            successor.plan
        )
    });
    findings.require(preemption.nodes.iter().any(|node| nodes.contains(node)), || {
        format!("{preemption}, and was on none of the claimed nodes")
    });
}

fn check_start(
    history: &History,
    calls: &[&Call],
    preemption: &Preemption,
    successor: &Successor,
    findings: &mut Findings,
) {
    let slack = history.setup.slack;
    let (from, to) = (preemption.at.saturating_sub(slack), successor.until.saturating_add(slack));
    let was_withdrawn = calls
        .iter()
        .filter(|call| matches!(call.op, Op::Cancel | Op::Hold))
        .any(|call| call.begin <= to && (call.end >= from || call.answer == Answer::Unknown));
    let was_restored = was_outage(history, |harm| *harm == Harm::Restores, 0, (from, to));
    // A silent node may bring the news that an earlier attempt had done the work after all.
    let is_done = |tasks: &Vec<&Task>| {
        let succeeded =
            tasks.iter().filter(|task| task.plan == successor.plan && task.exit == Some(0) && task.last_seen <= to);
        succeeded.count() == history.plans[successor.plan].nodes as usize
    };
    let had_finished = || successor.started_on.is_none() && history.attempts().values().any(is_done);
    let started_on = successor.started_on.as_deref().unwrap_or(&[]);
    let (is_kept, node_failed) = match &successor.claim {
        Some(claim) if claim.spares > 0 => {
            (BTreeSet::from_iter(started_on) == BTreeSet::from_iter(&claim.nodes), claim.node_failed)
        }
        Some(claim) => (started_on.starts_with(&claim.nodes), claim.node_failed),
        // From outside, the claim could have been on any node, and a spare's is not to be seen.
        None if history.plans[successor.plan].spares + history.plans[preemption.plan].spares > 0 => return,
        None => (
            preemption.nodes.iter().any(|node| started_on.contains(node)),
            was_disturbed(history, &Vec::from_iter(history.setup.racks.keys().cloned()), (from, to)),
        ),
    };
    if is_kept || !(was_withdrawn || was_restored || node_failed || had_finished()) {
        findings.require(is_kept, || {
            format!("{preemption} for plan {}, which then started on [{}]", successor.plan, started_on.join(", "))
        });
    }
}

pub fn warnings(history: &History, findings: &mut Findings) {
    let (calls, undone, preempted) = (history.calls_by_plan(), history.undone(), history.preempted());
    let lead_of = |task: &Task| {
        history.plans[task.plan].sharing.as_ref()?.warning_ms.filter(|_| preempted.contains(&(task.job, task.attempt)))
    };
    for task in history.tasks.iter().filter(|task| task.warnings > 0 || lead_of(task).is_some()) {
        findings.require(lead_of(task).is_some() && task.warnings <= 1, || {
            format!("{task} got the warning {} times", task.warnings)
        });
        let (Some(lead_ms), Some(warned), Some(terminated)) = (lead_of(task), task.warned, task.terminated) else {
            continue;
        };
        if !undone[task.plan] && !causes(history, &calls[task.plan], task, terminated).any() {
            findings.require(task.warnings > 0 && terminated + history.setup.slack >= warned + lead_ms * 1_000, || {
                format!("{task} got SIGTERM without {lead_ms} ms of warning")
            });
        }
    }
}
