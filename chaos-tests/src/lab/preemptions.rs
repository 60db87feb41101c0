//! The preemptions that the last listing of the jobs tells of.

use rackem_client::api::{Attempt, Job, Outcome};
use rackem_topology::hostlist;

use super::clients::view;
use crate::history::{Micros, Plan, Preemption, Successor};
use crate::roles::Resize;

pub fn nodes(attempt: &Attempt) -> Vec<String> {
    hostlist::nodes(&attempt.nodes).unwrap_or_default().iter().map(ToString::to_string).collect()
}

pub fn lease_ms(attempt: &Attempt) -> Option<u64> {
    attempt.lease.map(|lease| lease.seconds as u64 * 1_000 + lease.nanos as u64 / 1_000_000)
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

pub fn among(jobs: &[Job], plans: &[Plan], now: Micros) -> Vec<Preemption> {
    let origin = origin(now);
    let in_run = |time: i64| (time - origin).max(0) as Micros;
    let preemption = |job: &Job, attempt: &Attempt| {
        let [started, stopped] = times(attempt);
        let stopped = stopped.filter(|_| attempt.outcome() == Outcome::Preempted)?;
        // From outside, a resize looks like any preemption that is for no job.
        let can_resize = plans.get(view(job).plan).is_some_and(|plan| plan.resize == Some(Resize::Restart));
        let next = job.attempts.iter().find(|next| next.attempt == attempt.attempt + 1);
        let has_whole_lease = |next: &Attempt| lease_ms(next) == plans[view(job).plan].lease_ms();
        let may_be_evicted = started.is_some_and(|at| Some((stopped - at).max(0) as u64 / 1_000) >= lease_ms(attempt));
        let was_evicted = || lease_ms(attempt).is_some() && may_be_evicted && next.is_some_and(has_whole_lease);
        let resizes = can_resize && attempt.preempted_by.is_none() && !was_evicted();
        // A job that is running then has preempted for one of its slices.
        let was_waiting = |other: &&Job| {
            let spans_it = |own: &Attempt| {
                times(own)[0].is_some_and(|at| at < stopped) && times(own)[1].is_none_or(|at| at > stopped)
            };
            !other.attempts.iter().any(spans_it)
        };
        let successor =
            jobs.iter().find(|other| Some(other.id) == attempt.preempted_by).filter(was_waiting).map(|other| {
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
            lease_ms: lease_ms(attempt),
            began_ms: started.map(|started| started as u64 / 1_000),
            stopped_ms: stopped as u64 / 1_000,
            resizes,
            disbanded: None,
            at: in_run(stopped),
            successor,
        })
    };
    jobs.iter().flat_map(|job| job.attempts.iter().filter_map(move |attempt| preemption(job, attempt))).collect()
}
