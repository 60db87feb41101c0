//! What topology discovery keeps in the state: its records, and the blocks and switches that it has drawn.

use std::sync::Arc;

use rackem_topology::{Topologies, Tree};
use serde::{Serialize, Serializer};

use crate::{Digest, State};

/// Bytes that only discovery reads, so their format can change without a new feature level.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Record {
    pub key: String,
    #[serde(serialize_with = "as_digest")]
    pub bytes: Arc<[u8]>,
}

fn as_digest<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    Digest::of(bytes).serialize(serializer)
}

impl State {
    pub fn records(&self) -> impl Iterator<Item = &Record> {
        self.records.values()
    }

    /// It counts while no topologies are applied. A node that it leaves out is in the block that it reports.
    pub fn discovered(&self) -> &Arc<Topologies> {
        &self.header.discovered
    }

    /// The tree that says which blocks are near each other.
    pub fn tree(&self) -> Option<&Tree> {
        if self.topologies().list.is_empty() { self.discovered().tree() } else { self.topologies().tree() }
    }

    /// Whether the configuration and the topologies are those of `earlier`.
    pub fn is_arranged_like(&self, earlier: &State) -> bool {
        (self.config(), self.topologies(), self.discovered())
            == (earlier.config(), earlier.topologies(), earlier.discovered())
    }
}
