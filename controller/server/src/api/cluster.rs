//! The controllers' status, and the cluster's configuration.

use std::time::Duration;

use rackem_proto::api as pb;
use rackem_state::command::Action;
use rackem_state::{Config, ConfigChange};
use tonic::Status;

use super::Context;
use crate::controller::Reading;
use crate::raft;
use rackem_store::raft::Member;

const DESCRIBE_TIMEOUT: Duration = Duration::from_secs(2);

pub async fn status(context: Context, _: pb::GetClusterRequest) -> Result<pb::GetClusterResponse, Status> {
    let Reading { state, stale } = context.read().await?;
    let controller = &context.controller;
    let membership = controller.metrics().membership_config;
    let describe = async |id: u64, member: &Member| {
        let described = match id == controller.identity.controller_id {
            true => Some(raft::describe(controller).await),
            false => tokio::time::timeout(DESCRIBE_TIMEOUT, controller.peers.describe(id, member))
                .await
                .ok()
                .and_then(Result::ok),
        };
        let mut described =
            described.unwrap_or_else(|| pb::Controller { role: "unreachable".into(), ..Default::default() });
        if !membership.voter_ids().any(|voter| voter == id) {
            described.role = "learner".into();
        }
        pb::Controller {
            name: member.name.clone(),
            address: controller.peers.api_address(member).to_owned(),
            ..described
        }
    };
    let mut asked = Vec::new();
    for (id, member) in membership.nodes() {
        asked.push(describe(*id, member));
    }
    let mut controllers = futures_util::future::join_all(asked).await;
    controllers.sort_by(|a, b| a.name.cmp(&b.name));
    let leader = keep_one_leader(&mut controllers).unwrap_or_else(|| controller.identity.name.clone());
    keep_comparable_hashes(&mut controllers);
    Ok(pb::GetClusterResponse {
        leader: (!stale).then_some(leader),
        controllers,
        cluster_id: controller.identity.cluster_id.clone(),
        epoch: controller.identity.epoch,
        feature_level: state.feature_level(),
        ca: super::ca_rotation::view(controller, &state),
        stale,
    })
}

/// Names the leader of the latest term. One that has been replaced may not have heard so yet.
fn keep_one_leader(controllers: &mut [pb::Controller]) -> Option<String> {
    let mut leaders = Vec::from_iter(controllers.iter_mut().filter(|one| one.role == "leader"));
    leaders.sort_by_key(|one| one.term);
    let latest = leaders.pop()?;
    for replaced in leaders {
        replaced.role = "follower".into();
    }
    Some(latest.name.clone())
}

/// Controllers at one log index show their hashes only once all are ready, or a missing one would look like a difference.
fn keep_comparable_hashes(controllers: &mut [pb::Controller]) {
    let unready = Vec::from_iter(controllers.iter().filter(|one| one.state_hash.is_none()).map(|one| one.applied));
    for one in controllers.iter_mut().filter(|one| unready.contains(&one.applied)) {
        one.state_hash = None;
    }
}

pub async fn probe_leader(context: Context, _: pb::ProbeLeaderRequest) -> Result<pb::ProbeLeaderResponse, Status> {
    let (controller, term) = (&context.controller, context.controller.metrics().current_term);
    Ok(pb::ProbeLeaderResponse {
        leads: controller.office().is_ok(),
        epoch: controller.identity.epoch,
        term,
        feature_level: controller.state().feature_level(),
    })
}

pub async fn config(context: Context, _: pb::GetConfigRequest) -> Result<pb::GetConfigResponse, Status> {
    let Reading { state, stale } = context.read().await?;
    Ok(pb::GetConfigResponse { toml: state.config().to_toml(), stale })
}

pub async fn apply_config(
    context: Context,
    request: pb::ApplyConfigRequest,
) -> Result<pb::ApplyConfigResponse, Status> {
    context.require_operator()?;
    let config = Config::parse(&request.toml).map_err(|error| Status::invalid_argument(error.0))?;
    let state = context.controller.confirmed().await?;
    rackem_state::State::check_layout(&config, state.topologies()).map_err(crate::controller::refused)?;
    if !state.at_level(3) && !config.unix_groups().is_empty() {
        return Err(Status::failed_precondition(
            "a Unix group in `members`, `managers` or `users` needs feature level 3",
        ));
    }
    let changes = state.config().changes_to(&config);
    let losses = state.config().losses_to(&config);
    if !request.dry_run {
        let key = context.key(&request.request_id, "ApplyConfig", &request)?;
        let decide = |_: &_| match losses.is_empty() || request.force {
            true => Ok(Action::Configure(config)),
            false => Err(Status::failed_precondition(format!(
                "nothing was changed, because this configuration {}. If that is meant, give --force",
                losses.join("; it ")
            ))),
        };
        context.controller.call(context.caller.clone(), key, decide).await?;
        tracing::info!(user = context.caller.user, changes = changes.len(), "configuration replaced");
        crate::auth::unix_groups::catch_up(&context.controller).await;
    }
    let changes = changes.into_iter().map(|ConfigChange { key, old, new }| pb::ConfigChange { key, old, new });
    Ok(pb::ApplyConfigResponse { changes: changes.collect(), losses })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_latest_terms_leader_is_shown() {
        let mut all = [("c1", "leader", 4), ("c2", "leader", 3), ("c3", "candidate", 5)].map(|(name, role, term)| {
            pb::Controller { name: name.into(), role: role.into(), term: Some(term), ..Default::default() }
        });
        assert_eq!(keep_one_leader(&mut all).as_deref(), Some("c1"));
        assert_eq!(all.map(|one| one.role), ["leader", "follower", "candidate"]);
    }

    #[test]
    fn controllers_at_one_index_all_show_a_hash_or_none_does() {
        let looks = [(Some(9), Some("a")), (Some(9), None), (Some(8), Some("b")), (None, None)];
        let mut all = looks.map(|(applied, hash)| pb::Controller {
            applied,
            state_hash: hash.map(Into::into),
            ..Default::default()
        });
        keep_comparable_hashes(&mut all);
        assert_eq!(all.map(|one| one.state_hash), [None, None, Some("b".into()), None]);
    }
}
