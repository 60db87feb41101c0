//! Beginning a rotation of the CA, and showing the CA with its rotation's progress.

use rackem_proto::api as pb;
use rackem_state::command::{Action, RotateCa};
use rackem_state::{Span, State};
use rackem_topology::hostlist;
use tonic::Status;

use super::Context;
use crate::controller::Controller;

/// A daemon that is attached needs seconds. This is for one that is restarting.
const USUAL_WAIT: Span = Span::minutes(5);

pub async fn rotate(context: Context, request: pb::RotateCaRequest) -> Result<pb::RotateCaResponse, Status> {
    context.require_operator()?;
    let key = context.key(&request.request_id, "RotateCa", &request)?;
    let wait = crate::views::description::span("the wait", request.wait).map_err(Status::invalid_argument)?;
    let action = Action::RotateCa(RotateCa { wait: wait.unwrap_or(USUAL_WAIT) });
    // Without the old key, no new CA can be made.
    context.controller.authority()?;
    context.controller.call(context.caller.clone(), key, |_| Ok(action)).await?;
    tracing::info!(user = context.caller.user, "rotation of the CA requested");
    Ok(pb::RotateCaResponse {})
}

pub fn view(controller: &Controller, state: &State) -> Option<pb::CertificateAuthority> {
    let authority = controller.keyring(state).ok()?.issuing().clone();
    let mut waiting_for = Vec::new();
    if state.ca_rotation().is_some() {
        waiting_for = controller.office().map(|office| office.ca_laggards.borrow().clone()).unwrap_or_default();
        waiting_for.extend(state.awaited_hosts(controller.now()).map(|known| known.host.name.to_string()));
    }
    let behind = state.certificates().filter(|known| state.is_behind(known));
    Some(pb::CertificateAuthority {
        certificate: authority.certificate.clone(),
        sha256: authority.fingerprint().to_string(),
        rotation: state.ca_rotation().map(|rotation| rotation.stage.phase.word().to_owned()),
        waiting_for: hostlist::compress(waiting_for),
        behind: hostlist::compress(behind.map(|known| known.host.name.as_str())),
    })
}
