//! The attempts that have nodes and have not been told to stop, by when their leases end.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rackem_state::{AttemptId, Job, JobId, Need, Span, Time};

use super::capacity::Capacity;
use super::jobs::{Rank, TeamId, has_budgets, is_debug, team_of, tenure};
use super::table::NodeId;

/// Whose job it is, for those that want its place.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Tier {
    /// At lease 0, or a debug job. Once its lease is over, anyone with a lease may have its place.
    BestEffort,
    Leased(Option<TeamId>),
}

impl Tier {
    pub fn team(self) -> Option<Option<TeamId>> {
        if let Tier::Leased(team) = self { Some(team) } else { None }
    }
}

#[derive(Debug)]
pub(crate) struct RunningJob {
    pub id: AttemptId,
    pub rank: Rank,
    pub team: Option<TeamId>,
    pub tier: Tier,
    pub nodes: Arc<[NodeId]>,
    gpus: u64,
    /// Its GPUs, with at least one for each node, so that a job of many CPU nodes does not count as small.
    pub size: u64,
    /// What it has on each node, if that is the same on all.
    pub each: Option<Need>,
    /// When its nodes are free or can be taken back, once it has been committed.
    pub end: Option<Time>,
    /// A stop would undo what it has done since then, if it has told of a checkpoint.
    pub saved_until: Option<Time>,
    /// Its user, if it is a debug job.
    debugger: Option<String>,
    /// Until the commit, as if that had been at once.
    lease_end: Option<Time>,
}

/// A team's unexpired leases.
#[derive(Debug, Clone, Copy, Default)]
struct Leases {
    gpus: u128,
    gpus_by_end: u128,
}

#[derive(Debug, Default)]
pub(crate) struct Running {
    all: BTreeMap<JobId, Arc<RunningJob>>,
    expiries: BTreeSet<(Time, JobId)>,
    leases: BTreeMap<Option<TeamId>, Leases>,
    /// Those past their leases.
    expired: BTreeMap<Tier, BTreeMap<JobId, Arc<RunningJob>>>,
    expired_by_size: BTreeSet<(u64, JobId)>,
    expired_by_priority: BTreeSet<(Tier, i32, JobId)>,
    expired_by_save: BTreeSet<(Tier, Time, JobId)>,
    /// How many debug jobs each user has within their leases.
    debuggers: BTreeMap<String, usize>,
}

impl Running {
    pub fn get(&self, job: JobId) -> Option<&RunningJob> {
        self.all.get(&job).map(Arc::as_ref)
    }

    pub fn iter(&self) -> impl Iterator<Item = &RunningJob> {
        self.all.values().map(Arc::as_ref)
    }

    pub fn is_debugging(&self, user: &str) -> bool {
        self.debuggers.contains_key(user)
    }

    /// Whether it is a debug job within its lease.
    pub fn is_debug(&self, job: JobId) -> bool {
        self.get(job).is_some_and(|running| running.debugger.is_some() && !self.has_expired(job))
    }

    pub fn has_expired(&self, job: JobId) -> bool {
        self.get(job).is_some_and(|running| self.expired_by_size.contains(&(running.size, job)))
    }

    /// The tiers that have jobs past their leases.
    pub fn expired_tiers(&self) -> impl Iterator<Item = Tier> {
        self.expired.keys().copied()
    }

    /// The newest first.
    pub fn expired(&self, tier: Tier) -> impl Iterator<Item = &RunningJob> {
        self.expired.get(&tier).into_iter().flat_map(|jobs| jobs.values().rev()).map(Arc::as_ref)
    }

    /// Those of [`Running::expired`] that have saved their work up to this time or later, the latest first.
    pub fn expired_and_saved(&self, tier: Tier, since: Time) -> impl Iterator<Item = &RunningJob> {
        let saves = self.expired_by_save.range((tier, since, JobId(0))..=(tier, Time(u64::MAX), JobId(u64::MAX)));
        saves.rev().filter_map(|(_, _, job)| self.get(*job))
    }

    /// The size of the largest job past its lease, up to `most`.
    pub fn largest_expired(&self, most: u64) -> Option<u64> {
        self.expired_by_size.range(..=(most, JobId(u64::MAX))).next_back().map(|(gpus, _)| *gpus)
    }

    pub fn lowest_expired_priority(&self, team: Option<TeamId>) -> Option<i32> {
        let (tier, priority, _) = self.expired_by_priority.range((Tier::Leased(team), i32::MIN, JobId(0))..).next()?;
        (*tier == Tier::Leased(team)).then_some(*priority)
    }

    /// The GPU-milliseconds that the team's leases have yet to run.
    pub fn leased(&self, team: TeamId, now: Time) -> u64 {
        let Leases { gpus, gpus_by_end } = self.leases.get(&Some(team)).copied().unwrap_or_default();
        gpus_by_end.saturating_sub(gpus * u128::from(now.0)).try_into().unwrap_or(u64::MAX)
    }

    pub fn next_expiry(&self) -> Option<Time> {
        self.expiries.first().map(|(end, _)| *end)
    }

    /// Returns whether any lease has ended.
    pub fn expire(&mut self, now: Time) -> bool {
        let has_any = self.next_expiry().is_some_and(|end| end <= now);
        while let Some(&(end, job)) = self.expiries.first().filter(|(end, _)| *end <= now) {
            self.expiries.remove(&(end, job));
            let Some(running) = self.all.get(&job).cloned() else { continue };
            self.end_lease(&running);
            self.expired_by_size.insert((running.size, job));
            self.expired_by_priority.insert((running.tier, running.rank.priority.0, job));
            self.expired_by_save.extend(running.saved_until.map(|time| (running.tier, time, job)));
            self.expired.entry(running.tier).or_default().insert(job, running);
        }
        has_any
    }

    /// The job has changed, or is gone.
    pub fn update(&mut self, id: JobId, job: Option<&Job>, capacity: &Capacity, has_debug_pool: bool) {
        let old = self.remove(id);
        let Some((job, (id, attempt))) = job.and_then(|job| Some((job, job.live_attempt()?))) else { return };
        if attempt.stopped.is_some() {
            return;
        }
        let state = capacity.state();
        let lease = attempt.lease.filter(|_| has_budgets(state));
        let is_debug = has_debug_pool && job.attempts.len() == 1 && is_debug(&job.spec, attempt.lease);
        let team = team_of(job, state.config());
        let placed = || attempt.core().filter(|member| !job.spec.shape.role(member.role).rides);
        let is_as_before = |old: &Arc<RunningJob>| {
            old.id == id && old.nodes.iter().map(|node| capacity.nodes.name(*node)).eq(placed().map(|one| &one.node))
        };
        let nodes = match old.filter(is_as_before) {
            Some(old) => old.nodes.clone(),
            None => capacity.nodes.ids_of(placed().map(|member| &member.node)).into(),
        };
        let first =
            attempt.members.first().map(|first| first.resources.amounts()).filter(|_| job.spec.roles.is_empty());
        let running = RunningJob {
            id,
            rank: Rank::of(job),
            team,
            tier: if is_debug || lease == Some(Span::ZERO) { Tier::BestEffort } else { Tier::Leased(team) },
            size: attempt.gpus().max(nodes.len() as u64),
            nodes,
            gpus: attempt.gpus(),
            each: first.filter(|first| attempt.core().all(|member| member.resources.amounts() == *first)),
            end: attempt.committed_at.map(|start| start + tenure(job, state)),
            saved_until: attempt.training.as_ref().and_then(|training| training.saved_until()),
            debugger: is_debug.then(|| job.user.clone()),
            lease_end: lease.map(|lease| attempt.lease_end().unwrap_or(attempt.allocated_at + lease)),
        };
        if let Some(end) = running.lease_end {
            let leases = self.leases.entry(team).or_default();
            leases.gpus += u128::from(running.gpus);
            leases.gpus_by_end += u128::from(running.gpus) * u128::from(end.0);
            self.expiries.extend(attempt.lease_end().map(|end| (end, id.job)));
        }
        if let Some(user) = &running.debugger {
            *self.debuggers.entry(user.clone()).or_default() += 1;
        }
        self.all.insert(id.job, Arc::new(running));
    }

    fn remove(&mut self, job: JobId) -> Option<Arc<RunningJob>> {
        let running = self.all.remove(&job)?;
        if !self.expired_by_size.remove(&(running.size, job)) {
            self.end_lease(&running);
        } else if let Some(jobs) = self.expired.get_mut(&running.tier) {
            self.expired_by_priority.remove(&(running.tier, running.rank.priority.0, job));
            if let Some(time) = running.saved_until {
                self.expired_by_save.remove(&(running.tier, time, job));
            }
            jobs.remove(&job);
            if jobs.is_empty() {
                self.expired.remove(&running.tier);
            }
        }
        Some(running)
    }

    fn end_lease(&mut self, running: &RunningJob) {
        if let Some((end, leases)) = running.lease_end.zip(self.leases.get_mut(&running.team)) {
            leases.gpus -= u128::from(running.gpus);
            leases.gpus_by_end -= u128::from(running.gpus) * u128::from(end.0);
            self.expiries.remove(&(end, running.id.job));
        }
        if let Some(user) = &running.debugger
            && let Some(count) = self.debuggers.get_mut(user)
        {
            *count -= 1;
            if *count == 0 {
                self.debuggers.remove(user);
            }
        }
    }
}
