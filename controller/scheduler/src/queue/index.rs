//! The queued jobs by team and class, so that a pass looks at each class and not at each job.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rackem_state::{Job, JobId, Time};

use super::class::{ClassKey, Entry, Group, JobClass, cools_at};
use super::own_priority::UserQueues;
use crate::Tuning;
use crate::cluster::Capacity;
use crate::cluster::jobs::{Rank, has_budgets, is_debug, length};

/// Never used twice.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ClassId {
    pub group: Group,
    number: u64,
}

/// What a class has gained since it was last tried.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Arrival {
    /// It is worth a look at the free nodes.
    Behind,
    /// A new first or shortest job, for which it is worth searching for victims before the next round.
    InFront,
}

/// Where a job is.
#[derive(Debug)]
struct Ticket {
    class: ClassId,
    rank: Rank,
    cools_at: Option<Time>,
    is_debug: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Queue {
    groups: BTreeMap<Group, BTreeMap<ClassId, JobClass>>,
    class_ids: BTreeMap<Arc<ClassKey>, ClassId>,
    classes_made: u64,
    tickets: BTreeMap<JobId, Ticket>,
    cooling: BTreeSet<(Time, JobId)>,
    /// Debug jobs by user. They are in their classes too.
    debug: BTreeMap<String, BTreeMap<Rank, Arc<Job>>>,
    pub arrivals: BTreeMap<ClassId, Arrival>,
    /// Why the jobs of a class could not start, where that was not for lack of nodes.
    pub short_of_channels: imbl::OrdMap<Arc<ClassKey>, rackem_state::Domain>,
    /// Empty where there are budgets.
    pub users: UserQueues,
}

impl Queue {
    pub fn groups(&self) -> impl Iterator<Item = Group> {
        self.groups.keys().copied()
    }

    pub fn has_leased_jobs(&self) -> bool {
        self.groups().next().is_some_and(|group| !group.is_best_effort)
    }

    pub fn classes(&self, group: Group) -> impl Iterator<Item = (ClassId, &JobClass)> {
        self.groups.get(&group).into_iter().flatten().map(|(id, class)| (*id, class))
    }

    pub fn class(&self, id: ClassId) -> Option<&JobClass> {
        self.groups.get(&id.group)?.get(&id)
    }

    pub fn class_of(&self, job: JobId) -> Option<(ClassId, &JobClass)> {
        let id = self.tickets.get(&job)?.class;
        Some((id, self.class(id)?))
    }

    pub fn is_debug(&self, job: JobId) -> bool {
        self.tickets.get(&job).is_some_and(|ticket| ticket.is_debug)
    }

    /// Each user's first.
    pub fn debug_jobs(&self) -> impl Iterator<Item = &Arc<Job>> {
        self.debug.values().filter_map(|jobs| jobs.values().next())
    }

    pub fn next_cooled(&self) -> Option<Time> {
        self.cooling.first().map(|(time, _)| *time)
    }

    /// Moves the jobs that may preempt again to their classes. Returns whether there were any.
    pub fn cool(&mut self, capacity: &Capacity, now: Time, tuning: &Tuning) -> bool {
        let cooled = Vec::from_iter(self.cooling.iter().take_while(|(time, _)| *time <= now).map(|(_, id)| *id));
        for id in &cooled {
            // They wait for the round, like any job whose prospects have changed with time alone.
            if let Some(job) = self.remove(*id) {
                self.file(&job, capacity, now, tuning);
            }
        }
        !cooled.is_empty()
    }

    pub fn remeasure(&mut self, capacity: &Capacity) {
        self.groups.values_mut().flat_map(BTreeMap::values_mut).for_each(|class| class.measure(capacity));
    }

    /// The job must not be here already.
    pub fn insert(&mut self, job: &Arc<Job>, capacity: &Capacity, now: Time, tuning: &Tuning) {
        let (class, arrival) = self.file(job, capacity, now, tuning);
        let known = self.arrivals.entry(class).or_insert(arrival);
        *known = arrival.max(*known);
    }

    fn file(&mut self, job: &Arc<Job>, capacity: &Capacity, now: Time, tuning: &Tuning) -> (ClassId, Arrival) {
        let (state, rank) = (capacity.state(), Rank::of(job));
        let key = Arc::new(ClassKey::of(job, state, now, tuning));
        let (group, is_cooling) = (key.group, key.is_cooling);
        let id = *self.class_ids.entry(key.clone()).or_insert_with(|| {
            self.classes_made += 1;
            ClassId { group, number: self.classes_made }
        });
        let class =
            self.groups.entry(group).or_default().entry(id).or_insert_with(|| JobClass::new(key, rank, capacity));
        let stands_out = class.insert(rank, Entry { job: job.clone(), length: length(job, state) });

        // One that has had its turn gets no second, or it could stay for ever.
        let is_debug = job.attempts.is_empty()
            && is_debug(&job.spec, job.spec.lease(state.config()))
            && (group.team.is_some() || !has_budgets(state));
        if is_debug {
            self.debug.entry(job.user.clone()).or_default().insert(rank, job.clone());
        }
        if !has_budgets(state) {
            self.users.add(job);
        }
        let cools_at = cools_at(job, state, tuning).filter(|_| is_cooling);
        self.cooling.extend(cools_at.map(|time| (time, job.id)));
        self.tickets.insert(job.id, Ticket { class: id, rank, cools_at, is_debug });
        (id, if stands_out && !is_cooling { Arrival::InFront } else { Arrival::Behind })
    }

    /// Gives the job as it was inserted.
    pub fn remove(&mut self, id: JobId) -> Option<Arc<Job>> {
        let ticket = self.tickets.remove(&id)?;
        let classes = self.groups.get_mut(&ticket.class.group)?;
        let class = classes.get_mut(&ticket.class)?;
        let Entry { job, .. } = class.remove(ticket.rank)?;
        if class.is_empty() {
            self.class_ids.remove(&class.key);
            self.short_of_channels.remove(&class.key);
            self.arrivals.remove(&ticket.class);
            classes.remove(&ticket.class);
        }
        if classes.is_empty() {
            self.groups.remove(&ticket.class.group);
        }
        self.users.remove(&job);
        if let Some(time) = ticket.cools_at {
            self.cooling.remove(&(time, id));
        }
        if ticket.is_debug
            && let Some(jobs) = self.debug.get_mut(&job.user)
        {
            jobs.remove(&ticket.rank);
            if jobs.is_empty() {
                self.debug.remove(&job.user);
            }
        }
        Some(job)
    }
}
