//! A state and its rows as the records of a snapshot or a backup, and back.

use std::sync::Arc;

use anyhow::Context;
use rackem_proto::store::snapshot_record::Kind;
use rackem_proto::store::{self as pb, part};
use rackem_state::{Job, Part, State};

use super::rows::{Row, Rows};
use crate::codec::{SpecRuns, Wire};

/// Below this feature level, a reader may be a release that needs every job's own copy of its specification.
const SHARED_SPECS_LEVEL: u32 = 3;
/// Of records whose rows have yet to be written.
const PENDING_BYTES: usize = 1 << 20;

pub struct Encoder {
    specs: Option<SpecRuns>,
}

impl Encoder {
    pub fn new(feature_level: u32) -> Encoder {
        Encoder { specs: (feature_level >= SHARED_SPECS_LEVEL).then(SpecRuns::default) }
    }

    fn job(&mut self, job: &Job) -> pb::Job {
        match &mut self.specs {
            Some(specs) => specs.encode(job),
            None => job.to_wire(),
        }
    }

    pub fn part(&mut self, part: Part) -> Kind {
        Kind::Part(match part {
            Part::Job(job) => pb::Part { kind: Some(part::Kind::Job(self.job(&job))) },
            other => other.to_wire(),
        })
    }

    pub fn row(&mut self, row: Row) -> Kind {
        match row {
            Row::Blob(blob) => Kind::Blob(blob),
            Row::Job { index, job } => {
                Kind::Row(pb::HistoryRow { index, job: Some(self.job(&job)), ..Default::default() })
            }
            Row::Request(row) => Kind::Request(row),
            Row::Journal(row) => Kind::Journal(row),
        }
    }
}

/// Builds the state, and writes the rows if it has anywhere to write them.
pub struct Loader<'a> {
    state: State,
    specs: SpecRuns,
    rows: Option<&'a Rows>,
    pending: Vec<Row>,
    pending_bytes: usize,
}

impl Loader<'_> {
    pub fn new(rows: Option<&Rows>) -> Loader<'_> {
        Loader { state: State::default(), specs: SpecRuns::default(), rows, pending: Vec::new(), pending_bytes: 0 }
    }

    pub fn take(&mut self, record: Kind) -> anyhow::Result<()> {
        if let Kind::Part(part) = record {
            let part = match part.kind {
                Some(part::Kind::Job(job)) => Part::Job(Arc::new(self.specs.decode(job)?)),
                kind => Wire::from_wire(pb::Part { kind })?,
            };
            self.state.restore(part);
            return Ok(());
        }
        self.pending_bytes += record.encoded_len();
        self.pending.push(match record {
            Kind::Blob(blob) => Row::Blob(blob),
            Kind::Row(pb::HistoryRow { index, job, .. }) => {
                Row::Job { index, job: Arc::new(self.specs.decode(job.context("a row has no job")?)?) }
            }
            Kind::Request(row) => Row::Request(row),
            Kind::Journal(row) => Row::Journal(row),
            Kind::Part(_) | Kind::Meta(_) | Kind::Backup(_) | Kind::End(_) => return Ok(()),
        });
        if self.pending_bytes >= PENDING_BYTES {
            self.write_pending();
        }
        Ok(())
    }

    fn write_pending(&mut self) {
        let pending = std::mem::take(&mut self.pending);
        self.pending_bytes = 0;
        if let Some(rows) = self.rows {
            rows.put(pending);
        }
    }

    pub fn finish(mut self) -> State {
        self.write_pending();
        self.state
    }
}
