//! Raft's settings, its port, and what keeps its log short.
//!
//! Raft has its own port and threads, so that nodes that reconnect cannot cause an election. Entries are applied on another
//! thread, so that a wait for the disk holds up no heartbeat. No promise rests on the leader's lease.

pub mod belonging;
pub mod compaction;
mod service;
pub mod state_hash;
pub mod succession;

use openraft::SnapshotPolicy;
pub use service::{PeerService, describe};

pub fn config(snapshot_every: u64) -> anyhow::Result<openraft::Config> {
    let config = openraft::Config {
        // A follower waits out the lease (the maximum) and then a random timeout: a hung leader is replaced in half a second.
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
