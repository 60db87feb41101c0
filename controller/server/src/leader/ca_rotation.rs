//! Takes a rotation of the CA through its phases. All that it goes by is the state and the members' answers, so any
//! leader carries on from any point.
//!
//! A phase ends only once every member has reached it. No two members are then more than a phase apart, and such
//! members accept each other.

use std::sync::Arc;
use std::time::Duration;

use rackem_setup::pki::Authority;
use rackem_state::command::{AdvanceRotation, ProposeCa};
use rackem_state::{CaStage, Command, RotationPhase};
use rackem_store::codec::Wire;
use rackem_store::raft::Member;
use tokio::time::{sleep, timeout};
use tonic::Status;

use super::{Office, members};
use crate::auth::keys;
use crate::controller::{Controller, refused};

const INTERVAL: Duration = Duration::from_millis(100);
const AFTER_FAILURE: Duration = Duration::from_secs(1);
const SHARE_TIMEOUT: Duration = Duration::from_secs(2);

pub async fn drive(controller: Arc<Controller>, office: Arc<Office>) {
    loop {
        if controller.state().ca_rotation().is_some()
            && let Err(status) = step(&controller, &office).await
        {
            tracing::warn!(cause = status.message(), "the rotation of the CA is held up");
            sleep(AFTER_FAILURE).await;
        }
        sleep(INTERVAL).await;
    }
}

async fn step(controller: &Arc<Controller>, office: &Office) -> Result<(), Status> {
    // So that no key goes to a controller that has been removed, and no phase ends without one that has joined.
    let _alone = office.members.lock().await;
    let state = controller.confirmed().await?;
    let metrics = members::settled(controller).await?;
    let Some(rotation) = state.ca_rotation() else { return Ok(()) };
    let (stage, keyring) = (rotation.stage, controller.keyring(&state)?);

    let is_sharing = stage.phase == RotationPhase::Sharing;
    let to_share = keyring.next().filter(|next| is_sharing && Some(next.fingerprint()) == rotation.fingerprint);
    if is_sharing && to_share.is_none() {
        let generation = stage.generation.max(keyring.stage().generation).saturating_add(1);
        let next = keyring.current().successor(rotation.issuing).map_err(failed)?;
        return propose(controller, office, next, generation).await;
    }

    let mut asked = Vec::new();
    for (id, member) in metrics.membership_config.nodes() {
        asked.push(laggard(controller, *id, member, stage, to_share.cloned()));
    }
    let laggards = Vec::from_iter(futures_util::future::join_all(asked).await.into_iter().flatten());
    let is_held_up = !laggards.is_empty() || state.awaited_hosts(office.clock.now()).next().is_some();
    office.ca_laggards.send_replace(laggards);
    if !is_held_up {
        office.proposer.propose(&Command::AdvanceRotation(AdvanceRotation { from: stage })).await?.map_err(refused)?;
        tracing::info!(phase = stage.phase.word(), "a phase of the CA's rotation has ended");
    }
    Ok(())
}

fn failed(error: anyhow::Error) -> Status {
    Status::internal(format!("{error:#}"))
}

/// Names the new CA. Nothing is signed with it until every member has it, so one that an earlier leader made can go.
async fn propose(
    controller: &Arc<Controller>,
    office: &Office,
    next: Authority,
    generation: u32,
) -> Result<(), Status> {
    let command = Command::ProposeCa(ProposeCa { generation, fingerprint: next.fingerprint() });
    office.proposer.propose(&command).await?.map_err(refused)?;
    controller.confirmed().await?;
    let controller = controller.clone();
    let accepted = tokio::task::spawn_blocking(move || keys::accept(&controller, next)).await;
    accepted.map_err(|error| failed(error.into()))?.map_err(failed)
}

/// Gives the member's name if it has yet to reach the stage, and brings it the new CA if there is one to share.
async fn laggard(
    controller: &Controller,
    id: u64,
    member: &Member,
    stage: CaStage,
    to_share: Option<Arc<Authority>>,
) -> Option<String> {
    let reached: Option<CaStage> = if id == controller.identity.controller_id {
        controller.keys.held().map(|held| held.stage())
    } else {
        let Some(condition) = controller.peers.ask(id, member).await else { return Some(member.name.clone()) };
        condition.ca_stage.and_then(|stage| CaStage::from_wire(stage).ok())
    };
    if reached >= Some(stage) {
        return None;
    }
    let Some(next) = to_share else { return Some(member.name.clone()) };
    let shared = timeout(SHARE_TIMEOUT, controller.peers.share_ca(id, member, Authority::to_wire(&next))).await;
    if matches!(shared, Ok(Ok(()))) {
        tracing::info!(name = member.name, address = member.peer_address, "the new CA's key has been shared");
    }
    // Its next answer says whether it has the key.
    Some(member.name.clone())
}
