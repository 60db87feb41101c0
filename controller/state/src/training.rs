//! How far an attempt's training has got, by the steps and checkpoints that its tasks report.
//!
//! All of it is the job's own word, so it may never earn the job more than silence would.

use serde::Serialize;

use crate::{Attempt, Span, Time};

/// From `began_at` to `last_at`, each moment is either in the work of `last` or in one of the setbacks.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Training {
    /// When the first step was reported.
    pub began_at: Time,
    /// The lowest that the attempt has reported. Its work counts from there.
    pub first_step: u64,
    pub last: Milestone,
    pub last_at: Time,
    /// The last checkpoint.
    pub saved: Option<Milestone>,
    /// What it has lost while the attempt ran on, as when a segment restarts. One for each cause.
    pub setbacks: Vec<Loss>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Milestone {
    pub step: u64,
    /// How long the steps from the attempt's first to this one took.
    pub work: Span,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum LossCause {
    /// A node failed, or was drained.
    NodeFault,
    Preemption,
    /// The job's own.
    Failure,
    Stall,
    TimeLimit,
    Resize,
    /// Someone requeued or cancelled the job.
    Request,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Loss {
    pub cause: LossCause,
    /// On steps that were lost.
    pub redone: Span,
    /// With no steps.
    pub recovering: Span,
}

impl Loss {
    pub fn recovering(cause: LossCause, recovering: Span) -> Loss {
        Loss { cause, redone: Span::ZERO, recovering }
    }

    pub fn total(&self) -> Span {
        Span(self.redone.0.saturating_add(self.recovering.0))
    }

    /// Keeps the list to one for each cause.
    pub fn add_to(self, losses: &mut Vec<Loss>) {
        match losses.iter_mut().find(|known| known.cause == self.cause) {
            Some(known) => {
                known.redone = Span(known.redone.0.saturating_add(self.redone.0));
                known.recovering = Span(known.recovering.0.saturating_add(self.recovering.0));
            }
            None if self.total() > Span::ZERO => losses.push(self),
            None => {}
        }
    }
}

impl Training {
    pub fn begin(step: u64, at: Time) -> Training {
        let last = Milestone { step, work: Span::ZERO };
        Training { began_at: at, first_step: step, last, last_at: at, saved: None, setbacks: Vec::new() }
    }

    /// Between the first step, the checkpoint and the last, steps are taken to be equally long.
    pub fn work_until(&self, step: u64) -> Span {
        if step >= self.last.step {
            return self.last.work;
        }
        let first = Milestone { step: self.first_step, work: Span::ZERO };
        let (from, to) = match self.saved {
            Some(saved) if saved.step <= step => (saved, self.last),
            Some(saved) => (first, saved),
            None => (first, self.last),
        };
        let (done, steps) = (step.saturating_sub(from.step), to.step.saturating_sub(from.step).max(1));
        let part = u128::from(to.work.0.saturating_sub(from.work.0)) * u128::from(done) / u128::from(steps);
        Span(from.work.0.saturating_add(part as u64)).min(self.last.work)
    }

    /// What is lost by going back to this step.
    pub fn work_after(&self, step: u64) -> Span {
        Span(self.last.work.0 - self.work_until(step).0)
    }

    /// A stop would undo what it has done since then. `None` if the attempt has told of no checkpoint.
    pub fn saved_until(&self) -> Option<Time> {
        let unsaved = self.last.work.0.saturating_sub(self.saved?.work.0);
        Some(Time(self.last_at.0.saturating_sub(unsaved)))
    }
}

impl Attempt {
    /// How much of a run of this length, which was stopped then, is not known to have been saved.
    pub(crate) fn unsaved(&self, ran: Span, stopped_at: Time) -> Span {
        let saved_until = self.training.as_ref().and_then(|training| training.saved_until());
        saved_until.map_or(ran, |time| stopped_at.since(time).min(ran))
    }
}
