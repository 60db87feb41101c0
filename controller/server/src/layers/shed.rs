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

#[cfg(test)]
mod tests {
    use axum::body::Body;
    use futures_util::FutureExt;
    use tower::{Layer, ServiceExt, service_fn};

    use super::*;

    #[tokio::test]
    async fn submissions_leave_room_for_other_calls_and_those_for_nodes() {
        let slots = Slots::new();
        let endless = service_fn(|_| std::future::pending::<Result<Response, std::convert::Infallible>>());
        let routes = axum::middleware::from_fn_with_state(slots.clone(), layer).layer(endless);
        let mut in_progress = Vec::new();
        let mut refusal = |service: &str, method: &str| {
            let request = Request::post(format!("{service}{method}")).body(Body::empty()).unwrap();
            let mut call = Box::pin(routes.clone().oneshot(request));
            let answer = (&mut call).now_or_never();
            in_progress.push(call);
            Status::from_header_map(answer?.unwrap().headers())
        };
        for (method, room) in [("Submit", 4_096), ("ControlJob", 4_096)] {
            assert!((0..room).all(|_| refusal(SCHEDULER, method).is_none()), "{method}");
            let status = refusal(SCHEDULER, method).unwrap();
            assert_eq!(status.code(), tonic::Code::Unavailable);
            assert!(status.metadata().contains_key(rackem_proto::RETRY_AFTER_HEADER));
        }
        assert!(refusal(NODE_LINK, "Attach").is_none());
        drop(in_progress);
        assert!(slots.are_all_free());
    }
}
