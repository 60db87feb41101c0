//! openraft's types, as the log and the snapshots hold them.

use std::fmt;

use bytes::Bytes;
use rackem_state::{Refusal, Reply};

pub const MAX_CONTROLLERS: usize = 9;

openraft::declare_raft_types!(pub Types: D = Proposal, R = Vec<Result<Reply, Refusal>>, Node = Member);

pub type Raft = openraft::Raft<Types, crate::Machine>;
pub type Metrics = openraft::RaftMetrics<Types>;
pub type LeaderId = openraft::impls::leader_id_adv::LeaderId<u64, u64>;
pub type LogId = openraft::LogId<LeaderId>;
pub type Vote = openraft::Vote<LeaderId>;
pub type Entry = <Types as openraft::RaftTypeConfig>::Entry;
pub type Membership = openraft::Membership<u64, Member>;
pub type StoredMembership = openraft::StoredMembership<LeaderId, Membership>;
pub type SnapshotMeta = openraft::SnapshotMeta<LeaderId, Membership>;
pub type Snapshot = openraft::Snapshot<LeaderId, Membership, crate::SnapshotData>;

/// An encoded batch of commands. Replicas pass it on and store it byte for byte.
#[derive(Clone, PartialEq, Eq)]
pub struct Proposal(pub Bytes);

// A proposal holds users' environments, which must not reach a log line.
impl fmt::Debug for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.0.len())
    }
}

impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Member {
    pub name: String,
    pub peer_address: String,
    pub api_address: String,
}
