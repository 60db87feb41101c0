//! What the scheduler reads off a job: its team, its place in line, and how long it has its nodes.

use std::cmp::Reverse;

use rackem_state::{Config, Job, JobId, JobSpec, Policy, QueuePlace, Span, State, Time};

/// What a running job with no time limit is planned to take. Such jobs then end in the order that they began.
pub(crate) const UNLIMITED: Span = Span::days(36_500);
/// The length of a waiting job with no time limit: far longer, so that it never seems to end before a running one.
pub(crate) const ENDLESS: Span = Span::days(100 * 36_500);
pub(crate) const NEVER: Time = Time(u64::MAX);

/// A debug job has at most this lease, and this many nodes.
pub(crate) const DEBUG_LEASE: Span = Span::minutes(15);
pub(crate) const DEBUG_NODES: usize = 2;

/// A search for bad trays is planned to take this many rounds of each group check.
const CHECK_ROUNDS: u64 = 3;

/// A budget that jobs can charge, by its place in the configuration.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TeamId(pub usize);

/// `None` if the job charges no team, as every job does where there are no budgets.
pub(crate) fn team_of(job: &Job, config: &Config) -> Option<TeamId> {
    let place = config.place_of_budget(job.spec.account.as_deref()?)?;
    config.is_team(place).then_some(TeamId(place))
}

/// A job's place among its team's jobs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    pub priority: Reverse<i32>,
    /// A job at lease 0 that has had a turn goes behind those that have not.
    pub has_had_turn: bool,
    pub place: QueuePlace,
    pub job: JobId,
}

impl Rank {
    pub fn of(job: &Job) -> Rank {
        let has_had_turn =
            job.attempts.first().is_some_and(|first| first.lease == Some(Span::ZERO) && first.ended_at.is_some());
        Rank { priority: Reverse(job.queue_priority()), has_had_turn, place: job.queue_place(), job: job.id }
    }

    /// Behind every job of this priority or a higher one.
    pub fn last_of(priority: i32) -> Rank {
        let place = QueuePlace { newest: JobId(u64::MAX), sequence: u64::MAX };
        Rank { priority: Reverse(priority), has_had_turn: true, place, job: JobId(u64::MAX) }
    }
}

pub(crate) fn has_budgets(state: &State) -> bool {
    !state.config().budgets.is_empty()
}

pub(crate) fn is_debug(spec: &JobSpec, lease: Option<Span>) -> bool {
    spec.shape.nodes as usize <= DEBUG_NODES
        && !spec.shape.exclusive
        && !spec.shape.has_range()
        && lease.or(spec.time_limit).is_some_and(|lease| lease > Span::ZERO && lease <= DEBUG_LEASE)
}

/// Since when a waiting job has been in the queue.
pub(crate) fn queued_at(job: &Job) -> Time {
    job.attempt().and_then(|attempt| attempt.ended_at).unwrap_or(job.eligible_at())
}

/// The longest that any preempted job takes to leave. With no budgets, nobody is preempted.
pub(crate) fn longest_notice(state: &State) -> Span {
    if has_budgets(state) { Span(state.policy().grace.0 + state.policy().max_warning().0) } else { Span::ZERO }
}

/// How long a waiting job would have its nodes before they could be taken back: its lease, or with no budgets its
/// time limit, after any group checks.
pub(crate) fn length(job: &Job, state: &State) -> Span {
    let own = job.next_lease(state.config(), state.now()).unwrap_or_else(|| whole_length(job, state.policy()));
    with_checks(&job.spec, own, state)
}

/// A job's own length, and what `--check-first` adds to that.
pub(crate) fn with_checks(spec: &JobSpec, length: Span, state: &State) -> Span {
    Span(length.0.saturating_add(check_allowance(spec, length, state).0))
}

/// What `--check-first` is planned to take, for a job of this length. One at lease 0 gives way during its checks too.
fn check_allowance(spec: &JobSpec, length: Span, state: &State) -> Span {
    if !spec.check_first || length == Span::ZERO || length >= UNLIMITED {
        return Span::ZERO;
    }
    search_length(state)
}

/// What a search for bad trays is planned to take.
pub(crate) fn search_length(state: &State) -> Span {
    Span(state.config().group_checks.iter().map(|check| CHECK_ROUNDS * check.timeout.0).sum())
}

/// The same for a job that has begun, from the commit of its attempt.
pub(crate) fn tenure(job: &Job, state: &State) -> Span {
    let lease = job.attempt().and_then(|attempt| attempt.lease).filter(|_| has_budgets(state));
    lease.unwrap_or_else(|| whole_length(job, state.policy()).min(UNLIMITED))
}

fn whole_length(job: &Job, policy: &Policy) -> Span {
    job.spec.time_limit.map_or(ENDLESS, |limit| Span(limit.0 + job.grace(policy).0))
}

/// When the nodes of a job that has begun are free, or can be taken back.
///
/// Never in the past: a job that should be gone and is not may go at any moment.
pub(crate) fn end_of(job: &Job, state: &State, now: Time) -> Time {
    let end = match job.attempt().and_then(|attempt| attempt.stopped.as_ref()) {
        Some(stopped) => stopped.at + job.notice(state.policy()),
        None if job.awaits_checks() => {
            let tenure = tenure(job, state);
            let allocated = job.attempt().map_or(now, |attempt| attempt.allocated_at);
            now.max(allocated + check_allowance(&job.spec, tenure, state)) + tenure
        }
        None => job.attempt().and_then(|attempt| attempt.committed_at).unwrap_or(now) + tenure(job, state),
    };
    end.max(just_after(now))
}

/// The longest that an extra takes to leave. With or without budgets, it has its warning and its grace.
pub(crate) fn longest_extra_notice(state: &State) -> Span {
    Span(state.policy().grace.0 + state.policy().max_warning().0)
}

pub(crate) fn just_after(time: Time) -> Time {
    Time(time.0.saturating_add(1))
}
