//! The queued jobs, in lines of those that fare alike, so that a pass looks at each line and not at each job.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rackem_state::{Config, Job, JobId, Outcome, Shape, Span, State, Time};

use crate::Capacity;
use crate::lane::is_debug;
use crate::own_priority::UserQueues;
use crate::timeline::{NEVER, Rank, Seeker};

/// The team of a job that charges none, and of every job where there are no budgets.
pub(crate) const NO_TEAM: usize = usize::MAX;
/// A job that was preempted or failed quickly evicts nobody for this long, which stops cascades.
const COOLING: Span = Span::minutes(10);

pub(crate) fn team_of(job: &Job, config: &Config) -> usize {
    let place = job.spec.account.as_deref().and_then(|account| config.place_of_budget(account));
    place.filter(|place| config.is_team(*place)).unwrap_or(NO_TEAM)
}

/// Jobs of one account, shape and length.
#[derive(Debug)]
pub(crate) struct Line {
    /// Equal shapes have equal numbers, and the numbers are small.
    pub shape: usize,
    pub nodes: usize,
    /// On each node. `None` is all of them.
    pub gpus: Option<u32>,
    pub length: Span,
    /// Its jobs may evict nobody.
    pub is_cooling: bool,
    pub first: Rank,
    /// Since when the first has been in the queue.
    pub since: Time,
    /// About how many GPUs each will have.
    pub all_gpus: u64,
    account: Option<String>,
    jobs: BTreeSet<Rank>,
}

/// Whose lines: a team's, at lease 0 (`true`) or with a lease.
pub(crate) type Group = (bool, usize);

#[derive(Debug)]
struct Ticket {
    group: Group,
    job: Arc<Job>,
    shape: usize,
    length: Span,
    cools_at: Option<Time>,
    is_debug: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Backlog {
    tickets: BTreeMap<JobId, Ticket>,
    pub groups: BTreeMap<Group, Vec<Line>>,
    /// Each shape's number, and how many jobs have it.
    shapes: BTreeMap<Shape, (usize, usize)>,
    unused_numbers: Vec<usize>,
    /// How often a number has gone to a new shape.
    pub renumberings: u64,
    cooling: BTreeSet<(Time, JobId)>,
    /// Debug jobs by user. They are in their lines too.
    pub debug: BTreeMap<String, BTreeSet<Rank>>,
    /// Jobs with a claim, which are in no line.
    pub claimants: BTreeSet<JobId>,
    /// Jobs that keep nodes after a fault, queued or still stopping. They are in no line either.
    pub kept: BTreeSet<JobId>,
    /// Jobs that have come to the front of a line since this was last cleared, with their teams.
    pub fresh: BTreeMap<JobId, usize>,
    /// Empty where there are budgets.
    pub users: UserQueues,
}

impl Line {
    fn is_for(&self, ticket: &Ticket) -> bool {
        (self.shape, self.length, self.is_cooling) == (ticket.shape, ticket.length, ticket.cools_at.is_some())
            && self.account == ticket.job.spec.account
    }
}

/// Since when the job has been in the queue.
fn queued_at(job: &Job) -> Time {
    job.attempt().and_then(|attempt| attempt.ended_at).unwrap_or(job.eligible_at())
}

/// Until when the job may evict nobody.
pub(crate) fn cools_at(job: &Job, state: &State) -> Option<Time> {
    let stopped = job.attempt()?.stopped.as_ref()?;
    match stopped.outcome {
        _ if job.strikes.is_looping(state.restart_rules()) => Some(NEVER),
        Outcome::Preempted => Some(stopped.at + COOLING),
        Outcome::Failed | Outcome::Stalled | Outcome::Aborted if job.strikes.quick > 0 => Some(stopped.at + COOLING),
        _ => None,
    }
}

impl Backlog {
    pub fn lines(&self, group: Group) -> &[Line] {
        self.groups.get(&group).map_or(&[], Vec::as_slice)
    }

    pub fn is_debug(&self, job: JobId) -> bool {
        self.tickets.get(&job).is_some_and(|ticket| ticket.is_debug)
    }

    pub fn next_cooled(&self) -> Option<Time> {
        self.cooling.first().map(|(time, _)| *time)
    }

    /// Returns whether any job has cooled.
    pub fn cool(&mut self, capacity: &Capacity, now: Time) -> bool {
        let cooled: Vec<JobId> = self.cooling.iter().take_while(|(time, _)| *time <= now).map(|(_, id)| *id).collect();
        for id in &cooled {
            self.update(*id, capacity, now);
            self.fresh.remove(id);
        }
        !cooled.is_empty()
    }

    /// The job has changed, or is gone.
    pub fn update(&mut self, id: JobId, capacity: &Capacity, now: Time) {
        let state = capacity.state();
        self.remove(id);
        self.kept.extend(state.job(id).and_then(|job| job.kept.as_ref()).map(|_| id));
        let Some(job) = state.job(id).filter(|job| job.is_queued()) else { return };
        self.claimants.extend(job.claim.as_ref().map(|_| id));
        if job.claim.is_some() || job.kept.is_some() {
            return;
        }
        let (config, rank, next) = (state.config(), Rank::of(job), self.shapes.len());
        let (team, lease) = (team_of(job, config), job.spec.lease(config));
        if !self.shapes.contains_key(job.shape()) {
            self.renumberings += 1;
            self.shapes.insert(job.shape().clone(), (self.unused_numbers.pop().unwrap_or(next), 0));
        }
        let Some((shape, users)) = self.shapes.get_mut(job.shape()) else { return };
        *users += 1;
        let ticket = Ticket {
            group: (lease == Some(Span::ZERO), team),
            job: job.clone(),
            shape: *shape,
            length: Seeker::of(job, state).length,
            cools_at: cools_at(job, state).filter(|time| *time > now && lease > Some(Span::ZERO)),
            // One that has had its turn gets no second, or it could stay for ever.
            is_debug: job.attempts.is_empty() && is_debug(&job.spec, lease) && (lease.is_none() || team != NO_TEAM),
        };
        let lines = self.groups.entry(ticket.group).or_default();
        let place = lines.iter().position(|line| line.is_for(&ticket)).unwrap_or_else(|| {
            lines.push(Line {
                shape: ticket.shape,
                nodes: job.spec.shape.nodes as usize,
                gpus: job.spec.shape.ask.gpus,
                length: ticket.length,
                is_cooling: ticket.cools_at.is_some(),
                first: rank,
                since: queued_at(job),
                all_gpus: capacity.gpus_of(job),
                account: job.spec.account.clone(),
                jobs: BTreeSet::new(),
            });
            lines.len() - 1
        });
        let line = &mut lines[place];
        line.jobs.insert(rank);
        if rank < line.first {
            (line.first, line.since) = (rank, queued_at(job));
        }
        self.fresh.extend((line.first == rank && lease > Some(Span::ZERO) && !line.is_cooling).then_some((id, team)));
        self.cooling.extend(ticket.cools_at.map(|time| (time, id)));
        if ticket.is_debug {
            self.debug.entry(job.user.clone()).or_default().insert(rank);
        }
        if config.budgets.is_empty() {
            self.users.add(job);
        }
        self.tickets.insert(id, ticket);
    }

    fn remove(&mut self, id: JobId) {
        self.claimants.remove(&id);
        self.kept.remove(&id);
        let Some(ticket) = self.tickets.remove(&id) else { return };
        let (job, rank) = (&ticket.job, Rank::of(&ticket.job));
        let lines = self.groups.entry(ticket.group).or_default();
        if let Some(place) = lines.iter().position(|line| line.is_for(&ticket)) {
            lines[place].jobs.remove(&rank);
            match lines[place].jobs.first() {
                Some(&first) => {
                    (lines[place].first, lines[place].since) =
                        (first, self.tickets.get(&first.job).map_or(Time(0), |ticket| queued_at(&ticket.job)))
                }
                None => drop(lines.swap_remove(place)),
            }
        }
        if lines.is_empty() {
            self.groups.remove(&ticket.group);
        }
        match self.shapes.get_mut(job.shape()) {
            Some((_, users)) if *users > 1 => *users -= 1,
            _ => self.unused_numbers.extend(self.shapes.remove(job.shape()).map(|(number, _)| number)),
        }
        self.fresh.remove(&id);
        self.users.remove(job);
        ticket.cools_at.inspect(|time| _ = self.cooling.remove(&(*time, id)));
        match self.debug.get_mut(&job.user).filter(|_| ticket.is_debug) {
            Some(jobs) if jobs.len() > 1 => drop(jobs.remove(&rank)),
            Some(_) => drop(self.debug.remove(&job.user)),
            None => {}
        }
    }
}
