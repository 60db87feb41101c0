//! Listing and draining nodes.

use prost::Message;
use rackem_proto::api as pb;
use rackem_state::command::{Action, ControlNodes, NodeAction};
use rackem_state::{NodeName, State};
use rackem_topology::hostlist;
use tonic::Status;

use super::{Context, bad_page_token, page_size, views};
use crate::controller::Reading;

const PAGE_NODES: usize = 5_000;
const PAGE_BYTES: usize = 2 << 20;

pub async fn list(context: Context, request: pb::ListNodesRequest) -> Result<pb::ListNodesResponse, Status> {
    let after =
        (!request.page_token.is_empty()).then(|| request.page_token.parse()).transpose().map_err(bad_page_token)?;
    let Reading { state, stale } = context.read().await?;
    let (mut page, mut bytes) = (pb::ListNodesResponse { stale, ..Default::default() }, 0);
    context.controller.explain(|explainer, _| {
        let capacity = explainer.capacity(&state);
        for node in state.nodes_after(after) {
            let view = views::node(capacity, node);
            bytes += view.encoded_len();
            page.nodes.push(view);
            if page.nodes.len() >= page_size(request.page_size, PAGE_NODES) || bytes >= PAGE_BYTES {
                page.next_page_token = node.name.to_string();
                break;
            }
        }
    });
    Ok(page)
}

/// Names all of the nodes that the cluster does not have.
pub fn check_known(state: &State, nodes: &[NodeName]) -> Result<(), Status> {
    match hostlist::compress(nodes.iter().filter(|name| state.node(name).is_none())) {
        unknown if unknown.is_empty() => Ok(()),
        unknown => Err(Status::not_found(format!("there is no node {}", rackem_text::excerpt(&unknown, 200)))),
    }
}

pub async fn control(context: Context, request: pb::ControlNodesRequest) -> Result<pb::ControlNodesResponse, Status> {
    context.require_operator()?;
    let action = match request.action() {
        pb::NodeAction::Drain => NodeAction::Drain,
        pb::NodeAction::DrainNow => NodeAction::DrainNow,
        pb::NodeAction::Resume => NodeAction::Resume,
        pb::NodeAction::ConfirmDead => NodeAction::ConfirmDead,
        pb::NodeAction::Unspecified => return Err(Status::invalid_argument("the action is missing or unknown")),
    };
    let nodes =
        super::topology::hosts(&context.controller.state(), &request.nodes).map_err(Status::invalid_argument)?;
    if nodes.is_empty() {
        return Err(Status::invalid_argument("the hostlist names no node"));
    }
    let key = context.key(&request.request_id, "ControlNodes", &request)?;
    let named = hostlist::compress(&nodes);
    let decide = |state: &State| {
        check_known(state, &nodes)
            .map(|()| Action::ControlNodes(ControlNodes { nodes, action, reason: request.reason }))
    };
    context.controller.call(context.caller.clone(), key, decide).await?;
    tracing::info!(nodes = named, user = context.caller.user, ?action, "nodes changed");
    Ok(pb::ControlNodesResponse {})
}
