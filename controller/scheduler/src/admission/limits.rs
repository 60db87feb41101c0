//! Refuses a job for a closed partition, or one that could never fit under a cap on GPUs.

use rackem_state::{Config, JobSpec, Partition, RuleAction, Span};

use crate::caps::least_gpus;
use crate::cluster::Capacity;

/// The time limit of a job that gives none.
pub(super) fn default_time(config: &Config, spec: &JobSpec, partition: Option<&Partition>) -> Option<Span> {
    let own = partition.and_then(|partition| partition.default_time);
    let longest = config.partitions_of(&spec.shape).into_iter().filter_map(|partition| partition.max_time);
    longest.chain(own.filter(|span| *span > Span::ZERO)).min()
}

/// `old` is the job before an update, which may stay in a closed partition.
pub(super) fn check_open(config: &Config, spec: &JobSpec, old: Option<&JobSpec>) -> Result<(), String> {
    let earlier = old.map(|old| config.partitions_of(&old.shape)).unwrap_or_default();
    let mut partitions = config.partitions_of(&spec.shape).into_iter();
    match partitions.find(|partition| partition.closed && !earlier.contains(partition)) {
        Some(closed) => Err(format!("the partition {} is closed, and takes no new jobs", closed.name)),
        None => Ok(()),
    }
}

/// For an update that changes only the time limit, which rules on other things do not concern.
pub(super) fn time_rule_messages(config: &Config, spec: &JobSpec, owner: &str, action: RuleAction) -> Vec<String> {
    let rules = config.rules.iter().filter(|rule| rule.action == action && !rule.when.time.is_empty());
    rules.filter(|rule| rule.when.matches(spec, owner)).map(|rule| rule.message.clone()).collect()
}

pub(super) fn check_gpus(config: &Config, capacity: &Capacity, spec: &JobSpec, owner: &str) -> Result<(), String> {
    let needs = least_gpus(&spec.shape, capacity);
    let caps = config.gpu_caps(owner, spec.account.as_deref());
    let Some((scope, most)) = caps.into_iter().find(|(_, most)| needs > *most) else { return Ok(()) };
    Err(format!("the GPU limit of {scope} is {most}, and the job needs {needs}, so it could never start"))
}
