//! The daemon's side of one attempt: start its supervisor, follow it, and clean up if it dies.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use rackem_disk::{Survive, record};
use rackem_proto::node::failure::Kind;
use rackem_proto::node::{self as pb, wanted};
use rustix::process::Signal;
use tokio::net::UnixStream;
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use crate::activity;
use crate::daemon::Event;
use crate::health::{self, attempts as vetting};
use crate::hooks;
use crate::host::{Holding, Host};
use crate::portion::Portion;
use crate::reconciler::Goal;
use crate::sandbox::{self, Parents};
use crate::{temporary, usage};
use rackem_supervisor::Id;
use rackem_supervisor::countdown::Notice;
use rackem_supervisor::failure;
use rackem_supervisor::first_step;
use rackem_supervisor::folder::{self, AttemptFolder};
use rackem_supervisor::frames;
use rackem_supervisor::processes;
use rackem_supervisor::sandbox::cgroup;
use rackem_supervisor::{gang, marks, ras};

/// For a stop that nobody can wait for: the host or a local cluster is going away.
const HURRIED_GRACE_MS: u64 = 1_000;
const HURRIED_PATIENCE: Duration = Duration::from_secs(5);
const SUPERVISOR_PATIENCE: Duration = Duration::from_secs(10);
/// How the tasks ended is reported apart from `gone` only if what comes between takes longer than this.
const MOMENT: Duration = Duration::from_millis(50);

pub enum Start {
    Prepare(Box<pb::Launch>),
    /// Follow the supervisor that there is, and start none.
    Adopt,
}

/// What the daemon passes down to a supervisor.
#[derive(Debug, Clone)]
pub struct Orders {
    pub goal: Goal,
    /// Renews the fence.
    pub confirmed_ms: u64,
    /// Renews the permit.
    pub renewal: Option<pb::Renewal>,
    /// Follows the time limit.
    pub warn_after_ms: Option<u64>,
    /// Why it is stopped, for a batch script's output.
    pub announcement: String,
    /// Goes down with the order to run.
    pub segment_port: u32,
    /// The latest, if the job's nodes can change.
    pub membership: Option<Arc<pb::Membership>>,
    /// While it is flagged as stalled. This one is for the daemon's own hook.
    pub stalled_since_ms: Option<u64>,
}

impl Orders {
    pub fn plain(goal: Goal) -> Orders {
        Orders {
            goal,
            confirmed_ms: 0,
            renewal: None,
            warn_after_ms: None,
            announcement: String::new(),
            segment_port: 0,
            membership: None,
            stalled_since_ms: None,
        }
    }
}

/// One attempt, as the daemon hands it to its executor.
pub struct Assignment {
    pub host: Arc<Host>,
    pub cluster_id: String,
    pub id: Id,
    pub start: Start,
    pub goals: watch::Receiver<Orders>,
    pub events: mpsc::Sender<Event>,
}

/// Tells the daemon of an attempt's progress.
struct Reporter {
    host: Arc<Host>,
    id: Id,
    events: mpsc::Sender<Event>,
    known: pb::Progress,
    /// Why the node could not prepare, which outranks whatever the supervisor says.
    refusal: Option<pb::Failure>,
}

impl Reporter {
    async fn tell(&self, gone: bool) {
        let mut progress = pb::Progress { gone, killed: self.known.killed || self.known.gone, ..self.known.clone() };
        if self.refusal.is_some() {
            (progress.failure, progress.prepared) = (self.refusal.clone(), false);
        }
        // The Xid that explains a crash goes in the same report.
        if progress.failure.is_some() {
            health::read_log(&self.host);
        }
        let _ = self.events.send(Event::Progress(self.id, progress)).await;
    }

    /// Runs `work`, and says what is known already if that takes a while.
    async fn during<T>(&self, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        if let Ok(done) = tokio::time::timeout(MOMENT, &mut work).await {
            return done;
        }
        self.tell(false).await;
        work.await
    }
}

/// Reports the attempt's progress until it is gone.
pub(crate) async fn attend(Assignment { host, cluster_id, id, start, mut goals, events }: Assignment) {
    let (folder, began_ms) = (host.attempt(id), rackem_supervisor::uptime_ms());
    if let Some(launch) = enlist(&host, id, &start).filter(|launch| launch.stall_timeout_ms > 0) {
        if host.settings.stall.is_some() {
            tokio::spawn(hooks::stall::serve(host.clone(), launch.clone(), goals.clone(), events.clone()));
        }
        tokio::spawn(activity::watch(host.clone(), launch, goals.clone(), events.clone()));
    }
    tokio::spawn(crate::output::last_lines::sample(host.clone(), id));
    let mut reporter = Reporter { host: host.clone(), id, events, known: Default::default(), refusal: None };
    if let Start::Prepare(launch) = start
        && let Err(error) = prepare(&host, &cluster_id, *launch, &goals).await
    {
        reporter.refusal = Some(failure(Kind::Node, None, error));
        reporter.known.failure = reporter.refusal.clone();
    }
    let (sweeping, stops) = (Notify::new(), goals.clone());
    let killed = async {
        tokio::select! {
            () = grace_ends(stops) => {}
            () = sweeping.notified() => {}
        }
    };
    let until_gone = async {
        while !reporter.known.gone {
            match folder.connect() {
                Ok(Some(socket)) => {
                    let backstop = kill_if_overdue(&folder, goals.clone());
                    tokio::select! {
                        () = follow(socket, &mut goals, &mut reporter) => {}
                        () = backstop => {}
                    }
                }
                Ok(None) => {
                    sweeping.notify_one();
                    let by_name = Parents::find(&host.settings).ok().filter(|_| host.settings.enforces());
                    let cgroups = by_name.map(|parents| parents.child(&cgroup::name(&cluster_id, &host.name, id)));
                    reporter.known = last_word(&folder, std::mem::take(&mut reporter.known));
                    // The sweep kills before it first waits, and so before this is told.
                    reporter.known.killed = true;
                    let marks = marks(&cluster_id, &host.name, id);
                    reporter.known = reporter.during(sweep(&folder, reporter.known.clone(), cgroups, &marks)).await;
                }
                // The daemon's own trouble, such as too many open files, is no reason to kill a job.
                Err(error) => {
                    tracing::warn!(attempt = %id, %error, "cannot reach the supervisor");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            }
        }
        reporter.during(usage::finish(&host, id)).await;
        reporter.during(host.gpus.released()).await;
    };
    vetting::watch_leftovers(&host, id, killed, until_gone).await;
    host.attempts().remove(&id);
    reporter.during(temporary::remove(&folder)).await;
    // A node that only hosts steps is not told how the job ended.
    let succeeded = reporter.known.succeeded && !only_hosts(&folder);
    reporter.known.sign = reporter.during(vetting::conclude(&host, id, succeeded, began_ms)).await;
    reporter.tell(true).await;
}

/// Records what the attempt has of the node, and gives its launch.
fn enlist(host: &Host, id: Id, start: &Start) -> Option<pb::Launch> {
    let plan = match start {
        Start::Prepare(launch) => pb::Plan { launch: Some((**launch).clone()), ..pb::Plan::default() },
        Start::Adopt => record::load(&host.attempt(id).plan()).unwrap_or_default(),
    };
    let cpu_slots = plan.locality.iter().flat_map(|locality| &locality.cpus).map(|cpu| cpu.slot).collect();
    let has_gpus = plan.launch.as_ref().is_some_and(|launch| !launch.gpus.is_empty());
    usage::enlist(host, id, plan.launch.as_ref(), start);
    host.attempts().insert(id, Holding { cpu_slots, has_gpus });
    plan.launch
}

async fn prepare(
    host: &Arc<Host>,
    cluster_id: &str,
    launch: pb::Launch,
    goals: &watch::Receiver<Orders>,
) -> anyhow::Result<()> {
    let (id, is_stopped) = (launch.id.into(), || matches!(goals.borrow().goal, Goal::Stop(_)));
    vetting::ensure_fit(host, &launch)?;
    write_plan(host, cluster_id, id, launch.clone())?;
    vetting::prolog(host, &launch).await?;
    vetting::await_gpus(host, &launch, is_stopped).await?;
    let membership = goals.borrow().membership.clone();
    membership.map(|now| store_membership(&host.attempt(id), &now)).transpose()?;
    start_supervisor(host, id).await?;
    // The supervisor builds the sandbox meanwhile, so this adds nothing to a launch.
    vetting::look(host).await;
    vetting::await_gpus(host, &launch, is_stopped).await?;
    vetting::ensure_fit(host, &launch)
}

fn write_plan(host: &Host, cluster_id: &str, id: Id, mut launch: pb::Launch) -> anyhow::Result<()> {
    let settings = &host.settings;
    // Until the cluster's level has risen, an upgrade can be undone, and the older daemon then reads this plan.
    if launch.feature_level < 3 {
        launch.nodes = gang::nodes(&launch);
    }
    let name = cgroup::name(cluster_id, &host.name, id);
    // The driver is asked afresh, because its majors change when it is reloaded.
    let driver = crate::probe::Driver::read(&settings.paths)?;
    driver.check_imex(host.health.board.borrow().is_in_domain())?;
    let portion = Portion::new(&launch, &host.health.board.borrow().inventory);
    // Steps and jobs that a script starts inherit its `TMPDIR`, and a node below that level would not create it.
    let temporary_folder = (launch.feature_level >= 3).then(|| temporary::choose_folder(host));
    let locality = crate::cpu_sets::allot(host, &launch)?;
    let cpus = locality.cpus.iter().map(|cpu| cpu.id).collect();
    let has_rdma = settings.paths.device_folder().join("infiniband").exists();
    // During a rotation the leader's word is ahead of the file.
    let told = host.keys.borrow().ca.clone();
    let ca =
        if told.is_empty() { rackem_disk::read_limited(&host.folder.join("ca.pem"), 1 << 20)? } else { told.into() };
    let plan = pb::Plan {
        warnings: Vec::from_iter(crate::probe::locked_memory().filter(|_| has_rdma).map(|finding| finding.message)),
        ras_address: Some(ras::address(rand::random_range(ras::HOSTS)).to_string()),
        locality: Some(locality),
        containers: Some(crate::containers::host(host, &launch)),
        sandbox: settings
            .enforces()
            .then(|| sandbox::plan(settings, &driver, &name, &launch, portion, &cpus))
            .transpose()?,
        channel_folder: driver.imex_major.map(|_| settings.paths.channels.display().to_string()),
        launch: Some(launch),
        run_as_self: settings.run_as_self,
        output_folder: host.output().join(id.to_string()).display().to_string(),
        output_limit: settings.output_limit,
        output_quota: Some(crate::output::quota(host, portion)),
        heartbeat_folder: Some(rackem_supervisor::heartbeat::choose_folder(&settings.paths.heartbeats)),
        temporary_folder,
        cluster_id: cluster_id.to_owned(),
        ca,
    };
    let folder = host.attempt(id);
    rackem_disk::private_folder(&folder.0)?;
    let saved = record::save(&folder.plan(), Survive::Crash, &plan);
    saved.with_context(|| format!("cannot start a supervisor in {}", folder.0.display()))
}

fn store_membership(folder: &AttemptFolder, membership: &pb::Membership) -> anyhow::Result<()> {
    let path = folder.membership();
    record::save(&path, Survive::Crash, membership).with_context(|| format!("cannot write {}", path.display()))
}

async fn start_supervisor(host: &Host, id: Id) -> anyhow::Result<()> {
    let folder = host.attempt(id);
    let started = host.launcher.supervise(&folder).await;
    let pid = started.with_context(|| format!("cannot start a supervisor in {}", folder.0.display()))?;
    // Only needed if the supervisor hangs, so it runs on without.
    let _ = record::save(&folder.supervisor(), Survive::Crash, &processes::identify(pid));
    Ok(())
}

fn order(
    id: Id,
    Orders { goal, confirmed_ms, renewal, warn_after_ms, announcement, segment_port, .. }: Orders,
    interruption: Option<&str>,
) -> pb::Order {
    let plain = |goal: wanted::Goal| pb::Wanted { id: id.into(), goal: goal.into(), ..pb::Wanted::default() };
    let wanted = Some(match goal {
        Goal::Prepare => plain(wanted::Goal::Prepare),
        Goal::Run { master_port } => {
            pb::Wanted { master_port, segment_port, warn_after_ms, ..plain(wanted::Goal::Run) }
        }
        Goal::Stop(Notice { warning_ms, grace_ms }) => {
            pb::Wanted { warning_ms, grace_ms, announcement, ..plain(wanted::Goal::Stop) }
        }
    });
    pb::Order { wanted, interruption: interruption.map(Into::into), confirmed_ms, renewal }
}

/// Returns when SIGKILL is due, which a later order may bring forward.
async fn grace_ends(mut goals: watch::Receiver<Orders>) {
    let mut end: Option<Instant> = None;
    loop {
        if let Goal::Stop(notice) = goals.borrow_and_update().goal {
            end = end.into_iter().chain([Instant::now() + Duration::from_millis(notice.total_ms())]).min();
        }
        tokio::select! {
            () = sleep_until(end.unwrap_or_else(Instant::now)), if end.is_some() => return,
            Ok(()) = goals.changed() => {}
            else => return std::future::pending().await,
        }
    }
}

/// A supervisor that has not finished well after the warning and the grace is killed, and the sweep takes over. Never returns.
async fn kill_if_overdue(folder: &AttemptFolder, goals: watch::Receiver<Orders>) {
    grace_ends(goals).await;
    tokio::time::sleep(SUPERVISOR_PATIENCE).await;
    tracing::warn!(folder = %folder.0.display(), "killing a supervisor that has not finished its stop");
    let supervisor = record::load(&folder.supervisor()).unwrap_or_default();
    processes::signal(&processes::orphans(&[supervisor], &[]), Signal::KILL);
    std::future::pending().await
}

/// Passes goals down and progress up, until the supervisor closes its end.
async fn follow(socket: UnixStream, goals: &mut watch::Receiver<Orders>, reporter: &mut Reporter) {
    let ((mut reader, mut writer), id) = (socket.into_split(), reporter.id);
    let (folder, mut stored) = (reporter.host.attempt(id), None);
    let down = async {
        goals.mark_changed();
        while goals.changed().await.is_ok() {
            let orders = goals.borrow_and_update().clone();
            if let Some(now) = orders.membership.as_ref().filter(|now| stored != Some(now.generation)) {
                match store_membership(&folder, now) {
                    Ok(()) => stored = Some(now.generation),
                    Err(error) => tracing::error!("{error:#}"),
                }
            }
            let _ = frames::send(&mut writer, &order(id, orders, None)).await;
        }
        std::future::pending().await
    };
    let up = async {
        while let Some(progress) = frames::receive(&mut reader).await {
            reporter.known = progress;
            if reporter.known.gone {
                break;
            }
            reporter.tell(false).await;
            if reporter.known.started {
                reporter.host.meters.start(id);
            }
        }
    };
    tokio::select! {
        () = down => {}
        () = up => {}
    }
}

fn only_hosts(folder: &AttemptFolder) -> bool {
    record::load::<pb::Plan>(&folder.plan()).is_ok_and(|plan| plan.launch.as_ref().is_some_and(first_step::only_hosts))
}

/// How an attempt that has no supervisor ended.
fn last_word(folder: &AttemptFolder, known: pb::Progress) -> pb::Progress {
    let mut progress =
        record::load::<pb::Status>(&folder.status()).ok().and_then(|status| status.progress).unwrap_or(known);
    if !progress.gone && (!progress.succeeded || only_hosts(folder)) && progress.failure.is_none() {
        let log = std::fs::read_to_string(folder.log()).unwrap_or_default();
        let last_words = log.lines().next().map(|line| format!(" ({line})")).unwrap_or_default();
        progress.failure = Some(failure(Kind::Node, None, format!("the attempt lost its supervisor{last_words}")));
    }
    progress
}

/// Unless the supervisor had finished its work, this kills what is left, and returns only when nothing is.
async fn sweep(
    folder: &AttemptFolder,
    mut progress: pb::Progress,
    by_name: Option<pb::Cgroups>,
    marks: &[String],
) -> pb::Progress {
    if progress.gone {
        return progress;
    }
    let status: pb::Status = record::load(&folder.status()).unwrap_or_default();
    let planned = record::load::<pb::Plan>(&folder.plan()).ok().and_then(|plan| plan.sandbox?.cgroups);
    let cgroups = planned.or(by_name);
    for round in 0u64.. {
        let orphans = if cgroups.is_some() { Vec::new() } else { processes::orphans(&status.tasks, marks) };
        processes::signal(&orphans, Signal::KILL);
        if orphans.is_empty() && cgroups.as_ref().is_none_or(cgroup::kill_and_remove) {
            break;
        }
        tokio::time::sleep(Duration::from_millis((round * 5).min(1_000))).await;
    }
    rackem_supervisor::heartbeat::remove(&record::load(&folder.plan()).unwrap_or_default());
    progress.gone = true;
    // If this fails, the next daemon sweeps again.
    let _ = record::save(&folder.status(), Survive::Crash, &pb::Status { progress: Some(progress.clone()), ..status });
    progress
}

/// Stops the attempts of one boot, and waits a few seconds at most.
pub async fn stop_boot(boot: &Path, why: &'static str) {
    let mut stopping = JoinSet::new();
    for (id, path) in folder::attempts_in(boot) {
        stopping.spawn(tokio::time::timeout(HURRIED_PATIENCE, async move {
            let folder = AttemptFolder(path);
            if let Ok(Some(mut socket)) = folder.connect() {
                let stop = Orders::plain(Goal::Stop(Notice::unwarned(HURRIED_GRACE_MS)));
                let _ = frames::send(&mut socket, &order(id, stop, Some(why))).await;
                while frames::receive::<pb::Progress>(&mut socket).await.is_some() {}
            }
            let marks = record::load::<pb::Plan>(&folder.plan()).ok().and_then(|plan| {
                let launch = plan.launch?;
                Some(marks(&plan.cluster_id, gang::nodes(&launch).get(launch.node_rank as usize)?, id))
            });
            sweep(&folder, last_word(&folder, pb::Progress::default()), None, &marks.unwrap_or_default()).await;
            temporary::remove(&folder).await;
        }));
    }
    stopping.join_all().await;
}

/// Stops every job of the stopped daemon in `folder`. Its next run reports them lost.
pub async fn stop_all(folder: std::path::PathBuf) {
    for boot in folder::entries(&folder.join("boots")) {
        stop_boot(&boot, "the node was shut down").await;
    }
}
