//! A session and its caller, the budgets, the reservations and the controllers, for the page.

use std::collections::BTreeSet;

use rackem_proto::api as pb;
use serde_json::{Value, json};
use tonic::Status;

use super::call::Call;
use super::{time, word};

pub async fn session(call: Call) -> Result<Value, Status> {
    let pass = call.api().get_web_pass(call.request(pb::GetWebPassRequest { session: true })).await?.into_inner();
    Ok(json!({"secret": pass.secret, "expires_at": time(pass.expires_at)}))
}

pub async fn caller(call: Call) -> Result<Value, Status> {
    let found = call.api().get_caller(call.request(pb::GetCallerRequest {})).await?.into_inner();
    let token = found.token.unwrap_or_default();
    let role = match token.role() {
        pb::Role::User if !found.manages.is_empty() => "manager".to_owned(),
        role => word(role.as_str_name(), "ROLE_"),
    };
    Ok(json!({"user": token.user, "role": role, "manages": found.manages, "stale": found.stale}))
}

pub async fn reservations(call: Call) -> Result<Value, Status> {
    let found = call.api().list_reservations(call.request(pb::ListReservationsRequest {})).await?.into_inner();
    let reservations = found.reservations.iter().map(|one| {
        json!({
            "id": one.id, "name": one.name, "hostlist": one.nodes, "start": time(one.start), "end": time(one.end),
            "account": one.account, "users": one.users, "reason": one.reason, "created_by": one.created_by,
        })
    });
    Ok(json!({"reservations": Vec::from_iter(reservations), "stale": found.stale}))
}

pub async fn budgets(call: Call) -> Result<Value, Status> {
    let found = call.api().list_budgets(call.request(pb::ListBudgetsRequest::default())).await?.into_inner();
    let settable = BTreeSet::from_iter(&found.settable);
    let budgets = found.budgets.iter().map(|one| {
        json!({
            "account": one.account, "share": one.share, "fraction": one.fraction, "rank": one.rank,
            "budget_gpu_hours": one.budget_gpu_hours, "used_gpu_hours": one.used_gpu_hours,
            "leased_gpu_hours": one.leased_gpu_hours, "owed_gpu_hours": one.owed_gpu_hours,
            "free_gpu_hours": one.free_gpu_hours, "managers": one.managers,
            "settable": settable.contains(&one.account),
        })
    });
    let window = found.window.map(|window| window.seconds);
    Ok(json!({"budgets": Vec::from_iter(budgets), "window_s": window, "stale": found.stale}))
}

pub async fn controllers(call: Call) -> Result<Value, Status> {
    let found = call.api().get_cluster(call.request(pb::GetClusterRequest::default())).await?.into_inner();
    let controllers = found.controllers.iter().map(|one| {
        json!({
            "name": one.name, "role": one.role, "address": one.address, "origin": one.http_origin(),
            "version": one.version, "term": one.term, "applied": one.applied, "snapshot": one.snapshot,
            "state_hash": one.state_hash,
        })
    });
    Ok(json!({
        "leader": found.leader, "controllers": Vec::from_iter(controllers), "cluster_id": found.cluster_id,
        "epoch": found.epoch, "feature_level": found.feature_level, "stale": found.stale,
    }))
}
