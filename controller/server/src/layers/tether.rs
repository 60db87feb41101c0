//! Ties a body that is still streaming to what admitted its call.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hyper::body::Frame;
use tonic::Status;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

struct Tethered {
    /// With what ends it early. `None` once that has.
    open: Option<(Body, BoxFuture<'static, Status>)>,
}

impl HttpBody for Tethered {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let Some((body, cut)) = &mut self.open else { return Poll::Ready(None) };
        let Poll::Ready(status) = cut.poll_unpin(cx) else { return Pin::new(body).poll_frame(cx) };
        self.open = None;
        let mut trailers = http::HeaderMap::new();
        let _ = status.add_header(&mut trailers);
        Poll::Ready(Some(Ok(Frame::trailers(trailers))))
    }

    fn is_end_stream(&self) -> bool {
        self.open.as_ref().is_none_or(|(body, _)| body.is_end_stream())
    }
}

fn until(body: Body, cut: impl Future<Output = Status> + Send + 'static) -> Body {
    if body.is_end_stream() { body } else { Body::new(Tethered { open: Some((body, cut.boxed())) }) }
}

/// Ends the body with `check`'s error, within a second of its first failing.
pub fn while_valid(body: Body, check: impl Fn() -> Result<(), Status> + Send + 'static) -> Body {
    until(body, async move {
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            if let Err(status) = check() {
                return status;
            }
        }
    })
}

/// Drops `held` when the body has ended.
pub fn holding(body: Body, held: impl Send + 'static) -> Body {
    until(body, async move {
        let _held = held;
        std::future::pending().await
    })
}
