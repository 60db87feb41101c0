//! The teams' order: Fair Tree, over a floor that lifts any team that is behind its own budget.
//!
//! Fair Tree alone makes a small team pay for its sibling's giants, since it compares their parent
//! first. So a team that wants GPUs and has had less than its own part goes before all others.

use rackem_state::{Slot, Span, Time};

use crate::backlog::{NO_TEAM, team_of};
use crate::books::Books;
use crate::tenants::Tenant;

/// Shortfalls are in thousandths of a team's budget for a whole window. With more than this it is behind.
const BEHIND: i64 = 2;
const FAR_BEHIND: i64 = 50;
/// A team that is behind may preempt one whose shortfall is less by this much.
const GAP: i64 = 20;

#[derive(Debug)]
pub(crate) struct Order {
    /// For each budget: what it has used, and has under lease.
    pub usage: Vec<u64>,
    used: Vec<u64>,
    /// Negative for a team that has had more than its due.
    shortfall: Vec<i64>,
    /// Nearly all GPU time has been held over the window, so what is left idle now is not made up later.
    pub is_saturated: bool,
    /// The most deserving first, and last the jobs with no team.
    pub teams: Vec<usize>,
}

impl Order {
    pub fn of(books: &Books, now: Time) -> Order {
        let (state, policy) = (books.state(), books.state().policy());
        let ledger = state.ledger(now);
        let mut held = 0u64;
        let measure = |(budget, branch): (&rackem_state::Budget, &rackem_state::Branch)| {
            let total @ Slot { used, free, owed, .. } = ledger.total(&budget.account);
            let part_of = |span: Span| branch.fraction.of(state.healthy_gpus().saturating_mul(span.0));
            // Work comes in bursts, and what a burst wants beyond the team's part is not owed. Half as much again covers it.
            let due = owed.saturating_add(owed / 2).min(part_of(ledger.span(policy)).max(owed));
            let shortfall = (i128::from(due) - i128::from(used)) * 1_000 / i128::from(part_of(policy.window()).max(1));
            held = held.saturating_add(used).saturating_add(free);
            // A refund improves its rank, but does not put it ahead of a team that has had less than its own part.
            (total.charged(), shortfall.clamp(-1_000_000, 1_000_000) as i64)
        };
        let (used, shortfall) = state.config().budgets.iter().zip(&books.tree.branches).map(measure).unzip();
        let is_saturated = held / 95 >= state.healthy_gpus().saturating_mul(ledger.span(policy).0) / 100;
        let mut order = Order { usage: Vec::new(), used, shortfall, is_saturated, teams: Vec::new() };
        order.rerank(books, now);
        order
    }

    /// After a start or a claim.
    pub fn rerank(&mut self, books: &Books, now: Time) {
        self.usage = vec![0; self.used.len()];
        let teams = books.leased(now).into_iter().enumerate().filter(|(team, _)| books.tree.branches[*team].is_team);
        for (team, leased) in teams {
            books.tree.charge(&mut self.usage, team, self.used[team].saturating_add(leased));
        }
        let mut teams: Vec<_> =
            books.tree.rank(&self.usage).into_iter().map(|(team, _)| team).chain([NO_TEAM]).collect();
        teams.sort_by_key(|team| if self.is_behind(*team) { -self.shortfall[*team] } else { 0 });
        self.teams = teams;
    }

    pub fn is_behind(&self, team: usize) -> bool {
        self.shortfall.get(team).is_some_and(|shortfall| *shortfall > BEHIND)
    }

    pub fn is_far_behind(&self, team: usize) -> bool {
        self.shortfall.get(team).is_some_and(|shortfall| *shortfall > FAR_BEHIND)
    }

    /// What it costs to preempt one of the job's GPUs. Guests go first, then the teams that stand worst, and
    /// those that are behind go last.
    pub fn price(&self, tenant: &Tenant) -> u64 {
        let below = || self.teams.iter().rev().position(|team| *team == tenant.team).unwrap_or(0);
        match (tenant.is_guest, self.is_behind(tenant.team)) {
            (true, _) => 8,
            (false, true) => 400,
            (false, false) => 64 + (32 * below() / self.teams.len()) as u64,
        }
    }

    /// Whether the first may have the place of the second's jobs once their leases are over.
    pub fn outranks(&self, books: &Books, team: usize, other: usize) -> bool {
        match (self.is_behind(team), self.is_behind(other)) {
            _ if team == NO_TEAM || other == NO_TEAM => team != NO_TEAM,
            (true, _) if self.shortfall[team] > self.shortfall[other] + GAP => true,
            (_, true) => false,
            _ => books.tree.outranks(team, other, &self.usage),
        }
    }

    /// Whether the team is behind, or has used at most `tolerance` hundredths of what the waiting teams have, share for share.
    pub fn is_entitled(&self, books: &Books, team: usize, tolerance: u64) -> bool {
        let part = |team: usize| {
            books.tree.branches.get(team).map_or(0, |branch| u128::from(branch.fraction.0.div_ceil(1 << 20)))
        };
        let waiting = books.backlog.groups.keys().filter(|(is_free, team)| !is_free && *team != NO_TEAM);
        let sums = waiting.map(|(_, team)| (u128::from(self.usage[*team]), part(*team)));
        let (all_usage, all_parts) = sums.fold((0, 0), |sum, (usage, part)| (sum.0 + usage, sum.1 + part));
        let is_modest =
            || u128::from(self.usage[team]) * all_parts * 100 <= all_usage * part(team) * u128::from(tolerance);
        self.is_behind(team) || (part(team) > 0 && is_modest())
    }

    /// Whether its large gangs may go out of turn. On a full cluster that is at the others' expense.
    pub fn may_go_first(&self, books: &Books, team: usize) -> bool {
        self.is_entitled(books, team, if self.is_saturated { 110 } else { 150 })
    }

    /// How long the order can be trusted while no job changes: until some team's usage has grown by a fiftieth.
    pub fn holds_for(&self, books: &Books) -> Span {
        let (state, budgets) = (books.state(), &books.state().config().budgets);
        let ledger = state.ledger(state.now());
        let spans = budgets
            .iter()
            .zip(&self.usage)
            .filter_map(|(budget, usage)| usage.checked_div(ledger.rate(&budget.account).used));
        let shortest = spans.fold(state.policy().window().0, u64::min);
        Span(shortest / 50).clamp(Span::secs(1), Span::minutes(10))
    }
}

impl Books {
    /// For each team, what its leases have yet to run, with those of its claims.
    pub(super) fn leased(&self, now: Time) -> Vec<u64> {
        let config = self.state().config();
        let mut leased: Vec<u64> = (0..config.budgets.len()).map(|team| self.tenants.leased(team, now)).collect();
        for (job, _) in self.claimants() {
            let amount = self.capacity.gpus_of(job).saturating_mul(job.spec.lease(config).unwrap_or_default().0);
            leased.get_mut(team_of(job, config)).into_iter().for_each(|sum| *sum = sum.saturating_add(amount));
        }
        leased
    }
}
