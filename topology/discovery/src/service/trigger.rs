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
        let (now, cause) = (Instant::now(), rackem_text::excerpt(cause, 200));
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

    /// Returns once no pull has come for `delay`, or the first was `max_delay` ago.
    pub async fn settle(&self, delay: Duration, max_delay: Duration) {
        loop {
            let end = locked(&self.pending).as_ref().map(|due| (due.last + delay).min(due.first + max_delay));
            match end {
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

    /// The second at which it settles, when it is pulled once a second for this long. The clock is simulated.
    async fn settles_at(seconds: u64) -> (u64, String) {
        let (trigger, start) = (Trigger::default(), Instant::now());
        let churn = async {
            for second in 0..seconds {
                trigger.pull(&format!("pull {second}"), false);
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            std::future::pending().await
        };
        tokio::select! {
            () = trigger.settle(Duration::from_secs(2), Duration::from_secs(10)) => {}
            () = churn => {}
        }
        (start.elapsed().as_secs(), trigger.take().1.unwrap().cause())
    }

    #[tokio::test(start_paused = true)]
    async fn pulls_merge_and_churn_cannot_starve_them() {
        assert_eq!(settles_at(1).await, (2, "pull 0".into()));
        assert_eq!(settles_at(4).await, (5, "pull 0, and more".into()));
        assert_eq!(settles_at(1_000).await.0, 10);
    }
}
