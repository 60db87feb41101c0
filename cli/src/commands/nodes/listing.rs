//! Nodes as tables and as JSON, and racks as a picture.

use std::collections::BTreeMap;
use std::io;

use rackem_client::api::{Node, NodeCondition, NodeRecord, NodeState, Resources};
use rackem_text::count;
use rackem_topology::hostlist;
use serde_json::{Value, json};

use rackem_console::show::{isolation, line, moment, or_dash, table, time, word};

fn state(node: &Node) -> String {
    word(node.state().as_str_name(), "NODE_STATE_")
}

fn joined(jobs: &[u64]) -> Option<String> {
    (!jobs.is_empty()).then(|| jobs.iter().map(u64::to_string).collect::<Vec<_>>().join("+"))
}

pub fn to_json(node: &Node) -> Value {
    let resources = |resources: Option<Resources>| {
        let Resources { gpus, cpus, memory_bytes, bandwidth_mbit } = resources.unwrap_or_default();
        json!({"gpus": gpus, "cpus": cpus, "memory_bytes": memory_bytes, "bandwidth_mbit": bandwidth_mbit})
    };
    let conditions =
        node.conditions.iter().map(|one| json!({"kind": one.kind, "text": one.text, "since": time(one.since)}));
    json!({
        "name": node.name, "block": node.block, "state": state(node), "reason": node.reason, "jobs": node.jobs,
        "isolation": isolation(node.isolated), "nvlink_domain": node.nvlink_domain,
        "instance": node.instance, "region": node.region, "features": node.features, "gpu_type": node.gpu_type,
        "conditions": conditions.collect::<Vec<_>>(), "spare_for": node.spare_for,
        "set_aside": node.set_aside.as_ref().map(|one| json!({"kind": one.kind, "text": one.text})),
        "record": node.record.as_ref().map(record_to_json),
        "imex_channels": node.imex_channels, "total": resources(node.total), "free": resources(node.free),
    })
}

fn record_to_json(record: &NodeRecord) -> Value {
    json!({
        "crashed_jobs": record.crashed_jobs, "crashed_users": record.crashed_users, "passes": record.passes,
        "convictions": record.convictions, "tested_at": time(record.tested_at), "last_result": record.last_result,
    })
}

/// `None` if nothing speaks against the node.
fn record_in_words(record: &NodeRecord) -> Option<String> {
    let (jobs, users) = (count(record.crashed_jobs, "job"), count(record.crashed_users, "user"));
    let parts = [
        (record.crashed_jobs > 0).then(|| format!("{jobs} of {users} crashed here")),
        (record.convictions > 0).then(|| format!("found bad {}", count(record.convictions, "time"))),
    ];
    let against = Vec::from_iter(parts.into_iter().flatten()).join(", ");
    (!against.is_empty()).then(|| format!("record: {against}, passed {}", count(record.passes, "time")))
}

/// A node's cells but for its name: a row for each of its conditions.
fn rows(node: &Node) -> Vec<Vec<String>> {
    let job = |id: &u64| if node.spare_for.contains(id) { format!("{id} (spare)") } else { id.to_string() };
    let mut facts = [
        node.block.clone(),
        state(node),
        format!("{}/{}", node.free.unwrap_or_default().gpus, node.total.unwrap_or_default().gpus),
        or_dash((!node.jobs.is_empty()).then(|| node.jobs.iter().map(job).collect::<Vec<_>>().join(","))),
        isolation(node.isolated).into(),
    ];
    let since = |condition: &NodeCondition| or_dash(moment(condition.since).map(|at| format!("{at:.0}")));
    let mut reasons: Vec<_> = node.conditions.iter().map(|one| [since(one), one.text.clone()]).collect();
    reasons.extend(node.set_aside.as_ref().map(|one| [String::new(), one.text.clone()]));
    reasons.extend(node.record.as_ref().and_then(record_in_words).map(|text| [String::new(), text]));
    if reasons.is_empty() {
        reasons.push([String::new(), node.reason.clone().unwrap_or_default()]);
    }
    reasons.into_iter().map(|reason| facts.iter_mut().map(std::mem::take).chain(reason).collect()).collect()
}

/// Neighbours that look alike share their rows.
pub fn list(nodes: &[Node]) -> io::Result<()> {
    let nodes: Vec<_> = nodes.iter().map(|node| (&node.name, rows(node))).collect();
    let rows = nodes.chunk_by(|a, b| a.1 == b.1).flat_map(|alike| {
        let mut names = hostlist::compress(alike.iter().map(|(name, _)| *name));
        alike[0].1.iter().map(move |row| [&[std::mem::take(&mut names)], &row[..]].concat())
    });
    table(&["NODES", "BLOCK", "STATE", "FREE GPUS", "JOBS", "ISOLATION", "SINCE", "REASON"], rows)
}

/// A line for each block and a cell for each tray: its jobs, `.` if it is free, `r` if it is set aside, `x` if it is out of service.
pub fn racks(nodes: &[Node]) -> io::Result<()> {
    let mut blocks = BTreeMap::<&str, String>::new();
    for node in nodes {
        let idle = match (node.state(), &node.set_aside) {
            (NodeState::Ready, None) => ".",
            (NodeState::Ready, Some(_)) => "r",
            _ => "x",
        };
        let cell = joined(&node.jobs).unwrap_or_else(|| idle.into());
        *blocks.entry(&node.block).or_default() += &format!("{cell:^3} ");
    }
    blocks.into_iter().try_for_each(|(block, trays)| line(format_args!("{block} [ {trays}]")))
}
