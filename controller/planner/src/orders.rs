//! What the leader tells a node, read from the state.

use rackem_state::{AttemptId, Hold, Node, Span, State};

use crate::heartbeat_interval;

/// A leader renews fences only if a quorum has confirmed it within this time.
pub const CONFIRMATION_AGE: Span = Span(500);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Order {
    /// For an attempt that is past preparing, this changes nothing.
    Prepare,
    Run {
        master_port: u32,
    },
    Stop {
        grace: Span,
    },
}

/// All that this boot of the node should hold. `None` while the leader must leave it as it is:
/// the holds may be an earlier boot's, or lack what a restored backup does not know.
pub fn orders(state: &State, node: &Node, boot_id: &str) -> Option<Vec<(AttemptId, Order)>> {
    let is_known = node.boot_id == boot_id && !node.unreported;
    is_known.then(|| node.holds.iter().map(|hold| (hold.attempt, order(state, hold))).collect())
}

fn order(state: &State, hold: &Hold) -> Order {
    let job = state.job(hold.attempt.job);
    let attempt = job.and_then(|job| job.attempt_numbered(hold.attempt.number)).filter(|_| hold.stopped_at.is_none());
    match attempt {
        _ if hold.adopted && hold.stopped_at.is_none() => Order::Prepare,
        Some(attempt) if attempt.committed_at.is_some() => Order::Run { master_port: attempt.master_port },
        Some(_) => Order::Prepare,
        None => Order::Stop { grace: job.map_or(state.policy().grace, |job| job.grace(state.policy())) },
    }
}

/// How often the node is to report: several times within its shortest fence.
pub fn pace(state: &State, node: Option<&Node>) -> Span {
    let fences = node.iter().flat_map(|node| &node.holds).filter_map(|hold| match hold.adopted {
        true => Some(rackem_state::limits::MIN_FENCE),
        false => state.job(hold.attempt.job)?.spec.fence_after,
    });
    fences.map(|after| Span(after.0 / 8)).fold(heartbeat_interval(state.policy()), Span::min)
}
