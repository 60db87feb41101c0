//! Reservations and preemption. Whatever the planner asks, no lease is broken here, and nobody is
//! evicted for a job that would then not fit.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::RefusalKind::{Conflict, Invalid};
use super::launch::last_attempt;
use super::members::{check_accepted, check_distinct};
use super::{Change, Refusal};
use crate::command::{Preempt, Reserve};
use crate::{AttemptId, Claim, Job, JobId, NodeName, Outcome, Shape};

impl Change<'_> {
    pub(super) fn reserve(&mut self, Reserve { attempt: id, mut claim, promised }: Reserve) -> Result<(), Refusal> {
        let mut job = self.waiting_job(id)?;
        if claim.as_ref().is_some_and(|claim| claim.firm) {
            return Err(Invalid.because("only a preemption makes a firm claim"));
        }
        if let Some(claim) = &mut claim {
            // A promise may be kept on other nodes than these.
            claim.whole_node_gpus = if self.state.at_level(3) { self.most_on_whole_nodes(&job.spec.shape) } else { 0 };
        }
        (job.claim, job.promised) = (claim, job.promised.or(promised));
        // A cap has been lowered or the partition closed, so nobody can say when it will start.
        if job.claim.is_none() && job.promised.is_some() && self.is_over_a_cap(id.job) {
            job.promised = None;
        }
        self.save(job);
        Ok(())
    }

    fn is_over_a_cap(&self, id: JobId) -> bool {
        let Some(job) = self.state.job(id).filter(|job| self.state.has_caps() && job.kept.is_none()) else {
            return false;
        };
        let gpus = job.spec.shape.gpus(0) + self.most_on_whole_nodes(&job.spec.shape);
        self.state.cap_on(job, gpus).is_some()
    }

    /// The GPUs of the shape's whole nodes, if each is the largest of its partition. The scheduler counts them so too.
    fn most_on_whole_nodes(&self, shape: &Shape) -> u64 {
        let whole = shape.placed_roles().filter(|(_, role)| role.ask.gpus.is_none());
        whole.map(|(_, role)| u64::from(role.nodes) * self.state.most_gpus_in(role.partition.as_deref())).sum()
    }

    /// The same, for a job that will start on exactly these nodes.
    fn gpus_on_whole_nodes(&self, shape: &Shape, nodes: &[NodeName]) -> u64 {
        let whole = nodes.iter().zip(shape.roles_by_rank()).filter(|(_, role)| shape.role(*role).ask.gpus.is_none());
        whole.filter_map(|(name, _)| self.state.node(name)).map(|node| node.inventory.gpus.len() as u64).sum()
    }

    pub(super) fn preempt(&mut self, Preempt { claimant, nodes, victims, by }: Preempt) -> Result<(), Refusal> {
        let (now, evicted) = (self.state.now(), self.check_victims(&victims)?);
        if let Some(id) = claimant {
            let mut job = self.waiting_job(id)?;
            self.check_claim(&job, &nodes, &victims)?;
            let whole_node_gpus =
                if self.state.at_level(3) { self.gpus_on_whole_nodes(&job.next_shape(), &nodes) } else { 0 };
            job.claim =
                Some(Claim { nodes, due: now, firm: true, spares: Arc::default(), spares_due: now, whole_node_gpus });
            self.save(job);
        }
        self.evict(evicted, claimant.map(|id| id.job), &by);
        Ok(())
    }

    /// Gives a copy of each one's job.
    pub(super) fn check_victims(&self, victims: &[AttemptId]) -> Result<Vec<Job>, Refusal> {
        if BTreeSet::from_iter(victims.iter().map(|id| id.job)).len() != victims.len() {
            return Err(Invalid.because("a victim is named twice"));
        }
        let check = |id: &AttemptId| {
            let job = self.job_at(*id, |attempt| attempt.stopped.is_none())?;
            match job.attempt().and_then(|attempt| attempt.lease_end()).is_some_and(|end| end <= self.state.now()) {
                true => Ok(job),
                false => Err(Conflict.because(format!("{id} is within its lease"))),
            }
        };
        victims.iter().map(check).collect()
    }

    pub(super) fn evict(&mut self, victims: Vec<Job>, successor: Option<JobId>, by: &str) {
        for mut job in victims {
            self.begin_stop(&mut job, Outcome::Preempted, None, Some(by.into()));
            if successor.is_none() && self.has_node_in_repair(&job) {
                self.keep_gang(&mut job);
            }
            if let Some(stopped) = last_attempt(&mut job).and_then(|attempt| attempt.stopped.as_mut()) {
                stopped.successor = successor;
            }
            self.save(job);
        }
    }

    fn check_claim(&self, job: &Job, nodes: &[NodeName], victims: &[AttemptId]) -> Result<(), Refusal> {
        let (shape, mut in_the_way, mut blocks) = (&*job.next_shape(), BTreeSet::new(), Vec::new());
        if job.firm_claim().is_some() {
            return Err(Conflict.because(format!("job {} has claimed its nodes already", job.id)));
        }
        check_distinct(nodes.iter(), shape.nodes as usize)?;
        let leaving = BTreeSet::from_iter(victims.iter().map(|id| id.job));
        for (name, id) in nodes.iter().zip(shape.roles_by_rank()) {
            let (node, role) = (self.known(name)?, shape.role(id));
            check_accepted(role, &node)?;
            let need = role.ask.on(&node.inventory.total());
            if !node.takes_work() || !self.state.has_room(&node, job.id, &need, |id| leaving.contains(&id)) {
                return Err(Conflict.because(format!("{name}: job {} would not fit there", job.id)));
            }
            in_the_way.extend(node.holds.iter().map(|hold| hold.attempt));
            blocks.push((id, self.state.block_in(role.partition.as_deref(), &node)));
        }
        self.check_in_the_way(shape, victims, &in_the_way)?;
        self.check_blocks(shape, blocks.iter().map(|(role, block)| (*role, block)))
    }

    /// `holders` are the attempts on the claimed nodes.
    pub(super) fn check_in_the_way(
        &self,
        shape: &Shape,
        victims: &[AttemptId],
        holders: &BTreeSet<AttemptId>,
    ) -> Result<(), Refusal> {
        // Where either is exclusive, the whole block is at stake.
        let is_exclusive = |id: &AttemptId| self.state.job(id.job).is_some_and(|victim| victim.spec.shape.exclusive);
        match victims.iter().find(|id| !shape.exclusive && !holders.contains(id) && !is_exclusive(id)) {
            Some(id) => Err(Conflict.because(format!("{id} is not on the claimed nodes"))),
            None => Ok(()),
        }
    }
}
