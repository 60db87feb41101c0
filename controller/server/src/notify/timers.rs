//! What the passing of time means for notifications: reminders of time limits come due, and old ones expire.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use rackem_state::command::{MarkNotified, Remind};
use rackem_state::{Command, JobId, Span, State, Time};

use super::{Notifier, Receiver, Verdict};
use crate::controller::Controller;
use crate::leader::Office;

const TICK: Duration = Duration::from_secs(1);
const COMMANDS_PER_TICK: usize = 1_000;
/// How long a notification is tried for.
const LIFETIME: Span = Span::days(1);

/// The jobs that have nodes and ask for reminders, so that no tick walks the queue.
#[derive(Default)]
pub(super) struct Reminders {
    seen: Arc<State>,
    jobs: BTreeSet<JobId>,
}

impl Reminders {
    pub(super) fn due(&mut self, state: &Arc<State>, now: Time) -> Vec<Command> {
        for id in state.jobs_changed_since(&self.seen) {
            if state.job(id).is_some_and(|job| job.state.has_nodes() && job.spec.notify.on.has_reminders()) {
                self.jobs.insert(id);
            } else {
                self.jobs.remove(&id);
            }
        }
        self.seen = state.clone();
        // One task speaks for its array.
        let mut due = BTreeMap::new();
        for job in self.jobs.iter().filter_map(|id| state.job(*id)) {
            let Some((attempt, _)) = job.live_attempt() else { continue };
            for occasion in state.due_reminders(job, now) {
                due.entry((job.notify_target(), std::cmp::Reverse(occasion))).or_insert(Remind { attempt, occasion });
            }
        }
        due.into_values().map(Command::Remind).take(COMMANDS_PER_TICK).collect()
    }
}

/// Gives up on those that are too old, and counts them.
pub(super) fn expire(notifier: &Notifier, state: &State, now: Time) -> Vec<Command> {
    let mut commands = Vec::new();
    for mailbox in state.mailboxes() {
        let Some(last) = mailbox.waiting.iter().take_while(|one| one.at + LIFETIME <= now).last() else { continue };
        for receiver in Receiver::ALL.into_iter().filter(|receiver| notifier.has(*receiver)) {
            let count = receiver.unsent(mailbox).partition_point(|one| one.number <= last.number);
            notifier.counter(receiver, Verdict::Expired).inc_by(count as u64);
        }
        let through = Some(last.number);
        commands.push(Command::MarkNotified(MarkNotified {
            user: mailbox.user.clone(),
            mailed: through,
            posted: through,
        }));
        if commands.len() >= COMMANDS_PER_TICK {
            break;
        }
    }
    commands
}

pub async fn run(controller: Arc<Controller>, office: Arc<Office>) {
    let mut reminders = Reminders::default();
    loop {
        tokio::time::sleep(TICK).await;
        let (state, now) = (controller.state(), office.clock.now());
        let commands = [reminders.due(&state, now), expire(&controller.notifier, &state, now)].concat();
        // What does not take effect is found again at the next tick.
        futures_util::future::join_all(commands.iter().map(|command| office.proposer.propose(command))).await;
    }
}
