//! Puts a notification in the outbox for each change to a job that its owner has asked to be told of.

use std::sync::Arc;

use rackem_text::excerpt;

use super::RefusalKind::Conflict;
use super::{Change, Refusal};
use crate::command::{MarkNotified, Remind};
use crate::{Attempt, CONTROLLER, Job, JobState, Notification, Occasion, Occasions, Outcome, Unmet, limits};

fn hopeless(job: &Job) -> Option<Unmet> {
    job.dependency.as_ref().filter(|dependency| dependency.list.is_none())?.hopeless()
}

fn is_held_by_controller(job: &Job) -> bool {
    job.held_by.as_deref() == Some(CONTROLLER)
}

/// Whether it ended only so that the job could go on at another size.
fn was_resized(attempt: &Attempt) -> bool {
    attempt.stopped.as_ref().is_some_and(|stopped| stopped.resizes && stopped.outcome == Outcome::Preempted)
}

/// What the change has done to the job's attempt, short of finishing the job.
fn attempt_occasions(old: &Job, job: &Job) -> Vec<Occasion> {
    let Some(attempt) = job.attempt() else { return Vec::new() };
    let before = old.attempt().filter(|before| before.number == attempt.number);
    let has_run = attempt.committed_at.is_some();
    let has_begun = has_run && before.is_none_or(|before| before.committed_at.is_none());
    let follows_resize = job.attempts.iter().nth_back(1).is_some_and(|last| was_resized(last));

    let outcome = attempt.stopped.as_ref().filter(|_| !was_resized(attempt)).map(|stopped| stopped.outcome);
    let new_outcome = outcome.filter(|_| before.is_none_or(|before| before.stopped.is_none()));
    let has_stalled = old.stall().is_none() && (job.stall().is_some() || new_outcome == Some(Outcome::Stalled));
    let is_requeued = has_run && outcome.is_some() && job.state == JobState::Pending && old.state != JobState::Pending;
    let knows_of_requeue = outcome == Some(Outcome::Preempted) && job.spec.notify.on.contains(Occasion::Preempt);
    let occasions = [
        (Occasion::Begin, has_begun && !follows_resize),
        (Occasion::Stall, has_stalled),
        (Occasion::Preempt, new_outcome == Some(Outcome::Preempted)),
        (Occasion::TimeLimit, new_outcome == Some(Outcome::TimedOut)),
        (Occasion::Requeue, is_requeued && !knows_of_requeue),
    ];
    occasions.into_iter().filter(|(_, has_come)| *has_come).map(|(occasion, _)| occasion).collect()
}

/// One that asks for both is told once.
fn ending_occasion(asked: Occasions, ending: JobState) -> Option<Occasion> {
    if matches!(ending, JobState::Failed | JobState::TimedOut) && asked.contains(Occasion::Fail) {
        return Some(Occasion::Fail);
    }
    asked.contains(Occasion::End).then_some(Occasion::End)
}

impl Change<'_> {
    /// After the job has been saved.
    pub(super) fn notify_owner(&mut self, old: Option<&Job>, job: &Arc<Job>) {
        let asked = job.spec.notify.on;
        if asked.is_empty() {
            return;
        }
        // What happens to a job while it waits has nothing to do with its last attempt.
        let attempt = job.attempt().filter(|_| job.state.has_nodes() || old.is_some_and(|old| old.state.has_nodes()));
        let mut occasions = old.map(|old| attempt_occasions(old, job)).unwrap_or_default();
        if hopeless(job).is_some() && old.and_then(hopeless).is_none() {
            occasions.push(Occasion::InvalidDepend);
        }
        occasions.retain(|occasion| asked.contains(*occasion));
        if asked.contains(Occasion::Fail) && is_held_by_controller(job) && !old.is_some_and(is_held_by_controller) {
            occasions.push(Occasion::Hold);
        }

        let target = job.notify_target();
        for occasion in occasions {
            if target.whole_array {
                self.tell_once(job, attempt, occasion);
            } else {
                self.tell(job, attempt, occasion);
            }
        }
        if old.is_some_and(|old| old.state == job.state) {
            return;
        }
        if target.whole_array {
            self.count_ending(old, job);
        } else if job.state.is_finished() {
            self.state.outbox.records.remove(&target);
            if let Some(occasion) = ending_occasion(asked, job.state) {
                self.tell(job, attempt, occasion);
            }
        }
    }

    /// For a task whose state has changed.
    fn count_ending(&mut self, old: Option<&Job>, task: &Arc<Job>) {
        let (target, outbox) = (task.notify_target(), &mut self.state.outbox);
        if let Some((old, ended)) = old.and_then(|old| Some((old, old.ended?))) {
            let counted = outbox.records.get_mut(&target);
            match counted.filter(|record| record.counted_from.is_some_and(|first| first <= ended.sequence)) {
                Some(record) => record.endings.remove(old),
                // Its array's end has been told of, and it does not run again.
                None if task.state.is_finished() => return,
                None => {}
            }
        }
        let Some(ended) = task.ended else { return };
        let record = outbox.record_mut(target);
        record.counted_from.get_or_insert(ended.sequence);
        record.endings.add(task);
        self.finished_tasks.insert(target, task.clone());
    }

    /// At the end of a command, since an array's first task can finish before its last has been made.
    pub(super) fn notify_of_finished_arrays(&mut self) {
        while let Some((target, task)) = self.finished_tasks.pop_first() {
            if self.state.fate(target).is_some_and(|fate| !fate.finished) {
                continue;
            }
            let Some(endings) = self.state.outbox.records.remove(&target).map(|record| record.endings) else {
                continue;
            };
            let Some(occasion) = ending_occasion(task.spec.notify.on, endings.worst()) else { continue };
            let summary = Notification {
                state: endings.worst(),
                exit_code: Some(*endings.exit_codes().end()),
                endings: Some(endings),
                ..self.notification(&task, None, occasion)
            };
            self.state.outbox.push(&task.user, summary);
        }
    }

    fn tell_once(&mut self, job: &Job, attempt: Option<&Attempt>, occasion: Occasion) {
        if !self.state.has_told(job, occasion) {
            self.state.outbox.record_mut(job.notify_target()).told.insert(occasion);
            self.tell(job, attempt, occasion);
        }
    }

    fn tell(&mut self, job: &Job, attempt: Option<&Attempt>, occasion: Occasion) {
        let notification = self.notification(job, attempt, occasion);
        self.state.outbox.push(&job.user, notification);
    }

    fn notification(&mut self, job: &Job, attempt: Option<&Attempt>, occasion: Occasion) -> Notification {
        let now = self.state.now();
        let elapsed = |attempt: &Attempt| {
            let (start, stop) = (attempt.committed_at?, attempt.stopped.as_ref().map_or(now, |stopped| stopped.at));
            Some(if occasion == Occasion::Begin { start.since(job.submitted_at) } else { stop.since(start) })
        };
        let reason = match occasion {
            Occasion::Stall => job.stall().map(|stall| stall.reason.clone()),
            Occasion::Hold => job.hold_reason.as_deref().cloned(),
            Occasion::InvalidDepend => hopeless(job).map(|unmet| unmet.to_string()),
            _ => None,
        };
        Notification {
            epoch: self.state.cluster().map_or(0, |cluster| cluster.epoch),
            number: self.state.next_sequence(),
            at: now,
            occasion,
            job: job.id,
            task: job.task.clone(),
            is_for_array: job.notify_target().whole_array,
            name: job.spec.name.clone(),
            mail_user: job.spec.notify.mail_user.clone(),
            state: job.state,
            attempt: attempt.map(|attempt| attempt.number),
            exit_code: job.exit_code(),
            elapsed: attempt.and_then(elapsed),
            reason: excerpt(&reason.unwrap_or_default(), limits::TEXT_BYTES),
            endings: None,
            dropped: 0,
        }
    }

    pub(super) fn remind(&mut self, Remind { attempt, occasion }: Remind) -> Result<(), Refusal> {
        let is_due = |job: &&Arc<Job>| self.state.due_reminders(job, self.state.now()).contains(&occasion);
        let job = self.state.live_job(attempt).filter(is_due).cloned();
        let job = job.ok_or_else(|| Conflict.because(format!("no such reminder is due for {attempt}")))?;
        self.tell_once(&job, job.attempt(), occasion);
        Ok(())
    }

    pub(super) fn mark_notified(&mut self, MarkNotified { user, mailed, posted }: MarkNotified) -> Result<(), Refusal> {
        if mailed.max(posted) > Some(self.state.sequence()) {
            return Err(Conflict.because("no notification has that number yet"));
        }
        self.state.outbox.advance(&user, mailed, posted);
        Ok(())
    }
}
