//! Nodes as Slurm would show them.

use std::collections::BTreeMap;

use rackem_client::Client;
use rackem_client::api::{Node, NodeState, Partition, Resources};
use rackem_topology::{Topologies, files, hostlist};

use rackem_console::exit::Outcome;
use rackem_console::show;

pub struct Site {
    pub nodes: Vec<Node>,
    /// Each with its nodes' places in `nodes`.
    pub partitions: Vec<(Partition, Vec<usize>)>,
}

impl Site {
    pub async fn read(client: &Client) -> Outcome<Site> {
        let (nodes, partitions) = tokio::try_join!(client.nodes(), client.partitions())?;
        let nodes = show::fresh(nodes);
        let places = BTreeMap::from_iter(nodes.iter().enumerate().map(|(place, node)| (&node.name, place)));
        let partitions = partitions.value.into_iter().map(|partition| {
            let names = hostlist::expand(&partition.nodes).unwrap_or_default();
            let name = super::jobs::partition_name(&partition.name).into();
            (Partition { name, ..partition }, names.iter().filter_map(|name| places.get(name).copied()).collect())
        });
        Ok(Site { partitions: partitions.collect(), nodes })
    }
}

pub async fn topologies(client: &Client) -> Outcome<Topologies> {
    let yaml = show::fresh(client.topology().await?);
    let parsed = files::parse("the cluster's topology", yaml.as_bytes(), &mut |_| Err(String::new()));
    Ok(parsed.map_err(anyhow::Error::from)?.topologies)
}

pub fn total(node: &Node) -> Resources {
    node.total.unwrap_or_default()
}

pub fn used(node: &Node) -> Resources {
    let (total, free) = (total(node), node.free.unwrap_or_default());
    Resources {
        gpus: total.gpus.saturating_sub(free.gpus),
        cpus: total.cpus.saturating_sub(free.cpus),
        memory_bytes: total.memory_bytes.saturating_sub(free.memory_bytes),
        bandwidth_mbit: total.bandwidth_mbit.saturating_sub(free.bandwidth_mbit),
    }
}

/// With no type, since scripts read the count from it.
pub fn gres(gpus: u32) -> String {
    if gpus == 0 { "(null)".into() } else { format!("gpu:{gpus}") }
}

/// So many of the node's GPUs.
pub fn typed_gres(node: &Node, gpus: u32) -> String {
    match &node.gpu_type {
        _ if total(node).gpus == 0 => String::new(),
        Some(kind) => format!("gpu:{kind}:{gpus}"),
        None => format!("gpu:{gpus}"),
    }
}

pub fn features(node: &Node) -> String {
    super::jobs::or_null(&node.features.join(","))
}

pub fn is_silent(node: &Node) -> bool {
    node.conditions.iter().any(|condition| condition.kind == "silent")
}

pub fn takes_no_gangs(node: &Node) -> bool {
    node.conditions.iter().any(|condition| ["cut-off", "domain"].contains(&condition.kind.as_str()))
}

/// A fault keeps new work away and lets the jobs go on, which Slurm calls draining.
fn only_finishes_jobs(node: &Node) -> bool {
    let has = |kind| node.conditions.iter().any(|condition| condition.kind == kind);
    !node.jobs.is_empty() && has("fault") && !has("fatal") && !is_silent(node)
}

/// When it went out of service.
pub fn since(node: &Node) -> Option<i64> {
    node.conditions.iter().filter_map(|condition| Some(condition.since?.seconds)).min()
}

/// Its state if it were in service, in full and in short.
pub fn occupancy(node: &Node) -> (&'static str, &'static str) {
    match node.jobs.is_empty() {
        true => ("idle", "idle"),
        false if node.free.is_some_and(|free| free.cpus > 0) => ("mixed", "mix"),
        false => ("allocated", "alloc"),
    }
}

pub fn state(node: &Node) -> (&'static str, &'static str) {
    match node.state() {
        NodeState::Down => ("down", "down"),
        NodeState::Draining => ("draining", "drng"),
        NodeState::Drained => ("drained", "drain"),
        NodeState::Suspect if only_finishes_jobs(node) => ("draining", "drng"),
        NodeState::Suspect if !is_silent(node) => ("fail", "fail"),
        _ => match node.set_aside.as_ref().filter(|_| node.jobs.is_empty()).map(|set_aside| set_aside.kind.as_str()) {
            None => occupancy(node),
            Some("maintenance") => ("maint", "maint"),
            Some("planned") => ("planned", "plnd"),
            Some("exclusive") => ("blocked", "block"),
            Some(_) => ("reserved", "resv"),
        },
    }
}

pub fn tres(Resources { gpus, cpus, memory_bytes, .. }: Resources) -> String {
    let parts = [("cpu", cpus.into(), ""), ("mem", memory_bytes >> 20, "M"), ("gres/gpu", gpus.into(), "")];
    let parts = parts.into_iter().filter(|(_, amount, _)| *amount > 0);
    Vec::from_iter(parts.map(|(name, amount, unit)| format!("{name}={amount}{unit}"))).join(",")
}

/// As scontrol has it, such as `IDLE` and `DRAIN`.
pub fn state_and_flags(node: &Node) -> Vec<String> {
    let base = if node.state() == NodeState::Down { "down" } else { occupancy(node).0 };
    let flags: &[_] = match state(node).0 {
        "draining" | "drained" => &["DRAIN"],
        "fail" => &["FAIL"],
        "maint" => &["MAINTENANCE", "RESERVED"],
        "reserved" => &["RESERVED"],
        "planned" => &["PLANNED"],
        "blocked" => &["BLOCKED"],
        _ => &[],
    };
    let silence = is_silent(node).then_some("NOT_RESPONDING");
    [base].into_iter().chain(flags.iter().copied()).chain(silence).map(str::to_uppercase).collect()
}

/// Slurm's `INACTIVE` is a partition that neither takes jobs nor starts them.
pub fn partition_state(partition: &Partition) -> &'static str {
    if partition.closed { "INACTIVE" } else { "UP" }
}

/// Whether it has Slurm's flag `MAINT`, being for nobody's jobs.
pub fn is_maintenance(reservation: &rackem_client::api::Reservation) -> bool {
    reservation.account.is_none() && reservation.users.is_empty()
}
