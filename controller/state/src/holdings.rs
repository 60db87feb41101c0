//! What each user's unfinished jobs take of the controllers, for the limits on that.

use imbl::OrdMap;

use crate::{Digest, Job, JobState};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Holding {
    jobs: u64,
    pub pending: u64,
    /// Of commands and node lists, and of each environment and script once.
    pub bytes: u64,
    /// The number of jobs that use each environment, with its size.
    environments: OrdMap<(Digest, u64), u32>,
}

fn environment(job: &Job) -> (Digest, u64) {
    (job.spec.first_step.environment, job.environment_bytes)
}

impl Holding {
    /// How much `count` such jobs would add to `bytes`.
    pub(crate) fn growth(&self, job: &Job, count: u64) -> u64 {
        job.bytes() * count + if self.environments.contains_key(&environment(job)) { 0 } else { job.environment_bytes }
    }

    fn add(&mut self, job: &Job) {
        self.jobs += 1;
        self.pending += u64::from(job.state == JobState::Pending);
        self.bytes += self.growth(job, 1);
        *self.environments.entry(environment(job)).or_default() += 1;
    }

    fn remove(&mut self, job: &Job) {
        match self.environments.get_mut(&environment(job)) {
            Some(users) if *users > 1 => *users -= 1,
            _ => drop(self.environments.remove(&environment(job))),
        }
        self.jobs = self.jobs.saturating_sub(1);
        self.pending = self.pending.saturating_sub((job.state == JobState::Pending).into());
        self.bytes = self.bytes.saturating_sub(self.growth(job, 1));
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Holdings(OrdMap<String, Holding>);

impl Holdings {
    pub fn of(&self, user: &str) -> Holding {
        self.0.get(user).cloned().unwrap_or_default()
    }

    /// Follows a change to one job.
    pub fn follow(&mut self, old: Option<&Job>, new: Option<&Job>) {
        let [old, new] = [old, new].map(|job| job.filter(|job| job.ended.is_none()));
        let Some(Job { user, .. }) = old.or(new) else { return };
        let weight = |job: &Job| (job.state == JobState::Pending, job.bytes(), environment(job));
        if old.map(weight) == new.map(weight) {
            return;
        }
        let holding = self.0.entry(user.clone()).or_default();
        new.into_iter().for_each(|job| holding.add(job));
        old.into_iter().for_each(|job| holding.remove(job));
        if holding.jobs == 0 {
            self.0.remove(user);
        }
    }
}
