//! A node's trouble and a stand-in for its repair hook, around the real ledger of orders.

use rackem_lifecycle::Repaired;
use rackem_node_daemon::repair::Ledger;
use rackem_proto::node::RepairOrder;
use rackem_state::Trouble;

use crate::history::{Fault, Harm, Hook};
use crate::sim::World;
use crate::workload::{Remedy, Sickness};

#[derive(Clone, Copy, PartialEq, Eq)]
enum HookState {
    /// Its place in the history.
    Running(usize),
    Ended(Remedy),
}

const CHECK: &str = "check site";
/// Between two runs of it.
const CHECK_INTERVAL_MS: u64 = 3_000;

/// What keeps every attempt from preparing on a node, and shows in no check.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Flaw {
    LostFolder,
    RefusingProlog,
}

#[derive(Default)]
pub struct Health {
    pub flaw: Option<Flaw>,
    /// Whether the operator's fatal check would fail now, and whether its last run did.
    is_check_broken: bool,
    has_failed_check: bool,
    /// The leader's last request to run it that has been met.
    pub rechecked: u64,
    /// With its place in the history. A reboot ends it.
    sickness: Option<(Sickness, usize)>,
    /// The kernel has logged nothing, and NVML has not been asked yet.
    is_hidden: bool,
    /// For the unfinished order. It outlives a daemon, and not a reboot.
    hook: Option<HookState>,
    /// It outlives both.
    ledger: Ledger,
}

impl Health {
    pub fn is_sick(&self) -> bool {
        self.sickness.is_some()
    }

    /// The daemon asks NVML.
    pub fn look(&mut self) {
        self.is_hidden = false;
    }

    pub fn troubles(&self) -> Vec<Trouble> {
        let trouble =
            |(one, _): &(Sickness, _)| Trouble { check: "xid".into(), fatal: one.fatal, message: "an Xid".into() };
        let failed = |check| Trouble { check, fatal: true, message: "it has failed".into() };
        let xids = self.sickness.iter().filter(|_| !self.is_hidden).map(trouble);
        xids.chain(self.failing_checks().into_iter().map(failed)).collect()
    }

    pub fn failing_checks(&self) -> Vec<String> {
        Vec::from_iter(self.has_failed_check.then(|| CHECK.into()))
    }

    fn run_check(&mut self) {
        self.has_failed_check = self.is_check_broken;
    }

    /// While there is one, no attempt can prepare.
    pub fn fault(&self) -> Option<String> {
        let is_fatal = self.sickness.is_some_and(|(sickness, _)| sickness.fatal && !self.is_hidden);
        (is_fatal || self.has_failed_check || self.ledger.unfinished().is_some()).then(|| "it is not well".into())
    }

    pub fn repaired(&self, order: Option<&RepairOrder>) -> Option<Repaired> {
        self.ledger.answer(order).map(|done| Repaired { order: done.id, failure: done.failure })
    }
}

impl World {
    pub(in crate::sim) fn sicken(&mut self, n: usize, sickness: Sickness) {
        let (name, begin) = (self.nodes[n].name.to_string(), self.micros());
        self.nodes[n].health.sickness = Some((sickness, self.history.faults.len()));
        let harm = Harm::Sickens { node: name.clone(), fatal: sickness.fatal };
        self.history.faults.push(Fault { kind: "trouble".into(), target: name, harm, begin, end: u64::MAX / 2 });
        self.nodes[n].health.is_hidden = self.one_in(2);
        self.later(n, 0..5_000, move |world| world.nodes[n].health.look());
        if sickness.crashes {
            self.crash_tasks(n);
        }
        self.reconcile(n);
    }

    /// Each node finds out at its next run of the check.
    pub(in crate::sim) fn set_check(&mut self, is_broken: bool) {
        for n in 0..self.nodes.len() {
            self.nodes[n].health.is_check_broken = is_broken;
            self.within(0..CHECK_INTERVAL_MS, move |world| {
                world.nodes[n].health.run_check();
                world.reconcile(n);
            });
        }
    }

    pub(super) fn recheck(&mut self, n: usize, request: u64) {
        if request != self.nodes[n].health.rechecked {
            self.later(n, 5..300, move |world| {
                world.nodes[n].health.run_check();
                world.nodes[n].health.rechecked = request;
            });
        }
    }

    /// The node is kept from work for a moment after it.
    pub(super) fn note_failed_preparation(&mut self, n: usize) {
        let (name, now) = (self.nodes[n].name.to_string(), self.micros());
        let harm = Harm::Sickens { node: name.clone(), fatal: false };
        self.history.faults.push(Fault { kind: "failed preparation".into(), target: name, harm, begin: now, end: now });
    }

    fn cure(&mut self, n: usize) {
        if let Some((_, place)) = self.nodes[n].health.sickness.take() {
            self.history.faults[place].end = self.micros();
        }
    }

    pub(super) fn lose_power_in_repair(&mut self, n: usize) {
        if let Some(HookState::Running(place)) = self.nodes[n].health.hook.take() {
            self.history.hooks[place].ended = self.micros();
        }
        self.cure(n);
    }

    /// Does what the node's daemon would about its repair order.
    pub(super) fn repair(&mut self, n: usize) {
        let (boot_id, node) = (self.nodes[n].boot_id(), &mut self.nodes[n]);
        let Some(order) = node.daemon.as_ref().map(|daemon| daemon.order.clone()) else { return };
        let (health, is_empty) = (&mut node.health, node.supervisors.values().all(|one| one.progress.gone));
        let due = order.filter(|order| health.ledger.is_due(order, is_empty));
        let Some((unfinished, taken_in)) = health.ledger.unfinished() else {
            let Some(order) = due else { return };
            health.ledger.take(order, &boot_id);
            return self.repair(n);
        };
        let failure = match health.hook {
            _ if taken_in != boot_id => None,
            None if !unfinished.only_check => return self.run_hook(n, unfinished.id),
            None | Some(HookState::Ended(Remedy::Mends)) => {
                self.cure(n);
                None
            }
            Some(HookState::Ended(Remedy::Fails)) => Some("the repair hook failed".into()),
            Some(HookState::Ended(_)) if due.is_some() => Some("the node did not reboot".into()),
            Some(_) => return,
        };
        self.nodes[n].health.hook = None;
        self.nodes[n].health.ledger.finish(failure);
        self.repair(n);
    }

    fn run_hook(&mut self, n: usize, order: u64) {
        let (began, place, node) = (self.micros(), self.history.hooks.len(), &mut self.nodes[n]);
        let remedy = node.health.sickness.map_or(Remedy::Mends, |(sickness, _)| sickness.remedy);
        node.health.look();
        node.health.hook = Some(HookState::Running(place));
        let left_unwell = remedy != Remedy::Mends;
        self.history.hooks.push(Hook { node: node.name.to_string(), order, began, ended: began, left_unwell });
        self.later(n, 50..3_000, move |world| {
            world.history.hooks[place].ended = world.micros();
            world.nodes[n].health.hook = Some(HookState::Ended(remedy));
            if remedy == Remedy::Reboots {
                world.later(n, 100..3_000, move |world| world.reboot(n, 1_000));
            }
        });
    }
}
