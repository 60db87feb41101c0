//! Each job is an object of its own, whose calls must have one order that agrees with their times.
//!
//! Jobs also move on by themselves, so the model lets an answer reveal that the job has finished or
//! has a later attempt, or has been held for the trays that it lost. It never lets one go back.

use std::collections::BTreeMap;
use std::time::Duration;

use porcupine_rs::{CheckResult, Model, Operation, check_operations_timeout};

use super::attempts::{self, Attempt};
use super::containment::shows_deserved_hold;
use super::{Findings, RESTORED};
use crate::History;
use crate::history::{Answer, Call, Key, Op, Phase};

const SEARCH_LIMIT: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Job {
    exists: bool,
    held: bool,
    cancelled: bool,
    finished: bool,
    /// How it was last seen to have finished.
    ending: Option<Phase>,
    attempt: u32,
}

#[derive(Debug, Clone)]
struct Step {
    plan: usize,
    op: Op,
    answer: Answer,
    may_be_detained: bool,
}

#[derive(Clone)]
struct Jobs;

impl Model for Jobs {
    type State = Job;
    type Op = Step;
    type Metadata = ();

    fn init() -> Job {
        Job::default()
    }

    fn step(job: &Job, Step { plan, op, answer, may_be_detained }: &Step) -> (bool, Job) {
        let is_live = job.exists && !job.finished;
        let done = match op {
            Op::Submit => Job { exists: true, ..*job },
            Op::Cancel => Job { cancelled: true, ..*job },
            Op::Hold | Op::Release => Job { held: *op == Op::Hold, ..*job },
            Op::Read => *job,
        };
        match answer {
            Answer::Accepted { .. } => (!job.exists, done),
            Answer::Done => (is_live || (*op == Op::Cancel && job.cancelled), done),
            Answer::Conflict => (job.exists, Job { finished: true, ..*job }),
            Answer::Missing => (!job.exists, *job),
            Answer::Refused(_) => (false, *job),
            // It returns at the end of time, so the search can also put it where nobody sees it.
            Answer::Unknown => (true, if is_live || *op == Op::Submit { done } else { *job }),
            Answer::Seen(view) => {
                let finished = view.phase.is_finished();
                // Only a late success changes how a job has ended.
                let keeps_its_ending = job.ending.is_none_or(|ending| {
                    let is_late_success = ending != Phase::Cancelled && view.phase == Phase::Completed;
                    view.attempt == job.attempt && (view.phase == ending || is_late_success)
                });
                let agrees = job.exists
                    && keeps_its_ending
                    && view.plan == *plan
                    && view.attempt >= job.attempt
                    && (finished || (!job.finished && (view.held == job.held || *may_be_detained)))
                    && (view.phase != Phase::Cancelled || job.cancelled)
                    && (!job.cancelled || finished || view.phase == Phase::Stopping);
                (
                    agrees,
                    Job {
                        finished,
                        held: view.held,
                        ending: finished.then_some(view.phase),
                        attempt: view.attempt,
                        ..*job
                    },
                )
            }
        }
    }
}

fn operation(attempts: &BTreeMap<(u64, u32), Attempt>, call: &Call) -> Operation<Jobs> {
    let return_time = if call.answer == Answer::Unknown { i64::MAX } else { call.end as i64 };
    let op = Step {
        plan: call.plan,
        op: call.op,
        answer: call.answer.clone(),
        may_be_detained: shows_deserved_hold(attempts, call),
    };
    Operation { client_id: None, call_time: call.begin as i64, return_time, op, metadata: None }
}

pub fn check(history: &History, findings: &mut Findings) {
    let (mut calls, undone, attempts) = (history.calls_by_plan(), history.undone(), attempts::all(history));
    let last_reads: Vec<_> = (history.jobs.iter().filter(|view| view.plan < calls.len()))
        .map(|view| (view.plan, Answer::Seen(*view), history.ended))
        .map(|(plan, answer, at)| Call { plan, op: Op::Read, key: Key::Fresh, begin: at, end: at, answer })
        .collect();
    last_reads.iter().for_each(|read| calls[read.plan].push(read));
    for (plan, calls) in calls.into_iter().enumerate() {
        // A repeated request has no place in the order, so any effect of one shows as a contradiction.
        let mut calls = Vec::from_iter(calls.into_iter().filter(|call| call.key == Key::Fresh).cloned());
        if let Some(restore) = history.restore().filter(|_| undone[plan]) {
            // A restore takes the job back, so its story is judged up to there.
            findings.excuse(RESTORED);
            calls.retain(|call| call.begin < restore.begin);
            calls.iter_mut().filter(|call| call.end >= restore.begin).for_each(|call| call.answer = Answer::Unknown);
        }
        let counts = |call: &&Call| call.op != Op::Read || call.answer != Answer::Unknown;
        let operations: Vec<_> = calls.iter().filter(counts).map(|call| operation(&attempts, call)).collect();
        let result = check_operations_timeout(&operations, SEARCH_LIMIT);
        findings.require(result == CheckResult::Ok, || match result {
            CheckResult::Illegal => format!("the {} calls about plan {plan} have no valid order", operations.len()),
            _ => format!("the search for an order of the {} calls about plan {plan} ran out of time", operations.len()),
        });
    }

    // Ids come from one counter, which ties the jobs' orders together.
    let mut accepted: Vec<_> = (history.calls.iter().filter(|call| call.key == Key::Fresh))
        .filter_map(|call| if let Answer::Accepted { job } = call.answer { Some((job, call)) } else { None })
        .collect();
    accepted.sort_by_key(|(job, _)| *job);
    let (mut latest_begin, mut last_job) = (0, 0);
    for (job, call) in accepted {
        findings
            .require(call.end >= latest_begin, || format!("job {job} was accepted before a lower id was asked for"));
        findings.require(std::mem::replace(&mut last_job, job) != job, || format!("the id {job} was given twice"));
        latest_begin = latest_begin.max(call.begin);
    }
}

#[cfg(test)]
mod tests {
    use super::super::made_up::{MadeUp, breaks};
    use super::*;
    use crate::history::View;

    #[test]
    fn only_a_late_success_changes_how_a_job_has_ended() {
        let changed = |from, attempt, to| MadeUp::job(1).seen(5, 1, from).ended(attempt, to).violations(check);
        assert_eq!(changed(Phase::Failed, 1, Phase::Completed), 0);
        assert_eq!(changed(Phase::Completed, 1, Phase::Failed), 1);
        assert_eq!(changed(Phase::Failed, 2, Phase::Failed), 1);
    }

    #[test]
    fn a_job_is_held_unasked_only_after_losing_three_trays() {
        let held = |second_victim| {
            let view = View { job: 1, plan: 0, phase: Phase::Pending, held: true, attempt: 2 };
            let twice =
                MadeUp::job(2).ran(1, "a1 a4", 1..5, None).ran(2, "a2 b1", 6..9, None).fault(breaks("a4"), 5..20);
            let struck = twice.fault(breaks("a1"), 5..20).fault(breaks(second_victim), 9..20);
            struck.call(Op::Read, 10, Answer::Seen(view)).violations(check)
        };
        assert_eq!([held("a2"), held("a3")], [0, 1]);
    }

    #[test]
    fn calls_before_a_restore_must_have_an_order() {
        let goes_back = |restore| {
            let made_up = MadeUp::job(1).seen(5, 2, Phase::Running).seen(15, 1, Phase::Running);
            made_up.restored(1, restore).violations(check)
        };
        assert_eq!([goes_back(10), goes_back(20)], [0, 1]);
    }
}
