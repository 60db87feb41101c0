//! The trays that are tested with nobody asking: new and repaired ones, those with a bad record, and idle ones.

use std::collections::{BTreeMap, BTreeSet};

use rackem_state::command::Investigate;
use rackem_state::{BlockName, Clearance, Node, NodeName, Span, Time, Trigger};

use super::Scene;
use crate::blame;

/// How often every tray is looked at.
const SWEEP: Span = Span::secs(10);
/// A rack's trays come up together, and are tested together.
const GATHER: Span = Span::secs(1);
/// A convicted tray whose test showed nothing is tried again after this long.
const RETRY: Span = Span::minutes(10);
/// A shorter gap is likely to end before a test would.
const GAP: Span = Span::minutes(1);
/// Of so many blocks, one at a time has its idle trays tested.
const BLOCKS_PER_TEST: usize = 10;

#[derive(Default)]
pub(super) struct Triggers {
    next_sweep: Time,
    /// The trays that wait for a test before they take work.
    arrived: BTreeSet<NodeName>,
    gathered_by: Option<Time>,
    /// Since when each tray that is due for a test has been idle or a spare.
    resting: BTreeMap<NodeName, Time>,
}

fn investigate(trigger: Trigger, trays: Vec<NodeName>) -> Option<Investigate> {
    (!trays.is_empty()).then_some(Investigate { trigger, trays, job: None })
}

fn count_open(scene: Scene, trigger: Trigger) -> usize {
    scene.state.investigations().filter(|one| one.trigger == trigger && one.ended_at.is_none()).count()
}

/// The shortest of the checks', if any runs in idle gaps.
fn interval(scene: Scene) -> Option<Span> {
    scene.state.config().group_checks.iter().map(|check| check.interval).filter(|span| *span > Span::ZERO).min()
}

impl Triggers {
    pub fn next_wake(&self) -> Time {
        self.gathered_by.map_or(self.next_sweep, |time| time.min(self.next_sweep))
    }

    pub fn find(&mut self, scene: Scene, changed: &[NodeName]) -> Vec<Investigate> {
        let Scene { state, now, .. } = scene;
        let changed = Vec::from_iter(changed.iter().filter_map(|name| state.node(name)).map(|node| &**node));
        for node in &changed {
            _ = match node.record.clearance {
                Clearance::Due | Clearance::Probation => self.arrived.insert(node.name.clone()),
                Clearance::Clear | Clearance::Convicted => self.arrived.remove(&node.name),
            };
            self.resting.remove(&node.name);
        }
        let is_sweep = self.next_sweep <= now;
        if is_sweep {
            self.next_sweep = now + interval(scene).map_or(SWEEP, |interval| interval.min(SWEEP));
        }
        let mut found = Vec::from_iter(self.arrivals(scene));
        if count_open(scene, Trigger::Record) == 0 && !state.config().group_checks.is_empty() {
            // A tray that a job has just left is tested before the next job takes it, even if that has reserved it.
            // Behind a long queue it would otherwise never be.
            let nodes = if is_sweep { state.nodes().map(|node| &**node).collect() } else { changed };
            let idle = nodes.into_iter().filter(|node| !node.record.crashes.is_empty() && scene.is_idle(node));
            found.extend(investigate(Trigger::Record, blame::accused(state, idle, now)));
        }
        if is_sweep && found.is_empty() {
            found.extend(self.in_gaps(scene));
        }
        found
    }

    /// One investigation at a time, so that later trays have the earlier ones to stand beside.
    fn arrivals(&mut self, scene: Scene) -> Option<Investigate> {
        let Scene { state, now, .. } = scene;
        let is_ready = |node: &Node| {
            let is_due = node.record.tested_at.is_none_or(|last| now.since(last) >= RETRY);
            let has_nothing_to_test =
                node.inventory.gpus.is_empty() && node.fault.is_none() && node.record.clearance == Clearance::Due;
            let is_free = node.record.kept_for.is_none() && node.working_holds().next().is_none();
            has_nothing_to_test || (is_due && is_free && state.is_open_to_tests(node, None))
        };
        let may_open = count_open(scene, Trigger::Arrival) == 0;
        let waiting = self.arrived.iter().take_while(|_| may_open);
        let mut ready = waiting.filter(|name| state.node(name).is_some_and(|node| is_ready(node))).peekable();
        if ready.peek().is_none() {
            self.gathered_by = None;
            return None;
        }
        if now < *self.gathered_by.get_or_insert(now + GATHER) {
            return None;
        }
        self.gathered_by = None;
        investigate(Trigger::Arrival, ready.cloned().collect())
    }

    /// One for each block, first for those that have gone untested for the longest.
    fn in_gaps(&mut self, scene: Scene) -> Vec<Investigate> {
        let Scene { state, now, .. } = scene;
        let Some(interval) = interval(scene) else { return Vec::new() };
        let open = state.investigations().filter(|one| one.trigger == Trigger::Idle);
        let taken = BTreeSet::from_iter(open.flat_map(|one| &one.trays));
        let is_due = |node: &Node| node.record.tested_at.is_none_or(|last| now.since(last) >= interval);
        let was_resting = std::mem::take(&mut self.resting);
        let mut by_block = BTreeMap::<&BlockName, Vec<&Node>>::new();
        let is_free = |node: &Node| !taken.contains(&node.name) && scene.is_at_rest(node);
        for node in state.nodes().filter(|node| is_due(node) && is_free(node)) {
            let since = was_resting.get(&node.name).copied().unwrap_or(now);
            self.resting.insert(node.name.clone(), since);
            if now.since(since) >= GAP.min(interval) {
                by_block.entry(&node.block).or_default().push(node);
            }
        }
        let mut blocks = Vec::from_iter(by_block.into_values());
        blocks.sort_by_key(|nodes| nodes.iter().map(|node| node.record.tested_at).min());
        let room = state.blocks().count().div_ceil(BLOCKS_PER_TEST).saturating_sub(count_open(scene, Trigger::Idle));
        let trays =
            blocks.into_iter().take(room).map(|nodes| Vec::from_iter(nodes.iter().map(|node| node.name.clone())));
        let trays = Vec::from_iter(trays);
        trays.iter().flatten().for_each(|name| _ = self.resting.remove(name));
        trays.into_iter().filter_map(|trays| investigate(Trigger::Idle, trays)).collect()
    }
}
