//! Tells `rackem_slurm_variables` what this node knows. The leader sends the variables of the job and the step.

use std::time::UNIX_EPOCH;

use rackem_proto::node::{Gpu, Launch};
use rackem_slurm_variables as slurm;
use rustix::process::{getegid, geteuid};

use super::environment::{Layer, given, step_gpus};
use super::stage::{Part, Stage};

/// For a script that starts now.
pub fn times(launch: &Launch) -> Layer {
    let now = UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs());
    let limit = (launch.time_limit_ms > 0).then_some((launch.time_limit_ms / 1_000) as i64);
    given(&slurm::times(now as i64, limit)).collect()
}

pub fn of_node(stage: &Stage, part: &Part) -> Layer {
    let launch = &stage.launch;
    let (uid, gid) = stage.owner().map_or((geteuid().as_raw(), getegid().as_raw()), |owner| (owner.uid, owner.gid));
    let node = slurm::Node {
        name: stage.node(),
        block: &launch.block,
        first_address: &launch.master_address,
        place: part.open.place,
        ranks: part.ranks(),
        cpus: launch.cpus,
        job_gpus: launch.gpus.iter().map(|gpu| gpu.minor).collect(),
        step_gpu_count: step_gpus(stage, part).len(),
        uid,
        gid,
        is_script: part.number.is_none(),
    };
    given(&node.variables()).chain(given(&part.open.slurm_variables)).collect()
}

pub fn of_task(stage: &Stage, part: &Part, rank: u32, local_rank: u32, gpus: &[(u32, &Gpu)]) -> Layer {
    // Scripts expect indexes. Under a device filter CUDA counts only the GPUs that it may open.
    let indexes = gpus.iter().map(|(place, gpu)| if stage.plan.sandbox.is_some() { *place } else { gpu.minor });
    let step_gpus = gpus.iter().filter(|_| part.number.is_some()).map(|(_, gpu)| gpu.minor).collect();
    given(&slurm::Task { rank, local_rank, gpus: indexes.collect(), step_gpus }.variables()).collect()
}
