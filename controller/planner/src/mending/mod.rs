//! Restarts the gangs that keep their nodes after a fault, ahead of the queue.
//!
//! A gang that finds no replacement keeps its nodes for up to `keep_gang`, and is then queued like any other.

mod search;

use rackem_state::command::Keep;
use rackem_state::{Command, Job, JobState, Span, State, Time};
use search::Search;

use crate::books::Books;
use crate::pass::Pass;
use crate::placement::Request;
use crate::sharing::{Eviction, Field};
use crate::start::equip;
use crate::timeline::Seeker;

/// A gang with more nodes than this waits less in proportion, since they all lie idle.
const FULL_WAIT_NODES: u64 = 256;

/// `victims` gives those whom a gang may preempt, if it may preempt at all. Returns whether anything changed.
pub(crate) fn run(pass: &mut Pass, victims: &dyn Fn(&Books, &Job) -> Option<Field>) -> bool {
    let before = pass.commands.len();
    for job in Vec::from_iter(pass.books.backlog.kept.iter().filter_map(|id| pass.books.job(*id))) {
        if job.claim.is_none() && !pass.is_full() && !mend(pass, &job, victims) {
            pass.issue(Command::Keep(Keep { attempt: job.next_attempt(), nodes: Vec::new() }));
        }
    }
    pass.commands.len() > before
}

/// When the first gang that is waiting must let go.
pub(crate) fn next_deadline(books: &Books) -> Option<Time> {
    let jobs = books.backlog.kept.iter().filter_map(|id| books.state().job(*id)).filter(|job| job.claim.is_none());
    jobs.filter_map(|job| deadline(job, books.state())).min()
}

fn deadline(job: &Job, state: &State) -> Option<Time> {
    let (attempt, policy) = (job.attempt()?, state.policy());
    // Only a fenced attempt can take longer than this to end.
    let ended = attempt.ended_at.unwrap_or(attempt.stopped.as_ref()?.at + job.notice(policy) + policy.lost_timeout);
    Some(ended + patience(job, state))
}

/// How long the gang waits for a replacement.
pub(crate) fn patience(job: &Job, state: &State) -> Span {
    let whole = if is_in_turn(job) { state.config().health.keep_gang.0 } else { 0 };
    Span(whole.min(whole.saturating_mul(FULL_WAIT_NODES) / u64::from(job.spec.shape.nodes)))
}

/// Whether it was stopped in the first three quarters of the lease with which it left the queue. A restart begins
/// a new lease, so later it would delay others by far more than it had left; and a large gang may fail so often
/// that none of its leases would end.
fn is_in_turn(job: &Job) -> bool {
    let first = job.attempts.iter().rev().find(|attempt| !attempt.mended).or(job.attempts.first());
    let stopped = job.attempt().and_then(|attempt| attempt.stopped.as_ref());
    let lease = first.and_then(|first| first.lease_end().zip(first.lease));
    lease.zip(stopped).is_none_or(|((end, lease), stopped)| stopped.at + Span(lease.0 / 4) < end)
}

/// Returns whether the job is to go on keeping its nodes, or has restarted.
fn mend(pass: &mut Pass, job: &Job, victims: &dyn Fn(&Books, &Job) -> Option<Field>) -> bool {
    let (books, shape) = (&*pass.books, job.next_shape());
    let may_wait = deadline(job, books.state()).is_some_and(|time| pass.now < time);
    let Some(search) = Request::new(&shape, &books.capacity).ok().and_then(|request| Search::new(books, job, request))
    else {
        return false;
    };
    if job.state == JobState::Stopping {
        // The queue would take a free tray while the survivors stop.
        let nodes = books.names(&search.free_replacements()).to_vec();
        if may_wait && !nodes.is_empty() {
            pass.issue(Command::Keep(Keep { attempt: job.next_attempt(), nodes }));
        }
        return may_wait;
    }
    let Some(Eviction { nodes, victims }) = search.run(&|| victims(books, job)) else { return may_wait };
    let has_moved = match equip(&search.request, &nodes, |spot| spot.node.free()) {
        Ok(gang) if victims.is_empty() && gang.len() == nodes.len() => pass.allocate(job, gang),
        _ => pass.preempt(Ok(job), &nodes, &victims),
    };
    has_moved || may_wait
}

impl Books {
    /// The kept nodes that the job could run on once its own tasks have left them. Sorted.
    pub fn kept_nodes(&self, job: &Job, request: &Request, seeker: &Seeker) -> Vec<usize> {
        let mut nodes = self.capacity.places_of(job.kept.iter().flat_map(|kept| kept.iter()));
        nodes.retain(|node| {
            let spot = &self.capacity.spots[*node];
            spot.in_service
                && request.suits(*node)
                && request.need(*node).is_some_and(|need| self.state().has_room(&spot.node, job.id, need, |_| false))
                && !self.timeline.is_barred(*node, seeker, self.timeline.now, |_| true)
        });
        nodes
    }
}
