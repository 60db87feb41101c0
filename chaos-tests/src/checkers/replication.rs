//! P1, P2 and P10: what the controllers owe their clients, and each other.

use std::collections::BTreeMap;

use super::Findings;
use crate::History;
use crate::history::{Answer, Call, Key, Op, seconds};

fn accepted(call: &Call) -> Option<u64> {
    if let Answer::Accepted { job } = call.answer { Some(job) } else { None }
}

pub fn durability(history: &History, findings: &mut Findings) {
    let undone = history.undone();
    let plans: BTreeMap<_, _> = history.jobs.iter().map(|view| (view.job, view.plan)).collect();
    for call in history.calls.iter().filter(|call| call.key == Key::Fresh && !undone[call.plan]) {
        let Some(job) = accepted(call) else { continue };
        findings.require(plans.get(&job) == Some(&call.plan), || {
            let fate = if plans.contains_key(&job) { "its id now belongs to another job" } else { "it is gone" };
            format!("job {job} was accepted at {}, and {fate}", seconds(call.end))
        });
    }
}

pub fn once(history: &History, findings: &mut Findings) {
    let (mut jobs, undone) = (BTreeMap::new(), history.undone());
    for view in history.jobs.iter().filter(|view| undone.get(view.plan) != Some(&true)) {
        let earlier = jobs.insert(view.plan, view.job);
        findings
            .require(earlier.is_none(), || format!("one request made jobs {} and {}", earlier.unwrap_or(0), view.job));
    }
    for (calls, _) in history.calls_by_plan().into_iter().zip(undone).filter(|(_, undone)| !undone) {
        let first =
            calls.iter().find(|call| call.op == Op::Submit && call.key == Key::Fresh).and_then(|call| accepted(call));
        for call in calls.iter().filter(|call| call.key != Key::Fresh && call.answer != Answer::Unknown) {
            let expected = match (call.key, first) {
                (Key::Clashing, _) => Answer::Conflict,
                (_, Some(job)) if call.op == Op::Submit => Answer::Accepted { job },
                _ => Answer::Done,
            };
            findings.require(call.answer == expected, || {
                let Call { key, op, plan, answer, end, .. } = call;
                format!("at {}, a {key:?} {op:?} of plan {plan} got {answer:?}, not {expected:?}", seconds(*end))
            });
        }
    }
}

pub fn agreement(history: &History, findings: &mut Findings) {
    let mut first_seen = BTreeMap::new();
    for replica in &history.replicas {
        let first = *first_seen.entry((replica.epoch, replica.applied)).or_insert(replica);
        if !std::ptr::eq(first, replica) {
            findings.require(first.hash == replica.hash, || {
                format!("{} and {} differ at log index {}", first.name, replica.name, replica.applied)
            });
        }
    }
}
