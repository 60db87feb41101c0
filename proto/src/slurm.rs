//! Slurm's variables for a job and for a step. A node adds its own, and those of each task.

use crate::api::{Job, StepLayout, Variable};

/// `SLURM_CLUSTER_NAME`.
pub const CLUSTER_NAME: &str = "rackem";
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

fn variables<'a>(entries: impl IntoIterator<Item = (&'a str, Option<String>)>) -> Vec<Variable> {
    let named = entries.into_iter().filter_map(|(names, value)| Some((names, value?))).flat_map(|(names, value)| {
        names.split(' ').map(move |name| Variable { name: format!("SLURM_{name}").into(), value: value.clone().into() })
    });
    named.collect()
}

/// For a job that has nodes. The two times are left out until it has started.
pub fn job_variables(job: &Job) -> Vec<Variable> {
    let Some(spec) = &job.spec else { return Vec::new() };
    let given = |text: &String| Some(text.clone()).filter(|text| !text.is_empty());
    let (array, start) = (job.array.as_ref(), job.started_at.map(|time| time.seconds));
    variables([
        ("JOB_ID JOBID", Some(job.id.to_string())),
        ("JOB_NAME", Some(spec.name.clone())),
        ("JOB_USER", Some(job.user.clone())),
        ("JOB_NODELIST NODELIST", job.attempts.last().map(|attempt| attempt.nodes.clone())),
        ("JOB_NUM_NODES NNODES", Some(job.nodes.len().to_string())),
        ("JOB_CPUS_PER_NODE", Some(run_lengths(job.nodes.iter().map(|node| node.cpus)))),
        ("JOB_PARTITION", given(&spec.partition).or(Some(PARTITION.into()))),
        ("JOB_ACCOUNT", given(&spec.account)),
        ("CLUSTER_NAME", Some(CLUSTER_NAME.into())),
        ("JOB_START_TIME", start.map(|start| start.to_string())),
        (
            "JOB_END_TIME",
            start.map(|start| (start + spec.time_limit.map_or(UNLIMITED_SECONDS, |limit| limit.seconds)).to_string()),
        ),
        ("RESTART_COUNT", (job.restarts > 0).then(|| job.restarts.to_string())),
        ("ARRAY_JOB_ID", array.map(|task| task.job_id.to_string())),
        ("ARRAY_TASK_ID", array.map(|task| task.index.to_string())),
        ("ARRAY_TASK_COUNT", array.map(|task| task.count.to_string())),
        ("ARRAY_TASK_MIN", array.map(|task| task.min.to_string())),
        ("ARRAY_TASK_MAX", array.map(|task| task.max.to_string())),
        ("ARRAY_TASK_STEP", array.map(|task| task.step.to_string())),
    ])
}

/// `hostlist` is that of the layout's nodes.
pub fn step_variables(layout: &StepLayout, hostlist: String) -> Vec<Variable> {
    let counts = || layout.nodes.iter().map(|node| node.ranks.len() as u32);
    variables([
        ("STEP_ID STEPID", Some(layout.step.to_string())),
        ("STEP_NODELIST", Some(hostlist)),
        ("STEP_NUM_NODES NNODES", Some(layout.nodes.len().to_string())),
        ("STEP_NUM_TASKS NTASKS NPROCS", Some(counts().sum::<u32>().to_string())),
        ("STEP_TASKS_PER_NODE TASKS_PER_NODE", Some(run_lengths(counts()))),
    ])
}
