//! Slurm's variables for a node and for a task. The leader sends those of the job and the step.

use std::time::UNIX_EPOCH;

use rackem_proto::node::{Gpu, Launch};
use rackem_proto::slurm::UNLIMITED_SECONDS;
use rustix::process::{getegid, geteuid};

use super::environment::{Layer, given, joined, layer, step_gpus};
use super::stage::{Part, Stage};

/// Not every task has these, and none must keep those of the task that submitted it.
pub const OCCASIONAL: [&str; 4] =
    ["SLURM_STEP_GPUS", "SLURM_RESTART_COUNT", "SLURM_JOB_START_TIME", "SLURM_JOB_END_TIME"];
/// Slurm's number for a batch script.
const BATCH_STEP: &str = "-5";

/// For a script that starts now.
pub fn times(launch: &Launch) -> Layer {
    let now = UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs());
    let limit = if launch.time_limit_ms > 0 { launch.time_limit_ms / 1_000 } else { UNLIMITED_SECONDS as u64 };
    layer([("SLURM_JOB_START_TIME", now.to_string()), ("SLURM_JOB_END_TIME", (now + limit).to_string())])
}

pub fn of_node(stage: &Stage, part: &Part) -> Layer {
    let (launch, node, gpus) = (&stage.launch, stage.node(), step_gpus(stage, part));
    let (uid, gid) = stage.owner().map_or((geteuid().as_raw(), getegid().as_raw()), |owner| (owner.uid, owner.gid));
    let mut all = layer([
        ("SLURMD_NODENAME", node.to_owned()),
        ("SLURM_NODEID", part.open.place.to_string()),
        ("SLURM_GTIDS", joined(part.ranks())),
        ("SLURM_CPUS_ON_NODE", launch.cpus.to_string()),
        ("SLURM_GPUS_ON_NODE", gpus.len().to_string()),
        ("SLURM_JOB_GPUS", joined(launch.gpus.iter().map(|gpu| gpu.minor))),
        ("SLURM_JOB_UID", uid.to_string()),
        ("SLURM_JOB_GID", gid.to_string()),
        ("SLURM_TOPOLOGY_ADDR", format!("{}.{node}", launch.block)),
        ("SLURM_TOPOLOGY_ADDR_PATTERN", "block.node".to_owned()),
    ]);
    all.extend(match part.number {
        Some(_) => layer([("SLURM_STEP_GPUS", joined(gpus.iter().map(|(_, gpu)| gpu.minor)))]),
        None => layer(
            [("SLURM_STEP_ID", BATCH_STEP), ("SLURM_STEPID", BATCH_STEP), ("ENVIRONMENT", "BATCH"), ("HOSTNAME", node)]
                .map(|(name, value)| (name, value.to_owned())),
        ),
    });
    all.extend(given(&part.open.slurm_variables));
    all
}

pub fn of_task(stage: &Stage, rank: u32, local_rank: u32, gpus: &[(u32, &Gpu)]) -> Layer {
    // Scripts expect indexes. Under a device filter CUDA counts only the GPUs that it may open.
    let indexes = joined(gpus.iter().map(|(place, gpu)| if stage.plan.sandbox.is_some() { *place } else { gpu.minor }));
    layer([
        ("SLURM_PROCID", rank.to_string()),
        ("SLURM_LOCALID", local_rank.to_string()),
        // Filled in once there is a process.
        ("SLURM_TASK_PID", String::new()),
        ("CUDA_VISIBLE_DEVICES", indexes.clone()),
        ("GPU_DEVICE_ORDINAL", indexes),
    ])
}
