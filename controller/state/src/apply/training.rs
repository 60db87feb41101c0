//! Stores how far an attempt's training has got.

use std::sync::Arc;

use super::RefusalKind::Conflict;
use super::{Change, Refusal};
use crate::Job;
use crate::command::RecordTraining;

impl Change<'_> {
    /// The attempt may have ended, since its node can die between two records.
    pub(super) fn record_training(&mut self, record: RecordTraining) -> Result<(), Refusal> {
        let RecordTraining { attempt: id, training } = record;
        let mut job = Job::clone(self.state.job(id.job).ok_or_else(|| self.state.missing(id.job))?);
        let attempt = job.attempts.iter_mut().rfind(|one| one.number == id.number && one.committed_at.is_some());
        let attempt = attempt.ok_or_else(|| Conflict.because(format!("{id} has not started")))?;
        Arc::make_mut(attempt).training = Some(training);
        self.save(job);
        Ok(())
    }
}
