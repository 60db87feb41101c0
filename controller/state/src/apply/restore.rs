//! After a restore: distrust what the backup says is waiting, and learn from the nodes what runs.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::RefusalKind::Conflict;
use super::launch::last_attempt;
use super::nodes::Work;
use super::{Change, Refusal};
use crate::command::{Adopt, Dismiss, Restore, Survivor};
use crate::{
    AttemptId, ChannelUse, Failure, Hold, Job, JobId, JobState, Liveness, Member, NodeName, Outcome, RESTORE, Skip,
};

/// More than an attempt can have started since any backup.
const SKIPPED_LAUNCHES: u32 = 1_000_000;

impl Survivor {
    fn id(&self) -> crate::LaunchId {
        self.attempt.launch(self.launch)
    }
}

impl Change<'_> {
    pub(super) fn restore(&mut self, Restore { epoch, last_job, skipped_attempts }: Restore) -> Result<(), Refusal> {
        let header = &mut self.state.header;
        if last_job < header.last_job {
            return Err(Conflict.because(format!("the backup has job ids up to {}", header.last_job)));
        }
        let cluster = header.cluster.as_mut().filter(|cluster| cluster.epoch < epoch);
        Arc::make_mut(cluster.ok_or_else(|| Conflict.because(format!("epoch {epoch} is not new")))?).epoch = epoch;
        header.skipped_jobs.push(Skip { after: header.last_job, through: last_job });
        header.last_job = last_job;

        // Any of these may have run, or been cancelled, since. `adopt` lets go of those that are still running.
        for job in self.state.jobs().cloned().collect::<Vec<_>>() {
            let mut job = Job::clone(&job);
            job.skipped_attempts = (job.next_attempt().number - 1).saturating_add(skipped_attempts);
            if !job.state.is_finished() {
                // Enabling its user must not start a job that may be running.
                job.held_by.take_if(|holder| holder.as_str() == crate::DISABLING);
                job.held_by.get_or_insert_with(|| RESTORE.to_owned());
            }
            if job.spec.has_slices()
                && job.state.has_nodes()
                && let Some(attempt) = last_attempt(&mut job)
            {
                attempt.slices.last_launch.0 = attempt.slices.last_launch.0.saturating_add(SKIPPED_LAUNCHES);
                attempt.slices.skipped_starts = attempt.slices.skipped_starts.saturating_add(skipped_attempts);
            }
            // What the nodes then said of their own faults is lost, so a failure that was still being judged does not count.
            let may_requeue = self.state.at_level(3) && job.state == JobState::Stopping && job.spec.requeue;
            let stopped = last_attempt(&mut job).and_then(|attempt| attempt.stopped.as_mut());
            if let Some(stopped) =
                stopped.filter(|stopped| may_requeue && matches!(stopped.outcome, Outcome::Failed | Outcome::Stalled))
            {
                stopped.outcome = Outcome::NodeFailed;
            }
            self.save(job);
        }
        for name in self.state.nodes().map(|node| node.name.clone()).collect::<Vec<_>>() {
            // One that was down may have come back since, and gets as long as any other to say so.
            self.state.edit_node(&name, |node| {
                node.unreported = true;
                if node.liveness == Liveness::Down {
                    node.liveness = Liveness::Suspect;
                }
            });
        }
        Ok(())
    }

    pub(super) fn adopt(&mut self, Adopt { node: name, boot_id, attempts }: Adopt) -> Result<(), Refusal> {
        let node = self.known(&name)?;
        if !node.unreported || node.boot_id != boot_id {
            return Err(Conflict.because(format!("{name} has reported or rebooted since")));
        }
        let sequence = self.state.next_sequence();
        let mut known = BTreeSet::from_iter(self.held_on(&name).iter().map(Hold::id));
        for survivor @ &Survivor { attempt, resources, channel, .. } in
            attempts.iter().filter(|one| known.insert(one.id()))
        {
            let domain = node.domain();
            self.state.channels.note_use(ChannelUse { domain: domain.clone(), channel, sequence });
            // A slice that has started since the backup is not where the attempt has it, and starts again there.
            let stopped_at =
                self.state.live_job(attempt).filter(|job| job.spec.has_slices()).map(|_| self.state.index());
            let hold = Hold { adopted: true, stopped_at, ..Hold::new(survivor.id(), resources, domain, channel) };
            self.state.edit_node(&name, |node| node.holds.push(hold));
        }
        let frozen = BTreeSet::from_iter(attempts.iter().filter(|one| one.frozen).map(Survivor::id));
        self.state.edit_node(&name, |node| {
            node.unreported = false;
            node.holds.iter_mut().filter(|hold| frozen.contains(&hold.id())).for_each(|hold| hold.fenced = true);
        });

        for hold in node.holds.iter().filter(|hold| !hold.abandoned) {
            let id = hold.id();
            let Ok(job) = self.job_at(id.attempt, |attempt| attempt.stopped.is_none()) else { continue };
            if hold.spare && !job.spec.has_slices() {
                continue;
            }
            let is_sound = |survivor: &Survivor| survivor.id() == id && !survivor.interrupted && !survivor.frozen;
            if !hold.spare && hold.stopped_at.is_none() && !attempts.iter().any(is_sound) {
                let cause = if frozen.contains(&id) {
                    "the restore found the attempt frozen, and it may have been replaced"
                } else {
                    "the attempt ended after the backup was taken"
                };
                self.stop_hold(hold, &Failure::of_node(&name, cause), Outcome::NodeFailed, None, Work::All);
            }
            if let Ok(mut job) = self.job_at(id.attempt, |attempt| attempt.stopped.is_none())
                && self.lift_hold_of_restore(&mut job)
            {
                self.save(job);
            }
        }
        Ok(())
    }

    /// Once all of its nodes have said that the job's attempt runs on. Returns whether it did. The caller saves the job.
    pub(super) fn lift_hold_of_restore(&self, job: &mut Job) -> bool {
        let has_reported =
            |member: &Member| member.vacant || self.state.node(&member.node).is_some_and(|node| !node.unreported);
        let is_due = job.held_by.as_deref() == Some(RESTORE)
            && job.active_attempt().is_some_and(|attempt| attempt.members.iter().all(has_reported));
        job.held_by.take_if(|_| is_due).is_some()
    }

    pub(super) fn dismiss(&mut self, Dismiss { attempt, nodes }: Dismiss) -> Result<(), Refusal> {
        match nodes.iter().filter(|name| self.dismiss_on(name, attempt)).count() {
            0 => Err(Conflict.because(format!("none of these nodes runs {attempt} as an adopted attempt"))),
            _ => Ok(()),
        }
    }

    /// Stops the job's adopted attempts, or only the one with this number.
    pub(super) fn dismiss_everywhere(&mut self, job: JobId, number: Option<u32>) {
        let chosen = self.state.adopted(job).filter(|(id, _)| number.is_none_or(|number| number == id.number));
        for (id, name) in chosen.cloned().collect::<Vec<_>>() {
            self.dismiss_on(&name, id);
        }
    }

    /// Stops the node's adopted attempts, on their other nodes too.
    pub(super) fn dismiss_all_on(&mut self, name: &NodeName) {
        self.held_on(name).iter().for_each(|hold| self.dismiss_everywhere(hold.attempt.job, Some(hold.attempt.number)));
    }

    fn dismiss_on(&mut self, name: &NodeName, id: AttemptId) -> bool {
        let is_due = |hold: &Hold| hold.attempt == id && hold.adopted && hold.stopped_at.is_none();
        let (index, has_any) =
            (self.state.index(), self.state.node(name).is_some_and(|node| node.holds.iter().any(is_due)));
        if has_any {
            self.state.edit_node(name, |node| {
                node.holds.iter_mut().filter(|hold| is_due(hold)).for_each(|hold| hold.stopped_at = Some(index));
            });
        }
        has_any
    }
}
