//! From the queue to running: allocate, commit, started, and perhaps stalled.

use std::sync::Arc;

use super::RefusalKind::Conflict;
use super::members::seat;
use super::{Change, Refusal};
use crate::attempt::placed;
use crate::command::{Allocate, Commit, Flag, FoundPorts, MarkStarted};
use crate::{Attempt, AttemptId, ChannelUse, Hold, Job, JobState, Member, Place, Slices, Stall, limits};

/// The job's current or last attempt, to change.
pub(super) fn last_attempt(job: &mut Job) -> Option<&mut Attempt> {
    job.attempts.last_mut().map(Arc::make_mut)
}

pub(super) fn note_ports(attempt: &mut Attempt, found: &[FoundPorts]) {
    for FoundPorts { place, ports } in found {
        attempt.member_at_mut(*place).into_iter().for_each(|member| member.ports = *ports);
    }
    attempt.slices.generation += u64::from(!found.is_empty());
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

        let mut slices = Slices::default();
        let members = seat(self.state, &job.spec, members, &mut slices);
        // Until the group checks have ended, its nodes are only held for it.
        let checks_first = job.spec.check_first && !self.state.config().group_checks.is_empty();
        self.take_holds(id, placed(&members), checks_first);
        let places = (members.len() as u32..).zip(spares.iter());
        self.take_holds(id, places.map(|(rank, spare)| (Place { role: spare.role, rank }, spare)), true);
        if checks_first {
            let trays = members.iter().chain(spares.iter()).map(|member| member.node.clone()).collect();
            job.investigation = Some(self.open_investigation(crate::Trigger::BeforeStart, trays, Some(&job)));
        }
        self.begin_attempt(job, Allocate { attempt: id, members, spares }, slices);
        Ok(())
    }

    /// Saves the job with a new attempt, whose holds have been taken.
    pub(super) fn begin_attempt(&mut self, mut job: Job, allocation: Allocate, slices: Slices) {
        let Allocate { attempt: id, members, spares } = allocation;
        let (lease, time_used) = (job.next_lease(self.state.config(), self.state.now()), job.next_time_used());
        self.condense_usage(&mut job);
        if job.attempts.len() >= limits::ATTEMPTS_KEPT {
            if self.state.at_level(3) {
                job.forgotten = job.forgotten_with_oldest(self.state.now());
            }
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
            lease,
            promised: job.promised,
            spares,
            mended: job.kept.is_some(),
            stall: None,
            training: None,
            casualties: Vec::new(),
            steps: None,
            usage: None,
            slices,
            time_used,
            ca_generation: self.state.issuing_ca(),
        }));
        self.note_change(&mut job);
        job.state = JobState::Preparing;
        self.save(job);
    }

    /// The members of the job's attempt have changed, or their slices have.
    pub(super) fn note_change(&self, job: &mut Job) {
        let spec = job.spec.clone();
        if let Some(attempt) = last_attempt(job).filter(|_| spec.has_slices()) {
            attempt.note_change(&spec.shape, self.state.now());
        }
    }

    /// Gives the attempt what these members have on their nodes.
    pub(super) fn take_holds<'a>(
        &mut self,
        id: AttemptId,
        members: impl Iterator<Item = (Place, &'a Member)>,
        spare: bool,
    ) {
        // Spares use no channel.
        let sequence = if spare { 0 } else { self.state.next_sequence() };
        let mut last_domain = None;
        for (Place { role, rank }, member) in members {
            let Some(node) = self.state.node(&member.node) else { continue };
            last_domain.take_if(|domain| !node.is_in(domain));
            let domain = last_domain.get_or_insert_with(|| node.domain()).clone();
            if !spare {
                self.state.channels.note_use(ChannelUse { domain: domain.clone(), channel: member.channel, sequence });
            }
            let hold = Hold {
                role,
                rank,
                spare,
                extra: member.extra,
                panel: self.state.panel().filter(|_| !spare).map(|panel| panel.generation),
                ..Hold::new(id.launch(member.launch), member.resources, domain, member.channel)
            };
            self.state.edit_node(&member.node, |node| node.holds.push(hold));
        }
    }

    pub(super) fn commit(&mut self, Commit { attempt: id, master_port, ports }: Commit) -> Result<(), Refusal> {
        let mut job = self.job_at(id, |attempt| attempt.committed_at.is_none() && attempt.stopped.is_none())?;
        let before = job.attempts.iter().nth_back(1).and_then(|before| before.stopped.as_ref());
        let follows_resize = before.is_some_and(|stopped| stopped.resizes);
        if let Some(attempt) = last_attempt(&mut job) {
            (attempt.committed_at, attempt.master_port) = (Some(self.state.now()), master_port);
            // The lease that it has taken over ends when it would have, since others are promised its nodes from then.
            if follows_resize
                && attempt.mended
                && let Some(lease) = &mut attempt.lease
            {
                let left = (attempt.allocated_at + *lease).since(self.state.now());
                *lease = left.max(crate::Span(1)).min(*lease);
            }
            note_ports(attempt, &ports);
            if !self.state.at_level(3) {
                self.clear_strikes(&attempt.members);
            }
        }
        self.save(job);
        Ok(())
    }

    pub(super) fn clear_strikes(&mut self, members: &[Member]) {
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
