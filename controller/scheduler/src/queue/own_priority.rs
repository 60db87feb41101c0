//! With no budgets, a priority that a user raises orders only that user's jobs.
//!
//! Each job brings a place in the queue, by its age. The user's first jobs by priority get the first of the user's
//! places, so everyone else's jobs stay where they were.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use rackem_state::command::Reorder;
use rackem_state::{Job, JobId, QueuePlace};

/// How many of a user's places are kept in order. It bounds what one submission moves, and is more than can have
/// reservations. The rest are put in order as they come to the front.
const FRONT: usize = 32;

/// Orders one user's jobs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Urgency {
    priority: Reverse<i32>,
    age: QueuePlace,
    job: JobId,
}

impl Urgency {
    fn of(job: &Job) -> Urgency {
        Urgency { priority: Reverse(job.spec.priority), age: job.own_place(), job: job.id }
    }
}

/// One user's queued jobs, less those whose priority counts against everyone.
#[derive(Debug, Default)]
struct UserQueue {
    by_place: BTreeMap<QueuePlace, Urgency>,
    by_priority: BTreeSet<Urgency>,
    /// How many have been raised or moved. With none, the two orders are the same.
    unusual: usize,
}

#[derive(Debug, Default)]
pub(crate) struct UserQueues {
    queues: BTreeMap<String, UserQueue>,
    /// Those whose front may be out of order.
    unchecked: BTreeSet<String>,
}

fn is_unusual(job: &Job) -> bool {
    job.has_own_priority || job.traded.is_some()
}

impl UserQueues {
    pub fn add(&mut self, job: &Job) {
        if job.queue_priority() != 0 {
            return;
        }
        let (queue, key) = (self.queues.entry(job.user.clone()).or_default(), Urgency::of(job));
        queue.by_place.insert(job.queue_place(), key);
        queue.by_priority.insert(key);
        queue.unusual += usize::from(is_unusual(job));
        if queue.unusual > 0 {
            self.unchecked.insert(job.user.clone());
        }
    }

    /// `job` is as it was added.
    pub fn remove(&mut self, job: &Job) {
        let key = Urgency::of(job);
        let Some(queue) = self.queues.get_mut(&job.user).filter(|_| job.queue_priority() == 0) else { return };
        if !queue.by_priority.remove(&key) {
            return;
        }
        // In a trade, another job may have taken the place already.
        if queue.by_place.get(&job.queue_place()) == Some(&key) {
            queue.by_place.remove(&job.queue_place());
        }
        queue.unusual -= usize::from(is_unusual(job));
        if queue.unusual > 0 {
            self.unchecked.insert(job.user.clone());
        } else if queue.by_priority.is_empty() {
            self.queues.remove(&job.user);
        }
    }

    /// The trade that puts the next user's front in order.
    pub fn next_trade(&mut self) -> Option<Reorder> {
        while let Some(user) = self.unchecked.pop_first() {
            let Some(queue) = self.queues.get(&user) else { continue };
            let (present, wanted) = (queue.by_place.values().take(FRONT), queue.by_priority.iter().take(FRONT));
            if !present.clone().eq(wanted.clone()) {
                let concerned = BTreeSet::from_iter(present.chain(wanted));
                return Some(Reorder { jobs: concerned.into_iter().map(|key| key.job).collect() });
            }
        }
        None
    }
}
