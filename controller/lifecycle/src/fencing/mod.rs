//! Decides when a silent node's tasks are certain to be frozen, so that their job may start elsewhere.
//!
//! Tasks run only while their node holds a permit. The leader renews it, and so does a majority of the witnesses
//! that has no leader either. A node is fenced once, for the length of a permit, it has had no renewal from this
//! leader and enough witnesses have been led to deny it a majority. They then never vouch for it again, because
//! they have heard a leader since its permit lapsed.

mod appointment;

use std::collections::{BTreeMap, BTreeSet};

use rackem_state::command::{Exempt, ExemptStep, Fence, Retire};
use rackem_state::{Command, Exemption, Hold, Liveness, Node, NodeName, Panel, Policy, Span, State, Time};

use self::appointment::Candidates;
use crate::gangs::View;
use crate::{CONFIRMATION_AGE, Report};

/// How often silent nodes and replaced panels are looked at.
const SWEEP: Span = Span(100);
/// A shorter permit would lapse in an election.
const SHORTEST_PERMIT: Span = Span::secs(2);

/// The time that a supervisor gets to freeze its tasks.
fn margin(permit: Span) -> Span {
    Span(permit.0 / 10).max(Span::secs(1))
}

/// As long as lets a node be fenced by the time that it is declared down.
fn permit(policy: &Policy) -> Span {
    let timeout = policy.node_timeout;
    Span(timeout.0.saturating_sub(margin(timeout).0 + timeout.0 / 100)).max(SHORTEST_PERMIT)
}

/// One part in a hundred is for clocks that run at different rates.
fn at_the_most(span: Span) -> Span {
    Span(span.0 + span.0 / 100)
}

/// A time in which a node, as a witness, renewed nobody's permit, and at whose end it had a leader.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Testimony {
    from: Time,
    until: Time,
}

impl Testimony {
    /// From a report that came at `heard`. It says that the node had not vouched for anyone for `unvouched`,
    /// and that it has had this leader's answer of the time `led`.
    pub fn new(heard: Time, unvouched: Span, led: Time) -> Testimony {
        let at_least = unvouched.0 - unvouched.0 / 100;
        Testimony { from: Time(heard.0.saturating_sub(at_least)), until: led }
    }
}

#[derive(Default)]
pub(crate) struct Fencing {
    testimonies: BTreeMap<NodeName, Testimony>,
    candidates: Candidates,
    /// The nodes that are down, and whose tasks may still be running.
    unfenced: BTreeSet<NodeName>,
    /// The oldest panel, and since when no node has gone by it.
    abandoned: Option<(u64, Time)>,
    next_sweep: Option<Time>,
}

impl Fencing {
    pub fn testify(&mut self, node: &NodeName, testimony: Testimony) {
        self.testimonies.insert(node.clone(), testimony);
    }

    /// Cluster time may have stepped, so nothing that was timed by it still counts.
    pub fn forget_times(&mut self) {
        self.testimonies.clear();
        self.abandoned = None;
    }

    pub fn next_wake(&self) -> Option<Time> {
        self.next_sweep
    }

    pub fn plan(&mut self, view: View, changed: &BTreeSet<NodeName>) -> Vec<Command> {
        let View { state, now, .. } = view;
        let mut commands = Vec::new();
        let mut is_due = self.next_sweep.is_none_or(|sweep| sweep <= now);
        for node in changed.iter().filter_map(|name| state.node(name)).filter(|_| state.at_level(3)) {
            commands.extend(view.report(&node.name).and_then(|report| exemption(node, report)));
            if node.liveness == Liveness::Down && node.holds.iter().any(Hold::awaits_fence) {
                is_due |= self.unfenced.insert(node.name.clone());
            } else {
                self.unfenced.remove(&node.name);
            }
        }
        if is_due {
            self.unfenced.retain(|name| state.node(name).is_some());
            let silent = self.unfenced.iter().filter_map(|name| state.node(name));
            let frozen = silent.filter(|node| self.frozen_by(view, node).is_some_and(|time| time <= now));
            commands.extend(frozen.map(|node| Command::Fence(Fence { node: node.name.clone() })));
            commands.extend(self.retire(view));
            let has_work = !self.unfenced.is_empty() || state.panels().len() > 1;
            self.next_sweep = has_work.then_some(now + SWEEP);
        }
        commands
    }

    /// A new panel, if the current one has lost a witness, could be better spread, or has another permit than it should.
    pub fn appoint(
        &mut self,
        state: &State,
        reports: &BTreeMap<NodeName, Report>,
        changed: &BTreeSet<NodeName>,
    ) -> Option<Command> {
        self.candidates.follow(state, reports, changed);
        self.candidates.appointment(state, permit(state.policy())).map(Command::Appoint)
    }

    /// When the node's tasks are frozen at the latest. `None` while they may be running under its witnesses' permit.
    fn frozen_by(&self, view: View, node: &Node) -> Option<Time> {
        if node.exemption.is_some() {
            return None;
        }
        let first = node.holds.iter().filter(|hold| hold.awaits_fence()).filter_map(|hold| hold.panel).min()?;
        let panels = Vec::from_iter(view.state.panels().iter().filter(|panel| panel.generation >= first));
        let permit = at_the_most(panels.iter().map(|panel| panel.permit).max()?);
        // A deposed leader may have renewed it for a moment after this one's election.
        let renewed = view.watch.last_heard(&node.name).max(view.watch.began() + CONFIRMATION_AGE);
        // The node may pass from one panel to the next at any time, so all must deny it at once.
        let testimonies = panels.iter().flat_map(|panel| self.testimonies_of(panel));
        let starts = testimonies.map(|testimony| testimony.from.max(renewed)).chain([renewed]);
        let start = starts.filter(|start| panels.iter().all(|panel| self.denies(panel, *start, permit))).min()?;
        Some(start + permit + margin(permit))
    }

    fn testimonies_of(&self, panel: &Panel) -> impl Iterator<Item = Testimony> {
        panel.witnesses.iter().filter_map(|seat| self.testimonies.get(&seat.node).copied())
    }

    /// Whether no majority of the panel can have vouched for anyone in this time.
    fn denies(&self, panel: &Panel, start: Time, length: Span) -> bool {
        let led = self.testimonies_of(panel).filter(|one| one.from <= start && start + length <= one.until);
        led.count() * 2 >= panel.witnesses.len()
    }

    /// Drops the oldest panel once every node that had a permit of it goes by a later one.
    fn retire(&mut self, view: View) -> Option<Command> {
        let [old, next, ..] = view.state.panels() else { return None };
        let since = self.abandoned.filter(|(generation, _)| *generation == old.generation).map(|(_, since)| since);
        let may_go_by_it = |node: &&std::sync::Arc<Node>| {
            let has_permit = |hold: &Hold| hold.awaits_fence() && hold.panel <= Some(old.generation);
            node.holds.iter().any(has_permit)
                && view.report(&node.name).is_none_or(|report| report.acted_on < next.generation)
        };
        if since.is_none() && view.state.nodes().any(|node| may_go_by_it(&node)) {
            return None;
        }
        let (_, since) = *self.abandoned.insert((old.generation, since.unwrap_or(view.now)));
        let is_shortened = view.state.panels().iter().any(|later| later.permit < old.permit);
        let has_run_out = !is_shortened || since + at_the_most(old.permit) + margin(old.permit) <= view.now;
        has_run_out.then_some(Command::Retire(Retire { generation: old.generation }))
    }
}

/// An exemption is logged before the node hears of it, and ends only after the node has given it up.
fn exemption(node: &Node, report: &Report) -> Option<Command> {
    let step = match (node.exemption, report.witness.reaches_panel) {
        (None | Some(Exemption { revoked_at: Some(_) }), Some(false)) => ExemptStep::Grant,
        (Some(Exemption { revoked_at: None }), Some(true)) => ExemptStep::Revoke,
        (Some(Exemption { revoked_at: Some(index) }), _) if report.acted_on >= index => ExemptStep::End,
        _ => return None,
    };
    Some(Command::Exempt(Exempt { node: node.name.clone(), step }))
}
