//! Keeps users from filling the store's disk, which would stop every controller.

use std::sync::Arc;
use std::time::Duration;

use rackem_state::command::Action;
use rackem_state::{Caller, Span, State};
use rackem_text::quantity::MIB;
use tonic::Status;

use crate::controller::Controller;
use rackem_store as store;

/// For the log, and for all that is never refused. A small disk keeps a tenth of itself.
const BASE_BYTES: u64 = 1 << 30;
const INTERVAL: Duration = Duration::from_secs(1);
/// History expires by the log's time, which stands still while nothing is logged.
const TIME_LAG: Span = Span::minutes(1);

/// All in bytes.
#[derive(Debug, Clone, Copy)]
struct Space {
    disk: u64,
    free: u64,
    reusable: u64,
    snapshot: u64,
    unfinished_jobs: u64,
}

impl Space {
    /// `None` if the file system does not say.
    fn of(controller: &Controller, state: &State) -> Option<Space> {
        let disk = rustix::fs::statvfs(&controller.store_folder).ok().filter(|disk| disk.f_blocks > 0)?;
        Some(Space {
            disk: disk.f_blocks.saturating_mul(disk.f_frsize),
            free: disk.f_bavail.saturating_mul(disk.f_frsize),
            reusable: controller.rows.reusable_bytes(),
            snapshot: store::snapshot_bytes(&controller.store_folder),
            unfinished_jobs: state.unfinished_bytes(),
        })
    }

    /// The next snapshot is written beside the last. Every unfinished job will be a row, which redb may round up to
    /// twice its size.
    fn reserve(&self) -> u64 {
        let base = BASE_BYTES.min(self.disk / 10);
        // Room inside the rows' file is an estimate, and of no use to the log.
        base - self.reusable.min(base / 2) + self.snapshot + 2 * self.unfinished_jobs
    }

    fn is_short(&self) -> bool {
        self.free < self.reserve()
    }
}

/// Refuses users' submissions and updates while the disk is down to its reserve.
pub fn admit(controller: &Controller, state: &State, caller: &Caller, action: &Action) -> Result<(), Status> {
    if caller.is_operator() || !matches!(action, Action::Submit(_) | Action::Update(_)) {
        return Ok(());
    }
    let Some(space) = Space::of(controller, state).filter(Space::is_short) else { return Ok(()) };
    Err(Status::resource_exhausted(format!(
        "the disk of controller {} has {} MiB free, under its reserve of {} MiB, so jobs cannot be submitted or \
         updated; an operator must make room there, or shorten `history`",
        controller.identity.name,
        space.free / MIB,
        space.reserve().div_ceil(MIB),
    )))
}

/// Expires the history while the disk is short. Snapshots do that otherwise, but with no submissions none is due.
pub async fn make_room(controller: Arc<Controller>) {
    loop {
        tokio::time::sleep(INTERVAL).await;
        let state = controller.state();
        if !Space::of(&controller, &state).is_some_and(|space| space.is_short()) {
            continue;
        }
        if let Ok(office) = controller.office()
            && office.clock.now().since(state.now()) > TIME_LAG
        {
            // The next round tries again.
            let _ = office.proposer.log_time().await;
        }
        let rows = controller.rows.clone();
        let _ = tokio::task::spawn_blocking(move || rows.make_room(&state)).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reserve_follows_the_disk_and_what_is_yet_to_be_written() {
        let large = Space { disk: 1 << 40, free: 0, reusable: 0, snapshot: 0, unfinished_jobs: 0 };
        let spaces = [
            large,
            Space { disk: 100 * MIB, ..large },
            Space { snapshot: 6 * MIB, unfinished_jobs: 10 * MIB, ..large },
            Space { reusable: 24 * MIB, ..large },
            Space { reusable: 1 << 39, ..large },
        ];
        assert_eq!(spaces.map(|space| space.reserve() / MIB), [1_024, 10, 1_050, 1_000, 512]);
    }
}
