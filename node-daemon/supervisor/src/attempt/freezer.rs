//! Freezes an attempt's processes while its permit has lapsed.
//!
//! It has a thread of its own, so that a supervisor that waits on a disk does not let them run on.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rackem_proto::node::{Cgroups, Renewal};
use rustix::process::{Pid, Signal};

use crate::permit::Permit;
use crate::processes;
use crate::sandbox::cgroup;
use crate::uptime_ms;

/// The wait does not count a suspend, as the permit does. And without a cgroup, someone may continue a process.
const LONGEST_WAIT_MS: u64 = 1_000;

#[derive(Clone)]
pub struct Freezer {
    shared: Arc<Shared>,
}

struct Shared {
    state: Mutex<State>,
    renewed: Condvar,
}

pub struct State {
    permit: Permit,
    /// Without them, SIGSTOP stands in.
    cgroups: Option<Cgroups>,
    /// The supervisor waits for its answers, so it is never stopped.
    spawner: Option<Pid>,
    is_frozen: bool,
}

impl State {
    pub fn is_permitted(&self) -> bool {
        self.permit.left_ms(uptime_ms()) > 0
    }

    fn set_frozen(&mut self, is_frozen: bool) {
        if std::mem::replace(&mut self.is_frozen, is_frozen) == is_frozen && !is_frozen {
            return;
        }
        let of_tasks = || {
            let mut all = processes::descendants();
            all.retain(|pid| Pid::from_raw(*pid) != self.spawner);
            all
        };
        match &self.cgroups {
            Some(cgroups) => cgroup::freeze(cgroups, is_frozen),
            None if is_frozen => drop(processes::suspend(of_tasks)),
            None => processes::signal(&Vec::from_iter(of_tasks().into_iter().rev()), Signal::CONT),
        }
    }
}

impl Freezer {
    pub fn new(permit: Permit, cgroups: Option<Cgroups>) -> Freezer {
        let state = Mutex::new(State { permit, cgroups, spawner: None, is_frozen: false });
        Freezer { shared: Arc::new(Shared { state, renewed: Condvar::new() }) }
    }

    /// Begins to watch the permit, for as long as the process lives.
    pub fn start(&self, spawner: Option<Pid>) -> std::io::Result<()> {
        self.hold().spawner = spawner;
        let shared = self.shared.clone();
        let watch = move || {
            let mut state = shared.state.lock().unwrap_or_else(PoisonError::into_inner);
            loop {
                let left_ms = state.permit.left_ms(uptime_ms());
                state.set_frozen(left_ms == 0);
                let wait_ms = if left_ms == 0 { LONGEST_WAIT_MS } else { left_ms.min(LONGEST_WAIT_MS) };
                let woken = shared.renewed.wait_timeout(state, Duration::from_millis(wait_ms));
                state = woken.unwrap_or_else(PoisonError::into_inner).0;
            }
        };
        std::thread::Builder::new().name("freezer".into()).spawn(watch).map(drop)
    }

    pub fn renew(&self, renewal: Renewal) {
        let mut state = self.hold();
        state.permit.renew(renewal);
        if state.is_frozen && state.is_permitted() {
            state.set_frozen(false);
            self.shared.renewed.notify_one();
        }
    }

    /// Nothing is frozen or thawed while this is held, so it must not be held for long.
    pub fn hold(&self) -> MutexGuard<'_, State> {
        self.shared.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
