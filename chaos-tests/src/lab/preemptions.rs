//! The preemptions that the last listing of the jobs tells of.

use rackem_client::api::{Attempt, Job, Outcome};
use rackem_topology::hostlist;

use super::clients::view;
use crate::history::{Micros, Preemption, Successor};

pub fn nodes(attempt: &Attempt) -> Vec<String> {
    hostlist::nodes(&attempt.nodes).unwrap_or_default().iter().map(ToString::to_string).collect()
}

/// When it was committed and when it was told to stop, in microseconds of cluster time.
pub fn times(attempt: &Attempt) -> [Option<i64>; 2] {
    [attempt.started_at, attempt.stopped_at]
        .map(|time| time.map(|at| at.seconds * 1_000_000 + i64::from(at.nanos) / 1_000))
}

/// When the run began, in cluster time. That follows the majority's wall clocks, and no fault moves more than one.
pub fn origin(now: Micros) -> i64 {
    jiff::Timestamp::now().as_microsecond() - now as i64
}

pub fn among(jobs: &[Job], now: Micros) -> Vec<Preemption> {
    let origin = origin(now);
    let in_run = |time: i64| (time - origin).max(0) as Micros;
    let preemption = |job: &Job, attempt: &Attempt| {
        let [started, stopped] = times(attempt);
        let stopped = stopped.filter(|_| attempt.outcome() == Outcome::Preempted)?;
        let successor = jobs.iter().find(|other| Some(other.id) == attempt.preempted_by).map(|other| {
            let next = other.attempts.iter().find(|next| times(next)[1].is_none_or(|end| end > stopped));
            let until = next.and_then(|next| times(next).into_iter().flatten().min()).map_or(Micros::MAX, in_run);
            Successor { plan: view(other).plan, claim: None, started_on: next.map(nodes), until }
        });
        Some(Preemption {
            plan: view(job).plan,
            job: job.id,
            attempt: attempt.attempt,
            nodes: nodes(attempt),
            ran_ms: started.map(|started| (stopped - started).max(0) as u64 / 1_000),
            at: in_run(stopped),
            successor,
        })
    };
    jobs.iter().flat_map(|job| job.attempts.iter().filter_map(move |attempt| preemption(job, attempt))).collect()
}
