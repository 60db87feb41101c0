//! Turns an HTTP request into calls to the client API, and their result into an HTTP answer.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, to_bytes};
use axum::extract::State;
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use http::header::{AUTHORIZATION, CONTENT_TYPE, ETAG, IF_NONE_MATCH, WWW_AUTHENTICATE};
use http::{HeaderMap, StatusCode, Uri};
use rackem_proto::MAX_MESSAGE_BYTES;
use rackem_proto::api::scheduler_client::SchedulerClient;
use rackem_state::Digest;
use rackem_text::excerpt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use tonic::metadata::MetadataMap;
use tonic::service::Routes;
use tonic::{Code, Request, Status};

use super::{forgery, with_headers};
use crate::controller::Controller;

const DEADLINE: Duration = Duration::from_secs(20);
const QUERY_BYTES: usize = 2 << 10;
const BODY_BYTES: usize = 16 << 10;
const JSON: &str = "application/json";

/// A page from one controller carries on with another. A browser never adds a bearer token by
/// itself, so another site's page gains nothing from this.
const ANY_ORIGIN: [(&str, &str); 4] = [
    ("access-control-allow-origin", "*"),
    ("access-control-allow-headers", "authorization, if-none-match"),
    ("access-control-expose-headers", "date, etag"),
    ("access-control-max-age", "3600"),
];

/// Sent only once the request's origin has been checked.
const OWN_ORIGIN: [(&str, &str); 3] = [
    ("access-control-allow-origin", "*"),
    ("access-control-allow-headers", "authorization, content-type"),
    ("access-control-max-age", "3600"),
];

/// One request from the page.
pub struct Call {
    api: Routes,
    /// Only the token.
    metadata: MetadataMap,
    query: BTreeMap<String, String>,
}

impl Call {
    fn new(api: Routes, uri: &Uri, headers: &HeaderMap) -> Result<Call, Status> {
        let query = uri.query().unwrap_or_default();
        if query.len() > QUERY_BYTES {
            return Err(Status::invalid_argument(format!("a query can have at most {QUERY_BYTES} bytes")));
        }
        let query = serde_urlencoded::from_str(query).map_err(|error| Status::invalid_argument(error.to_string()))?;
        let token = headers.get(AUTHORIZATION).map(|token| (AUTHORIZATION, token.clone()));
        Ok(Call { api, metadata: MetadataMap::from_headers(token.into_iter().collect()), query })
    }

    pub fn api(&self) -> SchedulerClient<Routes> {
        SchedulerClient::new(self.api.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    /// The message, with the caller's token.
    pub fn request<T>(&self, message: T) -> Request<T> {
        Request::from_parts(self.metadata.clone(), Default::default(), message)
    }

    pub fn text(&self, name: &str) -> &str {
        self.query.get(name).map_or("", String::as_str)
    }

    /// Zero if it is absent.
    pub fn number<T: FromStr + Default>(&self, name: &str) -> Result<T, Status> {
        match self.text(name) {
            "" => Ok(T::default()),
            text => text.parse().map_err(|_| {
                Status::invalid_argument(format!("{name}: {:?} is not a whole number in range", excerpt(text, 40)))
            }),
        }
    }
}

pub fn route<T, F>(read: fn(Call) -> F) -> MethodRouter<Routes>
where
    T: Serialize + Send + 'static,
    F: Future<Output = Result<T, Status>> + Send + 'static,
{
    let answer = move |State(api): State<Routes>, uri: Uri, headers: HeaderMap| async move {
        let result = in_time(async { read(Call::new(api, &uri, &headers)?).await }).await;
        with_headers(result.and_then(|found| document(&found, &headers)).unwrap_or_else(refusal), &ANY_ORIGIN)
    };
    get(answer).options(async || with_headers(StatusCode::NO_CONTENT.into_response(), &ANY_ORIGIN))
}

/// A route that changes something. It takes a JSON body by POST.
pub fn action<T, F>(controller: &Arc<Controller>, act: fn(Call, T) -> F) -> MethodRouter<Routes>
where
    T: DeserializeOwned + Send + 'static,
    F: Future<Output = Result<(), Status>> + Send + 'static,
{
    let answer = move |State(api): State<Routes>, uri: Uri, headers: HeaderMap, body: Body| async move {
        let kind = headers.get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok()?.split(';').next());
        if !kind.is_some_and(|kind| kind.trim().eq_ignore_ascii_case(JSON)) {
            return error(StatusCode::UNSUPPORTED_MEDIA_TYPE, "an action needs `content-type: application/json`");
        }
        let result = in_time(async move {
            let call = Call::new(api, &uri, &headers)?;
            let body = to_bytes(body, BODY_BYTES).await;
            let body = body.map_err(|_| Status::out_of_range(format!("a body can have at most {BODY_BYTES} bytes")))?;
            let asked: T = serde_json::from_slice(&body)
                .map_err(|cause| Status::invalid_argument(format!("the body: {}", excerpt(&cause.to_string(), 300))))?;
            act(call, asked).await
        });
        result.await.map_or_else(refusal, |()| StatusCode::NO_CONTENT.into_response())
    };
    post(answer).options(async || StatusCode::NO_CONTENT).layer(from_fn_with_state(controller.clone(), own_origin))
}

async fn own_origin(
    State(controller): State<Arc<Controller>>,
    request: axum::extract::Request,
    next: Next,
) -> Response {
    if !forgery::is_from_the_page(request.headers(), &controller.endpoints()) {
        return error(StatusCode::FORBIDDEN, "an action must come from a page of one of this cluster's controllers");
    }
    with_headers(next.run(request).await, &OWN_ORIGIN)
}

async fn in_time<T>(work: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
    let result = tokio::time::timeout(DEADLINE, work).await;
    result.unwrap_or_else(|_| Err(Status::deadline_exceeded("the call took too long")))
}

/// The page asks again and again, so what it has already is not sent.
fn document(found: &impl Serialize, headers: &HeaderMap) -> Result<Response, Status> {
    let body = serde_json::to_vec(found).map_err(|error| Status::internal(error.to_string()))?;
    let tag = format!("\"{}\"", Digest::of(&body));
    Ok(match headers.get(IF_NONE_MATCH).is_some_and(|known| *known == tag) {
        true => (StatusCode::NOT_MODIFIED, [(ETAG, tag)]).into_response(),
        false => ([(CONTENT_TYPE, JSON.into()), (ETAG, tag)], body).into_response(),
    })
}

pub fn refusal(status: Status) -> Response {
    let code = match status.code() {
        Code::InvalidArgument | Code::OutOfRange => StatusCode::BAD_REQUEST,
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::FailedPrecondition => StatusCode::CONFLICT,
        Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    };
    error(code, status.message())
}

fn error(code: StatusCode, message: &str) -> Response {
    let challenge = (code == StatusCode::UNAUTHORIZED).then_some([(WWW_AUTHENTICATE, "Bearer")]);
    (code, challenge, [(CONTENT_TYPE, JSON)], json!({"error": message}).to_string()).into_response()
}
