//! One node and the jobs on it, for the page.

use rackem_proto::api as pb;
use rackem_text::excerpt;
use serde_json::{Value, json};
use tonic::Status;

use super::call::Call;
use super::{jobs, racks, time, word};

pub async fn node(call: Call) -> Result<Value, Status> {
    let (all, name) = (racks::all_nodes(&call).await?, call.text("name"));
    let node = all.nodes.into_iter().find(|node| node.name == name);
    let node =
        node.ok_or_else(|| Status::not_found(format!("no node {:?} has joined the cluster", excerpt(name, 80))))?;
    let jobs = jobs::summaries(&call, &node.jobs).await?;
    let record = node.record.as_ref().map(|record| {
        json!({
            "crashed_jobs": record.crashed_jobs, "crashed_users": record.crashed_users, "passes": record.passes,
            "convictions": record.convictions, "tested_at": time(record.tested_at), "last_result": record.last_result,
        })
    });
    Ok(json!({
        "name": node.name, "block": node.block, "state": word(node.state().as_str_name(), "NODE_STATE_"),
        "conditions": Vec::from_iter(node.conditions.iter().map(condition)), "set_aside": node.set_aside.as_ref().map(condition),
        "total": resources(node.total), "free": resources(node.free), "gpu_type": node.gpu_type, "features": node.features,
        "nvlink_domain": node.nvlink_domain, "imex_channels": node.imex_channels, "isolated": node.isolated,
        "instance": node.instance, "region": node.region, "record": record,
        "jobs": Vec::from_iter(jobs.iter().map(jobs::summary)), "spare_for": node.spare_for, "stale": all.stale,
    }))
}

fn condition(condition: &pb::NodeCondition) -> Value {
    json!({"kind": condition.kind, "text": condition.text, "since": time(condition.since)})
}

fn resources(resources: Option<pb::Resources>) -> Value {
    let pb::Resources { gpus, cpus, memory_bytes, .. } = resources.unwrap_or_default();
    json!({"gpus": gpus, "cpus": cpus, "memory_bytes": memory_bytes})
}
