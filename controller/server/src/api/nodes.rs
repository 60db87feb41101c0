//! Listing and draining nodes.

use prost::Message;
use std::collections::{BTreeMap, BTreeSet};

use rackem_proto::api as pb;
use rackem_state::command::{Action, ControlNodes, NodeAction};
use rackem_state::{Need, NodeName, Resources, State};
use rackem_topology::hostlist;
use tonic::Status;

use super::{Context, bad_page_token, off_thread, page_size, views};
use crate::controller::Reading;

const SIZES: usize = 16;
const PAGE_NODES: usize = 5_000;
const PAGE_BYTES: usize = 2 << 20;

pub async fn list(context: Context, request: pb::ListNodesRequest) -> Result<pb::ListNodesResponse, Status> {
    let after =
        (!request.page_token.is_empty()).then(|| request.page_token.parse()).transpose().map_err(bad_page_token)?;
    let Reading { state, stale } = context.read().await?;
    let forecast = context.controller.forecast(&state).await?;
    // It may say where a node is open to abuse.
    let adviser = context.controller.office().ok().filter(|_| context.caller.is_operator());
    off_thread(move || {
        let (mut page, mut bytes) = (pb::ListNodesResponse { stale, ..Default::default() }, 0);
        for node in state.nodes_after(after) {
            let mut view = views::node(&state, &forecast, node, context.caller.is_operator());
            view.advice = adviser.as_ref().map(|office| office.links.advice(&node.name)).unwrap_or_default();
            bytes += view.encoded_len();
            page.nodes.push(view);
            if page.nodes.len() >= page_size(request.page_size, PAGE_NODES) || bytes >= PAGE_BYTES {
                page.next_page_token = node.name.to_string();
                break;
            }
        }
        page
    })
    .await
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
        pb::NodeAction::Reboot => NodeAction::Reboot,
        pb::NodeAction::RebootAndResume => NodeAction::RebootAndResume,
        pb::NodeAction::Remove => NodeAction::Remove,
        pb::NodeAction::Unspecified => return Err(Status::invalid_argument("the action is missing or unknown")),
    };
    if !matches!(action, NodeAction::Drain | NodeAction::Resume) {
        context.refuse_pass()?;
    }
    let nodes =
        crate::views::topology::hosts(&context.controller.state(), &request.nodes).map_err(Status::invalid_argument)?;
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

pub async fn partitions(context: Context, _: pb::ListPartitionsRequest) -> Result<pb::ListPartitionsResponse, Status> {
    let Reading { state, stale } = context.read().await?;
    let whole = [rackem_state::Partition { default: true, ..Default::default() }];
    let configured = &state.config().partitions;
    let partitions = if configured.is_empty() { &whole[..] } else { configured }.iter().map(|partition| {
        let nodes: Vec<_> = match partition.nodes.as_deref().and_then(|list| hostlist::nodes(list).ok()) {
            Some(names) => BTreeSet::from_iter(names).iter().filter_map(|name| state.node(name)).collect(),
            None => state.nodes().collect(),
        };
        let totals = nodes.iter().map(|node| node.inventory.total());
        let largest = totals.clone().fold(pb::Resources::default(), |most, one| pb::Resources {
            gpus: most.gpus.max(one.gpus.count()),
            cpus: most.cpus.max(one.cpus),
            memory_bytes: most.memory_bytes.max(one.memory),
            bandwidth_mbit: most.bandwidth_mbit.max(one.bandwidth),
        });
        pb::Partition {
            name: partition.name.clone(),
            nodes: hostlist::compress(nodes.iter().map(|node| &node.name)),
            default: partition.default,
            default_time: partition.default_time.map(views::duration),
            largest: Some(largest),
            sizes: sizes(totals),
            whole_nodes: partition.whole_nodes,
            max_time: partition.max_time.map(views::duration),
            closed: partition.closed,
        }
    });
    Ok(pb::ListPartitionsResponse { partitions: partitions.collect(), stale })
}

fn sizes(totals: impl Iterator<Item = Resources>) -> Vec<pb::Resources> {
    let mut by_size = BTreeMap::new();
    for total in totals {
        let least = by_size.entry((total.gpus.count(), total.cpus)).or_insert(total.amounts());
        *least = total.amounts().least(least);
    }
    let size = |Need { gpus, cpus, memory, bandwidth }| pb::Resources {
        gpus,
        cpus,
        memory_bytes: memory,
        bandwidth_mbit: bandwidth,
    };
    by_size.into_values().rev().take(SIZES).map(size).collect()
}
