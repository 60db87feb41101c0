//! Opening and closing gates. What a command's changes mean for other jobs is worked out at its end.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::RefusalKind::{Conflict, Full, Invalid};
use super::{Change, Refusal};
use crate::command::NewDependency;
use crate::condition_lists::Decided;
use crate::waits::Name;
use crate::{After, Caller, ConditionList, Dependency, Fate, Job, JobId, JobState, ListId, Target, limits};

/// What has changed that other jobs may be waiting for.
#[derive(Default)]
pub(super) struct News {
    /// Taken at once, because a job may leave the state within the command that finishes it.
    fates: BTreeMap<Target, Fate>,
    names: BTreeSet<Name>,
    throttles: BTreeSet<JobId>,
    /// Each list as it has been written out for the history, since the lists last learnt something.
    in_full: BTreeMap<ListId, Option<Arc<Dependency>>>,
}

impl Change<'_> {
    /// Checks a dependency for so many jobs, and takes in what has happened since it was written.
    pub(super) fn take_dependency(&self, new: &NewDependency, jobs: usize) -> Result<Option<Arc<Dependency>>, Refusal> {
        let Some(dependency) = &new.dependency else { return Ok(None) };
        if dependency.open.len().saturating_mul(jobs) > limits::CONDITIONS {
            return Err(Invalid.because(format!(
                "an array's tasks times the jobs that it depends on can be at most {}",
                limits::CONDITIONS
            )));
        }
        // Jobs leave the state in the order that they finished, and the writer knew of all up to `as_of`.
        let may_have_missed = self.state.finished.get_min().is_some_and(|(oldest, _)| *oldest > new.as_of);
        let is_lost = |target| self.state.fate(target).is_none() || (may_have_missed && !self.state.has_all_of(target));
        match dependency.open.iter().find(|one| is_lost(one.target)) {
            Some(lost) => Err(Conflict.because(format!("job {} has only just finished; try again", lost.name()))),
            None => Ok(dependency.learn(|target| self.state.fate(target)).map(Arc::new)),
        }
    }

    /// [`Change::take_dependency`] for each of an array's tasks, if they have their own.
    pub(super) fn take_task_dependencies(
        &self,
        caller: &Caller,
        new: &[NewDependency],
        tasks: usize,
    ) -> Result<Vec<Option<Arc<Dependency>>>, Refusal> {
        if !new.is_empty() && new.len() != tasks {
            return Err(Invalid.because("each of the array's tasks must have a dependency"));
        }
        let taken: Vec<_> = new.iter().map(|new| self.take_dependency(new, tasks)).collect::<Result<_, _>>()?;
        let listed = taken.iter().flatten().filter(|own| self.is_for_a_list(own)).map(|own| own.open.len()).sum();
        if listed > 0 {
            self.check_room_for_conditions(caller, listed)?;
        }
        Ok(taken)
    }

    /// Cancels a job that is about to be saved, if it would wait for ever and has asked not to.
    pub(super) fn cancel_if_hopeless(&mut self, job: &mut Job) {
        let is_hopeless = || job.dependency.as_ref().is_some_and(|own| own.list.is_none() && own.hopeless().is_some());
        if job.spec.kill_on_invalid_dep && job.state == JobState::Pending && is_hopeless() {
            job.cancelled_by = Some(crate::DEPENDENCY.into());
            self.finish(job, JobState::Cancelled);
        }
    }

    fn is_for_a_list(&self, dependency: &Dependency) -> bool {
        dependency.open.len() > 1 && self.state.at_level(3)
    }

    /// Whether the caller may have one more unfinished job with this dependency.
    pub(super) fn check_conditions(&self, caller: &Caller, dependency: Option<&Dependency>) -> Result<(), Refusal> {
        let (lists, user) = (&self.state.condition_lists, &caller.user);
        let Some(dependency) = dependency.filter(|it| it.list.is_some() || self.is_for_a_list(it)) else {
            return Ok(());
        };
        let more = match dependency.list.or_else(|| lists.find(user, dependency)) {
            Some(id) if lists.is_held(id) => return Ok(()),
            Some(id) => lists.len_of(id),
            None => dependency.open.len(),
        };
        self.check_room_for_conditions(caller, more)
    }

    fn check_room_for_conditions(&self, caller: &Caller, more: usize) -> Result<(), Refusal> {
        let (lists, user) = (&self.state.condition_lists, &caller.user);
        if !caller.is_operator() && lists.held_by(user) + more > limits::USER_CONDITIONS {
            return Err(Full.because(format!(
                "the dependencies of {user}'s jobs would name over {} jobs in all; depend on an array, or on one job \
                 that waits for the rest",
                limits::USER_CONDITIONS
            )));
        }
        match self.state.spec_bytes + (lists.held_by_all() + more) as u64 * limits::CONDITION_BYTES > limits::SPEC_BYTES
        {
            true => Err(Full.because("the cluster holds its limit of jobs' commands and dependencies")),
            false => Ok(()),
        }
    }

    /// Moves the open conditions of a job that is about to be saved to a list.
    pub(super) fn share_conditions(&mut self, job: &mut Job) {
        let Some(own) = job.dependency.as_deref().filter(|own| self.is_for_a_list(own)) else { return };
        let id = self.state.condition_lists.find(&job.user, own).unwrap_or_else(|| {
            let id = ListId(self.state.next_sequence());
            self.state.condition_lists.insert(ConditionList { id, user: job.user.clone(), left: own.clone() });
            id
        });
        job.dependency = Some(Arc::new(Dependency { open: Vec::new(), unmet: None, list: Some(id), ..*own }));
    }

    /// The job as the history keeps it, which outlasts any list.
    pub(super) fn for_history(&mut self, job: &Arc<Job>) -> Arc<Job> {
        let Some(id) = job.dependency.as_ref().and_then(|own| own.list) else { return job.clone() };
        let dependency = self.news.in_full.entry(id).or_insert_with(|| self.state.dependency_of(job)).clone();
        Arc::new(Job { dependency, ..Job::clone(job) })
    }

    /// Closes the gates that apply to a job that is about to be saved.
    pub(super) fn close_gates(&self, old: Option<&Job>, job: &mut Job) {
        let is_entering = job.state == JobState::Pending && old.is_none_or(|old| old.state.is_finished());
        if is_entering {
            job.not_before = job.spec.begin.filter(|begin| *begin > self.state.now());
        }
        job.throttled = job.state == JobState::Pending
            && job.task.as_ref().is_some_and(|task| task.throttle.is_some())
            && (job.throttled || is_entering || !job.wants_turn());
        if old.is_some_and(Job::is_gated) && !job.is_gated() && job.attempts.is_empty() {
            job.ungated_at = Some(self.state.now());
        }
    }

    /// After the job has been saved.
    pub(super) fn note_news(&mut self, old: Option<&Job>, job: &Job) {
        let (waits, news) = (&self.state.waits, &mut self.news);
        news.throttles.extend(job.task.as_ref().filter(|task| task.throttle.is_some()).map(|task| task.array));
        if waits.singletons > 0 {
            news.names.extend(old.filter(|old| old.spec.name != job.spec.name).into_iter().chain([job]).map(Name::of));
        }
        if !waits.has_conditions() && self.state.condition_lists.is_empty() {
            return;
        }
        let fate = job.fate();
        if old.is_some_and(|old| old.fate() != fate) {
            news.fates.insert(Target { job: job.id, whole_array: false }, fate);
            if let Some(task) = &job.task {
                let array = news.fates.entry(Target { job: task.array, whole_array: true }).or_insert(Fate::DONE);
                array.failure = array.failure.or(fate.failure);
            }
        }
    }

    /// Only a job that is cancelled for its dependency has a new fate, and so calls for another round.
    pub(super) fn open_gates(&mut self) {
        while !self.news.fates.is_empty() {
            self.tell_dependents();
        }
        while let Some(name) = self.news.names.pop_first() {
            let foremost = self.state.waits.foremost(name).and_then(|id| self.state.job(id));
            if let Some(job) = foremost.filter(|job| job.dependency.as_ref().is_some_and(|it| it.turns_on_namesakes()))
            {
                self.save(Job { dependency: None, ..Job::clone(job) });
            }
        }
        while let Some(array) = self.news.throttles.pop_first() {
            // Saving it brings the array up again.
            if let Some(job) = self.turn(array) {
                self.save(job);
            }
        }
        self.news.names.clear();
    }

    fn tell_dependents(&mut self) {
        let (mut fates, mut dependents) = (std::mem::take(&mut self.news.fates), BTreeSet::new());
        for (target, fate) in &mut fates {
            *fate = fate.join(self.state.fate(*target).filter(|_| target.whole_array).unwrap_or(Fate::DONE));
            for after in After::ALL.into_iter().filter(|after| fate.tells(*after)) {
                dependents.extend(self.state.waits.dependents(*target, after));
            }
        }
        self.news.in_full.clear();
        for Decided { id, left } in self.state.condition_lists.learn(&fates) {
            for id in Vec::from_iter(self.state.condition_lists.jobs_of(id)) {
                let Some(job) = self.state.job(id) else { continue };
                self.save(Job { dependency: left.clone(), ..Job::clone(job) });
            }
        }
        for id in dependents {
            let Some(mut job) = self.state.job(id).map(|job| Job::clone(job)) else { continue };
            job.dependency = job.dependency.and_then(|it| it.learn(|target| fates.get(&target).copied())).map(Arc::new);
            self.save(job);
        }
    }

    /// The next task to let through the array's throttle, or to take back, with that done.
    fn turn(&self, array: JobId) -> Option<Job> {
        let tally = self.state.waits.arrays.get(&array)?;
        let with_throttle = |id: Option<&JobId>| {
            let job = self.state.job(*id?)?;
            Some((job, job.task.as_ref()?.throttle?))
        };
        let excess = with_throttle(tally.let_through.get_max()).filter(|(_, most)| tally.active > *most);
        let (job, _) =
            excess.or_else(|| with_throttle(tally.next.get_min()).filter(|(_, most)| tally.active < *most))?;
        Some(Job { throttled: !job.throttled, ..Job::clone(job) })
    }
}
