//! Decisions after a restore: take each node's word for what it runs, and stop adopted attempts once they are over.

use std::collections::{BTreeMap, BTreeSet};

use rackem_state::command::{Action, Adopt, Call, ControlNodes, Dismiss, NodeAction, Survivor};
use rackem_state::{
    AttemptId, Caller, Command, GpuSet, Hold, LaunchId, Node, NodeName, RESTORE, Resources, Role, State, limits,
};
use rackem_text::excerpt;

use crate::{Blame, Progress, Report};

pub(crate) fn plan(state: &State, reports: &BTreeMap<NodeName, Report>, changed: &BTreeSet<NodeName>) -> Vec<Command> {
    let mut commands = Vec::new();
    let mut over = BTreeMap::<AttemptId, BTreeSet<NodeName>>::new();
    for node in changed.iter().filter_map(|name| state.node(name)) {
        let Some(report) = reports.get(&node.name).filter(|report| report.boot_id == node.boot_id) else { continue };
        if node.unreported {
            commands.extend(lost_drain(node, report));
            let attempts =
                report.held.iter().filter_map(|(id, progress)| survivor(state, node, *id, progress)).collect();
            commands.push(Command::Adopt(Adopt { node: node.name.clone(), boot_id: node.boot_id.clone(), attempts }));
        }
        let running = || node.holds.iter().filter(|hold| hold.adopted && hold.stopped_at.is_none());
        for hold in running() {
            let (id, progress) = (hold.attempt, report.held.get(&hold.id()).map(Box::as_ref));
            // Nobody is left to commit one that has only prepared.
            let is_broken = progress.is_none_or(|p| p.failure.is_some() || (p.prepared && !p.started) || p.gone);
            let is_fenced = hold.fenced || (!state.at_level(3) && progress.is_some_and(|p| p.frozen));
            if progress.is_some_and(is_done) {
                // A role that rides here may not be.
                let has_ended = |other: &Hold| report.held.get(&other.id()).is_some_and(|own| is_done(own));
                if running().filter(|other| other.attempt == id).all(has_ended) {
                    over.entry(id).or_default().insert(node.name.clone());
                }
            } else if is_broken || is_fenced {
                let gang = state.adopted(id.job).filter(|(attempt, _)| *attempt == id);
                over.entry(id).or_default().extend(gang.map(|(_, node)| node.clone()));
            }
        }
    }
    for (id, name) in state.all_adopted().take_while(|_| !changed.is_empty()) {
        let is_running = |node: &Node| node.holds_of(*id).any(|hold| hold.stopped_at.is_none());
        let first = reports.get(name).and_then(|report| state.node(hosts_for(report.held.get(&id.first_launch())?)?));
        if first.is_some_and(|first| !first.unreported && !is_running(first))
            && state.node(name).is_some_and(|node| is_running(node))
        {
            over.entry(*id).or_default().insert(name.clone());
        }
    }
    let dismiss = |(attempt, nodes)| Command::Dismiss(Dismiss { attempt, nodes: Vec::from_iter(nodes) });
    commands.extend(over.into_iter().map(dismiss));
    commands
}

/// Drains the node again, if it remembers a drain that the backup lacks. As a call, that is in the audit trail.
fn lost_drain(node: &Node, report: &Report) -> Option<Command> {
    let reason = report.drain.as_ref().filter(|_| node.drain.is_none())?;
    let reason = format!("drained after the backup: {}", excerpt(reason, limits::TEXT_BYTES / 2));
    let drain = ControlNodes { nodes: vec![node.name.clone()], action: NodeAction::Drain, reason };
    let caller = Caller { user: RESTORE.to_owned(), role: Role::Operator };
    Some(Command::Call(Call { caller, request: None, action: Action::ControlNodes(drain) }))
}

/// Such a node has reported success from the start.
fn hosts_for(progress: &Progress) -> Option<&NodeName> {
    progress.share.as_ref()?.hosts_for.as_ref()
}

fn is_done(progress: &Progress) -> bool {
    progress.succeeded && hosts_for(progress).is_none()
}

fn survivor(state: &State, node: &Node, id: LaunchId, progress: &Progress) -> Option<Survivor> {
    let share = progress.share.as_ref()?;
    let places = node.inventory.gpus.iter().enumerate().filter(|(_, gpu)| share.gpu_minors.contains(&gpu.minor));
    let gpus = GpuSet(places.fold(0, |set, (place, _)| set | 1 << place));
    let by_itself = progress.succeeded || progress.failure.as_ref().is_some_and(|failure| failure.blame == Blame::Job);
    let frozen = progress.frozen && !is_done(progress);
    // A backup from before there were permits can only be told that the attempt is over.
    let has_permits = state.at_level(3);
    Some(Survivor {
        attempt: id.attempt,
        launch: id.number,
        resources: Resources { gpus, cpus: share.cpus, memory: share.memory, bandwidth: share.bandwidth },
        channel: share.channel,
        interrupted: (!by_itself && (progress.failure.is_some() || progress.gone)) || (frozen && !has_permits),
        frozen: frozen && has_permits,
    })
}
