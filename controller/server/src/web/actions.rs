//! What the page can change. Each action is one call to the client API, which checks the caller's role and audits it.

use rackem_proto::api as pb;
use serde::Deserialize;
use tonic::Status;

use super::call::Call;

/// The page sends an action to one controller after another until one answers, so each must have an id.
#[derive(Deserialize)]
#[serde(try_from = "String")]
struct RequestId(String);

impl TryFrom<String> for RequestId {
    type Error = &'static str;

    fn try_from(id: String) -> Result<RequestId, &'static str> {
        if id.is_empty() { Err("request_id is empty") } else { Ok(RequestId(id)) }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum JobAction {
    Cancel,
    Hold,
    Release,
    Requeue,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ControlJob {
    request_id: RequestId,
    action: JobAction,
    id: u64,
    #[serde(default)]
    whole_array: bool,
}

pub async fn control_job(call: Call, asked: ControlJob) -> Result<(), Status> {
    let action = match asked.action {
        JobAction::Cancel => pb::JobAction::Cancel,
        JobAction::Hold => pb::JobAction::Hold,
        JobAction::Release => pb::JobAction::Release,
        JobAction::Requeue => pb::JobAction::Requeue,
    };
    let request = pb::ControlJobRequest {
        request_id: asked.request_id.0,
        job_id: asked.id,
        action: action.into(),
        whole_array: asked.whole_array,
    };
    call.api().control_job(call.request(request)).await.map(drop)
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum NodeAction {
    Drain,
    Resume,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ControlNodes {
    request_id: RequestId,
    action: NodeAction,
    /// A hostlist.
    nodes: String,
    #[serde(default)]
    reason: String,
}

pub async fn control_nodes(call: Call, asked: ControlNodes) -> Result<(), Status> {
    let action = match asked.action {
        NodeAction::Drain => pb::NodeAction::Drain,
        NodeAction::Resume => pb::NodeAction::Resume,
    };
    let request = pb::ControlNodesRequest {
        request_id: asked.request_id.0,
        nodes: asked.nodes,
        action: action.into(),
        reason: asked.reason,
    };
    call.api().control_nodes(call.request(request)).await.map(drop)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SetShare {
    request_id: RequestId,
    account: String,
    share: String,
}

pub async fn set_share(call: Call, asked: SetShare) -> Result<(), Status> {
    let shares = vec![pb::NewShare { account: asked.account, share: asked.share }];
    let request = pb::SetSharesRequest { request_id: asked.request_id.0, shares };
    call.api().set_shares(call.request(request)).await.map(drop)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SignOut {}

pub async fn sign_out(call: Call, _: SignOut) -> Result<(), Status> {
    call.api().end_web_session(call.request(pb::EndWebSessionRequest {})).await.map(drop)
}
