//! A notification in words, for any receiver.

use std::sync::Arc;

use rackem_lifecycle::ending;
use rackem_state::{Job, JobState, Notification, Occasion, Span, State, TaskEndings, limits};
use rackem_text::{count, excerpt, printable};
use rackem_topology::hostlist;

use crate::views::public;

/// A longer hostlist is left out, since Linux limits a variable's length.
const HOSTLIST_BYTES: usize = 32 << 10;

/// Who will read a message.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Audience {
    Owner,
    Everyone,
}

pub struct Message {
    /// The same each time that this notification is sent.
    pub id: String,
    pub user: String,
    pub notification: Arc<Notification>,
    /// As it is now, unless it has expired from the history.
    pub job: Option<Arc<Job>>,
}

fn task_endings(endings: &TaskEndings) -> String {
    let counts = [
        (endings.completed, "completed"),
        (endings.failed, "failed"),
        (endings.timed_out, "timed out"),
        (endings.cancelled, "cancelled"),
    ];
    let some = counts.into_iter().filter(|(tasks, _)| *tasks > 0);
    Vec::from_iter(some.map(|(tasks, ending)| format!("{} {ending}", count(tasks, "task")))).join(", ")
}

impl Message {
    pub fn new(state: &State, user: &str, notification: Arc<Notification>, job: Option<Arc<Job>>) -> Message {
        let cluster = state.cluster().map_or("", |cluster| &cluster.id);
        let id = format!("{cluster:.8}-{}-{}", notification.epoch, notification.number);
        Message { id, user: user.to_owned(), notification, job }
    }

    /// As `--notify` has it.
    pub fn occasion(&self) -> &'static str {
        match self.notification.occasion {
            Occasion::Begin => "begin",
            Occasion::End => "end",
            Occasion::Fail => "fail",
            Occasion::Requeue => "requeue",
            Occasion::Preempt => "preempt",
            Occasion::Stall => "stall",
            Occasion::TimeLimit => "time_limit",
            Occasion::TimeLimit90 => "time_limit_90",
            Occasion::TimeLimit80 => "time_limit_80",
            Occasion::TimeLimit50 => "time_limit_50",
            Occasion::InvalidDepend => "invalid_depend",
            Occasion::Hold => "hold",
        }
    }

    /// Such as `Job 12 failed with exit status 3 after 5m`. None of it is a user's text.
    pub fn headline(&self) -> String {
        let Notification { job, task, is_for_array, endings, elapsed, occasion, .. } = &*self.notification;
        let subject = match (task, endings) {
            (Some(task), Some(endings)) => return format!("Array {} ended: {}", task.array, task_endings(endings)),
            (Some(task), None) if *is_for_array => format!("Array {}: task {}", task.array, task.index),
            (Some(task), None) => format!("Job {}_{}", task.array, task.index),
            (None, _) => format!("Job {job}"),
        };
        let time = elapsed.map(|time| Span::secs(time.0 / 1_000)).filter(|time| *time > Span::ZERO);
        let time = match (time, occasion) {
            (None, _) => String::new(),
            (Some(time), Occasion::Begin) => format!(" {time} after its submission"),
            (Some(time), _) => format!(" after {time}"),
        };
        format!("{subject} {}{time}", self.what_happened())
    }

    fn what_happened(&self) -> String {
        let Notification { occasion, state, exit_code, .. } = &*self.notification;
        let words = match (occasion, state) {
            (Occasion::End | Occasion::Fail, JobState::Failed) => {
                return format!("failed with exit status {}", exit_code.unwrap_or(1));
            }
            (Occasion::End | Occasion::Fail, JobState::TimedOut) => "timed out",
            (Occasion::End | Occasion::Fail, JobState::Cancelled) => "was cancelled",
            (Occasion::End | Occasion::Fail, _) => "completed",
            (Occasion::Begin, _) => "began",
            (Occasion::Requeue, _) => "was requeued",
            (Occasion::Preempt, _) => "was preempted",
            (Occasion::Stall, _) => "stalled",
            (Occasion::TimeLimit, _) => "reached its time limit",
            (Occasion::TimeLimit90, _) => "reached 90% of its time limit",
            (Occasion::TimeLimit80, _) => "reached 80% of its time limit",
            (Occasion::TimeLimit50, _) => "reached 50% of its time limit",
            (Occasion::InvalidDepend, _) => "can never start",
            (Occasion::Hold, _) => "was held by the controller",
        };
        words.into()
    }

    /// Why, on one line. It may quote the job.
    pub fn cause(&self, audience: Audience) -> Option<String> {
        let Notification { occasion, reason, attempt, state, .. } = &*self.notification;
        let is_about_a_stop = matches!(
            occasion,
            Occasion::End | Occasion::Fail | Occasion::Requeue | Occasion::Preempt | Occasion::Stall
        );
        let cause = if !reason.is_empty() {
            reason.clone()
        } else if is_about_a_stop && *state != JobState::Completed {
            let job = self.job.as_deref()?;
            let job = if audience == Audience::Owner { public::own_job(job) } else { public::job(job) };
            ending(&job, job.attempt_numbered((*attempt)?)?)?
        } else {
            return None;
        };
        Some(excerpt(&printable(&cause), limits::TEXT_BYTES))
    }

    /// The attempt's hostlist.
    pub fn nodes(&self) -> Option<String> {
        let attempt = self.job.as_ref()?.attempt_numbered(self.notification.attempt?)?;
        let nodes = hostlist::compress(attempt.members.iter().map(|member| &member.node));
        (nodes.len() <= HOSTLIST_BYTES).then_some(nodes)
    }

    /// A sentence on those that were dropped, if any were.
    pub fn losses(&self) -> Option<String> {
        let dropped = self.notification.dropped;
        (dropped > 0)
            .then(|| format!("Too many were waiting, so up to {} got dropped.", count(dropped, "earlier message")))
    }
}
