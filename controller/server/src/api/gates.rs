//! A job's `--dependency` and `--begin`, from what its owner wrote to what is logged.

use std::collections::BTreeMap;
use std::sync::Arc;

use rackem_state::command::NewDependency;
use rackem_state::{ArrayTask, Dependency, Fate, Job, JobId, Prerequisite, State, Target};
use rackem_text::array::JobRef;
use rackem_text::dependency as written;
use tonic::Status;

use crate::controller::Controller;

/// Bounds the reads of the history for one dependency.
const MAX_READS: usize = 100_000;

/// Finds the jobs that it names, and takes in what has become of them.
pub async fn dependency(controller: &Arc<Controller>, text: &str) -> Result<NewDependency, Status> {
    let written: written::Dependency =
        text.parse().map_err(|error| Status::invalid_argument(format!("--dependency: {error}")))?;
    if written.is_empty() {
        return Ok(NewDependency::default());
    }
    let (state, controller) = (controller.confirmed().await?, controller.clone());
    let resolve = move || {
        let dependency = resolve(&written, &state, &|id| controller.job(&state, id))
            .map_err(|status| Status::new(status.code(), format!("--dependency: {}", status.message())))?;
        Ok(NewDependency { dependency, as_of: state.sequence() })
    };
    tokio::task::spawn_blocking(resolve).await.map_err(|error| Status::internal(error.to_string()))?
}

/// Says at once that a dependency can never be met.
pub fn advice(state: &State, id: JobId) -> Option<String> {
    let unmet = state.job(id)?.dependency.as_ref()?.hopeless()?;
    Some(format!("the job stays pending until it is updated or cancelled: {unmet}"))
}

/// Gives a job from the state or the history.
type Find<'a> = &'a dyn Fn(JobId) -> Result<Arc<Job>, Status>;

/// The array with this id, if there is one. Its first task may have expired while others run.
pub fn array(state: &State, id: JobId, find: Find) -> Result<Option<ArrayTask>, Status> {
    let job = state.tasks(id).next().cloned().map_or_else(|| find(id), Ok)?;
    Ok(job.task.as_deref().copied().filter(|task| task.array == id))
}

fn task(name: JobRef, array: Option<ArrayTask>, find: Find) -> Result<Arc<Job>, Status> {
    let ids = Vec::from_iter(array.iter().flat_map(ArrayTask::ids));
    // Tasks that have expired from the history are taken to be the first.
    let place = ids.partition_point(|id| !find(*id).is_ok_and(|job| job.label() >= name));
    let found = ids.get(place).map(|id| find(*id)).transpose()?.filter(|job| job.label() == name);
    found.ok_or_else(|| Status::not_found(format!("there is no job {name}")))
}

fn resolve(written: &written::Dependency, state: &State, find: Find) -> Result<Option<Dependency>, Status> {
    let (mut open, mut fates, mut reads) = (Vec::new(), BTreeMap::new(), 0);
    for &(after, name) in &written.jobs {
        let (id, array) = (JobId(name.id), array(state, JobId(name.id), find)?);
        let Some(array) = array.filter(|_| name.index.is_none()) else {
            let job = if name.index.is_some() { task(name, array, find)? } else { find(id)? };
            let (target, task) = (Target { job: job.id, whole_array: false }, job.task.as_deref());
            open.push(Prerequisite { after, target, array: task.map(|it| it.array), index: task.map(|it| it.index) });
            fates.insert(target, job.fate());
            continue;
        };
        let target = Target { job: id, whole_array: true };
        open.push(Prerequisite { after, target, array: None, index: None });
        let mut fate = state.fate(target).unwrap_or(Fate::DONE);
        for id in array.ids().take_while(|_| !state.has_all_of(target)).filter(|id| state.job(*id).is_none()) {
            reads += 1;
            if reads > MAX_READS {
                return Err(Status::out_of_range(format!(
                    "its arrays have over {MAX_READS} tasks that finished long ago"
                )));
            }
            fate = fate.join(find(id)?.fate());
        }
        fates.insert(target, fate);
    }
    let whole = Dependency { open, singleton: written.singleton, any: written.any, ..Dependency::default() };
    Ok(whole.learn(|target| fates.get(&target).copied()))
}

#[cfg(test)]
mod tests {
    use rackem_state::bench::*;
    use rackem_state::command::{Action, ControlJob, JobAction};
    use rackem_state::{Effect, Role, limits};

    use super::*;

    #[test]
    fn targets_are_found_in_the_state_and_in_the_history() {
        let (mut bench, job) = (Bench::with_racks(&[1]), || spec(shape(1, None)));
        let array = bench.submit_gated(job(), "1,2,4,8,9", "").unwrap();
        let (plain, filler) = (bench.submit(job()), format!("1-{}", limits::FINISHED_JOBS));
        [JobId(3), plain].into_iter().for_each(|id| _ = bench.control(id, JobAction::Cancel).unwrap());
        let filler = ControlJob { job: bench.submit_gated(job(), &filler, "").unwrap(), action: JobAction::Cancel };
        bench.call(caller("owner", Role::User), Action::ControlArray(filler)).unwrap();
        assert!(bench.state.job(plain).is_none() && bench.state.tasks(array).count() == 4);

        let find = |id| {
            let mut history =
                bench.effects.iter().filter_map(|one| if let Effect::Archive(job) = one { Some(job) } else { None });
            bench
                .state
                .job(id)
                .or_else(|| history.find(|job| job.id == id))
                .cloned()
                .ok_or(Status::not_found("no such job"))
        };
        for (text, expected) in [
            ("afterok:6", "its dependency afterok:6 can never be met, because job 6 was cancelled"),
            ("afterok:1_4", "its dependency afterok:1_4 can never be met, because job 1_4 was cancelled"),
            ("afterok:1", "its dependency afterok:1 can never be met, because a task of array 1 did not complete"),
            ("afternotok:1", "afterany:1"),
            ("afternotok:6:7,after:1_4", "met"),
            ("afterok:6?afterok:1_9:1_1:2", "afterok:1_1:1_2:1_9"),
            ("after:1_3", "there is no job 1_3"),
            ("after:1_10", "there is no job 1_10"),
            ("after:6_0", "there is no job 6_0"),
            ("after:99999", "no such job"),
        ] {
            let found = match resolve(&text.parse().unwrap(), &bench.state, &find) {
                Ok(Some(left)) => left.hopeless().map_or(left.to_string(), |unmet| unmet.to_string()),
                Ok(None) => "met".into(),
                Err(status) => status.message().into(),
            };
            assert_eq!(found, expected, "{text}");
        }
    }
}
