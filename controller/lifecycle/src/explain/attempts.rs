//! Words for how things stand with a job that has started.

use rackem_scheduler::Forecast;
use rackem_state::{Attempt, DEPENDENCY, Failure, Hold, Job, JobState, Liveness, NodeName, Outcome, State, Stopped};
use rackem_text::{count, excerpt};
use rackem_topology::hostlist;

use super::slices;

/// The reason of a job that is not pending.
pub fn after_start(state: &State, job: &Job) -> Option<String> {
    let ending = || job.attempt().and_then(|attempt| ending(job, attempt));
    match job.state {
        JobState::Preparing if job.awaits_checks() => Some("it waits for the group checks on its nodes".into()),
        JobState::Stopping if job.awaits_checks() => {
            Some(format!("{}; its nodes are being checked, and it restarts if one is bad", ending()?))
        }
        JobState::Pending | JobState::Preparing | JobState::Completed => None,
        JobState::Running => {
            job.stall().map(|stall| format!("stalled: {}", stall.reason)).or_else(|| slices::reason(job))
        }
        JobState::Stopping => Some(ending().into_iter().chain(unanswered(state, job)).collect::<Vec<_>>().join("; ")),
        JobState::Cancelled => {
            let by = job.cancelled_by.as_ref()?;
            let unmet = job.dependency.as_ref().and_then(|own| own.hopeless()).filter(|_| by == DEPENDENCY);
            Some(unmet.map_or_else(|| format!("cancelled by {by}"), |unmet| format!("cancelled: {unmet}")))
        }
        JobState::Failed | JobState::TimedOut => Some(ending()? + &given_up(state, job).unwrap_or_default()),
    }
}

/// Why a job that asked to be restarted was not.
fn given_up(state: &State, job: &Job) -> Option<String> {
    let retry = job.spec.retry;
    let attempt = job.attempt().filter(|_| job.cancelled_by.is_none())?;
    attempt.stopped.as_ref().filter(|stopped| retry.covers(stopped.outcome, attempt.exit_code))?;
    if !retry.is_spent(job.strikes, state.restart_rules()) {
        return Some("; it was not requeued, because its partition, its budget or a rule no longer took it".into());
    }
    Some(match retry.max_attempts {
        Some(most) => format!("; it has used up --max-attempts {most}"),
        None => format!("; given up after {} in a row", count(job.strikes.quick, "quick failure")),
    })
}

/// Why a pending job is in no line of the queue, if that is its own doing or a fault's.
pub(crate) fn between_attempts(state: &State, job: &Job, forecast: &Forecast) -> Option<String> {
    let attempt = job.attempt()?;
    if let Some(time) = job.not_before {
        let pause = time.since(attempt.ended_at?);
        let is_requeued = attempt.stopped.as_ref().is_some_and(|stopped| stopped.outcome == Outcome::Requeued);
        return Some(match job.strikes.is_looping(state.restart_rules()) {
            true if is_requeued => {
                format!("backing off for {pause} after {} in a row", count(job.strikes.quick, "quick requeue"))
            }
            true => format!("backing off for {pause} after {} in a row", count(job.strikes.quick, "quick failure")),
            false => format!("backing off for {pause}"),
        });
    }
    let kept = job.kept.as_ref().filter(|_| job.claim.is_none())?;
    let is_lost = |name: &&NodeName| {
        state
            .node(name)
            .is_none_or(|node| !node.takes_work() || !node.holds.iter().all(|hold| hold.attempt.job != job.id))
    };
    let lost = hostlist::compress(attempt.members.iter().map(|member| &member.node).filter(is_lost));
    let shape = job.next_shape();
    let is_named = shape.nodelist.len() <= shape.nodes as usize && shape.nodelist.iter().any(|name| is_lost(&name));
    let wanted = match excerpt(&lost, 200) {
        lost if lost.is_empty() => "to restart".into(),
        lost if is_named => format!("for {lost} to return, as --nodelist allows no other"),
        lost => format!("for a replacement for {lost}"),
    };
    Some(format!(
        "it keeps {} for up to {}, and waits {wanted}",
        count(kept.iter().filter(|name| !is_lost(name)).count(), "node"),
        forecast.patience(job)
    ))
}

/// Why the attempt was told to stop.
pub fn ending(job: &Job, attempt: &Attempt) -> Option<String> {
    let stopped = attempt.stopped.as_ref()?;
    let by = stopped.by.as_deref().unwrap_or("the controller");
    Some(match (stopped.outcome, &attempt.first_failure) {
        (Outcome::Completed, _) => "every task succeeded".into(),
        (Outcome::Cancelled, _) => format!("cancelled by {by}"),
        (Outcome::TimedOut, _) => format!("reached its time limit of {}", job.spec.time_limit.unwrap_or_default()),
        (Outcome::Preempted, _) if stopped.grows => format!("preempted {by}"),
        (Outcome::Preempted, _) if stopped.resizes => format!("preempted for {by}, to go on at a smaller size"),
        (Outcome::Preempted, _) => format!("preempted for {by}"),
        (Outcome::Stalled, Some(failure)) => format!("stalled: {}", failure.message),
        (_, Some(failure)) => describe_failure(job, failure),
        (_, None) => format!("requeued by {by}"),
    })
}

/// Why an attempt was preempted, if that was only to start again at another size.
pub fn resizing(stopped: &Stopped) -> Option<String> {
    let by = stopped.by.as_ref().filter(|_| stopped.resizes && stopped.outcome == Outcome::Preempted)?;
    Some(if stopped.grows { by.clone() } else { format!("to shrink for {by}") })
}

/// A rank counts within its role.
pub fn describe_failure(job: &Job, failure: &Failure) -> String {
    match failure.rank.zip(job.spec.role(failure.role).name.filter(|_| job.spec.has_worlds())) {
        Some((rank, role)) => {
            format!("rank {rank} of {} on {}: {}", rackem_text::role_label(role), failure.node, failure.message)
        }
        None => failure.to_string(),
    }
}

fn unanswered(state: &State, job: &Job) -> Option<String> {
    let (id, attempt) = job.live_attempt()?;
    let nodes = attempt.members.iter().filter_map(|member| state.node(&member.node));
    let silent = nodes.filter(|node| node.liveness != Liveness::Alive && node.holds_of(id).any(|hold| !hold.abandoned));
    let names = hostlist::compress(silent.clone().map(|node| &node.name));
    let is_cut_off = attempt
        .members
        .iter()
        .filter_map(|member| state.node(&member.node))
        .all(|node| node.liveness == Liveness::Down);
    let unfenced = || {
        silent
            .clone()
            .filter(|node| node.liveness == Liveness::Down)
            .filter(|node| node.holds_of(id).any(Hold::awaits_fence))
    };
    let way_out = "it waits until the node answers, reboots or is given to `node confirm-dead`";
    let wait = match job.spec.fence_after {
        Some(after) => format!(", whose fence of {after} must close first"),
        None if !job.may_have_run() => String::new(),
        None if unfenced().any(|node| node.exemption.is_some()) => {
            format!(", where it may still be running, since the witnesses could not be reached from there; {way_out}")
        }
        None if unfenced().next().is_some() => format!(
            ", where it may still be running until enough witnesses have been in touch with the leader; without them {way_out}"
        ),
        None if is_cut_off => format!(
            ", where it may have completed; it waits {}, or for `node confirm-dead`",
            state.policy().lost_timeout
        ),
        None => String::new(),
    };
    (!names.is_empty()).then(|| format!("no answer from {}{wait}", excerpt(&names, 200)))
}
