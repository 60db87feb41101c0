//! Which cap a queued job waits for, and the words for that.

use rackem_state::{Cap, GpuCap, Job};

use super::record::Forecast;
use crate::caps;

impl Forecast {
    /// For a queued job with no nodes set aside.
    pub fn cap_on<'a>(&'a self, job: &'a Job) -> Option<Cap<'a>> {
        if !self.state().has_caps() || !job.is_queued() || job.counts_against_caps() {
            return None;
        }
        // The pass may have started it, and it would then be counted against itself.
        let has_moved_on = self.state().job(job.id).is_some_and(|seen| seen.counts_against_caps());
        caps::cap_on(job, self.capacity()).filter(|_| !has_moved_on)
    }

    pub(super) fn cap_in_words(&self, job: &Job) -> Option<String> {
        let GpuCap { scope, most, taken, .. } = match self.cap_on(job)? {
            Cap::ClosedPartition(name) => return Some(format!("the partition {name} is closed")),
            Cap::Gpus(cap) => cap,
        };
        let needs = caps::least_gpus(&job.spec.shape, self.capacity());
        Some(if needs > most {
            format!(
                "over the GPU limit of {scope}, which is {most}: it needs {needs}, so it waits until that is raised"
            )
        } else {
            format!("at the GPU limit of {scope}, which is {most}: it needs {needs}, and other jobs have {taken}")
        })
    }
}
