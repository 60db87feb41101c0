//! Trading places in the queue among one user's jobs, which moves nobody else's.

use std::collections::BTreeSet;

use super::RefusalKind::{Conflict, Invalid};
use super::{Change, Refusal};
use crate::Job;
use crate::command::Reorder;

impl Change<'_> {
    pub(super) fn reorder(&mut self, Reorder { jobs: ids }: Reorder) -> Result<(), Refusal> {
        let mut jobs = Vec::new();
        for id in ids {
            let job = self.state.job(id).filter(|job| job.is_queued());
            jobs.push(job.cloned().ok_or_else(|| Conflict.because(format!("job {id} is not queued")))?);
        }
        let places = BTreeSet::from_iter(jobs.iter().map(|job| job.queue_place()));
        if places.len() != jobs.len() || jobs.iter().any(|job| job.user != jobs[0].user) {
            return Err(Invalid.because("only distinct jobs of one user can trade places"));
        }
        for (job, place) in jobs.iter().zip(places).filter(|(job, place)| job.queue_place() != *place) {
            self.save(Job { traded: Some(place).filter(|place| *place != job.own_place()), ..Job::clone(job) });
        }
        Ok(())
    }
}
