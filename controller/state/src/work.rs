//! How much a person's command will cost `apply`, so that the leader can pace those who ask for much.

use crate::command::{Action, Submit, Update};
use crate::{Dependency, Job, JobId, State, limits};

/// Writing a job takes about as long again for each so many bytes of its command and lists.
const BYTES_PER_WRITE: u64 = 16 << 10;
/// Storing and later deciding so many conditions takes about as long as writing a job.
const CONDITIONS_PER_WRITE: u64 = 4;
/// So many jobs are looked at in the time that one is written.
const LOOKS_PER_WRITE: u64 = 8;
/// A search for a cycle that is longer than this is taken to be as long as one can be.
const SHORT_SEARCH: usize = 1_000;

impl Submit {
    /// About what it takes in the log.
    pub fn bytes(&self) -> u64 {
        let of_tasks = self.task_dependencies.iter().filter_map(|new| new.dependency.as_ref());
        let conditions: usize = of_tasks.map(|dependency| dependency.open.len()).sum();
        self.spec.bytes() + self.environment.len() as u64 + conditions as u64 * crate::limits::CONDITION_BYTES
    }
}

impl State {
    /// Of the unfinished jobs' commands, node lists and conditions.
    pub fn unfinished_bytes(&self) -> u64 {
        self.spec_bytes
    }

    /// In writes of one small job. What the command frees was paid for when it was made to wait.
    pub fn work_of(&self, action: &Action) -> u64 {
        match action {
            Action::Submit(submit) => {
                let tasks = submit.array.as_ref().map_or(1, |array| array.indexes.len() as u64);
                let dependency = submit.dependency.dependency.as_ref();
                let of_tasks =
                    submit.task_dependencies.iter().map(|new| work_of_conditions(new.dependency.as_ref(), 1));
                let of_conditions = work_of_conditions(dependency, tasks) + of_tasks.sum::<u64>();
                tasks * (1 + submit.spec.bytes() / BYTES_PER_WRITE) + of_conditions
            }
            Action::ControlJob(control) => self.work_of_writing(control.job, false),
            Action::ControlArray(control) => self.work_of_writing(control.job, true),
            Action::Update(update) => self.work_of_update(update),
            Action::SetShares(_) => (self.live_jobs() as u64 / LOOKS_PER_WRITE) + self.config().budgets.len() as u64,
            _ => 1,
        }
    }

    /// The job, or the tasks of its array that are in the state.
    fn count_jobs(&self, id: JobId, whole_array: bool) -> u64 {
        let tally = self.waits.arrays.get(&id).filter(|_| whole_array);
        tally.map_or(1, |tally| tally.present.into())
    }

    /// An array's first task stands for the others.
    fn work_of_writing(&self, id: JobId, whole_array: bool) -> u64 {
        let first = self.tasks(id).next().or_else(|| self.job(id));
        self.count_jobs(id, whole_array) * (1 + first.map_or(0, |job| Job::bytes(job) / BYTES_PER_WRITE))
    }

    fn work_of_update(&self, update: &Update) -> u64 {
        let mut work = self.work_of_writing(update.job, update.whole_array);
        if let Some(task) = update.throttle.and(self.job(update.job)).and_then(|job| job.task.as_ref()) {
            work = work.max(self.work_of_writing(task.array, true));
        }
        if let Some(dependency) = update.dependency.as_ref().and_then(|new| new.dependency.as_ref()) {
            let tasks = self.tasks(update.job).take_while(|_| update.whole_array).take(SHORT_SEARCH);
            let ids = Vec::from_iter(tasks.map(|job| job.id).chain([update.job]));
            work += work_of_conditions(Some(dependency), self.count_jobs(update.job, update.whole_array));
            if !self.followers(&ids, SHORT_SEARCH).is_complete {
                work += limits::CYCLE_SEARCH.min(self.live_jobs()) as u64;
            }
        }
        work
    }
}

/// Each job's conditions are compared with a list, and at most one list is made.
fn work_of_conditions(dependency: Option<&Dependency>, jobs: u64) -> u64 {
    let conditions = dependency.map_or(0, |dependency| dependency.open.len() as u64);
    conditions / CONDITIONS_PER_WRITE + conditions * jobs / (CONDITIONS_PER_WRITE * LOOKS_PER_WRITE * LOOKS_PER_WRITE)
}
