//! What each team has used and has been owed over the sliding window, in GPU-milliseconds.
//!
//! The window is cut into slots, an hour each by default. A team's meters run at rates that follow
//! its jobs, so nothing is sampled, and a log entry touches only the teams whose jobs it changes.

use std::collections::BTreeMap;
use std::sync::Arc;

use imbl::OrdMap;
use serde::Serialize;

use crate::config::Renames;
use crate::{Config, Fraction, Job, Policy, Span, State, Time};

const SLOTS: u64 = 168;

/// GPUs, or GPU-milliseconds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Meters {
    /// Held under a lease, busy or idle.
    pub used: u64,
    /// Held at lease 0.
    pub free: u64,
    /// Held under a lease, or waited for with one.
    pub wanted: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Slot {
    pub end: Time,
    pub used: u64,
    pub free: u64,
    /// The lesser of the team's part of the healthy GPU time, and what it wanted.
    pub owed: u64,
    /// Of what it has used, in this slot or before, the part that nodes' faults have undone.
    pub refunded: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Usage {
    pub account: String,
    pub fraction: Fraction,
    pub rate: Meters,
    /// The open slot, up to `since`.
    pub open: Meters,
    pub since: Time,
    /// In the open slot.
    pub refunded: u64,
    /// Oldest first. Those in which nothing happened are left out.
    pub slots: Arc<Vec<Slot>>,
}

/// The cluster's side of the open slot.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Supply {
    /// When the first budgets were configured.
    pub began: Time,
    pub slot_end: Time,
    /// Healthy GPU time, up to `since`.
    pub open: u64,
    pub since: Time,
    /// What a waiting job that asks for all of a node's GPUs counts as wanting: the most that a node has.
    pub gpus_per_node: u32,
}

/// Has each team, and each former team that has usage within the window, in case it comes back.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Ledger {
    pub(crate) supply: Supply,
    pub(crate) teams: OrdMap<String, Arc<Usage>>,
}

fn slot_length(policy: &Policy) -> Span {
    Span((policy.window().0 / SLOTS).max(1))
}

impl Meters {
    fn combine(self, other: Meters, with: impl Fn(u64, u64) -> u64) -> Meters {
        Meters {
            used: with(self.used, other.used),
            free: with(self.free, other.free),
            wanted: with(self.wanted, other.wanted),
        }
    }
}

impl Slot {
    fn plus(self, other: &Slot) -> Slot {
        Slot {
            end: self.end,
            used: self.used.wrapping_add(other.used),
            free: self.free.wrapping_add(other.free),
            owed: self.owed.wrapping_add(other.owed),
            refunded: self.refunded.wrapping_add(other.refunded),
        }
    }

    pub fn charged(&self) -> u64 {
        self.used.saturating_sub(self.refunded)
    }
}

impl Usage {
    fn open_at(&self, now: Time) -> Meters {
        self.open.combine(self.rate, |open, rate| open.saturating_add(rate.saturating_mul(now.since(self.since).0)))
    }

    fn open_slot(&self, supply: &Supply) -> Slot {
        let Meters { used, free, wanted } = self.open_at(supply.since);
        Slot { end: supply.since, used, free, owed: wanted.min(self.fraction.of(supply.open)), refunded: self.refunded }
    }
}

impl Ledger {
    /// The team's sums over the window.
    pub fn total(&self, account: &str) -> Slot {
        let Some(usage) = self.teams.get(account) else { return Slot::default() };
        usage.slots.iter().fold(usage.open_slot(&self.supply), Slot::plus)
    }

    fn has_usage(&self, account: &str) -> bool {
        let total = self.total(account);
        total.used > 0 || total.free > 0 || total.owed > 0
    }

    /// How much of a window it has seen.
    pub fn span(&self, policy: &Policy) -> Span {
        self.supply.since.since(self.supply.began).min(policy.window())
    }

    /// The GPUs that the team holds and waits for now.
    pub fn rate(&self, account: &str) -> Meters {
        self.teams.get(account).map(|usage| usage.rate).unwrap_or_default()
    }

    /// Lets time pass, with these many healthy GPUs.
    pub(crate) fn advance(&mut self, now: Time, healthy: u64, policy: &Policy) {
        if self.teams.is_empty() {
            return;
        }
        let (length, forgotten) = (slot_length(policy), Time(now.0.saturating_sub(policy.window().0)));
        // After a long quiet, all that lies before the window is one slot, which is dropped at once.
        self.supply.slot_end = self.supply.slot_end.max(forgotten);
        let mut teams = None;
        loop {
            let until = now.min(self.supply.slot_end).max(self.supply.since);
            let supplied = healthy.saturating_mul(until.since(self.supply.since).0);
            (self.supply.open, self.supply.since) = (self.supply.open.saturating_add(supplied), until);
            if now < self.supply.slot_end || self.supply.slot_end.0 == u64::MAX {
                break;
            }
            for usage in teams.get_or_insert_with(|| Vec::from_iter(self.teams.values().map(|one| Usage::clone(one)))) {
                let slot = usage.open_slot(&self.supply);
                let slots = Arc::make_mut(&mut usage.slots);
                slots.extend((slot != Slot { end: slot.end, ..Slot::default() }).then_some(slot));
                slots.drain(..slots.partition_point(|slot| slot.end <= forgotten));
                (usage.open, usage.since, usage.refunded) = (Meters::default(), until, 0);
            }
            (self.supply.open, self.supply.slot_end) = (0, until + length);
        }
        teams.into_iter().flatten().for_each(|usage| self.put(Arc::new(usage)));
    }

    pub(crate) fn refund(&mut self, account: &str, amount: u64) {
        if let Some(usage) = self.teams.get_mut(account).map(Arc::make_mut) {
            usage.refunded = usage.refunded.saturating_add(amount);
        }
    }

    /// Adds each renamed team's past to that of its new name. [`State::recount`] must follow.
    pub(crate) fn rename(&mut self, renames: &Renames) {
        let now = self.supply.since;
        for former in self.teams.clone().values() {
            let Some(account) = renames.of(&former.account) else { continue };
            self.teams.remove(&former.account);
            let own = self.teams.get(&account).cloned().unwrap_or_default();
            let mut slots = BTreeMap::<Time, Slot>::new();
            for slot in former.slots.iter().chain(own.slots.iter()) {
                slots.entry(slot.end).and_modify(|sum| *sum = sum.plus(slot)).or_insert(*slot);
            }
            self.put(Arc::new(Usage {
                account,
                open: former.open_at(now).combine(own.open_at(now), u64::saturating_add),
                since: now,
                refunded: former.refunded.saturating_add(own.refunded),
                slots: Arc::new(slots.into_values().collect()),
                ..Usage::default()
            }));
        }
    }

    pub(crate) fn put(&mut self, usage: Arc<Usage>) {
        self.teams.insert(usage.account.clone(), usage);
    }

    fn rate_of(&self, job: &Job, config: &Config) -> Meters {
        match job.live_attempt() {
            Some(_) if job.awaits_checks() => Meters::default(),
            Some((_, attempt)) if attempt.lease == Some(Span::ZERO) => {
                Meters { free: attempt.gpus() + attempt.extra_gpus(), ..Meters::default() }
            }
            Some((_, attempt)) => {
                let used = attempt.gpus();
                Meters { used, free: attempt.extra_gpus(), wanted: used }
            }
            None if job.is_queued() && job.spec.lease(config) != Some(Span::ZERO) => {
                Meters { wanted: job.spec.shape.gpus(self.supply.gpus_per_node), ..Meters::default() }
            }
            None => Meters::default(),
        }
    }

    /// A job has changed from `old` to `new`.
    pub(crate) fn note(&mut self, old: Option<&Job>, new: &Job, config: &Config) {
        if self.teams.is_empty() {
            return;
        }
        let (before, after) = (old.map(|old| self.rate_of(old, config)).unwrap_or_default(), self.rate_of(new, config));
        match old.filter(|old| old.spec.account != new.spec.account) {
            Some(old) => {
                self.shift(old, before, Meters::default());
                self.shift(new, Meters::default(), after);
            }
            None => self.shift(new, before, after),
        }
    }

    /// Changes the job's part of its team's rate.
    fn shift(&mut self, job: &Job, before: Meters, after: Meters) {
        let now = self.supply.since;
        if before != after
            && let Some(account) = &job.spec.account
            && let Some(usage) = self.teams.get_mut(account).map(Arc::make_mut)
        {
            (usage.open, usage.since) = (usage.open_at(now), now);
            usage.rate = usage.rate.combine(before, u64::saturating_sub).combine(after, u64::saturating_add);
        }
    }
}

impl State {
    /// The ledger as it will be at `now`, if no job changes until then.
    pub fn ledger(&self, now: Time) -> Ledger {
        let mut ledger = self.ledger.clone();
        ledger.advance(now.max(self.now()), self.healthy_gpus(), self.policy());
        ledger
    }

    /// How much of a window the ledger has seen.
    pub fn ledger_span(&self) -> Span {
        self.ledger.span(self.policy())
    }

    /// Takes the jobs that are over a cap out of what their teams want. One job's start or end changes that for others,
    /// so it is worked out after each log entry.
    pub(crate) fn want_within_caps(&mut self) {
        let Some(caps) = self.caps.as_ref().filter(|_| !self.ledger.teams.is_empty()) else { return };
        let now = self.ledger.supply.since;
        let startable = caps.startable(&self.header.config, self.ledger.supply.gpus_per_node);
        for usage in self.ledger.teams.clone().values() {
            let wanted = usage.rate.used + startable.get(usage.account.as_str()).copied().unwrap_or(0);
            if wanted != usage.rate.wanted {
                let rate = Meters { wanted, ..usage.rate };
                self.ledger.put(Arc::new(Usage { rate, open: usage.open_at(now), since: now, ..Usage::clone(usage) }));
            }
        }
    }

    /// Brings the ledger in line with the budgets, the nodes and the jobs. Teams keep their past.
    pub(crate) fn recount(&mut self) {
        self.retally_caps();
        let (old, config, now) = (std::mem::take(&mut self.ledger), self.config().clone(), self.now());
        // A former team has no part of the cluster, and its jobs are still counted.
        let former = old.teams.keys().filter(|account| self.at_level(3) && old.has_usage(account));
        let mut teams = BTreeMap::from_iter(former.map(|account| (account, Fraction::default())));
        for (budget, branch) in config.budgets.iter().zip(config.tree()).filter(|(_, branch)| branch.is_team) {
            teams.insert(&budget.account, branch.fraction);
        }
        if teams.is_empty() {
            return;
        }
        let gpus_per_node = self.nodes().map(|node| node.inventory.gpus.len() as u32).max().unwrap_or(0);
        let latest = now + slot_length(&config.policy);
        let slot_end = if old.teams.is_empty() { latest } else { latest.min(old.supply.slot_end) };
        let began = if old.teams.is_empty() { now } else { old.supply.began };
        let mut ledger = Ledger {
            supply: Supply { began, slot_end, since: now, gpus_per_node, ..old.supply },
            teams: OrdMap::new(),
        };
        for (account, fraction) in teams {
            let past = old.teams.get(account).cloned().unwrap_or_default();
            ledger.put(Arc::new(Usage {
                account: account.clone(),
                fraction,
                rate: Meters::default(),
                open: past.open_at(now),
                since: now,
                slots: past.slots.clone(),
                refunded: past.refunded,
            }));
        }
        self.jobs().for_each(|job| ledger.note(None, job, &config));
        self.ledger = ledger;
    }
}
