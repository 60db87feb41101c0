//! A node's record, as anyone may see it: it counts users, and names none.

use std::collections::BTreeSet;

use rackem_proto::api as pb;
use rackem_state::{Node, Time, TrayResult};

pub fn of_node(node: &Node, now: Time) -> Option<pb::NodeRecord> {
    let (record, crashes) = (&node.record, node.record.recent_crashes(now));
    let word = |result| match result {
        TrayResult::Passed => "passed",
        TrayResult::Bad => "bad",
        TrayResult::SuspectBlock => "suspect_block",
        TrayResult::Untested => "untested",
    };
    let view = pb::NodeRecord {
        crashed_jobs: crashes.clone().count() as u32,
        crashed_users: BTreeSet::from_iter(crashes.map(|crash| &crash.user)).len() as u32,
        passes: record.passes,
        convictions: record.convictions,
        tested_at: record.tested_at.map(super::timestamp),
        last_result: record.last_result.map(|result| word(result).into()),
    };
    (view != pb::NodeRecord::default()).then_some(view)
}
