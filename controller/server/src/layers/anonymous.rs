//! Bounds the calls that need no token: their number, their rate and their size.
//!
//! All callers share the limits, so a flood can hold up logins through OpenID Connect, and nothing else.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;
use rackem_proto::RETRY_AFTER_HEADER;
use tokio::sync::{Semaphore, SemaphorePermit};
use tonic::Status;

use super::SCHEDULER;
use crate::controller::Controller;

const CALLS: [&str; 2] = ["BeginOidcLogin", "FinishOidcLogin"];
const AT_ONCE: usize = 32;
/// Enough for 100 people to wait for approval, at the usual poll of 5 seconds.
const PER_SECOND: u32 = 20;
const BURST: Duration = Duration::from_secs(5);
const RETRY_AFTER_MS: u64 = 1_000;
const REQUEST_BYTES: usize = 16 << 10;
const REQUEST_PATIENCE: Duration = Duration::from_secs(2);

pub fn is_anonymous(path: &str) -> bool {
    path.strip_prefix(SCHEDULER).is_some_and(|call| CALLS.contains(&call))
}

pub struct Limits {
    slots: Semaphore,
    /// When the calls so far will have been paid for.
    paid_at: Mutex<Instant>,
}

impl Default for Limits {
    fn default() -> Limits {
        Limits { slots: Semaphore::new(AT_ONCE), paid_at: Mutex::new(Instant::now()) }
    }
}

impl Limits {
    fn admit(&self, now: Instant) -> Result<SemaphorePermit<'_>, Status> {
        let slot = self.slots.try_acquire().map_err(|_| over(format!("{AT_ONCE} calls at once")))?;
        let mut paid_at = self.paid_at.lock().expect("a panic stops the process");
        let debt = paid_at.saturating_duration_since(now);
        if debt >= BURST {
            return Err(over(format!("{PER_SECOND} calls a second")));
        }
        *paid_at = now + debt + Duration::from_secs(1) / PER_SECOND;
        Ok(slot)
    }
}

fn over(limit: String) -> Status {
    let mut status = Status::resource_exhausted(format!("logins through OpenID Connect are at their limit of {limit}"));
    status.metadata_mut().insert(RETRY_AFTER_HEADER, RETRY_AFTER_MS.into());
    status
}

pub async fn serve(controller: &Controller, request: Request, next: Next) -> Result<Response, Status> {
    controller.oidc_provider()?;
    let _slot = controller.anonymous_limits.admit(Instant::now())?;
    let (parts, body) = request.into_parts();
    let body = tokio::time::timeout(REQUEST_PATIENCE, to_bytes(body, REQUEST_BYTES)).await;
    let body = body.map_err(|_| Status::deadline_exceeded("the request took too long to arrive"))?;
    let body = body.map_err(|_| Status::out_of_range("a login's request can be at most 16 KiB"))?;
    Ok(next.run(Request::from_parts(parts, Body::from(body))).await)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_let_through_and_then_the_rate_and_only_so_many_at_once() {
        let (limits, start) = (Limits::default(), Instant::now());
        let after = |seconds| start + Duration::from_secs(seconds);
        let admitted = |seconds| (0..1_000).take_while(|_| limits.admit(after(seconds)).is_ok()).count();
        assert_eq!([admitted(0), admitted(0), admitted(1)], [100, 0, 20]);

        let open = Vec::from_iter((0..1_000).map_while(|_| limits.admit(after(60)).ok()));
        assert_eq!(open.len(), 32);
    }
}
