//! Adding and removing controllers, moving leadership, and backups.

use futures_util::StreamExt;
use rackem_proto::store::BackupHeader;
use rackem_proto::{api as pb, store};
use rackem_state::command::{Action, BindToken};
use rackem_state::{Joiner, NodeName, Role};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::{Answers, Context};
use crate::leader::handover;
use crate::leader::members::{self, Applicant};
use rackem_setup::Address;
use rackem_store::codec::Wire;
use rackem_store::journal::Deed;
use rackem_store::{backup, stream};

/// Uses up the caller's join token. Only the same store can use it again, until that votes or is removed.
async fn spend_token(context: &Context, name: NodeName, id: u64) -> Result<(), Status> {
    let (controller, state) = (&context.controller, context.controller.confirmed().await?);
    // A voter has the CA's key already, and a founder's id is no secret.
    if controller.metrics().membership_config.voter_ids().any(|voter| voter == id) {
        return Err(Status::permission_denied("a controller with this store's id has joined already, and votes"));
    }
    let token = context.token.and_then(|hash| state.token(&hash));
    let token = token.ok_or_else(|| Status::unauthenticated("the token has been revoked"))?;
    let joiner = Joiner { name, id: Some(id) };
    // A lost controller keeps the level from being raised, so it must be replaceable at any level.
    if state.at_level(3) && token.joiner.as_ref() != Some(&joiner) {
        let bind = Action::BindToken(BindToken { hash: token.hash, joiner });
        controller.call(context.caller.clone(), None, |_| Ok(bind)).await?;
    }
    Ok(())
}

pub async fn add(context: Context, request: pb::AddControllerRequest) -> Result<pb::AddControllerResponse, Status> {
    if context.caller.role != Role::Joiner {
        context.require_operator()?;
    }
    let pb::AddControllerRequest { id, name, address, replace, feature_level, only_verify } = request;
    let checked_name = name.parse::<NodeName>().map_err(|error| Status::invalid_argument(error.0))?;
    let address =
        (!address.is_empty()).then(|| address.parse::<Address>()).transpose().map_err(Status::invalid_argument)?;
    let addresses = address.map(|address| (address.at(0), address.at(1)));
    let controller = &context.controller;
    // Before the token is spent.
    controller.authority()?;
    if context.caller.role == Role::Joiner && !only_verify {
        spend_token(&context, checked_name, id).await?;
    }
    let (member, joined_at) = members::add(
        controller,
        &context.caller,
        Applicant { id, name, addresses, replace, feature_level, only_verify, token: context.token },
    )
    .await?;
    // Read once it is a member, since no phase of a rotation can end without it from then on.
    let keyring = controller.keyring(&controller.state())?;
    Ok(pb::AddControllerResponse {
        cluster_id: controller.identity.cluster_id.clone(),
        epoch: controller.identity.epoch,
        address: member.api_address,
        peer_address: member.peer_address,
        joined_at,
        ca_key: if only_verify { String::new() } else { keyring.current().key() },
        ca_certificate: keyring.current().certificate.clone(),
        keyring: if only_verify { Vec::new() } else { keyring.encode() },
    })
}

pub async fn remove(
    context: Context,
    request: pb::RemoveControllerRequest,
) -> Result<pb::RemoveControllerResponse, Status> {
    context.require_operator()?;
    Ok(pb::RemoveControllerResponse {
        removed: members::remove(&context.controller, &context.caller, &request.name).await?,
    })
}

pub async fn transfer(
    context: Context,
    pb::TransferLeadershipRequest { to, from }: pb::TransferLeadershipRequest,
) -> Result<pb::TransferLeadershipResponse, Status> {
    context.require_operator()?;
    let (controller, own) = (context.controller.clone(), context.controller.identity.name.clone());
    controller.confirmed().await?;
    if to == own || (to.is_empty() && !from.is_empty() && from != own) {
        return Ok(pb::TransferLeadershipResponse { leader: own });
    }
    let to = handover::successor(&controller, Some(&*to).filter(|to| !to.is_empty())).await?.1.name;
    controller.note(&context.caller, None, Deed::Transfer.note(&to, format!("from {own}"))).await?;
    // A task of its own, so that a client that hangs up does not leave it half done.
    let handing = tokio::spawn(async move { handover::hand_over(&controller, Some(&to)).await });
    Ok(pb::TransferLeadershipResponse { leader: handing.await.map_err(|error| Status::internal(error.to_string()))?? })
}

pub async fn backup(context: Context, _: pb::BackupRequest) -> Result<Answers<pb::BackupResponse>, Status> {
    context.require_operator()?;
    let controller = context.controller.clone();
    controller.note(&context.caller, None, Deed::Backup.note("cluster", "")).await?;
    let state = controller.confirmed().await?;
    let keyring = controller.keyring(&state)?;
    let mut members: store::Membership = controller.metrics().membership_config.membership().to_wire();
    members.controllers.retain(|one| members.configs.last().is_some_and(|voters| voters.ids.contains(&one.id)));
    let header = BackupHeader {
        cluster: state.cluster().cloned().to_wire(),
        index: state.index(),
        taken_at: controller.now().0,
        controllers: members.controllers,
        ca_key: keyring.current().key(),
        ca_certificate: keyring.current().certificate.clone(),
        keyring: keyring.encode().into(),
    };
    tracing::info!(user = context.caller.user, index = state.index(), "backup");
    let (chunks, answers) = mpsc::channel(2);
    tokio::task::spawn_blocking(move || {
        let output = stream::chunked(|data| chunks.blocking_send(Ok(pb::BackupResponse { data })).is_ok());
        if let Err(error) = backup::write(header, &state, &controller.rows, output) {
            let _ = chunks.blocking_send(Err(Status::unavailable(error.to_string())));
        }
    });
    Ok(ReceiverStream::new(answers).boxed())
}
