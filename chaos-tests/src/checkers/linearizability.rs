//! Each job is an object of its own, whose calls must have one order that agrees with their times.
//!
//! Jobs also move on by themselves, so the model lets an answer reveal that the job has finished or
//! has a later attempt. It never lets one go back.

use std::time::Duration;

use porcupine_rs::{CheckResult, Model, Operation, check_operations_timeout};

use super::Findings;
use crate::History;
use crate::history::{Answer, Call, Key, Op, Phase};

const SEARCH_LIMIT: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Job {
    exists: bool,
    held: bool,
    cancelled: bool,
    finished: bool,
    attempt: u32,
}

#[derive(Clone)]
struct Jobs;

impl Model for Jobs {
    type State = Job;
    type Op = (usize, Op, Answer);
    type Metadata = ();

    fn init() -> Job {
        Job::default()
    }

    fn step(job: &Job, (plan, op, answer): &Self::Op) -> (bool, Job) {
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
                let agrees = job.exists
                    && view.plan == *plan
                    && view.attempt >= job.attempt
                    && (finished || (!job.finished && view.held == job.held))
                    && (view.phase != Phase::Cancelled || job.cancelled)
                    && (!job.cancelled || finished || view.phase == Phase::Stopping);
                (agrees, Job { finished, attempt: view.attempt, ..*job })
            }
        }
    }
}

fn operation(call: &Call) -> Operation<Jobs> {
    let return_time = if call.answer == Answer::Unknown { i64::MAX } else { call.end as i64 };
    let op = (call.plan, call.op, call.answer.clone());
    Operation { client_id: None, call_time: call.begin as i64, return_time, op, metadata: None }
}

pub fn check(history: &History, findings: &mut Findings) {
    let (mut calls, undone) = (history.calls_by_plan(), history.undone());
    let last_reads: Vec<_> = (history.jobs.iter().filter(|view| view.plan < calls.len()))
        .map(|view| (view.plan, Answer::Seen(*view), history.ended))
        .map(|(plan, answer, at)| Call { plan, op: Op::Read, key: Key::Fresh, begin: at, end: at, answer })
        .collect();
    last_reads.iter().for_each(|read| calls[read.plan].push(read));
    for (plan, calls) in calls.into_iter().enumerate().filter(|(plan, _)| !undone[*plan]) {
        // A repeated request has no place in the order, so any effect of one shows as a contradiction.
        let counts = |call: &&Call| call.key == Key::Fresh && (call.op != Op::Read || call.answer != Answer::Unknown);
        let operations: Vec<_> = calls.into_iter().filter(counts).map(operation).collect();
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
