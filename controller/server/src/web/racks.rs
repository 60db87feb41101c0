//! Every tray in its rack, and the jobs on them, for the page.

use std::collections::{BTreeMap, BTreeSet};

use rackem_proto::api as pb;
use rackem_topology::{BlockName, NodeName, files};
use serde::Serialize;
use serde_json::{Value, json};
use tonic::Status;

use super::call::Call;
use super::{jobs, time, word};

/// Further jobs are shown by their ids alone.
const NAMED_JOBS: usize = 20_000;
/// A topology may name far more nodes than will ever join.
const ABSENT_TRAYS: usize = 10_000;

#[derive(Serialize)]
pub struct Racks {
    racks: Vec<Rack>,
    jobs: Vec<Value>,
    active: u32,
    waiting: u32,
    stale: bool,
}

#[derive(Serialize)]
struct Rack {
    name: BlockName,
    trays: Vec<Tray>,
}

/// There are thousands, so what is empty is left out.
#[derive(Default, Serialize)]
struct Tray {
    name: String,
    /// A node's, or `absent` for one that is only in the applied topology.
    state: String,
    gpus: u32,
    free_gpus: u32,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    jobs: Vec<u64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    spare_for: Vec<u64>,
    /// By an operator, for debug jobs, or for a waiting job.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    reserved: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    since: Option<String>,
}

/// All pages as one.
pub async fn all_nodes(call: &Call) -> Result<pb::ListNodesResponse, Status> {
    let mut all = pb::ListNodesResponse::default();
    loop {
        let request = pb::ListNodesRequest { page_size: 0, page_token: all.next_page_token };
        let page = call.api().list_nodes(call.request(request)).await?.into_inner();
        all.nodes.extend(page.nodes);
        all.stale |= page.stale;
        all.next_page_token = page.next_page_token;
        if all.next_page_token.is_empty() {
            return Ok(all);
        }
    }
}

pub async fn racks(call: Call) -> Result<Racks, Status> {
    let pb::ListNodesResponse { nodes, stale, .. } = all_nodes(&call).await?;
    // With no quorum each call waits for one, so these wait together.
    let topology = async { call.api().get_topology(call.request(pb::GetTopologyRequest {})).await };
    let (found, topology) = tokio::try_join!(active_jobs(&call), topology)?;
    let arranged = move || {
        let brief = |job: &pb::JobSummary| {
            json!({
                "id": job.id, "label": jobs::label(job.id, job.array), "name": job.name, "user": job.user,
                "account": job.account, "stalled": job.stalled, "gpus_per_node": job.gpus_per_node,
            })
        };
        Racks {
            racks: arrange(nodes, topology.get_ref()),
            jobs: found.jobs.iter().map(brief).collect(),
            active: found.active,
            waiting: found.waiting,
            stale: stale || found.stale,
        }
    };
    tokio::task::spawn_blocking(arranged).await.map_err(|error| Status::internal(error.to_string()))
}

async fn active_jobs(call: &Call) -> Result<pb::ListJobSummariesResponse, Status> {
    let mut jobs = Vec::new();
    loop {
        let (phase, offset) = (pb::JobPhase::Active.into(), jobs.len() as u32);
        let request = pb::ListJobSummariesRequest { phase, offset, ..Default::default() };
        let mut page = call.api().list_job_summaries(call.request(request)).await?.into_inner();
        jobs.append(&mut page.jobs);
        if jobs.len() >= NAMED_JOBS.min(page.matching as usize) {
            return Ok(pb::ListJobSummariesResponse { jobs, ..page });
        }
    }
}

/// Racks and trays come in the order that people count in.
fn arrange(nodes: Vec<pb::Node>, topology: &pb::GetTopologyResponse) -> Vec<Rack> {
    let (mut racks, mut joined) = (BTreeMap::<BlockName, BTreeMap<NodeName, Tray>>::new(), BTreeSet::new());
    for node in nodes {
        let (Ok(block), Ok(name)) = (node.block.parse(), node.name.parse::<NodeName>()) else { continue };
        joined.insert(name.clone());
        racks.entry(block).or_default().insert(name, tray(node));
    }
    let parse = || files::parse("the topology", topology.yaml.as_bytes(), &mut |_: &str| Err(String::new())).ok();
    let applied = topology.applied.then(parse).flatten();
    let blocks = applied.iter().filter_map(|parsed| parsed.topologies.blocks()).flat_map(|blocks| blocks.blocks());
    let listed = blocks.flat_map(|block| block.nodes.iter().map(|name| (&block.name, name)));
    for (block, name) in listed.filter(|(_, name)| !joined.contains(*name)).take(ABSENT_TRAYS) {
        let tray = Tray { name: name.to_string(), state: "absent".into(), ..Default::default() };
        racks.entry(block.clone()).or_default().insert(name.clone(), tray);
    }
    racks.into_iter().map(|(name, trays)| Rack { name, trays: trays.into_values().collect() }).collect()
}

fn tray(node: pb::Node) -> Tray {
    Tray {
        state: word(node.state().as_str_name(), "NODE_STATE_"),
        gpus: node.total.unwrap_or_default().gpus,
        free_gpus: node.free.unwrap_or_default().gpus,
        since: time(node.conditions.iter().filter_map(|condition| condition.since).min_by_key(|since| since.seconds)),
        name: node.name,
        jobs: node.jobs,
        spare_for: node.spare_for,
        reserved: node.set_aside.is_some(),
        reason: node.reason.or(node.set_aside.map(|set_aside| set_aside.text)),
    }
}
