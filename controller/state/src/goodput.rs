//! Splits a job's time into queued, starting, productive, redone and recovering, and names the cause of each loss.
//!
//! `apply` sums up the attempts that a job forgets, so these rules are frozen for each feature level like its own.

use std::sync::Arc;

use serde::Serialize;

use crate::{Attempt, Job, Loss, LossCause, Outcome, Span, Time};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct TimeSplit {
    /// Until the job's first step. After an interruption, that time is part of the loss.
    pub starting: Span,
    pub productive: Span,
    /// One for each cause.
    pub losses: Vec<Loss>,
}

/// The time of one attempt.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AttemptSplit {
    pub attempt: u32,
    /// From the end of the attempt before it to its allocation, as a loss to what ended that one.
    pub wait: Option<Loss>,
    /// From its allocation to its end. For one that is training, to its last step.
    pub time: TimeSplit,
    /// What stopped it, unless it runs or has completed.
    pub cause: Option<LossCause>,
    /// Neither a checkpoint nor a later attempt says how much of its work was kept. All of it counts as productive.
    pub is_loss_unknown: bool,
}

/// The sum of the attempts that a job no longer keeps.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct ForgottenAttempts {
    pub began_at: Time,
    pub ended_at: Time,
    /// Why the job had to start again after them.
    pub last_cause: LossCause,
    pub has_reported: bool,
    pub time: TimeSplit,
}

/// The time of a job since it first had nodes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Goodput {
    pub time: TimeSplit,
    /// See [`AttemptSplit::is_loss_unknown`].
    pub is_loss_unknown: bool,
}

impl TimeSplit {
    pub fn redone(&self) -> Span {
        sum(self.losses.iter().map(|loss| loss.redone))
    }

    pub fn recovering(&self) -> Span {
        sum(self.losses.iter().map(|loss| loss.recovering))
    }

    pub fn total(&self) -> Span {
        sum([self.starting, self.productive, self.redone(), self.recovering()])
    }

    fn add_attempt(&mut self, AttemptSplit { wait, time, .. }: &AttemptSplit) {
        self.starting = sum([self.starting, time.starting]);
        self.productive = sum([self.productive, time.productive]);
        wait.iter().chain(&time.losses).for_each(|loss| loss.add_to(&mut self.losses));
    }

    /// The time before an attempt's first step.
    fn add_startup(&mut self, span: Span, restarted_for: Option<LossCause>) {
        match restarted_for {
            Some(cause) => Loss::recovering(cause, span).add_to(&mut self.losses),
            None => self.starting = span,
        }
    }
}

fn sum(spans: impl IntoIterator<Item = Span>) -> Span {
    Span(spans.into_iter().fold(0, |total, span| total.saturating_add(span.0)))
}

/// How the attempt before one ended.
#[derive(Clone, Copy)]
struct Interruption {
    at: Time,
    cause: LossCause,
}

impl Attempt {
    /// `None` unless it was stopped short of completing.
    pub fn loss_cause(&self) -> Option<LossCause> {
        let stopped = self.stopped.as_ref()?;
        Some(match stopped.outcome {
            Outcome::Completed => return None,
            Outcome::Aborted | Outcome::Requeued if stopped.pauses => LossCause::Failure,
            Outcome::NodeFailed | Outcome::Aborted => LossCause::NodeFault,
            // A drain's requeue has a failure.
            Outcome::Requeued if self.first_failure.is_some() => LossCause::NodeFault,
            Outcome::Stalled => LossCause::Stall,
            // Whatever ended the hang, the hang is what cost the time.
            _ if self.stall.is_some() => LossCause::Stall,
            Outcome::Failed => LossCause::Failure,
            Outcome::TimedOut => LossCause::TimeLimit,
            // To shrink is to give way, by a restart as it is live.
            Outcome::Preempted if stopped.grows => LossCause::Resize,
            Outcome::Preempted => LossCause::Preemption,
            Outcome::Requeued | Outcome::Cancelled => LossCause::Request,
        })
    }

    /// Only a person starts a job again that has completed.
    fn interruption(&self, now: Time) -> Interruption {
        Interruption { at: self.ended_at.unwrap_or(now), cause: self.loss_cause().unwrap_or(LossCause::Request) }
    }

    /// `kept_step` is the highest of its steps that the job does not have to do again, if that is known.
    fn split(&self, before: Option<Interruption>, kept_step: Option<u64>, now: Time) -> AttemptSplit {
        let (end, cause) = (self.ended_at.unwrap_or(now), self.loss_cause());
        let restarted_for = before.map(|before| before.cause);
        let mut split = AttemptSplit {
            attempt: self.number,
            wait: before.map(|before| Loss::recovering(before.cause, self.allocated_at.since(before.at))),
            time: TimeSplit::default(),
            cause,
            is_loss_unknown: false,
        };
        let time = &mut split.time;
        let Some(training) = &self.training else {
            time.add_startup(end.since(self.allocated_at), cause.or(restarted_for));
            return split;
        };
        time.losses.clone_from(&training.setbacks);
        time.add_startup(training.began_at.since(self.allocated_at), restarted_for);
        time.productive = training.last.work;
        let after_last_step = end.since(training.last_at);
        if let Some(cause) = cause {
            let redone = kept_step.map_or(Span::ZERO, |step| training.work_after(step));
            time.productive = Span(time.productive.0 - redone.0);
            Loss { cause, redone, recovering: after_last_step }.add_to(&mut time.losses);
            split.is_loss_unknown = kept_step.is_none();
        } else if self.stopped.is_some() {
            time.productive = sum([time.productive, after_last_step]);
        } else if self.stall.is_some() {
            Loss::recovering(LossCause::Stall, after_last_step).add_to(&mut time.losses);
        }
        split
    }
}

impl Job {
    /// How long it waited for its first nodes, once that is over. A wait behind a gate does not count.
    pub fn first_wait(&self) -> Option<Span> {
        let first_kept = self.attempts.first().map(|attempt| attempt.allocated_at);
        let began_at = self.forgotten.as_ref().map(|forgotten| forgotten.began_at).or(first_kept);
        let until = began_at.or(self.ended.map(|ended| ended.at))?;
        Some(until.since(self.ungated_at.unwrap_or(self.submitted_at)))
    }

    /// One for each of [`Job::attempts`]. `None` if the job has never reported a step.
    pub fn attempt_splits(&self, now: Time) -> Option<Vec<AttemptSplit>> {
        let has_reported = self.attempts.iter().any(|attempt| attempt.training.is_some())
            || self.forgotten.as_ref().is_some_and(|forgotten| forgotten.has_reported);
        has_reported.then(|| self.split_attempts(now))
    }

    /// `None` if the job has never reported a step.
    pub fn goodput(&self, now: Time) -> Option<Goodput> {
        let splits = self.attempt_splits(now)?;
        let mut time = self.forgotten.as_ref().map(|forgotten| forgotten.time.clone()).unwrap_or_default();
        splits.iter().for_each(|split| time.add_attempt(split));
        if let Some(last) = self.attempt().filter(|last| last.ended_at.is_some()) {
            let Interruption { at, cause } = last.interruption(now);
            let waited = self.ended.map_or(now, |ended| ended.at).since(at);
            Loss::recovering(cause, waited).add_to(&mut time.losses);
        }
        Some(Goodput { time, is_loss_unknown: splits.iter().any(|split| split.is_loss_unknown) })
    }

    /// The sum of the forgotten attempts, once the oldest that it keeps is among them.
    pub(crate) fn forgotten_with_oldest(&self, now: Time) -> Option<Arc<ForgottenAttempts>> {
        let (oldest, earlier) = (self.attempts.first()?, self.forgotten.as_deref());
        let mut time = earlier.map(|earlier| earlier.time.clone()).unwrap_or_default();
        time.add_attempt(self.split_attempts(now).first()?);
        let Interruption { at: ended_at, cause: last_cause } = oldest.interruption(now);
        Some(Arc::new(ForgottenAttempts {
            began_at: earlier.map_or(oldest.allocated_at, |earlier| earlier.began_at),
            ended_at,
            last_cause,
            has_reported: oldest.training.is_some() || earlier.is_some_and(|earlier| earlier.has_reported),
            time,
        }))
    }

    fn split_attempts(&self, now: Time) -> Vec<AttemptSplit> {
        let mut before = self.forgotten.as_ref().map(|all| Interruption { at: all.ended_at, cause: all.last_cause });
        let (mut splits, mut checkpoint) = (Vec::new(), None);
        for (attempt, resumed_at) in self.attempts.iter().zip(self.resumed_steps()) {
            let saved = attempt.training.as_ref().and_then(|training| training.saved);
            checkpoint = saved.map(|saved| saved.step).or(checkpoint);
            splits.push(attempt.split(before, resumed_at.or(checkpoint), now));
            before = Some(attempt.interruption(now));
        }
        splits
    }

    /// For each attempt, the lowest step that a later one has reported on the way to the next completion.
    fn resumed_steps(&self) -> Vec<Option<u64>> {
        let (mut steps, mut lowest) = (Vec::new(), None);
        for attempt in self.attempts.iter().rev() {
            if attempt.loss_cause().is_none() {
                lowest = None;
            }
            steps.push(lowest);
            lowest = attempt.training.iter().map(|training| training.first_step).chain(lowest).min();
        }
        steps.reverse();
        steps
    }
}
