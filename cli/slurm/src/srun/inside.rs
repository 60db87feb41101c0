//! A step in a job that has nodes: what it takes over from the job, and which part of the job it gets.

use std::collections::BTreeSet;

use rackem_client::api::{Environment, Job, Restart, StepShape};
use rackem_client::{Client, slurm};
use rackem_text::quantity::show_size;
use rackem_topology::hostlist;

use crate::constraints::Constraints;
use crate::jobs::partition_name;
use crate::options::{Options, Source};
use crate::size::{Counts, no_more_than};
use crate::{distribution, environment, job_in, request, values};
use rackem_console::exit::{Exit, Outcome};

/// Adds the options that the job hands down in its variables, where the step's own flags leave room for them.
pub fn inherit(options: &mut Options) -> Outcome {
    let is_given = |options: &Options, names| options.peek(names).is_some();
    // Its daemons start ranks of their own, which need all that the job has.
    if is_given(options, "external-launcher") {
        return options.add_variables("SLURM_", "EXPORT_ENV=export");
    }
    let counts_by_gpus =
        is_given(options, "ntasks-per-gpu") || (is_given(options, "gpus") && is_given(options, "gpus-per-task"));
    let chooses_nodes = is_given(options, "nodes nodelist nodefile exclude relative");
    options.add_variables("SLURM_", "OPEN_MODE EXPORT_ENV=export")?;
    options.add_component_variables("CPUS_PER_TASK DISTRIBUTION OVERCOMMIT")?;
    if !is_given(options, "gres gpus gpus-per-node gpus-per-task ntasks-per-gpu") {
        options.add_component_variables("GPUS_PER_TASK NTASKS_PER_GPU")?;
    }
    if !counts_by_gpus {
        options.add_component_variables("GPU_BIND")?;
    }
    if counts_by_gpus
        || is_given(options, "ntasks ntasks-per-node tasks-per-node")
        || distribution::is_arbitrary(options)
    {
        return Ok(());
    }
    options.add_component_variables("NTASKS_PER_NODE")?;
    if !(chooses_nodes && is_given(options, "ntasks-per-node ntasks-per-gpu")) {
        options.add_component_variables("NTASKS")?;
    }
    Ok(())
}

pub fn gpus_on_each(job: &Job) -> u32 {
    job.nodes.iter().map(|node| node.gpus.len() as u32).min().unwrap_or(0)
}

/// On the step's fullest node.
pub fn tasks_on_each(shape: &StepShape, counts: &Counts, job: &Job) -> u32 {
    if let Some(hosts) = counts.hosts() {
        return distribution::tasks_by_node(hosts).into_values().max().unwrap_or(1);
    }
    let spread = shape.tasks.map(|tasks| tasks.div_ceil(node_count(shape, job)));
    shape.tasks_per_node.filter(|_| shape.nodes.is_none()).or(spread).or(shape.tasks_per_node).unwrap_or(1)
}

fn node_count(shape: &StepShape, job: &Job) -> u32 {
    let length = |list| hostlist::nodes(list).map_or(0, |names| names.len() as u32);
    let listed = Some(length(&shape.nodelist)).filter(|length| *length > 0);
    shape.nodes.or(listed).unwrap_or((job.nodes.len() as u32).saturating_sub(length(&shape.exclude))).max(1)
}

/// How many of the job's nodes are neither lost nor excluded.
fn usable_nodes(shape: &StepShape, job: &Job) -> u32 {
    let excluded = BTreeSet::from_iter(hostlist::expand(&shape.exclude).unwrap_or_default());
    job.nodes.iter().filter(|node| !node.lost && !excluded.contains(&node.name)).count() as u32
}

pub async fn shape(options: &Options, counts: &Counts, client: &Client, job: &Job) -> Outcome<StepShape> {
    let mut shape = super::shape(options, counts);
    counts.check_hosts()?;
    choose_nodes(&mut shape, options, counts, client, job).await?;
    let gpus_on_one = counts.gpus_per_node.unwrap_or(gpus_on_each(job));
    let gpus = counts
        .gpus
        .or_else(|| Some(counts.tasks?.div_ceil(counts.tasks_per_gpu?)).filter(|_| counts.gpus_per_node.is_none()));
    if !shape.arbitrary {
        let for_gpus =
            gpus.filter(|gpus| *gpus > 0 && shape.nodelist.is_empty()).map(|gpus| gpus.div_ceil(gpus_on_one.max(1)));
        let usable = usable_nodes(&shape, job).min(counts.tasks.unwrap_or(u32::MAX));
        let asked = counts.nodes.as_ref().map(|sizes| sizes.at_most(usable));
        shape.nodes = asked.or(for_gpus.filter(|_| counts.gpus.is_some()));
    }
    let all_gpus = counts.gpus.unwrap_or(gpus_on_one.saturating_mul(node_count(&shape, job)));
    let by_gpus = counts.tasks_per_gpu.map(|each| each.saturating_mul(all_gpus)).or(counts.tasks_by_gpus(None));
    shape.tasks = counts.tasks.or(by_gpus.filter(|_| counts.tasks_per_node.is_none() && !shape.arbitrary));
    if shape.tasks == Some(0) {
        return Err(Exit::bad_input("--ntasks-per-gpu gives no task, since the step has no GPUs"));
    }
    shape.nodes = shape.nodes.map(|nodes| no_more_than(nodes, shape.tasks));
    let spread_over = node_count(&shape, job).min(shape.tasks.unwrap_or(u32::MAX));
    shape.gpus_per_node = counts.gpus_per_node.or(gpus.map(|gpus| gpus.div_ceil(spread_over)));
    shape.gpus_per_task = counts.gpus_per_task;

    // Otherwise it takes its nodes whole, and another step waits for them.
    let has_own_cpus = options.get("cpus-per-task").is_some_and(|given| given.source == Source::CommandLine);
    let (is_whole, asks_for_its_share) = (options.has("whole"), options.has("exact exclusive"));
    let is_exact = (asks_for_its_share || has_own_cpus) && !is_whole;
    shape.cpus_per_task =
        is_exact.then(|| counts.cpus_per_task.unwrap_or(1).saturating_mul(cpu_worth(job, &options.suffix)));
    let cpus = job.nodes.iter().map(|node| node.cpus).min().unwrap_or(0);
    if let Some(given) = options.get("cpus-per-task").filter(|_| counts.cpus_per_task > Some(cpus)) {
        given.warn(format_args!("the job has only {cpus} on a node"));
    }
    // It may have more tasks than CPUs in any case.
    options.mark_used("overcommit");
    shape.memory_bytes = memory(&shape, options, counts, job, cpus)?;
    Ok(shape)
}

async fn choose_nodes(
    shape: &mut StepShape,
    options: &Options,
    counts: &Counts,
    client: &Client,
    job: &Job,
) -> Outcome {
    if !shape.arbitrary {
        shape.nodelist = request::plain_hostlist(client, &request::hostlist_in(options, "nodelist nodefile")?).await?;
    }
    let mut excluded = request::listed_nodes(client, &request::hostlist_in(options, "exclude")?).await?;
    let names = Vec::from_iter(job.nodes.iter().map(|node| node.name.clone()));
    if let Some(given) = options.get("relative") {
        let skipped = given.parse(values::number)? as usize;
        if skipped >= names.len() || !shape.nodelist.is_empty() || !excluded.is_empty() {
            return Err(given.error(format_args!("it must be under {}, and rules out -w and -x", names.len())));
        }
        let wanted = counts.nodes.as_ref().map_or(0, |sizes| sizes.least as usize);
        excluded = names[..skipped].to_vec();
        shape.nodelist = hostlist::compress(names[skipped..].iter().take(wanted));
    }
    excluded.extend(Constraints::read(options, &counts.gpu_types)?.ruled_out(client, job).await?);
    let excluded = BTreeSet::from_iter(excluded);
    let is_listed = |name: &&String| excluded.contains(*name);
    shape.exclude = hostlist::compress(names.iter().filter(is_listed));
    Ok(())
}

/// The step's own limit on each node, if that is below the job's.
fn memory(shape: &StepShape, options: &Options, counts: &Counts, job: &Job, job_cpus: u32) -> Outcome<Option<u64>> {
    let tasks = tasks_on_each(shape, counts, job);
    let of_job = job.nodes.iter().map(|node| node.memory_bytes).min().unwrap_or(0);
    let gpus = shape.gpus_per_task.map(|each| each.saturating_mul(tasks)).or(shape.gpus_per_node);
    let least_cpus = counts.cpus_per_task.unwrap_or(1).saturating_mul(tasks);
    let memory_with = |cpus| counts.memory_with(cpus, gpus.unwrap_or(gpus_on_each(job))).filter(|bytes| *bytes > 0);
    if let Some((given, bytes)) = options.get("mem mem-per-cpu mem-per-gpu").zip(memory_with(least_cpus))
        && bytes > of_job
    {
        let (asked, has) = (show_size(bytes), show_size(of_job));
        return Err(given.error(format_args!("the step asks for {asked} on a node, and the job has {has}")));
    }
    let cpus = if shape.cpus_per_task.is_some() { least_cpus } else { least_cpus.max(job_cpus) };
    Ok(memory_with(cpus).filter(|bytes| *bytes < of_job))
}

/// How many of the job's CPUs stand for one that it asked for. It may have been given more, and a job of
/// 4 tasks must still run 4 steps of one task at a time, as in Slurm.
fn cpu_worth(job: &Job, suffix: &str) -> u32 {
    let variable = |name: &str| {
        std::env::var(format!("SLURM_{name}{suffix}")).ok().filter(|_| job_in("SLURM_JOB_ID") == Some(job.id))
    };
    let number = |name| variable(name)?.split(['(', ',']).next()?.parse::<u32>().ok();
    let is_counted = variable("NTASKS").is_some() && variable("JOB_EXCLUSIVE").as_deref() != Some("NODE");
    let asked = number("TASKS_PER_NODE")
        .filter(|_| is_counted)
        .map(|tasks| tasks.saturating_mul(number("CPUS_PER_TASK").unwrap_or(1)));
    asked.and_then(|asked| job.nodes.first()?.cpus.checked_div(asked)).unwrap_or(1).max(1)
}

pub fn environment(options: &Options, counts: &Counts, is_own_job: bool) -> Outcome<Environment> {
    let mut environment = if is_own_job { environment::own() } else { environment::for_another_job() };
    environment::enter_component(&mut environment, &options.suffix);
    environment::export(options, &mut environment)?;
    environment::tell(&mut environment, environment::of_tasks(options, counts));
    // A login node's limits are no guide for a tray.
    if is_own_job && job_in("RACKEM_JOB_ID").is_some() {
        environment.limits = environment::limits(options)?;
    }
    // Lightning is told by this name to leave Slurm alone.
    let of_job = std::env::var(format!("SLURM_JOB_NAME{}", options.suffix)).ok().filter(|_| is_own_job);
    let name = options.text("job-name").or(of_job);
    environment.explicit.extend(name.as_deref().map(slurm::job_name).unwrap_or_default());
    Ok(environment)
}

/// Of those that only a job can use, and that ask for other than the job has.
pub fn warn_of_job_flags(options: &Options, job: &Job) {
    if let Some(spec) = &job.spec {
        let outlives_nodes = spec.restart() != Restart::Unspecified;
        if let Some(given) = options.peek("no-kill").filter(|given| !outlives_nodes && !given.is_from_a_variable())
            && values::on_or_off(&given.value) == Ok(true)
        {
            crate::warn(format_args!(
                "--no-kill is ignored: job {} has none, so a node's fault stops all of it",
                job.id
            ));
        }
        options.accept_if("partition", |names| names.split(',').any(|name| name == partition_name(&spec.partition)));
        options.accept_if("account", |name| name == spec.account);
        options.accept_if("reservation", |name| name == spec.reservation);
        options.accept_if("comment", |text| text == spec.comment);
        options.accept_if("segment", |size| size.parse().ok() == spec.segment);
    }
    options.warn_of_unused(&format!("on a step; job {} has its resources already", job.id));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_is_fitted_to_the_nodes_that_are_neither_lost_nor_excluded() {
        let mut job = Job { nodes: vec![Default::default(); 8], ..Job::default() };
        (1..).zip(&mut job.nodes).for_each(|(number, node)| node.name = format!("n{number}"));
        let without = |list: &str| StepShape { exclude: list.into(), ..StepShape::default() };
        assert_eq!(usable_nodes(&without(""), &job), 8);
        assert_eq!(usable_nodes(&without("n1"), &job), 7);
        job.nodes[1].lost = true;
        assert_eq!(usable_nodes(&without(""), &job), 7);
        assert_eq!(usable_nodes(&without("n[1-2]"), &job), 6);
    }
}
