//! The HTTP client that providers share: timeouts, retries, throttling, and limits on answers and pages.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, StatusCode, header};
use rackem_text::{excerpt, printable};
use reqwest::{Certificate, Client, ClientBuilder, NoProxy, Proxy, RequestBuilder, Url};
use serde::de::DeserializeOwned;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

use crate::error::may_pass;
use crate::{Error, Params, Result};

const TIMEOUT: Duration = Duration::from_secs(30);
const METADATA_TIMEOUT: Duration = Duration::from_secs(5);
const ATTEMPTS: u32 = 5;
const FIRST_WAIT: Duration = Duration::from_millis(500);
const LONGEST_WAIT: Duration = Duration::from_secs(300);
pub const MAX_ANSWER_BYTES: usize = 256 << 20;
pub const USER_AGENT: &str = concat!("rackem/", env!("CARGO_PKG_VERSION"));
const MAX_PAGES: usize = 20_000;
/// Hiding a shorter part of a credential would garble a message and protect nothing.
const SHORTEST_SECRET: usize = 6;

/// The system's roots are read once, since that takes longer than most calls. With none, plain calls still work.
static SYSTEM_TLS: LazyLock<ClientConfig> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    #[allow(deprecated, reason = "`choose_tls_provider` has said which it is")]
    let builder = ClientConfig::builder();
    builder.with_root_certificates(roots).with_no_client_auth()
});

/// Makes ring the process's TLS provider, which reqwest and kube look for.
pub fn choose_tls_provider() {
    #[allow(deprecated, reason = "tonic uses ring too, and the alternative needs more than a C compiler to build")]
    let _ = tokio_rustls::rustls::crypto::ring::default_provider().install_default();
}

/// With the system's roots and proxies, a timeout of 30 s, no redirects and no retries.
pub fn http_client() -> Result<Client> {
    Ok(Web::from_params(&Params::default())?.client)
}

/// [`http_client`], trusting any PEM file in place of the system's roots.
pub fn http_client_trusting(ca_file: Option<&Path>) -> Result<Client> {
    let values = serde_json::Map::from_iter(ca_file.map(|file| ("caCert".to_owned(), file.to_string_lossy().into())));
    Ok(Web::from_params(&Params::trusted(&values, Path::new("")))?.client)
}

/// How long a call may take, and how long to wait before another: the parameters `timeout` and `retryDelay`.
#[derive(Debug, Clone, Copy)]
pub struct Patience {
    pub timeout: Duration,
    first_wait: Duration,
}

impl Patience {
    pub fn from_params(params: &Params) -> Result<Patience> {
        let (timeout, first_wait) = (params.duration("timeout")?, params.duration("retryDelay")?);
        Ok(Patience { timeout: timeout.unwrap_or(TIMEOUT), first_wait: first_wait.unwrap_or(FIRST_WAIT) })
    }

    /// Waits after failure number `failures` (from 1), or for as long as the server `asked`. False after the last.
    pub async fn wait(&self, failures: u32, asked: Option<Duration>) -> bool {
        let Some(pause) = self.pause(failures, asked) else { return false };
        tokio::time::sleep(pause).await;
        true
    }

    fn pause(&self, failures: u32, asked: Option<Duration>) -> Option<Duration> {
        let own = || self.first_wait.min(LONGEST_WAIT).mul_f64(rand::random_range(0.75..1.25)) * (1 << (failures - 1));
        (failures < ATTEMPTS).then(|| asked.unwrap_or_else(own).min(LONGEST_WAIT))
    }
}

#[derive(Clone)]
pub struct Web {
    client: Client,
    patience: Patience,
    is_throttled: fn(&Answer) -> bool,
}

pub struct Answer {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
    /// The method and the URL without its query, for messages.
    pub call: String,
}

impl Web {
    /// Reads the parameters of [`Patience`], and `caCert`: a PEM file to trust in place of the system's roots.
    pub fn from_params(params: &Params) -> Result<Web> {
        Web::build(params, Patience::from_params(params)?, with_proxies)
    }

    /// For metadata services, which no proxy can reach, and which answer at once unless they are not there.
    pub fn for_metadata(params: &Params) -> Result<Web> {
        let patience = Patience::from_params(params)?;
        let timeout = patience.timeout.min(METADATA_TIMEOUT);
        Web::build(params, Patience { timeout, ..patience }, ClientBuilder::no_proxy)
    }

    fn build(params: &Params, patience: Patience, adjust: fn(ClientBuilder) -> ClientBuilder) -> Result<Web> {
        choose_tls_provider();
        // A redirect would take the call to a URL that the operator has not configured.
        let builder = Client::builder().timeout(patience.timeout).redirect(reqwest::redirect::Policy::none());
        let builder = adjust(builder.user_agent(USER_AGENT));
        let client = match ca_pem(params)? {
            Some(pem) => builder.tls_certs_only(Certificate::from_pem_bundle(&pem).unwrap_or_default()).build(),
            None => builder.tls_backend_preconfigured(SYSTEM_TLS.clone()).build(),
        };
        let client = client.map_err(|error| Error::internal(innermost(&error)))?;
        Ok(Web { client, patience, is_throttled: |_| false })
    }

    /// For a service that throttles with a status that is otherwise final.
    pub fn throttled_if(self, is_throttled: fn(&Answer) -> bool) -> Web {
        Web { is_throttled, ..self }
    }

    /// The first answer that is not a passing failure, or the last. `build` runs for each try, so it can sign afresh.
    pub async fn answer(&self, build: impl Fn(&Client) -> Result<RequestBuilder>) -> Result<Answer> {
        for failures in 1.. {
            let request = build(&self.client)?.build().map_err(|error| Error::invalid(innermost(&error)))?;
            let answer = self.once(request).await;
            let asked = answer.as_ref().ok().and_then(|answer| retry_after(&answer.headers));
            let is_passing = |answer: &Answer| may_pass(answer.status) || (self.is_throttled)(answer);
            if !answer.as_ref().map_or_else(Error::may_pass, is_passing) || !self.patience.wait(failures, asked).await {
                return answer;
            }
        }
        unreachable!("the tries end")
    }

    /// The JSON of a successful answer.
    pub async fn json<T: DeserializeOwned>(&self, build: impl Fn(&Client) -> Result<RequestBuilder>) -> Result<T> {
        self.answer(build).await?.success()?.json()
    }

    async fn once(&self, request: reqwest::Request) -> Result<Answer> {
        let call =
            format!("{} {}{}", request.method(), request.url().origin().ascii_serialization(), request.url().path());
        let broken = |error: reqwest::Error| match error.is_timeout() {
            true => {
                Error::upstream(format!("{call}: no answer within {}", rackem_text::Span::from(self.patience.timeout)))
            }
            false => Error::upstream(format!("{call}: {}", innermost(&error))),
        };
        let sent = request.headers().clone();
        let (mut response, mut body) = (self.client.execute(request).await.map_err(broken)?, Vec::new());
        while let Some(chunk) = response.chunk().await.map_err(broken)? {
            body.extend(chunk);
            if body.len() > MAX_ANSWER_BYTES {
                return Err(Error::invalid(format!("{call}: the answer is over {} MiB", MAX_ANSWER_BYTES >> 20)));
            }
        }
        if !response.status().is_success() {
            body = hide_credentials(&String::from_utf8_lossy(&body), &sent).into();
        }
        Ok(Answer { status: response.status(), headers: response.headers().clone(), body: body.into(), call })
    }
}

impl Answer {
    /// Refuses any status but 2xx, quoting the start of the body. For secrets, use [`Answer::quiet_success`].
    pub fn success(self) -> Result<Answer> {
        let body = self.body.clone();
        let said = || excerpt(&printable(String::from_utf8_lossy(&body).trim()), 300);
        self.quiet_success().map_err(|error| Error::upstream(format!("{error}: {}", said())))
    }

    pub fn quiet_success(self) -> Result<Answer> {
        match self.status.is_success() {
            true => Ok(self),
            false => Err(Error::upstream(format!("{} answered {}", self.call, self.status))),
        }
    }

    /// The message gives the place and quotes nothing, since the answer may hold a token.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(&self.body).map_err(|error| {
            let cause = match error.is_data() {
                true => format!(
                    "a value is missing or of the wrong type at line {} column {}",
                    error.line(),
                    error.column()
                ),
                false => error.to_string(),
            };
            Error::upstream(format!("{}: the answer is not the JSON expected: {cause}", self.call))
        })
    }
}

/// Those of the usual variables. As in Go, and so in Topograph, calls to this machine never take one.
fn with_proxies(builder: ClientBuilder) -> ClientBuilder {
    let variable = |name: &str| std::env::var(name).or_else(|_| std::env::var(name.to_lowercase())).unwrap_or_default();
    let direct = NoProxy::from_string(&format!("localhost,127.0.0.0/8,::1,{}", variable("NO_PROXY")));
    let proxies = [Proxy::https(variable("HTTPS_PROXY")), Proxy::http(variable("HTTP_PROXY"))].into_iter().flatten();
    proxies.fold(builder.no_proxy(), |builder, proxy| builder.proxy(proxy.no_proxy(direct.clone())))
}

/// The file that the parameter `caCert` names, if it has a certificate.
pub fn ca_pem(params: &Params) -> Result<Option<Vec<u8>>> {
    let Some(path) = params.path("caCert")? else { return Ok(None) };
    let pem = rackem_disk::read_limited(&path, 4 << 20).map_err(Error::invalid)?;
    let pem = rackem_text::decode(&pem).unwrap_or_default().into_bytes();
    match Certificate::from_pem_bundle(&pem) {
        Ok(roots) if !roots.is_empty() => Ok(Some(pem)),
        _ => Err(Error::invalid(format!("{} has no certificate", path.display()))),
    }
}

/// A refusal less the credentials that were `sent`, which some services echo.
pub fn hide_credentials(said: &str, sent: &HeaderMap) -> String {
    let values = sent.values().filter(|value| value.is_sensitive()).filter_map(|value| value.to_str().ok());
    let without_scheme = values.map(|value| value.split_once(' ').map_or(value, |(_, rest)| rest));
    let secrets = without_scheme.flat_map(|value| value.split(['"', '$'])).filter(|part| part.len() >= SHORTEST_SECRET);
    secrets.fold(said.to_owned(), |said, secret| said.replace(secret, "[hidden]"))
}

/// A header's value that is kept out of logs and messages.
pub fn sensitive(value: &str) -> Result<HeaderValue> {
    let mut value = HeaderValue::try_from(value.trim())
        .map_err(|_| Error::invalid("a credential has a character that no header can hold"))?;
    value.set_sensitive(true);
    Ok(value)
}

pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(header::RETRY_AFTER)?.to_str().ok()?.trim();
    let until = || Some(httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).unwrap_or_default());
    text.parse().ok().map(Duration::from_secs).or_else(until)
}

/// The cause that says what happened. Outer ones quote the whole URL.
pub fn innermost(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}

/// `base` with more path segments, each escaped.
pub fn below(base: &Url, segments: &[&str]) -> Url {
    let mut url = base.clone();
    url.path_segments_mut().expect("it is an http URL").pop_if_empty().extend(segments);
    url
}

/// Follows one listing's page tokens, and stops a listing that would never end.
#[derive(Default)]
pub struct Pages(BTreeSet<String>);

impl Pages {
    /// The token for the next call, or `None` at the end.
    pub fn next(&mut self, token: Option<String>) -> Result<Option<String>> {
        let Some(token) = token.filter(|token| !token.is_empty()) else { return Ok(None) };
        if !self.0.insert(token.clone()) {
            return Err(Error::upstream(format!("page {} repeats an earlier page's token", self.0.len() + 1)));
        }
        if self.0.len() >= MAX_PAGES {
            return Err(Error::upstream(format!("the listing has more than the limit of {MAX_PAGES} pages")));
        }
        Ok(Some(token))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let asked = |text: &str| retry_after(&HeaderMap::from_iter([(header::RETRY_AFTER, text.parse().unwrap())]));
        assert_eq!(asked(" 7"), Some(Duration::from_secs(7)));
        assert_eq!(asked("Sun, 06 Nov 1994 08:49:37 GMT"), Some(Duration::ZERO));
        assert!(asked("Fri, 01 Jan 2100 00:00:00 GMT") > Some(LONGEST_WAIT));
        assert_eq!([asked("-1"), asked("soon")], [None, None]);
    }

    #[test]
    fn waits_grow_and_a_server_cannot_ask_for_ever() {
        let patience = Patience::from_params(&Params::default()).unwrap();
        assert_eq!(patience.pause(1, Some(Duration::MAX)), Some(LONGEST_WAIT));
        assert!((FIRST_WAIT * 6..=FIRST_WAIT * 10).contains(&patience.pause(4, None).unwrap()));
        assert_eq!(patience.pause(ATTEMPTS, None), None);
    }

    #[test]
    fn a_segment_stays_one_segment() {
        let url = below(&"http://example.org/api/".parse().unwrap(), &["a/b?c", "d"]);
        assert_eq!(url.as_str(), "http://example.org/api/a%2Fb%3Fc/d");
    }

    #[test]
    fn a_listing_with_ever_new_tokens_ends() {
        let mut pages = Pages::default();
        let error = (0..).find_map(|page: u32| pages.next(Some(page.to_string())).err()).unwrap();
        assert_eq!(error.message, "the listing has more than the limit of 20000 pages");
    }

    #[test]
    fn a_session_token_inside_a_signature_is_hidden() {
        let sent = sensitive(r#"Signature keyId="ST$session-token",version="1""#).unwrap();
        let said =
            hide_credentials("session-token has expired", &HeaderMap::from_iter([(header::AUTHORIZATION, sent)]));
        assert_eq!(said, "[hidden] has expired");
    }
}
