//! Takes each user's notifications to one receiver, in order.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use rackem_setup::notify::WebhookFormat;
use rackem_state::{Command, Span};
use tokio::time::sleep;

use super::message::Message;
use super::turns::Turns;
use super::{Notifier, Receiver, SendError, Verdict, mail};
use crate::controller::Controller;
use crate::leader::Office;

/// Between looks at the outbox.
const TICK: Duration = Duration::from_millis(100);
/// Between one message and the next.
const SPACING: Span = Span(100);
/// Slack allows a webhook one message a second.
const SLACK_SPACING: Span = Span::secs(1);

pub async fn run(controller: Arc<Controller>, office: Arc<Office>, receiver: Receiver) {
    let notifier = &controller.notifier;
    let is_slack = receiver == Receiver::Webhook && notifier.settings.webhook_format() == WebhookFormat::Slack;
    let mut turns = Turns::new(if is_slack { SLACK_SPACING } else { SPACING });
    let mut sending = FuturesUnordered::new();
    loop {
        let next = {
            let state = controller.state();
            let waiting = state.mailboxes().filter(|mailbox| !receiver.unsent(mailbox).is_empty());
            let mailbox = turns.next(waiting, office.clock.now());
            mailbox.map(|mailbox| {
                let notification = receiver.unsent(mailbox)[0].clone();
                let job = controller.job(&state, notification.job).ok();
                Message::new(&state, &mailbox.user, notification, job)
            })
        };
        if let Some(message) = next {
            sending.push(deliver(notifier, &office, receiver, message));
        }
        tokio::select! {
            () = sleep(TICK) => {}
            Some((user, result)) = sending.next() => match result {
                Err(SendError::Passing { pause, .. }) => turns.failed(&user, office.clock.now(), pause),
                Ok(()) | Err(SendError::Refused { .. }) => turns.done(&user),
            }
        }
    }
}

/// Makes one try, and gives the message's user with its result. Unless another is due, the state knows by then.
async fn deliver(
    notifier: &Notifier,
    office: &Office,
    receiver: Receiver,
    message: Message,
) -> (String, Result<(), SendError>) {
    let result = match notifier.webhook.as_ref().filter(|_| receiver == Receiver::Webhook) {
        Some(webhook) => webhook.send(&notifier.settings, &message).await,
        None => mail::send(&notifier.settings, &message).await,
    };
    let (id, job, to) = (&message.id, message.notification.job.0, receiver.word());
    let verdict = match &result {
        Ok(()) => Verdict::Sent,
        Err(SendError::Passing { cause, .. }) => {
            tracing::warn!(id, job, to, cause, "a notification was not sent, and will be tried again");
            Verdict::Failed
        }
        Err(SendError::Refused { cause }) => {
            tracing::warn!(id, job, to, cause, "a notification was refused");
            Verdict::Refused
        }
    };
    notifier.counter(receiver, verdict).inc();
    if verdict != Verdict::Failed {
        notifier.counter(receiver, Verdict::Dropped).inc_by(message.notification.dropped);
        let mark = Command::MarkNotified(notifier.mark(receiver, &message.user, message.notification.number));
        while office.proposer.propose(&mark).await.is_err() {
            sleep(TICK).await;
        }
    }
    (message.user, result)
}
