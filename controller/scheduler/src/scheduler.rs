//! Decides who runs where. The controller and the simulator both drive this.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use rackem_state::{Applied, Command, Job, JobId, Span, State, Time};

use crate::cache::Cache;
use crate::pass::{Decisions, Pace, Pass};
use crate::{Capacity, Forecast, Tuning};

/// After a panic that no job accounts for, passes are this far apart.
const PAUSE_AFTER_PANIC: Span = Span::secs(5);

thread_local! {
    static IS_GUARDED: Cell<bool> = const { Cell::new(false) };
}

/// Whether a panic on this thread, now, is the scheduler's and will be caught. For a hook that would end the process.
pub fn catches_panics() -> bool {
    IS_GUARDED.get()
}

/// Runs work on a [`Forecast`] or a pass, and gives a panic's message.
pub fn guarded<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    let was_guarded = IS_GUARDED.replace(true);
    let result = catch_unwind(AssertUnwindSafe(work));
    IS_GUARDED.set(was_guarded);
    result.map_err(|payload| {
        let message = payload.downcast_ref::<&str>().copied().or(payload.downcast_ref::<String>().map(String::as_str));
        message.unwrap_or_default().to_owned()
    })
}

/// A pass has panicked, and decided nothing.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Panic {
    pub message: String,
    /// The job that was at hand. It and its user's queued jobs of the same shape are left alone until they are updated.
    pub set_aside: Option<JobId>,
}

/// It has a copy of the state. Call [`Scheduler::plan`] whenever that has changed, and at [`Scheduler::next_wake`].
#[derive(Debug, Default)]
pub struct Scheduler {
    cache: Cache,
    pace: Pace,
    tuning: Tuning,
    /// After a panic: when it next tries.
    resumes_at: Option<Time>,
}

impl Scheduler {
    pub fn new(tuning: Tuning) -> Scheduler {
        Scheduler { tuning, ..Scheduler::default() }
    }

    /// With its own decisions applied.
    pub fn state(&self) -> &State {
        self.cache.state()
    }

    /// Takes `state` for its own.
    pub fn follow(&mut self, state: &State, now: Time) {
        self.cache.follow(state, now, &self.tuning);
    }

    /// Applies a log entry to its state, for a caller that keeps no other.
    pub fn apply(&mut self, commands: Vec<Command>, now: Time) -> Applied {
        self.cache.apply(self.state().index() + 1, now, commands, &self.tuning)
    }

    pub fn plan(&mut self, now: Time) -> Decisions {
        Pass::run(&mut self.cache, &mut self.pace, &self.tuning, now)
    }

    /// Follows `state` and plans, and survives a panic. Whatever made it would make the next leader panic too.
    pub fn plan_guarded(&mut self, state: &State, now: Time) -> Result<Decisions, Panic> {
        self.guard(state, now, Scheduler::plan)
    }

    fn guard(
        &mut self,
        state: &State,
        now: Time,
        plan: impl FnOnce(&mut Self, Time) -> Decisions,
    ) -> Result<Decisions, Panic> {
        if self.resumes_at.is_some_and(|time| now < time) {
            return Ok(Decisions::default());
        }
        self.resumes_at = None;
        let decisions = guarded(|| {
            self.follow(state, now);
            plan(self, now)
        });
        decisions.map_err(|message| Panic { message, set_aside: self.start_afresh(state, now) })
    }

    /// Its indexes may be half updated, so it keeps only the jobs that are set aside. Gives the one that joins them.
    fn start_afresh(&mut self, state: &State, now: Time) -> Option<JobId> {
        let old = std::mem::replace(self, Scheduler::new(self.tuning.clone())).cache;
        let culprit = old.at_hand.get().and_then(|id| state.job(id));
        self.cache.set_aside = old.set_aside;
        // Each task of an array would otherwise cost a panic of its own.
        let is_alike =
            |job: &&Arc<Job>| culprit.is_some_and(|own| own.user == job.user && own.spec.shape == job.spec.shape);
        let alike = state.queue().filter(is_alike).chain(culprit);
        self.cache.set_aside.extend(alike.map(|job| (job.id, job.spec.clone())));
        self.resumes_at = Some(if culprit.is_some() { now } else { now + PAUSE_AFTER_PANIC });
        culprit.map(|job| job.id)
    }

    /// When it may have more to decide with no other event.
    pub fn next_wake(&self) -> Option<Time> {
        self.resumes_at.or_else(|| self.pace.next_wake(&self.cache, &self.tuning))
    }

    /// Of the last pass. `None` if that panicked.
    pub fn forecast(&self) -> Option<Forecast> {
        self.resumes_at.is_none().then(|| Forecast::of(&self.cache, &self.pace.standings, &self.tuning))
    }

    /// What a new leader's first pass would leave, for a reader that has no leader's forecast.
    pub fn rehearse(state: &State, now: Time) -> Forecast {
        let mut scheduler = Scheduler::default();
        // After a panic it is as new, and its forecast knows no job.
        let _ = scheduler.plan_guarded(state, now);
        Forecast::of(&scheduler.cache, &scheduler.pace.standings, &scheduler.tuning)
    }

    pub fn capacity(&self) -> &Capacity {
        &self.cache.snapshot.capacity
    }
}

#[cfg(test)]
mod tests {
    use rackem_state::bench::{Bench, shape, spec};

    use super::*;

    fn started(decisions: Decisions) -> Vec<JobId> {
        let started = |command| if let Command::Allocate(start) = command { Some(start.attempt.job) } else { None };
        decisions.commands.into_iter().filter_map(started).collect()
    }

    #[test]
    fn a_panic_sets_the_job_at_hand_aside_and_the_others_start() {
        let mut bench = Bench::with_racks(&[4]);
        let [poison, _twin, other] = [1, 1, 2].map(|nodes| bench.submit(spec(shape(nodes, None))));
        let mut scheduler = Scheduler::default();
        let panic = scheduler.guard(&bench.state, bench.now, |scheduler, _| {
            scheduler.cache.at_hand.set(Some(poison));
            panic!("a bug")
        });
        assert_eq!(panic.unwrap_err(), Panic { message: "a bug".into(), set_aside: Some(poison) });
        assert_eq!(scheduler.next_wake(), Some(bench.now));
        assert_eq!(started(scheduler.plan_guarded(&bench.state, bench.now).unwrap()), [other]);
        let forecast = scheduler.forecast().unwrap();
        assert!(forecast.reasons().of(bench.job(poison)).starts_with("set aside"));
        assert_eq!(forecast.jobs_set_aside(), 2);
    }

    #[test]
    fn a_panic_over_no_job_is_followed_by_a_pause() {
        let mut bench = Bench::with_racks(&[4]);
        let job = bench.submit(spec(shape(1, None)));
        let mut scheduler = Scheduler::default();
        assert_eq!(scheduler.guard(&bench.state, bench.now, |_, _| panic!("a bug")).unwrap_err().set_aside, None);
        assert_eq!(started(scheduler.plan_guarded(&bench.state, bench.now).unwrap()), []);
        let later = scheduler.next_wake().unwrap();
        assert_eq!(started(scheduler.plan_guarded(&bench.state, later).unwrap()), [job]);
    }
}
