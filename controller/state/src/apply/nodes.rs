//! Nodes joining, falling silent, rebooting and being drained, and what that does to their attempts.

use std::sync::Arc;

use super::RefusalKind::{Conflict, Invalid, NotFound};
use super::launch::last_attempt;
use super::{Change, Refusal};
use crate::command::{ControlNodes, EndBackoff, Freed, NodeAction, Register, Release, SetLiveness};
use crate::{Caller, Failure, Hold, Job, Liveness, Node, NodeName, Outcome, Reboot, Since, limits};

/// Which of a node's work a stop is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Work {
    All,
    /// That in which no user code can have started.
    Unstarted,
}

impl Change<'_> {
    pub(super) fn known(&self, name: &NodeName) -> Result<Arc<Node>, Refusal> {
        self.state.node(name).cloned().ok_or_else(|| NotFound.because(format!("there is no node {name}")))
    }

    pub(super) fn held_on(&self, name: &NodeName) -> Vec<Hold> {
        self.state.node(name).iter().flat_map(|node| node.working_holds()).cloned().collect()
    }

    pub(super) fn register(
        &mut self,
        Register { node: name, boot_id, inventory, fault }: Register,
    ) -> Result<(), Refusal> {
        if inventory.gpus.len() > limits::GPUS_PER_NODE {
            return Err(Invalid.because(format!("{name} has more than {} GPUs", limits::GPUS_PER_NODE)));
        }
        inventory.check_features().map_err(|cause| Invalid.because(format!("{name}: {cause}")))?;
        let gpus = inventory.gpus.len();
        let block = inventory.block_of(&name, self.state);
        let liveness = Liveness::Alive;
        let Some(old) = self.state.node(&name).cloned() else {
            // Its last report may have been on its way as it was removed.
            if self.state.is_shut_out(&name) {
                return Err(Conflict.because(format!("the certificate of {name} has been revoked")));
            }
            let drain = self.state.config().health.join_drained.then(|| "new, and not yet resumed".to_owned());
            let (backoff, strikes, holds) = (None, 0, Vec::new());
            // It may have joined after the backup was taken.
            let unreported = self.state.cluster().is_some_and(|cluster| cluster.epoch > 1);
            let joined_at = self.state.stamp().unwrap_or_default();
            let mut node = Node {
                revoked: false,
                name,
                boot_id,
                inventory,
                block,
                liveness,
                fault,
                drain,
                backoff,
                strikes,
                holds,
                unreported,
                joined_at,
                out_since: None,
                since: Since::default(),
                troubles: Vec::new(),
                repair: None,
                repaired_at: Vec::new(),
                reboot: None,
                exemption: None,
                recheck: None,
                record: crate::TrayRecord {
                    clearance: self.clearance_on_arrival(Default::default()),
                    ..Default::default()
                },
            };
            self.state.note_service(&mut node);
            self.state.put_node(Arc::new(node));
            self.count_gpus(gpus);
            return Ok(());
        };
        if old.boot_id != boot_id {
            self.note_casualty(&name, false);
            self.lose_everything(&name, "the node rebooted");
        } else if old.inventory.gpus != inventory.gpus && !old.holds.is_empty() {
            // Holds name GPUs by their place in the list.
            return Err(Conflict.because(format!("the GPUs of {name} cannot change while jobs hold them")));
        }
        let moved = self.state.stamp().filter(|_| old.inventory.fabric != inventory.fabric || old.block != block);
        self.state.edit_node(&name, |node| {
            node.since.moved = moved.or(node.since.moved);
            if node.reboot.take_if(|_| old.boot_id != boot_id).is_some_and(|reboot| reboot.resumes) {
                node.drain = None;
            }
            (node.boot_id, node.inventory, node.block, node.liveness, node.fault) =
                (boot_id, inventory, block, liveness, fault);
        });
        self.count_gpus(gpus);
        Ok(())
    }

    /// A node with more GPUs than any before changes what waiting jobs count as wanting.
    fn count_gpus(&mut self, gpus: usize) {
        if gpus > self.state.ledger.supply.gpus_per_node as usize {
            self.state.recount();
        }
    }

    pub(super) fn set_liveness(&mut self, set: SetLiveness) -> Result<(), Refusal> {
        let SetLiveness { node: name, liveness, last_lines } = set;
        if (self.known(&name)?.liveness, liveness) == (Liveness::Down, Liveness::Suspect) {
            return Err(Conflict.because(format!("{name} is down already")));
        }
        self.state.edit_node(&name, |node| node.liveness = liveness);
        let silent = Failure::of_node(&name, Failure::SILENT);
        match liveness {
            Liveness::Alive => {}
            // No user code has started, so there is nothing to wait out the timeout for.
            Liveness::Suspect => self.stop_attempts(&silent, Outcome::Aborted, None, Work::Unstarted),
            Liveness::Down => {
                self.note_casualty(&name, false);
                self.drop_spares(&name);
                for hold in self.held_on(&name) {
                    let own = last_lines.iter().find(|lines| lines.attempt.launch(lines.launch) == hold.id());
                    let last_lines = own.map(|lines| lines.text.clone()).unwrap_or_default();
                    let failure = Failure { last_lines, ..silent.clone() };
                    self.stop_hold(&hold, &failure, Outcome::NodeFailed, None, Work::All);
                }
            }
        }
        Ok(())
    }

    pub(super) fn end_backoff(&mut self, EndBackoff { node: name }: EndBackoff) -> Result<(), Refusal> {
        if self.known(&name)?.backoff.as_ref().is_none_or(|backoff| backoff.until > self.state.now()) {
            return Err(Conflict.because(format!("no back-off of {name} is due to end")));
        }
        self.state.edit_node(&name, |node| node.backoff = None);
        Ok(())
    }

    pub(super) fn control_nodes(&mut self, caller: &Caller, control: ControlNodes) -> Result<(), Refusal> {
        let ControlNodes { nodes, action, reason } = control;
        if reason.len() > limits::TEXT_BYTES {
            return Err(Invalid.because(format!("the reason is longer than the limit of {} bytes", limits::TEXT_BYTES)));
        }
        for name in &nodes {
            if self.known(name)?.liveness == Liveness::Alive && action == NodeAction::ConfirmDead {
                return Err(Conflict.because(format!("{name} is answering, so it is not dead; drain it instead")));
            }
        }
        if action == NodeAction::Remove {
            return self.remove_nodes(&nodes);
        }
        let user = &caller.user;
        let given = Some(reason).filter(|reason| !reason.is_empty());
        let reason = given.clone().unwrap_or_else(|| format!("drained by {user}"));
        for name in &nodes {
            match action {
                NodeAction::Drain | NodeAction::DrainNow => {
                    self.state.edit_node(name, |node| {
                        node.drain = Some(reason.clone());
                        node.reboot = node.reboot.map(|reboot| Reboot { resumes: false, ..reboot });
                    });
                    self.drop_spares(name);
                    if action == NodeAction::DrainNow {
                        let failure = Failure::of_node(name, format!("the node was drained ({reason})"));
                        self.stop_attempts(&failure, Outcome::Requeued, Some(user), Work::All);
                        self.dismiss_all_on(name);
                    }
                }
                NodeAction::Resume => {
                    self.state.edit_node(name, |node| {
                        (node.drain, node.reboot, node.backoff, node.strikes) = (None, None, None, 0);
                    });
                    self.pardon(name);
                    self.vouch_for(name);
                }
                NodeAction::Reboot | NodeAction::RebootAndResume => {
                    let reason = given.clone().unwrap_or_else(|| format!("a reboot for {user}"));
                    self.order_reboot(name, reason, action == NodeAction::RebootAndResume);
                }
                NodeAction::ConfirmDead => {
                    self.state.edit_node(name, |node| node.liveness = Liveness::Down);
                    self.lose_everything(name, &format!("{user} confirmed that the node is dead"));
                }
                // Done above, for all of them at once.
                NodeAction::Remove => {}
            }
        }
        Ok(())
    }

    /// A drain that has a cause of its own keeps its reason and outlasts the reboot, unless `resumes`.
    fn order_reboot(&mut self, name: &NodeName, reason: String, resumes: bool) {
        // The time keeps it apart from the orders that a restored backup does not know.
        let order = self.state.now().0.wrapping_add(self.state.next_sequence());
        self.state.edit_node(name, |node| {
            let resumes = resumes || node.reboot.map_or(node.drain.is_none(), |earlier| earlier.resumes);
            if resumes {
                node.drain = Some(reason);
            }
            node.reboot = Some(Reboot { order, resumes });
        });
        self.drop_spares(name);
    }

    /// The node can no longer run anything.
    pub(super) fn lose_attempts(&mut self, failure: &Failure) {
        self.drop_spares(&failure.node);
        self.stop_attempts(failure, Outcome::NodeFailed, None, Work::All);
    }

    /// Stops what runs on the failure's node, and ends the stops that were waiting only for it.
    pub(super) fn stop_attempts(&mut self, failure: &Failure, outcome: Outcome, by: Option<&String>, work: Work) {
        for hold in self.held_on(&failure.node) {
            self.stop_hold(&hold, failure, outcome, by, work);
        }
    }

    /// Stops the hold's slice if it has one, and otherwise its attempt.
    pub(super) fn stop_hold(
        &mut self,
        hold: &Hold,
        failure: &Failure,
        outcome: Outcome,
        by: Option<&String>,
        work: Work,
    ) {
        // The stop for another of the node's holds may have given this one up.
        let hold = self.state.node(&failure.node).and_then(|node| node.hold(hold.id()));
        let Some((hold, job)) = hold.and_then(|hold| Some((hold, self.state.holder(hold)?))) else { return };
        let (slice, mut job) = (job.slice_at(hold.place()), Job::clone(job));
        if work == Work::Unstarted && slice.as_ref().map_or(job.may_have_run(), |slice| slice.committed_at.is_some()) {
            return;
        }
        match slice {
            Some(slice) => self.stop_slice(&mut job, slice, outcome, Some(failure.clone()), by.cloned()),
            None if job.active_attempt().is_some() => {
                self.begin_stop(&mut job, outcome, Some(failure.clone()), by.cloned())
            }
            None => {
                if outcome == Outcome::NodeFailed {
                    excuse_failure(&mut job, failure, self.state.at_level(2));
                }
                self.end_if_stopped(&mut job);
            }
        }
        self.save(job);
    }

    /// Every process on the node is known to have ended.
    fn lose_everything(&mut self, name: &NodeName, why: &str) {
        self.lose_attempts(&Failure::of_node(name, why));
        for Hold { attempt, launch, .. } in self.held_on(name) {
            let nodes = vec![Freed { node: name.clone(), acted_on: self.state.index(), succeeded: false, launch }];
            self.free(Release { attempt, nodes, failure: None, exit_code: None, steps: None });
        }
    }
}

/// When a tray dies, tasks crash or hang long before it is declared failed. That is the node's fault, not the job's.
fn excuse_failure(job: &mut Job, lost: &Failure, even_there: bool) {
    let Some(attempt) = last_attempt(job).filter(|attempt| attempt.committed_at.is_some()) else { return };
    if let Some(stopped) =
        attempt.stopped.as_mut().filter(|stopped| matches!(stopped.outcome, Outcome::Failed | Outcome::Stalled))
        && attempt.first_failure.as_ref().is_some_and(|first| even_there || first.node != lost.node)
    {
        stopped.outcome = Outcome::NodeFailed;
        attempt.first_failure = Some(lost.clone());
    }
}
