//! When slices take their whole attempt with them: one fails on node after node, or none is left running.

use std::collections::BTreeSet;
use std::sync::Arc;

use rackem_state::command::{Acquit, Detain, Keep, Stop};
use rackem_state::{AttemptId, Command, Job, Outcome, Slice, SliceState};
use rackem_text::{count, excerpt};
use rackem_topology::hostlist;

use super::FEW;

/// The commands that stop the whole attempt, if the slice has used up its chances.
pub(crate) fn judge_slice(id: AttemptId, slice: &Slice) -> Option<Vec<Command>> {
    if slice.losses.len() >= FEW {
        let nodes = BTreeSet::from_iter(&slice.losses);
        let names = excerpt(&hostlist::compress(nodes.iter().copied()), 200);
        let reason = format!(
            "{} failed soon after it started there ({names}); `rackem release` lets it try again",
            count(nodes.len(), "node")
        );
        return Some(vec![
            Command::Detain(Detain { jobs: vec![id.job], reason: Arc::new(reason) }),
            stop_for(id, slice, Outcome::NodeFailed),
            Command::Acquit(Acquit { nodes: nodes.into_iter().cloned().collect(), since: slice.losses_since }),
        ]);
    }
    // The job runs on without an extra. As a whole it has other ways to find out why it cannot start.
    let cannot_start = !slice.extra && slice.state != SliceState::Running && slice.false_starts.len() >= FEW;
    cannot_start.then(|| vec![stop_for(id, slice, restart_for(slice))])
}

/// The stop of an attempt whose last extra has given way while its core waits, unless some of that has nodes coming.
pub(crate) fn judge_idle_attempt(job: &Job) -> Option<Command> {
    let (id, attempt) = job.live_attempt()?;
    let slices = || attempt.slices.list.iter();
    let waiting = slices().filter(|slice| !slice.extra && slice.state == SliceState::Waiting);
    let cause = waiting.max_by_key(|slice| slice.stopped_for_node)?;
    let is_under_way = slices().any(|slice| slice.state == SliceState::Stopping || !slice.claim.is_empty());
    let only_pauses = |slice: &Slice| {
        let has_its_nodes = attempt.members_in(slice).iter().all(|member| !member.vacant);
        !slice.extra && slice.not_before.is_some() && slice.false_starts.is_empty() && has_its_nodes
    };
    if is_under_way || slices().any(|slice| only_pauses(slice)) || job.active_places().next().is_some() {
        return None;
    }
    Some(stop_for(id, cause, outcome_of_wait(cause)))
}

/// Sends the job through the queue, for a slice that has waited too long for nodes.
pub(crate) fn end_wait(job: &Job, id: AttemptId, slice: &Slice) -> Vec<Command> {
    let outcome = outcome_of_wait(slice);
    // The stop keeps the gang its nodes, with which it would wait as long again.
    let is_kept = job.spec.requeue && outcome != Outcome::Aborted;
    let let_go = is_kept.then(|| Command::Keep(Keep { attempt: job.next_attempt(), nodes: Vec::new() }));
    [stop_for(id, slice, outcome)].into_iter().chain(let_go).collect()
}

fn outcome_of_wait(slice: &Slice) -> Outcome {
    let is_drained = slice.outcome() == Some(Outcome::Requeued);
    if is_drained { Outcome::Requeued } else { restart_for(slice) }
}

/// Only a node's fault keeps the gang its nodes and earns a refund. After a crash it goes through the queue.
fn restart_for(slice: &Slice) -> Outcome {
    if slice.stopped_for_node { Outcome::NodeFailed } else { Outcome::Aborted }
}

fn stop_for(attempt: AttemptId, slice: &Slice, outcome: Outcome) -> Command {
    Command::Stop(Stop { attempt, outcome, failure: slice.failure.clone(), blamed: Vec::new() })
}
