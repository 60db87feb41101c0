//! How the budgets stand: what each has used and has under lease, against its share.

use rackem_state::{Fraction, Share, Slot, State, Time};

use super::Order;
use crate::books::Books;

/// One budget. Amounts are GPU-milliseconds, and those of a budget with others below it are their sums.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Standing {
    pub account: String,
    pub share: Share,
    pub fraction: Fraction,
    /// Its part of a whole window, at the GPUs that are healthy now.
    pub budget: u64,
    /// Held under a lease within the window, less refunds.
    pub used: u64,
    /// What its leases, granted or reserved, have yet to run. It is ranked by this and `used` together.
    pub leased: u64,
    /// Held at lease 0 within the window.
    pub free: u64,
    /// The lesser of its part and what it wanted, summed over the window's slots.
    pub owed: u64,
    /// For a team: its place among the teams, from 1. Tied teams share one.
    pub rank: Option<usize>,
}

/// Every budget, each before those below it.
pub fn standings(state: &State, now: Time) -> Vec<Standing> {
    let mut books = Books::default();
    books.follow(state, now);
    books.standings(now)
}

impl Books {
    pub fn standings(&self, now: Time) -> Vec<Standing> {
        let (state, leased) = (self.state(), self.leased(now));
        let (config, ledger) = (state.config(), state.ledger(now));
        let supply = state.healthy_gpus().saturating_mul(state.policy().window().0);
        let mut standings =
            Vec::from_iter(config.budgets.iter().zip(&self.tree.branches).map(|(budget, branch)| Standing {
                account: budget.account.clone(),
                share: budget.share,
                fraction: branch.fraction,
                budget: branch.fraction.of(supply),
                used: 0,
                leased: 0,
                free: 0,
                owed: 0,
                rank: None,
            }));
        let order = Order::of(self, now);
        let short = order.teams.iter().take_while(|team| order.is_behind(**team)).count();
        let by_tree = self.tree.rank(&order.usage);
        for &(team, ahead) in &by_tree {
            let ahead = match order.teams[..short].iter().position(|other| *other == team) {
                Some(place) => place,
                None => short + by_tree[..ahead].iter().filter(|(other, _)| !order.is_behind(*other)).count(),
            };
            let account = config.budgets[team].account.as_str();
            let total @ Slot { free, owed, .. } = ledger.total(account);
            standings[team].rank = Some(ahead + 1);
            for place in rackem_state::lineage(account).filter_map(|account| config.place_of_budget(account)) {
                let sum = &mut standings[place];
                for (sum, part) in [
                    (&mut sum.used, total.charged()),
                    (&mut sum.leased, leased[team]),
                    (&mut sum.free, free),
                    (&mut sum.owed, owed),
                ] {
                    *sum = sum.saturating_add(part);
                }
            }
        }
        standings
    }
}
