//! Who is calling this leader for which step or session.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};

use rackem_state::{AttemptId, JobId};
use tokio_util::sync::CancellationToken;
use tonic::Status;

/// Running, waiting, or waiting for their callers to come back.
const STEPS: usize = 100_000;

/// How a session's command shows that it is there.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Presence {
    /// It reads or watches the job.
    Waiting,
    /// It has called for the step that ends the job.
    Holding,
}

/// The caller is present until this is dropped.
#[derive(Clone, Default)]
pub struct Present(Arc<()>);

#[derive(Default)]
pub struct Callers {
    /// Each step's latest call. A new one ends the last, and so keeps it from giving the step up.
    steps: Mutex<BTreeMap<(AttemptId, String), CancellationToken>>,
    sessions: Mutex<BTreeMap<(JobId, Presence), Present>>,
}

impl Callers {
    pub(super) fn check_room(&self) -> Result<(), Status> {
        match self.steps().len() < STEPS {
            true => Ok(()),
            false => Err(Status::unavailable(format!("the leader is at its limit of {STEPS} steps"))),
        }
    }

    pub(super) fn steps(&self) -> MutexGuard<'_, BTreeMap<(AttemptId, String), CancellationToken>> {
        self.steps.lock().expect("a panic stops the process")
    }

    fn sessions(&self) -> MutexGuard<'_, BTreeMap<(JobId, Presence), Present>> {
        self.sessions.lock().expect("a panic stops the process")
    }

    pub fn attend(&self, session: JobId, how: Presence) -> Present {
        self.sessions().entry((session, how)).or_default().clone()
    }

    /// All who have been present at some moment since the last time that this was called.
    pub(super) fn take_attendance(&self) -> BTreeSet<(JobId, Presence)> {
        let mut sessions = self.sessions();
        let attended = sessions.keys().copied().collect();
        sessions.retain(|_, present| Arc::strong_count(&present.0) > 1);
        attended
    }
}
