//! What counts against the caps on GPUs, and which cap a job waits for.
//!
//! The tally is an index: it is not stored, and exists only while the configuration has a cap or a closed partition.

use std::collections::BTreeMap;

use imbl::OrdMap;

use crate::attempt::gpus_of;
use crate::{CapScope, Config, Job, Shape, Span, State, lineage};

/// What jobs have, or have been told that they will have.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
struct Gpus {
    /// Those that would not give way to a job that waits.
    firm: u64,
    /// Beyond their jobs' least sizes.
    extras: u64,
}

impl Gpus {
    /// A rank that waits for a new node keeps its part, so that a restart never finds the cap used up.
    fn held_by(job: &Job) -> Gpus {
        let is_live = job.state.has_nodes();
        let Some(attempt) = job.attempt().filter(|_| is_live || job.kept.is_some()) else {
            let firm = job.claim.as_ref().map_or(0, |claim| job.spec.shape.gpus(0) + claim.whole_node_gpus);
            return Gpus { firm, extras: 0 };
        };
        let firm = gpus_of(attempt.with_spares().filter(|member| !member.extra));
        Gpus { firm, extras: if is_live { attempt.extra_gpus() } else { 0 } }
    }

    fn combine(self, other: Gpus, with: fn(u64, u64) -> u64) -> Gpus {
        Gpus { firm: with(self.firm, other.firm), extras: with(self.extras, other.extras) }
    }
}

/// A number of GPUs, some of which may be on nodes that have yet to be chosen.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Wanted {
    counted: u64,
    whole_nodes: u64,
}

impl Wanted {
    fn by(shape: &Shape) -> Wanted {
        let counted = shape.gpus(0);
        Wanted { counted, whole_nodes: shape.gpus(1) - counted }
    }

    fn exactly(counted: u64) -> Wanted {
        Wanted { counted, whole_nodes: 0 }
    }

    fn total(self, per_node: u32) -> u64 {
        self.counted + self.whole_nodes * u64::from(per_node)
    }
}

/// Queued jobs with leases that stand alike under every cap. They sort by account, and then by user.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Waiting {
    account: String,
    user: String,
    gpus: Wanted,
    /// They count against their caps already.
    has_room: bool,
}

impl Waiting {
    fn of(job: &Job, config: &Config) -> Option<Waiting> {
        let has_room = job.counts_against_caps();
        let is_wanting = job.is_queued()
            && job.spec.lease(config) > Some(Span::ZERO)
            && (has_room || config.closed_partition(&job.spec.shape).is_none());
        let account = job.spec.account.as_ref().filter(|_| is_wanting)?.clone();
        let gpus = if has_room { Wanted::exactly(Gpus::held_by(job).firm) } else { Wanted::by(&job.spec.shape) };
        Some(Waiting { account, user: job.user.clone(), gpus, has_room })
    }
}

/// What each user and budget holds, and what waits. A report keeps one of its own as it goes through the past.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct CapTally {
    by_user: OrdMap<String, Gpus>,
    /// Each with those below it.
    by_account: OrdMap<String, Gpus>,
    waiting: OrdMap<Waiting, u64>,
}

fn adjust(sums: &mut OrdMap<String, Gpus>, name: &str, gpus: Gpus, change: fn(u64, u64) -> u64) {
    let new = sums.get(name).copied().unwrap_or_default().combine(gpus, change);
    if new == Gpus::default() {
        sums.remove(name);
    } else {
        sums.insert(name.to_owned(), new);
    }
}

impl CapTally {
    /// Follows a change to one job.
    pub(crate) fn follow(&mut self, old: Option<&Job>, new: Option<&Job>, config: &Config) {
        if let Some(job) = old {
            self.count(job, config, u64::saturating_sub);
        }
        if let Some(job) = new {
            self.count(job, config, u64::saturating_add);
        }
    }

    fn count(&mut self, job: &Job, config: &Config, change: fn(u64, u64) -> u64) {
        self.adjust_held(&job.user, job.spec.account.as_deref(), Gpus::held_by(job), change);
        if let Some(kind) = Waiting::of(job, config) {
            self.adjust_waiting(kind, change);
        }
    }

    /// Adds or subtracts, by `change`, the GPUs of a job that runs.
    pub fn count_running(&mut self, user: &str, account: Option<&str>, gpus: u64, change: fn(u64, u64) -> u64) {
        self.adjust_held(user, account, Gpus { firm: gpus, extras: 0 }, change);
    }

    /// The same, for a job that waits for a lease.
    pub fn count_waiting(&mut self, user: &str, account: &str, gpus: u64, change: fn(u64, u64) -> u64) {
        let kind = Waiting { account: account.into(), user: user.into(), gpus: Wanted::exactly(gpus), has_room: false };
        self.adjust_waiting(kind, change);
    }

    fn adjust_held(&mut self, user: &str, account: Option<&str>, gpus: Gpus, change: fn(u64, u64) -> u64) {
        if gpus == Gpus::default() {
            return;
        }
        adjust(&mut self.by_user, user, gpus, change);
        for account in account.into_iter().flat_map(lineage) {
            adjust(&mut self.by_account, account, gpus, change);
        }
    }

    fn adjust_waiting(&mut self, kind: Waiting, change: fn(u64, u64) -> u64) {
        let jobs = change(self.waiting.get(&kind).copied().unwrap_or(0), 1);
        if jobs == 0 {
            self.waiting.remove(&kind);
        } else {
            self.waiting.insert(kind, jobs);
        }
    }

    fn held(&self, scope: CapScope) -> Gpus {
        let sum = match scope {
            CapScope::User(user) => self.by_user.get(user),
            CapScope::Budget(account) => self.by_account.get(account),
        };
        sum.copied().unwrap_or_default()
    }

    /// For each account: the GPUs of as many of its queued jobs as its caps would let start together.
    ///
    /// This runs after every log entry and every decision, so it looks a cap up once for all the kinds under it.
    pub fn startable(&self, config: &Config, per_node: u32) -> BTreeMap<&str, u64> {
        let room = |scope: CapScope, most: u64| most.saturating_sub(self.held(scope).firm);
        let kinds: Vec<(&Waiting, &u64)> = self.waiting.iter().collect();
        let mut startable = BTreeMap::new();
        for of_team in kinds.chunk_by(|a, b| a.0.account == b.0.account) {
            let account = of_team[0].0.account.as_str();
            // Each team has all of it, so that teams under one cap do not use it up in the order of their names.
            let rooms = config.budget_caps(account).map(|(scope, most)| room(scope, most));
            let mut team_room = rooms.min().unwrap_or(u64::MAX);
            let mut sum = 0;
            for of_user in of_team.chunk_by(|a, b| a.0.user == b.0.user) {
                let user = of_user[0].0.user.as_str();
                let mut user_room =
                    config.user_gpus(user).map_or(u64::MAX, |most| room(CapScope::User(user), most.into()));
                for &(kind, &jobs) in of_user {
                    let each = kind.gpus.total(per_node);
                    if kind.has_room {
                        sum += jobs * each;
                        continue;
                    }
                    let fitting = jobs.min(team_room.min(user_room) / each.max(1)) * each;
                    team_room -= fitting;
                    user_room -= fitting;
                    sum += fitting;
                }
            }
            startable.insert(account, sum);
        }
        startable
    }
}

/// One cap on GPUs, as one job meets it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct GpuCap<'a> {
    pub scope: CapScope<'a>,
    pub most: u64,
    /// What other jobs hold, or have claimed or reserved, but for their extras.
    pub taken: u64,
    /// What other jobs have beyond their least sizes. It gives way to a job that starts.
    pub extras: u64,
}

impl GpuCap<'_> {
    /// The most that the job may have, once the extras have left.
    pub fn room(&self) -> u64 {
        self.most.saturating_sub(self.taken)
    }

    /// The most that it may have beside them.
    pub fn unused(&self) -> u64 {
        self.room().saturating_sub(self.extras)
    }
}

/// What keeps a job from starting, however many nodes are free.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cap<'a> {
    ClosedPartition(&'a str),
    Gpus(GpuCap<'a>),
}

impl Job {
    /// Whether it has nodes, keeps them, or has claimed or reserved some.
    pub fn counts_against_caps(&self) -> bool {
        self.state.has_nodes() || self.kept.is_some() || self.claim.is_some()
    }

    /// The GPUs that it counts for.
    pub fn gpus_under_caps(&self) -> u64 {
        let held = Gpus::held_by(self);
        held.firm + held.extras
    }
}

impl State {
    /// Whether the configuration has a cap on GPUs or a closed partition.
    #[inline]
    pub fn has_caps(&self) -> bool {
        self.caps.is_some()
    }

    fn caps_beside<'a>(&self, own: Gpus, user: &'a str, account: Option<&'a str>) -> Vec<GpuCap<'a>> {
        let Some(tally) = &self.caps else { return Vec::new() };
        let caps = self.config().gpu_caps(user, account).into_iter().map(|(scope, most)| {
            let others = tally.held(scope).combine(own, u64::saturating_sub);
            GpuCap { scope, most, taken: others.firm, extras: others.extras }
        });
        caps.collect()
    }

    /// Each cap that the job is under.
    pub fn gpu_caps_on<'a>(&self, job: &'a Job) -> Vec<GpuCap<'a>> {
        self.caps_beside(Gpus::held_by(job), &job.user, job.spec.account.as_deref())
    }

    /// The same, for a job that has not been submitted.
    pub fn gpu_caps_on_new<'a>(&self, user: &'a str, account: Option<&'a str>) -> Vec<GpuCap<'a>> {
        self.caps_beside(Gpus::default(), user, account)
    }

    /// What keeps the job from having this many GPUs in all, even if other jobs' extras leave.
    pub fn cap_on<'a>(&'a self, job: &'a Job, gpus: u64) -> Option<Cap<'a>> {
        if !self.has_caps() {
            return None;
        }
        if let Some(partition) = self.config().closed_partition(&job.spec.shape) {
            return Some(Cap::ClosedPartition(&partition.name));
        }
        let tightest = self.gpu_caps_on(job).into_iter().min_by_key(GpuCap::room);
        tightest.filter(|cap| gpus > cap.room()).map(Cap::Gpus)
    }

    /// After the configuration has changed.
    pub(crate) fn retally_caps(&mut self) {
        self.caps = self.config().has_caps().then(|| {
            let mut tally = CapTally::default();
            self.jobs().for_each(|job| tally.follow(None, Some(job), self.config()));
            tally
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waiting_jobs_use_up_their_users_cap_and_then_their_teams() {
        let config = Config::parse(b"limits.gpus = 12\n[budgets.a]\nmax_gpus = 24\n[budgets.b]").unwrap();
        let mut tally = CapTally::default();
        tally.count_running("ada", Some("a"), 4, u64::saturating_add);
        for (user, account) in [("ada", "a"), ("bo", "a"), ("cy", "a"), ("ada", "b"), ("bo", "b")] {
            for gpus in [4, 8] {
                tally.count_waiting(user, account, gpus, u64::saturating_add);
            }
        }
        assert_eq!(tally.startable(&config, 4), BTreeMap::from([("a", 4 + 12 + 4), ("b", 4 + 12)]));
    }
}
