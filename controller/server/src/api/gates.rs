//! A job's `--dependency` and `--begin`, from what its owner wrote to what is logged.

use std::collections::BTreeMap;
use std::sync::Arc;

use rackem_state::command::{Array, NewDependency};
use rackem_state::{After, ArrayTask, Dependency, Fate, Job, JobId, Prerequisite, State, Target, limits};
use rackem_text::array::JobRef;
use rackem_text::dependency as written;
use tonic::Status;

use crate::controller::Controller;

/// Bounds the reads of the history for one dependency.
const MAX_READS: usize = 100_000;

#[derive(Default)]
pub struct Dependencies {
    pub shared: NewDependency,
    /// In its place, if an array's tasks each have their own.
    pub by_task: Vec<NewDependency>,
}

/// Finds the jobs that it names, and takes in what has become of them. `array` is the dependent job's.
pub async fn dependencies(
    controller: &Arc<Controller>,
    text: &str,
    array: Option<&Array>,
) -> Result<Dependencies, Status> {
    let written: written::Dependency =
        text.parse().map_err(|error| Status::invalid_argument(format!("--dependency: {error}")))?;
    if written.is_empty() {
        return Ok(Dependencies::default());
    }
    let indexes = array.filter(|_| !written.corresponding.is_empty()).map(|array| array.indexes.clone());
    let conditions = written.jobs.len() + written.corresponding.len();
    if indexes.as_ref().is_some_and(|indexes| indexes.len() * conditions > limits::CONDITIONS) {
        return Err(Status::invalid_argument(format!(
            "an array's tasks times the jobs that it depends on can be at most {}",
            limits::CONDITIONS
        )));
    }
    let (state, controller) = (controller.confirmed().await?, controller.clone());
    let resolve = move || {
        let find = |id| controller.job(&state, id);
        let mut resolver = Resolver::new(&state, &find);
        let mut resolve = |index| {
            let dependency = resolver
                .resolve(&written, index)
                .map_err(|status| Status::new(status.code(), format!("--dependency: {}", status.message())))?;
            Ok::<_, Status>(NewDependency { dependency, as_of: state.sequence() })
        };
        Ok(match indexes {
            Some(indexes) => {
                let by_task = indexes.into_iter().map(|index| resolve(Some(index))).collect::<Result<_, _>>()?;
                Dependencies { by_task, ..Default::default() }
            }
            None => Dependencies { shared: resolve(None)?, ..Default::default() },
        })
    };
    tokio::task::spawn_blocking(resolve).await.map_err(|error| Status::internal(error.to_string()))?
}

/// For an update, which gives all of an array's tasks the same one.
pub async fn replacement(controller: &Arc<Controller>, text: &str) -> Result<NewDependency, Status> {
    if text.parse::<written::Dependency>().is_ok_and(|written| !written.corresponding.is_empty()) {
        return Err(Status::invalid_argument("--dependency: aftercorr can be given only when a job is submitted"));
    }
    Ok(dependencies(controller, text, None).await?.shared)
}

/// Says at once that a dependency can never be met.
pub fn advice(state: &State, id: JobId) -> Option<String> {
    let job = state.job(id)?;
    let unmet = job.dependency.as_ref()?.hopeless()?;
    Some(match job.state.is_finished() {
        true => format!("the job is cancelled: {unmet}"),
        false => format!("the job stays pending until it is updated or cancelled: {unmet}"),
    })
}

/// Gives a job from the state or the history.
type Find<'a> = &'a dyn Fn(JobId) -> Result<Arc<Job>, Status>;

/// The array with this id, if there is one. Its first task may have expired while others run.
pub fn array(state: &State, id: JobId, find: Find) -> Result<Option<ArrayTask>, Status> {
    let job = state.tasks(id).next().cloned().map_or_else(|| find(id), Ok)?;
    Ok(job.task.as_deref().copied().filter(|task| task.array == id))
}

/// Reads each array and each job that a dependency names once, however many tasks have that dependency.
struct Resolver<'a> {
    state: &'a State,
    find: Find<'a>,
    /// The ids of each array's tasks.
    arrays: BTreeMap<JobId, Option<Arc<[JobId]>>>,
    fates: BTreeMap<Target, Fate>,
    reads: usize,
}

impl<'a> Resolver<'a> {
    fn new(state: &'a State, find: Find<'a>) -> Resolver<'a> {
        Resolver { state, find, arrays: BTreeMap::new(), fates: BTreeMap::new(), reads: 0 }
    }

    fn tasks(&mut self, id: JobId) -> Result<Option<Arc<[JobId]>>, Status> {
        if !self.arrays.contains_key(&id) {
            self.arrays.insert(id, array(self.state, id, self.find)?.map(|array| array.ids().collect()));
        }
        Ok(self.arrays[&id].clone())
    }

    fn task(&mut self, name: JobRef) -> Result<Option<Arc<Job>>, Status> {
        let (ids, find) = (self.tasks(JobId(name.id))?.unwrap_or_default(), self.find);
        // Where the indexes have no gaps, one read finds it.
        let first = self.state.tasks(JobId(name.id)).next().and_then(|job| Some(job.task.as_ref()?.min)).unwrap_or(0);
        let guess = name.index.and_then(|index| ids.get(index.checked_sub(first)? as usize));
        if let Some(job) = guess.and_then(|id| find(*id).ok()).filter(|job| job.label() == name) {
            return Ok(Some(job));
        }
        // Tasks that have expired from the history are taken to be the first.
        let place = ids.partition_point(|id| !find(*id).is_ok_and(|job| job.label() >= name));
        Ok(ids.get(place).map(|id| find(*id)).transpose()?.filter(|job| job.label() == name))
    }

    fn on_job(&mut self, after: After, job: &Job) -> Prerequisite {
        let (target, task) = (Target { job: job.id, whole_array: false }, job.task.as_deref());
        self.fates.insert(target, job.fate());
        Prerequisite { after, target, array: task.map(|it| it.array), index: task.map(|it| it.index) }
    }

    fn on(&mut self, after: After, name: JobRef) -> Result<Prerequisite, Status> {
        let (id, state) = (JobId(name.id), self.state);
        if name.index.is_some() {
            let task = self.task(name)?.ok_or_else(|| Status::not_found(format!("there is no job {name}")))?;
            return Ok(self.on_job(after, &task));
        }
        let Some(ids) = self.tasks(id)? else { return Ok(self.on_job(after, &*(self.find)(id)?)) };
        let target = Target { job: id, whole_array: true };
        if !self.fates.contains_key(&target) {
            let mut fate = state.fate(target).unwrap_or(Fate::DONE);
            for id in ids.iter().take_while(|_| !state.has_all_of(target)).filter(|id| state.job(**id).is_none()) {
                self.reads += 1;
                if self.reads > MAX_READS {
                    return Err(Status::out_of_range(format!(
                        "its arrays have over {MAX_READS} tasks that finished long ago"
                    )));
                }
                fate = fate.join((self.find)(*id)?.fate());
            }
            self.fates.insert(target, fate);
        }
        Ok(Prerequisite { after, target, array: None, index: None })
    }

    /// `index` is the dependent task's. As in Slurm, one with no counterpart waits for the whole array.
    fn resolve(&mut self, written: &written::Dependency, index: Option<u32>) -> Result<Option<Dependency>, Status> {
        let mut open = Vec::new();
        for &(after, name) in &written.jobs {
            open.push(self.on(after, name)?);
        }
        for &name in &written.corresponding {
            let counterpart = index.map(|_| self.task(JobRef { index, ..name })).transpose()?.flatten();
            open.push(match counterpart {
                Some(task) => self.on_job(After::Ok, &task),
                None => self.on(After::Ok, name)?,
            });
        }
        let whole = Dependency { open, singleton: written.singleton, any: written.any, ..Dependency::default() };
        Ok(whole.learn(|target| self.fates.get(&target).copied()))
    }
}

#[cfg(test)]
mod tests {
    use rackem_state::bench::*;
    use rackem_state::command::{Action, ControlJob, JobAction};
    use rackem_state::{Effect, Role};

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
            ("aftercorr:1,aftercorr:2", "afterok:1_2:1_8"),
            ("after:1_3", "there is no job 1_3"),
            ("after:1_10", "there is no job 1_10"),
            ("after:6_0", "there is no job 6_0"),
            ("after:99999", "no such job"),
        ] {
            let found = match Resolver::new(&bench.state, &find).resolve(&text.parse().unwrap(), Some(8)) {
                Ok(Some(left)) => left.hopeless().map_or(left.to_string(), |unmet| unmet.to_string()),
                Ok(None) => "met".into(),
                Err(status) => status.message().into(),
            };
            assert_eq!(found, expected, "{text}");
        }
    }
}
