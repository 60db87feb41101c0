//! From the queue to running: allocate, commit, started, and perhaps stalled.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::RefusalKind::{Conflict, Invalid};
use super::{Change, Refusal};
use crate::command::{Allocate, Commit, Flag, MarkStarted};
use crate::{
    Attempt, AttemptId, BlockName, ChannelUse, Claim, Hold, Job, JobState, Member, Node, NodeName, Shape, Stall, State,
    limits,
};

/// The job's current or last attempt, to change.
pub(super) fn last_attempt(job: &mut Job) -> Option<&mut Attempt> {
    job.attempts.last_mut().map(Arc::make_mut)
}

pub(super) fn check_accepted(shape: &Shape, node: &Node) -> Result<(), Refusal> {
    if shape.accepts(&node.inventory) {
        return Ok(());
    }
    let wanted = shape.describe_constraints().unwrap_or_default();
    Err(Conflict.because(format!("{}: it lacks {wanted}", node.name)))
}

impl Change<'_> {
    /// A copy of the job, if `id` is its live attempt and is as `expected`.
    pub(super) fn job_at(&self, id: AttemptId, expected: impl Fn(&Attempt) -> bool) -> Result<Job, Refusal> {
        let job = self.state.job(id.job);
        let job = job.filter(|job| job.live_attempt().is_some_and(|(live, attempt)| live == id && expected(attempt)));
        job.map(|job| Job::clone(job)).ok_or_else(|| Conflict.because(format!("{id} has moved on")))
    }

    /// A copy of the job, if `id` is the attempt that it waits for.
    pub(super) fn waiting_job(&self, id: AttemptId) -> Result<Job, Refusal> {
        let job = self.state.job(id.job).filter(|job| job.is_queued() && job.next_attempt() == id);
        job.map(|job| Job::clone(job)).ok_or_else(|| Conflict.because(format!("{id} is not waiting to start")))
    }

    pub(super) fn allocate(&mut self, Allocate { attempt: id, members, spares }: Allocate) -> Result<(), Refusal> {
        let mut job = self.waiting_job(id)?;
        self.check_members(&job, &members, &spares)?;

        let sequence = self.state.next_sequence();
        let mut last_domain = None;
        for (place, member) in members.iter().chain(spares.iter()).enumerate() {
            let Some(node) = self.state.node(&member.node) else { continue };
            last_domain.take_if(|domain| !node.is_in(domain));
            let domain = last_domain.get_or_insert_with(|| node.domain()).clone();
            let (resources, channel, spare) = (member.resources, member.channel, place >= members.len());
            if !spare {
                self.state.channels.note_use(ChannelUse { domain: domain.clone(), channel, sequence });
            }
            let hold = Hold {
                attempt: id,
                rank: place as u32,
                resources,
                domain,
                channel,
                stopped_at: None,
                adopted: false,
                spare,
                panel: self.state.panel().filter(|_| !spare).map(|panel| panel.generation),
                fenced: false,
            };
            self.state.edit_node(&member.node, |node| node.holds.push(hold));
        }
        if job.attempts.len() >= limits::ATTEMPTS_KEPT {
            job.attempts.remove(0);
        }
        if let Some(earlier) = job.attempts.last_mut().filter(|earlier| earlier.steps.is_some()) {
            Arc::make_mut(earlier).steps = None;
        }
        job.attempts.push(Arc::new(Attempt {
            number: id.number,
            members,
            allocated_at: self.state.now(),
            committed_at: None,
            master_port: 0,
            started: false,
            stopped: None,
            first_failure: None,
            exit_code: None,
            ended_at: None,
            lease: job.spec.lease(self.state.config()),
            promised: job.promised,
            spares,
            mended: job.kept.is_some(),
            stall: None,
            casualties: Vec::new(),
            steps: None,
        }));
        job.state = JobState::Preparing;
        self.save(job);
        Ok(())
    }

    pub(super) fn check_distinct<'a>(
        &self,
        shape: &Shape,
        nodes: impl ExactSizeIterator<Item = &'a NodeName>,
    ) -> Result<(), Refusal> {
        match nodes.len() == shape.nodes as usize && BTreeSet::from_iter(nodes).len() == shape.nodes as usize {
            true => Ok(()),
            false => Err(Invalid.because(format!("the gang needs {} distinct nodes", shape.nodes))),
        }
    }

    /// `blocks` are those of the gang's nodes, in rank order.
    pub(super) fn check_segments(&self, shape: &Shape, blocks: &[&BlockName]) -> Result<(), Refusal> {
        let Some(size) = shape.segment.map(|size| size.max(1) as usize) else { return Ok(()) };
        let split = blocks.chunks(size).any(|segment| segment.iter().any(|block| *block != segment[0]));
        let largest = if self.state.at_level(3) { State::largest_whole_segment } else { State::largest_block };
        if split && size <= largest(self.state, shape.partition.as_deref()) {
            return Err(Conflict.because("a segment that fits in one block is split"));
        }
        Ok(())
    }

    fn check_members(&self, job: &Job, members: &[Member], spares: &[Member]) -> Result<(), Refusal> {
        let (shape, names) = (&*job.spec.shape.ranked(), || members.iter().map(|member| &member.node));
        let partition = shape.partition.as_deref();
        self.check_distinct(shape, names())?;
        self.check_spares(job, members, spares)?;
        let is_as_claimed = |claim: &Claim| match job.next_shape().spares {
            0 => claim.nodes.iter().eq(names()),
            _ => {
                BTreeSet::from_iter(claim.nodes.iter())
                    == names().chain(spares.iter().map(|spare| &spare.node)).collect()
            }
        };
        if job.firm_claim().is_some_and(|claim| !is_as_claimed(claim)) {
            return Err(Conflict.because(format!("job {} has claimed other nodes", job.id)));
        }
        let mut free_channel = None;
        for (rank, member) in members.iter().chain(spares).enumerate() {
            let is_spare = rank >= members.len();
            let stale = |what: &str| Err(Conflict.because(format!("{}: {what}", member.node)));
            let Some(node) = self.state.node(&member.node).filter(|node| node.takes_work()) else {
                return stale("it takes no work");
            };
            if self.state.block_in(partition, node) != member.block || node.inventory.isolated != member.isolated {
                return stale("it has changed");
            }
            check_accepted(shape, node)?;
            if (!is_spare && member.segment != shape.segment_of(rank))
                || member.resources.amounts() != shape.ask.on(&node.inventory.total())
            {
                return stale("this is not what the job asks for");
            }
            if !node.free().contains(&member.resources) {
                return stale("the resources are not free");
            }
            if self.state.claimants(&node.name).iter().any(|id| *id != job.id)
                && !self.state.has_room(node, job.id, &member.resources.amounts(), |_| false)
            {
                return stale("another job has claimed it");
            }
            if is_spare {
                continue;
            }
            // A gang's nodes in one domain mostly share a channel.
            let is_known =
                free_channel.as_ref().is_some_and(|(domain, id)| *id == member.channel && node.is_in(domain));
            if member.channel.0 >= node.inventory.imex_channels
                || !(is_known || self.state.channels.is_free(&node.domain(), member.channel))
            {
                return stale("the channel is not free");
            }
            if !is_known {
                free_channel = Some((node.domain(), member.channel));
            }
        }
        self.check_segments(shape, &members.iter().map(|member| &member.block).collect::<Vec<_>>())
    }

    /// Only a kept gang may have fewer than it asks for.
    fn check_spares(&self, job: &Job, members: &[Member], spares: &[Member]) -> Result<(), Refusal> {
        let shape = &job.spec.shape;
        if shape.spares == 0 && spares.is_empty() {
            return Ok(());
        }
        let mut counts = vec![0; shape.pieces() as usize];
        let mut taken = BTreeSet::from_iter(members.iter().map(|member| &member.node));
        for spare in spares {
            let first = members.get(spare.segment as usize * shape.ranked().piece() as usize);
            let is_beside = first.is_some_and(|first| shape.segment.is_none() || first.block == spare.block);
            match counts.get_mut(spare.segment as usize) {
                Some(count) if is_beside && spare.channel.0 == 0 && taken.insert(&spare.node) => *count += 1,
                _ => return Err(Invalid.because(format!("{} cannot be a spare of that segment", spare.node))),
            }
        }
        match counts.iter().all(|count| (job.next_shape().spares..=shape.spares).contains(count)) {
            true => Ok(()),
            false => Err(Invalid.because(format!("each segment needs {} spares", shape.spares))),
        }
    }

    pub(super) fn commit(&mut self, Commit { attempt: id, master_port }: Commit) -> Result<(), Refusal> {
        let mut job = self.job_at(id, |attempt| attempt.committed_at.is_none() && attempt.stopped.is_none())?;
        if let Some(attempt) = last_attempt(&mut job) {
            (attempt.committed_at, attempt.master_port) = (Some(self.state.now()), master_port);
            if !self.state.at_level(3) {
                self.clear_strikes(&attempt.members);
            }
        }
        self.save(job);
        Ok(())
    }

    fn clear_strikes(&mut self, members: &[Member]) {
        for member in members {
            if self.state.node(&member.node).is_some_and(|node| node.strikes > 0 && node.backoff.is_none()) {
                self.state.edit_node(&member.node, |node| node.strikes = 0);
            }
        }
    }

    pub(super) fn mark_started(&mut self, MarkStarted { attempt: id }: MarkStarted) -> Result<(), Refusal> {
        let mut job = self.job_at(id, |a| a.committed_at.is_some() && !a.started && a.stopped.is_none())?;
        if let Some(attempt) = last_attempt(&mut job) {
            attempt.started = true;
            if self.state.at_level(3) {
                self.clear_strikes(&attempt.members);
            }
        }
        job.state = JobState::Running;
        self.save(job);
        Ok(())
    }

    pub(super) fn flag(&mut self, Flag { attempt: id, reason }: Flag) -> Result<(), Refusal> {
        let mut job = self.job_at(id, |attempt| attempt.started && attempt.stopped.is_none())?;
        if let Some(attempt) = last_attempt(&mut job) {
            let since = attempt.stall.as_ref().map_or(self.state.now(), |stall| stall.since);
            attempt.stall = reason.map(|reason| Stall { since, reason });
        }
        self.save(job);
        Ok(())
    }
}
