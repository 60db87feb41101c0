//! What a job has now: its nodes, the state of each segment, and its size over time.

use std::collections::HashMap;
use std::io;

use rackem_client::api::{Job, JobNode, JobPart, JobSize, JobState, PartState};
use rackem_text::quantity::{show_bandwidth, show_size};
use rackem_text::{Span, excerpt, role_label};
use rackem_topology::hostlist;
use serde_json::{Value, json};

use super::{isolation, line, moment, or_dash, table, time, word};

/// The table has only the latest. The JSON has all that the cluster keeps.
const SIZES_SHOWN: usize = 20;
const BAR_WIDTH: u64 = 30;

pub(super) fn names(nodes: &[JobNode]) -> String {
    hostlist::compress(nodes.iter().map(|node| &node.name))
}

fn is_live(job: &Job) -> bool {
    job.state() != JobState::Pending && !job.state().is_finished()
}

fn rides(job: &Job, node: &JobNode) -> bool {
    job.spec.iter().flat_map(|spec| &spec.roles).any(|role| role.shares_nodes && role.name == node.role)
}

/// The nodes with ranks that it has, or had at its end. `None` while it waits, and if it never ran.
pub(super) fn node_count(job: &Job) -> Option<u32> {
    let listed = || job.nodes.iter().filter(|node| !rides(job, node)).count() as u32;
    let now = job.sizes.last().filter(|_| is_live(job)).map(|size| size.nodes);
    (job.state() != JobState::Pending && !job.nodes.is_empty()).then(|| now.unwrap_or_else(listed))
}

/// Such as `r1t[01-04]`, or `prefill r1t01, decode r1t[02-04]`.
pub(super) fn whereabouts(job: &Job) -> String {
    let role = |nodes: &[JobNode]| format!("{} {}", role_label(&nodes[0].role), names(nodes)).trim_start().to_owned();
    Vec::from_iter(job.nodes.chunk_by(|a, b| a.role == b.role).map(role)).join(", ")
}

/// The nodes that the part has, or last had.
pub fn nodes_of(job: &Job, part: &JobPart) -> String {
    let ranks = part.first_node..part.first_node + part.node_count;
    let own = job.nodes.iter().filter(|node| node.role == part.role && ranks.contains(&node.rank));
    hostlist::compress(own.map(|node| &node.name))
}

fn state(part: &JobPart) -> String {
    word(part.state().as_str_name(), "PART_STATE_")
}

/// Neighbouring nodes of one segment that stop and start together.
struct Stretch<'a> {
    nodes: &'a [JobNode],
    state: String,
    starts: u32,
}

/// Role after role, in rank order. Nodes that are not `alike` are kept apart too.
fn stretches(job: &Job, alike: impl Fn(&JobNode, &JobNode) -> bool) -> Vec<Stretch<'_>> {
    let places = job.parts.iter().flat_map(|part| {
        (part.first_node..part.first_node + part.node_count).map(move |rank| ((part.role.as_str(), rank), part))
    });
    let by_place: HashMap<_, _> = places.collect();
    let own_part = |node: &JobNode| by_place.get(&(node.role.as_str(), node.rank)).copied();
    // A role that shares a node stops and starts with that node's part.
    let by_host: HashMap<_, _> =
        job.nodes.iter().filter_map(|node| Some(((node.name.as_str(), node.lost), own_part(node)?))).collect();
    let host_part =
        |node: &JobNode| by_host.get(&(node.name.as_str(), node.lost)).copied().filter(|_| rides(job, node));
    let part_of = |node: &JobNode| own_part(node).or_else(|| host_part(node));

    let of_gang = if is_live(job) { word(job.state().as_str_name(), "JOB_STATE_") } else { "ended".into() };
    let has_started = job.attempts.last().is_some_and(|attempt| attempt.started_at.is_some());
    let together = |a: &JobNode, b: &JobNode| {
        (&a.role, a.segment, a.extra, part_of(a)) == (&b.role, b.segment, b.extra, part_of(b)) && alike(a, b)
    };
    let stretches = job.nodes.chunk_by(together).map(|nodes| {
        let part = part_of(&nodes[0]);
        let state = match job.completed_roles.contains(&nodes[0].role) {
            true => "completed".into(),
            false => part.map_or_else(|| of_gang.clone(), state),
        };
        Stretch { nodes, state, starts: part.map_or(has_started.into(), |part| part.starts) }
    });
    stretches.collect()
}

fn role(name: &str) -> Option<&str> {
    Some(name).filter(|name| !name.is_empty())
}

pub(super) fn nodes_json(job: &Job) -> Value {
    let node = |node: &JobNode| {
        json!({
            "name": node.name, "block": node.block, "segment": node.segment, "imex_channel": node.imex_channel,
            "gpus": node.gpus, "cpus": node.cpus, "memory_bytes": node.memory_bytes,
            "bandwidth_mbit": node.bandwidth_mbit, "isolation": isolation(node.isolated),
            "role": role(&node.role), "rank": node.rank, "extra": node.extra, "lost": node.lost,
        })
    };
    job.nodes.iter().map(node).collect()
}

pub(super) fn segments_json(job: &Job) -> Value {
    let segment = |Stretch { nodes, state, starts }| {
        json!({
            "role": role(&nodes[0].role), "segment": nodes[0].segment, "hostlist": names(nodes), "state": state,
            "starts": starts, "extra": nodes[0].extra,
        })
    };
    stretches(job, |_, _| true).into_iter().map(segment).collect()
}

pub(super) fn parts_json(job: &Job) -> Value {
    let part = |part: &JobPart| {
        json!({
            "name": part.name, "role": role(&part.role), "segment": part.segment, "first_node": part.first_node,
            "node_count": part.node_count, "state": state(part), "since": time(part.since), "starts": part.starts,
            "extra": part.extra, "reason": part.reason,
        })
    };
    job.parts.iter().map(part).collect()
}

pub(super) fn sizes_json(job: &Job) -> Value {
    job.sizes.iter().map(|size| json!({"at": time(size.at), "nodes": size.nodes})).collect()
}

/// A job of one shape whose nodes all start and stop together needs neither roles nor states.
pub(super) fn print_nodes(job: &Job) -> io::Result<()> {
    let has_roles = job.nodes.iter().any(|node| !node.role.is_empty());
    let has_states = has_roles || !job.sizes.is_empty();
    let alike = |a: &JobNode, b: &JobNode| *a == JobNode { name: a.name.clone(), rank: a.rank, ..b.clone() };
    let rows = stretches(job, alike).into_iter().map(|Stretch { nodes, state, starts }| {
        let node = &nodes[0];
        let mut row = Vec::from_iter(has_roles.then(|| node.role.clone()));
        row.push(node.segment.to_string() + if node.extra { " (extra)" } else { "" });
        row.extend([state, starts.to_string()].into_iter().filter(|_| has_states));
        row.extend([
            node.block.clone(),
            names(nodes) + if node.lost { " (lost)" } else { "" },
            node.imex_channel.to_string(),
            or_dash((!node.gpus.is_empty()).then(|| Vec::from_iter(node.gpus.iter().map(u32::to_string)).join(","))),
            node.cpus.to_string(),
            show_size(node.memory_bytes),
            show_bandwidth(node.bandwidth_mbit),
            isolation(node.isolated).into(),
        ]);
        row
    });
    let mut header = Vec::from_iter(has_roles.then_some("ROLE"));
    header.push("SEGMENT");
    header.extend(["STATE", "STARTS"].into_iter().filter(|_| has_states));
    header.extend(["BLOCK", "NODES", "CHANNEL", "GPUS", "CPUS", "MEMORY", "BANDWIDTH", "ISOLATION"]);
    table(&header, rows)
}

/// The parts that have stopped by themselves, if any have, after an empty line.
pub(super) fn print_stops(job: &Job) -> io::Result<()> {
    let row = |part: &JobPart| {
        let is_given_back = part.extra && part.state() == PartState::Waiting;
        let now = if is_given_back { "given back".into() } else { state(part) };
        let since = time(part.since).filter(|_| part.state() != PartState::Ended);
        Some(vec![part.name.clone(), now, or_dash(since), excerpt(part.reason.as_ref()?, 300)])
    };
    let rows = Vec::from_iter(job.parts.iter().filter_map(row));
    if rows.is_empty() {
        return Ok(());
    }
    line("")?;
    table(&["PART", "STATE", "SINCE", "WHY IT LAST STOPPED"], rows)
}

/// If its size can change, after an empty line.
pub(super) fn print_sizes(job: &Job) -> io::Result<()> {
    let shown = &job.sizes[job.sizes.len().saturating_sub(SIZES_SHOWN)..];
    let Some(most) = shown.iter().map(|size| u64::from(size.nodes)).max() else { return Ok(()) };
    let now = (!job.state().is_finished()).then(jiff::Timestamp::now);
    let ends = shown.iter().skip(1).map(|next| moment(next.at)).chain([now]);
    let row = |(size, end): (&JobSize, Option<jiff::Timestamp>)| {
        let lasted =
            moment(size.at).zip(end).map(|(at, end)| Span::secs(end.duration_since(at).as_secs().max(0) as u64));
        let bar = (u64::from(size.nodes) * BAR_WIDTH).div_ceil(most.max(BAR_WIDTH));
        vec![or_dash(time(size.at)), or_dash(lasted), size.nodes.to_string(), "#".repeat(bar as usize)]
    };
    line("")?;
    table(&["SIZE FROM", "FOR", "NODES", ""], shown.iter().zip(ends).map(row))
}
