//! Refuses a job that its partitions do not take, or that could never fit under a cap on GPUs.

use rackem_state::{Config, JobSpec, Partition, RuleAction, Span};
use rackem_text::excerpt;

use crate::caps::least_gpus;
use crate::cluster::Capacity;

/// Bounds the list of accounts in a message.
const NAMES_BYTES: usize = 200;

/// The time limit of a job that gives none.
pub(super) fn default_time(config: &Config, spec: &JobSpec, partition: Option<&Partition>) -> Option<Span> {
    let own = partition.and_then(|partition| partition.default_time);
    let longest = config.partitions_of(&spec.shape).into_iter().filter_map(|partition| partition.max_time);
    longest.chain(own.filter(|span| *span > Span::ZERO)).min()
}

/// `old` is the job before an update. What stays as it was is not checked again.
pub(super) fn check_partitions(
    config: &Config,
    spec: &JobSpec,
    owner: &str,
    old: Option<&JobSpec>,
) -> Result<(), String> {
    let earlier = old.map(|old| config.partitions_of(&old.shape)).unwrap_or_default();
    for partition in config.partitions_of(&spec.shape) {
        let name = &partition.name;
        // The job as it was, if it was in this partition.
        let old = old.filter(|_| earlier.iter().any(|other| other.name == *name));
        if old.is_none() && partition.closed {
            return Err(format!("the partition {name} is closed, and takes no new jobs"));
        }
        if old.is_none() && !partition.takes_user(owner) {
            return Err(format!("the partition {name} is only for the users that it lists, and {owner} is not one"));
        }
        if old.is_none_or(|old| old.account != spec.account) {
            check_account(partition, spec.account.as_deref())?;
        }
        if old.is_none_or(|old| old.time_limit != spec.time_limit) {
            check_time(partition, spec.time_limit)?;
        }
    }
    Ok(())
}

fn check_account(partition: &Partition, account: Option<&str>) -> Result<(), String> {
    if partition.takes_account(account) {
        return Ok(());
    }
    Err(format!(
        "the partition {} is only for the accounts {}, and the job charges {}",
        partition.name,
        excerpt(&partition.accounts.join(", "), NAMES_BYTES),
        account.unwrap_or("none")
    ))
}

fn check_time(partition: &Partition, limit: Option<Span>) -> Result<(), String> {
    let (name, Some(most)) = (&partition.name, partition.max_time) else { return Ok(()) };
    match limit {
        Some(limit) if limit <= most => Ok(()),
        Some(limit) => Err(format!("--time {limit} is over the limit of the partition {name}, which is {most}")),
        None => Err(format!("the partition {name} takes no job without a time limit: give a --time of at most {most}")),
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
