//! Decisions about nodes: register them, and mark them suspect, down or alive.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rackem_state::command::{EndBackoff, Register, SetLiveness};
use rackem_state::{Command, Liveness, Node, NodeName, Policy, Span, State, Time};

use crate::Report;

/// How often the nodes that may need a decision are looked at.
const SWEEP: Span = Span(250);
/// Fewer silent nodes than this are never taken for a fault of the controller's own network.
const MASS_SILENCE_NODES: usize = 4;

pub fn heartbeat_interval(policy: &Policy) -> Span {
    Span(policy.node_timeout.0 / 10).min(Span::secs(1))
}

/// A node that is silent for this long gets no new work.
pub fn suspect_after(policy: &Policy) -> Span {
    Span(policy.node_timeout.0 / 2).min(Span::secs(5))
}

struct Contact {
    heard: Time,
    attached: bool,
}

pub(crate) struct Watch {
    /// The clock of a node that this leader has never heard from.
    since: Time,
    contacts: BTreeMap<NodeName, Contact>,
    /// The same, the longest silent first.
    by_age: BTreeSet<(Time, NodeName)>,
    /// At least the nodes that are not alive, are backing off, or have no stream. A sweep adds the silent.
    doubtful: BTreeSet<NodeName>,
    /// When most nodes were last silent together.
    mass_silence: Time,
    next_sweep: Time,
}

impl Watch {
    pub fn new(now: Time) -> Watch {
        let (contacts, by_age, doubtful) = Default::default();
        Watch { since: now, contacts, by_age, doubtful, mass_silence: Time(0), next_sweep: now }
    }

    pub fn heard(&mut self, node: &NodeName, at: Time) {
        if let Some(old) = self.contacts.insert(node.clone(), Contact { heard: at, attached: true }) {
            self.by_age.remove(&(old.heard, node.clone()));
        }
        self.by_age.insert((at, node.clone()));
    }

    pub fn detached(&mut self, node: &NodeName) {
        if let Some(contact) = self.contacts.get_mut(node) {
            contact.attached = false;
            self.doubtful.insert(node.clone());
            self.next_sweep = Time(0);
        }
    }

    pub fn excuse(&mut self, pause: Span, now: Time) {
        for clock in self.contacts.values_mut().map(|contact| &mut contact.heard).chain([&mut self.since]) {
            *clock = (*clock + pause).min(now);
        }
        self.by_age = self.contacts.iter().map(|(name, contact)| (contact.heard, name.clone())).collect();
    }

    pub fn next_wake(&self) -> Time {
        self.next_sweep
    }

    pub fn plan(
        &mut self,
        state: &State,
        reports: &BTreeMap<NodeName, Report>,
        changed: &BTreeSet<NodeName>,
        now: Time,
    ) -> Vec<Command> {
        let policy = state.policy();
        let mut commands = Vec::new();
        // A registration also says that the node is alive, so one that is due waits for a heartbeat.
        let mut registered = BTreeSet::new();
        let mut register = |name: &NodeName, commands: &mut Vec<Command>| {
            let due = reports.get(name).and_then(|report| registration(state, name, report));
            let is_due = due.is_some();
            commands.extend(due.filter(|_| registered.insert(name.clone())).map(Command::Register));
            is_due
        };
        for name in changed.iter().filter(|name| self.is_answering(name, policy, now)) {
            register(name, &mut commands);
        }
        let news = Vec::from_iter(changed.iter().filter(|name| self.is_doubtful(state, name, now)).cloned());
        self.doubtful.extend(news);
        if now < self.next_sweep {
            return commands;
        }
        self.next_sweep = now + SWEEP;

        let silent = self.by_age.iter().take_while(|(heard, _)| now.since(*heard) >= suspect_after(policy));
        self.doubtful.extend(silent.map(|(_, name)| name.clone()));
        let doubtful = std::mem::take(&mut self.doubtful);
        self.doubtful = doubtful.into_iter().filter(|name| self.is_doubtful(state, name, now)).collect();
        let nodes = Vec::from_iter(self.doubtful.iter().filter_map(|name| state.node(name)));
        let (down, up): (Vec<&Node>, _) =
            nodes.iter().map(|node| &***node).partition(|node| node.liveness == Liveness::Down);
        let silent = up.iter().filter(|node| self.is_silent(&node.name, policy, now)).count();
        if silent >= MASS_SILENCE_NODES && silent * 2 > state.node_count() - down.len() {
            self.mass_silence = now;
        }
        for node in nodes {
            let liveness = self.judge(node, policy, now);
            if liveness != node.liveness && !(liveness == Liveness::Alive && register(&node.name, &mut commands)) {
                commands.push(Command::SetLiveness(SetLiveness {
                    node: node.name.clone(),
                    liveness,
                    last_lines: Vec::new(),
                }));
            }
            if node.backoff.as_ref().is_some_and(|backoff| backoff.until <= now) {
                commands.push(Command::EndBackoff(EndBackoff { node: node.name.clone() }));
            }
        }
        commands
    }

    fn is_doubtful(&self, state: &State, name: &NodeName, now: Time) -> bool {
        state.node(name).is_some_and(|node| {
            node.liveness != Liveness::Alive || node.backoff.is_some() || !self.is_answering(name, state.policy(), now)
        })
    }

    /// When this leader began to listen.
    pub fn began(&self) -> Time {
        self.since
    }

    pub fn last_heard(&self, node: &NodeName) -> Time {
        self.contacts.get(node).map_or(self.since, |contact| contact.heard)
    }

    fn is_silent(&self, node: &NodeName, policy: &Policy, now: Time) -> bool {
        self.contacts.get(node).is_some_and(|contact| !contact.attached)
            || now.since(self.last_heard(node)) >= suspect_after(policy)
    }

    fn is_answering(&self, node: &NodeName, policy: &Policy, now: Time) -> bool {
        self.contacts.contains_key(node) && !self.is_silent(node, policy, now)
    }

    fn judge(&self, node: &Node, policy: &Policy, now: Time) -> Liveness {
        if self.is_answering(&node.name, policy, now) {
            return Liveness::Alive;
        }
        if node.liveness == Liveness::Down || !self.is_silent(&node.name, policy, now) {
            return node.liveness;
        }
        // As a mass silence ends, the last nodes to come back get a whole `node_timeout` to do so.
        let heard = self.last_heard(&node.name);
        let timed_out = now.since(heard.max(self.mass_silence)) >= policy.node_timeout
            || now.since(heard) >= policy.lost_timeout.max(policy.node_timeout);
        if timed_out { Liveness::Down } else { Liveness::Suspect }
    }
}

/// What to log, if the node's report differs from the state.
fn registration(state: &State, name: &NodeName, report: &Report) -> Option<Register> {
    if state.node(name).is_none() && state.is_shut_out(name) {
        return None;
    }
    let (mut inventory, mut fault) = (report.inventory.clone(), report.fault.clone());
    if let Some(node) = state.node(name) {
        let same_boot = node.boot_id == report.boot_id;
        let has_failed = report.troubles.iter().any(|trouble| trouble.fatal);
        if same_boot && node.inventory.gpus != inventory.gpus && !node.holds.is_empty() && !has_failed {
            fault =
                fault.or_else(|| Some("its GPUs have changed; it takes work again once its jobs have ended".into()));
        }
        // Its IMEX domain's list must not change, and then change back, because it has lost its fabric for a while.
        if inventory.fabric.is_none() && node.inventory.imex.is_some() {
            Arc::make_mut(&mut inventory).imex = node.inventory.imex.clone();
        }
        // A faulty node cannot see all that it has. It keeps its block, or jobs would be refused as impossible.
        if fault.is_some() || has_failed {
            let imex = inventory.imex.clone().filter(|imex| Some(imex) != node.inventory.imex.as_ref());
            inventory = node.inventory.clone();
            if imex.is_some() {
                Arc::make_mut(&mut inventory).imex = imex;
            }
        }
        if same_boot && node.inventory == inventory && node.fault == fault {
            return None;
        }
    }
    Some(Register { node: name.clone(), boot_id: report.boot_id.clone(), inventory, fault })
}
