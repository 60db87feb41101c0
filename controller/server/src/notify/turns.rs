//! Whose notification a receiver gets next, and when. Users take turns, and each is paced and retried by itself.

use std::collections::BTreeMap;
use std::sync::Arc;

use rackem_state::{Mailbox, Span, Time};

/// Messages on their way at once. A user has at most one, so no user's slow mail holds up the rest.
const AT_ONCE: usize = 8;
/// A user's messages that may go without a wait, after which one goes in each `USER_INTERVAL`.
const USER_BURST: u64 = 30;
const USER_INTERVAL: Span = Span::secs(10);
/// The wait after a failure, which doubles with each in a row.
const FIRST_RETRY: Span = Span::secs(1);
const LONGEST_RETRY: Span = Span::minutes(5);

#[derive(Debug, Clone, Copy, Default)]
struct Pace {
    is_sending: bool,
    last_turn: Time,
    failures: u32,
    retry_at: Time,
    /// When the user's whole burst is available again.
    rested_at: Time,
}

impl Pace {
    fn is_ready(&self, now: Time) -> bool {
        let has_credit = self.rested_at.since(now).0 <= USER_INTERVAL.0 * (USER_BURST - 1);
        !self.is_sending && self.retry_at <= now && has_credit
    }

    /// Whether it is as good as a new one.
    fn is_spent(&self, now: Time) -> bool {
        let may_fail_again = self.failures > 0 && now < self.retry_at + LONGEST_RETRY;
        !self.is_sending && self.rested_at <= now && !may_fail_again
    }
}

pub struct Turns {
    /// Between one message and the next, whoever's they are.
    spacing: Span,
    not_before: Time,
    users: BTreeMap<String, Pace>,
}

impl Turns {
    pub fn new(spacing: Span) -> Turns {
        Turns { spacing, not_before: Time::default(), users: BTreeMap::new() }
    }

    /// The mailbox to send from now, whose user then waits for [`Turns::done`] or [`Turns::failed`].
    pub fn next<'a>(&mut self, waiting: impl Iterator<Item = &'a Arc<Mailbox>>, now: Time) -> Option<&'a Mailbox> {
        if now < self.not_before || self.users.values().filter(|pace| pace.is_sending).count() >= AT_ONCE {
            return None;
        }
        let pace_of = |mailbox: &Mailbox| self.users.get(&mailbox.user).copied().unwrap_or_default();
        let ready = waiting.filter(|mailbox| pace_of(mailbox).is_ready(now));
        let Some(mailbox) = ready.min_by_key(|mailbox| pace_of(mailbox).last_turn) else {
            // Only now, since a user who is forgotten goes ahead of all who have had a turn.
            self.users.retain(|_, pace| !pace.is_spent(now));
            return None;
        };
        let pace = self.users.entry(mailbox.user.clone()).or_default();
        (pace.is_sending, pace.last_turn) = (true, now);
        // A retry is no new message.
        if pace.failures == 0 {
            pace.rested_at = pace.rested_at.max(now) + USER_INTERVAL;
        }
        self.not_before = now + self.spacing;
        Some(mailbox)
    }

    pub fn done(&mut self, user: &str) {
        if let Some(pace) = self.users.get_mut(user) {
            (pace.is_sending, pace.failures) = (false, 0);
        }
    }

    /// `pause` is what the receiver has asked for, which holds for every user.
    pub fn failed(&mut self, user: &str, now: Time, pause: Option<Span>) {
        self.not_before = self.not_before.max(now + pause.unwrap_or_default().min(LONGEST_RETRY));
        if let Some(pace) = self.users.get_mut(user) {
            pace.retry_at = now + Span(FIRST_RETRY.0 << pace.failures.min(20)).min(LONGEST_RETRY);
            (pace.is_sending, pace.failures) = (false, pace.failures.saturating_add(1));
        }
    }
}
