//! From the queue to running: allocate, commit, started.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::RefusalKind::{Conflict, Invalid};
use super::{Change, Refusal};
use crate::command::{Allocate, Commit, MarkStarted};
use crate::{Attempt, AttemptId, ChannelUse, Hold, Job, JobState, Member, Shape, limits};

/// The job's current or last attempt, to change.
pub(super) fn last_attempt(job: &mut Job) -> Option<&mut Attempt> {
    job.attempts.last_mut().map(Arc::make_mut)
}

impl Change<'_> {
    /// A copy of the job, if `id` is its live attempt and is as `expected`.
    pub(super) fn job_at(&self, id: AttemptId, expected: impl Fn(&Attempt) -> bool) -> Result<Job, Refusal> {
        let job = self.state.job(id.job);
        let job = job.filter(|job| job.live_attempt().is_some_and(|(live, attempt)| live == id && expected(attempt)));
        job.map(|job| Job::clone(job)).ok_or_else(|| Conflict.because(format!("{id} has moved on")))
    }

    pub(super) fn allocate(&mut self, Allocate { attempt: id, members }: Allocate) -> Result<(), Refusal> {
        let job = self.state.job(id.job).filter(|job| job.is_queued() && job.next_attempt() == id);
        let mut job = Job::clone(job.ok_or_else(|| Conflict.because(format!("{id} is not waiting to start")))?);
        self.check_members(&job.spec.shape, &members)?;

        let sequence = self.state.next_sequence();
        for (rank, member) in members.iter().enumerate() {
            let Some(domain) = self.state.node(&member.node).map(|node| node.domain()) else { continue };
            self.state.channels.note_use(ChannelUse { domain: domain.clone(), channel: member.channel, sequence });
            let (resources, channel) = (member.resources, member.channel);
            let hold =
                Hold { attempt: id, rank: rank as u32, resources, domain, channel, stopped_at: None, adopted: false };
            self.state.edit_node(&member.node, |node| node.holds.push(hold));
        }
        if job.attempts.len() >= limits::ATTEMPTS_KEPT {
            job.attempts.remove(0);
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
        }));
        job.state = JobState::Preparing;
        self.save(job);
        Ok(())
    }

    fn check_members(&self, shape: &Shape, members: &[Member]) -> Result<(), Refusal> {
        let partition = shape.partition.as_deref();
        let distinct: BTreeSet<_> = members.iter().map(|member| &member.node).collect();
        if members.len() != shape.nodes as usize || distinct.len() != members.len() {
            return Err(Invalid.because(format!("the gang needs {} distinct nodes", shape.nodes)));
        }
        for (rank, member) in members.iter().enumerate() {
            let stale = |what: &str| Err(Conflict.because(format!("{}: {what}", member.node)));
            let Some(node) = self.state.node(&member.node).filter(|node| node.takes_work()) else {
                return stale("it takes no work");
            };
            if self.state.block_in(partition, node) != member.block || node.inventory.isolated != member.isolated {
                return stale("it has changed");
            }
            if member.segment != shape.segment_of(rank)
                || member.resources.amounts() != shape.ask.on(&node.inventory.total())
            {
                return stale("this is not what the job asks for");
            }
            if !node.free().contains(&member.resources) {
                return stale("the resources are not free");
            }
            if member.channel.0 >= node.inventory.imex_channels
                || !self.state.channels.is_free(&node.domain(), member.channel)
            {
                return stale("the channel is not free");
            }
        }
        let split = members.windows(2).any(|pair| pair[0].segment == pair[1].segment && pair[0].block != pair[1].block);
        if split && shape.segment.is_some_and(|segment| segment as usize <= self.state.largest_block(partition)) {
            return Err(Conflict.because("a segment that fits in one block is split"));
        }
        Ok(())
    }

    pub(super) fn commit(&mut self, Commit { attempt: id, master_port }: Commit) -> Result<(), Refusal> {
        let mut job = self.job_at(id, |attempt| attempt.committed_at.is_none() && attempt.stopped.is_none())?;
        if let Some(attempt) = last_attempt(&mut job) {
            (attempt.committed_at, attempt.master_port) = (Some(self.state.now()), master_port);
            for member in attempt.members.iter() {
                if self.state.node(&member.node).is_some_and(|node| node.strikes > 0 && node.backoff.is_none()) {
                    self.state.edit_node(&member.node, |node| node.strikes = 0);
                }
            }
        }
        self.save(job);
        Ok(())
    }

    pub(super) fn mark_started(&mut self, MarkStarted { attempt: id }: MarkStarted) -> Result<(), Refusal> {
        let mut job = self.job_at(id, |a| a.committed_at.is_some() && !a.started && a.stopped.is_none())?;
        if let Some(attempt) = last_attempt(&mut job) {
            attempt.started = true;
        }
        job.state = JobState::Running;
        self.save(job);
        Ok(())
    }
}
