//! openraft's types and settings.

pub mod belonging;
pub mod compaction;
mod network;
mod peers;
mod service;

use std::fmt;

use bytes::Bytes;
pub use network::Network;
use openraft::SnapshotPolicy;
pub use peers::Peers;
use rackem_state::{Refusal, Reply};
pub use service::{PeerService, describe, unix_ms};

openraft::declare_raft_types!(pub Types: D = Proposal, R = Vec<Result<Reply, Refusal>>, Node = Member);

pub type Raft = openraft::Raft<Types, crate::store::Machine>;
pub type Metrics = openraft::RaftMetrics<Types>;
pub type LeaderId = openraft::impls::leader_id_adv::LeaderId<u64, u64>;
pub type LogId = openraft::LogId<LeaderId>;
pub type Vote = openraft::Vote<LeaderId>;
pub type Entry = <Types as openraft::RaftTypeConfig>::Entry;
pub type Membership = openraft::Membership<u64, Member>;
pub type StoredMembership = openraft::StoredMembership<LeaderId, Membership>;
pub type SnapshotMeta = openraft::SnapshotMeta<LeaderId, Membership>;
pub type Snapshot = openraft::Snapshot<LeaderId, Membership, crate::store::SnapshotData>;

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

pub fn config(snapshot_every: u64) -> anyhow::Result<openraft::Config> {
    let config = openraft::Config {
        // A follower waits out the lease (the maximum) and then a random timeout: failover takes about half a second.
        heartbeat_interval: 50,
        election_timeout_min: 150,
        election_timeout_max: 250,
        // A controller that was cut off must not depose a healthy leader on its return.
        enable_pre_vote: Some(true),
        // A leader that restarts may have lost the end of its log. It returns as a follower, and disturbs no successor.
        enable_leader_restore: Some(false),
        // Lets the others elect past a leader that can send but not receive.
        quorum_loss_probe_interval: Some(1_000),
        backoff: Some("50ms 100ms 200ms ...500ms".into()),
        snapshot_policy: SnapshotPolicy::LogsSinceLast(snapshot_every),
        // `compaction` orders every purge.
        max_in_snapshot_log_to_keep: u64::MAX,
        ..openraft::Config::default()
    };
    Ok(config.validate()?)
}
