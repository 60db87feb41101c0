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
        Poll::Ready(Some(Ok(ending(&status))))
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

/// [`while_valid`], and no frame passes once `check` fails.
pub fn strictly_while_valid(
    body: Body,
    check: impl Fn() -> Result<(), Status> + Clone + Send + Unpin + 'static,
) -> Body {
    if body.is_end_stream() { body } else { while_valid(Body::new(Checked { body, check: check.clone() }), check) }
}

struct Checked<F> {
    body: Body,
    check: F,
}

impl<F: Fn() -> Result<(), Status> + Unpin> HttpBody for Checked<F> {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let frame = std::task::ready!(Pin::new(&mut self.body).poll_frame(cx));
        // Afterwards, so that the check sees a state no older than the one that the frame was made from.
        let Some(Err(status)) = frame.as_ref().map(|_| (self.check)()) else { return Poll::Ready(frame) };
        self.body = Body::empty();
        Poll::Ready(Some(Ok(ending(&status))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}

fn ending(status: &Status) -> Frame<Bytes> {
    let mut trailers = http::HeaderMap::new();
    let _ = status.add_header(&mut trailers);
    Frame::trailers(trailers)
}

/// Drops `held` when the body has ended.
pub fn holding(body: Body, held: impl Send + 'static) -> Body {
    until(body, async move {
        let _held = held;
        std::future::pending().await
    })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, Ordering};

    use futures_util::{StreamExt, stream};

    use super::*;

    #[tokio::test]
    async fn no_data_passes_once_the_check_fails() {
        let is_revoked = Arc::new(AtomicBool::new(false));
        let check = {
            let is_revoked = is_revoked.clone();
            move || if is_revoked.load(Ordering::SeqCst) { Err(Status::unauthenticated("revoked")) } else { Ok(()) }
        };
        // The revocation comes while the second frame is being made.
        let frames = stream::iter(["first", "secret", "more"]).map(move |text| {
            is_revoked.store(text == "secret", Ordering::SeqCst);
            Ok::<_, Status>(text)
        });
        let body = strictly_while_valid(Body::from_stream(frames), check);
        assert_eq!(axum::body::to_bytes(body, 100).await.unwrap(), "first");
    }
}
