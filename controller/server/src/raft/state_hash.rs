//! The state's hash for `cluster status`. It takes time in proportion to the state, so nobody waits long for it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rackem_state::{Digest, State};
use tokio::sync::{Mutex, oneshot};

use rackem_store::priority;

/// Half of the time for which a leader waits to hear how a controller is doing.
const PATIENCE: Duration = Duration::from_secs(1);
/// After a hash that took longer, the next waits so many times as long. A page that polls then costs little.
const REST: u32 = 9;

#[derive(Default)]
struct Last {
    /// With the log index of its state.
    hash: Option<(u64, Digest)>,
    rests_until: Option<Instant>,
}

/// Works on one state at a time, and remembers the last.
#[derive(Default)]
pub struct StateHasher(Arc<Mutex<Last>>);

impl StateHasher {
    /// `None` if it is not ready in time. The work goes on, for a later call about the same state.
    pub async fn hash(&self, state: Arc<State>) -> Option<Digest> {
        let hashed = self.hash_with(state.index(), move || state.hash());
        tokio::time::timeout(PATIENCE, hashed).await.ok()?
    }

    async fn hash_with(&self, index: u64, work: impl FnOnce() -> Digest + Send + 'static) -> Option<Digest> {
        let mut last = self.0.clone().lock_owned().await;
        if let Some((_, hash)) = last.hash.filter(|(hashed, _)| *hashed == index) {
            return Some(hash);
        }
        if last.rests_until.is_some_and(|until| Instant::now() < until) {
            return None;
        }
        let (done, outcome) = oneshot::channel();
        let run = move || {
            let began = Instant::now();
            let hash = priority::unhurried(work);
            let took = began.elapsed();
            *last =
                Last { hash: Some((index, hash)), rests_until: (took > PATIENCE).then(|| began + took * (1 + REST)) };
            let _ = done.send(hash);
        };
        std::thread::Builder::new().name("state-hash".into()).spawn(run).ok()?;
        outcome.await.ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_slow_hash_is_not_waited_for_and_serves_a_later_call() {
        let (hasher, state, slow) = (StateHasher::default(), Arc::new(State::default()), Digest::of(b"slow"));
        let (finish, finished) = std::sync::mpsc::channel();
        let work = move || finished.recv().unwrap();
        assert!(futures_util::poll!(Box::pin(hasher.hash_with(state.index(), work))).is_pending());
        assert_eq!(hasher.hash(state.clone()).await, None);
        finish.send(slow).unwrap();
        assert_eq!(hasher.hash_with(state.index(), || unreachable!("it is known")).await, Some(slow));
    }
}
