//! Reads a committed log back, for each preemption and move in it, what became of claims, and where attempts were placed.

use rackem_state::command::{ChangeSlice, SliceStep};
use rackem_state::{Attempt, Command, Hold, Job, JobId, NodeName, Outcome, State, Time};

use crate::history::{Claim, Disbanding, Grant, Micros, Move, Placement, Preemption, Successor};
use crate::workload::plan_of;

fn names<'a>(nodes: impl IntoIterator<Item = &'a NodeName>) -> Vec<String> {
    nodes.into_iter().map(NodeName::to_string).collect()
}

fn nodes_of(job: &Job) -> Option<Vec<String>> {
    job.live_attempt().map(|(_, attempt)| names(attempt.with_spares().map(|member| &member.node)))
}

fn claim(state: &State, job: &Job) -> Claim {
    let nodes = job.firm_claim().map_or(&[][..], |claim| &claim.nodes);
    let neighbours = |name| {
        let holds = state.node(name).into_iter().flat_map(|node| &node.holds).filter(|hold| hold.stopped_at.is_none());
        // An extra gives way, and a rider's part is out of its host's.
        let rides = |hold: &Hold| state.job(hold.attempt.job).is_some_and(|job| job.spec.shape.role(hold.role).rides);
        let holds = holds.filter(|hold| !hold.extra && !rides(hold));
        let claimants = state.jobs().filter(|other| other.firm_claim().is_some_and(|claim| claim.nodes.contains(name)));
        let others = holds.filter_map(|hold| state.job(hold.attempt.job)).chain(claimants);
        others.filter(|other| other.id != job.id).map(|other| plan_of(&other.spec.name)).collect()
    };
    Claim {
        nodes: names(nodes),
        spares: job.next_shape().spares,
        neighbours: nodes.iter().map(neighbours).collect(),
        node_failed_at: None,
    }
}

/// The job's preemption, and the job that it was for, if that came between the two states.
fn preemption(before: &State, state: &State, id: JobId, at: Micros) -> Option<(Preemption, Option<JobId>)> {
    let job = state.job(id)?;
    let attempt = job
        .attempt()
        .filter(|_| before.job(id).and_then(|old| old.attempt()).is_some_and(|old| old.stopped.is_none()))?;
    let stopped = attempt.stopped.as_ref().filter(|stopped| stopped.outcome == Outcome::Preempted)?;
    let waiting = stopped.successor.and_then(|id| state.job(id)).filter(|job| job.active_attempt().is_none());
    let successor = waiting.map(|job| Successor {
        plan: plan_of(&job.spec.name),
        claim: Some(claim(state, job)),
        started_on: None,
        until: Micros::MAX,
    });
    let preemption = Preemption {
        plan: plan_of(&job.spec.name),
        job: id.0,
        attempt: attempt.number,
        nodes: names(attempt.with_spares().map(|member| &member.node)),
        ran_ms: attempt.committed_at.map(|start| stopped.at.since(start).0),
        lease_ms: attempt.lease.map(|lease| lease.0),
        began_ms: Some(attempt.committed_at.unwrap_or(attempt.allocated_at).0),
        stopped_ms: stopped.at.0,
        resizes: stopped.resizes,
        // A job that is held keeps nothing.
        disbanded: Some(Disbanding { at, at_ms: stopped.at.0, was_wanted: false })
            .filter(|_| stopped.resizes && job.kept.is_none()),
        at,
        successor,
    };
    Some((preemption, stopped.successor))
}

/// The number of the attempt that was to resize, if its job has let go of its nodes between the two states.
fn disbanding(before: &State, state: &State, id: JobId, at: Micros) -> Option<(u32, Disbanding)> {
    let (old, job) = before.job(id).zip(state.job(id))?;
    let (number, kept) = (old.resized_attempt()?.number, old.kept.as_ref()?);
    let has_work_left = !job.state.is_finished() && job.cancelled_by.is_none();
    if job.kept.is_some() || job.attempt()?.number != number || !has_work_left {
        return None;
    }
    let claims = before.jobs().filter(|other| other.id != id).filter_map(|other| other.claim.as_ref());
    let was_wanted = claims.flat_map(|claim| claim.nodes.iter()).any(|node| kept.contains(node));
    Some((number, Disbanding { at, at_ms: state.now().0, was_wanted }))
}

/// Gives whether the job still has its claim.
fn follow(state: &State, id: JobId, successor: &mut Successor, at: Micros) -> bool {
    let (Some(job), Some(claim)) = (state.job(id), &mut successor.claim) else { return false };
    // A process that has outlived its attempt is as bad as a node that takes no work.
    let mut nodes = state.nodes().filter(|node| claim.nodes.iter().any(|name| name == node.name.as_str()));
    if nodes.any(|node| !node.takes_work() || node.holds.iter().any(|hold| state.live_job(hold.attempt).is_none())) {
        claim.node_failed_at = Some(at);
    }
    if job.firm_claim().is_none() {
        (successor.started_on, successor.until) = (nodes_of(job), at);
    }
    job.firm_claim().is_some()
}

/// Those in the entries from `first` on. `times` says when each entry was committed.
pub fn preemptions(log: &[(Time, Vec<Command>)], times: &[Micros], first: usize) -> Vec<Preemption> {
    let (mut state, mut found, mut open) = (State::default(), Vec::<Preemption>::new(), Vec::new());
    for (place, ((stamp, commands), &at)) in log.iter().zip(times).enumerate() {
        for command in commands {
            let before = state.clone();
            state.apply(place as u64 + 1, *stamp, [command.clone()]);
            for id in state.jobs_changed_since(&before).into_iter().filter(|_| place >= first) {
                if let Some((number, disbanding)) = disbanding(&before, &state, id, at)
                    && let Some(resize) = found.iter_mut().find(|one| (one.job, one.attempt) == (id.0, number))
                {
                    resize.disbanded = Some(disbanding);
                }
                let Some((preemption, successor)) = preemption(&before, &state, id, at) else { continue };
                open.extend(successor.map(|id| (found.len(), id)));
                found.push(preemption);
            }
            open.retain(|&(i, id)| found[i].successor.as_mut().is_some_and(|one| follow(&state, id, one, at)));
        }
    }
    found
}

/// The job and the node, if the command stops a slice for that node's repair.
pub fn repair_stop(command: &Command) -> Option<(JobId, &NodeName)> {
    let Command::ChangeSlice(ChangeSlice { attempt, step: SliceStep::Stop(stop), .. }) = command else { return None };
    let failure = stop.failure.as_ref().filter(|_| stop.outcome == Outcome::Requeued)?;
    Some((attempt.job, &failure.node))
}

/// As [`preemptions`].
pub fn moves(log: &[(Time, Vec<Command>)], times: &[Micros], first: usize) -> Vec<Move> {
    let (mut state, mut found) = (State::default(), Vec::new());
    for (place, ((stamp, commands), &at)) in log.iter().zip(times).enumerate() {
        for command in commands {
            let is_accepted = state.apply(place as u64 + 1, *stamp, [command.clone()]).results[0].is_ok();
            if let Some((id, node)) = repair_stop(command).filter(|_| is_accepted && place >= first)
                && let Some(job) = state.job(id)
                && let Some(attempt) = job.attempt()
            {
                let ran_ms = attempt.committed_at.map_or(0, |start| state.now().since(start).0);
                let (plan, node) = (plan_of(&job.spec.name), node.to_string());
                found.push(Move { plan, job: id.0, attempt: attempt.number, node, ran_ms, at });
            }
        }
    }
    found
}

pub fn grant(command: &Command, at: Micros) -> Option<Grant> {
    let (id, first, members) = match command {
        Command::Allocate(allocate) => (allocate.attempt, None, &allocate.members[..]),
        Command::ChangeSlice(ChangeSlice { attempt, first, step: SliceStep::Allocate(allocate), .. }) => {
            (*attempt, Some((first.role.0, first.rank)), &allocate.members[..])
        }
        _ => return None,
    };
    Some(Grant {
        job: id.job.0,
        attempt: id.number,
        first,
        nodes: names(members.iter().map(|member| &member.node)),
        at,
    })
}

pub fn placements(state: &State) -> Vec<Placement> {
    let placement = |job: &Job, attempt: &Attempt| Placement {
        plan: plan_of(&job.spec.name),
        job: job.id.0,
        attempt: attempt.number,
        nodes: names(attempt.members.iter().map(|member| &member.node)),
        roles: job
            .spec
            .all_roles()
            .map(|role| names(attempt.members_of(role.id).iter().map(|one| &one.node)))
            .collect(),
        kept: attempt.mended,
        lease_ms: attempt.lease.map(|lease| lease.0),
    };
    state.jobs().flat_map(|job| job.attempts.iter().map(move |attempt| placement(job, attempt))).collect()
}
