//! Every `SLURM_*` variable that rackem makes, by who knows its value:
//!
//! - the command knows what was asked for: [`Asked`];
//! - the leader knows the job and the step: [`job_variables`] and [`step_variables`];
//! - a node knows itself and its tasks: [`Node`] and [`Task`].
//!
//! A later one replaces an earlier one of the same name.

mod asked;
mod components;
mod job;
mod node;

pub use asked::{
    ARBITRARY_NODELIST, Asked, CPU_BIND_LIST, Distribution, Exclusive, GPU_BIND, Memory, PLANE_SIZE, launcher_defaults,
};
pub use components::{component, component_count, component_suffix, components_of, for_component};
pub use job::{job_name, job_variables, job_variables_in, step_variables, tasks_at_size, times};
pub use node::{Node, TASK_PID, Task};
use rackem_proto::api::Variable;

/// `SLURM_CLUSTER_NAME`.
pub const CLUSTER_NAME: &str = "rackem";
/// The only one that an ssh session gets.
pub const JOB_ID: &str = "SLURM_JOB_ID";
/// What Slurm's commands call the one partition of a cluster that configures none.
pub const PARTITION: &str = "default";

/// How far off Slurm puts the end of a job with no time limit.
pub const UNLIMITED_SECONDS: i64 = 365 * 86_400;

/// Such as `4(x3),1`.
pub fn run_lengths(counts: impl IntoIterator<Item = u32>) -> String {
    let counts = Vec::from_iter(counts);
    let runs = counts.chunk_by(|a, b| a == b).map(|run| match run.len() {
        1 => run[0].to_string(),
        length => format!("{}(x{length})", run[0]),
    });
    runs.collect::<Vec<_>>().join(",")
}

/// Not every task has these, and none must keep those of the task that submitted it.
pub const OCCASIONAL: [&str; 7] = [
    "SLURM_GPUS_ON_NODE",
    "SLURM_JOB_GPUS",
    "SLURM_STEP_GPUS",
    "GPU_DEVICE_ORDINAL",
    "SLURM_RESTART_COUNT",
    "SLURM_JOB_START_TIME",
    "SLURM_JOB_END_TIME",
];

/// Whether the variable describes one job, so that another must not inherit it.
pub fn is_of_a_job(name: &[u8]) -> bool {
    const STARTS: &str = "SLURMD_ SLURM_ARRAY_ SLURM_CPUS_ SLURM_DIST SLURM_EXPORT_ENV SLURM_GPU SLURM_GTIDS \
        SLURM_JOB SLURM_LOCALID SLURM_MEM_PER_ SLURM_NNODES SLURM_NODE SLURM_NPROCS SLURM_NTASKS SLURM_OPEN_MODE \
        SLURM_OVERCOMMIT SLURM_PROCID SLURM_RESTART_COUNT SLURM_STEP SLURM_SUBMIT_ SLURM_TASK SLURM_TOPOLOGY_ \
        SLURM_WCKEY SLURM_CPU_BIND_LIST SLURM_ARBITRARY_ SLURM_TRES_ SLURM_UMASK SLURM_LAUNCH_ SLURM_SRUN_ \
        SLURM_HET_SIZE";
    let is_of_a_component = name.starts_with(b"SLURM_") && String::from_utf8_lossy(name).contains("_HET_GROUP_");
    is_of_a_component || STARTS.split(' ').any(|start| name.starts_with(start.as_bytes()))
}

/// Of those that have a value. Several names, with spaces between them, get the same one.
fn variables<'a>(entries: impl IntoIterator<Item = (&'a str, Option<String>)>) -> Vec<Variable> {
    let mut all = Vec::new();
    for (names, value) in entries {
        let Some(value) = value else { continue };
        all.extend(names.split(' ').map(|name| Variable { name: name.into(), value: value.clone().into() }));
    }
    all
}

fn text(value: impl ToString) -> Option<String> {
    Some(value.to_string())
}

/// `None` if there are none.
fn commas(numbers: &[u32]) -> Option<String> {
    (!numbers.is_empty()).then(|| numbers.iter().map(u32::to_string).collect::<Vec<_>>().join(","))
}
