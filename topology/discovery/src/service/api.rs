//! Topograph's HTTP API. Whoever hosts it says what each caller's token is good for, and answers `/healthz`.

use std::sync::Arc;
use std::time::Instant;

use axum::body::{Body, to_bytes};
use axum::response::{IntoResponse, Response};
use base64::prelude::*;
use http::header::{ALLOW, AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderMap, HeaderValue, StatusCode};

use super::Service;
use super::status::METRICS_TYPE;
use crate::{Error, MAX_REQUEST_BYTES, Request, Result};

const GENERATE: &str = "/v1/generate";
const TOPOLOGY: &str = "/v1/topology";
const LOOKUP: &str = "/v1/lookup";
pub const METRICS: &str = "/metrics";
/// All that [`Service::answer`] answers.
pub const PATHS: [&str; 4] = [GENERATE, TOPOLOGY, LOOKUP, METRICS];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// Results and metrics.
    Read,
    Generate,
}

/// A bearer token; or that of Basic authentication, which is all that a client with only a URL can send.
pub fn token(headers: &HeaderMap) -> Result<String> {
    let find = || {
        let (scheme, value) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
        if !scheme.eq_ignore_ascii_case("basic") {
            return scheme.eq_ignore_ascii_case("bearer").then(|| value.trim().into());
        }
        let pair = String::from_utf8(BASE64_STANDARD.decode(value.trim()).ok()?).ok()?;
        let (user, password) = pair.split_once(':').unwrap_or((&pair, ""));
        Some(if password.is_empty() { user } else { password }.into())
    };
    let help = "the call needs a token: `Authorization: Bearer TOKEN`, or https://any:TOKEN@HOST/ as the URL";
    find().ok_or_else(|| Error::new(StatusCode::UNAUTHORIZED, help))
}

fn text(status: StatusCode, body: String) -> Response {
    (status, [(X_CONTENT_TYPE_OPTIONS, "nosniff")], body).into_response()
}

/// An error as Topograph gives them: one line of plain text.
pub fn refusal(Error { status, message }: Error) -> Response {
    let mut response = text(status, rackem_text::printable(&message) + "\n");
    if status == StatusCode::UNAUTHORIZED {
        response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Basic realm=\"rackem\""));
    }
    response
}

impl Service {
    /// Answers a call to one of [`PATHS`]. Without `access` the body is not read.
    pub async fn answer(self: &Arc<Self>, call: http::Request<Body>, access: Result<Access>) -> Response {
        let (began, method, version) = (Instant::now(), call.method().clone(), call.version());
        let Some(path) = PATHS.into_iter().find(|path| *path == call.uri().path()) else {
            return refusal(Error::new(StatusCode::NOT_FOUND, "404 page not found"));
        };
        let allowed = if [GENERATE, LOOKUP].contains(&path) { "POST" } else { "GET" };
        let response = match access {
            Err(error) => refusal(error),
            Ok(_) if method != allowed => {
                let wrong = refusal(Error::new(StatusCode::METHOD_NOT_ALLOWED, format!("{path} takes only {allowed}")));
                ([(ALLOW, allowed)], wrong).into_response()
            }
            Ok(access) => self.route(path, call, access).await.unwrap_or_else(refusal),
        };
        self.status.note_call(&method, path, version, response.status(), began.elapsed());
        response
    }

    async fn route(self: &Arc<Self>, path: &str, call: http::Request<Body>, access: Access) -> Result<Response> {
        let id = match path {
            METRICS => return Ok(([(CONTENT_TYPE, METRICS_TYPE)], self.metrics()).into_response()),
            GENERATE if access != Access::Generate => return Err(Error::forbidden("this token may only read")),
            GENERATE => return Ok(text(StatusCode::ACCEPTED, self.accept(self.read(call).await?)?)),
            LOOKUP => self.ids(&self.read(call).await?)?.own,
            _ => {
                let id = call.uri().query().unwrap_or_default().split('&').find_map(|pair| pair.strip_prefix("uid="));
                id.filter(|id| !id.is_empty()).ok_or_else(|| Error::invalid("the parameter uid is missing"))?.into()
            }
        };
        Ok(text(StatusCode::OK, self.result(&id)?))
    }

    async fn read(&self, call: http::Request<Body>) -> Result<Request> {
        let large = || {
            Error::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("a request can have at most {} MiB", MAX_REQUEST_BYTES >> 20),
            )
        };
        let length = call.headers().get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse::<usize>().ok());
        let read = async {
            if length > Some(MAX_REQUEST_BYTES) {
                return Err(large());
            }
            let cut = |_| if length.is_some() { Error::invalid("the request was cut short") } else { large() };
            Request::parse(&to_bytes(call.into_body(), MAX_REQUEST_BYTES).await.map_err(cut)?)
        };
        read.await.inspect_err(|_| self.status.note_refusal("body"))
    }
}
