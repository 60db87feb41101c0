//! How the budgets stand.

use std::collections::BTreeMap;

use rackem_scheduler::Standing;
use rackem_state::{Fraction, State, Time, lineage};

use super::sheet::{Sheet, seconds};

pub const NAMED_BUDGETS: usize = 250;

pub fn write(sheet: &mut Sheet, state: &State, mut standings: Vec<Standing>, now: Time) {
    sheet.gauge("rackem_budgets", "Budgets in the configuration", standings.len() as f64);
    let (ledger, mut rates) = (state.ledger(now), BTreeMap::<&str, (f64, f64)>::new());
    for budget in &state.config().budgets {
        let rate = ledger.rate(&budget.account);
        for account in lineage(&budget.account) {
            let (held, wanted) = rates.entry(account).or_default();
            *held += (rate.used + rate.free) as f64;
            *wanted += rate.wanted as f64;
        }
    }
    // A budget's figures are sums over those below it, so the top of the tree leaves no team's usage out.
    standings.sort_by_key(|one| one.account.matches('/').count());
    standings.truncate(NAMED_BUDGETS);
    let mut add = |name: &str, help: &str, value: &dyn Fn(&Standing) -> f64| {
        sheet.gauges(name, help, ["account"], standings.iter().map(|one| ([one.account.as_str()], value(one))));
    };
    let rate = |one: &Standing| rates.get(one.account.as_str()).copied().unwrap_or_default();
    let part = |one: &Standing| one.fraction.0 as f64 / Fraction::WHOLE.0 as f64;
    add("rackem_budget_share_ratio", "Its part of the cluster", &part);
    add("rackem_budget_gpu_seconds", "That part of a whole window", &|one| seconds(one.budget));
    add("rackem_budget_used_gpu_seconds", "Held under a lease, within the window", &|one| seconds(one.used));
    add("rackem_budget_owed_gpu_seconds", "The lesser of its part and what it asked for", &|one| seconds(one.owed));
    add("rackem_budget_held_gpus", "What its jobs hold now", &|one| rate(one).0);
    add("rackem_budget_wanted_gpus", "What its jobs with a lease hold or wait for", &|one| rate(one).1);
}
