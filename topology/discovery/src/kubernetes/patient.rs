//! The layer under every call but `exec`: pacing, a timeout, a limit on the answer's size, and retries.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http::request::Parts;
use http::{Method, Request, Response, StatusCode};
use kube::client::Body;
use rackem_text::Span;
use tokio::time::{Instant, sleep_until, timeout};

use crate::error::may_pass;
use crate::web::{self, MAX_ANSWER_BYTES, Patience};
use crate::{Error, Params, Result};

const MIN_QPS: f64 = 0.1;

pub struct Patient {
    pub patience: Patience,
    /// The time between calls, and when the next may start.
    pace: Option<(Duration, Mutex<Instant>)>,
}

/// What went wrong. A credential plugin's failure quotes its output, so that is withheld.
pub fn cause(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => rackem_text::excerpt(&rackem_text::printable(&status.message), 300),
        kube::Error::Auth(_) => "the kubeconfig's user gave no credentials; try it with kubectl".into(),
        error => web::innermost(error),
    }
}

fn is_watch(request: &Request<Body>) -> bool {
    request.uri().query().is_some_and(|query| query.split('&').any(|pair| pair == "watch=true"))
}

impl Patient {
    /// Reads `qps` and the parameters of [`Patience`].
    pub fn from_params(params: &Params) -> Result<Patient> {
        let pace = match params.get::<f64>("qps")? {
            Some(qps) if qps < MIN_QPS => return Err(Error::invalid(format!("qps must be at least {MIN_QPS}"))),
            qps => qps.map(|qps| (Duration::from_secs_f64(1.0 / qps), Mutex::new(Instant::now()))),
        };
        Ok(Patient { patience: Patience::from_params(params)?, pace })
    }

    pub fn wrap(self: Arc<Self>, inner: kube::Client) -> kube::Client {
        let namespace = inner.default_namespace().to_owned();
        let call = move |request| {
            let (patient, inner) = (self.clone(), inner.clone());
            async move {
                match is_watch(&request) {
                    true => patient.open(&inner, request).await,
                    false => patient.answer(&inner, request).await.map(|answer| answer.map(Body::from)),
                }
            }
        };
        kube::Client::new(tower::service_fn(call), namespace)
    }

    /// The start of an answer that has no end. The pause keeps a server that hangs up at once from causing a busy loop.
    async fn open(&self, inner: &kube::Client, request: Request<Body>) -> Result<Response<Body>> {
        self.patience.wait(1, None).await;
        self.await_turn().await;
        self.in_time(async { inner.send(request).await.map_err(|error| Error::upstream(cause(&error))) }).await
    }

    /// The first answer that is not a passing failure, or the last.
    async fn answer(&self, inner: &kube::Client, request: Request<Body>) -> Result<Response<Bytes>> {
        let (head, body) = request.into_parts();
        let body = body.collect_bytes().await.map_err(Error::internal)?;
        // Our patches name no version, so one that lost a race can be sent again.
        let passes = |status| may_pass(status) || status == StatusCode::CONFLICT && head.method == Method::PATCH;
        let mut failures = 0;
        loop {
            self.await_turn().await;
            let answer = self.once(inner, head.clone(), body.clone()).await;
            if answer.as_ref().is_ok_and(|answer| !passes(answer.status())) {
                return answer;
            }
            failures += 1;
            let asked = answer.as_ref().ok().and_then(|answer| web::retry_after(answer.headers()));
            if !self.patience.wait(failures, asked).await {
                return answer;
            }
        }
    }

    async fn await_turn(&self) {
        let Some((gap, next)) = &self.pace else { return };
        let turn = {
            let mut next = next.lock().expect("nothing panics under it");
            *next = (*next).max(Instant::now()) + *gap;
            *next - *gap
        };
        sleep_until(turn).await;
    }

    async fn once(&self, inner: &kube::Client, head: Parts, body: Bytes) -> Result<Response<Bytes>> {
        let call = async {
            let response = inner.send(Request::from_parts(head, body.into())).await;
            let (head, body) = response.map_err(|error| Error::upstream(cause(&error)))?.into_parts();
            let body = axum::body::to_bytes(axum::body::Body::new(body), MAX_ANSWER_BYTES).await;
            Ok(Response::from_parts(head, body.map_err(|error| Error::upstream(web::innermost(&error)))?))
        };
        self.in_time(call).await
    }

    async fn in_time<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        let late = |_| Error::upstream(format!("no answer within {}", Span::from(self.patience.timeout)));
        timeout(self.patience.timeout, call).await.map_err(late)?
    }
}
