//! Words for how things stand with a job that has started, and with a node.

use rackem_state::{Attempt, Job, JobState, Liveness, Node, Outcome, State};
use rackem_text::{count, excerpt};
use rackem_topology::hostlist;

/// The reason of a job that is not pending.
pub(crate) fn after_start(state: &State, job: &Job) -> Option<String> {
    let ending = || job.attempt().and_then(|attempt| ending(job, attempt));
    match job.state {
        JobState::Pending | JobState::Preparing | JobState::Running | JobState::Completed => None,
        JobState::Stopping => Some(ending().into_iter().chain(unanswered(state, job)).collect::<Vec<_>>().join("; ")),
        JobState::Cancelled => job.cancelled_by.as_ref().map(|user| format!("cancelled by {user}")),
        JobState::Failed | JobState::TimedOut => ending(),
    }
}

/// Such as `18 in r2, 14 in r1`, for the fullest few.
pub(crate) fn tally(mut nodes_by_block: Vec<(&str, usize)>) -> String {
    nodes_by_block.sort_by_key(|(_, nodes)| std::cmp::Reverse(*nodes));
    let mut parts: Vec<String> =
        nodes_by_block.iter().take(4).map(|(block, nodes)| format!("{nodes} in {block}")).collect();
    if nodes_by_block.len() > parts.len() {
        parts.push(format!("no more in each of {}", count(nodes_by_block.len() - parts.len(), "other")));
    }
    if parts.is_empty() { "none".into() } else { parts.join(", ") }
}

/// Why the attempt was told to stop.
pub(crate) fn ending(job: &Job, attempt: &Attempt) -> Option<String> {
    let stopped = attempt.stopped.as_ref()?;
    let by = stopped.by.as_deref().unwrap_or("the controller");
    Some(match (stopped.outcome, &attempt.first_failure) {
        (Outcome::Completed, _) => "every task succeeded".into(),
        (Outcome::Cancelled, _) => format!("cancelled by {by}"),
        (Outcome::TimedOut, _) => format!("reached its time limit of {}", job.spec.time_limit.unwrap_or_default()),
        (Outcome::Preempted, _) => format!("preempted for {by}"),
        (_, Some(failure)) => failure.to_string(),
        (_, None) => format!("requeued by {by}"),
    })
}

fn unanswered(state: &State, job: &Job) -> Option<String> {
    let (id, attempt) = job.live_attempt()?;
    let nodes = attempt.members.iter().filter_map(|member| state.node(&member.node));
    let silent = nodes.filter(|node| node.liveness != Liveness::Alive && node.hold(id).is_some());
    let names = hostlist::compress(silent.map(|node| &node.name));
    let fence =
        job.spec.fence_after.map(|after| format!(", whose fence of {after} must close first")).unwrap_or_default();
    (!names.is_empty()).then(|| format!("no answer from {}{fence}", excerpt(&names, 200)))
}

/// Everything that keeps work off the node, or part of it.
pub fn node_reason(state: &State, node: &Node) -> Option<String> {
    let leftovers =
        node.holds.iter().filter(|hold| state.live_job(hold.attempt).is_none()).map(|hold| match hold.adopted {
            true => format!(
                "{} began after the restored backup was taken, and keeps what it has until it ends",
                hold.attempt
            ),
            false => format!(
                "the end of {} is unconfirmed, so its resources and channel {} are withheld",
                hold.attempt, hold.channel.0
            ),
        });
    let reasons: Vec<String> = ((node.liveness != Liveness::Alive).then(|| "not answering".to_owned()).into_iter())
        .chain(node.unreported.then(|| "has not said what it runs since the restore".to_owned()))
        .chain(node.drain.clone())
        .chain(node.fault.clone())
        .chain(node.backoff.as_ref().map(|backoff| format!("backing off after {}", backoff.reason)))
        .chain(leftovers.take(4))
        .collect();
    (!reasons.is_empty()).then(|| reasons.join("; "))
}
