//! The daemon's main loop: the one owner of the reconciler, fed by the leader, the health checks and the attempts.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, ensure};
use rackem_disk::lock::FolderLock;
use rackem_disk::{Survive, record};
use rackem_proto::node::{self as pb, wanted};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Semaphore, mpsc, watch};

use crate::attempt::{self, Orders, Start};
use crate::certificate::Certificate;
use crate::countdown::Notice;
use crate::folder::{self, AttemptFolder};
use crate::health::board::{Condition, Source};
use crate::health::{self, Health};
use crate::permit::Permit;
use crate::reconciler::{Action, Goal, Id, Position, Reconciler};
use crate::repair::{Mechanic, Wish};
use crate::settings::{Flags, Settings};
use crate::witness::vouching::Witness;
use crate::witness::{self, Needs};
use crate::{activity, link, output};

/// What all parts of a daemon share.
pub struct Host {
    pub name: String,
    pub folder: PathBuf,
    pub boot_id: String,
    pub settings: Settings,
    pub health: Health,
    /// The probe's latest samples, in percent by UUID. A GPU that could not be sampled is left out.
    pub utilisation: watch::Sender<BTreeMap<String, u32>>,
    witness: Mutex<Witness>,
}

impl Host {
    pub fn open(folder: &Path) -> anyhow::Result<Host> {
        let settings = Settings::load(folder)?;
        let path = &settings.paths.boot_id;
        let boot_id = String::from_utf8_lossy(&rackem_disk::read_limited(path, 1 << 20)?).trim().to_owned();
        let plain = !boot_id.is_empty() && boot_id.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
        ensure!(plain, "{} does not hold a boot id", path.display());

        let path = folder.join("cert.pem");
        let pem = rackem_disk::read_limited(&path, 1 << 20)?;
        let name = x509_parser::pem::parse_x509_pem(&pem).ok().and_then(|(_, pem)| {
            Some(pem.parse_x509().ok()?.subject().iter_common_name().next()?.as_str().ok()?.to_owned())
        });
        let name = name.with_context(|| format!("{} is not a node's certificate", path.display()))?;
        let folder = folder.canonicalize()?;
        let health = Health::new(&name, &settings, &folder.join("boots").join(&boot_id));
        Ok(Host::new(name, folder, boot_id, settings, health))
    }

    pub fn new(name: String, folder: PathBuf, boot_id: String, settings: Settings, health: Health) -> Host {
        let witness = Mutex::new(Witness::new(crate::uptime_ms()));
        Host { name, folder, boot_id, settings, health, utilisation: watch::Sender::default(), witness }
    }

    pub fn witness(&self) -> MutexGuard<'_, Witness> {
        self.witness.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn boots(&self) -> PathBuf {
        self.folder.join("boots")
    }

    pub fn this_boot(&self) -> PathBuf {
        self.boots().join(&self.boot_id)
    }

    pub fn attempt(&self, id: Id) -> AttemptFolder {
        AttemptFolder(self.this_boot().join(id.to_string()))
    }

    pub fn output(&self) -> PathBuf {
        self.folder.join("output")
    }
}

pub enum Event {
    Launch(Box<pb::Launch>),
    Desired(pb::Desired),
    /// A leader with a quorum has answered the report sent at this time.
    Confirmed(u64, pb::Ack),
    /// By the witnesses, or by an exempt node itself.
    Vouched(pb::Renewal),
    ReachesPanel(Option<bool>),
    Progress(Id, pb::Progress),
    Activity(Id, pb::Activity),
}

/// Runs the daemon whose `node.toml` and certificates are in `folder`, until it is signalled. Its jobs go on.
///
/// `cloud` is its instance id and its region, which count unless `node.toml` gives them.
pub fn run(folder: &Path, flags: Flags, cloud: Option<(String, String)>) -> anyhow::Result<()> {
    let mut host = Host::open(folder)?;
    host.settings.add(flags)?;
    if let Some((instance, region)) = cloud {
        host.settings.instance.get_or_insert(instance);
        host.settings.region.get_or_insert(region);
    }
    let host = Arc::new(host);
    let _lock = FolderLock::take(folder)?;
    crate::raise_file_limit();
    let certificate = Certificate::load(folder, &host.settings.endpoints)?;
    if !host.settings.enforces() {
        let why = if host.settings.unenforced { "`unenforced` is set" } else { "the daemon is not root" };
        tracing::warn!("isolation is not enforced, because {why}: jobs get no cgroup, device filter or private mounts");
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(serve(host, certificate));
    // A read of a hung file system must not keep the daemon from stopping.
    runtime.shutdown_background();
    outcome
}

async fn serve(host: Arc<Host>, certificate: Certificate) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let (events, mut inbox) = mpsc::channel(256);
    let mut daemon = Daemon::resume(host.clone(), events.clone(), Tasks::Real).await?;
    let socket = witness::bind(&host.settings, daemon.witnesses.port as u16)?;
    daemon.record_witnesses(pb::Witnesses { port: socket.local_addr()?.port().into(), ..daemon.witnesses.clone() });
    tokio::spawn(witness::serve(host.clone(), socket, daemon.needs.subscribe(), events.clone()));
    tokio::spawn(health::recheck(host.clone(), daemon.recheck.subscribe()));
    let dialer = certificate.dialer.subscribe();
    tokio::spawn(async move { certificate.keep_fresh().await });
    let turns = Arc::new(Semaphore::new(1));
    let mut link = tokio::spawn(link::run(host.clone(), dialer, daemon.report.subscribe(), events.clone(), turns));
    let mut board = host.health.board.subscribe();
    tokio::spawn(Mechanic::resume(host.clone(), daemon.wish.subscribe())?.serve());
    tokio::spawn(crate::reboot::serve(host.clone(), daemon.due_reboot.subscribe()));
    let mut checks = std::pin::pin!(health::watch(host.clone(), daemon.uses_gpus.subscribe()));
    tokio::spawn(health::utilisation::sample(host.clone(), daemon.uses_gpus.subscribe()));
    crate::temporary::remove_leftovers(&host);
    tokio::spawn(output::prune(host.clone(), daemon.report.subscribe()));
    tokio::spawn(crate::container::tidy(host.clone(), daemon.report.subscribe()));
    tracing::info!(node = host.name, adopted = daemon.attempts.len(), "node daemon started");
    loop {
        tokio::select! {
            Some(event) = inbox.recv() => daemon.handle(event)?,
            Ok(()) = board.changed() => daemon.publish(),
            () = &mut checks => {}
            ended = &mut link => return ended?,
            _ = terminate.recv() => return Ok(()),
            _ = interrupt.recv() => return Ok(()),
        }
    }
}

struct Attended {
    orders: watch::Sender<Orders>,
    held: pb::Held,
    is_fenced: bool,
    needs_permit: bool,
}

impl Attended {
    fn renew(&self, renewal: pb::Renewal) {
        if self.needs_permit {
            self.orders.send_modify(|orders| orders.renewal = Some(renewal));
        }
    }

    fn uses_gpus(&self) -> bool {
        self.held.share.as_ref().is_some_and(|share| !share.gpu_minors.is_empty())
            && self.held.progress.as_ref().is_some_and(|progress| progress.started && !progress.gone)
            && !matches!(self.orders.borrow().goal, Goal::Stop(_))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Tasks {
    Real,
    /// See [`crate::stand_in::hollow`].
    StandIn,
}

pub struct Daemon {
    tasks: Tasks,
    host: Arc<Host>,
    events: mpsc::Sender<Event>,
    reconciler: Reconciler,
    cluster_id: String,
    launches: BTreeMap<Id, pb::Launch>,
    attempts: BTreeMap<Id, Attended>,
    /// As last logged.
    condition: Condition,
    wish: watch::Sender<Wish>,
    repair_order: Option<pb::RepairOrder>,
    reboot_order: Option<u64>,
    due_reboot: watch::Sender<Option<u64>>,
    uses_gpus: watch::Sender<bool>,
    witnesses: pb::Witnesses,
    needs: watch::Sender<Needs>,
    reaches_panel: Option<bool>,
    recheck: watch::Sender<u64>,
    /// `None` until the first probe, before which the node has nothing to say.
    pub report: watch::Sender<Option<pb::Report>>,
}

impl Daemon {
    pub async fn resume(host: Arc<Host>, events: mpsc::Sender<Event>, tasks: Tasks) -> anyhow::Result<Daemon> {
        for boot in folder::entries(&host.boots()).filter(|boot| *boot != host.this_boot()) {
            attempt::stop_boot(&boot, "the node rebooted").await;
            std::fs::remove_dir_all(&boot).with_context(|| format!("cannot remove {}", boot.display()))?;
        }
        rackem_disk::private_folder(&host.this_boot())?;
        let path = host.this_boot().join("position");
        let mark: pb::NodeMark = match record::load(&path) {
            Err(error) if error.is_not_found() => pb::NodeMark::default(),
            loaded => loaded.with_context(|| format!("cannot read {}", path.display()))?,
        };
        let found: Vec<Id> = folder::attempts_in(&host.this_boot()).map(|(id, _)| id).collect();
        let witnesses: pb::Witnesses = record::load(&host.folder.join(witness::FILE)).unwrap_or_default();
        let needs = Needs { panel: witnesses.panel.clone(), has_attempts: !found.is_empty(), confirmed_ms: None };
        let mut daemon = Daemon {
            witnesses,
            needs: watch::Sender::new(needs),
            reaches_panel: None,
            recheck: watch::Sender::new(0),
            tasks,
            host,
            events,
            reconciler: Reconciler::resume(position(mark.position), found.iter().copied()),
            cluster_id: mark.cluster_id,
            launches: BTreeMap::new(),
            attempts: BTreeMap::new(),
            condition: Condition::default(),
            wish: watch::Sender::default(),
            repair_order: None,
            reboot_order: None,
            due_reboot: watch::Sender::new(None),
            uses_gpus: watch::Sender::new(false),
            report: watch::Sender::new(None),
        };
        found.into_iter().for_each(|id| daemon.attend(id, Start::Adopt));
        Ok(daemon)
    }

    fn attend(&mut self, id: Id, start: Start) {
        let stored;
        let launch = match &start {
            Start::Prepare(launch) => Some(&**launch),
            Start::Adopt => {
                stored = record::load::<pb::Plan>(&self.host.attempt(id).plan()).unwrap_or_default();
                stored.launch.as_ref()
            }
        };
        let (orders, goals) = watch::channel(Orders::plain(Goal::Prepare));
        if let Some(launch) = launch.filter(|launch| launch.stall_timeout_ms > 0 && self.tasks == Tasks::Real) {
            tokio::spawn(activity::watch(self.host.clone(), launch.clone(), goals.clone(), self.events.clone()));
        }
        let held =
            pb::Held { id: id.into(), progress: Some(Default::default()), share: launch.map(share), activity: None };
        let is_fenced = launch.is_none_or(|launch| launch.fence_after_ms > 0);
        let needs_permit = self.tasks == Tasks::Real && launch.is_none_or(|launch| launch.permit_ms > 0);
        self.attempts.insert(id, Attended { orders, held, is_fenced, needs_permit });
        let (host, events) = (self.host.clone(), self.events.clone());
        match self.tasks {
            Tasks::Real => tokio::spawn(attempt::attend(host, self.cluster_id.clone(), id, start, goals, events)),
            Tasks::StandIn => tokio::spawn(crate::stand_in::hollow::attend(id, start, goals, events)),
        };
    }

    pub fn handle(&mut self, event: Event) -> anyhow::Result<()> {
        match event {
            Event::Launch(mut launch) => {
                let joined = std::mem::take(&mut launch.joined_nodes);
                if self.tasks == Tasks::Real {
                    launch.nodes.extend(joined.split_terminator(',').map(String::from));
                }
                self.launches.insert(launch.id.into(), *launch);
            }
            Event::Desired(desired) => self.desire(desired)?,
            Event::Confirmed(sent_ms, ack) => {
                self.confirm(sent_ms, &ack);
                return Ok(());
            }
            Event::Vouched(renewal) => {
                self.attempts.values().for_each(|attempt| attempt.renew(renewal));
                return Ok(());
            }
            Event::ReachesPanel(reaches) => self.reaches_panel = reaches,
            Event::Progress(id, progress) => {
                if progress.gone {
                    self.reconciler.gone(id);
                }
                self.attempts.entry(id).and_modify(|attempt| attempt.held.progress = Some(progress));
            }
            Event::Activity(id, activity) => {
                self.attempts.entry(id).and_modify(|attempt| attempt.held.activity = Some(activity));
            }
        }
        for action in self.reconciler.actions() {
            tracing::info!(?action, "reconciling");
            self.act(action);
        }
        self.publish();
        Ok(())
    }

    fn confirm(&self, sent_ms: u64, ack: &pb::Ack) {
        let fenced = self.attempts.values().filter(|attempt| attempt.is_fenced);
        fenced.for_each(|attempt| attempt.orders.send_modify(|orders| orders.confirmed_ms = sent_ms));
        let permitted = ack.permitted.iter().filter_map(|id| self.attempts.get(&Some(*id).into()));
        permitted.for_each(|attempt| attempt.renew(Permit::from_leader(sent_ms, ack.permit_ms)));
        self.needs.send_modify(|needs| needs.confirmed_ms = Some(sent_ms));
    }

    fn record_witnesses(&mut self, witnesses: pb::Witnesses) {
        if std::mem::replace(&mut self.witnesses, witnesses) == self.witnesses {
            return;
        }
        self.needs.send_modify(|needs| needs.panel = self.witnesses.panel.clone());
        let path = self.host.folder.join(witness::FILE);
        if self.tasks == Tasks::Real
            && let Err(error) = record::save(&path, Survive::Crash, &self.witnesses)
        {
            // The next daemon must not go by a panel that this one has given up.
            let _ = std::fs::remove_file(&path);
            tracing::error!(%error, "cannot record the witnesses");
        }
    }

    /// Brings the report up to date, and what the daemon's other parts know.
    pub fn publish(&mut self) {
        self.needs.send_modify(|needs| needs.has_attempts = self.attempts.values().any(|one| one.needs_permit));
        update(&self.uses_gpus, self.attempts.values().any(Attended::uses_gpus));
        let board = self.host.health.board.borrow();
        let condition = board.condition(crate::uptime_ms(), self.host.settings.health.settle_time.0);
        let is_over = |(id, attempt): (&Id, &Attended)| {
            attempt.held.progress.as_ref().is_some_and(|progress| progress.gone) || board.has(Source::Leftover(*id))
        };
        update(&self.wish, Wish { order: self.repair_order.clone(), is_empty: self.attempts.iter().all(is_over) });
        // An attempt that is over waits to be released, or the reboot would be blamed for its end.
        let is_released = self.attempts.keys().all(|id| board.has(Source::Leftover(*id)));
        update(&self.due_reboot, self.reboot_order.filter(|_| is_released));
        if !board.is_ready {
            return;
        }
        if std::mem::replace(&mut self.condition, condition) != self.condition {
            let troubles: Vec<&str> = self.condition.troubles.iter().map(|trouble| &*trouble.message).collect();
            match &self.condition.fault {
                None if troubles.is_empty() => tracing::info!("the node is well"),
                fault => tracing::warn!(fault, ?troubles, "the node is not well"),
            }
        }
        let report = pb::Report {
            boot_id: self.host.boot_id.clone(),
            acted_on: Some(wire_position(self.reconciler.position())),
            held: self.attempts.values().map(|attempt| attempt.held.clone()).collect(),
            inventory: Some(board.inventory.clone()),
            fault: self.condition.fault.clone(),
            feature_level: rackem_proto::NODE_FEATURE_LEVEL,
            troubles: self.condition.troubles.clone(),
            repaired: board.repaired.clone(),
            failing_checks: board.failing_checks(),
            rechecked: board.rechecked,
            witness_port: (self.witnesses.port != 0).then_some(self.witnesses.port),
            reaches_panel: self.reaches_panel,
        };
        update(&self.report, Some(report));
    }

    fn desire(&mut self, desired: pb::Desired) -> anyhow::Result<()> {
        ensure!(
            self.cluster_id.is_empty() || self.cluster_id == desired.cluster_id,
            "{} belongs to cluster {}, and the controllers are of cluster {}",
            self.host.this_boot().display(),
            self.cluster_id,
            desired.cluster_id
        );
        let goals = desired.attempts.iter().map(|wanted| {
            let goal = match wanted.goal() {
                wanted::Goal::Prepare => Goal::Prepare,
                wanted::Goal::Run => Goal::Run { master_port: wanted.master_port },
                wanted::Goal::Stop => Goal::Stop(Notice { warning_ms: wanted.warning_ms, grace_ms: wanted.grace_ms }),
                wanted::Goal::Unspecified => {
                    anyhow::bail!("the controller asks for something that this daemon is too old for")
                }
            };
            Ok((wanted.id.into(), goal))
        });
        let goals: BTreeMap<Id, Goal> = goals.collect::<anyhow::Result<_>>()?;
        let to_prepare: Vec<Id> = goals.iter().filter(|(_, goal)| **goal == Goal::Prepare).map(|(id, _)| *id).collect();
        if self.reconciler.desire(position(desired.position), goals) {
            self.launches.retain(|id, _| to_prepare.contains(id));
            for pb::Wanted { id, warn_after_ms, .. } in desired.attempts {
                let Some(attempt) = self.attempts.get(&id.into()) else { continue };
                attempt.orders.send_if_modified(|orders| {
                    std::mem::replace(&mut orders.warn_after_ms, warn_after_ms) != warn_after_ms
                });
            }
            (self.cluster_id, self.repair_order) = (desired.cluster_id, desired.repair);
            self.reboot_order = desired.reboot;
            update(&self.recheck, desired.recheck);
            self.record_witnesses(pb::Witnesses { panel: desired.panel, port: self.witnesses.port });
            let mark = pb::NodeMark { cluster_id: self.cluster_id.clone(), position: desired.position };
            // On a full disk the node must still stop and release its jobs. It cannot prepare any.
            if let Err(error) = record::overwrite(&self.host.this_boot().join("position"), &mark) {
                tracing::error!(%error, "cannot record the position");
            }
        }
        Ok(())
    }

    fn act(&mut self, action: Action) {
        match action {
            Action::Prepare(id) => {
                let start = self.launches.remove(&id).map_or(Start::Adopt, |launch| Start::Prepare(Box::new(launch)));
                self.attend(id, start);
            }
            Action::Sweep(id) => self.attend(id, Start::Adopt),
            Action::Order(id, goal) => {
                self.attempts.entry(id).and_modify(|attempt| attempt.orders.send_modify(|orders| orders.goal = goal));
            }
            Action::Forget(id) => {
                self.attempts.remove(&id);
                // If this fails, the next daemon finds the attempt over and forgets it again.
                let _ = std::fs::remove_dir_all(self.host.attempt(id).0);
            }
        }
    }
}

/// Wakes those who watch only if the value is new.
fn update<T: PartialEq>(watched: &watch::Sender<T>, value: T) {
    watched.send_if_modified(|known| std::mem::replace(known, value) != *known);
}

fn share(launch: &pb::Launch) -> pb::Share {
    pb::Share {
        gpu_minors: launch.gpus.iter().map(|gpu| gpu.minor).collect(),
        cpus: launch.cpus,
        memory_bytes: launch.memory_bytes,
        bandwidth_mbit: launch.bandwidth_mbit,
        imex_channel: launch.imex_channel,
        hosts_for: launch.nodes.first().filter(|_| crate::first_step::only_hosts(launch)).cloned(),
    }
}

fn position(wire: Option<pb::Position>) -> Position {
    wire.map_or_else(Position::default, |pb::Position { epoch, index }| Position { epoch, index })
}

fn wire_position(Position { epoch, index }: Position) -> pb::Position {
    pb::Position { epoch, index }
}
