//! Jobs' environments, once for each content hash.

use std::sync::{Arc, MutexGuard, Weak};

use bytes::Bytes;
use rackem_proto::store as pb;
use rackem_state::{Digest, State};

use super::Rows;
use super::tables::{Direction, Keys, Pair, Table, Writer};
use crate::{ROWS, diagnosis};

pub fn put(writer: &mut Writer, blob: &pb::Blob) -> anyhow::Result<()> {
    writer.put(Table::BlobIndexes, &blob.hash, &blob.index)?;
    writer.put(Table::Blobs, &blob.hash, blob)
}

impl Rows {
    pub fn blob(&self, hash: &Digest) -> Option<Bytes> {
        self.get::<pb::Blob>(Table::Blobs, &hash.0).map(|blob| blob.data)
    }

    fn hash_of(&self, pair: &Pair) -> Digest {
        Digest(self.must(pair.key[..].try_into().map_err(Into::into)))
    }

    /// Those that were stored at this log index or later, or at an unknown one.
    pub(super) fn blobs_from(&self, first: u64) -> impl Iterator<Item = pb::Blob> {
        let is_new = move |pair: &Pair| {
            let index: u64 = self.decode(pair);
            index == 0 || index >= first
        };
        self.range(Table::BlobIndexes, Keys::ALL).filter(is_new).filter_map(|pair| self.get(Table::Blobs, &pair.key))
    }

    fn readers(&self) -> MutexGuard<'_, Vec<Weak<State>>> {
        self.0.readers.lock().expect("a panic stops the process")
    }

    /// Keeps the state's blobs until the last reference to it is dropped.
    pub(crate) fn keep_blobs_of(&self, state: &Arc<State>) {
        let mut readers = self.readers();
        readers.retain(|state| state.strong_count() > 0);
        readers.push(Arc::downgrade(state));
    }

    /// Drops the blobs that neither this snapshot's state, nor a later one, nor any reader's uses.
    pub(crate) fn sweep_blobs(&self, snapshot: &State) {
        let readers = Vec::from_iter(self.readers().iter().filter_map(Weak::upgrade));
        let is_used = |hash: &Digest| snapshot.uses_blob(hash) || readers.iter().any(|state| state.uses_blob(hash));
        for page in self.pages(Table::BlobIndexes, Keys::ALL, Direction::Forward) {
            let unused = Vec::from_iter(page.iter().map(|pair| self.hash_of(pair)).filter(|hash| !is_used(hash)));
            if unused.is_empty() {
                continue;
            }
            self.change(|writer| {
                for Digest(hash) in &unused {
                    // A later job that needs it stores it again, at its own index.
                    if writer.get::<u64>(Table::BlobIndexes, hash)? <= Some(snapshot.index()) {
                        writer.remove(Table::BlobIndexes, hash)?;
                        writer.remove(Table::Blobs, hash)?;
                    }
                }
                Ok(())
            });
        }
    }

    /// For a blob that the state uses and that is not here.
    pub fn report_missing(&self, hash: &Digest) -> ! {
        crate::fatal(diagnosis(&self.0.folder, &anyhow::anyhow!("{ROWS}: the environment {hash} is missing")))
    }
}
