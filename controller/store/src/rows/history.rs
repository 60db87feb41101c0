//! Finished jobs. The tasks of an array share one row for their specification, which goes with the last of them.

use std::sync::Arc;

use anyhow::Context;
use bytes::Bytes;
use prost::Message;
use rackem_proto::store as pb;
use rackem_state::{Digest, Job, JobId, JobSpec, State, Time};

use super::Rows;
use super::tables::{Direction, Keys, Reader, Table, Writer, last_number};
use crate::codec::{Wire, job_with_spec, job_without_spec};

/// A place in the history, which is ordered by time and then by id.
#[derive(Debug, Clone, Copy)]
pub struct JobEnd {
    pub at: Time,
    pub job: JobId,
}

/// The specification last used, so that an array's is encoded or decoded once and not for each task.
#[derive(Clone)]
pub struct SharedSpec {
    hash: Bytes,
    spec: Arc<JobSpec>,
}

fn hash_of(spec: &Arc<JobSpec>, last: &mut Option<SharedSpec>) -> Bytes {
    last.take_if(|last| last.spec != *spec);
    let hashed = || {
        let hash = Digest::of(&Wire::<pb::JobSpec>::to_wire(&**spec).encode_to_vec());
        SharedSpec { hash: hash.to_wire(), spec: spec.clone() }
    };
    last.get_or_insert_with(hashed).hash.clone()
}

/// The array's id comes first, so that new specifications go to the end of their table.
fn spec_key(row: &pb::HistoryRow) -> Option<Vec<u8>> {
    let array = row.job.as_ref()?.task.as_ref()?.array;
    Some([&array.to_be_bytes()[..], &row.spec_hash].concat())
}

fn end_key(row: &pb::HistoryRow) -> anyhow::Result<Vec<u8>> {
    let job = row.job.as_ref().context("a row has no job")?;
    Ok([job.ended.map_or(0, |ended| ended.at), job.id].map(u64::to_be_bytes).concat())
}

pub fn put(writer: &mut Writer, index: u64, job: &Job, last_spec: &mut Option<SharedSpec>) -> anyhow::Result<()> {
    let key = job.id.0.to_be_bytes();
    let old = writer.get::<pb::HistoryRow>(Table::Jobs, &key)?;
    if old.as_ref().is_some_and(|old| old.index > index) {
        return Ok(());
    }
    let row = match job.task {
        Some(_) => pb::HistoryRow { index, job: Some(job_without_spec(job)), spec_hash: hash_of(&job.spec, last_spec) },
        None => pb::HistoryRow { index, job: job.to_wire(), spec_hash: Bytes::new() },
    };
    if let Some(spec_key) = spec_key(&row) {
        let users: u32 = writer.get(Table::SpecUsers, &spec_key)?.unwrap_or(0);
        if users == 0 {
            writer.put(Table::Specs, &spec_key, &Wire::<pb::JobSpec>::to_wire(&*job.spec))?;
        }
        writer.put(Table::SpecUsers, &spec_key, &(users + 1))?;
    }
    if let Some(old) = old {
        unindex(writer, &old)?;
    }
    writer.put_key(Table::JobEnds, &end_key(&row)?)?;
    writer.put(Table::Jobs, &key, &row)
}

/// Takes back what a row has added to the other tables.
fn unindex(writer: &mut Writer, row: &pb::HistoryRow) -> anyhow::Result<()> {
    writer.remove(Table::JobEnds, &end_key(row)?)?;
    let Some(spec_key) = spec_key(row) else { return Ok(()) };
    let users: u32 = writer.get(Table::SpecUsers, &spec_key)?.context("an array's specification is missing")?;
    if users > 1 {
        return writer.put(Table::SpecUsers, &spec_key, &(users - 1));
    }
    writer.remove(Table::SpecUsers, &spec_key)?;
    writer.remove(Table::Specs, &spec_key)
}

impl Rows {
    pub fn job(&self, id: JobId) -> Option<Job> {
        self.job_within(id, 0..=u64::MAX).map(|(_, job)| job)
    }

    /// The job and the log index of its last change, if that is one of these.
    pub(super) fn job_within(&self, id: JobId, indexes: std::ops::RangeInclusive<u64>) -> Option<(u64, Job)> {
        self.read(|reader| {
            let row = reader.get::<pb::HistoryRow>(Table::Jobs, &id.0.to_be_bytes())?;
            let Some(row) = row.filter(|row| indexes.contains(&row.index)) else { return Ok(None) };
            Ok(Some((row.index, self.job_of(reader, row)?)))
        })
    }

    fn job_of(&self, reader: &Reader, row: pb::HistoryRow) -> anyhow::Result<Job> {
        let Some(key) = spec_key(&row) else { return Wire::from_wire(row.job) };
        let last = || self.0.last_spec.lock().expect("a panic stops the process");
        let known = last().clone().filter(|last| last.hash == row.spec_hash);
        let spec = match known {
            Some(known) => known.spec,
            None => Wire::from_wire(reader.get::<pb::JobSpec>(Table::Specs, &key)?).map(Arc::<JobSpec>::new)?,
        };
        *last() = Some(SharedSpec { hash: row.spec_hash, spec: spec.clone() });
        job_with_spec(row.job.context("a row has no job")?, spec)
    }

    /// Finished jobs with higher ids, in order.
    pub fn jobs_after(&self, id: JobId) -> impl Iterator<Item = Job> {
        let pairs = self.range(Table::Jobs, Keys::from(id.0.saturating_add(1).to_be_bytes()));
        pairs.filter_map(|pair| {
            let row: pb::HistoryRow = self.decode(&pair);
            match spec_key(&row) {
                // It is read again beside its specification, which may have expired since.
                Some(_) => self.job(JobId(self.must(last_number(&pair.key)))),
                None => Some(self.must(Wire::from_wire(row.job))),
            }
        })
    }

    /// The jobs that finished at this time or later, in the order that they did.
    pub fn ended_since(&self, time: Time) -> impl Iterator<Item = JobId> {
        self.range(Table::JobEnds, Keys::from(time.0.to_be_bytes()))
            .map(|pair| JobId(self.must(last_number(&pair.key))))
    }

    /// The ends that sort before this one, the latest first.
    pub fn ends_before(&self, end: JobEnd) -> impl Iterator<Item = JobEnd> {
        let keys = Keys::between([], [end.at.0, end.job.0].map(u64::to_be_bytes).concat());
        self.pages(Table::JobEnds, keys, Direction::Backward).flatten().map(|pair| {
            let at = pair.key.first_chunk::<8>().copied().context("a key is cut short");
            JobEnd { at: Time(u64::from_be_bytes(self.must(at))), job: JobId(self.must(last_number(&pair.key))) }
        })
    }

    pub(super) fn expire_history(&self, state: &State) {
        let cutoff = state.now().0.saturating_sub(state.policy().history.0);
        for page in self.pages(Table::JobEnds, Keys::between([], cutoff.to_be_bytes()), Direction::Forward) {
            self.change(|writer| {
                for end in page {
                    let key = last_number(&end.key)?.to_be_bytes();
                    let Some(row) = writer.get::<pb::HistoryRow>(Table::Jobs, &key)? else { continue };
                    // Unless it has been requeued and has finished again in the meantime.
                    if end_key(&row)? == end.key {
                        unindex(writer, &row)?;
                        writer.remove(Table::Jobs, &key)?;
                    }
                }
                Ok(())
            });
        }
    }
}
