//! A check that fails on many nodes together says more about itself, or about a service that they share, than about them.
//!
//! Those nodes take no new work. But nothing on them is stopped, and they are repaired only within the limits on drains.

use std::collections::{BTreeMap, BTreeSet};

use rackem_state::command::Recheck;
use rackem_state::{Command, Liveness, Node, NodeName, Span, State, Time, Trouble};

use super::FEW;
use crate::Report;
use crate::gangs::View;

/// Failures that begin within this of each other are together.
const TOGETHER: Span = Span::minutes(10);
/// When the common cause ends, the last node to notice gets this long before it is taken to be alone.
const RECOVERY: Span = Span::minutes(1);
/// For the nodes that are asked to run a check, which by default may take 30 s. If none has passed by then, it asks again.
const ANSWER_PATIENCE: Span = Span::secs(45);
/// So many are asked in the node's own block, and as many in others.
const ASKED: usize = 2;

/// The hardware's own signs are never doubted.
pub(crate) fn is_by_script(trouble: &Trouble) -> bool {
    trouble.check.starts_with("check ")
}

fn is_fatal_by_script(trouble: &Trouble) -> bool {
    trouble.fatal && is_by_script(trouble)
}

/// When one check began to fail, on each node where it does.
#[derive(Default)]
struct Onsets {
    by_node: BTreeMap<NodeName, Time>,
    in_order: BTreeSet<(Time, NodeName)>,
}

impl Onsets {
    fn insert(&mut self, node: &NodeName, time: Time) {
        let time = *self.by_node.entry(node.clone()).or_insert(time);
        self.in_order.insert((time, node.clone()));
    }

    fn remove(&mut self, node: &NodeName) {
        if let Some(time) = self.by_node.remove(node) {
            self.in_order.remove(&(time, node.clone()));
        }
    }

    fn has_company(&self, node: &NodeName, cluster_size: usize) -> bool {
        let Some(&onset) = self.by_node.get(node) else { return false };
        let earliest = Time(onset.0.saturating_sub(TOGETHER.0));
        let near = self.in_order.range((earliest, node.clone())..).take_while(|(time, _)| *time <= onset + TOGETHER);
        near.take(FEW).count() == FEW || (self.by_node.len() > 1 && self.by_node.len() * 2 > cluster_size)
    }
}

/// Nodes have been asked to run their checks.
struct Inquiry {
    stage: Stage,
    asked: Vec<NodeName>,
    /// The last log index before that.
    after: u64,
    deadline: Time,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// Only a node that passes shows that the check can.
    Others,
    /// Its last run may be from before a common cause ended.
    Itself,
}

impl Inquiry {
    fn open(view: View, stage: Stage, asked: Vec<NodeName>, commands: &mut Vec<Command>) -> Inquiry {
        commands.extend((!asked.is_empty()).then(|| Command::Recheck(Recheck { nodes: asked.clone() })));
        Inquiry { stage, asked, after: view.state.index(), deadline: view.now + ANSWER_PATIENCE }
    }

    fn answer<'a>(&self, view: View<'a>, name: &NodeName) -> Option<&'a Report> {
        view.report(name).filter(|report| report.rechecked > self.after)
    }

    fn awaits_answers(&self, view: View) -> bool {
        let is_alive = |name: &NodeName| view.state.node(name).is_some_and(|node| node.liveness == Liveness::Alive);
        let can_answer = |name: &NodeName| self.stage == Stage::Itself || is_alive(name);
        view.now < self.deadline && self.asked.iter().any(|name| can_answer(name) && self.answer(view, name).is_none())
    }

    fn has_a_pass(&self, view: View, checks: &[&String]) -> bool {
        let passes = |report: &Report| !report.failing_checks.iter().any(|check| checks.contains(&check));
        self.asked.iter().filter_map(|name| self.answer(view, name)).any(passes)
    }
}

/// Some nodes of its block, and some of others.
fn peers(state: &State, node: &Node) -> Vec<NodeName> {
    let others = || state.nodes().filter(|other| other.takes_work() && other.name != node.name);
    let beside = others().filter(|other| other.block == node.block).take(ASKED);
    let apart = others().filter(|other| other.block != node.block).take(ASKED);
    beside.chain(apart).map(|other| other.name.clone()).collect()
}

#[derive(Default)]
pub(crate) struct Checks {
    failing: BTreeMap<String, Onsets>,
    /// When each node's failure last had company.
    accompanied: BTreeMap<NodeName, Time>,
    inquiries: BTreeMap<NodeName, Inquiry>,
    /// The nodes whose scripts' fatal verdicts are taken as warnings for now.
    doubted: BTreeSet<NodeName>,
}

impl Checks {
    /// Takes in what these nodes' checks find now.
    pub fn follow(&mut self, view: View, changed: &BTreeSet<NodeName>) {
        for removed in changed.iter().filter(|name| view.state.node(name).is_none()) {
            self.failing.retain(|_, onsets| {
                onsets.remove(removed);
                !onsets.by_node.is_empty()
            });
            self.accompanied.remove(removed);
            self.inquiries.remove(removed);
            self.doubted.remove(removed);
        }
        for node in changed.iter().filter_map(|name| view.state.node(name)) {
            let found = node.troubles.iter().map(|found| (&found.trouble.check, found.since));
            let mut failing = BTreeMap::from_iter(found);
            if let Some(report) = view.report(&node.name) {
                let reported = report.failing_checks.iter().chain(report.troubles.iter().map(|trouble| &trouble.check));
                failing = reported.map(|check| (check, failing.get(check).copied().unwrap_or(view.now))).collect();
            }
            // One that has been found to be alone is no company for the next.
            if node.has_failed() || node.liveness == Liveness::Down {
                failing.clear();
            }
            self.failing.retain(|check, onsets| {
                if !failing.contains_key(check) {
                    onsets.remove(&node.name);
                }
                !onsets.by_node.is_empty()
            });
            for (check, since) in &failing {
                self.failing.entry(String::clone(check)).or_default().insert(&node.name, *since);
            }
            if failing.is_empty() {
                self.accompanied.remove(&node.name);
                self.inquiries.remove(&node.name);
            }
        }
    }

    /// The nodes whose troubles must be weighed again, although they have reported nothing new.
    pub fn doubted(&self) -> &BTreeSet<NodeName> {
        &self.doubted
    }

    /// Whether the node's failures are not its own.
    pub fn is_widespread(
        &mut self,
        view: View,
        node: &Node,
        mut checks: impl Iterator<Item = impl AsRef<str>>,
    ) -> bool {
        let has_company = |check: &str| {
            self.failing.get(check).is_some_and(|onsets| onsets.has_company(&node.name, view.state.node_count()))
        };
        if checks.any(|check| has_company(check.as_ref())) {
            self.accompanied.insert(node.name.clone(), view.now);
        }
        self.accompanied.get(&node.name).is_some_and(|last| view.now.since(*last) < RECOVERY)
    }

    /// The troubles to log. A script's fatal verdict is only a warning until other nodes have shown that it is alone.
    pub fn weigh(
        &mut self,
        view: View,
        name: &NodeName,
        reported: &[Trouble],
        commands: &mut Vec<Command>,
    ) -> Vec<Trouble> {
        let verdicts = Vec::from_iter(reported.iter().filter(|one| is_fatal_by_script(one)).map(|one| &one.check));
        let is_in_doubt = match view.state.node(name) {
            _ if verdicts.is_empty() => false,
            None => true,
            Some(node) if node.has_failed() => false,
            Some(node) if self.is_widespread(view, node, verdicts.iter()) => {
                self.inquiries.remove(name);
                true
            }
            Some(_) if !view.state.at_level(3) || view.state.node_count() == 1 => false,
            Some(node) => !self.is_confirmed(view, node, &verdicts, commands),
        };
        if !is_in_doubt {
            self.doubted.remove(name);
            return reported.to_vec();
        }
        self.doubted.insert(name.clone());
        reported.iter().map(|one| Trouble { fatal: one.fatal && !is_fatal_by_script(one), ..one.clone() }).collect()
    }

    /// Takes the inquiry a step further.
    fn is_confirmed(&mut self, view: View, node: &Node, checks: &[&String], commands: &mut Vec<Command>) -> bool {
        let (stage, asked) = match self.inquiries.get(&node.name) {
            Some(inquiry) if inquiry.awaits_answers(view) => return false,
            Some(inquiry) if inquiry.stage == Stage::Itself => return true,
            Some(inquiry) if inquiry.has_a_pass(view, checks) => (Stage::Itself, vec![node.name.clone()]),
            Some(inquiry) if view.now < inquiry.deadline => return false,
            _ => (Stage::Others, peers(view.state, node)),
        };
        self.inquiries.insert(node.name.clone(), Inquiry::open(view, stage, asked, commands));
        false
    }
}

/// Each check that has begun to fail on many nodes together, with the number of those nodes.
pub fn widespread_troubles(state: &State) -> Vec<(String, usize)> {
    let mut failing = BTreeMap::<&String, Onsets>::new();
    for node in state.nodes().filter(|node| !node.has_failed() && node.liveness != Liveness::Down) {
        for found in &node.troubles {
            failing.entry(&found.trouble.check).or_default().insert(&node.name, found.since);
        }
    }
    let counts = failing.into_iter().map(|(check, onsets)| {
        (check.clone(), onsets.by_node.keys().filter(|node| onsets.has_company(node, state.node_count())).count())
    });
    counts.filter(|(_, nodes)| *nodes > 0).collect()
}
