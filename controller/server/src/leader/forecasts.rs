//! The scheduler's forecast, for those who answer questions. Reading one takes no lock that a write needs.

use std::sync::Arc;
use std::time::Duration;

use rackem_scheduler::{Forecast, Scheduler};
use rackem_state::{State, Time};
use tokio::sync::{Mutex, watch};

/// How long a reader waits for the planner to catch up with it. After that an older forecast will do.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone)]
struct Edition {
    /// It holds for the states up to this log index.
    index: u64,
    forecast: Arc<Forecast>,
}

/// Those of one leader's planner.
#[derive(Default)]
pub struct Published(watch::Sender<Option<Edition>>);

impl Published {
    /// The planner has looked at the state of this index. With no new forecast, the last still holds.
    pub fn publish(&self, index: u64, forecast: Option<Forecast>) {
        let last = || self.0.borrow().as_ref().map(|edition| edition.forecast.clone());
        let edition = forecast.map(Arc::new).or_else(last).map(|forecast| Edition { index, forecast });
        // The old one is dropped here, after the channel's lock has been released.
        drop(self.0.send_replace(edition));
    }

    /// `None` if there has been no pass yet.
    pub async fn as_of(&self, state: &State) -> Option<Arc<Forecast>> {
        let mut editions = self.0.subscribe();
        let is_current = |edition: &Option<Edition>| edition.as_ref().is_some_and(|one| one.index >= state.index());
        let _ = tokio::time::timeout(PATIENCE, async { editions.wait_for(is_current).await.is_ok() }).await;
        self.0.borrow().as_ref().map(|edition| edition.forecast.clone())
    }
}

/// What a controller works out for itself when there is no leader's forecast, once for each state.
#[derive(Default)]
pub struct Rehearsed(Arc<Mutex<Option<Edition>>>);

impl Rehearsed {
    pub async fn as_of(&self, state: &Arc<State>, now: Time) -> Result<Arc<Forecast>, tokio::task::JoinError> {
        let (mut last, state) = (self.0.clone().lock_owned().await, state.clone());
        let rehearse = move || {
            last.take_if(|edition| edition.index < state.index());
            let anew = || Edition { index: state.index(), forecast: Arc::new(Scheduler::rehearse(&state, now)) };
            last.get_or_insert_with(anew).forecast.clone()
        };
        tokio::task::spawn_blocking(rehearse).await
    }
}
