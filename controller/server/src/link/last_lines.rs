//! The last lines of each node's launches, in the leader's memory, for when a node dies with its output.
//!
//! They enter the log only with the node's failure. A new leader has none until the nodes send theirs again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, MutexGuard};

use rackem_proto::node as pb;
use rackem_proto::{LAST_LINES_BYTES_PER_NODE, LAST_LINES_LAUNCHES_PER_NODE};
use rackem_state::command::{LastLines, SetLiveness};
use rackem_state::{AttemptId, Command, JobId, LaunchId, LaunchNumber, Liveness, NodeName, State};

use super::report;

/// So that the loss of thousands of nodes at once does not slow the entries that stop their jobs.
const BYTES_PER_PLAN: usize = 1 << 20;

type Table = BTreeMap<NodeName, Vec<(LaunchId, String)>>;

#[derive(Default)]
pub struct KeptLines(Mutex<Table>);

impl KeptLines {
    fn table(&self) -> MutexGuard<'_, Table> {
        self.0.lock().expect("a panic stops the process")
    }

    pub(super) fn replace(&self, node: &NodeName, wire: pb::LastLines) {
        let (mut kept, mut room) = (Vec::new(), LAST_LINES_BYTES_PER_NODE);
        for pb::LaunchLines { id, text } in wire.launches.into_iter().take(LAST_LINES_LAUNCHES_PER_NODE) {
            let text = report::last_lines(&text);
            let Some(id) = id.filter(|_| (1..=room).contains(&text.len())) else { continue };
            room -= text.len();
            kept.push((AttemptId { job: JobId(id.job), number: id.attempt }.launch(LaunchNumber(id.launch)), text));
        }
        if kept.is_empty() {
            self.table().remove(node);
        } else {
            self.table().insert(node.clone(), kept);
        }
    }

    pub fn of(&self, node: &NodeName, id: LaunchId) -> Option<String> {
        self.table().get(node)?.iter().find(|(own, _)| *own == id).map(|(_, text)| text.clone())
    }

    /// Adds them to the commands that declare nodes down, for the failures that those will record.
    pub fn attach(&self, state: &State, commands: &mut [Command]) {
        let (mut room, mut served) = (BYTES_PER_PLAN, BTreeSet::new());
        for command in commands.iter_mut().filter(|_| state.at_level(3)) {
            let Command::SetLiveness(SetLiveness { node, liveness: Liveness::Down, last_lines }) = command else {
                continue;
            };
            for hold in state.node(node).into_iter().flat_map(|known| known.working_holds()) {
                // A gang records only its first failure.
                let is_recorded = state.holder(hold).is_some_and(|job| job.spec.has_slices() || served.insert(job.id));
                if let Some(text) = self.of(node, hold.id()).filter(|text| is_recorded && text.len() <= room) {
                    room -= text.len();
                    last_lines.push(LastLines { attempt: hold.attempt, launch: hold.launch, text });
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use rackem_state::bench::name;

    use super::*;

    #[test]
    fn a_node_gets_no_more_than_its_room_and_each_message_replaces_the_last() {
        let (kept, node) = (KeptLines::default(), name("r1t01"));
        let send = |text: &str| {
            let id = |job| Some(pb::AttemptId { job, attempt: 1, launch: 0 });
            let launches = (0..1_000).map(|job| pb::LaunchLines { id: id(job), text: text.into() }).collect();
            kept.replace(&node, pb::LastLines { launches });
            kept.table().get(&node).map(|all| (all.len(), all[0].1.len()))
        };
        assert_eq!(send(&format!("{}\n", "x".repeat(999)).repeat(50)), Some((4, 1_999)));
        assert_eq!(send("\u{1b}"), Some((LAST_LINES_LAUNCHES_PER_NODE, r"\u{1b}".len())));
        assert_eq!(send(""), None);
    }
}
