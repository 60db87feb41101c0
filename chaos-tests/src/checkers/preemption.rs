//! P9 and warnings: whom a preemption stopped, when, for whom, and with what notice.

use std::collections::BTreeSet;

use rackem_stand_ins::GPUS;

use super::attempts::Attempt;
use super::outages::{unheard_since, was_disturbed};
use super::{Findings, RESTORED, attempts};
use crate::History;
use crate::history::{Call, Claim, Micros, Move, Op, Plan, Preemption, SECOND, Successor, seconds};
use crate::workload::TRAY;

/// With no fault, the longest that a commit takes to reach a node.
const DELIVERY: Micros = 3 * SECOND / 2;
/// With no fault, the longest that real victims take to go: the workload's longest warning and its grace, twice over.
const CLEARING: Micros = 10 * SECOND;

pub fn leases(history: &History, findings: &mut Findings) {
    let (attempts, calls) = (history.attempts(), history.calls_by_plan());
    for &Move { plan, job, ref node, ran_ms, at, .. } in &history.moves {
        let lease_ms = history.plans[plan].lease_ms();
        findings.require(lease_ms.is_some_and(|lease| ran_ms >= lease), || {
            format!("job {job} had to leave {node} at {}, {ran_ms} ms into a lease of {lease_ms:?} ms", seconds(at))
        });
    }
    // The checker of sizes judges a resize, and that it gives no new lease.
    for preemption in history.preemptions.iter().filter(|one| !one.resizes) {
        let (lease_ms, first) = (history.plans[preemption.plan].lease_ms(), first_under_lease(history, preemption));
        let own_ms = preemption.ran_ms.unwrap_or(0);
        let (ran_ms, owed_ms) = match first.began_ms {
            _ if first.attempt == preemption.attempt => (own_ms, lease_ms),
            Some(began) => (preemption.stopped_ms.saturating_sub(began), lease_ms),
            // A real run shows only what the resize had left of the lease.
            None => (own_ms, preemption.lease_ms),
        };
        findings.require(owed_ms.is_some_and(|owed| ran_ms >= owed), || {
            format!("{preemption}, {ran_ms} ms into a lease of {owed_ms:?} ms")
        });
        // That was the controllers' word. The tasks can bear it out, unless a fault may have held up
        // their start or moved cluster time.
        let tasks_of = |one: &Preemption| attempts.get(&(one.job, one.attempt)).map_or(&[][..], Vec::as_slice);
        // A slice may have been stopped before, which has a checker of its own.
        let is_for_it = |warned: &Micros| !history.plans[preemption.plan].has_slices() || *warned >= preemption.at;
        let began = tasks_of(first).iter().map(|task| task.began).min();
        let warned = tasks_of(preemption).iter().filter_map(|task| task.warned).filter(is_for_it).min();
        if let Some((began, warned)) = began.zip(warned) {
            findings.require_or(
                warned + DELIVERY + history.setup.slack >= began + lease_ms.unwrap_or(0) * 1_000,
                || was_disturbed(history, &first.nodes, (began, warned)).then_some("a fault that moved the lease"),
                || format!("{preemption}, and its tasks had only {} ms of their lease", (warned - began) / 1_000),
            );
        }
        if let Some(successor) = &preemption.successor {
            successor.claim.iter().for_each(|claim| check_claim(history, preemption, successor, claim, findings));
            check_start(history, &calls[successor.plan], preemption, successor, findings);
        }
    }
}

/// The stop of the attempt with which the victim's lease began. A resize hands its lease on.
fn first_under_lease<'a>(history: &'a History, victim: &'a Preemption) -> &'a Preemption {
    let hands_on = |one: &&Preemption| {
        (one.job, one.attempt + 1) == (victim.job, victim.attempt) && one.resizes && one.disbanded.is_none()
    };
    history.preemptions.iter().find(hands_on).map_or(victim, |resize| first_under_lease(history, resize))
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
    let until = match successor.claim {
        Some(_) => successor.until,
        None => successor.until.min(preemption.at + CLEARING),
    };
    let span @ (from, to) = (preemption.at.saturating_sub(slack), until.saturating_add(slack));
    let was_withdrawn =
        calls.iter().any(|call| matches!(call.op, Op::Cancel | Op::Hold) && call.may_have_acted(history, span));
    let was_restored = history.restore().is_some_and(|restore| restore.begin <= to && restore.end >= from);
    // A silent node may bring the news that an earlier attempt had done the work after all.
    let is_done = |one: &Attempt| one.tasks.iter().any(|task| task.plan == successor.plan) && one.has_done_its_work(to);
    let had_finished = || successor.started_on.is_none() && attempts::all(history).values().any(is_done);
    let started_on = successor.started_on.as_deref().unwrap_or(&[]);
    let is_kept = match &successor.claim {
        Some(claim) if claim.spares > 0 => BTreeSet::from_iter(started_on) == BTreeSet::from_iter(&claim.nodes),
        Some(claim) => started_on.starts_with(&claim.nodes),
        None => preemption.nodes.iter().any(|node| started_on.contains(node)),
    };
    let node_failed = || match &successor.claim {
        Some(claim) => claim.node_failed_at.is_some_and(|at| at >= unheard_since(history, &[], until)),
        // From outside, the claim could have been on any node.
        None => was_disturbed(history, &Vec::from_iter(history.setup.racks.keys().cloned()), span),
    };
    let has_spares = history.plans[successor.plan].spares + history.plans[preemption.plan].spares > 0;
    let excuse = || {
        if was_withdrawn {
            Some("a preemptor that was cancelled or held")
        } else if was_restored {
            Some(RESTORED)
        } else if node_failed() {
            Some("a fault while the claim lasted")
        } else if had_finished() {
            Some("a preemptor that had succeeded")
        } else {
            (successor.claim.is_none() && has_spares).then_some("spares, which real runs do not show")
        }
    };
    findings.require_or(is_kept, excuse, || {
        format!("{preemption} for plan {}, which then started on [{}]", successor.plan, started_on.join(", "))
    });
}

pub fn warnings(history: &History, findings: &mut Findings) {
    let preempted = history.preempted();
    for (id, attempt) in attempts::all(history) {
        let lead_ms = attempt.plan.sharing.as_ref().and_then(|sharing| sharing.warning_ms);
        for task in &attempt.tasks {
            let gives_way = || attempt.plan.is_extra(task) || attempt.was_due_for_repair(task, attempt.stop_of(task));
            let lead_ms = lead_ms.filter(|_| preempted.contains(&id) || gives_way());
            if task.warnings == 0 && lead_ms.is_none() {
                continue;
            }
            findings.require(lead_ms.is_some() && task.warnings <= 1, || {
                format!("{task} got the warning {} times", task.warnings)
            });
            let Some(lead_ms) = lead_ms.filter(|_| task.exit.is_none() && !task.crashed) else { continue };
            // Any task but a stubborn one leaves when it is warned.
            let has_left = !attempt.plan.stubborn && task.terminated.is_none();
            let (warned, stopped) = (task.warned.unwrap_or(task.last_seen), task.terminated.unwrap_or(task.last_seen));
            let had_lead = has_left || stopped + history.setup.slack >= warned + lead_ms * 1_000;
            findings.require_or(
                task.warnings > 0 && had_lead,
                || {
                    let frozen = || attempt.was_frozen(task, stopped).then_some("a lapsed permit");
                    attempt.cause_of_sudden_stop_of(task, (stopped, stopped)).or_else(frozen)
                },
                || format!("{task} was stopped without {lead_ms} ms of warning"),
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::made_up::{MadeUp, reboots};
    use super::*;
    use crate::history::{Answer, Disbanding, Sharing};

    /// Its stubborn task is preempted at 20 s, is owed 3 s of warning, and is last seen at `end`.
    fn victim(end: u64) -> MadeUp {
        MadeUp::job(1).ran(1, "a1", 10..end, None).preempted(1, 20).with(|history| {
            let sharing = Sharing { account: "a".into(), min_runtime_ms: Some(0), warning_ms: Some(3_000) };
            (history.plans[0].sharing, history.plans[0].stubborn) = (Some(sharing), true);
        })
    }

    #[test]
    fn a_victim_is_not_killed_within_its_lead_or_unwarned() {
        let warned = |end| {
            victim(end).with(|history| (history.tasks[0].warned, history.tasks[0].warnings) = (Some(20 * SECOND), 1))
        };
        assert_eq!([25, 21].map(|end| warned(end).violations(warnings)), [0, 1]);
        assert_eq!(victim(25).violations(warnings), 1);
        assert_eq!(warned(21).fault(reboots("a1"), 21..22).violations(warnings), 0);
        assert_eq!(warned(21).fault(reboots("a1"), 5..6).violations(warnings), 1);
    }

    fn leased(lease_ms: u64) -> MadeUp {
        let sharing = Sharing { account: "a".into(), min_runtime_ms: Some(lease_ms), warning_ms: None };
        MadeUp::job(1).with(|history| history.plans[0].sharing = Some(sharing))
    }

    #[test]
    fn a_lease_lasts_through_a_resize_whatever_the_controllers_say_is_left() {
        // It begins at 10 s and resizes at 12 s. Its next attempt begins at 13 s.
        let evicted_at = |stopped_ms: u64, disbanded| {
            let made_up = leased(6_000).preempted(1, 12).preempted(2, 20).with(|history| {
                let [resize, eviction] = &mut history.preemptions[..] else { unreachable!() };
                (resize.resizes, resize.began_ms, resize.disbanded) = (true, Some(10_000), disbanded);
                (eviction.stopped_ms, eviction.ran_ms) = (stopped_ms, Some(stopped_ms - 13_000));
                eviction.lease_ms = Some(1);
            });
            made_up.violations(leases)
        };
        assert_eq!([16_000, 15_999].map(|at| evicted_at(at, None)), [0, 1]);
        let queued = || Some(Disbanding { at: 0, at_ms: 0, was_wanted: true });
        assert_eq!([19_000, 18_999].map(|at| evicted_at(at, queued())), [0, 1]);
    }

    #[test]
    fn a_slice_does_not_move_for_a_repair_within_its_lease() {
        let moved = |ran_ms| {
            let order = Move { plan: 0, job: 1, attempt: 1, node: "a1".into(), ran_ms, at: 0 };
            leased(6_000).with(|history| history.moves.push(order)).violations(leases)
        };
        assert_eq!([6_000, 5_999].map(moved), [0, 1]);
    }

    /// The preemptor never starts.
    fn in_vain(claim: Option<Claim>, until: Micros) -> MadeUp {
        victim(25).with(|history| {
            history.preemptions[0].nodes = vec!["a1".into()];
            history.preemptions[0].successor = Some(Successor { plan: 0, claim, started_on: None, until });
        })
    }

    #[test]
    fn only_what_came_while_it_waited_excuses_a_preemptor_that_never_starts() {
        let real = || in_vain(None, Micros::MAX).real();
        assert_eq!([22, 60].map(|at| real().call(Op::Cancel, at, Answer::Done).violations(leases)), [0, 1]);
        assert_eq!([22, 60].map(|at| real().fault(reboots("b1"), at..at + 1).violations(leases)), [0, 1]);
        let node_failed = |at| {
            let claim =
                Claim { nodes: vec!["a1".into()], spares: 0, neighbours: vec![], node_failed_at: Some(at * SECOND) };
            in_vain(Some(claim), 40 * SECOND).violations(leases)
        };
        assert_eq!([node_failed(40), node_failed(21)], [0, 1]);
    }
}
