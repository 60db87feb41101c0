//! The scheduler's indexes of the state, kept in step with it at a cost that follows what changed.

use std::collections::BTreeMap;
use std::sync::Arc;

use rackem_state::{Claim, Job, JobId, NodeName, Span, State, Time};

use crate::Capacity;
use crate::backlog::Backlog;
use crate::sharing::FairTree;
use crate::tenants::Tenants;
use crate::timeline::{Owner, Reservation, Timeline, Window, longest_notice};

/// What has happened since someone last took the news.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct News {
    pub any: bool,
    /// How many nodes have more free.
    pub freed: usize,
    pub service: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Books {
    pub capacity: Capacity,
    pub backlog: Backlog,
    pub tenants: Tenants,
    pub timeline: Timeline,
    pub tree: FairTree,
    /// With no budgets: the reservations that have been made so far.
    pub reservations: BTreeMap<JobId, Reservation>,
    /// The places of each claim's nodes and spares.
    claimed: BTreeMap<JobId, (Claim, [Vec<usize>; 2])>,
    pub news: News,
    /// Grows whenever a line that failed to start might now succeed.
    pub openings: u64,
    /// How often the timeline has been made anew.
    pub drawings: u64,
}

impl Books {
    pub fn state(&self) -> &State {
        self.capacity.state()
    }

    pub fn has_budgets(&self) -> bool {
        !self.state().config().budgets.is_empty()
    }

    /// Whether enough has come free to plan every reservation again. That work follows the size of the cluster, as
    /// does the number of gangs that end, so on the largest clusters it takes a larger gang.
    pub fn is_much_freed(&self, news: &News) -> bool {
        news.freed > (self.capacity.spots.len() / 512).max(16)
    }

    pub fn job(&self, id: JobId) -> Option<Arc<Job>> {
        self.state().job(id).cloned()
    }

    /// Of a job that has or keeps nodes: whether it is on its way off them.
    pub fn is_leaving(&self, job: JobId) -> bool {
        self.tenants.get(job).is_none() && !self.backlog.kept.contains(&job)
    }

    /// The queued jobs with a claim.
    pub fn claimants(&self) -> impl Iterator<Item = (&Arc<Job>, &Claim)> {
        let jobs = self.backlog.claimants.iter().filter_map(|id| self.state().job(*id));
        jobs.filter_map(|job| Some((job, job.claim.as_ref()?)))
    }

    /// The places of the job's claimed nodes, and of its spares.
    pub fn claimed(&self, job: JobId) -> [&[usize]; 2] {
        self.claimed.get(&job).map_or([&[], &[]], |(_, [nodes, spares])| [nodes, spares])
    }

    pub fn names(&self, nodes: &[usize]) -> Arc<Vec<NodeName>> {
        Arc::new(nodes.iter().map(|node| self.capacity.name_of(*node).clone()).collect())
    }

    pub fn follow(&mut self, state: &State, now: Time) {
        let is_reconfigured = state.config() != self.state().config();
        let renumberings = self.backlog.renumberings;
        let changes = self.capacity.update(state);
        let unfinished = || state.jobs().filter(|job| !job.state.is_finished());
        if is_reconfigured {
            (self.tree, self.backlog) = (FairTree::of(state.config()), Backlog::default());
            unfinished().for_each(|job| self.backlog.update(job.id, &self.capacity, now));
        } else {
            changes.jobs.iter().for_each(|id| self.backlog.update(*id, &self.capacity, now));
        }
        if changes.rearranged {
            (self.tenants, self.claimed, self.reservations, self.timeline.lane) = Default::default();
            unfinished().for_each(|job| self.tenants.update(job.id, Some(job), &self.capacity));
        } else {
            changes
                .jobs
                .iter()
                .for_each(|id| self.tenants.update(*id, state.job(*id).map(Arc::as_ref), &self.capacity));
        }
        let has_time_told = self.tenants.expire(now) | self.backlog.cool(&self.capacity, now);
        self.news.any |=
            has_time_told || changes.service || changes.windows || changes.freed > 0 || !changes.jobs.is_empty();
        self.news.freed += changes.freed;
        self.news.service |= changes.service;
        self.openings += u64::from(
            changes.freed > 0 || changes.service || changes.windows || renumberings != self.backlog.renumberings,
        );

        self.claimed.retain(|id, (claim, _)| state.job(*id).is_some_and(|job| job.claim.as_ref() == Some(claim)));
        for job in self.backlog.claimants.iter().filter_map(|id| state.job(*id)) {
            let Some(claim) = job.claim.as_ref().filter(|_| !self.claimed.contains_key(&job.id)) else { continue };
            let places = |names: &Arc<Vec<NodeName>>| self.capacity.places_of(names.iter());
            self.claimed.insert(job.id, (claim.clone(), [&claim.nodes, &claim.spares].map(places)));
        }
        self.timeline.now = now;
        if changes.windows {
            self.redraw();
        }
    }

    /// Makes the timeline anew.
    pub fn redraw(&mut self) {
        let (capacity, state) = (&self.capacity, self.capacity.state());
        let mut timeline = Timeline::new(capacity, self.timeline.now);
        timeline.lane = std::mem::take(&mut self.timeline.lane);
        for (id, reservation) in &self.reservations {
            state.job(*id).inspect(|job| timeline.reserve(capacity, job, reservation));
        }
        for (id, (claim, [nodes, spares])) in &self.claimed {
            let Some(job) = state.job(*id).filter(|job| !claim.firm || job.spec.shape.exclusive) else { continue };
            let length = Span(longest_notice(state.policy()).0 + job.spec.lease(state.config()).unwrap_or_default().0);
            let end = claim.due.max(claim.spares_due) + length;
            for (start, nodes) in [(claim.due, nodes), (claim.spares_due, spares)] {
                timeline.set_aside(
                    capacity,
                    job,
                    Window { start, end, owner: Owner::Promise(*id) },
                    nodes.iter().copied(),
                );
            }
        }
        (self.timeline, self.drawings) = (timeline, self.drawings + 1);
    }
}
