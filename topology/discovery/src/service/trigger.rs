//! Merges the reasons for a regeneration behind a delay that steady churn cannot stretch.

use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::locked;

#[derive(Default)]
pub struct Trigger {
    pending: Mutex<Option<Due>>,
    pulled: Notify,
}

/// All the pulls since the last regeneration began.
pub struct Due {
    first: Instant,
    last: Instant,
    cause: String,
    has_others: bool,
    pub accept_shrink: bool,
}

impl Due {
    pub fn cause(&self) -> String {
        format!("{}{}", self.cause, if self.has_others { ", and more" } else { "" })
    }
}

impl Trigger {
    /// Gives a time that is in order with those of [`Trigger::take`].
    pub fn pull(&self, cause: &str, accept_shrink: bool) -> SystemTime {
        self.pull_at(Instant::now(), cause, accept_shrink)
    }

    fn pull_at(&self, now: Instant, cause: &str, accept_shrink: bool) -> SystemTime {
        let cause = rackem_text::excerpt(cause, 200);
        let mut pending = locked(&self.pending);
        let due = pending.get_or_insert_with(|| Due {
            first: now,
            last: now,
            cause: cause.clone(),
            has_others: false,
            accept_shrink,
        });
        due.last = now;
        due.has_others |= due.cause != cause;
        due.accept_shrink |= accept_shrink;
        self.pulled.notify_one();
        SystemTime::now()
    }

    pub fn is_pulled(&self) -> bool {
        locked(&self.pending).is_some()
    }

    /// The time, and the pulls until then.
    pub fn take(&self) -> (SystemTime, Option<Due>) {
        let mut pending = locked(&self.pending);
        (SystemTime::now(), pending.take())
    }

    fn settles_at(&self, delay: Duration, max_delay: Duration) -> Option<Instant> {
        locked(&self.pending).as_ref().map(|due| (due.last + delay).min(due.first + max_delay))
    }

    /// Returns once no pull has come for `delay`, or the first was `max_delay` ago.
    pub async fn settle(&self, delay: Duration, max_delay: Duration) {
        loop {
            match self.settles_at(delay, max_delay) {
                Some(end) if end <= Instant::now() => return,
                Some(end) => _ = timeout_at(end, self.pulled.notified()).await,
                None => self.pulled.notified().await,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The second at which it settles, when it is pulled once a second for this long.
    fn settles_at(seconds: u64) -> (u64, String) {
        let (trigger, start) = (Trigger::default(), Instant::now());
        for second in 0..seconds {
            trigger.pull_at(start + Duration::from_secs(second), &format!("pull {second}"), false);
        }
        let end = trigger.settles_at(Duration::from_secs(2), Duration::from_secs(10)).unwrap();
        ((end - start).as_secs(), trigger.take().1.unwrap().cause())
    }

    #[test]
    fn pulls_merge_and_churn_cannot_starve_them() {
        assert_eq!(settles_at(1), (2, "pull 0".into()));
        assert_eq!(settles_at(4), (5, "pull 0, and more".into()));
        assert_eq!(settles_at(1_000).0, 10);
    }

    #[tokio::test]
    async fn it_settles_only_after_a_pull() {
        let trigger = Trigger::default();
        let mut settled = std::pin::pin!(trigger.settle(Duration::from_millis(1), Duration::from_secs(10)));
        assert!(futures_util::poll!(&mut settled).is_pending());
        trigger.pull("one", false);
        settled.await;
    }
}
