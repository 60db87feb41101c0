//! Who waits for whom. These indexes follow from the jobs, and let a change visit only the jobs that it frees.

use std::collections::BTreeSet;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};

use crate::{After, Digest, Fate, Job, JobId, JobState, Prerequisite, State, Target};

const LAST: JobId = JobId(u64::MAX);

/// Of those of an array's tasks that are in the state.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Tally {
    pub count: u32,
    pub present: u32,
    unfinished: u32,
    unbegun: u32,
    failed: u32,
    /// Unfinished, and let through the throttle.
    pub active: u32,
    /// Only with a throttle: the pending tasks that it has let through, and those that wait for nothing else.
    pub let_through: OrdSet<JobId>,
    pub next: OrdSet<JobId>,
}

/// A hash of a job's user and name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Name(u64);

impl Name {
    pub fn of(job: &Job) -> Name {
        let Digest([a, b, c, d, e, f, g, h, ..]) = Digest::of([&job.user, " ", &job.spec.name].concat().as_bytes());
        Name(u64::from_be_bytes([a, b, c, d, e, f, g, h]))
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Waits {
    pub arrays: OrdMap<JobId, Tally>,
    /// Each open condition that is in no shared list, with the job that has it.
    open: OrdSet<(Target, After, JobId)>,
    /// The unfinished jobs, each with whether it is pending: those with nodes come first, and then the oldest.
    namesakes: OrdSet<(Name, bool, JobId)>,
    /// How many jobs have a `singleton` to meet.
    pub singletons: usize,
}

/// What a search for the jobs that wait for some others has found.
pub(crate) struct Followers {
    pub jobs: BTreeSet<JobId>,
    /// It did not run out of steps.
    pub is_complete: bool,
}

fn open_of(job: Option<&Job>) -> &[Prerequisite] {
    job.and_then(|job| job.dependency.as_deref()).map_or(&[], |dependency| &dependency.open)
}

fn is_singleton(job: &Job) -> bool {
    job.dependency.as_ref().is_some_and(|dependency| dependency.singleton)
}

impl Waits {
    /// The job with this id has come, changed or gone.
    pub fn follow(&mut self, id: JobId, old: Option<&Job>, new: Option<&Job>) {
        let (before, after) = (open_of(old), open_of(new));
        for gone in before.iter().filter(|one| after.binary_search(one).is_err()) {
            self.open.remove(&(gone.target, gone.after, id));
        }
        for come in after.iter().filter(|one| before.binary_search(one).is_err()) {
            self.open.insert((come.target, come.after, id));
        }
        self.singletons += usize::from(new.is_some_and(is_singleton));
        self.singletons -= usize::from(old.is_some_and(is_singleton));

        let places = [old, new].map(|job| {
            let job = job.filter(|job| !job.state.is_finished())?;
            Some((job.state == JobState::Pending, &job.spec.name))
        });
        if places[0] != places[1] {
            let entry = |(job, (is_pending, _))| (Name::of(job), is_pending, id);
            old.zip(places[0]).map(entry).inspect(|entry| _ = self.namesakes.remove(entry));
            self.namesakes.extend(new.zip(places[1]).map(entry));
        }
        old.into_iter().for_each(|job| self.count(job, false));
        new.into_iter().for_each(|job| self.count(job, true));
    }

    fn count(&mut self, job: &Job, is_added: bool) {
        let Some(task) = &job.task else { return };
        let (tally, fate) = (self.arrays.entry(task.array).or_default(), job.fate());
        tally.count = task.count;
        for (sum, counts) in [
            (&mut tally.present, true),
            (&mut tally.unfinished, !fate.finished),
            (&mut tally.unbegun, !fate.begun),
            (&mut tally.failed, fate.failure.is_some()),
            (&mut tally.active, !fate.finished && !job.throttled),
        ] {
            *sum = if is_added { *sum + u32::from(counts) } else { sum.saturating_sub(counts.into()) };
        }
        if task.throttle.is_some() && job.wants_turn() {
            let set = if job.throttled { &mut tally.next } else { &mut tally.let_through };
            _ = if is_added { set.insert(job.id) } else { set.remove(&job.id) };
        }
        if tally.present == 0 {
            self.arrays.remove(&task.array);
        }
    }

    pub fn has_conditions(&self) -> bool {
        !self.open.is_empty()
    }

    pub fn dependents(&self, target: Target, after: After) -> impl Iterator<Item = JobId> {
        self.open.range((target, after, JobId(0))..=(target, after, LAST)).map(|(.., id)| *id)
    }

    /// The one that a `singleton` among them must wait for, unless it is that job itself.
    pub fn foremost(&self, name: Name) -> Option<JobId> {
        self.namesakes.range((name, false, JobId(0))..=(name, true, LAST)).next().map(|(.., id)| *id)
    }
}

impl State {
    /// Those of its tasks that are in the state, if `id` is an array's.
    pub fn tasks(&self, id: JobId) -> impl Iterator<Item = &Arc<Job>> {
        let present = self.waits.arrays.get(&id).map_or(0, |tally| tally.present);
        self.jobs_after(JobId(id.0.saturating_sub(1))).take(present as usize)
    }

    /// As far as the jobs that are in the state show it.
    pub fn fate(&self, target: Target) -> Option<Fate> {
        if !target.whole_array {
            return self.job(target.job).filter(|job| !job.id.is_test()).map(|job| job.fate());
        }
        self.waits.arrays.get(&target.job).map(|tally| Fate {
            begun: tally.unbegun == 0,
            finished: tally.unfinished == 0,
            failure: (tally.failed > 0).then_some(JobState::Failed),
        })
    }

    /// Whether every job of the target is in the state.
    pub fn has_all_of(&self, target: Target) -> bool {
        match target.whole_array {
            true => self.waits.arrays.get(&target.job).is_some_and(|tally| tally.present == tally.count),
            false => self.job(target.job).is_some(),
        }
    }

    /// The job of the same user and name that this one's `singleton` waits for.
    pub fn namesake_ahead(&self, job: &Job) -> Option<&Arc<Job>> {
        self.job(self.waits.foremost(Name::of(job)).filter(|id| *id != job.id && is_singleton(job))?)
    }

    /// The jobs that wait for any of these, however indirectly, as far as so many steps find them.
    pub(crate) fn followers(&self, jobs: &[JobId], mut steps: usize) -> Followers {
        let (mut found, mut due) = (BTreeSet::new(), jobs.to_vec());
        let (mut arrays, mut lists) = (BTreeSet::new(), BTreeSet::new());
        while let Some(id) = due.pop().filter(|_| steps > 0) {
            let Some(job) = self.job(id) else { continue };
            let array = job.task.as_ref().map(|task| task.array).filter(|array| arrays.insert(*array));
            let targets = [(Some(id), false), (array, true)];
            let targets = targets.into_iter().filter_map(|(job, whole_array)| Some(Target { job: job?, whole_array }));
            let conditions = targets.flat_map(|target| After::ALL.map(|after| (target, after)));
            let direct = conditions.clone().flat_map(|(target, after)| self.waits.dependents(target, after));
            let most = if self.at_level(3) { steps } else { usize::MAX };
            let mut next = Vec::from_iter(direct.take(most));
            steps = steps.saturating_sub(1 + next.len());
            for list in conditions.flat_map(|(target, after)| self.condition_lists.naming(target, after)) {
                let Some(left) = steps.checked_sub(1) else { break };
                let before = next.len();
                if lists.insert(list) {
                    next.extend(self.condition_lists.jobs_of(list).take(left));
                }
                steps = left - (next.len() - before);
            }
            if self.waits.singletons > 0 {
                // The first singleton behind it leads on to the rest.
                let name = Name::of(job);
                let behind = self.waits.namesakes.range((name, true, id)..=(name, true, LAST)).map(|(.., id)| *id);
                let mut behind = behind.take(steps).inspect(|_| steps -= 1).filter(|other| *other != id);
                next.extend(behind.find(|id| self.job(*id).is_some_and(|job| is_singleton(job))));
            }
            due.extend(next.into_iter().filter(|id| found.insert(*id)));
        }
        Followers { jobs: found, is_complete: steps > 0 }
    }
}
