//! A job's roles, as the components of one of Slurm's heterogeneous jobs.

use std::collections::{BTreeMap, BTreeSet};

use rackem_proto::api::{Job, JobRole, JobSpec, StepLayout, Variable};
use rackem_topology::hostlist;

fn roles(job: &Job) -> &[JobRole] {
    job.spec.as_ref().map_or(&[], |spec| &spec.roles)
}

/// Zero for an ordinary job.
pub fn component_count(job: &Job) -> usize {
    roles(job).len()
}

/// What follows the name of a variable that describes one component.
pub fn component_suffix(index: usize) -> String {
    format!("_HET_GROUP_{index}")
}

pub fn for_component(index: usize, mut variables: Vec<Variable>) -> Vec<Variable> {
    variables.iter_mut().for_each(|variable| variable.name.extend(component_suffix(index).bytes()));
    variables
}

/// Those in which the step has nodes.
pub fn components_of(job: &Job, layout: &StepLayout) -> BTreeSet<usize> {
    let indexes = BTreeMap::from_iter(roles(job).iter().map(|role| &role.name).zip(0..));
    let nodes = layout.nodes.iter().filter_map(|node| job.nodes.get(node.node_rank as usize));
    nodes.filter_map(|node| indexes.get(&node.role).copied()).collect()
}

/// The job as if it were only this component. A job with no roles is its own.
pub fn component(job: &Job, index: usize) -> Job {
    narrowed(job, &[index].into())
}

/// The job with only these components' nodes, and the first one's shape.
pub(crate) fn narrowed(job: &Job, indexes: &BTreeSet<usize>) -> Job {
    let chosen = Vec::from_iter(indexes.iter().filter_map(|index| roles(job).get(*index)));
    let mut part = job.clone();
    let (Some(own), Some(whole)) = (chosen.first().and_then(|role| role.spec.clone()), part.spec.take()) else {
        return job.clone();
    };
    part.nodes.retain(|node| chosen.iter().any(|role| role.name == node.role));
    if let Some((last, earlier)) = part.attempts.split_last_mut() {
        let listed = part.nodes.iter().filter(|node| !node.lost || last.ended_at.is_some());
        last.nodes = hostlist::compress(listed.map(|node| &node.name));
        for attempt in earlier {
            let lists = indexes.iter().filter_map(|index| attempt.role_nodes.get(*index));
            attempt.nodes = hostlist::compress(lists.flat_map(|list| hostlist::expand(list).unwrap_or_default()));
        }
    }
    part.spec = Some(JobSpec {
        nodes: own.nodes,
        max_nodes: own.max_nodes,
        segment: own.segment,
        restart: own.restart,
        partition: if own.partition.is_empty() { whole.partition } else { own.partition },
        nodelist: own.nodelist,
        exclude: own.exclude,
        constraint: own.constraint,
        gpu_type: own.gpu_type,
        gpus_per_node: own.gpus_per_node,
        cpus_per_node: own.cpus_per_node,
        memory_bytes: own.memory_bytes,
        command: if own.command.is_empty() { whole.command } else { own.command },
        working_dir: if own.working_dir.is_empty() { whole.working_dir } else { own.working_dir },
        output: if own.output.is_empty() { whole.output } else { own.output },
        error: if own.error.is_empty() { whole.error } else { own.error },
        roles: Vec::new(),
        ..whole
    });
    part
}
