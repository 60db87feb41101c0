//! Says why a job or a node is as it is, with the same code that decides it.

use std::collections::BTreeMap;

use rackem_state::{Attempt, AttemptId, Job, JobId, JobState, Liveness, Node, Outcome, Shape, State};
use rackem_text::{count, excerpt};
use rackem_topology::hostlist;

use crate::capacity::When;
use crate::placement::{Layout, check_possible, fits, place};
use crate::{Capacity, queue};

/// Explains any number of jobs in one state.
pub struct Explainer<'a> {
    capacity: &'a Capacity,
    head: Option<Option<JobId>>,
    cannot_start: BTreeMap<Shape, Option<String>>,
}

impl<'a> Explainer<'a> {
    /// For the state that `capacity` has followed to.
    pub fn new(capacity: &'a Capacity) -> Explainer<'a> {
        Explainer { capacity, head: None, cannot_start: BTreeMap::new() }
    }

    /// Always `Some` for a pending job.
    pub fn reason(&mut self, job: &Job) -> Option<String> {
        let ending = || job.attempt().and_then(|attempt| ending(job, attempt));
        match job.state {
            JobState::Preparing | JobState::Running | JobState::Completed => None,
            JobState::Pending => Some(match job.attempt().zip(ending()) {
                Some((attempt, ending)) => format!("{}; attempt {} ended: {ending}", self.waiting(job), attempt.number),
                None => self.waiting(job),
            }),
            JobState::Stopping => {
                let parts = ending().into_iter().chain(unanswered(self.capacity.state(), job));
                Some(parts.collect::<Vec<_>>().join("; "))
            }
            JobState::Cancelled => job.cancelled_by.as_ref().map(|user| format!("cancelled by {user}")),
            JobState::Failed | JobState::TimedOut => ending(),
        }
    }

    fn waiting(&mut self, job: &Job) -> String {
        if let Some(user) = &job.held_by {
            return format!("held by {user}");
        }
        let (shape, capacity) = (&job.spec.shape, self.capacity);
        let cannot_start = self.cannot_start.entry(shape.clone()).or_insert_with(|| {
            check_possible(shape, capacity).err().or_else(|| {
                let lacking = !fits(shape, capacity, When::Emptied);
                lacking.then(|| {
                    format!("waiting for nodes to return to service: {}", shortage(shape, capacity, When::Emptied))
                })
            })
        });
        if let Some(reason) = cannot_start {
            return reason.clone();
        }
        match *self.head.get_or_insert_with(|| queue::line(capacity.state()).next(capacity).map(|job| job.id)) {
            Some(head) if head != job.id => format!("queued behind job {head}"),
            _ => match place(shape, capacity).map(|nodes| queue::equip(capacity.state(), shape, &nodes)) {
                None => format!("waiting for resources: {}", shortage(shape, capacity, When::Now)),
                Some(Err(domain)) => format!("waiting for a free IMEX channel in {}", domain.0),
                Some(Ok(_)) => "about to start".into(),
            },
        }
    }
}

fn shortage(shape: &Shape, capacity: &Capacity, when: When) -> String {
    let nodes = shape.nodes as usize;
    let need = match Layout::of(shape, capacity) {
        Layout::Whole { .. } if nodes == 1 => "1 node".into(),
        Layout::Whole { blocks } => format!("{nodes} nodes within {}", count(blocks, "block")),
        Layout::Segments { size } | Layout::WideSegments { size, .. } => {
            format!("{} of {}", count(nodes / size, "segment"), count(size, "node"))
        }
    };
    let mut offers = capacity.offers(&shape.ask, when);
    offers.retain(|offer| offer.fitting > 0);
    offers.sort_by_key(|offer| std::cmp::Reverse(offer.fitting));
    let mut have: Vec<String> =
        offers.iter().take(4).map(|offer| format!("{} in {}", offer.fitting, offer.block)).collect();
    if offers.len() > have.len() {
        have.push(format!("no more in each of {}", count(offers.len() - have.len(), "other block")));
    }
    let state = if when == When::Now { "free" } else { "in service" };
    format!("needs {need}; {state}: {}", if have.is_empty() { "none".into() } else { have.join(", ") })
}

/// Why the attempt was told to stop.
fn ending(job: &Job, attempt: &Attempt) -> Option<String> {
    let stopped = attempt.stopped.as_ref()?;
    let by = stopped.by.as_deref().unwrap_or("the controller");
    Some(match (stopped.outcome, &attempt.first_failure) {
        (Outcome::Completed, _) => "every task succeeded".into(),
        (Outcome::Cancelled, _) => format!("cancelled by {by}"),
        (Outcome::TimedOut, _) => format!("reached its time limit of {}", job.spec.time_limit.unwrap_or_default()),
        (_, Some(failure)) => failure.to_string(),
        (_, None) => format!("requeued by {by}"),
    })
}

fn unanswered(state: &State, job: &Job) -> Option<String> {
    let (id, attempt) = job.live_attempt()?;
    let nodes = attempt.members.iter().filter_map(|member| state.node(&member.node));
    let silent = nodes.filter(|node| node.liveness != Liveness::Alive && node.hold(id).is_some());
    let names = hostlist::compress(silent.map(|node| &node.name));
    (!names.is_empty()).then(|| format!("no answer from {}", excerpt(&names, 200)))
}

/// Everything that keeps work off the node, or part of it.
pub fn node_reason(state: &State, node: &Node) -> Option<String> {
    let is_over =
        |id: AttemptId| state.job(id.job).and_then(|job| job.live_attempt()).is_none_or(|(live, _)| live != id);
    let leftovers = node.holds.iter().filter(|hold| is_over(hold.attempt)).map(|hold| {
        format!(
            "the end of {} is unconfirmed, so its resources and channel {} are withheld",
            hold.attempt, hold.channel.0
        )
    });
    let reasons: Vec<String> = ((node.liveness != Liveness::Alive).then(|| "not answering".to_owned()).into_iter())
        .chain(node.drain.clone())
        .chain(node.fault.clone())
        .chain(node.backoff.as_ref().map(|backoff| format!("backing off after {}", backoff.reason)))
        .chain(leftovers.take(4))
        .collect();
    (!reasons.is_empty()).then(|| reasons.join("; "))
}
