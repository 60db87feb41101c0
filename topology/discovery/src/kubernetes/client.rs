//! Calls to the API server: the connection, pacing, timeouts, retries and paged lists.
//!
//! `kube` supplies the credentials and the transport. The calls are plain JSON, which keeps the build light.

use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use axum::body::Body;
use http::{Method, Response, StatusCode, header};
use kube::Config;
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};
use rackem_text::{Span, excerpt, printable};
use reqwest::Url;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep_until, timeout};

use super::{Object, Selector};
use crate::error::may_pass;
use crate::web::{self, Answer, Pages, Patience};
use crate::{Error, Params, Result};

pub const NODES: &str = "/api/v1/nodes";
const CONCURRENCY: usize = 32;
const MAX_CONCURRENCY: usize = 256;
const MIN_QPS: f64 = 0.1;
const PAGE_SIZE: &str = "500";
pub(super) const MAX_ANSWER_BYTES: usize = 256 << 20;
const MAX_OBJECTS: usize = 1_000_000;

/// How much of each object the server is to send. A node's status is most of its size.
#[derive(Clone, Copy, PartialEq)]
pub enum Detail {
    Metadata,
    Whole,
}

pub struct Cluster {
    kubeconfig: Option<PathBuf>,
    context: Option<String>,
    client: OnceCell<kube::Client>,
    pub(super) patience: Patience,
    pub(super) concurrency: usize,
    /// The time between calls, and when the next may start.
    pace: Option<(Duration, Mutex<Instant>)>,
}

pub(super) struct Call<'a> {
    pub method: Method,
    /// The path and the query.
    pub target: &'a str,
    pub body: Option<&'a Value>,
    pub detail: Detail,
}

#[derive(Deserialize)]
struct Page {
    metadata: PageMetadata,
    items: Option<Vec<Object>>,
}

#[derive(Deserialize)]
struct PageMetadata {
    r#continue: Option<String>,
    #[serde(rename = "resourceVersion")]
    version: String,
}

impl Call<'_> {
    pub fn get(target: &str, detail: Detail) -> Call<'_> {
        Call { method: Method::GET, target, body: None, detail }
    }

    pub fn name(&self) -> String {
        format!("{} {}", self.method, self.target.split('?').next().unwrap_or_default())
    }

    fn request(&self) -> Result<http::Request<kube::client::Body>> {
        let accept = match (self.detail, &self.method) {
            (Detail::Whole, _) => "application/json",
            (_, &Method::GET) => "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json",
            _ => "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json",
        };
        let content = if self.method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        let request = http::Request::builder().method(&self.method).uri(self.target);
        let request = request.header(header::ACCEPT, accept).header(header::CONTENT_TYPE, content);
        let request = request.header(header::USER_AGENT, concat!("rackem/", env!("CARGO_PKG_VERSION")));
        request.body(self.body.map(Value::to_string).unwrap_or_default().into_bytes().into()).map_err(Error::invalid)
    }
}

/// `path` with a query of the pairs that have a value.
pub(super) fn target(path: &str, pairs: &[(&str, &str)]) -> String {
    let url = Url::parse_with_params("http://any", pairs.iter().filter(|(_, value)| !value.is_empty()));
    format!("{path}?{}", url.expect("the base is valid").query().unwrap_or_default())
}

/// Refuses any status but 2xx, with the reason that the server gave.
pub(super) fn accepted(mut answer: Answer) -> Result<Answer> {
    if answer.status.is_success() {
        return Ok(answer);
    }
    if let Ok(status) = answer.json::<kube::core::Status>() {
        answer.body = status.message.into();
    }
    answer.success()
}

/// What went wrong below HTTP. A credential plugin's failure quotes its output, so that is withheld.
pub(super) fn cause(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => excerpt(&printable(&status.message), 300),
        kube::Error::Auth(_) => "the kubeconfig's user gave no credentials; try it with kubectl".into(),
        error => web::innermost(error),
    }
}

impl Cluster {
    /// Reads `kubeconfig`, `context`, `concurrency`, `qps` and the parameters of [`Patience`]. Calls nobody.
    pub fn from_params(params: &Params) -> Result<Cluster> {
        let concurrency = params.get("concurrency")?.unwrap_or(CONCURRENCY);
        if !(1..=MAX_CONCURRENCY).contains(&concurrency) {
            return Err(Error::invalid(format!("concurrency must be from 1 to {MAX_CONCURRENCY}")));
        }
        let pace = match params.get::<f64>("qps")? {
            Some(qps) if qps < MIN_QPS => return Err(Error::invalid(format!("qps must be at least {MIN_QPS}"))),
            qps => qps.map(|qps| (Duration::from_secs_f64(1.0 / qps), Mutex::new(Instant::now()))),
        };
        Ok(Cluster {
            kubeconfig: params.path("kubeconfig")?,
            context: params.guarded::<String>("context")?.filter(|context| !context.is_empty()),
            client: OnceCell::new(),
            patience: Patience::from_params(params)?,
            concurrency,
            pace,
        })
    }

    /// The file that is named; else `$KUBECONFIG` or `~/.kube/config`; else the pod's service account.
    async fn config(&self) -> Result<Config, KubeconfigError> {
        let options = KubeConfigOptions { context: self.context.clone(), ..KubeConfigOptions::default() };
        match (&self.kubeconfig, &self.context) {
            (Some(path), _) => Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await,
            (None, Some(_)) => Config::from_kubeconfig(&options).await,
            _ => Config::from_kubeconfig(&options).await.or_else(|error| Config::incluster().map_err(|_| error)),
        }
    }

    pub(super) async fn client(&self) -> Result<&kube::Client> {
        let connect = async {
            web::choose_tls_provider();
            let mut config = self.config().await.map_err(|error| match error {
                // The parser quotes the file, which holds credentials.
                KubeconfigError::Parse(error) => {
                    format!("line {}: this is not a kubeconfig", error.location().map_or(1, |place| place.line()))
                }
                error => error.to_string(),
            })?;
            // The retries are ours. Without kube's proxy feature, `HTTPS_PROXY` would be an error.
            (config.default_retry, config.proxy_url) = (false, None);
            kube::Client::try_from(config).map_err(|error| cause(&error))
        };
        self.client.get_or_try_init(|| connect).await.map_err(|cause: String| match &self.kubeconfig {
            Some(path) => Error::invalid(cause).within(path.display()),
            None => Error::invalid(cause).within("no kubeconfig parameter, and no usable default or service account"),
        })
    }

    /// The start of an answer.
    pub(super) async fn send(&self, call: &Call<'_>) -> Result<Response<Body>> {
        let client = self.client().await?;
        if let Some((gap, next)) = &self.pace {
            let turn = {
                let mut next = next.lock().expect("nothing panics under it");
                *next = (*next).max(Instant::now()) + *gap;
                *next - *gap
            };
            sleep_until(turn).await;
        }
        let response = self.in_time(call, client.send(call.request()?)).await?;
        Ok(response.map_err(|error| Error::upstream(cause(&error)).within(call.name()))?.map(Body::new))
    }

    async fn in_time<T>(&self, call: &Call<'_>, work: impl Future<Output = T>) -> Result<T> {
        let late =
            |_| Error::upstream(format!("{}: no answer within {}", call.name(), Span::from(self.patience.timeout)));
        timeout(self.patience.timeout, work).await.map_err(late)
    }

    pub(super) async fn finish(&self, call: &Call<'_>, response: Response<Body>) -> Result<Answer> {
        let (head, body) = response.into_parts();
        let body = self.in_time(call, axum::body::to_bytes(body, MAX_ANSWER_BYTES)).await?;
        let body = body.map_err(|error| Error::upstream(web::innermost(&error)).within(call.name()))?;
        Ok(Answer { status: head.status, headers: head.headers, body, call: call.name() })
    }

    /// The first answer that is not a passing failure, or the last.
    pub(super) async fn answer(&self, call: &Call<'_>) -> Result<Answer> {
        // Our patches name no version, so one that lost a race can be sent again.
        let passes = |status| may_pass(status) || status == StatusCode::CONFLICT && call.method == Method::PATCH;
        let asked = |answer: &Answer| answer.headers.get(header::RETRY_AFTER)?.to_str().ok()?.parse().ok();
        let mut failures = 0;
        loop {
            let answer = async { self.finish(call, self.send(call).await?).await }.await;
            failures += 1;
            if !answer.as_ref().map_or_else(Error::may_pass, |answer| passes(answer.status))
                || !self.patience.wait(failures, answer.as_ref().ok().and_then(asked).map(Duration::from_secs)).await
            {
                return answer;
            }
        }
    }

    pub async fn get(&self, path: &str) -> Result<Option<Object>> {
        match self.answer(&Call::get(path, Detail::Whole)).await? {
            answer if answer.status == StatusCode::NOT_FOUND => Ok(None),
            answer => accepted(answer)?.json().map(Some),
        }
    }

    pub async fn nodes(&self, selector: &Selector) -> Result<Vec<Object>> {
        self.list(NODES, selector, Detail::Whole).await
    }

    pub async fn list(&self, path: &str, selector: &Selector, detail: Detail) -> Result<Vec<Object>> {
        Ok(self.snapshot(path, selector, detail).await?.0)
    }

    /// A whole list, and the version at which it was so.
    pub(super) async fn snapshot(
        &self,
        path: &str,
        selector: &Selector,
        detail: Detail,
    ) -> Result<(Vec<Object>, String)> {
        let (mut objects, mut pages, mut token, mut restarts) = (Vec::new(), Pages::default(), String::new(), 0);
        loop {
            let target = target(path, &[("labelSelector", &selector.0), ("limit", PAGE_SIZE), ("continue", &token)]);
            let answer = self.answer(&Call::get(&target, detail)).await?;
            // The server has forgotten the version that the earlier pages came from.
            if answer.status == StatusCode::GONE && self.patience.wait(restarts + 1, None).await {
                (objects, pages, token, restarts) = (Vec::new(), Pages::default(), String::new(), restarts + 1);
                continue;
            }
            let Page { metadata, items } = accepted(answer)?.json()?;
            objects.extend(items.into_iter().flatten());
            if objects.len() > MAX_OBJECTS {
                return Err(Error::invalid(format!("{path} has more than the limit of {MAX_OBJECTS} objects")));
            }
            match pages.next(metadata.r#continue).map_err(|error| error.within(path))? {
                Some(next) => token = next,
                None => return Ok((objects, metadata.version)),
            }
        }
    }
}
