//! What an attempt starts by itself on this node, which depends on the job's kind.

use std::ops::Range;

use rackem_proto::api::JobKind;
use rackem_proto::node::Launch;

pub fn kind(launch: &Launch) -> JobKind {
    launch.first_step.as_ref().map_or(JobKind::Unspecified, |step| step.kind())
}

/// One for each task, or with no tasks one for the node.
pub fn seats(launch: &Launch) -> Range<u32> {
    let each = launch.first_step.as_ref().map_or(0, |step| step.tasks_per_node);
    launch.node_rank * each..(launch.node_rank + 1) * each
}

/// The ranks of its tasks.
pub fn ranks(launch: &Launch) -> Range<u32> {
    match kind(launch) {
        JobKind::Unspecified => seats(launch),
        JobKind::Batch if launch.node_rank == 0 => 0..1,
        JobKind::Batch | JobKind::Allocation | JobKind::Session => 0..0,
    }
}

/// Whether the node is there only for later steps. It counts as having succeeded from the start, so
/// that the first node alone completes the job, and it can still fail.
pub fn only_hosts(launch: &Launch) -> bool {
    kind(launch) != JobKind::Unspecified && launch.node_rank > 0
}
