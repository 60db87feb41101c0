//! `--het-group`: on which of its job's components each component of a step runs.

use std::collections::{BTreeMap, BTreeSet};

use rackem_client::api::{Job, JobKind, StepShape};
use rackem_client::slurm;
use rackem_console::exit::{Exit, Outcome};
use rackem_topology::hostlist;

use crate::options::Options;
use crate::selection::Reference;
use crate::values;

/// `2`, `0,4` or `1,3-5`, in a job with so many components.
fn parse(text: &str, count: usize) -> Result<BTreeSet<usize>, String> {
    let mut groups = BTreeSet::new();
    for item in text.trim_matches(['[', ']']).split(',') {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let (first, last) = (values::number(first)? as usize, values::number(last)? as usize);
        if first > last {
            return Err(format!("{first}-{last} runs backwards"));
        }
        if last >= count {
            return Err(format!("the job has no component {last}; its last is {}", count - 1));
        }
        groups.extend(first..=last);
    }
    Ok(groups)
}

/// Its roles have commands, and a step is within one of them.
fn has_worlds(job: &Job) -> bool {
    job.spec.as_ref().is_some_and(|spec| !spec.roles.is_empty() && spec.kind() == JobKind::Unspecified)
}

/// The component that `--jobid` names, as in `12+1`.
fn named_by_id(components: &[Options], job: &Job) -> Outcome<Option<usize>> {
    let Some(given) = components[0].get("jobid") else { return Ok(None) };
    let Some(group) = given.parse(Reference::parse)?.component else { return Ok(None) };
    if components[0].peek("het-group").is_some() {
        return Err(given.error("it names a component, and so does --het-group; give only one"));
    }
    given.parse(|_| parse(&group.to_string(), slurm::component_count(job).max(1)))?;
    Ok(Some(group))
}

/// The step's components in the order of their ranks, each with the job's on which it runs.
pub fn assign(components: Vec<Options>, job: &Job) -> Outcome<Vec<(usize, Options)>> {
    let first = named_by_id(&components, job)?;
    if has_worlds(job) {
        return assign_to_one_role(components, job, first);
    }
    let count = slurm::component_count(job);
    if count == 0 {
        components.iter().try_for_each(|one| one.parse("het-group", |text| parse(text, 1)).map(drop))?;
        return Ok(components.into_iter().map(|options| (0, options)).collect());
    }
    let mut assigned = BTreeMap::new();
    for options in components {
        let next = assigned.keys().next_back().map_or(first.unwrap_or(0), |last| last + 1);
        let named = options.parse("het-group", |text| parse(text, count))?;
        if named.is_none() && next == count {
            return Err(Exit::bad_input(format!(
                "the step has more components than job {}, which has {count}",
                job.id
            )));
        }
        for group in named.unwrap_or([next].into()) {
            if assigned.insert(group, options.clone()).is_some() {
                return Err(Exit::bad_input(format!("a step can use component {group} only once")));
            }
        }
    }
    // A script may change the names with no suffix for component 0. In a step they describe that step.
    let is_in_a_step = std::env::var_os("SLURM_STEP_ID").is_some();
    for (group, options) in assigned.iter_mut().filter(|(group, _)| **group > 0 || is_in_a_step) {
        options.suffix = slurm::component_suffix(*group);
    }
    Ok(assigned.into_iter().collect())
}

/// The one that is `named`, else that of the caller, or from outside the job the first.
fn assign_to_one_role(components: Vec<Options>, job: &Job, named: Option<usize>) -> Outcome<Vec<(usize, Options)>> {
    if let Some(given) = components.iter().find_map(|one| one.peek("het-group")) {
        return Err(given.error(format_args!("the roles of job {} have commands; use `rackem exec --role`", job.id)));
    }
    let own = std::env::var("RACKEM_ROLE").ok().filter(|_| crate::job_in("RACKEM_JOB_ID") == Some(job.id));
    let mut roles = job.spec.iter().flat_map(|spec| &spec.roles);
    let group = named.or(roles.position(|role| Some(&role.name) == own.as_ref())).unwrap_or(0);
    Ok(components.into_iter().map(|options| (group, options)).collect())
}

/// Of the component's role. Empty in a job with no roles.
pub fn name(job: &Job, group: usize) -> String {
    let role = job.spec.as_ref().and_then(|spec| spec.roles.get(group));
    role.map(|role| role.name.clone()).unwrap_or_default()
}

/// The role in which to ask for the step. Empty if the job's nodes are one world.
pub fn role(job: &Job, group: usize) -> String {
    if has_worlds(job) { name(job, group) } else { String::new() }
}

/// Keeps the shape off the nodes of the job's other components.
pub fn confine(shape: &mut StepShape, job: &Job, group: usize) -> Outcome {
    let roles = job.spec.as_ref().filter(|_| !has_worlds(job)).map(|spec| &spec.roles);
    let Some(role) = roles.and_then(|roles| roles.get(group)) else { return Ok(()) };
    let others = Vec::from_iter(job.nodes.iter().filter(|node| node.role != role.name));
    let names = |list| hostlist::expand(list).map(BTreeSet::from_iter).map_err(Exit::bad_input);
    let (asked, mut excluded) = (names(&shape.nodelist)?, names(&shape.exclude)?);
    if let Some(node) = others.iter().find(|node| asked.contains(&node.name)) {
        let (name, owner) = (&node.name, &node.role);
        return Err(Exit::bad_input(format!("{name} is in component {owner}, not {group}; --het-group chooses one")));
    }
    excluded.extend(others.iter().map(|node| node.name.clone()));
    shape.exclude = hostlist::compress(excluded);
    Ok(())
}
