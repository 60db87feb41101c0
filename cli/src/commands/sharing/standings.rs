//! Budgets as a table and as JSON.

use std::io;

use rackem_client::api::Standing;
use serde_json::{Number, Value, json};

use rackem_console::show::{or_dash, table};

pub fn to_json(one: &Standing) -> Value {
    let share = one.share.parse::<Number>().map_or_else(|_| Value::from(one.share.as_str()), Value::from);
    json!({
        "account": one.account, "share": share, "budget_gpu_hours": one.budget_gpu_hours,
        "used_gpu_hours": one.used_gpu_hours, "owed_gpu_hours": one.owed_gpu_hours,
        "leased_gpu_hours": one.leased_gpu_hours, "free_gpu_hours": one.free_gpu_hours,
        "fraction": one.fraction, "rank": one.rank, "managers": one.managers, "members": one.members,
    })
}

/// Whole numbers, or three digits where that takes decimals, so that seconds of use show.
fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0, 0.1].iter().filter(|bound| value > 0.0 && value < **bound).count();
    format!("{value:.decimals$}")
}

/// Each must come before those below it, and is indented under the one above.
pub fn tree(budgets: &[Standing]) -> io::Result<()> {
    let depth = |one: &Standing| one.account.matches('/').count();
    let top = budgets.first().map_or(0, depth);
    let rows = budgets.iter().map(|one| {
        let hours =
            [one.budget_gpu_hours, one.used_gpu_hours, one.leased_gpu_hours, one.owed_gpu_hours, one.free_gpu_hours];
        let spent = (one.budget_gpu_hours > 0.0)
            .then(|| figure(100.0 * (one.used_gpu_hours + one.leased_gpu_hours) / one.budget_gpu_hours) + "%");
        let account = "  ".repeat(depth(one).saturating_sub(top)) + &one.account;
        let first = [account, one.share.clone(), figure(100.0 * one.fraction) + "%"];
        first.into_iter().chain(hours.map(figure)).chain([or_dash(spent), or_dash(one.rank)]).collect()
    });
    table(&["ACCOUNT", "SHARE", "PART", "BUDGET", "USED", "LEASED", "OWED", "FREE", "SPENT", "RANK"], rows)
}
