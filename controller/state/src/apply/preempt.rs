//! Reservations and preemption. Whatever the planner asks, no lease is broken here, and nobody is
//! evicted for a job that would then not fit.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::RefusalKind::{Conflict, Invalid};
use super::launch::{check_accepted, last_attempt};
use super::{Change, Refusal};
use crate::command::{Preempt, Reserve};
use crate::{AttemptId, Claim, Job, JobId, NodeName, Outcome};

impl Change<'_> {
    pub(super) fn reserve(&mut self, Reserve { attempt: id, claim, promised }: Reserve) -> Result<(), Refusal> {
        let mut job = self.waiting_job(id)?;
        if claim.as_ref().is_some_and(|claim| claim.firm) {
            return Err(Invalid.because("only a preemption makes a firm claim"));
        }
        (job.claim, job.promised) = (claim, job.promised.or(promised));
        self.save(job);
        Ok(())
    }

    pub(super) fn preempt(&mut self, Preempt { claimant, nodes, victims, by }: Preempt) -> Result<(), Refusal> {
        let now = self.state.now();
        let leaving: BTreeSet<JobId> = victims.iter().map(|id| id.job).collect();
        if leaving.len() != victims.len() {
            return Err(Invalid.because("a victim is named twice"));
        }
        let mut evicted = Vec::new();
        for id in &victims {
            let job = self.job_at(*id, |attempt| attempt.stopped.is_none())?;
            if job.attempt().and_then(|attempt| attempt.lease_end()).is_none_or(|end| end > now) {
                return Err(Conflict.because(format!("{id} is within its lease")));
            }
            evicted.push(job);
        }
        if let Some(id) = claimant {
            let mut job = self.waiting_job(id)?;
            self.check_claim(&job, &nodes, &victims, &leaving)?;
            job.claim = Some(Claim { nodes, due: now, firm: true, spares: Arc::default(), spares_due: now });
            self.save(job);
        }
        for mut job in evicted {
            self.begin_stop(&mut job, Outcome::Preempted, None, Some(by.clone()));
            if claimant.is_none() && self.has_node_in_repair(&job) {
                self.keep_gang(&mut job);
            }
            if let Some(stopped) = last_attempt(&mut job).and_then(|attempt| attempt.stopped.as_mut()) {
                stopped.successor = claimant.map(|id| id.job);
            }
            self.save(job);
        }
        Ok(())
    }

    fn check_claim(
        &self,
        job: &Job,
        nodes: &[NodeName],
        victims: &[AttemptId],
        leaving: &BTreeSet<JobId>,
    ) -> Result<(), Refusal> {
        let (shape, mut in_the_way, mut blocks) = (&*job.next_shape(), BTreeSet::new(), Vec::new());
        if job.firm_claim().is_some() {
            return Err(Conflict.because(format!("job {} has claimed its nodes already", job.id)));
        }
        self.check_distinct(shape, nodes.iter())?;
        for name in nodes {
            let node = self.known(name)?;
            check_accepted(shape, &node)?;
            let need = shape.ask.on(&node.inventory.total());
            if !node.takes_work() || !self.state.has_room(&node, job.id, &need, |id| leaving.contains(&id)) {
                return Err(Conflict.because(format!("{name}: job {} would not fit there", job.id)));
            }
            in_the_way.extend(node.holds.iter().map(|hold| hold.attempt));
            blocks.push(self.state.block_in(shape.partition.as_deref(), &node));
        }
        // Where either is exclusive, the whole block is at stake.
        let is_exclusive = |id: &AttemptId| self.state.job(id.job).is_some_and(|victim| victim.spec.shape.exclusive);
        if let Some(id) = victims.iter().find(|id| !shape.exclusive && !in_the_way.contains(id) && !is_exclusive(id)) {
            return Err(Conflict.because(format!("{id} is not on the claimed nodes")));
        }
        self.check_segments(shape, &blocks.iter().collect::<Vec<_>>())
    }
}
