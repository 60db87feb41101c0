//! The attempts that have nodes and have not been told to stop, by when their leases end.

use std::collections::{BTreeMap, BTreeSet};

use rackem_state::{AttemptId, Job, JobId, Need, Span, Time};

use crate::Capacity;
use crate::backlog::team_of;
use crate::lane::{self, is_debug};
use crate::timeline::{Rank, tenure};

#[derive(Debug, Clone)]
pub(crate) struct Tenant {
    pub id: AttemptId,
    pub rank: Rank,
    pub team: usize,
    pub nodes: Vec<usize>,
    pub gpus: u64,
    /// What it has on each node, if that is the same on all.
    pub each: Option<Need>,
    /// When its nodes are free or can be taken back, once it has been committed.
    pub end: Option<Time>,
    /// It runs at lease 0, or it came as a debug job; either way anyone may have its place once its lease is over.
    pub is_guest: bool,
    /// Its user, if it is a debug job.
    debugger: Option<String>,
    /// Until the commit, as if that had been at once.
    lease_end: Option<Time>,
    is_lease_known: bool,
}

/// A team's unexpired leases.
#[derive(Debug, Clone, Copy, Default)]
struct Leases {
    gpus: u128,
    gpus_by_end: u128,
}

#[derive(Debug, Default)]
pub(crate) struct Tenants {
    all: BTreeMap<JobId, Tenant>,
    expiries: BTreeSet<(Time, JobId)>,
    leases: BTreeMap<usize, Leases>,
    /// Those past their leases: guests, and the others by team.
    pub guests: BTreeSet<JobId>,
    pub expired: BTreeMap<usize, BTreeSet<JobId>>,
    by_size: BTreeSet<(u64, JobId)>,
    /// How many debug jobs each user has within their leases.
    debuggers: BTreeMap<String, usize>,
}

impl Tenants {
    pub fn get(&self, job: JobId) -> Option<&Tenant> {
        self.all.get(&job)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Tenant> {
        self.all.values()
    }

    pub fn is_debugging(&self, user: &str) -> bool {
        self.debuggers.contains_key(user)
    }

    /// Whether it is a debug job within its lease.
    pub fn is_debug(&self, job: JobId) -> bool {
        self.get(job).is_some_and(|tenant| tenant.debugger.is_some() && !self.guests.contains(&job))
    }

    /// Those past their leases, the largest first.
    pub fn largest_expired(&self) -> impl Iterator<Item = &Tenant> {
        self.by_size.iter().rev().filter_map(|(_, job)| self.get(*job))
    }

    pub fn has_expired(&self, job: JobId) -> bool {
        let is_listed = |tenant: &Tenant| self.expired.get(&tenant.team).is_some_and(|jobs| jobs.contains(&job));
        self.guests.contains(&job) || self.get(job).is_some_and(is_listed)
    }

    /// The GPU-milliseconds that the team's leases have yet to run.
    pub fn leased(&self, team: usize, now: Time) -> u64 {
        let Leases { gpus, gpus_by_end } = self.leases.get(&team).copied().unwrap_or_default();
        gpus_by_end.saturating_sub(gpus * u128::from(now.0)).try_into().unwrap_or(u64::MAX)
    }

    pub fn next_expiry(&self) -> Option<Time> {
        self.expiries.first().map(|(end, _)| *end)
    }

    /// Returns whether any lease has ended.
    pub fn expire(&mut self, now: Time) -> bool {
        let mut any = false;
        while let Some(&(_, job)) = self.expiries.first().filter(|(end, _)| *end <= now) {
            let Some(tenant) = self.remove(job) else { break };
            match tenant.is_guest {
                true => self.guests.insert(job),
                false => self.expired.entry(tenant.team).or_default().insert(job),
            };
            self.by_size.insert((tenant.gpus, job));
            self.all.insert(job, Tenant { lease_end: None, is_lease_known: false, ..tenant });
            any = true;
        }
        any
    }

    /// The job has changed, or is gone.
    pub fn update(&mut self, id: JobId, job: Option<&Job>, capacity: &Capacity) {
        let old = self.remove(id);
        let Some((job, (id, attempt))) = job.and_then(|job| Some((job, job.live_attempt()?))) else { return };
        if attempt.stopped.is_some() {
            return;
        }
        let config = capacity.state().config();
        let places = || capacity.places_of(attempt.with_spares().map(|member| &member.node));
        let is_debug = job.attempts.len() == 1 && is_debug(&job.spec, attempt.lease) && lane::size(capacity) > 0;
        let tenant = Tenant {
            id,
            rank: Rank::of(job),
            team: team_of(job, config),
            nodes: old
                .filter(|old| old.id == id && old.nodes.len() == attempt.with_spares().count())
                .map_or_else(places, |old| old.nodes),
            gpus: attempt.gpus(),
            each: attempt
                .members
                .first()
                .map(|first| first.resources.amounts())
                .filter(|first| attempt.with_spares().all(|member| member.resources.amounts() == *first)),
            end: attempt.committed_at.map(|start| start + tenure(job, capacity.state())),
            is_guest: is_debug || attempt.lease == Some(Span::ZERO),

            debugger: is_debug.then(|| job.user.clone()),
            lease_end: attempt.lease_end().or(attempt.lease.map(|lease| attempt.allocated_at + lease)),
            is_lease_known: attempt.lease_end().is_some(),
        };
        if let Some(end) = tenant.lease_end {
            let leases = self.leases.entry(tenant.team).or_default();
            leases.gpus += u128::from(tenant.gpus);
            leases.gpus_by_end += u128::from(tenant.gpus) * u128::from(end.0);
            self.expiries.extend(tenant.is_lease_known.then_some((end, id.job)));
        }
        if let Some(user) = &tenant.debugger {
            *self.debuggers.entry(user.clone()).or_default() += 1;
        }
        self.all.insert(id.job, tenant);
    }

    fn remove(&mut self, job: JobId) -> Option<Tenant> {
        let tenant = self.all.remove(&job)?;
        if self.guests.remove(&job) || self.expired.get_mut(&tenant.team).is_some_and(|jobs| jobs.remove(&job)) {
            self.by_size.remove(&(tenant.gpus, job));
            return Some(tenant);
        }
        if let Some((end, leases)) = tenant.lease_end.zip(self.leases.get_mut(&tenant.team)) {
            leases.gpus -= u128::from(tenant.gpus);
            leases.gpus_by_end -= u128::from(tenant.gpus) * u128::from(end.0);
            self.expiries.remove(&(end, job));
        }
        match tenant.debugger.as_ref().and_then(|user| Some((user, self.debuggers.get_mut(user)?))) {
            Some((_, count)) if *count > 1 => *count -= 1,
            Some((user, _)) => drop(self.debuggers.remove(user)),
            None => {}
        }
        Some(tenant)
    }
}
