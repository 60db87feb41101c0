//! The forecast itself.

use std::sync::Arc;

use rackem_state::{Domain, Job, JobId, JobSpec, Span, State};

use crate::cache::Cache;
use crate::cluster::{Capacity, Snapshot};
use crate::fair_share::{Standing, Standings};
use crate::queue::ClassKey;
use crate::{Tuning, restarts};

#[derive(Debug, Clone)]
pub struct Forecast {
    pub(super) snapshot: Snapshot,
    pub(super) standings: Arc<Standings>,
    pub(super) short_of_channels: imbl::OrdMap<Arc<ClassKey>, Domain>,
    pub(super) set_aside: imbl::OrdMap<JobId, Arc<JobSpec>>,
    pub(super) tuning: Tuning,
}

impl Forecast {
    pub(crate) fn of(cache: &Cache, standings: &Arc<Standings>, tuning: &Tuning) -> Forecast {
        Forecast {
            snapshot: cache.snapshot.clone(),
            standings: standings.clone(),
            short_of_channels: cache.queue.short_of_channels.clone(),
            set_aside: cache.set_aside.clone(),
            tuning: tuning.clone(),
        }
    }

    /// With the pass's decisions applied.
    pub fn state(&self) -> &State {
        self.snapshot.state()
    }

    pub fn capacity(&self) -> &Capacity {
        &self.snapshot.capacity
    }

    /// The budgets as the pass ranked them.
    pub fn standings(&self) -> Vec<Standing> {
        self.standings.report(self.state())
    }

    /// The jobs that are left alone because the scheduler has panicked over them.
    pub fn jobs_set_aside(&self) -> usize {
        self.set_aside.len()
    }

    pub fn is_set_aside(&self, job: JobId) -> bool {
        self.set_aside.contains_key(&job)
    }

    /// How long a gang that has lost a node waits for a replacement.
    pub fn patience(&self, job: &Job) -> Span {
        restarts::patience(job, self.state(), &self.tuning)
    }
}
