//! Counts and times clients' calls, at the controller that they first come to.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use tonic::Code;

use super::forward::FORWARDED;
use crate::controller::Controller;
use crate::metrics::Meters;

const CLIENTS: &str = "/rackem.v1.";

/// Counted when it is dropped, since a call whose client hangs up never returns.
struct Call<'a> {
    meters: &'a Meters,
    method: &'a str,
    began: Instant,
    code: Code,
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        self.meters.note_call(self.method, self.code, self.began.elapsed());
    }
}

pub async fn layer(State(controller): State<Arc<Controller>>, request: Request, next: Next) -> Response {
    if !request.uri().path().starts_with(CLIENTS) || request.headers().contains_key(FORWARDED) {
        return next.run(request).await;
    }
    let meters = &controller.meters;
    let mut call =
        Call { meters, method: meters.method(request.uri().path()), began: Instant::now(), code: Code::Cancelled };
    let response = next.run(request).await;
    // Only a call that fails before its first message has its status among the headers.
    call.code = response.headers().get("grpc-status").map_or(Code::Ok, |code| Code::from_bytes(code.as_bytes()));
    response
}
