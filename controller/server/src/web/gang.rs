//! A job's roles, the state of each of its segments, and its size over time, for the page.

use std::collections::HashMap;

use rackem_proto::api as pb;
use rackem_topology::hostlist;
use serde_json::{Value, json};

use super::{time, word};

pub fn restart(spec: &pb::JobSpec) -> Option<String> {
    matches!(spec.restart(), pb::Restart::Segment | pb::Restart::Node)
        .then(|| word(spec.restart().as_str_name(), "RESTART_"))
}

pub fn resize(spec: &pb::JobSpec) -> Option<String> {
    (spec.resize() != pb::Resize::Unspecified).then(|| word(spec.resize().as_str_name(), "RESIZE_"))
}

/// The most tasks that a role, or a job with none, can have.
pub fn ranks(spec: &pb::JobSpec) -> u32 {
    let segments = spec.nodes().checked_div(spec.segment()).unwrap_or(1);
    let spares = if spec.run_on_spares { spec.spares * segments } else { 0 };
    (spec.max_nodes.unwrap_or(spec.nodes()) + spares) * spec.tasks_per_node()
}

pub fn roles(job: &pb::JobSpec) -> Vec<Value> {
    let role = |role: &pb::JobRole| {
        let spec = role.spec.clone().unwrap_or_default();
        json!({
            "name": role.name, "sidecar": role.sidecar, "shares_nodes": role.shares_nodes, "node_count": spec.nodes,
            "max_nodes": spec.max_nodes, "segment": spec.segment, "gpus_per_node": spec.gpus_per_node,
            "restart": restart(&spec), "ranks": ranks(&spec), "command": spec.command,
        })
    };
    job.roles.iter().map(role).collect()
}

fn state(part: &pb::JobPart) -> String {
    word(part.state().as_str_name(), "PART_STATE_")
}

/// Role after role, in rank order. Neighbours that differ only in name share a row.
pub fn placement(job: &pb::Job) -> Vec<Value> {
    let places = job.parts.iter().flat_map(|part| {
        (part.first_node..part.first_node + part.node_count).map(move |rank| ((part.role.as_str(), rank), part))
    });
    let by_place: HashMap<_, _> = places.collect();
    let own_part = |node: &pb::JobNode| by_place.get(&(node.role.as_str(), node.rank)).copied();
    let roles = job.spec.iter().flat_map(|spec| &spec.roles);
    let riders = Vec::from_iter(roles.filter(|role| role.shares_nodes).map(|role| &role.name));
    // A role that shares a node stops and starts with that node's part.
    let hosts = job.nodes.iter().filter(|node| !riders.contains(&&node.role));
    let by_host: HashMap<_, _> = hosts.filter_map(|node| Some(((&node.name, node.lost), own_part(node)?))).collect();
    let with_part = |node| {
        (
            node,
            own_part(node)
                .or_else(|| by_host.get(&(&node.name, node.lost)).copied().filter(|_| riders.contains(&&node.role))),
        )
    };
    let nodes: Vec<(&pb::JobNode, _)> = job.nodes.iter().map(with_part).collect();

    let row = |run: &[(&pb::JobNode, Option<&pb::JobPart>)]| {
        let (first, part) = run[0];
        let own = job.completed_roles.contains(&first.role).then(|| "completed".to_owned()).or(part.map(state));
        json!({
            "role": first.role, "segment": first.segment, "block": first.block, "imex_channel": first.imex_channel,
            "gpus": first.gpus, "first_rank": first.rank, "node_count": run.len(), "extra": first.extra, "lost": first.lost,
            "shared": riders.contains(&&first.role), "hostlist": hostlist::compress(run.iter().map(|(node, _)| &node.name)),
            "state": own, "starts": part.map(|part| part.starts),
        })
    };
    let runs = nodes.chunk_by(|(a, of_a), (b, of_b)| {
        (&a.role, a.segment, &a.block, a.imex_channel, &a.gpus)
            == (&b.role, b.segment, &b.block, b.imex_channel, &b.gpus)
            && (a.extra, a.lost, of_a) == (b.extra, b.lost, of_b)
    });
    runs.map(row).collect()
}

/// Those that have stopped by themselves at some time.
pub fn parts(job: &pb::Job) -> Vec<Value> {
    let part = |part: &pb::JobPart| json!({"name": part.name, "state": state(part), "since": time(part.since), "extra": part.extra, "reason": part.reason});
    job.parts.iter().filter(|part| part.reason.is_some()).map(part).collect()
}

pub fn sizes(job: &pb::Job) -> Vec<Value> {
    job.sizes.iter().map(|size| json!({"at": time(size.at), "nodes": size.nodes})).collect()
}
