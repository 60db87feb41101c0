//! Changing what a job asks for.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::RefusalKind::{Conflict, Denied, Invalid};
use super::{Change, Refusal};
use crate::command::Update;
use crate::{Caller, Dependency, Job, JobId, JobSpec, JobState, Shape, Span, State, Target, limits};

fn limit(spec: &JobSpec) -> Span {
    spec.time_limit.unwrap_or(Span(u64::MAX))
}

impl Update {
    pub fn patched(&self, spec: &JobSpec) -> JobSpec {
        fn set<T: Clone>(field: &mut T, value: &Option<T>) {
            value.iter().for_each(|value| field.clone_from(value));
        }
        let mut spec = spec.clone();
        set(&mut spec.name, &self.name);
        set(&mut spec.comment, &self.comment);
        set(&mut spec.priority, &self.priority);
        set(&mut spec.shape.nodelist, &self.nodelist);
        set(&mut spec.shape.exclude, &self.exclude);
        spec.time_limit = self.time_limit.or(spec.time_limit).filter(|limit| *limit > Span::ZERO);
        spec.min_runtime = self.min_runtime.or(spec.min_runtime);
        spec.shape.partition = self.partition.clone().or(spec.shape.partition);
        if self.partition.is_some() {
            spec.shape = spec.shape.map_roles(|role| Shape { partition: self.partition.clone(), ..role.clone() });
        }
        spec.account = self.account.clone().or(spec.account);
        spec.begin = self.begin.or(spec.begin);
        spec
    }

    /// Whether it changes nothing but the throttle.
    fn spares_tasks(&self) -> bool {
        *self == Update { job: self.job, whole_array: self.whole_array, throttle: self.throttle, ..Update::default() }
    }

    /// Whether the job is in a state in which the caller may change this much.
    fn check(&self, caller: &Caller, job: &Job) -> Result<(), Refusal> {
        let (name, state) = (job.label(), job.state);
        if state.is_finished() {
            return Err(Conflict.because(format!("job {name} has already finished ({state})")));
        }
        if job.spec.burn_in && !caller.is_operator() {
            return Err(Denied.because(format!("job {name} is for burn-in, so only an operator can change it")));
        }
        let fixed_by_a_start = [
            (self.min_runtime.is_some(), "--min-runtime"),
            (self.partition.is_some(), "--partition"),
            (self.account.is_some(), "--account"),
            (self.nodelist.is_some(), "--nodelist"),
            (self.exclude.is_some(), "--exclude"),
            (self.dependency.is_some(), "--dependency"),
            (self.begin.is_some(), "--begin"),
        ];
        let is_longer =
            self.time_limit.zip(job.spec.time_limit).is_some_and(|(new, old)| new > old || new == Span::ZERO);
        match fixed_by_a_start.into_iter().find(|(is_given, _)| *is_given) {
            _ if state == JobState::Pending => Ok(()),
            Some((_, flag)) => Err(Conflict.because(format!("job {name} is {state}, so its {flag} cannot change"))),
            None if is_longer && !caller.is_operator() => {
                Err(Denied.because(format!("job {name} is {state}, so only an operator can raise its time limit")))
            }
            None => Ok(()),
        }
    }
}

/// The jobs that an update changes.
pub struct Reach {
    pub jobs: Vec<Arc<Job>>,
    /// Why each of the array's other unfinished tasks stays as it is.
    pub spared: Vec<Refusal>,
}

impl State {
    /// Refuses an update that would change no job.
    pub fn reach(&self, caller: &Caller, update: &Update) -> Result<Reach, Refusal> {
        let mut jobs = Vec::from_iter(self.tasks(update.job).take_while(|_| update.whole_array).cloned());
        if jobs.is_empty() {
            let job = self.job(update.job).filter(|job| !job.id.is_test());
            jobs.push(job.ok_or_else(|| self.missing(update.job))?.clone());
        }
        if !caller.acts_for(&jobs[0].user) {
            return Err(Denied.because(format!("job {} belongs to {}", update.job, jobs[0].user)));
        }
        if update.throttle.is_some() && jobs[0].task.is_none() {
            return Err(Conflict.because(format!("job {} is not an array, so it has no throttle", update.job)));
        }
        if jobs.iter().any(|job| !job.state.is_finished()) {
            jobs.retain(|job| !job.state.is_finished());
        }
        let mut spared = Vec::new();
        jobs.retain(|job| update.check(caller, job).map_err(|refusal| spared.push(refusal)).is_ok());
        if jobs.is_empty() { Err(spared.swap_remove(0)) } else { Ok(Reach { jobs, spared }) }
    }
}

impl Change<'_> {
    pub(super) fn update(&mut self, caller: &Caller, update: Update) -> Result<(), Refusal> {
        let Reach { mut jobs, .. } = self.state.reach(caller, &update)?;
        let array = jobs.first().and_then(|job| job.task.as_ref()).map(|task| task.array);
        jobs.retain(|_| !update.spares_tasks());
        let dependency = update.dependency.as_ref().map(|new| self.take_dependency(new, jobs.len())).transpose()?;
        if let Some(Some(dependency)) = &dependency {
            self.check_conditions(caller, Some(dependency))?;
            self.check_no_cycle(&jobs, dependency)?;
        }

        // An array's tasks go on sharing their spec.
        let (mut changed, mut growth) = (Vec::new(), 0);
        for alike in jobs.chunk_by(|a, b| a.spec == b.spec) {
            let spec = Arc::new(update.patched(&alike[0].spec));
            spec.validate().map_err(|cause| Invalid.because(cause))?;
            growth += spec.bytes().saturating_sub(alike[0].spec.bytes()) * alike.len() as u64;
            changed.extend(alike.iter().map(|job| (Job::clone(job), spec.clone())));
        }
        self.check_bytes(growth)?;
        self.check_allowance(caller, 0, growth)?;

        for (mut job, spec) in changed {
            if update.begin.is_some() {
                let backoff = job.not_before.filter(|_| !job.awaits_begin());
                job.not_before = backoff.max(spec.begin.filter(|begin| *begin > self.state.now()));
            }
            let old = std::mem::replace(&mut job.spec, spec.clone());
            // What it was promised, it was promised as the job that it was.
            let keeps_place = (&old.shape, &old.account, old.min_runtime)
                == (&spec.shape, &spec.account, spec.min_runtime)
                && limit(&spec) <= limit(&old)
                && spec.priority >= old.priority;
            if !keeps_place && job.state == JobState::Pending {
                (job.claim, job.promised, job.kept) = (None, None, None);
            }
            if let Some(priority) = update.priority {
                job.has_own_priority = self.state.is_own_priority(caller, priority);
            }
            job.dependency = dependency.clone().unwrap_or(job.dependency);
            self.save(job);
        }
        if let Some((array, most)) = array.zip(update.throttle) {
            // Finished tasks too, which may be requeued.
            for mut job in Vec::from_iter(self.state.tasks(array).map(|job| Job::clone(job))) {
                job.task.iter_mut().for_each(|task| Arc::make_mut(task).throttle = Some(most).filter(|most| *most > 0));
                self.save(job);
            }
        }
        Ok(())
    }

    fn check_no_cycle(&self, jobs: &[Arc<Job>], dependency: &Dependency) -> Result<(), Refusal> {
        let ids: Vec<JobId> = jobs.iter().map(|job| job.id).collect();
        let followers = self.state.followers(&ids, limits::CYCLE_SEARCH).jobs;
        let followers = || followers.iter().filter_map(|id| self.state.job(*id));
        let barred: BTreeSet<Target> = (followers().chain(jobs))
            .flat_map(|job| [(Some(job.id), false), (job.task.as_ref().map(|task| task.array), true)])
            .filter_map(|(job, whole_array)| Some(Target { job: job?, whole_array }))
            .collect();
        let is_namesake_ahead = |other: &&Arc<Job>| {
            let last = jobs.last().filter(|_| dependency.singleton && other.state == JobState::Pending);
            last.is_some_and(|job| other.id < ids[0] && (&other.user, &other.spec.name) == (&job.user, &job.spec.name))
        };
        let named = dependency.open.iter().find(|one| barred.contains(&one.target)).map(|one| one.name());
        match named.or_else(|| followers().find(is_namesake_ahead).map(|job| job.label())) {
            Some(name) => Err(Conflict.because(format!("the job would wait for itself, by way of job {name}"))),
            None => Ok(()),
        }
    }
}
