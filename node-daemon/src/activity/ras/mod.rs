//! Asks NCCL's RAS, its reliability subsystem, which of a job's ranks are behind or dead.
//!
//! Every NCCL process listens on the launch's own loopback address, and any one answers for the whole job. An answer
//! costs the job a round among all of its processes, so few nodes ask. The others only say which processes are theirs.

mod client;
mod json;
mod sockets;
mod standstill;
mod status;
mod text;

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rackem_proto::node as pb;
use rackem_supervisor::folder::AttemptFolder;
use rustix::time::{ClockId, clock_gettime};
use tokio::sync::watch;
use tokio::task::spawn_blocking;

use self::sockets::Listeners;
use self::standstill::Standstill;
use crate::processes;

/// Between looks at who listens. A process that dies before it is seen can be placed only by its peers' address.
const SLOWEST_LOOK: Duration = Duration::from_secs(30);
/// The work takes this share of a core at most, whatever the job answers.
const DUTY: u32 = 200;
/// Two, since the first node's processes may be the ones that are dead.
const ASKING_NODES: u32 = 2;
const MAX_ADDRESSES: usize = 16;
const MAX_PIDS: usize = 64;

/// Posts what it finds, until it is dropped.
pub async fn watch(plan: pb::Plan, folder: AttemptFolder, timeout: Duration, found: watch::Sender<pb::Ras>) {
    let Some(mut watcher) = Watcher::new(&plan, folder, timeout) else { return };
    // It has the job's whole environment.
    drop(plan);
    let interval = (timeout / 4).min(SLOWEST_LOOK);
    let mut pause = interval;
    loop {
        tokio::time::sleep(pause).await;
        let look = move || {
            let before = thread_time();
            watcher.look();
            (watcher, thread_time().saturating_sub(before))
        };
        let Ok((looked, cost)) = spawn_blocking(look).await else { break };
        watcher = looked;
        pause = interval.max(cost * DUTY);
        found.send_replace(watcher.report());
    }
    found.send_replace(pb::Ras::default());
}

fn thread_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

struct Watcher {
    /// The daemon's own choice. One that the job has set in its place is never dialled.
    address: SocketAddr,
    folder: AttemptFolder,
    cgroups: Option<pb::Cgroups>,
    timeout: Duration,
    /// `None` on a node that does not ask.
    next_question: Option<Instant>,
    listeners: Listeners,
    /// Those of all the launch's NCCL processes so far, since it is the dead ones that must be placed.
    addresses: BTreeSet<String>,
    pids: Vec<u32>,
    living_pids: Vec<u32>,
    standstill: Standstill,
}

impl Watcher {
    fn new(plan: &pb::Plan, folder: AttemptFolder, timeout: Duration) -> Option<Watcher> {
        let launch = plan.launch.as_ref().filter(|launch| !launch.gpus.is_empty())?;
        // A segment that restarts by itself has communicators of its own.
        let asks = launch.node_rank < ASKING_NODES || (launch.finds_segment_port && !launch.is_elastic);
        Some(Watcher {
            address: plan.ras_address.as_ref()?.parse().ok()?,
            folder,
            cgroups: plan.sandbox.as_ref().and_then(|sandbox| sandbox.cgroups.clone()),
            timeout,
            next_question: asks.then(Instant::now),
            listeners: Listeners::default(),
            addresses: BTreeSet::new(),
            pids: Vec::new(),
            living_pids: Vec::new(),
            standstill: Standstill::default(),
        })
    }

    fn look(&mut self) {
        self.listeners.update(self.address, || processes::of_launch(&self.folder, self.cgroups.as_ref()));
        let Some(servers) = self.listeners.servers() else {
            self.standstill = Standstill::default();
            self.living_pids.clear();
            return;
        };
        let room = MAX_ADDRESSES.saturating_sub(self.addresses.len());
        let addresses = servers.addresses.iter().map(ToString::to_string);
        let new = Vec::from_iter(addresses.filter(|address| !self.addresses.contains(address)).take(room));
        self.addresses.extend(new);
        self.living_pids = servers.pids.iter().take(MAX_PIDS).map(|pid| pid.unsigned_abs()).collect();
        self.pids.retain(|pid| !self.living_pids.contains(pid));
        self.pids.extend(&self.living_pids);
        self.pids.drain(..self.pids.len().saturating_sub(MAX_PIDS));

        let asked_at = Instant::now();
        if self.next_question.is_none_or(|due| asked_at < due) {
            return;
        }
        self.next_question = Some(asked_at + self.timeout / 4);
        match client::ask(self.address, &servers.pids) {
            Ok(status) => self.standstill.answered(&status, asked_at..Instant::now(), self.timeout),
            Err(error) => {
                tracing::debug!(folder = %self.folder.0.display(), %error, "no answer from NCCL's RAS");
                self.standstill.unanswered();
            }
        }
    }

    fn report(&self) -> pb::Ras {
        pb::Ras {
            addresses: self.addresses.iter().cloned().collect(),
            pids: self.pids.clone(),
            living_pids: self.living_pids.clone(),
            standstill: self.standstill.verdict().cloned(),
        }
    }
}
