//! Cluster time. It advances by the leader's monotonic clock. A new leader moves it on only to a
//! time that a majority of wall clocks have reached, so one wrong clock cannot expire every limit.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use rackem_state::Time;
use tokio_util::sync::CancellationToken;

use crate::controller::Controller;
use rackem_store::unix_ms;

pub struct Clock {
    origin: Instant,
    /// Cluster time at `origin`.
    base: AtomicU64,
}

/// The latest time that a majority of `voters` are known to have reached.
fn majority_time(mut readings: Vec<u64>, voters: usize) -> Option<u64> {
    readings.sort_unstable();
    readings.into_iter().rev().nth(voters / 2)
}

impl Clock {
    /// Returns once a majority has answered. The rest are asked until they have too, since one of
    /// those that answered first may be the one that is behind.
    pub async fn agreed(controller: &Controller, closed: &CancellationToken) -> Arc<Clock> {
        let clock = Arc::new(Clock { origin: Instant::now(), base: AtomicU64::new(controller.state().now().0) });
        let membership = controller.metrics().membership_config;
        let (me, origin, voters) = (controller.identity.controller_id, clock.origin, membership.voter_ids().count());
        let ask = |id| {
            let (peers, member) = (controller.peers.clone(), membership.get_node(&id).cloned().unwrap_or_default());
            async move {
                loop {
                    match if id == me { Ok(unix_ms()) } else { peers.clock(id, &member).await } {
                        Ok(now) => return now.saturating_sub(origin.elapsed().as_millis() as u64),
                        Err(_) => {
                            tokio::time::sleep(
                                origin.elapsed().clamp(Duration::from_millis(20), Duration::from_secs(5)),
                            )
                            .await
                        }
                    }
                }
            }
        };
        let mut asking: FuturesUnordered<_> = membership.voter_ids().map(ask).collect();
        let (agreed, majority) = tokio::sync::oneshot::channel();
        let shared = clock.clone();
        tokio::spawn(closed.clone().run_until_cancelled_owned(async move {
            let (mut readings, mut agreed) = (Vec::new(), Some(agreed));
            while let Some(reading) = asking.next().await {
                readings.push(reading);
                if let Some(base) = majority_time(readings.clone(), voters) {
                    shared.base.fetch_max(base, Ordering::Relaxed);
                    agreed.take().map(|agreed| agreed.send(()));
                }
            }
        }));
        let _ = majority.await;
        clock
    }

    /// Changes when cluster time steps.
    pub fn base(&self) -> u64 {
        self.base.load(Ordering::Relaxed)
    }

    pub fn now(&self) -> Time {
        Time(self.base.load(Ordering::Relaxed) + self.origin.elapsed().as_millis() as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::majority_time;

    #[test]
    fn one_wrong_clock_moves_nothing() {
        assert_eq!(majority_time(vec![9_999], 3), None);
        assert_eq!(majority_time(vec![9_999, 100], 3), Some(100));
        assert_eq!(majority_time(vec![9_999, 100, 101], 3), Some(101));
        assert_eq!(majority_time(vec![1, 100, 101], 3), Some(100));
        assert_eq!(majority_time(vec![9_999, 9_999, 100], 5), Some(100));
        assert_eq!(majority_time(vec![100], 1), Some(100));
    }
}
