//! Those of a job and of a step.

use std::collections::BTreeSet;

use rackem_proto::api::{Job, StepLayout, Variable};
use rackem_topology::hostlist;

use crate::components::{component, component_count, for_component, narrowed};
use crate::{CLUSTER_NAME, PARTITION, UNLIMITED_SECONDS, run_lengths, text, variables};

/// For a step that has a name of its own.
pub fn job_name(name: &str) -> Vec<Variable> {
    variables([("SLURM_JOB_NAME", text(name))])
}

/// For a job that starts at this Unix time, and has a limit of so many seconds.
pub fn times(start: i64, limit: Option<i64>) -> Vec<Variable> {
    let end = start + limit.unwrap_or(UNLIMITED_SECONDS);
    variables([("SLURM_JOB_START_TIME", text(start)), ("SLURM_JOB_END_TIME", text(end))])
}

/// For a job that has nodes. The two times are left out until it has started.
pub fn job_variables(job: &Job) -> Vec<Variable> {
    job_variables_in(job, &[0].into())
}

/// In a heterogeneous job, the names with no suffix describe these components.
pub fn job_variables_in(job: &Job, components: &BTreeSet<usize>) -> Vec<Variable> {
    let count = component_count(job);
    if count == 0 {
        return of_whole(job);
    }
    let mut all = of_whole(&narrowed(job, components));
    all.extend(variables([("SLURM_HET_SIZE", text(count))]));
    all.extend((0..count).flat_map(|index| for_component(index, of_component(&component(job, index)))));
    all
}

/// Those that each component has too.
fn of_component(job: &Job) -> Vec<Variable> {
    let Some(spec) = &job.spec else { return Vec::new() };
    let given = |text: &String| Some(text.clone()).filter(|text| !text.is_empty());
    let nodes = || job.nodes.iter().filter(|node| !node.lost);
    variables([
        ("SLURM_JOB_ID SLURM_JOBID", Some(job.id.to_string())),
        ("SLURM_JOB_NODELIST SLURM_NODELIST", Some(hostlist::compress(nodes().map(|node| &node.name)))),
        ("SLURM_JOB_NUM_NODES SLURM_NNODES", Some(nodes().count().to_string())),
        ("SLURM_JOB_CPUS_PER_NODE", Some(run_lengths(nodes().map(|node| node.cpus)))),
        ("SLURM_JOB_PARTITION", given(&spec.partition).or(Some(PARTITION.into()))),
        ("SLURM_JOB_ACCOUNT", given(&spec.account)),
        ("SLURM_JOB_RESERVATION", given(&spec.reservation)),
    ])
}

fn of_whole(job: &Job) -> Vec<Variable> {
    let Some(spec) = &job.spec else { return Vec::new() };
    let (array, start) = (job.array.as_ref(), job.started_at.map(|time| time.seconds));
    let mut all = variables([
        ("SLURM_JOB_NAME", Some(spec.name.clone())),
        ("SLURM_JOB_USER", Some(job.user.clone())),
        ("SLURM_CLUSTER_NAME", Some(CLUSTER_NAME.into())),
        ("SLURM_RESTART_COUNT", (job.restarts > 0).then(|| job.restarts.to_string())),
        ("SLURM_ARRAY_JOB_ID", array.map(|task| task.job_id.to_string())),
        ("SLURM_ARRAY_TASK_ID", array.map(|task| task.index.to_string())),
        ("SLURM_ARRAY_TASK_COUNT", array.map(|task| task.count.to_string())),
        ("SLURM_ARRAY_TASK_MIN", array.map(|task| task.min.to_string())),
        ("SLURM_ARRAY_TASK_MAX", array.map(|task| task.max.to_string())),
        ("SLURM_ARRAY_TASK_STEP", array.map(|task| task.step.to_string())),
    ]);
    all.extend(of_component(job));
    all.extend(start.map(|start| times(start, spec.time_limit.map(|limit| limit.seconds))).unwrap_or_default());
    all
}

/// A job with a range of sizes has as many tasks on each node, and `asked` counts them for the least. This gives the
/// variables that differ at the size that `of_job` tells.
pub fn tasks_at_size(asked: &[Variable], of_job: &[Variable]) -> Vec<Variable> {
    let value = |name: &str| {
        let found = asked.iter().rfind(|variable| variable.name == name.as_bytes())?;
        str::from_utf8(&found.value).ok()
    };
    let resized = |size: &Variable| {
        let suffix = str::from_utf8(&size.name).ok()?.strip_prefix("SLURM_JOB_NUM_NODES")?;
        let nodes: u32 = str::from_utf8(&size.value).ok()?.parse().ok()?;
        let [by_node, tasks, processes] =
            ["TASKS_PER_NODE", "NTASKS", "NPROCS"].map(|name| format!("SLURM_{name}{suffix}"));
        let run = value(&by_node)?;
        let (each, least) = run.strip_suffix(')').and_then(|run| run.split_once("(x")).unwrap_or((run, "1"));
        let (each, least): (u32, u32) = (each.parse().ok()?, least.parse().ok()?);
        let total = value(&tasks).and_then(|_| text(each.saturating_mul(nodes)));
        let by_size = Some(run_lengths((0..nodes).map(|_| each)));
        (nodes > least).then(|| variables([(&*by_node, by_size), (&*tasks, total.clone()), (&*processes, total)]))
    };
    of_job.iter().filter_map(resized).flatten().collect()
}

/// `hostlist` is that of the layout's nodes.
pub fn step_variables(layout: &StepLayout, hostlist: String) -> Vec<Variable> {
    let counts = || layout.nodes.iter().map(|node| node.ranks.len() as u32);
    variables([
        ("SLURM_STEP_ID SLURM_STEPID", Some(layout.step.to_string())),
        ("SLURM_STEP_NODELIST", Some(hostlist)),
        ("SLURM_STEP_NUM_NODES SLURM_NNODES", Some(layout.nodes.len().to_string())),
        ("SLURM_STEP_NUM_TASKS SLURM_NTASKS SLURM_NPROCS", Some(counts().sum::<u32>().to_string())),
        ("SLURM_STEP_TASKS_PER_NODE SLURM_TASKS_PER_NODE", Some(run_lengths(counts()))),
    ])
}

#[cfg(test)]
mod tests {
    use rackem_proto::api::{Attempt, JobNode, JobRole, JobSpec};

    use super::*;

    /// Its node a2 is lost.
    fn job(roles: &[&str]) -> Job {
        let role =
            |name: &&str| JobRole { name: name.to_string(), spec: Some(JobSpec::default()), ..Default::default() };
        let node = |name: &str| JobNode {
            name: name.into(),
            role: name[..1].into(),
            cpus: 8,
            lost: name == "a2",
            ..Default::default()
        };
        Job {
            spec: Some(JobSpec { roles: roles.iter().map(role).collect(), ..Default::default() }),
            nodes: ["a1", "a2", "a3", "b1"].map(node).into(),
            attempts: vec![Attempt::default()],
            ..Default::default()
        }
    }

    fn nodes(job: &Job, suffix: &str) -> [String; 3] {
        ["JOB_NODELIST", "JOB_NUM_NODES", "JOB_CPUS_PER_NODE"].map(|name| {
            let name = format!("SLURM_{name}{suffix}");
            let found = job_variables(job).into_iter().rfind(|variable| variable.name == name.as_bytes());
            String::from_utf8(found.unwrap().value).unwrap()
        })
    }

    #[test]
    fn a_lost_node_is_neither_listed_nor_counted() {
        assert_eq!(nodes(&job(&[]), ""), ["a[1,3],b1", "3", "8(x3)"]);
        let heterogeneous = job(&["a", "b"]);
        assert_eq!(nodes(&heterogeneous, "_HET_GROUP_0"), ["a[1,3]", "2", "8(x2)"]);
        assert_eq!(nodes(&heterogeneous, "_HET_GROUP_1"), ["b1", "1", "8"]);
        assert_eq!(component(&heterogeneous, 0).attempts[0].nodes, "a[1,3]");
    }
}
