//! The teams' order: first those that are behind what they are owed, and then the rest by Fair Tree.
//!
//! Fair Tree alone makes a small team pay for its sibling's giants, since it compares their parent first.

use std::sync::Arc;

use rackem_state::{Slot, State, Time};

use super::fair_tree::FairTree;
use crate::Tuning;
use crate::cluster::jobs::TeamId;
use crate::tuning::part_of;

/// One budget's figures, in GPU-milliseconds. Only a team has any.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Account {
    pub window: Slot,
    /// What its leases, granted or reserved, have yet to run.
    pub leased: u64,
    /// What it has been owed, and soon will be if its jobs go on as they are.
    due: u64,
    /// What it has had and has under lease, over what is due. Infinite if nothing is.
    served: f64,
    /// In [`Standings::order`].
    place: usize,
    /// The same, but teams that are tied share the first of their places.
    shared_place: usize,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Standings {
    pub(super) tree: Arc<FairTree>,
    pub(super) accounts: Vec<Account>,
    /// For each budget: what Fair Tree counts.
    usage: Vec<u64>,
    order: Vec<TeamId>,
    cushion: f64,
    margin: f64,
    weight: f64,
}

impl Standings {
    /// `leased` has an amount for each budget.
    pub fn of(state: &State, now: Time, tree: &Arc<FairTree>, leased: &[u64], tuning: &Tuning) -> Standings {
        let (ledger, lookahead) = (state.ledger(now), part_of(state.policy().max_min_runtime(), tuning.lookahead));
        let accounts = state.config().budgets.iter().zip(&tree.branches).map(|(budget, branch)| {
            let window = ledger.total(&budget.account);
            let part = branch.fraction.of(state.healthy_gpus().saturating_mul(lookahead.0));
            let wanted = ledger.rate(&budget.account).wanted.saturating_mul(lookahead.0);
            Account { window, due: window.owed.saturating_add(part.min(wanted)), ..Account::default() }
        });
        let mut standings = Standings {
            tree: tree.clone(),
            accounts: accounts.collect(),
            cushion: tuning.cushion,
            margin: tuning.margin,
            weight: tuning.lease_weight,
            ..Standings::default()
        };
        standings.rerank(leased);
        standings
    }

    /// After a start, a claim or a reservation.
    pub fn rerank(&mut self, leased: &[u64]) {
        self.usage = vec![0; self.accounts.len()];
        for (place, account) in self.accounts.iter_mut().enumerate().filter(|(at, _)| self.tree.branches[*at].is_team) {
            account.leased = leased[place];
            // A refund improves its rank in the tree, but does not put it ahead of a team that is behind.
            let had = account.window.used as f64 + account.leased as f64 * self.weight;
            account.served = if account.due == 0 { f64::INFINITY } else { had / account.due as f64 };
            self.tree.charge(&mut self.usage, place, account.window.charged().saturating_add(account.leased));
        }
        let mut ranked =
            Vec::from_iter(self.tree.rank(&self.usage).into_iter().map(|(team, ahead)| (TeamId(team), ahead)));
        ranked.sort_by(|a, b| self.served(a.0).min(self.cushion).total_cmp(&self.served(b.0).min(self.cushion)));
        self.order.clear();
        let keys = Vec::from_iter(
            ranked.into_iter().map(|(team, ahead)| (team, (self.served(team).min(self.cushion), ahead))),
        );
        for tied in keys.chunk_by(|a, b| a.1 == b.1) {
            let shared_place = self.order.len();
            for (team, _) in tied {
                (self.accounts[team.0].place, self.accounts[team.0].shared_place) = (self.order.len(), shared_place);
                self.order.push(*team);
            }
        }
    }

    /// The most deserving first, and last the jobs with no team.
    pub fn order(&self) -> impl DoubleEndedIterator<Item = Option<TeamId>> {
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

    /// 1 is exactly what it is owed.
    pub fn served(&self, team: TeamId) -> f64 {
        self.accounts[team.0].served
    }

    pub fn is_behind(&self, team: TeamId) -> bool {
        self.served(team) < self.cushion
    }

    /// Its part of the healthy GPUs.
    pub fn share_of(&self, team: TeamId, state: &State) -> u64 {
        self.tree.branches[team.0].fraction.of(state.healthy_gpus())
    }

    /// Whether the first is clearly more deserving.
    pub fn outranks(&self, team: Option<TeamId>, other: Option<TeamId>) -> bool {
        let (Some(team), Some(other)) = (team, other) else { return team.is_some() };
        if self.is_behind(team) && self.served(team) + self.margin < self.served(other) {
            return true;
        }
        !self.is_behind(other) && self.tree.outranks(team.0, other.0, &self.usage, self.margin)
    }
}
