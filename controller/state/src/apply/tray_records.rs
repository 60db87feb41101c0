//! Keeps each tray's record: its tests, its convictions, and the crashes that nothing explains.

use std::collections::BTreeSet;

use super::Change;
use crate::command::Conviction;
use crate::{
    Clearance, CrashMark, Diagnosis, Investigation, Job, Node, NodeName, Outcome, TrayResult, Trouble, limits,
};

impl Change<'_> {
    fn has_group_checks(&self) -> bool {
        !self.state.config().group_checks.is_empty()
    }

    /// For a node that is new, or back from repair.
    pub(super) fn clearance_on_arrival(&self, earlier: Clearance) -> Clearance {
        match earlier {
            _ if !self.has_group_checks() => Clearance::Clear,
            Clearance::Convicted | Clearance::Probation => Clearance::Probation,
            Clearance::Clear | Clearance::Due => Clearance::Due,
        }
    }

    /// With no check left, no tray waits for one.
    pub(super) fn clear_waiting_trays(&mut self) {
        let is_waiting = |node: &Node| matches!(node.record.clearance, Clearance::Due | Clearance::Probation);
        for node in self.state.clone().nodes().filter(|node| is_waiting(node)) {
            self.state.edit_node(&node.name, |node| node.record.clearance = Clearance::Clear);
        }
    }

    pub(super) fn note_results(&mut self, ended: &Investigation) {
        let (finding, now) = (ended.finding(), self.state.now());
        let suspects = ended.searches.first().map_or(&[][..], |search| &search.suspects);
        for name in &ended.trays {
            self.state.edit_node(name, |node| {
                let result = match finding.untested.binary_search(name) {
                    _ if finding.bad.binary_search(name).is_ok() => TrayResult::Bad,
                    _ if finding.suspect_blocks.contains(&node.block) => TrayResult::SuspectBlock,
                    Ok(_) => TrayResult::Untested,
                    Err(_) => TrayResult::Passed,
                };
                let (record, has_no_gpus) = (&mut node.record, node.inventory.gpus.is_empty());
                // One that was busy keeps the record that it had.
                if suspects.binary_search(name).is_ok() {
                    (record.tested_at, record.last_result) = (Some(now), Some(result));
                }
                if result == TrayResult::Passed {
                    (record.passed_at, record.passes) = (Some(now), record.passes.saturating_add(1));
                }
                let is_cleared = match record.clearance {
                    Clearance::Due => record.tested_at == Some(now) || has_no_gpus,
                    Clearance::Probation => result == TrayResult::Passed,
                    Clearance::Clear | Clearance::Convicted => false,
                };
                if is_cleared {
                    record.clearance = Clearance::Clear;
                }
            });
        }
    }

    pub(super) fn convict(&mut self, Conviction { node: name, message, at_once }: &Conviction) {
        let since = self.state.now();
        self.state.edit_node(name, |node| {
            node.record.convictions = node.record.convictions.saturating_add(1);
            node.record.crashes.iter_mut().for_each(|crash| crash.in_row = false);
            if *at_once {
                node.record.clearance = Clearance::Convicted;
            }
            if node.conviction().is_none() {
                let trouble = Trouble { check: Trouble::CONVICTION.into(), fatal: false, message: message.clone() };
                node.troubles.truncate(limits::TROUBLES - 1);
                node.troubles.push(Diagnosis { trouble, since });
            }
        });
        if *at_once {
            self.drop_spares(name);
        }
    }

    /// An operator vouches for the node.
    pub(super) fn pardon(&mut self, name: &NodeName) {
        self.state.edit_node(name, |node| {
            node.troubles.retain(|found| !found.trouble.is_conviction());
            node.record.clearance = Clearance::Clear;
            node.record.crashes.clear();
            node.record.last_result.take_if(|result| *result == TrayResult::SuspectBlock);
        });
    }

    /// For a job whose attempt has just ended.
    pub(super) fn note_evidence(&mut self, job: &Job) {
        let Some(attempt) = job.attempt().filter(|_| self.has_group_checks() && !job.id.is_test()) else { return };
        let nodes = BTreeSet::from_iter(attempt.members.iter().filter(|one| !one.vacant).map(|one| &one.node));
        if attempt.stopped.as_ref().is_some_and(|stopped| stopped.outcome == Outcome::Completed) {
            for name in nodes {
                if self.state.node(name).is_some_and(|node| node.record.crashes.iter().any(|crash| crash.in_row)) {
                    self.state
                        .edit_node(name, |node| node.record.crashes.iter_mut().for_each(|one| one.in_row = false));
                }
            }
            return;
        }
        let Some(first) = attempt.first_failure.as_ref().filter(|_| job.has_unexplained_crash()) else { return };
        let at = self.state.now();
        for name in nodes.iter().filter(|name| nodes.len() <= limits::NODES_MARKED || ***name == first.node) {
            let in_row = **name == first.node && job.spec.shape.nodelist.is_empty();
            self.state.edit_node(name, |node| {
                let crashes = &mut node.record.crashes;
                crashes.retain(|earlier| earlier.job != job.id && at.since(earlier.at) < limits::CRASH_MEMORY);
                crashes.push(CrashMark { at, job: job.id, user: job.user.clone(), in_row });
                crashes.drain(..crashes.len().saturating_sub(limits::CRASHES_KEPT));
            });
        }
    }
}
