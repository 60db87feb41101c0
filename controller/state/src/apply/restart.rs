//! Between two attempts: the nodes that a gang keeps, its spares, its strikes and its refund.
//!
//! A stop that may be a node's fault makes the job keep its nodes, in the same entry. A task's crash counts, because peers
//! crash long before a silent tray is declared down. The job lets go if the attempt ends as its own fault.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::RefusalKind::{Conflict, Invalid};
use super::launch::last_attempt;
use super::members::check_accepted;
use super::{Change, Refusal};
use crate::attempt::gpus_of;
use crate::command::{Keep, Wake};
use crate::{Job, NodeName, Outcome, QueuePlace, RestartRules, SliceState, Span};

impl Change<'_> {
    pub(super) fn set_restart_rules(&mut self, rules: RestartRules) -> Result<(), Refusal> {
        rules.validate().map_err(|cause| Invalid.because(cause))?;
        self.state.header.restart_rules = rules;
        Ok(())
    }

    /// Keeps the nodes of the attempt that has just been stopped. The caller saves the job.
    pub(super) fn keep_gang(&mut self, job: &mut Job) {
        let nodes = job.attempt().into_iter().flat_map(|attempt| attempt.core()).map(|one| one.node.clone());
        let mut nodes: Vec<NodeName> = nodes.collect();
        nodes.sort_unstable();
        nodes.dedup();
        let is_a_gang = nodes.len() > 1 || job.spec.resize.is_some();
        job.kept =
            (self.state.at_level(2) && job.spec.requeue && is_a_gang && !job.spec.burn_in).then(|| Arc::new(nodes));
    }

    pub(super) fn has_node_in_repair(&self, job: &Job) -> bool {
        let members = job.attempt().into_iter().flat_map(|attempt| attempt.members.iter());
        members.filter_map(|member| self.state.node(&member.node)).any(|node| node.repair.is_some())
    }

    pub(super) fn keep(&mut self, Keep { attempt: id, nodes }: Keep) -> Result<(), Refusal> {
        let job = self.state.job(id.job).filter(|job| job.next_attempt() == id && job.firm_claim().is_none());
        let Some((job, kept)) = job.and_then(|job| Some((job, job.kept.as_ref()?))) else {
            return Err(Conflict.because(format!("no nodes are kept for {id}")));
        };
        if !nodes.is_empty() && !job.spec.roles.is_empty() {
            return Err(Invalid.because("a job with roles keeps only the nodes that it had"));
        }
        for name in &nodes {
            let node = self.known(name)?;
            check_accepted(&job.spec.shape, &node)?;
            let need = job.spec.shape.ask.on(&node.inventory.total());
            if !node.takes_work() || !self.state.has_room(&node, job.id, &need, |_| false) {
                return Err(Conflict.because(format!("{name}: job {} would not fit there", job.id)));
            }
        }
        let all = (!nodes.is_empty()).then(|| BTreeSet::from_iter(kept.iter().cloned().chain(nodes)));
        self.save(Job { kept: all.map(|all| Arc::new(Vec::from_iter(all))), ..Job::clone(job) });
        Ok(())
    }

    /// The node is of no more use as a spare, or to a slice that has kept it. Its jobs run on without it.
    pub(super) fn drop_spares(&mut self, name: &NodeName) {
        let holds = self.state.node(name).into_iter().flat_map(|node| &node.holds).filter(|hold| hold.spare);
        for hold in Vec::from_iter(holds.cloned()) {
            self.state.edit_node(name, |node| node.holds.retain(|other| *other != hold));
            let Ok(mut job) = self.job_at(hold.attempt, |_| true) else { continue };
            let has_slices = job.spec.has_slices();
            if let Some(attempt) = last_attempt(&mut job) {
                Arc::make_mut(&mut attempt.spares).retain(|spare| spare.node != *name);
                if has_slices && let Some(kept) = attempt.member_at_mut(hold.place()).filter(|one| one.node == *name) {
                    kept.vacant = true;
                }
            }
            self.note_change(&mut job);
            self.save(job);
        }
    }

    /// Books the attempt that has just ended against its job, or refunds it. Returns whether the job is to
    /// try again after a fault of its own.
    pub(super) fn reckon(&mut self, job: &mut Job) -> bool {
        let Some(attempt) = job.attempts.last().cloned() else { return false };
        let Some(stopped) = attempt.stopped.as_ref().filter(|_| self.state.at_level(2)) else { return false };
        let rules = *self.state.restart_rules();
        let (now, ran) = (self.state.now(), attempt.committed_at.map_or(Span::ZERO, |start| stopped.at.since(start)));
        if stopped.outcome == Outcome::NodeFailed
            && attempt.lease > Some(Span::ZERO)
            && let Some(account) = &job.spec.account
        {
            // A slice that waits or prepares has lost no work since its own stop was booked.
            let core = attempt.slices.list.iter().filter(|slice| !slice.extra);
            let waiting = core.filter(|slice| slice.state == SliceState::Waiting || slice.committed_at.is_none());
            let idle = gpus_of(waiting.flat_map(|slice| attempt.members_in(slice)).filter(|member| !member.vacant));
            let gpus = attempt.gpus().saturating_sub(idle);
            let lost = attempt.unsaved(ran, stopped.at).min(rules.refund);
            self.state.ledger.refund(account, gpus.saturating_mul(lost.0));
        }
        // A stall takes its timeout to show, and that was no work.
        let wasted =
            if stopped.outcome == Outcome::Stalled { job.spec.stall_timeout(self.state.config()).0 } else { 0 };
        // A slice that has used up the job's tries may have started long after the rest.
        let is_given_up = job.strikes.quick.saturating_add(1) >= rules.hopeless && !attempt.slices.list.is_empty();
        let is_quick = Span(ran.0.saturating_sub(wasted)) < rules.quick_failure || is_given_up;
        if !is_quick {
            job.strikes.quick = 0;
        }
        if stopped.pauses {
            job.strikes.quick = job.strikes.quick.saturating_add(1);
            (job.not_before, job.kept) = (Some(now + job.strikes.pause(&rules).unwrap_or(rules.first_pause)), None);
        }
        if let Some(pause) = job.false_starts.as_ref().and_then(|record| record.pause) {
            (job.not_before, job.kept) = (Some(now + pause), None);
        }
        // A drain's requeue has a failure and no pause, and is no doing of the job's.
        if stopped.outcome == Outcome::Requeued && stopped.pauses {
            self.send_to_the_back(job);
        } else if stopped.outcome == Outcome::Requeued && attempt.first_failure.is_none() && self.state.at_level(3) {
            job.strikes.quick = if ran < rules.quick_requeue { job.strikes.quick.saturating_add(1) } else { 0 };
            job.not_before = job.strikes.pause(&rules).map(|pause| now + pause);
            self.send_to_the_back(job);
        }
        if matches!(stopped.outcome, Outcome::Failed | Outcome::Stalled | Outcome::TimedOut) {
            // Through the queue, or failing in time would be a way to a new lease for ever.
            job.kept = None;
        }
        if !job.spec.retry.covers(stopped.outcome, attempt.exit_code) || job.cancelled_by.is_some() {
            return false;
        }
        if stopped.outcome != Outcome::Failed || !attempt.slices.has_counted(attempt.committed_at, stopped.at, &rules) {
            job.strikes.all = job.strikes.all.saturating_add(1);
            job.strikes.quick = match is_quick && stopped.outcome != Outcome::TimedOut {
                true => job.strikes.quick.saturating_add(1),
                false => 0,
            };
        }
        job.not_before = job.strikes.pause(&rules).map(|pause| now + pause);
        self.send_to_the_back(job);
        !job.spec.retry.is_spent(job.strikes, &rules) && self.state.check_may_run_again(job).is_ok()
    }

    /// Puts the job behind all others of its priority, or by starting again it could keep its nodes for ever.
    pub(super) fn send_to_the_back(&mut self, job: &mut Job) {
        if self.state.at_level(3) {
            job.requeued = Some(QueuePlace { newest: self.state.last_job(), sequence: self.state.next_sequence() });
            job.traded = None;
        }
    }

    pub(super) fn wake(&mut self, Wake { job: id }: Wake) -> Result<(), Refusal> {
        let job = self.state.job(id).filter(|job| job.not_before.is_some_and(|time| time <= self.state.now()));
        let job = job.ok_or_else(|| Conflict.because(format!("job {id} is not due to join the queue")))?;
        self.save(Job { not_before: None, ..Job::clone(job) });
        Ok(())
    }
}
