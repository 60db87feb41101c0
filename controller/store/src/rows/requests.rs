//! The request keys that newer ones have pushed out of the state.

use anyhow::Context;
use rackem_proto::store as pb;
use rackem_state::{Digest, Request, Time};

use super::Rows;
use super::tables::{Direction, Keys, Table, Writer, last_number};
use crate::codec::Wire;

fn request_of(row: &pb::RequestRow) -> anyhow::Result<Request> {
    Request::from_wire(row.request.clone().context("a row has no request")?)
}

fn row_key(index: u64, key: &Digest) -> Vec<u8> {
    [&index.to_be_bytes()[..], &key.0].concat()
}

/// Keys arrive in no order, so each dirties a page of its own in this table. Short keys keep those pages few.
fn index_key(key: &Digest, index: u64) -> Vec<u8> {
    [&key.0[..8], &index.to_be_bytes()].concat()
}

pub fn put(writer: &mut Writer, row: &pb::RequestRow) -> anyhow::Result<()> {
    let key = request_of(row)?.id.key;
    writer.put_key(Table::RequestIndexes, &index_key(&key, row.index))?;
    writer.put(Table::Requests, &row_key(row.index, &key), row)
}

impl Rows {
    /// The latest request with this key, unless that has expired by `now`.
    pub fn request(&self, key: &Digest, now: Time) -> Option<Request> {
        let latest = self.read(|reader| {
            let keys = Keys::between(index_key(key, 0), index_key(key, u64::MAX));
            for candidate in reader.page(Table::RequestIndexes, &keys, Direction::Backward)? {
                if let Some(row) = reader.get(Table::Requests, &row_key(last_number(&candidate.key)?, key))? {
                    return request_of(&row).map(Some);
                }
            }
            Ok(None)
        });
        latest.filter(|request| !request.has_expired(now))
    }

    /// Those that left the state at this log index or later, in that order.
    pub(super) fn requests_from(&self, first: u64) -> impl Iterator<Item = pb::RequestRow> {
        self.range(Table::Requests, Keys::from(first.to_be_bytes())).map(|pair| self.decode(&pair))
    }

    /// Forgets those that have expired, and the oldest beyond the `most` that are kept.
    pub(crate) fn expire_requests(&self, now: Time, most: u64) {
        let mut excess = self.read(|reader| reader.count(Table::Requests)).saturating_sub(most);
        for page in self.pages(Table::Requests, Keys::ALL, Direction::Forward) {
            let mut doomed = Vec::new();
            for pair in &page {
                let row: pb::RequestRow = self.decode(pair);
                let request = self.must(request_of(&row));
                if excess > 0 || request.has_expired(now) {
                    excess = excess.saturating_sub(1);
                    doomed.push((row.index, request.id.key));
                }
            }
            if doomed.is_empty() {
                return;
            }
            self.change(|writer| {
                for (index, key) in doomed {
                    writer.remove(Table::Requests, &row_key(index, &key))?;
                    writer.remove(Table::RequestIndexes, &index_key(&key, index))?;
                }
                Ok(())
            });
        }
    }
}
