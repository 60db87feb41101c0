//! The rows that go with a state, to a peer or into a backup, read while the log goes on.

use std::sync::Arc;

use rackem_proto::store::{self as pb, Baseline};
use rackem_state::{JobId, State, Time};

use super::{Row, Rows};

/// Jobs are found in the order that they finished, and so many at a time are put in the order of their ids, in which
/// an array's tasks follow each other.
const JOBS_SORTED: usize = 1 << 16;

/// Which rows a controller with this state has.
pub fn baseline(state: &State) -> Baseline {
    let Some(cluster) = state.cluster() else { return Baseline::default() };
    // A finished job can change for as long as it is in the state.
    let oldest_end = state.finished_jobs().next().and_then(|job| job.ended).map_or(state.now(), |ended| ended.at);
    Baseline { epoch: cluster.epoch, below: state.index() + 1, settled_before: oldest_end.0 }
}

impl Rows {
    /// What a controller with the `baseline` lacks of the rows up to this log index.
    ///
    /// A job that has changed since is left out, and a blob that has come or gone since may be among them or not.
    /// Whoever applies the entries that follow makes up for both.
    pub(crate) fn export(&self, baseline: Baseline, through: u64) -> impl Iterator<Item = Row> {
        let blobs =
            self.blobs_from(baseline.below).map(move |blob| pb::Blob { index: blob.index.min(through), ..blob });
        let mut ids = self.ended_since(Time(baseline.settled_before));
        let sorted = std::iter::from_fn(move || {
            let mut some: Vec<JobId> = ids.by_ref().take(JOBS_SORTED).collect();
            some.sort_unstable();
            (!some.is_empty()).then_some(some)
        });
        let jobs = sorted.flatten().filter_map(move |id| self.job_within(id, baseline.below..=through));
        let requests = self.requests_from(baseline.below).take_while(move |row| row.index <= through);
        (blobs.map(Row::Blob))
            .chain(jobs.map(|(index, job)| Row::Job { index, job: Arc::new(job) }))
            .chain(requests.map(Row::Request))
            .chain(self.journal(baseline, through).map(Row::Journal))
    }

    /// Exactly the rows of a published state, however far the log has gone on. Its blobs are kept for it, and only a
    /// job that is in it can have changed since.
    pub(crate) fn export_with(&self, state: &State) -> impl Iterator<Item = Row> {
        let index = state.index();
        let older = self.export(Baseline::default(), index).filter(|row| match row {
            Row::Blob(blob) => blob.hash[..].try_into().is_ok_and(|hash| state.uses_blob(&rackem_state::Digest(hash))),
            Row::Job { job, .. } => state.job(job.id).is_none_or(|current| current.ended.is_none()),
            Row::Request(_) | Row::Journal(_) => true,
        });
        let recent = state.jobs().filter(|job| job.ended.is_some());
        older.chain(recent.map(move |job| Row::Job { index, job: job.clone() }))
    }
}
