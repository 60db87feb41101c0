//! The daemon's main loop: the one owner of the reconciler, fed by the leader, the health checks and the attempts.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, ensure};
use futures_util::future::BoxFuture;
use rackem_disk::{Survive, record};
use rackem_proto::dial::Dialer;
use rackem_proto::node::{self as pb, wanted};
use rackem_supervisor::countdown::Notice;
use rackem_supervisor::permit::Permit;
use rackem_supervisor::{Id, folder, gang};
use tokio::sync::{Semaphore, mpsc, watch};

use crate::attempt::{self, Assignment, Orders, Start};
use crate::health::board::{Condition, Source};
use crate::health::notes::{self, Note};
use crate::hooks;
use crate::host::Host;
use crate::link;
use crate::reconciler::{Action, Goal, Position, Reconciler};
use crate::repair::Wish;
use crate::witness::{self, Needs};

const DRAIN_FILE: &str = "drain";

pub enum Event {
    Launch(Box<pb::Launch>),
    Membership(pb::Membership),
    Desired(pb::Desired),
    /// A leader with a quorum has answered the report sent at this time.
    Confirmed(u64, pb::Ack),
    /// By the witnesses, or by an exempt node itself.
    Vouched(pb::Renewal),
    ReachesPanel(Option<bool>),
    Progress(Id, pb::Progress),
    Activity(Id, pb::Activity),
    /// For the stall that was flagged at this time.
    StallHookRan(Id, u64),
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

    fn tell_members(&self, now: &Arc<pb::Membership>) {
        self.orders.send_modify(|orders| orders.membership = Some(now.clone()));
    }

    fn generation(&self) -> Option<u64> {
        self.orders.borrow().membership.as_ref().map(|known| known.generation)
    }

    fn uses_gpus(&self) -> bool {
        self.held.share.as_ref().is_some_and(|share| !share.gpu_minors.is_empty())
            && self.held.progress.as_ref().is_some_and(|progress| progress.started && !progress.gone)
            && !matches!(self.orders.borrow().goal, Goal::Stop(_))
    }
}

/// Carries out an attempt, and reports its progress until it is gone.
pub type Executor = fn(Assignment) -> BoxFuture<'static, ()>;

pub struct Daemon {
    executor: Executor,
    host: Arc<Host>,
    pub(crate) events: mpsc::Sender<Event>,
    inbox: mpsc::Receiver<Event>,
    reconciler: Reconciler,
    cluster_id: String,
    launches: BTreeMap<Id, pb::Launch>,
    /// The last that was heard of each attempt, under the id of its first launch.
    memberships: BTreeMap<Id, Arc<pb::Membership>>,
    attempts: BTreeMap<Id, Attended>,
    /// As last logged.
    condition: Condition,
    /// As last saved.
    notes: Option<Vec<Note>>,
    pub(crate) wish: watch::Sender<Wish>,
    repair_order: Option<pb::RepairOrder>,
    reboot_order: Option<u64>,
    pub(crate) due_reboot: watch::Sender<Option<u64>>,
    pub(crate) uses_gpus: watch::Sender<bool>,
    pub(crate) witnesses: pb::Witnesses,
    pub(crate) needs: watch::Sender<Needs>,
    reaches_panel: Option<bool>,
    /// Changes when an attempt is forgotten.
    pub(crate) forgotten: watch::Sender<()>,
    pub(crate) recheck: watch::Sender<u64>,
    /// Why the node is drained. A cluster that has been restored from an earlier backup learns it from the report.
    drain: Option<String>,
    /// `None` until the first probe, before which the node has nothing to say.
    pub(crate) report: watch::Sender<Option<pb::Report>>,
}

impl Daemon {
    pub async fn resume(host: Arc<Host>, executor: Executor) -> anyhow::Result<Daemon> {
        for boot in folder::entries(&host.boots()).filter(|boot| *boot != host.this_boot()) {
            attempt::stop_boot(&boot, "the node rebooted").await;
            std::fs::remove_dir_all(&boot).with_context(|| format!("cannot remove {}", boot.display()))?;
        }
        rackem_disk::private_folder(&host.this_boot())?;
        notes::forget(&host);
        let path = host.this_boot().join("position");
        let mark: pb::NodeMark = match record::load(&path) {
            Err(error) if error.is_not_found() => pb::NodeMark::default(),
            loaded => loaded.with_context(|| format!("cannot read {}", path.display()))?,
        };
        let found: Vec<Id> = folder::attempts_in(&host.this_boot()).map(|(id, _)| id).collect();
        let witnesses: pb::Witnesses = record::load(&host.folder.join(witness::FILE)).unwrap_or_default();
        let drain: pb::DrainMark = record::load(&host.folder.join(DRAIN_FILE)).unwrap_or_default();
        let needs = Needs { panel: witnesses.panel.clone(), has_attempts: !found.is_empty(), confirmed_ms: None };
        let (events, inbox) = mpsc::channel(256);
        let mut daemon = Daemon {
            witnesses,
            needs: watch::Sender::new(needs),
            reaches_panel: None,
            notes: None,
            forgotten: watch::Sender::new(()),
            recheck: watch::Sender::new(0),
            drain: drain.reason,
            executor,
            inbox,
            host,
            events,
            reconciler: Reconciler::resume(position(mark.position), found.iter().copied()),
            cluster_id: mark.cluster_id,
            launches: BTreeMap::new(),
            memberships: BTreeMap::new(),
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

    pub(crate) fn held(&self) -> usize {
        self.attempts.len()
    }

    /// Keeps attached to the leader, and does as it says. It ends only if the leader refuses the node.
    ///
    /// It dials only with one of `turns`, which daemons share if they share a thread.
    pub async fn serve(mut self, dialer: watch::Receiver<Dialer>, turns: Arc<Semaphore>) -> anyhow::Result<()> {
        let (reports, events) = (self.report.subscribe(), self.events.clone());
        let mut link = tokio::spawn(link::run(self.host.clone(), dialer, reports, events, turns));
        let mut board = self.host.health.board.subscribe();
        self.publish();
        loop {
            tokio::select! {
                Some(event) = self.inbox.recv() => self.handle(event)?,
                Ok(()) = board.changed() => self.publish(),
                ended = &mut link => return ended?,
            }
        }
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
        let membership = match &start {
            Start::Prepare(_) => self.memberships.get(&id.first_launch()).cloned(),
            Start::Adopt => record::load(&self.host.attempt(id).membership()).ok().map(Arc::new),
        };
        let (orders, goals) = watch::channel(Orders { membership, ..Orders::plain(Goal::Prepare) });
        let may_stall = launch.is_some_and(|launch| launch.stall_timeout_ms > 0);
        let stall_hook = (may_stall && hooks::stall::is_installed(&self.host)).then(pb::StallHook::default);
        let held = pb::Held {
            id: id.into(),
            progress: Some(Default::default()),
            share: launch.map(share),
            activity: None,
            stall_hook,
        };
        let is_fenced = launch.is_none_or(|launch| launch.fence_after_ms > 0);
        let needs_permit = launch.is_none_or(|launch| launch.permit_ms > 0);
        self.attempts.insert(id, Attended { orders, held, is_fenced, needs_permit });
        let (host, cluster_id, events) = (self.host.clone(), self.cluster_id.clone(), self.events.clone());
        tokio::spawn((self.executor)(Assignment { host, cluster_id, id, start, goals, events }));
    }

    fn handle(&mut self, event: Event) -> anyhow::Result<()> {
        match event {
            Event::Launch(launch) => {
                self.launches.insert(launch.id.into(), *launch);
            }
            Event::Membership(now) => self.learn_members(Arc::new(now)),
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
            Event::StallHookRan(id, since_ms) => {
                let hook = pb::StallHook { ran_for_ms: Some(since_ms) };
                self.attempts.entry(id).and_modify(|attempt| attempt.held.stall_hook = Some(hook));
            }
        }
        for action in self.reconciler.actions() {
            tracing::info!(?action, "reconciling");
            self.act(action);
        }
        self.publish();
        Ok(())
    }

    /// One from a deposed leader does not take the tasks back to an earlier generation.
    fn learn_members(&mut self, now: Arc<pb::Membership>) {
        let first = Id::from(now.id);
        for (id, attempt) in &self.attempts {
            if id.first_launch() == first && attempt.generation() < Some(now.generation) {
                attempt.tell_members(&now);
            }
        }
        self.memberships.insert(first, now);
    }

    /// A cluster that has been restored from a backup counts on from the generations that it had then.
    fn rewind_members(&self) {
        for (id, attempt) in &self.attempts {
            self.memberships.get(&id.first_launch()).into_iter().for_each(|now| attempt.tell_members(now));
        }
    }

    fn confirm(&self, sent_ms: u64, ack: &pb::Ack) {
        let fenced = self.attempts.values().filter(|attempt| attempt.is_fenced);
        fenced.for_each(|attempt| attempt.orders.send_modify(|orders| orders.confirmed_ms = sent_ms));
        let permitted = ack.permitted.iter().filter_map(|id| self.attempts.get(&Some(*id).into()));
        permitted.for_each(|attempt| attempt.renew(Permit::from_leader(sent_ms, ack.permit_ms)));
        self.needs.send_modify(|needs| needs.confirmed_ms = Some(sent_ms));
    }

    pub(crate) fn record_witnesses(&mut self, witnesses: pb::Witnesses) {
        if std::mem::replace(&mut self.witnesses, witnesses) == self.witnesses {
            return;
        }
        self.needs.send_modify(|needs| needs.panel = self.witnesses.panel.clone());
        let path = self.host.folder.join(witness::FILE);
        if let Err(error) = record::save(&path, Survive::Crash, &self.witnesses) {
            // The next daemon must not go by a panel that this one has given up.
            let _ = std::fs::remove_file(&path);
            tracing::error!(%error, "cannot record the witnesses");
        }
    }

    fn record_drain(&mut self, reason: Option<String>) {
        if self.drain == reason {
            return;
        }
        self.drain.clone_from(&reason);
        let path = self.host.folder.join(DRAIN_FILE);
        if let Err(error) = record::save(&path, Survive::PowerCut, &pb::DrainMark { reason }) {
            // The next daemon must not bring back a drain that has ended.
            let _ = std::fs::remove_file(&path);
            tracing::error!(%error, "cannot record the drain");
        }
    }

    /// Brings the report up to date, and what the daemon's other parts know.
    fn publish(&mut self) {
        self.needs.send_modify(|needs| needs.has_attempts = self.attempts.values().any(|one| one.needs_permit));
        update(&self.uses_gpus, self.attempts.values().any(Attended::uses_gpus));
        let board = self.host.health.board.borrow();
        let condition = board.condition(rackem_supervisor::uptime_ms(), self.host.settings.health.settle_time.0);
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
        let notes = notes::of(&board);
        if self.notes.as_ref() != Some(&notes) {
            notes::save(&self.host, self.notes.insert(notes));
        }
        for advice in condition.advice.iter().filter(|advice| !self.condition.advice.contains(advice)) {
            tracing::warn!("{advice}");
        }
        if std::mem::replace(&mut self.condition, condition) != self.condition {
            let troubles: Vec<&str> = self.condition.troubles.iter().map(|trouble| &*trouble.message).collect();
            match (&self.condition.fault, &self.condition.cut_off) {
                (None, None) if troubles.is_empty() => tracing::info!("the node is well"),
                (fault, cut_off) => tracing::warn!(fault, cut_off, ?troubles, "the node is not well"),
            }
        }
        let report = pb::Report {
            boot_id: self.host.boot_id.clone(),
            acted_on: Some(wire_position(self.reconciler.position())),
            held: self.attempts.values().map(|attempt| attempt.held.clone()).collect(),
            inventory: Some(board.whole_inventory(&self.condition)),
            fault: self.condition.fault.clone(),
            feature_level: rackem_proto::NODE_FEATURE_LEVEL,
            troubles: self.condition.troubles.clone(),
            repaired: board.repaired.clone(),
            failing_checks: board.failing_checks(),
            rechecked: board.rechecked,
            drain: self.drain.clone(),
            witness_port: (self.witnesses.port != 0).then_some(self.witnesses.port),
            reaches_panel: self.reaches_panel,
            advice: self.condition.advice.clone(),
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
        let (attempts, epoch) =
            (Vec::from_iter(goals.keys().map(|id| id.first_launch())), self.reconciler.position().epoch);
        if self.reconciler.desire(position(desired.position), goals) {
            self.memberships.retain(|id, _| attempts.contains(id));
            if self.reconciler.position().epoch > epoch {
                self.rewind_members();
            }
            self.launches.retain(|id, _| to_prepare.contains(id));
            for pb::Wanted { id, warn_after_ms, announcement, segment_port, stalled_since_ms, .. } in desired.attempts {
                let Some(attempt) = self.attempts.get(&id.into()) else { continue };
                attempt.orders.send_if_modified(|orders| {
                    // These go down with the orders to stop and to run.
                    (orders.announcement, orders.segment_port) = (announcement, segment_port);
                    let before = (orders.warn_after_ms, orders.stalled_since_ms);
                    (orders.warn_after_ms, orders.stalled_since_ms) = (warn_after_ms, stalled_since_ms);
                    before != (warn_after_ms, stalled_since_ms)
                });
            }
            (self.cluster_id, self.repair_order) = (desired.cluster_id, desired.repair);
            self.reboot_order = desired.reboot;
            self.record_drain(desired.drain);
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
                self.host.meters.forget(id);
                // If this fails, the next daemon finds the attempt over and forgets it again.
                let _ = std::fs::remove_dir_all(self.host.attempt(id).0);
                self.forgotten.send_replace(());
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
        hosts_for: gang::first(launch, 1).pop().filter(|_| rackem_supervisor::first_step::only_hosts(launch)),
    }
}

fn position(wire: Option<pb::Position>) -> Position {
    wire.map_or_else(Position::default, |pb::Position { epoch, index }| Position { epoch, index })
}

fn wire_position(Position { epoch, index }: Position) -> pb::Position {
    pb::Position { epoch, index }
}
