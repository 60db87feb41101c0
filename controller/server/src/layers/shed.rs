//! Bounds the clients' calls in progress and the time that each may take. Hosts and probes are exempt.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use tokio::sync::Semaphore;
use tonic::Status;

use super::{HEALTH, HOSTS, NODE_LINK, refuse};

const CALLS: usize = 8_192;
/// Until the answer begins; a stream then runs for as long as it needs.
const DEADLINE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Slots(Arc<Semaphore>);

impl Slots {
    pub fn new() -> Slots {
        Slots(Arc::new(Semaphore::new(CALLS)))
    }

    pub fn are_all_free(&self) -> bool {
        self.0.available_permits() == CALLS
    }
}

pub async fn layer(State(Slots(slots)): State<Slots>, request: Request, next: Next) -> Response {
    if [HEALTH, HOSTS, NODE_LINK].iter().any(|service| request.uri().path().starts_with(service)) {
        return next.run(request).await;
    }
    let Ok(_slot) = slots.try_acquire() else {
        return refuse(Status::unavailable(format!("this controller is at its limit of {CALLS} calls in progress")));
    };
    let answer = tokio::time::timeout(DEADLINE, next.run(request)).await;
    answer.unwrap_or_else(|_| refuse(Status::deadline_exceeded("the call took too long")))
}
