//! When to take a snapshot, and how much of the log to keep behind it.
//!
//! The log is in memory until it is purged, and openraft counts only entries, whose sizes differ a thousandfold.

use std::sync::Arc;
use std::time::Duration;

use openraft::Instant;
use openraft::async_runtime::WatchReceiver;

use crate::controller::Controller;
use rackem_store::raft::Metrics;
use rackem_store::{self as store, Reader};

const INTERVAL: Duration = Duration::from_millis(100);
/// A snapshot is due once the log and the rows have grown by the size of the last one, within these bounds. So neither
/// memory nor a restart's work is out of proportion to the state.
const MIN_GROWTH_BYTES: u64 = 4 << 20;
const MAX_GROWTH_BYTES: u64 = 64 << 20;
/// Submissions wait while the log since the last snapshot is twice what makes one due, and more than this. Less can
/// arrive in the time that the smallest snapshot takes.
const MIN_OVERDUE_BYTES: u64 = 32 << 20;
/// The log that is kept behind a snapshot, for a follower that is a moment behind, is at most this fraction of the
/// entries and of the bytes that make one due.
const KEPT_ONE_IN: u64 = 10;
/// The most log that a leader keeps for a follower that is catching up.
const CATCH_UP_BYTES: u64 = 128 << 20;
/// Nothing is kept for a follower that has not answered a heartbeat for this long.
const SILENCE: Duration = Duration::from_secs(5);

fn due_bytes(snapshot_bytes: u64) -> u64 {
    snapshot_bytes.clamp(MIN_GROWTH_BYTES, MAX_GROWTH_BYTES)
}

fn overdue_bytes(snapshot_bytes: u64) -> u64 {
    (2 * due_bytes(snapshot_bytes)).max(MIN_OVERDUE_BYTES)
}

/// Whether the log has outrun the snapshots, so that submissions must wait for the next.
pub fn is_overdue(controller: &Controller) -> bool {
    let after_snapshot = controller.raft.metrics().borrow_watched().snapshot.map_or(0, |id| id.index + 1);
    let logged = controller.log.bytes_of(after_snapshot..u64::MAX);
    logged > MIN_OVERDUE_BYTES && logged > overdue_bytes(store::snapshot_bytes(&controller.store_folder))
}

pub async fn run(controller: Arc<Controller>, snapshot_every: u64) {
    let (raft, log) = (&controller.raft, &controller.log);
    loop {
        tokio::time::sleep(INTERVAL).await;
        let metrics = controller.metrics();
        let growth = due_bytes(store::snapshot_bytes(&controller.store_folder));
        let after_snapshot = metrics.snapshot.map_or(0, |id| id.index + 1);
        let after_applied = metrics.last_applied.map_or(0, |id| id.index + 1);
        let grown = log.bytes_of(after_snapshot..after_applied) + controller.rows.new_bytes();
        // Both calls fail only once Raft has stopped, which ends the controller.
        if grown >= growth && after_applied > after_snapshot {
            let _ = raft.trigger().snapshot().await;
        }

        let by_entries = after_snapshot.saturating_sub(snapshot_every / KEPT_ONE_IN);
        let usual = by_entries.max(log.start_within(growth / KEPT_ONE_IN, after_snapshot));
        let affordable = log.start_within(CATCH_UP_BYTES, u64::MAX);
        let first_kept = first_kept(usual, affordable, needs(&controller, &metrics));
        controller.peers.replicate_from(first_kept.min(affordable));
        if first_kept > metrics.purged.map_or(0, |id| id.index + 1) {
            let _ = raft.trigger().purge_log(first_kept - 1).await;
        }
    }
}

/// The next entry for each follower that is catching up from a snapshot. If that were purged while the snapshot is on
/// its way, the follower would need another, and under load yet another. openraft keeps what the others need.
fn needs(controller: &Controller, metrics: &Metrics) -> Vec<u64> {
    let mut needs = Vec::new();
    for (id, snapshot) in controller.peers.catching_up() {
        let matched = metrics.replication.as_ref().and_then(|all| *all.get(&id)?);
        let heard = metrics.heartbeat.as_ref().and_then(|all| *all.get(&id)?);
        if matched >= metrics.snapshot {
            controller.peers.note_caught_up(id, snapshot);
        } else if heard.is_some_and(|at| at.elapsed() < SILENCE) {
            needs.push(matched.map_or(0, |id| id.index).max(snapshot) + 1);
        }
    }
    needs
}

fn first_kept(usual: u64, affordable: u64, needs: Vec<u64>) -> u64 {
    needs.into_iter().filter(|need| *need >= affordable).fold(usual, u64::min)
}

/// Makes a follower that applies entries more slowly than it takes them wait, so that they do not pile up in it.
pub async fn await_room(log: &Reader, mut states: tokio::sync::watch::Receiver<Arc<rackem_state::State>>) {
    let has_room = |state: &Arc<rackem_state::State>| {
        log.bytes_of(state.index() + 1..log.committed_below()) <= MAX_GROWTH_BYTES / 4
    };
    let _ = states.wait_for(has_room).await;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshot_is_due_well_before_submissions_wait_for_it() {
        let limits = [0, 20, 4_000].map(|mib: u64| (due_bytes(mib << 20) >> 20, overdue_bytes(mib << 20) >> 20));
        assert_eq!(limits, [(4, 32), (20, 40), (64, 128)]);
    }

    #[test]
    fn the_log_is_kept_for_a_follower_only_as_far_back_as_is_affordable() {
        assert_eq!(first_kept(900, 100, vec![]), 900);
        assert_eq!(first_kept(900, 100, vec![950, 400, 99]), 400);
        assert_eq!(first_kept(900, 500, vec![400]), 900);
    }
}
