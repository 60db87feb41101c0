//! Whether the node is fit for work: runs every check on its schedule or on demand, and keeps their board.
//!
//! A check posts before it returns, and the daemon reads the board for each report. So whatever waits
//! for a check and then tells the daemon something is reported with the check's findings or after them.

pub(crate) mod attempts;
pub mod board;
mod checks;
mod imex;
mod kernel_log;
mod latches;
pub(crate) mod notes;
pub(crate) mod occupancy;
pub mod settings;
mod xid;

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use rackem_proto::node as pb;
use tokio::sync::{Mutex, watch};
use tokio::time::{sleep, timeout};

use self::board::{Board, Condition, Finding, Source, Verdict};
use self::checks::Checker;
use self::imex::Imex;
use self::latches::Latches;
use crate::host::Host;
use crate::probe::{self, Prober};
use crate::settings::{Flags, Settings};
use rackem_supervisor::uptime_ms;

pub(crate) const IMEX_GRACE: &str = "imex grace";
pub(crate) const IMEX_LIST: &str = "imex list";
pub(crate) const IMEX_PEERS: &str = "imex peers";
/// Between reads of the kernel log while attempts run, and otherwise.
const LOG_INTERVALS: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(1)];
/// The first report waits this long for the checks. A slower one keeps work away until it has run.
const FIRST_PATIENCE: Duration = Duration::from_secs(2);
const SSH_INTERVAL: Duration = Duration::from_secs(30);

pub struct Health {
    pub board: watch::Sender<Board>,
    /// Whoever holds it may call the driver.
    pub(crate) prober: Arc<Mutex<Prober>>,
    checkers: Vec<Mutex<Checker>>,
    imex: Mutex<Imex>,
    /// As the leader has said, for as long as the node is attached to it.
    pub imex_domain: watch::Sender<Option<pb::ImexDomain>>,
    latches: std::sync::Mutex<Latches>,
    /// A node without GPUs has no use for the kernel log.
    has_gpus: AtomicBool,
    /// The driver is left alone, so its silence means nothing.
    is_paused: AtomicBool,
    /// Only the daemon writes files.
    is_daemon: AtomicBool,
}

impl Health {
    pub fn new(node: &str, settings: &Settings, this_boot: &Path) -> Health {
        let (mut board, checkers) = (Board::default(), checks::all(node, settings));
        checkers.iter().for_each(|checker| _ = board.post(checker.source, [checker.unknown()], 0));
        board.post(Source::Imex, settings.imex.check.then(imex::unknown), 0);
        Health {
            imex: Mutex::default(),
            imex_domain: watch::Sender::new(None),
            board: watch::Sender::new(board),
            prober: Arc::default(),
            checkers: checkers.into_iter().map(Mutex::new).collect(),
            latches: Latches::load(this_boot.join("latched")).into(),
            has_gpus: AtomicBool::new(false),
            is_paused: AtomicBool::new(false),
            is_daemon: AtomicBool::new(false),
        }
    }

    pub fn post(&self, source: Source, findings: impl IntoIterator<Item = Finding>) {
        self.board.send_if_modified(|board| board.post(source, findings, uptime_ms()));
    }
}

pub fn condition(host: &Host) -> Condition {
    host.health.board.borrow().condition(uptime_ms(), host.settings.health.settle_time.0)
}

/// Takes in the kernel log's new lines, and makes a change to the latches.
fn latch(host: &Host, change: impl FnOnce(&mut Latches)) {
    let (health, settings) = (&host.health, &host.settings);
    let mut latches = health.latches.lock().unwrap_or_else(PoisonError::into_inner);
    let read = if health.has_gpus.load(Relaxed) { latches.read_log(settings) } else { Ok(()) };
    // Many hosts let only root read it, and a daemon that is not root promises less in any case.
    let error = read.err().filter(|error| settings.enforces() || error.kind() != std::io::ErrorKind::PermissionDenied);
    let unread = |error| format!("cannot read the kernel log {}: {error}", settings.paths.kernel_log.display());
    health.post(Source::KernelLog, error.map(|error| Verdict::Fault.of("kernel log", unread(error))));
    if let Some(message) = latches.contained_error.take() {
        health.board.send_if_modified(|board| {
            // A daemon's first read is of the past.
            if board.is_ready {
                board.note_sign(message, uptime_ms());
            }
            false
        });
    }
    change(&mut latches);
    if health.is_daemon.load(Relaxed) {
        latches.save_changes();
    }
    health.post(Source::Latches, latches.findings(settings));
}

pub fn read_log(host: &Host) {
    latch(host, |_| {});
}

/// Returns after a look at the GPUs that began after the call. However many wait, one thread is in the driver.
async fn look_at_gpus(host: &Arc<Host>) {
    let (asked, own) = (Instant::now(), host.clone());
    let mut prober = host.health.prober.clone().lock_owned().await;
    if prober.began.is_some_and(|began| began >= asked) {
        return;
    }
    let looking = tokio::task::spawn_blocking(move || {
        let host = own;
        let probed = prober.probe(&host, host.health.is_daemon.load(Relaxed));
        host.health.has_gpus.fetch_or(probed.has_gpus, Relaxed);
        host.health.board.send_if_modified(|board| {
            let is_new = std::mem::replace(&mut board.inventory, probed.inventory) != board.inventory;
            board.gpus = probed.gpus;
            let has_changed = occupancy::review(board, &host.settings.health, uptime_ms());
            is_new
                | has_changed
                | board.post(Source::Driver, [], 0)
                | board.post(Source::Gpus, probed.findings, uptime_ms())
        });
    });
    if let Err(error) = looking.await {
        host.health.post(Source::Driver, [Verdict::Fault.of("driver", format_args!("the probe failed: {error}"))]);
    }
}

/// [`look_at_gpus`], for as long as a driver may take.
async fn check_gpus(host: &Arc<Host>) {
    let looked = timeout(host.settings.health.driver_timeout.into(), look_at_gpus(host)).await;
    if looked.is_err() && !host.health.is_paused.load(Relaxed) {
        host.health.has_gpus.store(true, Relaxed);
        host.health.post(Source::Driver, [Verdict::Unsettled.of("driver", "the GPU driver does not answer")]);
    }
}

/// Gives the time until it is due again.
async fn run_checker(host: &Host, checker: &Mutex<Checker>) -> Duration {
    let (mut checker, brisk) = (checker.lock().await, host.settings.health.interval);
    let finding = checker.run().await;
    // A node that is out of service should not wait long to be found well, or to be found worse.
    let is_out = finding.as_ref().is_some_and(|finding| finding.verdict != Verdict::Warning);
    host.health.post(checker.source, finding);
    if is_out { checker.interval.min(brisk).into() } else { checker.interval.into() }
}

/// Gives the time until it is due again.
async fn check_imex(host: &Host) -> Duration {
    let (health, settings) = (&host.health, &host.settings);
    let mut imex = health.imex.lock().await;
    if !settings.imex.check || !health.board.borrow().is_in_domain() {
        return settings.health.interval.into();
    }
    let findings = imex.check(host, health.is_daemon.load(Relaxed)).await;
    let is_out = findings.iter().any(|finding| finding.verdict != Verdict::Advice);
    health.board.send_if_modified(|board| {
        let is_new = std::mem::replace(&mut board.imex_address, imex.address.clone()) != imex.address;
        is_new | board.post(Source::Imex, findings, uptime_ms())
    });
    if is_out { settings.imex.interval.min(settings.health.interval).into() } else { settings.imex.interval.into() }
}

/// An upgrade or configuration management may undo `rackem ssh enable` at any time. Never returns.
async fn watch_ssh(host: &Host) {
    loop {
        let folder = host.folder.clone();
        let checked = tokio::task::spawn_blocking(move || crate::ssh::setup::check_not_broken(&folder)).await;
        let advice = |error: anyhow::Error| Verdict::Advice.of("ssh", error.context("ssh's confinement is broken"));
        host.health.post(Source::Ssh, checked.ok().and_then(Result::err).map(advice));
        sleep(SSH_INTERVAL).await;
    }
}

/// Runs the checks that can be fatal whenever the leader wants a second opinion on another node. Never returns.
pub async fn recheck(host: Arc<Host>, mut requests: watch::Receiver<u64>) {
    while requests.changed().await.is_ok() {
        let request = *requests.borrow_and_update();
        let run = async |checker: &Mutex<Checker>| {
            if checker.lock().await.can_be_fatal() {
                run_checker(&host, checker).await;
            }
        };
        join_all(host.health.checkers.iter().map(run)).await;
        host.health.board.send_modify(|board| board.rechecked = request);
    }
}

pub async fn check_all(host: &Arc<Host>) {
    check_gpus(host).await;
    tokio::join!(check_imex(host), join_all(host.health.checkers.iter().map(|checker| run_checker(host, checker))));
    read_log(host);
}

/// [`check_all`], and whether the GPUs that no job has are in use, which the daemon asks only at a launch.
async fn check_once(host: &Arc<Host>) {
    // Jobs may end or start meanwhile.
    let mut given = occupancy::given_to_attempts(host);
    check_all(host).await;
    given.extend(occupancy::given_to_attempts(host));
    host.health.board.send_modify(|board| {
        board.occupied = board.gpus.keys().filter(|uuid| !given.contains(*uuid)).cloned().collect();
        occupancy::review(board, &host.settings.health, uptime_ms());
    });
}

/// [`check_once`], less what changes the host. Gives whether the node has GPUs.
pub async fn look(host: &Arc<Host>) -> bool {
    host.health.prober.lock().await.only_look();
    check_once(host).await;
    host.health.has_gpus.load(Relaxed)
}

/// Runs `work` with no check running and NVML closed, since a GPU that is open cannot be reset.
pub async fn without_checks<T>(host: &Arc<Host>, work: impl Future<Output = T>) -> T {
    let _imex = host.health.imex.lock().await;
    let _checkers = join_all(host.health.checkers.iter().map(Mutex::lock)).await;
    let close = async {
        let (prober, host) = (host.health.prober.clone().lock_owned().await, host.clone());
        let closing = tokio::task::spawn_blocking(move || {
            host.gpus.close();
            prober
        });
        closing.await
    };
    // A driver that does not answer is what the work is for.
    let prober = timeout(host.settings.health.driver_timeout.into(), close).await;
    host.health.is_paused.store(prober.is_ok(), Relaxed);
    let done = work.await;
    host.health.is_paused.store(false, Relaxed);
    done
}

/// Forgets past events. With `vouched`, also that the node once had more GPUs.
pub async fn forgive(host: &Host, vouched: bool) {
    latch(host, Latches::forgive);
    if vouched && let Ok(mut prober) = timeout(FIRST_PATIENCE, host.health.prober.lock()).await {
        prober.forget_count(host);
    }
}

pub(crate) fn forget_occupancy(host: &Host) {
    host.health.board.send_modify(|board| board.occupied.clear());
    host.health.post(Source::Occupied, []);
}

/// Checks for ever.
pub async fn watch(host: Arc<Host>, is_running: watch::Receiver<bool>) {
    let (host, health) = (&host, &host.health);
    health.is_daemon.store(true, Relaxed);
    health.board.send_modify(|board| board.inventory = probe::plain(host));
    check_gpus(host).await;
    read_log(host);
    let gpus = async {
        loop {
            sleep(host.settings.health.interval.into()).await;
            check_gpus(host).await;
        }
    };
    let log = async {
        loop {
            let idle = !*is_running.borrow();
            sleep(LOG_INTERVALS[usize::from(idle)]).await;
            read_log(host);
        }
    };
    let checkers = join_all(health.checkers.iter().map(async |checker| {
        loop {
            sleep(run_checker(host, checker).await).await;
        }
    }));
    let imex = async {
        let (mut domain, pause) = (health.imex_domain.subscribe(), Duration::from(host.settings.imex.interval) / 10);
        loop {
            let interval = check_imex(host).await;
            if timeout(interval, domain.changed()).await.is_ok() {
                // A rack's trays often change together.
                sleep(pause).await;
                domain.mark_unchanged();
            }
        }
    };
    // Each checker holds its lock from the moment that it is first polled until it has posted.
    let open = async {
        let own = join_all(health.checkers.iter().map(async |one| drop(one.lock().await)));
        let _ = timeout(FIRST_PATIENCE, async { tokio::join!(own, async { drop(health.imex.lock().await) }) }).await;
        health.board.send_modify(|board| board.is_ready = true);
    };
    tokio::join!(biased; checkers, imex, gpus, log, open, watch_ssh(host));
}

/// Checks everything once, as the daemon in `folder` would, and changes no file there. Gives the node's name too.
pub fn inspect(
    folder: &Path,
    flags: Flags,
    choose: probe::ChooseDriver,
) -> anyhow::Result<(String, pb::Inventory, Condition)> {
    let mut host = Host::open(folder, choose)?;
    host.settings.add(flags)?;
    let host = Arc::new(host);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(check_once(&host));
    runtime.shutdown_background();
    let condition = condition(&host);
    let inventory = host.health.board.borrow().whole_inventory(&condition);
    Ok((host.name.clone(), inventory, condition))
}
