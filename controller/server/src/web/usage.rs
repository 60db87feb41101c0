//! A job's usage, for the page's charts.

use rackem_proto::api as pb;
use serde_json::{Value, json};

use super::call::Call;
use super::time;

/// Null if the leader is of a release that has none.
pub async fn of_job(call: &Call, job_id: u64) -> Value {
    let Ok(found) = call.api().get_job_usage(call.request(pb::GetJobUsageRequest { job_id })).await else {
        return Value::Null;
    };
    let pb::GetJobUsageResponse { usage, now, history, .. } = found.into_inner();
    let pb::Usage { cpu_s, max_memory_bytes, gpu_busy_pct, max_gpu_memory_bytes, energy_j, .. } =
        usage.unwrap_or_default();
    let history = history.iter().map(|point| json!({"at": time(point.at), "usage": point.usage.map(current)}));
    json!({
        "cpu_s": cpu_s, "max_memory_bytes": max_memory_bytes, "gpu_busy_pct": gpu_busy_pct,
        "max_gpu_memory_bytes": max_gpu_memory_bytes, "energy_j": energy_j,
        "now": now.map(current), "history": Vec::from_iter(history),
    })
}

fn current(
    pb::CurrentUsage { cpus, memory_bytes, gpu_busy_pct, gpu_memory_bytes, power_w }: pb::CurrentUsage,
) -> Value {
    json!({
        "cpus": cpus, "memory_bytes": memory_bytes, "gpu_busy_pct": gpu_busy_pct, "gpu_memory_bytes": gpu_memory_bytes,
        "power_w": power_w,
    })
}
