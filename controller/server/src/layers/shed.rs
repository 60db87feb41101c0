//! Bounds the clients' calls in progress and the time that each may take. Hosts and probes are exempt.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use tokio::sync::Semaphore;
use tonic::Status;

use super::{HEALTH, HOSTS, NODE_LINK, SCHEDULER, overloaded, refuse};

const CALLS: usize = 8_192;
/// Of those, so that there is always room for the rest.
const SUBMISSIONS: usize = 4_096;
/// Until the answer begins; a stream then runs for as long as it needs.
const DEADLINE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Slots {
    all: Arc<Semaphore>,
    submissions: Arc<Semaphore>,
}

impl Slots {
    pub fn new() -> Slots {
        Slots { all: Semaphore::new(CALLS).into(), submissions: Semaphore::new(SUBMISSIONS).into() }
    }

    pub fn are_all_free(&self) -> bool {
        self.all.available_permits() == CALLS
    }
}

pub async fn layer(State(slots): State<Slots>, request: Request, next: Next) -> Response {
    if [HEALTH, HOSTS, NODE_LINK].iter().any(|service| request.uri().path().starts_with(service)) {
        return next.run(request).await;
    }
    let is_submission = request.uri().path().strip_prefix(SCHEDULER) == Some("Submit");
    let Ok(_submission) = is_submission.then(|| slots.submissions.try_acquire()).transpose() else {
        return refuse(overloaded(format!("this controller is at its limit of {SUBMISSIONS} submissions in progress")));
    };
    let Ok(_slot) = slots.all.try_acquire() else {
        return refuse(overloaded(format!("this controller is at its limit of {CALLS} calls in progress")));
    };
    let answer = tokio::time::timeout(DEADLINE, next.run(request)).await;
    answer.unwrap_or_else(|_| refuse(Status::deadline_exceeded("the call took too long")))
}
