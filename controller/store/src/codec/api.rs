//! The values that the journal and the client API share.

use rackem_proto::api as pb;
use rackem_state::{Liveness, Node, Span, Time};

pub fn timestamp(time: Time) -> prost_types::Timestamp {
    prost_types::Timestamp { seconds: (time.0 / 1_000) as i64, nanos: (time.0 % 1_000) as i32 * 1_000_000 }
}

/// No earlier than 1970.
pub fn time(at: prost_types::Timestamp) -> Time {
    Time((at.seconds.max(0) as u64).saturating_mul(1_000).saturating_add(at.nanos.max(0) as u64 / 1_000_000))
}

pub fn duration(span: Span) -> prost_types::Duration {
    let prost_types::Timestamp { seconds, nanos } = timestamp(Time(span.0));
    prost_types::Duration { seconds, nanos }
}

pub fn node_state(node: &Node) -> pb::NodeState {
    match (node.liveness, node.drain.is_some() || node.repair.is_some()) {
        (Liveness::Down, _) => pb::NodeState::Down,
        (_, true) if node.holds.is_empty() => pb::NodeState::Drained,
        (_, true) => pb::NodeState::Draining,
        _ if node.takes_work() => pb::NodeState::Ready,
        _ => pb::NodeState::Suspect,
    }
}
