//! The teams' order: first those that are behind what they are owed, and then the rest by Fair Tree.
//!
//! Fair Tree alone makes a small team pay for its sibling's giants, since it compares their parent first.

use std::sync::Arc;

use rackem_state::{Slot, State, Time};

use super::fair_tree::FairTree;
use crate::Tuning;
use crate::cluster::jobs::TeamId;

/// One budget's figures, in GPU-milliseconds. Only a team has any.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Account {
    pub window: Slot,
    /// What its leases, granted or reserved, have yet to run.
    pub leased: u64,
    /// Its part of the cluster over the longest lease, and what its jobs want over the same time.
    part: u64,
    wanted: u64,
    served: f64,
    /// In [`Standings::order`].
    place: usize,
    /// The same, but teams that are tied share the first of their places.
    shared_place: usize,
}

impl Account {
    /// What it has had, over what it is owed. Infinite if it has no share.
    ///
    /// Leases count from when they are granted, so a burst gains nothing; but so does what it will be owed while they
    /// run. A refund does not count, so it takes nothing from what other teams are owed.
    fn served(&self, tuning: &Tuning) -> f64 {
        let soon_owed = self.part.min(self.wanted);
        if self.window.owed == 0 && self.part == 0 {
            return f64::INFINITY;
        }
        let had = self.window.used.saturating_add(self.leased);
        let owed = self.window.owed.saturating_add(soon_owed.min(self.leased)).max(1);
        let lightness = (self.part as f64 * tuning.light_demand / self.wanted.max(1) as f64).min(1.0);
        had as f64 / owed as f64 - tuning.light_bonus * lightness
    }
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Standings {
    pub(super) tree: Arc<FairTree>,
    pub(super) accounts: Vec<Account>,
    /// For each budget: what Fair Tree counts.
    usage: Vec<u64>,
    order: Vec<TeamId>,
    tuning: Tuning,
}

impl Standings {
    /// `leased` has an amount for each budget.
    pub fn of(state: &State, now: Time, tree: &Arc<FairTree>, leased: &[u64], tuning: &Tuning) -> Standings {
        let (ledger, longest_lease) = (state.ledger(now), state.policy().max_min_runtime().0);
        let accounts = state.config().budgets.iter().zip(&tree.branches).map(|(budget, branch)| Account {
            window: ledger.total(&budget.account),
            part: branch.fraction.of(state.healthy_gpus().saturating_mul(longest_lease)),
            wanted: ledger.rate(&budget.account).wanted.saturating_mul(longest_lease),
            ..Account::default()
        });
        let (tree, accounts, tuning) = (tree.clone(), accounts.collect(), tuning.clone());
        let mut standings = Standings { tree, accounts, tuning, ..Standings::default() };
        standings.rerank(leased);
        standings
    }

    /// After a start, a claim or a reservation.
    pub fn rerank(&mut self, leased: &[u64]) {
        self.usage = vec![0; self.accounts.len()];
        for (place, account) in self.accounts.iter_mut().enumerate().filter(|(at, _)| self.tree.branches[*at].is_team) {
            account.leased = leased[place];
            account.served = account.served(&self.tuning);
            self.tree.charge(&mut self.usage, place, account.window.charged().saturating_add(account.leased));
        }
        let key = |team: usize, ahead_in_tree| (self.accounts[team].served.min(self.tuning.cushion), ahead_in_tree);
        let by_tree = self.tree.rank(&self.usage).into_iter();
        let mut ranked = Vec::from_iter(by_tree.map(|(team, ahead)| (key(team, ahead), TeamId(team))));
        ranked.sort_by(|(a, _), (b, _)| a.0.total_cmp(&b.0));
        self.order.clear();
        for tied in ranked.chunk_by(|a, b| a.0 == b.0) {
            let shared_place = self.order.len();
            for (_, team) in tied {
                (self.accounts[team.0].place, self.accounts[team.0].shared_place) = (self.order.len(), shared_place);
                self.order.push(*team);
            }
        }
    }

    /// The most deserving first, and last the jobs with no team.
    pub fn order(&self) -> impl Iterator<Item = Option<TeamId>> {
        self.order.iter().copied().map(Some).chain([None])
    }

    pub fn teams(&self) -> usize {
        self.order.len()
    }

    /// How many teams are ahead of it.
    pub fn place(&self, team: Option<TeamId>) -> usize {
        team.map_or(self.order.len(), |team| self.accounts[team.0].place)
    }

    /// As people are told it: from 1, and tied teams share one.
    pub fn rank(&self, team: TeamId) -> usize {
        self.accounts[team.0].shared_place + 1
    }

    /// Whether it has had less than it is owed.
    pub fn is_short(&self, team: TeamId) -> bool {
        self.served(team) < 1.0
    }

    fn served(&self, team: TeamId) -> f64 {
        self.accounts[team.0].served
    }

    pub fn is_behind(&self, team: TeamId) -> bool {
        self.served(team) < self.tuning.cushion
    }

    /// How many times as much its GPUs and its waits weigh. It is 1 for a team that is not behind.
    pub fn need(&self, team: TeamId) -> f64 {
        let ratio = self.tuning.cushion / self.served(team).clamp(self.tuning.cushion / 100.0, self.tuning.cushion);
        ratio.powi(self.tuning.need_power)
    }

    /// Its part of the healthy GPUs.
    pub fn share_of(&self, team: TeamId, state: &State) -> u64 {
        self.tree.branches[team.0].fraction.of(state.healthy_gpus())
    }

    /// Whether the first is clearly more deserving.
    pub fn outranks(&self, team: Option<TeamId>, other: Option<TeamId>) -> bool {
        let (Some(team), Some(other)) = (team, other) else { return team.is_some() };
        if self.is_behind(team) && self.served(team) + self.tuning.margin < self.served(other) {
            return true;
        }
        !self.is_behind(other) && self.tree.outranks(team.0, other.0, &self.usage, self.tuning.margin)
    }
}
