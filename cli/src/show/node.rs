//! Nodes as tables and as JSON, and racks as a picture.

use std::collections::BTreeMap;
use std::io;

use rackem_client::api::{Node, NodeState, Resources};
use rackem_topology::hostlist;
use serde_json::{Value, json};

use super::{isolation, line, or_dash, table, word};

fn state(node: &Node) -> String {
    word(node.state().as_str_name(), "NODE_STATE_")
}

fn joined(jobs: &[u64], separator: &str) -> Option<String> {
    (!jobs.is_empty()).then(|| jobs.iter().map(u64::to_string).collect::<Vec<_>>().join(separator))
}

pub fn to_json(node: &Node) -> Value {
    let resources = |resources: Option<Resources>| {
        let Resources { gpus, cpus, memory_bytes, bandwidth_mbit } = resources.unwrap_or_default();
        json!({"gpus": gpus, "cpus": cpus, "memory_bytes": memory_bytes, "bandwidth_mbit": bandwidth_mbit})
    };
    json!({
        "name": node.name, "block": node.block, "state": state(node), "reason": node.reason, "jobs": node.jobs,
        "isolation": isolation(node.isolated), "nvlink_domain": node.nvlink_domain,
        "imex_channels": node.imex_channels, "total": resources(node.total), "free": resources(node.free),
    })
}

/// Neighbours that are alike share a row.
pub fn list(nodes: &[Node]) -> io::Result<()> {
    let rows = nodes.chunk_by(|a, b| *a == Node { name: a.name.clone(), ..b.clone() }).map(|alike| {
        let node = &alike[0];
        vec![
            hostlist::compress(alike.iter().map(|node| &node.name)),
            node.block.clone(),
            state(node),
            format!("{}/{}", node.free.unwrap_or_default().gpus, node.total.unwrap_or_default().gpus),
            or_dash(joined(&node.jobs, ",")),
            isolation(node.isolated).into(),
            node.reason.clone().unwrap_or_default(),
        ]
    });
    table(&["NODES", "BLOCK", "STATE", "FREE GPUS", "JOBS", "ISOLATION", "REASON"], rows)
}

/// A line for each block and a cell for each tray: its jobs, `.` if it is idle, `x` if it is out of service.
pub fn racks(nodes: &[Node]) -> io::Result<()> {
    let mut blocks = BTreeMap::<&str, String>::new();
    for node in nodes {
        let cell =
            joined(&node.jobs, "+").unwrap_or_else(|| if node.state() == NodeState::Ready { "." } else { "x" }.into());
        *blocks.entry(&node.block).or_default() += &format!("{cell:^3} ");
    }
    blocks.into_iter().try_for_each(|(block, trays)| line(format_args!("{block} [ {trays}]")))
}
