//! Disabling users, and showing the disabled and the Unix groups.

use rackem_proto::api as pb;
use rackem_state::command::{Action, SetUserDisabled};
use rackem_state::{Caller, State};
use tonic::Status;

use super::{Context, views};
use crate::controller::Reading;

pub async fn set_disabled(
    context: Context,
    request: pb::SetUserDisabledRequest,
) -> Result<pb::SetUserDisabledResponse, Status> {
    context.require_operator()?;
    Caller::check_user(&request.user).map_err(Status::invalid_argument)?;
    if request.disabled && request.user.starts_with('@') {
        return Err(Status::invalid_argument("name a user; a Unix group cannot be disabled"));
    }
    let key = context.key(&request.request_id, "SetUserDisabled", &request)?;
    let action = Action::SetUserDisabled(SetUserDisabled { user: request.user.clone(), disabled: request.disabled });
    context.controller.call(context.caller.clone(), key, |_| Ok(action)).await?;
    tracing::info!(name = request.user, disabled = request.disabled, user = context.caller.user, "user changed");
    Ok(pb::SetUserDisabledResponse {})
}

pub async fn list_disabled(
    context: Context,
    _: pb::ListDisabledUsersRequest,
) -> Result<pb::ListDisabledUsersResponse, Status> {
    context.require_operator()?;
    let Reading { state, stale } = context.read().await?;
    let users = state.disabled_users().iter().map(|one| pb::DisabledUser {
        user: one.user.clone(),
        disabled_by: one.by.clone(),
        disabled_at: Some(views::timestamp(one.at)),
    });
    Ok(pb::ListDisabledUsersResponse { users: users.collect(), stale })
}

pub fn unix_groups(state: &State) -> Vec<pb::UnixGroup> {
    let view = |name: &str| {
        let members = state.unix_group(name).map(|group| group.members.clone());
        pb::UnixGroup { name: name.into(), found: members.is_some(), members: members.unwrap_or_default() }
    };
    state.config().unix_groups().into_iter().map(view).collect()
}
