//! A node's daemon around the real reconciler, and the network between it and the leaders.

mod health;
mod permits;
mod supervisor;

use std::collections::BTreeMap;
use std::sync::Arc;

use rackem_lifecycle::{Order, RepairOrder, Report, WitnessReport};
use rackem_node_daemon::reconciler::{Action, Goal, Position, Reconciler};
use rackem_proto::node as pb;
use rackem_state::{AttemptId, Inventory, JobId, LaunchId, LaunchNumber, NodeName, bench};
use rackem_supervisor::Id;
use rackem_supervisor::countdown::Notice;
use rackem_supervisor::permit::Permit;
use rand::RngExt;
use rand::seq::IndexedRandom;

pub use self::health::Flaw;
use self::health::Health;
pub use self::permits::Panel;
use self::permits::Permits;
pub use self::supervisor::Launch;
use self::supervisor::Supervisor;
use super::World;
use super::sessions::Stream;
use crate::workload::CHANNELS;

#[derive(Clone)]
pub enum Message {
    Ack {
        pace_ms: u64,
        confirmed: Option<Confirmation>,
    },
    Desired {
        position: Position,
        orders: Vec<(LaunchId, Order)>,
        launches: Vec<(LaunchId, Launch)>,
        repair: Option<RepairOrder>,
        panel: Option<Panel>,
        recheck: u64,
    },
    Closed,
}

/// From a leader that takes itself to have a quorum.
#[derive(Clone)]
pub struct Confirmation {
    /// The report's.
    pub sent_ms: u64,
    pub leader_ms: u64,
    pub permitted: Vec<LaunchId>,
    pub permit_ms: u64,
}

pub struct Heartbeat {
    pub sequence: u64,
    pub sent_ms: u64,
    pub epoch: u64,
    pub report: Report,
    pub testimony: Option<pb::Testimony>,
    /// From the one before it.
    pub changed: bool,
}

struct Link {
    stream: Stream,
    sequence: u64,
    heard: u64,
    spoke: u64,
    pace_ms: u64,
    last: Option<(u64, Report)>,
    leader_ms: Option<u64>,
}

struct Daemon {
    reconciler: Reconciler,
    launches: BTreeMap<Id, Launch>,
    order: Option<pb::RepairOrder>,
    link: Option<Link>,
    permits: Permits,
}

pub struct Node {
    pub name: NodeName,
    inventory: Arc<Inventory>,
    boot: u32,
    daemon: Option<Daemon>,
    /// These two outlive a daemon, and not a reboot.
    position: Position,
    supervisors: BTreeMap<Id, Supervisor>,
    /// This outlives both.
    panel: Option<Panel>,
    pub health: Health,
    /// How many faults block each direction, and how many lose some messages.
    pub deaf: i32,
    pub mute: i32,
    pub lossy: i32,
    /// How many cut it from the controllers alone, and from the other nodes alone.
    pub leaderless: i32,
    pub secluded: i32,
    /// Every attempt that has ever prepared here.
    prepared: Vec<Id>,
}

fn id(LaunchId { attempt, number }: LaunchId) -> Id {
    Id { job: attempt.job.0, attempt: attempt.number, launch: number.0 }
}

impl Node {
    pub fn new(name: &str, rack: u32) -> Node {
        let tray = bench::tray(name, &format!("r{rack}"));
        let inventory = Arc::new(Inventory { imex_channels: CHANNELS, ..Inventory::clone(&tray.inventory) });
        let (position, supervisors, prepared) = Default::default();
        Node {
            name: tray.node,
            inventory,
            boot: 0,
            daemon: None,
            position,
            supervisors,
            panel: None,
            health: Health::default(),
            deaf: 0,
            mute: 0,
            lossy: 0,
            leaderless: 0,
            secluded: 0,
            prepared,
        }
    }

    fn boot_id(&self) -> String {
        self.boot.to_string()
    }

    fn hears_controllers(&self) -> bool {
        self.deaf + self.leaderless == 0
    }

    fn reaches_controllers(&self) -> bool {
        self.mute + self.leaderless == 0
    }

    fn link(&mut self) -> Option<&mut Link> {
        self.daemon.as_mut()?.link.as_mut()
    }

    pub fn leftovers(&self) -> Vec<(&Id, &rackem_lifecycle::Progress)> {
        self.supervisors.iter().map(|(id, one)| (id, &one.progress)).collect()
    }

    pub fn has_daemon(&self) -> bool {
        self.daemon.is_some()
    }

    /// The places in the history of those that are alive and not frozen.
    pub fn running_tasks(&self) -> impl Iterator<Item = usize> {
        self.supervisors.values().filter(|one| one.frozen_at.is_none()).filter_map(|one| one.task)
    }
}

impl World {
    fn latency(&mut self) -> u64 {
        if self.one_in(25) { self.random.random_range(20..400) } else { self.random.random_range(1..6) }
    }

    pub(super) fn start_daemon(&mut self, n: usize) {
        let node = &mut self.nodes[n];
        let mut reconciler = Reconciler::resume(node.position, node.supervisors.keys().copied());
        node.supervisors.iter().filter(|(_, one)| one.progress.gone).for_each(|(id, _)| reconciler.gone(*id));
        node.daemon = Some(Daemon {
            reconciler,
            launches: BTreeMap::new(),
            order: None,
            link: None,
            permits: Permits::new(self.now),
        });
        self.sit(n);
        self.repair(n);
        self.dial(n);
    }

    pub(super) fn kill_daemon(&mut self, n: usize) {
        self.drop_link(n);
        self.nodes[n].daemon = None;
    }

    pub(super) fn power_off(&mut self, n: usize) {
        self.lose_power_in_repair(n);
        let (now, node) = (self.micros(), &mut self.nodes[n]);
        node.running_tasks().for_each(|task| self.history.tasks[task].last_seen = now);
        for task in node.supervisors.values().filter_map(Supervisor::frozen_task) {
            self.history.tasks[task].stopped_frozen.get_or_insert(now);
        }
        (node.boot, node.daemon, node.position, node.supervisors) =
            (node.boot + 1, None, Position::default(), BTreeMap::new());
    }

    fn drop_link(&mut self, n: usize) {
        let Some(link) = self.nodes[n].daemon.as_mut().and_then(|daemon| daemon.link.take()) else { return };
        if self.nodes[n].reaches_controllers() {
            self.within(1..20, move |world| world.hang_up(n, link.stream));
        }
        self.within(30..500, move |world| world.dial(n));
    }

    fn dial(&mut self, n: usize) {
        let (now, term) = (self.now, self.controllers.terms().choose(&mut self.random).copied());
        let Some(daemon) = self.nodes[n].daemon.as_mut().filter(|daemon| daemon.link.is_none()) else { return };
        let Some(term) = term else { return self.within(100..500, move |world| world.dial(n)) };
        let stream = (term, self.scheduled);
        daemon.link =
            Some(Link { stream, sequence: 0, heard: now, spoke: now, pace_ms: 800, last: None, leader_ms: None });
        self.report(n, true);
        self.beat(n, stream);
    }

    fn beat(&mut self, n: usize, stream: Stream) {
        let now = self.now;
        let Some(link) = self.nodes[n].link().filter(|link| link.stream == stream) else { return };
        let (pace_ms, is_due) = (link.pace_ms, now >= link.spoke + link.pace_ms);
        let wait = if is_due { pace_ms } else { link.spoke + pace_ms - now };
        if now >= link.heard + (pace_ms * 3).max(1_000) {
            return self.drop_link(n);
        }
        if is_due {
            self.report(n, true);
        }
        self.after(wait, move |world| world.beat(n, stream));
    }

    fn report(&mut self, n: usize, even_unchanged: bool) {
        let (now, node) = (self.now, &mut self.nodes[n]);
        let boot_id = node.boot_id();
        let Some(Daemon { reconciler, order, link: Some(link), permits, .. }) = &mut node.daemon else { return };
        let Position { epoch, index: acted_on } = reconciler.position();
        let held = node.supervisors.iter().map(|(id, one)| {
            (AttemptId { job: JobId(id.job), number: id.attempt }.launch(LaunchNumber(id.launch)), one.report())
        });
        let report = Report {
            drain: None,
            boot_id,
            acted_on,
            inventory: node.inventory.clone(),
            fault: node.health.fault(),
            troubles: node.health.troubles(),
            repaired: node.health.repaired(order.as_ref()),
            held: held.map(|(id, progress)| (id, progress.into())).collect(),
            failing_checks: node.health.failing_checks(),
            rechecked: node.health.rechecked,
            witness: WitnessReport { port: Some(1), reaches_panel: permits.reaches_panel() },
        };
        let changed = link.last.as_ref().is_none_or(|last| (last.0, &last.1) != (epoch, &report));
        if !changed && !even_unchanged {
            return;
        }
        if changed {
            link.last = Some((epoch, report.clone()));
        }
        let unvouched_ms = permits.witness.unvouched_ms(now);
        let testimony = link.leader_ms.map(|leader_ms| pb::Testimony { unvouched_ms, leader_ms });
        let (stream, heartbeat) =
            (link.stream, Heartbeat { sequence: link.sequence, sent_ms: now, epoch, report, testimony, changed });
        (link.sequence, link.spoke) = (link.sequence + 1, now);
        if node.reaches_controllers() && !(node.lossy > 0 && self.one_in(4)) {
            let latency = self.latency();
            self.after(latency, move |world| world.hear(n, stream, heartbeat));
        }
    }

    /// A stream loses no message and then goes on, so a loss breaks it. Any message may still turn up late.
    pub(super) fn tell(&mut self, n: usize, stream: Stream, boot_id: &str, message: Message) {
        let boot = self.nodes[n].boot;
        if self.nodes[n].boot_id() != boot_id {
            return;
        }
        if self.one_in(30) {
            let copy = message.clone();
            self.within(0..6_000, move |world| world.receive(n, boot, None, copy));
        }
        let latency = self.latency();
        self.after(latency, move |world| {
            if world.nodes[n].hears_controllers() && !(world.nodes[n].lossy > 0 && world.one_in(4)) {
                world.receive(n, boot, Some(stream), message);
            } else if matches!(message, Message::Desired { .. }) {
                world.within(0..1_000, move |world| world.hang_up(n, stream));
            }
        });
    }

    fn receive(&mut self, n: usize, boot: u32, stream: Option<Stream>, message: Message) {
        let (now, node) = (self.now, &mut self.nodes[n]);
        let arrives = node.boot == boot && node.hears_controllers();
        let Some(daemon) = node.daemon.as_mut().filter(|_| arrives) else { return };
        let mut link = daemon.link.as_mut().filter(|link| Some(link.stream) == stream);
        link.iter_mut().for_each(|link| link.heard = now);
        match message {
            Message::Closed if link.is_some() => self.drop_link(n),
            Message::Closed => {}
            Message::Ack { pace_ms, confirmed } => {
                link.iter_mut().for_each(|link| link.pace_ms = pace_ms);
                let Some(Confirmation { sent_ms, leader_ms, permitted, permit_ms }) = confirmed else { return };
                if let Some(link) = link {
                    link.leader_ms = Some(leader_ms);
                    daemon.permits.hear_leader(sent_ms, now);
                }
                let fences = node.supervisors.values_mut().filter_map(|one| one.fence.as_mut());
                fences.for_each(|fence| fence.renew(sent_ms, now));
                let renewal = Permit::from_leader(sent_ms, permit_ms);
                permitted.into_iter().for_each(|attempt| self.renew(n, id(attempt), renewal));
            }
            Message::Desired { position, orders, launches, repair, panel, recheck } => {
                let goal = |order| match order {
                    Order::Prepare => Goal::Prepare,
                    Order::Run { master_port, .. } => Goal::Run { master_port },
                    Order::Stop { warning, grace } => {
                        Goal::Stop(Notice { warning_ms: warning.map(|lead| lead.0), grace_ms: grace.0 })
                    }
                };
                if daemon
                    .reconciler
                    .desire(position, orders.into_iter().map(|(attempt, order)| (id(attempt), goal(order))).collect())
                {
                    node.position = position;
                    daemon.order = repair.map(|RepairOrder { number, only_check, cause }| pb::RepairOrder {
                        id: number,
                        only_check,
                        cause,
                    });
                    daemon.launches = launches.into_iter().map(|(attempt, launch)| (id(attempt), launch)).collect();
                    if std::mem::replace(&mut node.panel, panel) != node.panel {
                        self.sit(n);
                    }
                    self.recheck(n, recheck);
                }
                self.reconcile(n);
            }
        }
    }

    /// After any change on the node.
    fn reconcile(&mut self, n: usize) {
        loop {
            let node = &mut self.nodes[n];
            let Some(daemon) = &mut node.daemon else { return };
            node.supervisors
                .iter()
                .filter(|(_, one)| one.progress.gone)
                .for_each(|(id, _)| daemon.reconciler.gone(*id));
            let actions = daemon.reconciler.actions();
            if actions.is_empty() {
                self.repair(n);
                return self.report(n, false);
            }
            for action in actions {
                match action {
                    Action::Prepare(id) => {
                        let launch = self.nodes[n].daemon.as_mut().and_then(|daemon| daemon.launches.remove(&id));
                        self.supervise(n, id, launch);
                    }
                    Action::Sweep(id) => self.supervise(n, id, None),
                    Action::Order(id, goal) => self.order(n, id, goal),
                    Action::Forget(id) => drop(self.nodes[n].supervisors.remove(&id)),
                }
            }
        }
    }
}
