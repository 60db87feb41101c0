//! What the leader tells a node, read from the state.

use rackem_state::{Attempt, Hold, Job, LaunchId, Liveness, Node, Outcome, Phase, Place, SliceState, Span, State};

use crate::heartbeat_interval;

/// A leader renews fences only if a quorum has confirmed it within this time.
pub const CONFIRMATION_AGE: Span = Span(500);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Order {
    /// For an attempt that is past preparing, this changes nothing.
    Prepare,
    Run {
        master_port: u32,
        segment_port: u32,
    },
    Stop {
        /// The job's warning signal comes first, this long before SIGTERM.
        warning: Option<Span>,
        grace: Span,
    },
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RepairOrder {
    pub number: u64,
    /// An operator vouches for the node, so its hook is not run.
    pub only_check: bool,
    pub cause: String,
}

/// It stands until the repair ends, since a node that was away may not have had it yet.
pub fn repair_order(node: &Node) -> Option<RepairOrder> {
    let repair = node.repair.as_ref().filter(|repair| !matches!(repair.phase, Phase::Draining | Phase::Quarantined))?;
    Some(RepairOrder { number: repair.order, only_check: repair.only_check, cause: repair.cause.clone() })
}

/// The number of the order to reboot, once the node's jobs have been told to stop and no repair hook is at work.
/// The node itself waits until their processes have gone.
pub fn reboot_order(node: &Node) -> Option<u64> {
    let is_repairing = node.repair.as_ref().is_some_and(|repair| repair.phase == Phase::Running);
    let is_idle = node.holds.iter().all(|hold| hold.stopped_at.is_some()) && !is_repairing;
    node.reboot.filter(|_| is_idle).map(|reboot| reboot.order)
}

/// All that this boot of the node should hold. `None` while the leader must leave it as it is:
/// the holds may be an earlier boot's, or lack what a restored backup does not know.
pub fn orders(state: &State, node: &Node, boot_id: &str) -> Option<Vec<(LaunchId, Order)>> {
    let is_known = node.boot_id == boot_id && !node.unreported;
    is_known.then(|| node.working_holds().map(|hold| (hold.id(), order(state, node, hold))).collect())
}

/// The attempts whose permits the leader renews. A node that is down gets none, since it may be about to be fenced.
/// Nor does one that has yet to tell a restored cluster which of its attempts are frozen.
pub fn permitted(node: &Node) -> impl Iterator<Item = LaunchId> {
    let is_current = node.liveness != Liveness::Down && !node.unreported;
    node.working_holds().filter(move |hold| is_current && !hold.fenced).map(Hold::id)
}

fn order(state: &State, node: &Node, hold: &Hold) -> Order {
    let job = state.job(hold.attempt.job);
    let attempt = job.and_then(|job| Some((job, job.attempt_numbered(hold.attempt.number)?)));
    match attempt.filter(|_| hold.stopped_at.is_none()) {
        _ if hold.adopted && hold.stopped_at.is_none() => Order::Prepare,
        Some((job, attempt)) if job.commit_of(hold).is_some() => run(job, attempt, hold),
        Some(_) => Order::Prepare,
        // There is no work to save on a failed node, and the gang waits for it.
        // A fenced attempt's successor may be running.
        None if node.has_failed() || hold.fenced => Order::Stop { warning: None, grace: Span::ZERO },
        None => Order::Stop {
            warning: job.and_then(|job| preemption_warning(state, job, hold)),
            grace: job.map_or(state.policy().grace, |job| job.grace(state.policy())),
        },
    }
}

fn run(job: &Job, attempt: &Attempt, hold: &Hold) -> Order {
    let ports = |rank| attempt.member_at(Place { role: hold.role, rank }).map(|first| first.ports).unwrap_or_default();
    let segment = attempt.member_at(hold.place()).map_or(0, |member| member.segment);
    let has_own_port = job.spec.first_step.kind.is_none() && ports(0).master != 0;
    Order::Run {
        master_port: if has_own_port { ports(0).master } else { attempt.master_port },
        segment_port: ports(segment * job.spec.shape.role(hold.role).ranked().step()).segment,
    }
}

/// A job that has been cancelled or has moved on has no work to save, and none runs past its time limit.
fn preemption_warning(state: &State, job: &Job, hold: &Hold) -> Option<Span> {
    let (_, attempt) = job.live_attempt().filter(|(id, _)| *id == hold.attempt && job.cancelled_by.is_none())?;
    // The controller requeues a slice where it would preempt a gang, such as for a repair, and the last slice takes its
    // attempt with it. It also requeues an attempt whose slice cannot start or finds no nodes, which is no preemption.
    let is_left_over = || job.spec.role(hold.role).sidecar && has_waited_in_vain(attempt);
    let is_planned = |stopped: &&rackem_state::Stopped| match stopped.outcome {
        Outcome::Requeued => stopped.by.is_none() && !stopped.pauses && job.spec.has_slices() && !is_left_over(),
        outcome => outcome == Outcome::Preempted,
    };
    let stopped = job.stop_of(hold).filter(is_planned).filter(|_| !hold.abandoned)?;
    // The other nodes of a batch job wait out the lead only for its script's sake.
    let first = attempt
        .members
        .first()
        .and_then(|first| state.node(&first.node))
        .filter(|_| job.spec.first_step.kind.is_some());
    if first.is_some_and(|first| first.holds_of(hold.attempt).next().is_none()) {
        return None;
    }
    let left = job.spec.time_limit.and_then(|limit| attempt.deadline(limit)).map(|end| end.since(stopped.at));
    job.spec.warning.map(|_| job.preemption_warning(state.policy()).min(left.unwrap_or(Span::MAX)))
}

/// Whether the attempt was stopped for a slice that found no nodes. Only sidecars are still running by then.
fn has_waited_in_vain(attempt: &Attempt) -> bool {
    let mut waiting = attempt.slices.list.iter().filter(|slice| slice.state == SliceState::Waiting);
    attempt.first_failure.is_some() && waiting.any(|slice| slice.failure == attempt.first_failure)
}

/// Beyond this many, nodes report half as often, which is still twice before they would be suspect.
const MANY_NODES: usize = 6_000;

/// How often the node is to report: several times within its shortest fence.
pub fn pace(state: &State, node: Option<&Node>) -> Span {
    let fences = node.iter().flat_map(|node| &node.holds).filter_map(|hold| match hold.adopted {
        true => Some(rackem_state::limits::MIN_FENCE),
        false => state.job(hold.attempt.job)?.spec.fence_after,
    });
    let usual = heartbeat_interval(state.policy()).0 * if state.node_count() > MANY_NODES { 2 } else { 1 };
    fences.map(|after| Span(after.0 / 8)).fold(Span(usual), Span::min)
}
