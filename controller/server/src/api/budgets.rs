//! Reading the budgets, and changing their shares.

use std::collections::BTreeSet;

use rackem_proto::api as pb;
use rackem_scheduler::{Standing, standings};
use rackem_state::command::{Action, NewShare, SetShares};
use rackem_state::{Config, Fraction, is_within_account, limits};
use rackem_text::excerpt;
use tonic::Status;

use super::{Context, views};
use crate::controller::Reading;

pub fn view(config: &Config, standing: &Standing) -> pb::Standing {
    let hours = |gpu_ms: u64| gpu_ms as f64 / 3_600_000.0;
    let budget = config.place_of_budget(&standing.account).map(|place| &config.budgets[place]);
    pb::Standing {
        account: standing.account.clone(),
        share: standing.share.to_string(),
        fraction: standing.fraction.0 as f64 / Fraction::WHOLE.0 as f64,
        budget_gpu_hours: hours(standing.budget),
        used_gpu_hours: hours(standing.used),
        owed_gpu_hours: hours(standing.owed),
        leased_gpu_hours: hours(standing.leased),
        free_gpu_hours: hours(standing.free),
        rank: standing.rank.map(|rank| rank as u32),
        managers: budget.map(|budget| budget.managers.clone()).unwrap_or_default(),
        members: budget.map(|budget| budget.members.clone()).unwrap_or_default(),
    }
}

pub async fn list(context: Context, request: pb::ListBudgetsRequest) -> Result<pb::ListBudgetsResponse, Status> {
    let Reading { state, stale } = context.read().await?;
    let (now, tree) = (context.controller.now(), request.account);
    if !tree.is_empty() && state.config().place_of_budget(&tree).is_none() {
        return Err(Status::not_found(format!("there is no budget {}", excerpt(&tree, 80))));
    }
    // Leases are summed over all jobs, which can take a while.
    let answer = move || {
        let all = standings(&state, now);
        let chosen = all.iter().filter(|one| tree.is_empty() || is_within_account(&one.account, &tree));
        let budgets: Vec<_> = chosen.map(|one| view(state.config(), one)).collect();
        let names_caller = |managers: &[String]| state.is_listed(managers, &context.caller.user);
        let may_set =
            |account: &String| context.caller.is_operator() || state.config().may_set_share(account, names_caller);
        let settable = budgets.iter().map(|one| one.account.clone()).filter(may_set).collect();
        let window = Some(views::duration(state.policy().window()));
        let unix_groups = super::people::unix_groups(&state);
        pb::ListBudgetsResponse { budgets, window, stale, unix_groups, settable }
    };
    tokio::task::spawn_blocking(answer).await.map_err(|error| Status::internal(error.to_string()))
}

pub async fn set_shares(context: Context, request: pb::SetSharesRequest) -> Result<pb::SetSharesResponse, Status> {
    let key = context.key(&request.request_id, "SetShares", &request)?;
    if !(1..=limits::BUDGETS).contains(&request.shares.len()) {
        return Err(Status::invalid_argument(format!("name from 1 to {} budgets", limits::BUDGETS)));
    }
    let (mut shares, mut named) = (Vec::new(), BTreeSet::new());
    for pb::NewShare { account, share } in &request.shares {
        if !named.insert(account) {
            return Err(Status::invalid_argument(format!("{} is named twice", excerpt(account, 80))));
        }
        shares.push(NewShare { account: account.clone(), share: share.parse().map_err(Status::invalid_argument)? });
    }
    context.controller.call(context.caller.clone(), key, |_| Ok(Action::SetShares(SetShares { shares }))).await?;
    for pb::NewShare { account, share } in &request.shares {
        tracing::info!(user = context.caller.user, account, share = share.trim(), "share set");
    }
    Ok(pb::SetSharesResponse {})
}
