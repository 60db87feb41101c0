//! P1, P2 and P10: what the controllers owe their clients, and each other.

use std::collections::BTreeMap;

use super::{Excuse, Findings, RESTORED};
use crate::History;
use crate::history::{Answer, Call, Key, Op, seconds};

fn accepted(call: &Call) -> Option<u64> {
    if let Answer::Accepted { job } = call.answer { Some(job) } else { None }
}

/// A restore gives up the writes that its backup lacks, and no others.
fn lost_in_restore(history: &History, write: &Call) -> Option<Excuse> {
    let (backup, restore) = history.backup.zip(history.restore())?;
    (write.end >= backup && write.begin <= restore.begin).then_some(RESTORED)
}

pub fn durability(history: &History, findings: &mut Findings) {
    let plans: BTreeMap<_, _> = history.jobs.iter().map(|view| (view.job, view.plan)).collect();
    for call in history.calls.iter().filter(|call| call.key == Key::Fresh) {
        let Some(job) = accepted(call) else { continue };
        findings.require_or(
            plans.get(&job) == Some(&call.plan),
            || lost_in_restore(history, call),
            || {
                let fate = if plans.contains_key(&job) { "its id now belongs to another job" } else { "it is gone" };
                format!("job {job} was accepted at {}, and {fate}", seconds(call.end))
            },
        );
    }
}

pub fn once(history: &History, findings: &mut Findings) {
    let calls = history.calls_by_plan();
    let mut jobs = BTreeMap::new();
    for view in &history.jobs {
        findings.require(view.plan < history.plans.len(), || format!("nobody submitted job {}", view.job));
        let earlier = jobs.insert(view.plan, view.job);
        findings
            .require(earlier.is_none(), || format!("one request made jobs {} and {}", earlier.unwrap_or(0), view.job));
    }
    for calls in &calls {
        let fresh = || calls.iter().filter(|call| call.key == Key::Fresh);
        let first = fresh().find(|call| call.op == Op::Submit).and_then(|call| accepted(call));
        for call in calls.iter().filter(|call| call.key != Key::Fresh) {
            let expected = match (call.key, first) {
                (Key::Clashing, _) => Answer::Conflict,
                (_, Some(job)) if call.op == Op::Submit => Answer::Accepted { job },
                _ => Answer::Done,
            };
            let excuse = || {
                if call.answer == Answer::Unknown {
                    return Some("no answer");
                }
                history.restore().filter(|restore| restore.begin <= call.end)?;
                fresh().filter(|first| first.op == call.op).find_map(|first| lost_in_restore(history, first))
            };
            findings.require_or(call.answer == expected, excuse, || {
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
        // That a replica agrees with itself shows nothing.
        if first.name != replica.name || first.hash != replica.hash {
            findings.require(first.hash == replica.hash, || {
                format!("{} and {} differ at log index {}", first.name, replica.name, replica.applied)
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::made_up::MadeUp;
    use super::*;
    use crate::history::{Phase, Replica};

    #[test]
    fn a_restore_may_lose_only_what_its_backup_lacks() {
        let gone = |backup| MadeUp::job(1).restored(backup, 20).violations(durability);
        assert_eq!([gone(0), gone(10)], [0, 1]);
        let forgotten = |backup| {
            let repeated = MadeUp::job(1).restored(backup, 20).call(Op::Submit, 30, Answer::Accepted { job: 9 });
            repeated.with(|history| history.calls[1].key = Key::Repeated).violations(once)
        };
        assert_eq!([forgotten(0), forgotten(10)], [0, 1]);
    }

    #[test]
    fn a_job_that_nobody_submitted_is_a_violation() {
        let stranger = MadeUp::job(1).ended(0, Phase::Cancelled).with(|history| history.jobs[0].plan = usize::MAX);
        assert_eq!(stranger.violations(once), 1);
    }

    #[test]
    fn one_replica_seen_twice_is_no_case() {
        let judged = |names: [&str; 2]| {
            let replicas = names.map(|name| Replica { name: name.into(), epoch: 1, applied: 7, hash: "same".into() });
            MadeUp::job(1).with(|history| history.replicas.extend(replicas)).findings(agreement).judged
        };
        assert_eq!([judged(["c1", "c1"]), judged(["c1", "c2"])], [0, 1]);
    }
}
