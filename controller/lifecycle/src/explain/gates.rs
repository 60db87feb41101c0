//! Words for what keeps a job out of the queue: its dependency, its `--begin`, or its array's throttle.

use rackem_state::{After, Dependency, Job, JobId, Prerequisite, State};
use rackem_text::count;

/// How many conditions a reason names.
const NAMED: usize = 4;
/// How far along a chain of dependencies a reason looks for a job that can never start.
const CHAIN: usize = 32;

pub(crate) fn reason(state: &State, job: &Job) -> Option<String> {
    if let Some(dependency) = state.dependency_of(job) {
        return Some(on_dependency(state, job, &dependency));
    }
    if job.awaits_begin() {
        return Some("waiting for its --begin time".into());
    }
    let most = job.task.as_ref()?.throttle.filter(|_| job.throttled)?;
    Some(format!("waiting for its turn: the array runs at most {} at once", count(most, "task")))
}

/// The jobs that it waits for. An array is given by its id.
pub(crate) fn awaited(state: &State, job: &Job) -> Vec<JobId> {
    let dependency = state.dependency_of(job);
    let named = dependency.iter().flat_map(|dependency| &dependency.open).map(|one| one.target.job);
    let mut ids = Vec::from_iter(named.chain(state.namesake_ahead(job).map(|other| other.id)));
    ids.sort_unstable();
    ids.dedup();
    ids
}

fn in_words(prerequisite: &Prerequisite) -> String {
    let event = match prerequisite.after {
        After::Start => "start",
        After::Any => "finish",
        After::Ok => "complete",
        After::NotOk => "fail",
    };
    format!("{} {} to {event}", if prerequisite.target.whole_array { "array" } else { "job" }, prerequisite.name())
}

fn on_dependency(state: &State, job: &Job, dependency: &Dependency) -> String {
    if let Some(unmet) = dependency.hopeless() {
        return format!("{unmet}; `rackem update --dependency` or `rackem cancel` ends the wait");
    }
    let mut parts = Vec::from_iter(dependency.open.iter().take(NAMED).map(in_words));
    parts.extend((dependency.open.len() > NAMED).then(|| format!("{} more", dependency.open.len() - NAMED)));
    parts.extend(state.namesake_ahead(job).map(|other| format!("job {} to finish (singleton)", other.label())));
    let waiting =
        format!("waiting on its dependency: for {}", parts.join(if dependency.any { ", or " } else { ", and " }));

    let ahead = |job: &&Job| {
        job.dependency.as_ref().filter(|dependency| !dependency.any)?;
        let next =
            state.first_condition(job).map_or_else(|| state.namesake_ahead(job), |one| state.job(one.target.job));
        next.filter(|next| next.is_gated()).map(|next| &**next)
    };
    let mut chain = std::iter::successors(Some(job), ahead).take(CHAIN);
    match chain.find(|job| job.dependency.as_ref().is_some_and(|dependency| dependency.hopeless().is_some())) {
        Some(stuck) => format!("{waiting}; ahead of it, job {} has a dependency that can never be met", stuck.label()),
        None => waiting,
    }
}
