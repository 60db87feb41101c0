//! Changes to what a running attempt has as a whole: another size by a restart, new spares, and the end of its growth.

use std::sync::Arc;

use super::RefusalKind::Invalid;
use super::launch::last_attempt;
use super::members::{check_spares_beside, stale};
use super::{Change, Refusal};
use crate::command::{AddSpares, EndGrowth, ResizeGang};
use crate::{Outcome, Place, Resize};

impl Change<'_> {
    pub(super) fn resize_gang(&mut self, ResizeGang { attempt: id, by, grows }: ResizeGang) -> Result<(), Refusal> {
        let mut job = self.job_at(id, |attempt| attempt.stopped.is_none())?;
        if job.spec.resize != Some(Resize::Restart) {
            return Err(Invalid.because(format!("job {} does not resize by restarting", job.id)));
        }
        self.begin_stop(&mut job, Outcome::Preempted, None, Some(by));
        if let Some(stopped) = last_attempt(&mut job).and_then(|attempt| attempt.stopped.as_mut()) {
            (stopped.resizes, stopped.grows) = (true, grows);
        }
        self.keep_gang(&mut job);
        self.save(job);
        Ok(())
    }

    pub(super) fn add_spares(&mut self, AddSpares { attempt: id, spares }: AddSpares) -> Result<(), Refusal> {
        let mut job = self.job_at(id, |attempt| attempt.stopped.is_none())?;
        let spec = job.spec.clone();
        let Some(attempt) = last_attempt(&mut job) else { return Ok(()) };
        let all = [&attempt.spares[..], &spares].concat();
        check_spares_beside(&spec.shape, &attempt.members, &all)?;
        for spare in &spares {
            if self.check_member(id, spec.shape.role(spare.role), spare)?.holds_of(id).next().is_some() {
                return Err(stale(spare, "the job has it already"));
            }
        }
        // No rank is ever this high.
        self.take_holds(id, spares.iter().map(|spare| (Place { role: spare.role, rank: u32::MAX }, spare)), true);
        attempt.spares = Arc::new(all);
        self.note_change(&mut job);
        self.save(job);
        Ok(())
    }

    pub(super) fn end_growth(&mut self, EndGrowth { attempt: id }: EndGrowth) -> Result<(), Refusal> {
        let mut job = self.job_at(id, |attempt| attempt.stopped.is_none() && !attempt.slices.is_finishing)?;
        if let Some(attempt) = last_attempt(&mut job) {
            attempt.slices.is_finishing = true;
        }
        self.save(job);
        Ok(())
    }
}
