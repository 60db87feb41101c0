//! Changes of the controllers, and of the feature level that they share.
//!
//! A request only starts a change. Whichever controller leads finishes it, so an interrupted
//! command or a failover leaves nothing half done.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use openraft::{ChangeMembers, Instant};
use rackem_state::command::{Action, RaiseLevel, RevokeToken};
use rackem_state::{Caller, Command, Digest, Role, Token};
use tokio::time::{sleep, timeout};
use tonic::Status;

use super::{Office, handover, restart_rules};
use crate::controller::Controller;
use rackem_store::journal::Deed;
use rackem_store::raft::MAX_CONTROLLERS;
use rackem_store::raft::Member;
use rackem_store::raft::Metrics;

const INTERVAL: Duration = Duration::from_millis(250);
const CHANGE_TIMEOUT: Duration = Duration::from_secs(5);
/// A member is level with the leader if it has answered this recently, and lacks no more entries than this.
const SILENCE: Duration = Duration::from_millis(500);
pub(super) const LAG: u64 = 50;

type Change = ChangeMembers<u64, Member>;

pub fn find(metrics: &Metrics, name: &str) -> Option<(u64, Member)> {
    metrics.membership_config.nodes().find(|(_, member)| member.name == name).map(|(id, member)| (*id, member.clone()))
}

pub fn unknown(metrics: &Metrics, name: &str) -> Status {
    let names: Vec<_> = metrics.membership_config.nodes().map(|(_, member)| member.name.as_str()).collect();
    Status::not_found(format!(
        "there is no controller {}; there are {}",
        rackem_text::excerpt(name, 80),
        names.join(", ")
    ))
}

fn is_level(metrics: &Metrics, id: u64) -> bool {
    let heard = metrics.heartbeat.as_ref().and_then(|all| *all.get(&id)?);
    let matched = metrics.replication.as_ref().and_then(|all| *all.get(&id)?);
    id == metrics.id
        || (heard.is_some_and(|at| at.elapsed() < SILENCE)
            && matched.is_some_and(|matched| Some(matched.index + LAG) >= metrics.last_log_index))
}

async fn commit(controller: &Controller, change: Change) -> Result<(), Status> {
    let unknown = |cause| Status::unavailable(format!("the change of members may not have been logged: {cause}"));
    let logged = timeout(CHANGE_TIMEOUT, controller.raft.change_membership(change, false)).await;
    let index =
        logged.map_err(|error| unknown(error.to_string()))?.map_err(|error| unknown(error.to_string()))?.log_id.index;
    // The metrics, from which the next change is decided, follow a moment later.
    let wait = controller.raft.wait(Some(CHANGE_TIMEOUT));
    let shown =
        wait.metrics(|now| now.committed_membership_config.log_id().is_some_and(|id| id.index >= index), "members");
    shown.await.map(drop).map_err(|error| unknown(error.to_string()))
}

/// Finishes any change that is half done, and gives the members as they are committed.
pub(super) async fn settled(controller: &Controller) -> Result<Metrics, Status> {
    if controller.metrics().membership_config.get_joint_config().len() > 1 {
        commit(controller, Change::AddVoterIds(BTreeSet::new())).await?;
    }
    let metrics = controller.metrics();
    match metrics.membership_config == metrics.committed_membership_config {
        true => Ok(metrics),
        false => Err(Status::unavailable("an earlier change of members has not been committed")),
    }
}

/// The change that takes a member out, unless the rest would have no quorum, which nothing could then mend.
async fn removal(controller: &Controller, metrics: &Metrics, id: u64, name: &str) -> Result<Change, Status> {
    let members = &metrics.membership_config;
    if !members.voter_ids().any(|voter| voter == id) {
        return Ok(Change::RemoveNodes([id].into()));
    }
    let rest: Vec<_> = members
        .nodes()
        .filter(|(other, _)| **other != id && members.voter_ids().any(|voter| voter == **other))
        .collect();
    let answers =
        futures_util::future::join_all(rest.iter().map(|(id, member)| controller.peers.ask(**id, member))).await;
    let answering = rest.iter().zip(answers).filter(|((id, _), answer)| **id == metrics.id || answer.is_some()).count();
    match (rest.len(), answering) {
        (0, _) => Err(Status::failed_precondition(format!("{name} is the only voting controller"))),
        (rest, answering) if answering * 2 <= rest => Err(Status::failed_precondition(format!(
            "without {name}, only {answering} of {rest} voting controllers would answer, which is no quorum"
        ))),
        _ => Ok(Change::RemoveVoters([id].into())),
    }
}

/// Revokes the join token with which a member came, before it goes. Its holder could otherwise bring it back.
async fn revoke_token_of(controller: &Controller, by: &Caller, id: u64) -> Result<(), Status> {
    let is_its = |token: &&Token| token.joiner.as_ref().is_some_and(|joiner| joiner.id == Some(id));
    let hashes = Vec::from_iter(controller.state().tokens().filter(is_its).map(|token| token.hash));
    for hash in hashes {
        // Whoever may replace a member may do this.
        let caller = Caller { role: Role::Operator, ..by.clone() };
        controller.call(caller, None, |_| Ok(Action::RevokeToken(RevokeToken { hash }))).await?;
    }
    Ok(())
}

/// A controller that asks to join.
pub struct Applicant {
    pub id: u64,
    pub name: String,
    /// For clients and for Raft. `None` keeps those of the member that it replaces.
    pub addresses: Option<(String, String)>,
    pub replace: bool,
    pub feature_level: u32,
    pub only_verify: bool,
    pub token: Option<Digest>,
}

/// Makes the applicant a learner. Gives it as a member, and the log index of a membership that has it.
pub async fn add(controller: &Controller, by: &Caller, applicant: Applicant) -> Result<(Member, u64), Status> {
    let Applicant { id, name, addresses, replace, feature_level, only_verify, token } = applicant;
    let office = controller.office()?;
    let _alone = office.members.lock().await;
    let state = controller.confirmed().await?;
    // A removal may have had the lock first.
    if token.is_some_and(|hash| state.token(&hash).is_none()) {
        return Err(Status::unauthenticated("the token has been revoked"));
    }
    let level = state.feature_level();
    let metrics = settled(controller).await?;
    let index = || controller.metrics().committed_membership_config.log_id().map_or(0, |id| id.index);
    let refuse = |message| Err(Status::failed_precondition(message));
    let old = find(&metrics, &name);
    if let Some(member) = metrics.membership_config.get_node(&id) {
        let is_same = member.name == name && addresses.is_none_or(|(api, _)| api == member.api_address);
        let taken = || {
            format!("this store has joined as {} at {}; remove that controller first", member.name, member.api_address)
        };
        return if is_same { Ok((member.clone(), index())) } else { refuse(taken()) };
    }
    if only_verify {
        return refuse(format!("the {name} that is running there is not a member; stop it, and give --replace"));
    }
    if feature_level < level {
        return refuse(format!("the cluster is at feature level {level}, and this rackem knows only {feature_level}"));
    }
    let mut changes = Vec::new();
    if let Some((old_id, old)) = &old {
        if *old_id == metrics.id || controller.peers.ask(*old_id, old).await.is_some() {
            return refuse(format!("{name} is a member, and is answering"));
        }
        if !replace {
            return refuse(format!("{name} is a member. If its store is lost or damaged, give --replace"));
        }
        changes.push(removal(controller, &metrics, *old_id, &name).await?);
    }
    let Some((api_address, peer_address)) =
        addresses.or(old.clone().map(|(_, old)| (old.api_address, old.peer_address)))
    else {
        return refuse(format!("{name} is not a member, so it needs an address: write {name}=HOST"));
    };
    let others: Vec<_> =
        metrics.membership_config.nodes().map(|(_, other)| other).filter(|other| other.name != name).collect();
    let clashes = |other: &&&Member| {
        [&other.api_address, &other.peer_address].iter().any(|one| [&api_address, &peer_address].contains(one))
    };
    if let Some(other) = others.iter().find(clashes) {
        return refuse(format!("{} has that address", other.name));
    }
    if others.len() >= MAX_CONTROLLERS {
        return refuse(format!("a cluster can have at most {MAX_CONTROLLERS} controllers"));
    }
    let member = Member { name, peer_address, api_address };
    let instead = if changes.is_empty() { "" } else { ", in place of its old store" };
    controller
        .note(by, None, Deed::AddController.note(&member.name, format!("at {}{instead}", member.api_address)))
        .await?;
    if let Some((old_id, _)) = old {
        revoke_token_of(controller, by, old_id).await?;
    }
    changes.push(Change::AddNodes([(id, member.clone())].into()));
    commit(controller, Change::Batch(changes)).await?;
    tracing::info!(name = member.name, address = member.api_address, "a controller has joined as a learner");
    Ok((member, index()))
}

/// Gives whether it was a member.
pub async fn remove(controller: &Controller, by: &Caller, name: &str) -> Result<bool, Status> {
    let office = controller.office()?;
    let _alone = office.members.lock().await;
    controller.confirmed().await?;
    let metrics = settled(controller).await?;
    let Some((id, _)) = find(&metrics, name) else { return Ok(false) };
    let change = removal(controller, &metrics, id, name).await?;
    if id == metrics.id {
        let successor = handover::hand_over(controller, None).await?;
        return Err(Status::unavailable(format!("{name} has handed over to {successor}, which can now remove it")));
    }
    controller.note(by, None, Deed::RemoveController.note(name, "")).await?;
    revoke_token_of(controller, by, id).await?;
    commit(controller, change).await?;
    tracing::info!(name, "a controller has been removed");
    Ok(true)
}

/// Finishes changes, lets learners vote once they have caught up, raises the feature level, and logs this release's
/// restart rules.
pub async fn steward(controller: Arc<Controller>, office: Arc<Office>) {
    loop {
        if let Err(status) = tend(&controller, &office).await {
            tracing::debug!(cause = status.message(), "the members are not settled");
        }
        if let Err(status) = restart_rules::keep_logged(&controller.state(), &office.proposer).await {
            tracing::debug!(cause = status.message(), "the restart rules are not logged");
        }
        sleep(INTERVAL).await;
    }
}

async fn tend(controller: &Controller, office: &Office) -> Result<(), Status> {
    let _alone = office.members.lock().await;
    let metrics = settled(controller).await?;
    let members = &metrics.membership_config;
    if let Some(id) = members.membership().non_write_voter_ids().find(|id| is_level(&metrics, *id)) {
        office.proposer.log_time().await?;
        commit(controller, Change::AddVoterIds([id].into())).await?;
        tracing::info!(
            name = members.get_node(&id).map(|member| &member.name),
            "a learner has caught up, and now votes"
        );
        return Ok(());
    }
    let current = controller.state().feature_level();
    if current < controller.max_feature_level && members.nodes().all(|(id, _)| is_level(&metrics, *id)) {
        let others = members.nodes().filter(|(id, _)| **id != metrics.id);
        let answers =
            futures_util::future::join_all(others.map(|(id, member)| controller.peers.ask(*id, member))).await;
        let levels = answers.into_iter().map(|answer| answer.map_or(0, |condition| condition.feature_level));
        let level =
            levels.fold(controller.max_feature_level, u32::min).min(office.links.feature_level(&controller.state()));
        if level > current && office.proposer.propose(&Command::RaiseLevel(RaiseLevel { level })).await?.is_ok() {
            tracing::info!(level, "the feature level has been raised");
        }
    }
    Ok(())
}
