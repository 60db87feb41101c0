//! Queued jobs that differ only in rank and length, so that what rules out one rules out every longer one.

use std::collections::BTreeMap;
use std::sync::Arc;

use rackem_state::{Job, Outcome, Shape, Span, State, Time};

use crate::Tuning;
use crate::cluster::Capacity;
use crate::cluster::jobs::{NEVER, Rank, TeamId, team_of};
use crate::placement::Demand;

/// Whose classes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Group {
    /// Its jobs have lease 0.
    pub is_best_effort: bool,
    pub team: Option<TeamId>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ClassKey {
    pub group: Group,
    pub shape: Shape,
    pub account: Option<String>,
    /// Its jobs' owner, if that has a cap on GPUs.
    pub capped_user: Option<String>,
    /// Its jobs' user, if a booking names that user, who may then have nodes that others may not.
    pub booked_user: Option<String>,
    /// Its jobs may preempt nobody.
    pub is_cooling: bool,
}

impl ClassKey {
    pub fn of(job: &Job, state: &State, now: Time, tuning: &Tuning) -> ClassKey {
        let lease = job.spec.lease(state.config());
        let has_cap = state.has_caps() && state.config().user_gpus(&job.user).is_some();
        ClassKey {
            capped_user: has_cap.then(|| job.user.clone()),
            group: Group { is_best_effort: lease == Some(Span::ZERO), team: team_of(job, state.config()) },
            shape: job.shape().clone(),
            account: job.spec.account.clone(),
            booked_user: state.bookings().any(|booking| booking.names_user(&job.user)).then(|| job.user.clone()),
            is_cooling: lease > Some(Span::ZERO) && cools_at(job, state, tuning) > Some(now),
        }
    }
}

/// Until when the job may preempt nobody, because it has failed quickly.
pub(crate) fn cools_at(job: &Job, state: &State, tuning: &Tuning) -> Option<Time> {
    let stopped = job.attempt()?.stopped.as_ref()?;
    match stopped.outcome {
        _ if job.strikes.is_looping(state.restart_rules()) => Some(NEVER),
        Outcome::Failed | Outcome::Stalled | Outcome::Aborted if job.strikes.quick > 0 => {
            Some(stopped.at + tuning.cooling)
        }
        _ => None,
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Entry {
    pub job: Arc<Job>,
    pub length: Span,
}

#[derive(Debug)]
pub(crate) struct JobClass {
    pub key: Arc<ClassKey>,
    pub demand: Option<Demand>,
    /// About how many GPUs each job will have.
    pub gpus: u64,
    /// It may be unable to run without the nodes of the debug pool.
    pub is_confined: bool,
    pub first: Rank,
    pub shortest: Span,
    jobs: BTreeMap<Rank, Entry>,
    /// How many have each length.
    lengths: BTreeMap<Span, usize>,
}

impl JobClass {
    /// The caller adds the job.
    pub fn new(key: Arc<ClassKey>, first: Rank, capacity: &Capacity) -> JobClass {
        let mut class = JobClass {
            key,
            demand: None,
            gpus: 0,
            is_confined: false,
            first,
            shortest: Span(u64::MAX),
            jobs: BTreeMap::new(),
            lengths: BTreeMap::new(),
        };
        class.measure(capacity);
        class
    }

    /// Works out what depends on the nodes' arrangement.
    pub fn measure(&mut self, capacity: &Capacity) {
        let shape = &self.key.shape;
        (self.demand, self.gpus) = (Demand::of(shape, capacity), capacity.gpus_of(shape));
        self.is_confined = crate::debug_pool::is_confined(shape, capacity);
    }

    pub fn first_job(&self) -> Option<&Arc<Job>> {
        self.jobs.values().next().map(|entry| &entry.job)
    }

    /// Among those of the first job's priority.
    pub fn first_that_has_never_run(&self) -> Option<&Arc<Job>> {
        let peers = self.jobs.iter().take_while(|(rank, _)| rank.priority == self.first.priority);
        peers.map(|(_, entry)| &entry.job).find(|job| job.attempts.is_empty())
    }

    /// The first job from this rank on that is no longer than `longest`.
    pub fn next_within(&self, from: std::ops::Bound<Rank>, longest: Span) -> Option<(Rank, &Entry)> {
        if self.shortest > longest {
            return None;
        }
        let mut later = self.jobs.range((from, std::ops::Bound::Unbounded));
        later.find(|(_, entry)| entry.length <= longest).map(|(rank, entry)| (*rank, entry))
    }

    /// Returns whether the job is the first or the shortest, and so may succeed where the others have failed.
    pub fn insert(&mut self, rank: Rank, entry: Entry) -> bool {
        let stands_out = rank <= self.first || entry.length < self.shortest;
        (self.first, self.shortest) = (self.first.min(rank), self.shortest.min(entry.length));
        *self.lengths.entry(entry.length).or_default() += 1;
        self.jobs.insert(rank, entry);
        stands_out
    }

    pub fn remove(&mut self, rank: Rank) -> Option<Entry> {
        let entry = self.jobs.remove(&rank)?;
        match self.lengths.get_mut(&entry.length) {
            Some(count) if *count > 1 => *count -= 1,
            _ => _ = self.lengths.remove(&entry.length),
        }
        self.first = self.jobs.keys().next().copied().unwrap_or(rank);
        self.shortest = self.lengths.keys().next().copied().unwrap_or(Span(u64::MAX));
        Some(entry)
    }

    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }
}
