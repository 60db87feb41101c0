//! Reads the steps that a node's tasks have reported, and puts them on the cluster's clock.

use rackem_lifecycle::{StepReport, StepReportKind};
use rackem_proto::node as pb;
use rackem_proto::node::step_report::Kind;
use rackem_state::{Span, Time};

/// A node sends at most five for each launch.
const MAX_REPORTS: usize = 8;
/// A message's delay must not change the times, or every heartbeat would be news.
const JITTER: Span = Span(500);

/// When a node booted, in cluster time.
#[derive(Clone, Copy)]
pub struct NodeClock(Time);

impl NodeClock {
    /// By a message that has just come, which the node sent this long after its boot.
    pub fn new(now: Time, sent_ms: u64) -> NodeClock {
        NodeClock(Time(now.0.saturating_sub(sent_ms)))
    }

    pub fn adjust(&mut self, now: Time, sent_ms: u64) {
        let fresh = NodeClock::new(now, sent_ms);
        if fresh.0.0.abs_diff(self.0.0) > JITTER.0 {
            *self = fresh;
        }
    }
}

pub fn read(wire: &[pb::StepReport], clock: NodeClock) -> Vec<StepReport> {
    let read = |report: &pb::StepReport| {
        let kind = match report.kind() {
            Kind::First => StepReportKind::First,
            Kind::Done => StepReportKind::Done,
            Kind::Rewind => StepReportKind::Rewind,
            Kind::Saved => StepReportKind::Saved,
            Kind::Unspecified => return None,
        };
        Some(StepReport { kind, step: report.step, at: clock.0 + Span(report.at_ms) })
    };
    wire.iter().take(MAX_REPORTS).filter_map(read).collect()
}
