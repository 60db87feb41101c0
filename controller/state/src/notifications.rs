//! What a job asks to be told of, and the outbox in which notifications wait for the leader to send them.
//!
//! `apply` writes each in the entry that causes it, so no failover can lose one.

use std::sync::Arc;

use imbl::OrdMap;
use rackem_text::excerpt;
use serde::Serialize;

use crate::{ArrayTask, Job, JobId, JobState, Part, Span, State, Target, Time, limits};

/// What a notification tells of. The numbers are stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Occasion {
    Begin = 1,
    End = 2,
    Fail = 3,
    Requeue = 4,
    Preempt = 5,
    Stall = 6,
    TimeLimit = 7,
    TimeLimit90 = 8,
    TimeLimit80 = 9,
    TimeLimit50 = 10,
    InvalidDepend = 11,
    /// The controller holds the job. A job asks for this with `Fail`.
    Hold = 12,
}

/// The occasions that only the passing of time brings, each with its percentage of the time limit.
pub const REMINDERS: [(Occasion, u64); 3] =
    [(Occasion::TimeLimit50, 50), (Occasion::TimeLimit80, 80), (Occasion::TimeLimit90, 90)];

/// A set of them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Occasions(pub u32);

impl Occasions {
    pub fn contains(self, occasion: Occasion) -> bool {
        self.0 & (1 << occasion as u32) != 0
    }

    pub fn insert(&mut self, occasion: Occasion) {
        self.0 |= 1 << occasion as u32;
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn has_reminders(self) -> bool {
        REMINDERS.iter().any(|(occasion, _)| self.contains(*occasion))
    }
}

impl FromIterator<Occasion> for Occasions {
    fn from_iter<I: IntoIterator<Item = Occasion>>(occasions: I) -> Occasions {
        let mut all = Occasions::default();
        occasions.into_iter().for_each(|occasion| all.insert(occasion));
        all
    }
}

/// What `--notify` and `--mail-user` ask for.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Notify {
    pub on: Occasions,
    /// Each task of an array is told of as a job of its own.
    pub each_task: bool,
    /// Empty for the owner's own address.
    pub mail_user: String,
}

/// Checks mail addresses that have commas between them. Mail programs take some others for options, files or commands.
pub fn check_mail_addresses(list: &str) -> Result<(), String> {
    let is_part = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "._+-".contains(c))
    };
    crate::spec::within("the address", list.len(), limits::MAIL_USER_BYTES)?;
    match list.split(',').find(|address| !address.splitn(2, '@').all(is_part)) {
        Some(bad) => Err(format!(
            "{:?} is not an address such as ada@example.org, of letters, digits and ._+-",
            excerpt(bad, 60)
        )),
        None => Ok(()),
    }
}

impl Notify {
    pub(crate) fn validate(&self) -> Result<(), String> {
        if self.mail_user.is_empty() {
            return Ok(());
        }
        check_mail_addresses(&self.mail_user).map_err(|cause| format!("--mail-user: {cause}"))
    }
}

/// How the tasks of an array have finished.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct TaskEndings {
    pub completed: u32,
    pub failed: u32,
    pub timed_out: u32,
    pub cancelled: u32,
    /// These two are of the tasks that did not complete.
    pub lowest_exit_code: Option<u32>,
    pub highest_exit_code: Option<u32>,
}

impl TaskEndings {
    fn count_of(&mut self, ending: JobState) -> &mut u32 {
        match ending {
            JobState::Completed => &mut self.completed,
            JobState::TimedOut => &mut self.timed_out,
            JobState::Cancelled => &mut self.cancelled,
            _ => &mut self.failed,
        }
    }

    pub(crate) fn add(&mut self, task: &Job) {
        *self.count_of(task.state) += 1;
        if let Some(code) = task.exit_code().filter(|code| *code != 0) {
            self.lowest_exit_code = Some(self.lowest_exit_code.map_or(code, |lowest| lowest.min(code)));
            self.highest_exit_code = self.highest_exit_code.max(Some(code));
        }
    }

    pub(crate) fn remove(&mut self, task: &Job) {
        let count = self.count_of(task.state);
        *count = count.saturating_sub(1);
        if self.worst() == JobState::Completed {
            (self.lowest_exit_code, self.highest_exit_code) = (None, None);
        }
    }

    /// The ending that stands for the whole array.
    pub fn worst(&self) -> JobState {
        let counts = [
            (self.failed, JobState::Failed),
            (self.timed_out, JobState::TimedOut),
            (self.cancelled, JobState::Cancelled),
        ];
        counts.into_iter().find(|(count, _)| *count > 0).map_or(JobState::Completed, |(_, ending)| ending)
    }

    /// Over all the tasks.
    pub fn exit_codes(&self) -> std::ops::RangeInclusive<u32> {
        let lowest = self.lowest_exit_code.filter(|_| self.completed == 0);
        lowest.unwrap_or(0)..=self.highest_exit_code.unwrap_or(0)
    }
}

/// What is remembered of an unfinished job or array, so that it tells of something only once.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct NotifyRecord {
    pub target: Target,
    pub told: Occasions,
    /// Counted here, because finished tasks leave the state.
    pub endings: TaskEndings,
    /// The sequence number of the first ending counted. Tasks that ended before it were in an earlier notification.
    pub counted_from: Option<u64>,
}

/// One thing to tell a job's owner, with the job as it was then.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Notification {
    /// With `number`, it tells this one from any other of the cluster's, even after a restore.
    pub epoch: u64,
    /// Later ones have higher numbers.
    pub number: u64,
    pub at: Time,
    pub occasion: Occasion,
    pub job: JobId,
    pub task: Option<Arc<ArrayTask>>,
    /// It stands for all of the array's tasks.
    pub is_for_array: bool,
    pub name: String,
    pub mail_user: String,
    pub state: JobState,
    pub attempt: Option<u32>,
    pub exit_code: Option<u32>,
    /// For `Begin`, the time since the submission. Otherwise the attempt's time.
    pub elapsed: Option<Span>,
    /// Of a stall, a hold or a dependency, which the job may not keep. Everyone may read these.
    pub reason: String,
    /// At the end of an array.
    pub endings: Option<TaskEndings>,
    /// How many just before it were dropped from a full mailbox.
    pub dropped: u64,
}

/// One user's notifications that some receiver has yet to get.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Mailbox {
    pub user: String,
    /// Oldest first.
    pub waiting: Vec<Arc<Notification>>,
    /// The number of the last that the mail program has had.
    pub mailed: u64,
    /// The same for the webhook.
    pub posted: u64,
}

impl Mailbox {
    /// Those with higher numbers.
    pub fn after(&self, number: u64) -> &[Arc<Notification>] {
        &self.waiting[self.waiting.partition_point(|one| one.number <= number)..]
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Outbox {
    mailboxes: OrdMap<String, Arc<Mailbox>>,
    /// Over all the mailboxes.
    waiting: usize,
    pub records: OrdMap<Target, NotifyRecord>,
}

impl Outbox {
    pub fn parts(&self) -> impl Iterator<Item = Part> {
        self.mailboxes
            .values()
            .cloned()
            .map(Part::Mailbox)
            .chain(self.records.values().copied().map(Part::NotifyRecord))
    }

    pub fn restore(&mut self, mailbox: Arc<Mailbox>) {
        self.waiting += mailbox.waiting.len();
        self.mailboxes.insert(mailbox.user.clone(), mailbox);
    }

    pub fn record_mut(&mut self, target: Target) -> &mut NotifyRecord {
        let new =
            NotifyRecord { target, told: Occasions::default(), endings: TaskEndings::default(), counted_from: None };
        self.records.entry(target).or_insert(new)
    }

    /// A full mailbox loses its oldest, so that one dead receiver keeps nothing new from the other.
    pub fn push(&mut self, user: &str, notification: Notification) {
        let is_crowded = self.waiting >= limits::NOTIFICATIONS;
        let room = if is_crowded { limits::ASSURED_NOTIFICATIONS } else { limits::USER_NOTIFICATIONS };
        let new = || Arc::new(Mailbox { user: user.to_owned(), ..Mailbox::default() });
        let mailbox = Arc::make_mut(self.mailboxes.entry(user.to_owned()).or_insert_with(new));
        mailbox.waiting.push(Arc::new(notification));
        if mailbox.waiting.len() > room {
            let oldest = mailbox.waiting.remove(0);
            Arc::make_mut(&mut mailbox.waiting[0]).dropped += oldest.dropped + 1;
        } else {
            self.waiting += 1;
        }
    }

    /// Moves the receivers on, and lets go of what both have had.
    pub fn advance(&mut self, user: &str, mailed: Option<u64>, posted: Option<u64>) {
        let Some(mailbox) = self.mailboxes.get_mut(user).map(Arc::make_mut) else { return };
        mailbox.mailed = mailbox.mailed.max(mailed.unwrap_or(0));
        mailbox.posted = mailbox.posted.max(posted.unwrap_or(0));
        let done = mailbox.waiting.len() - mailbox.after(mailbox.mailed.min(mailbox.posted)).len();
        mailbox.waiting.drain(..done);
        self.waiting -= done;
        if mailbox.waiting.is_empty() {
            self.mailboxes.remove(user);
        }
    }
}

impl Job {
    /// What its notifications are about: itself, or its whole array.
    pub fn notify_target(&self) -> Target {
        match self.task.as_ref().filter(|_| !self.spec.notify.each_task) {
            Some(task) => Target { job: task.array, whole_array: true },
            None => Target { job: self.id, whole_array: false },
        }
    }
}

impl State {
    /// None is empty.
    pub fn mailboxes(&self) -> impl Iterator<Item = &Arc<Mailbox>> {
        self.outbox.mailboxes.values()
    }

    pub(crate) fn has_told(&self, job: &Job, occasion: Occasion) -> bool {
        self.outbox.records.get(&job.notify_target()).is_some_and(|record| record.told.contains(occasion))
    }

    /// The [`REMINDERS`] that the job has asked for, has reached by this time, and has not had.
    pub fn due_reminders(&self, job: &Job, now: Time) -> Vec<Occasion> {
        let running = job.attempt().filter(|attempt| attempt.stopped.is_none() && job.state.has_nodes());
        let Some((attempt, limit)) = running.zip(job.spec.time_limit) else { return Vec::new() };
        let is_reached = |percent: u64| attempt.deadline(Span(limit.0 * percent / 100)).is_some_and(|time| time <= now);
        let reached = REMINDERS.into_iter().filter(|(_, percent)| is_reached(*percent)).map(|(occasion, _)| occasion);
        reached.filter(|occasion| job.spec.notify.on.contains(*occasion) && !self.has_told(job, *occasion)).collect()
    }
}
