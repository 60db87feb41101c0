//! What counts against the caps on GPUs, and which cap a job waits for.
//!
//! The tally is an index: it is not stored, and exists only while the configuration has a cap or a closed partition.

use std::collections::BTreeMap;

use imbl::OrdMap;

use crate::{CapScope, Config, Job, Member, Shape, Span, State, lineage};

/// A number of GPUs, some of which may be on nodes that have yet to be chosen.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Gpus {
    counted: u64,
    whole_nodes: u64,
}

impl Gpus {
    fn asked_by(shape: &Shape) -> Gpus {
        let counted = shape.gpus(0);
        Gpus { counted, whole_nodes: shape.gpus(1) - counted }
    }

    /// What the job has, and what it has been told that it will have. A rank that waits for a new node keeps its
    /// part, so that a restart never finds the cap used up.
    fn held_by(job: &Job) -> Gpus {
        if !job.counts_against_caps() {
            return Gpus::default();
        }
        let is_live = job.state.has_nodes();
        let Some(attempt) = job.attempt().filter(|_| is_live || job.kept.is_some()) else {
            return Gpus::asked_by(&job.spec.shape);
        };
        let counts = |member: &&Member| !member.extra || (is_live && !member.vacant);
        let members = attempt.members.iter().chain(attempt.spares.iter()).filter(counts);
        Gpus { counted: members.map(|member| u64::from(member.resources.gpus.count())).sum(), whole_nodes: 0 }
    }

    fn total(self, per_node: u32) -> u64 {
        self.counted + self.whole_nodes * u64::from(per_node)
    }
}

/// Queued jobs with leases that stand alike under every cap.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Waiting {
    account: String,
    user: String,
    gpus: Gpus,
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
        Some(Waiting { account, user: job.user.clone(), gpus: Gpus::asked_by(&job.spec.shape), has_room })
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct CapTally {
    by_user: OrdMap<String, Gpus>,
    /// Each with those below it.
    by_account: OrdMap<String, Gpus>,
    waiting: OrdMap<Waiting, u64>,
}

fn adjust(sums: &mut OrdMap<String, Gpus>, name: &str, gpus: Gpus, change: fn(u64, u64) -> u64) {
    let old = sums.get(name).copied().unwrap_or_default();
    let new =
        Gpus { counted: change(old.counted, gpus.counted), whole_nodes: change(old.whole_nodes, gpus.whole_nodes) };
    if new == Gpus::default() {
        sums.remove(name);
    } else {
        sums.insert(name.to_owned(), new);
    }
}

impl CapTally {
    /// Follows a change to one job.
    pub fn follow(&mut self, old: Option<&Job>, new: Option<&Job>, config: &Config) {
        if let Some(job) = old {
            self.count(job, config, u64::saturating_sub);
        }
        if let Some(job) = new {
            self.count(job, config, u64::saturating_add);
        }
    }

    fn count(&mut self, job: &Job, config: &Config, change: fn(u64, u64) -> u64) {
        let held = Gpus::held_by(job);
        if held != Gpus::default() {
            adjust(&mut self.by_user, &job.user, held, change);
            for account in job.spec.account.as_deref().into_iter().flat_map(lineage) {
                adjust(&mut self.by_account, account, held, change);
            }
        }
        let Some(kind) = Waiting::of(job, config) else { return };
        let jobs = change(self.waiting.get(&kind).copied().unwrap_or(0), 1);
        if jobs == 0 {
            self.waiting.remove(&kind);
        } else {
            self.waiting.insert(kind, jobs);
        }
    }

    fn held(&self, scope: CapScope, per_node: u32) -> u64 {
        let sum = match scope {
            CapScope::User(user) => self.by_user.get(user),
            CapScope::Budget(account) => self.by_account.get(account),
        };
        sum.map_or(0, |gpus| gpus.total(per_node))
    }

    /// For each account: the GPUs of as many of its queued jobs as its caps would let start together.
    pub fn startable(&self, config: &Config, per_node: u32) -> BTreeMap<&str, u64> {
        let mut startable = BTreeMap::<&str, u64>::new();
        // By account, so that teams under one cap do not use it up in the order of their names.
        let mut taken = BTreeMap::<(&str, CapScope), u64>::new();
        for (kind, jobs) in self.waiting.iter() {
            let (account, each) = (kind.account.as_str(), kind.gpus.total(per_node));
            let caps = if kind.has_room { Vec::new() } else { config.gpu_caps(&kind.user, Some(account)) };
            let mut fitting = *jobs;
            for (scope, most) in &caps {
                let used = self.held(*scope, per_node) + taken.get(&(account, *scope)).copied().unwrap_or(0);
                fitting = fitting.min(most.saturating_sub(used) / each.max(1));
            }
            for (scope, _) in caps {
                *taken.entry((account, scope)).or_default() += fitting * each;
            }
            *startable.entry(account).or_default() += fitting * each;
        }
        startable
    }
}

/// One cap on GPUs, as one job meets it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct GpuCap<'a> {
    pub scope: CapScope<'a>,
    pub most: u64,
    /// What other jobs hold, or have claimed or reserved.
    pub taken: u64,
}

impl GpuCap<'_> {
    /// The most that the job may have.
    pub fn room(&self) -> u64 {
        self.most.saturating_sub(self.taken)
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

    /// The GPUs that it counts for. `per_node` is for each whole node that it has yet to get.
    pub fn gpus_under_caps(&self, per_node: u32) -> u64 {
        Gpus::held_by(self).total(per_node)
    }
}

impl State {
    /// Whether the configuration has a cap on GPUs or a closed partition.
    #[inline]
    pub fn has_caps(&self) -> bool {
        self.caps.is_some()
    }

    /// The cap that leaves the job the least room. A whole node that is only claimed or reserved counts as `per_node`.
    pub fn tightest_cap<'a>(&self, job: &'a Job, per_node: u32) -> Option<GpuCap<'a>> {
        let tally = self.caps.as_ref()?;
        let own = job.gpus_under_caps(per_node);
        let caps = self.config().gpu_caps(&job.user, job.spec.account.as_deref()).into_iter();
        caps.map(|(scope, most)| GpuCap { scope, most, taken: tally.held(scope, per_node).saturating_sub(own) })
            .min_by_key(GpuCap::room)
    }

    /// What keeps the job from having this many GPUs in all.
    pub fn cap_on<'a>(&'a self, job: &'a Job, gpus: u64, per_node: u32) -> Option<Cap<'a>> {
        if !self.has_caps() {
            return None;
        }
        if let Some(partition) = self.config().closed_partition(&job.spec.shape) {
            return Some(Cap::ClosedPartition(&partition.name));
        }
        self.tightest_cap(job, per_node).filter(|cap| gpus > cap.room()).map(Cap::Gpus)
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
