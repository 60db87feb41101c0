//! Reads a committed log back, for the extras that were on nodes that other jobs had claimed or been promised.

use std::collections::BTreeMap;

use rackem_state::command::{ChangeSlice, Preempt, SliceStep};
use rackem_state::{Command, Hold, JobId, LaunchId, Node, NodeName, State, Time};

use crate::History;
use crate::history::{Demand, Micros};

/// Each extra that is in a job's way, and when it must be told to stop if it is to have left in time.
fn in_the_way(state: &State) -> Vec<(LaunchId, NodeName, JobId, Time)> {
    let mut found = Vec::new();
    for node in state.nodes() {
        for hold in node.holds.iter().filter(|hold| hold.extra && hold.stopped_at.is_none()) {
            let Some(notice) = state.holder(hold).map(|job| job.notice(state.policy())) else { continue };
            let promises = state.jobs().filter(|job| job.is_queued()).filter_map(|job| {
                let claim = job.claim.as_ref().filter(|claim| !claim.firm && claim.nodes.contains(&node.name))?;
                Some((job.id, Time(claim.due.0.saturating_sub(notice.0))))
            });
            let claims = state.claimants(&node.name).iter().map(|job| (*job, Time::default()));
            found.extend(claims.chain(promises).map(|(job, due)| (hold.id(), node.name.clone(), job, due)));
        }
    }
    found
}

fn running_extra(node: &Node) -> Option<&Hold> {
    node.holds.iter().find(|hold| hold.extra && hold.stopped_at.is_none())
}

/// For a waiting job's first claim, of one extra's node: that job's higher extras that nobody else wants.
fn higher_extras(state: &State, command: &Command) -> Option<Vec<String>> {
    let Command::Preempt(Preempt { claimant: Some(claimant), nodes, victims, .. }) = command else { return None };
    let ([claimed], []) = (&nodes[..], &victims[..]) else { return None };
    state.job(claimant.job).filter(|job| job.is_queued() && job.claim.is_none() && job.attempt().is_none())?;
    // The log does not say which nodes are kept for debug jobs.
    if state.policy().debug_nodes != Some(0) {
        return None;
    }
    let taken = running_extra(state.node(claimed)?)?;
    let job = state.holder(taken)?;
    let slice = job.slice_of(taken)?;
    let is_higher = |hold: &Hold| {
        (hold.attempt, hold.role) == (taken.attempt, taken.role) && hold.rank > taken.rank && !slice.has(hold.place())
    };
    let is_wanted = |node: &Node| {
        let mut claims = state.jobs().filter_map(|job| job.claim.as_ref());
        !state.claimants(&node.name).is_empty()
            || claims.any(|claim| claim.nodes.contains(&node.name) || claim.spares.contains(&node.name))
    };
    let is_on_offer = |node: &Node| node.takes_work() && node.holds.iter().all(|hold| hold.extra) && !is_wanted(node);
    let higher = state.nodes().filter(|node| running_extra(node).is_some_and(is_higher) && is_on_offer(node));
    Some(higher.map(|node| node.name.to_string()).collect())
}

/// The job, if the command stops one of its extras for a need that the state never had: the debug pool, with no budgets
/// a waiting job's reservation, or a claim that had gone `stale` in the same entry.
fn unlogged_yield(state: &State, command: &Command, stale: &[&str], has_budgets: bool) -> Option<u64> {
    let Command::ChangeSlice(ChangeSlice { attempt, step: SliceStep::Stop(stop), .. }) = command else { return None };
    let by = stop.by.as_deref()?;
    let is_reserved = || state.jobs().any(|job| job.is_queued() && job.claim.is_none() && job.as_claimant() == by);
    (by == "debug jobs" || stale.contains(&by) || (!has_budgets && is_reserved())).then_some(attempt.job.0)
}

/// Notes the demands that the entries from `first` on have ended. `times` says when each entry was committed.
pub fn read(log: &[(Time, Vec<Command>)], times: &[Micros], first: usize, history: &mut History) {
    let (mut state, mut open) = (State::default(), BTreeMap::<_, Demand>::new());
    for (place, ((stamp, commands), &at)) in log.iter().zip(times).enumerate() {
        let mut stale = Vec::new();
        for command in commands {
            let yielded = unlogged_yield(&state, command, &stale, history.setup.has_budgets).filter(|_| place >= first);
            history.unlogged_yields.extend(yielded.map(|job| (job, at)));
            let passed_over = higher_extras(&state, command);
            let results = state.apply(place as u64 + 1, *stamp, [command.clone()]).results;
            if let (Command::Preempt(claim), [Err(_)]) = (command, &results[..]) {
                stale.push(claim.by.as_str());
            }
            let mut before = std::mem::take(&mut open);
            for key in in_the_way(&state) {
                let (extra, node, claimant, due) = &key;
                let demand = before.remove(&key).unwrap_or_else(|| Demand {
                    job: extra.attempt.job.0,
                    node: node.to_string(),
                    claimant: claimant.0,
                    since: at,
                    due: at + due.since(state.now()).0 * 1_000,
                    until: at,
                    passed_over: passed_over.clone(),
                });
                open.insert(key, demand);
            }
            let ended = before.into_values().filter(|_| place >= first);
            history.demands.extend(ended.map(|demand| Demand { until: at, ..demand }));
        }
    }
}
