//! How the budgets stand: what each has used and has under lease, against its share.

use rackem_state::{Fraction, Share, Slot, Span, State, Time};

use crate::backlog::{NO_TEAM, team_of};
use crate::books::Books;

/// One budget. Amounts are GPU-milliseconds, and those of a budget with others below it are their sums.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Standing {
    pub account: String,
    pub share: Share,
    pub fraction: Fraction,
    /// Its part of a whole window, at the GPUs that are healthy now.
    pub budget: u64,
    /// Held under a lease within the window.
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

/// The teams' order during one pass.
pub(crate) struct Order {
    /// For each budget: used and leased.
    pub usage: Vec<u64>,
    totals: Vec<Slot>,
    /// For each team: how far what it has used and has under lease is ahead of what it has been owed, in thousandths of its budget.
    pub credit: Vec<i64>,
    supply: u64,
    seen: f64,
    /// The most deserving first, and last the jobs with no team.
    pub teams: Vec<usize>,
}

impl Order {
    pub fn of(books: &Books, now: Time) -> Order {
        let (state, budgets) = (books.state(), &books.state().config().budgets);
        let ledger = state.ledger(now);
        let totals = budgets.iter().map(|budget| ledger.total(&budget.account)).collect();
        let supply = state.healthy_gpus().saturating_mul(state.policy().window().0);
        let mut order = Order {
            usage: Vec::new(),
            totals,
            credit: Vec::new(),
            supply,
            seen: ledger.span(state.policy()).0 as f64 / state.policy().window().0 as f64,
            teams: Vec::new(),
        };
        order.rerank(books, now);
        order
    }

    /// After a start or a claim.
    pub fn rerank(&mut self, books: &Books, now: Time) {
        (self.usage, self.credit) = (vec![0; self.totals.len()], vec![0; self.totals.len()]);
        let alpha = crate::knob("ALPHA", 0);
        let beta = crate::knob("BETA", 150);
        for (team, leased) in
            books.leased(now).into_iter().enumerate().filter(|(team, _)| books.tree.branches[*team].is_team)
        {
            let Slot { used, owed, .. } = self.totals[team];
            books.tree.charge(&mut self.usage, team, used.saturating_add(leased));
            let budget = (self.supply as f64 * books.tree.branches[team].fraction.0 as f64 / 1e18).max(1.0);
            let owed = (owed as f64 * beta as f64 / 100.0).min((budget * self.seen).max(owed as f64));
            self.credit[team] = (((used + leased / 100 * alpha) as f64 - owed) * 1000.0 / budget) as i64;
        }
        self.teams = books.tree.rank(&self.usage).into_iter().map(|(team, _)| team).chain([NO_TEAM]).collect();
        let mut teams = std::mem::take(&mut self.teams);
        let by = crate::knob("BYCREDIT", 1) == 1;
        teams.sort_by_key(|team| if self.is_short(*team) { if by { self.credit[*team] } else { -1 } } else { 0 });
        self.teams = teams;
    }

    pub fn is_short(&self, team: usize) -> bool {
        self.credit.get(team).is_some_and(|credit| *credit < -(crate::knob("SHORT", 2) as i64))
    }

    /// Whether the first may have the place of the second's jobs once their leases are over.
    pub fn outranks(&self, books: &Books, team: usize, other: usize) -> bool {
        match (self.is_short(team), self.is_short(other)) {
            _ if team == NO_TEAM || other == NO_TEAM => team != NO_TEAM,
            (true, _) if self.credit[other] > self.credit[team] + crate::knob("GAP", 20) as i64 => true,
            (_, true) => false,
            _ => books.tree.outranks(team, other, &self.usage),
        }
    }

    /// How long the order can be trusted while no job changes: until some team's usage has grown by a fiftieth.
    pub fn holds_for(&self, books: &Books) -> Span {
        let (ledger, budgets) = (books.state().ledger(Time(0)), &books.state().config().budgets);
        let spans = budgets
            .iter()
            .zip(&self.usage)
            .filter_map(|(budget, usage)| usage.checked_div(ledger.rate(&budget.account).used));
        let longest = Span(books.state().policy().window().0 / 50).min(Span::minutes(10));
        spans.map(|span| Span(span / 50)).fold(longest, Span::min).max(Span::secs(1))
    }
}

impl Books {
    /// For each team, what its leases have yet to run, with those of its claims.
    fn leased(&self, now: Time) -> Vec<u64> {
        let config = self.state().config();
        let mut leased: Vec<u64> = (0..config.budgets.len()).map(|team| self.tenants.leased(team, now)).collect();
        for (job, _) in self.claimants() {
            let amount = self.capacity.gpus_of(job).saturating_mul(job.spec.lease(config).unwrap_or_default().0);
            leased.get_mut(team_of(job, config)).into_iter().for_each(|sum| *sum = sum.saturating_add(amount));
        }
        leased
    }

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
        let short = order.teams.iter().take_while(|team| order.is_short(**team)).count();
        let by_tree = self.tree.rank(&order.usage);
        for &(team, ahead) in &by_tree {
            let ahead = match order.teams[..short].iter().position(|other| *other == team) {
                Some(place) => place,
                None => short + by_tree[..ahead].iter().filter(|(other, _)| !order.is_short(*other)).count(),
            };
            let account = config.budgets[team].account.as_str();
            let Slot { used, free, owed, .. } = ledger.total(account);
            standings[team].rank = Some(ahead + 1);
            for place in rackem_state::lineage(account).filter_map(|account| config.place_of_budget(account)) {
                let sum = &mut standings[place];
                for (sum, part) in [
                    (&mut sum.used, used),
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
