//! The versions that discovery has found, and asking it to look again.

use http::StatusCode;
use rackem_discovery::Error;
use rackem_discovery::service::{Archive, DEFAULT_SOURCE};
use rackem_proto::api as pb;
use tonic::Status;

use super::Context;
use crate::controller::Reading;
use crate::discovery::records;
use rackem_store::journal::Deed;

fn source(name: &str) -> &str {
    if name.is_empty() { DEFAULT_SOURCE } else { name }
}

fn failed(Error { status, message }: Error) -> Status {
    if status == StatusCode::NOT_FOUND { Status::not_found(message) } else { Status::data_loss(message) }
}

pub async fn history(
    context: Context,
    request: pb::GetTopologyHistoryRequest,
) -> Result<pb::GetTopologyHistoryResponse, Status> {
    let Reading { state, stale } = context.read().await?;
    let mut status = context.controller.office().ok().map(|office| office.discovery.status());
    // A provider's errors name hosts, accounts and files.
    if let Some(status) = status.as_mut().filter(|_| !context.caller.is_operator()) {
        status.alarm.iter_mut().for_each(|alarm| *alarm = "an operator can see why".into());
        status.warnings.clear();
    }
    let history = Archive(records(&state)).history(source(&request.source)).map_err(failed)?;
    Ok(pb::GetTopologyHistoryResponse { status, overridden: !state.topologies().list.is_empty(), stale, ..history })
}

pub async fn model(
    context: Context,
    request: pb::GetTopologyModelRequest,
) -> Result<pb::GetTopologyModelResponse, Status> {
    let Reading { state, stale } = context.read().await?;
    let json = Archive(records(&state)).json(source(&request.source), request.number).map_err(failed)?;
    Ok(pb::GetTopologyModelResponse { json, stale })
}

pub async fn refresh(
    context: Context,
    request: pb::RefreshTopologyRequest,
) -> Result<pb::RefreshTopologyResponse, Status> {
    context.require_operator()?;
    let (office, user) = (context.controller.office()?, &context.caller.user);
    let detail = if request.accept_shrink { "accepting a smaller result" } else { "" };
    context.controller.note(&context.caller, None, Deed::RefreshTopology.note("topology", detail)).await?;
    let asked_at = office.discovery.refresh(&format!("{user} asked"), request.accept_shrink);
    tracing::info!(user, request.accept_shrink, "discovery asked for");
    Ok(pb::RefreshTopologyResponse { asked_at: Some(asked_at.into()) })
}
