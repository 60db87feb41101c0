//! Sends the notifications that wait in the state's outbox, through the operator's mail program and webhook.
//!
//! The leader has a `courier` for each receiver. It logs that a notification is done only after it has been sent, so
//! a new leader may send one again, and never skips one.

mod courier;
mod mail;
mod message;
#[cfg(test)]
mod tests;
mod timers;
mod turns;
mod webhook;

use std::sync::Arc;

use prometheus_client::metrics::counter::Counter;
use rackem_setup::notify::NotifySettings;
use rackem_state::command::MarkNotified;
use rackem_state::{JobSpec, Mailbox, Notification, Occasion, Span};
use tokio::runtime::Handle;

use self::webhook::Webhook;
use crate::controller::Controller;
use crate::leader::Office;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Receiver {
    Mail,
    Webhook,
}

impl Receiver {
    pub const ALL: [Receiver; 2] = [Receiver::Mail, Receiver::Webhook];

    pub fn word(self) -> &'static str {
        match self {
            Receiver::Mail => "mail",
            Receiver::Webhook => "webhook",
        }
    }

    /// Those that it has yet to get, oldest first.
    pub fn unsent(self, mailbox: &Mailbox) -> &[Arc<Notification>] {
        mailbox.after(match self {
            Receiver::Mail => mailbox.mailed,
            Receiver::Webhook => mailbox.posted,
        })
    }
}

/// What the metrics count.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Sent,
    /// One try, which another follows.
    Failed,
    /// The receiver will never take it.
    Refused,
    /// It waited too long.
    Expired,
    /// Its user's mailbox was full.
    Dropped,
}

impl Verdict {
    pub const ALL: [Verdict; 5] =
        [Verdict::Sent, Verdict::Failed, Verdict::Refused, Verdict::Expired, Verdict::Dropped];

    pub fn word(self) -> &'static str {
        match self {
            Verdict::Sent => "sent",
            Verdict::Failed => "failed",
            Verdict::Refused => "refused",
            Verdict::Expired => "expired",
            Verdict::Dropped => "dropped",
        }
    }
}

/// Why a receiver has not taken a message. The cause is logged, so it never quotes the webhook's URL.
#[derive(Debug, PartialEq, Eq)]
enum SendError {
    /// Another try may work. The receiver may have asked for a pause.
    Passing { cause: String, pause: Option<Span> },
    /// Something is wrong with this one message.
    Refused { cause: String },
}

/// What a controller has ready for whenever it leads.
pub struct Notifier {
    settings: NotifySettings,
    webhook: Option<Webhook>,
    counters: [[Counter; Verdict::ALL.len()]; Receiver::ALL.len()],
}

impl Notifier {
    pub fn new(settings: NotifySettings) -> anyhow::Result<Notifier> {
        let webhook = settings.webhook.as_ref().map(Webhook::new).transpose()?;
        Ok(Notifier { settings, webhook, counters: Default::default() })
    }

    pub fn has(&self, receiver: Receiver) -> bool {
        match receiver {
            Receiver::Mail => !self.settings.mail.is_empty(),
            Receiver::Webhook => self.webhook.is_some(),
        }
    }

    pub fn counter(&self, receiver: Receiver, verdict: Verdict) -> &Counter {
        &self.counters[receiver as usize][verdict as usize]
    }

    /// Warnings for a user who submits this job.
    pub fn advice(&self, user: &str, spec: &JobSpec) -> Vec<String> {
        let (asked, mail_user) = (spec.notify.on, &spec.notify.mail_user);
        if asked.is_empty() {
            let is_in_vain = spec.notify.each_task || !mail_user.is_empty();
            let warning = "no notification will be sent, since the job names no occasion such as end or fail";
            return Vec::from_iter(is_in_vain.then(|| warning.into()));
        }
        if !Receiver::ALL.into_iter().any(|receiver| self.has(receiver)) {
            return vec![
                "no notification will be sent, since the operator has set up no [notify] mail or webhook".into(),
            ];
        }
        let mut advice = Vec::new();
        if !mail_user.is_empty() && !self.has(Receiver::Mail) {
            advice.push("--mail-user is ignored: this cluster sends no mail, and notifies through a webhook".into());
        } else if !mail_user.is_empty() && !self.settings.allows(user, mail_user) {
            let own = self.settings.own_address(user);
            advice.push(format!(
                "--mail-user is ignored: the operator does not allow {mail_user}, so mail goes to {own}"
            ));
        }
        if spec.time_limit.is_none() && (asked.has_reminders() || asked.contains(Occasion::TimeLimit)) {
            advice.push("the job has no time limit, so no notification of that will be sent".into());
        }
        advice
    }

    /// Says that the receiver is done with the user's notifications up to this one. So is one that is not configured.
    fn mark(&self, receiver: Receiver, user: &str, number: u64) -> MarkNotified {
        let through = |one: Receiver| (one == receiver || !self.has(one)).then_some(number);
        MarkNotified { user: user.to_owned(), mailed: through(Receiver::Mail), posted: through(Receiver::Webhook) }
    }
}

/// Runs until the office closes.
pub fn start(controller: &Arc<Controller>, office: &Arc<Office>) {
    on_own_thread(office, timers::run(controller.clone(), office.clone()));
    for receiver in Receiver::ALL.into_iter().filter(|receiver| controller.notifier.has(*receiver)) {
        on_own_thread(office, courier::run(controller.clone(), office.clone(), receiver));
    }
}

/// So that a program on a hung file system, or a read of the history, holds up no call and no heartbeat.
fn on_own_thread(office: &Office, work: impl Future<Output = ()> + Send + 'static) {
    let work = office.closed.clone().run_until_cancelled_owned(work);
    tokio::task::spawn_blocking(move || Handle::current().block_on(work));
}
