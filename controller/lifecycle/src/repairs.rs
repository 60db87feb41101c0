//! Decisions about sick nodes: record their troubles, drain them within limits, have them repaired, and take them back.

use std::collections::{BTreeMap, BTreeSet};

use rackem_state::command::{ChangeSlice, Diagnose, Preempt, SetPhase, SliceStep, StopSlice};
use rackem_state::{
    BlockName, Command, Failure, Liveness, Node, NodeName, Outcome, Phase, Repair, Span, State, Time, Trouble,
};
use rackem_text::count;

use crate::blame::{Checks, is_by_script, standing_conviction};
use crate::gangs::{KILL_PATIENCE, View};

/// How often the sick nodes are looked at.
const SWEEP: Span = Span(250);

#[derive(Default)]
pub(crate) struct Repairs {
    /// The nodes with a trouble or a repair.
    sick: BTreeSet<NodeName>,
    checks: Checks,
    next_sweep: Time,
}

fn set_phase(node: &Node, phase: Option<Phase>, note: String) -> Command {
    Command::SetPhase(SetPhase { node: node.name.clone(), phase, note })
}

impl Repairs {
    /// `earlier` are the commands that go before these in the same log entry.
    pub fn plan(&mut self, view: View, changed: &BTreeSet<NodeName>, earlier: &[Command]) -> Vec<Command> {
        let View { state, now, .. } = view;
        let registered =
            earlier.iter().filter_map(|one| if let Command::Register(new) = one { Some(&new.node) } else { None });
        let (registered, mut commands) = (BTreeSet::from_iter(registered), Vec::new());
        self.checks.follow(view, changed);
        let doubted = if now >= self.next_sweep { self.checks.doubted().clone() } else { BTreeSet::new() };
        for name in changed.union(&doubted) {
            let node = state.node(name);
            _ = match node.is_some_and(|node| node.repair.is_some() || !node.troubles.is_empty()) {
                true => self.sick.insert(name.clone()),
                false => self.sick.remove(name),
            };
            let Some(report) = view.reports.get(name) else { continue };
            let is_current = registered.contains(name) || node.is_some_and(|node| node.boot_id == report.boot_id);
            if !is_current {
                continue;
            }
            let mut troubles = self.checks.weigh(view, name, &report.troubles, &mut commands);
            if let Some(conviction) = node.and_then(|node| standing_conviction(node, report)) {
                troubles.truncate(rackem_state::limits::TROUBLES - 1);
                troubles.push(conviction.clone());
            }
            // A message may change with every reading, and that is not worth a log entry.
            let known = node.iter().flat_map(|node| &node.troubles).map(|known| gist(&known.trouble));
            if !known.eq(troubles.iter().map(gist)) {
                commands.push(Command::Diagnose(Diagnose { node: name.clone(), troubles }));
            }
        }
        if now >= self.next_sweep && commands.is_empty() {
            self.next_sweep = now + SWEEP;
            let sick = Vec::from_iter(self.sick.iter().filter_map(|name| state.node(name)).map(|node| &**node));
            commands.extend(sick.iter().filter_map(|node| step(view, node, node.repair.as_ref()?)));
            commands.extend(drains(view, &sick, &mut self.checks));
            commands.extend(evictions(view, &sick));
        }
        commands
    }

    pub fn next_wake(&self) -> Option<Time> {
        (!self.sick.is_empty()).then_some(self.next_sweep)
    }
}

fn gist(trouble: &Trouble) -> (&str, bool) {
    (&trouble.check, trouble.fatal)
}

/// Drains the nodes with the oldest warnings, while their blocks and the cluster can spare them.
/// One that needs a person keeps its slot, or a false warning could empty the cluster a few nodes at a time.
fn drains(view: View, sick: &[&Node], checks: &mut Checks) -> Vec<Command> {
    let limits = &view.state.config().health;
    let most = (view.state.node_count() * limits.drains_percent as usize).div_ceil(100);
    let out = Vec::from_iter(sick.iter().filter(|node| node.repair.as_ref().is_some_and(|repair| !repair.fatal)));
    // Nothing is lost with a node that has no work and takes none, unless a repair is not what it needs.
    // A script may be failing on nodes that are out of reach too.
    let is_free = |node: &&Node| {
        node.fault.is_some()
            && node.holds.iter().all(|hold| hold.stopped_at.is_some())
            && !node.troubles.iter().any(|found| is_by_script(&found.trouble))
            && !checks.is_widespread(view, node, node.troubles.iter().map(|found| &found.trouble.check))
    };
    let (free, mut waiting): (Vec<&Node>, Vec<&Node>) =
        sick.iter().copied().filter(|node| node.repair.is_none()).partition(is_free);
    let mut by_block = BTreeMap::<BlockName, u32>::new();
    out.iter().for_each(|node| *by_block.entry(node.block.clone()).or_default() += 1);
    waiting.sort_by_key(|node| node.troubles.iter().map(|found| found.since).min());
    let has_turn = |node: &&Node| {
        let in_block = by_block.entry(node.block.clone()).or_default();
        *in_block += 1;
        *in_block <= limits.drains_per_block
    };
    let chosen = waiting.into_iter().filter(has_turn).take(most.saturating_sub(out.len()));
    chosen.chain(free).map(|node| set_phase(node, Some(Phase::Draining), String::new())).collect()
}

/// Preempts what is past its lease on draining nodes, whatever its standing. A slice that can move by itself does.
fn evictions(view: View, sick: &[&Node]) -> Vec<Command> {
    let mut victims = BTreeMap::new();
    for node in sick.iter().filter(|node| node.repair.as_ref().is_some_and(|repair| repair.phase == Phase::Draining)) {
        // The scheduler has extras give way.
        for hold in
            node.working_holds().filter(|hold| hold.stopped_at.is_none() && !hold.extra && !node.troubles.is_empty())
        {
            let Some((job, attempt)) = view.state.holder(hold).and_then(|job| Some((job, job.attempt()?))) else {
                continue;
            };
            if attempt.lease_end().is_some_and(|end| end <= view.now) {
                let first = job.slice_at(hold.place()).map(|slice| slice.first);
                let launch = first.and_then(|first| attempt.member_at(first)).map(|member| member.launch);
                victims.insert((hold.attempt, first.zip(launch)), &node.name);
            }
        }
    }
    let evict = |((attempt, slice), node)| match slice {
        Some((first, launch)) => {
            let failure = Some(Failure::of_node(node, "the node is drained for its repair"));
            let step = SliceStep::Stop(StopSlice { outcome: Outcome::Requeued, failure, by: None });
            Command::ChangeSlice(ChangeSlice { attempt, first, launch, step })
        }
        None => {
            let by = format!("the repair of {node}");
            Command::Preempt(Preempt { claimant: None, nodes: Default::default(), victims: vec![attempt], by })
        }
    };
    victims.into_iter().map(evict).collect()
}

/// A process that has outlived its kill may be one that only the repair can end.
fn is_empty(view: View, node: &Node) -> bool {
    node.holds.iter().all(|hold| {
        let job = view.state.job(hold.attempt.job);
        let stopped = job.and_then(|job| Some((job, job.stop_of(hold)?)));
        let has_had_time =
            stopped.is_none_or(|(job, stop)| stop.at + job.notice(view.state.policy()) + KILL_PATIENCE <= view.now);
        hold.stopped_at.is_some() && has_had_time
    })
}

/// Whether group checks that have yet to end have begun to test it.
pub(crate) fn awaits_verdict(state: &State, node: &Node) -> bool {
    let open = state.investigations().filter(|one| one.ended_at.is_none());
    open.filter_map(|one| one.searches.first()).any(|search| search.suspects.binary_search(&node.name).is_ok())
}

/// The next step of a node's repair, if one is due.
fn step(view: View, node: &Node, repair: &Repair) -> Option<Command> {
    let limits = &view.state.config().health;
    let report = view.report(&node.name).filter(|_| node.liveness == Liveness::Alive);
    let done = report.and_then(|report| report.repaired.as_ref()).filter(|done| done.order == repair.order);
    let is_cured = node.troubles.is_empty() && report.is_some_and(|report| report.troubles.is_empty());
    let passes =
        is_cured && done.is_some() && node.fault.is_none() && report.is_some_and(|report| report.fault.is_none());
    let is_sick =
        report.is_some_and(|report| !report.troubles.is_empty() || standing_conviction(node, report).is_some());
    let to = |phase, note: String| Some(set_phase(node, Some(phase), note));
    match repair.phase {
        Phase::Quarantined => None,
        _ if passes => Some(set_phase(node, None, String::new())),
        Phase::Draining if is_cured && !repair.fatal && repair.order == 0 => Some(set_phase(node, None, String::new())),
        // Whoever has drained it may be working on it.
        Phase::Draining if !is_empty(view, node) || node.drain.is_some() || node.unreported => None,
        // A conviction that came after the repair would rest on tests from before it.
        Phase::Draining if awaits_verdict(view.state, node) => None,
        Phase::Draining => {
            let recent = node.repaired_at.iter().filter(|time| view.now.since(**time) < limits.repair_window).count();
            match recent >= limits.max_repairs as usize && !repair.acquitted {
                true => to(
                    Phase::Quarantined,
                    format!("it has had {} within {}", count(recent, "repair"), limits.repair_window),
                ),
                false => to(Phase::Running, String::new()),
            }
        }
        Phase::Checking if done.is_some() && is_sick => to(Phase::Draining, String::new()),
        Phase::Running | Phase::Checking => match done.and_then(|done| done.failure.clone()).filter(|_| is_sick) {
            Some(failure) => to(Phase::NeedsPerson, failure),
            None if view.now.since(repair.phase_since) < limits.repair_timeout => None,
            None => {
                let what = if done.is_some() { "its checks have not passed" } else { "it has not finished its repair" };
                to(Phase::NeedsPerson, format!("{what} within {}", limits.repair_timeout))
            }
        },
        Phase::NeedsPerson => None,
    }
}
