//! HTTP to the provider: never in the clear, with no redirects, and with a limit on answers.

use std::path::Path;

use futures_util::future::BoxFuture;
use http::StatusCode;
use openidconnect::{AsyncHttpClient, HttpRequest, HttpResponse};
use rackem_discovery::{http_client_trusting, innermost};
use rackem_setup::oidc::is_protected;
use reqwest::{Client, Request, RequestBuilder, Url};

use super::failure::Failure;

const ANSWER_BYTES: usize = 1 << 20;

pub struct Transport(Client);

/// For every URL that the provider names, whether a controller or a browser will follow it.
pub fn require_protected(url: &str) -> Result<(), Failure> {
    if is_protected(url) { Ok(()) } else { Err(Failure::Unusable(format!("it names {url:?}, which is not https"))) }
}

impl Transport {
    pub fn new(ca_file: Option<&Path>) -> Result<Transport, Failure> {
        http_client_trusting(ca_file).map(Transport).map_err(|error| Failure::Unusable(error.message))
    }

    pub fn post(&self, url: &Url) -> RequestBuilder {
        self.0.post(url.clone()).header(http::header::ACCEPT, "application/json")
    }

    pub async fn send(&self, request: reqwest::Result<Request>) -> Result<HttpResponse, Failure> {
        let request = request.map_err(|error| Failure::Unusable(innermost(&error)))?;
        let url = request.url().to_string();
        require_protected(&url)?;
        let broken = |error: reqwest::Error| {
            let cause = innermost(&error);
            let hint = if cause.contains("UnknownIssuer") { "; name its CA's certificate in oidc.ca_file" } else { "" };
            Failure::Unreachable(format!("{url}: {cause}{hint}"))
        };
        let mut response = self.0.execute(request).await.map_err(broken)?;
        let status = response.status();
        if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS {
            return Err(Failure::Unreachable(format!("{url}: {status}")));
        }
        let mut answer = HttpResponse::new(Vec::new());
        *answer.status_mut() = status;
        while let Some(chunk) = response.chunk().await.map_err(broken)? {
            answer.body_mut().extend_from_slice(&chunk);
            if answer.body().len() > ANSWER_BYTES {
                return Err(Failure::Unusable(format!("{url}: the answer is over {} MiB", ANSWER_BYTES >> 20)));
            }
        }
        Ok(answer)
    }
}

impl<'c> AsyncHttpClient<'c> for Transport {
    type Error = Failure;
    type Future = BoxFuture<'c, Result<HttpResponse, Failure>>;

    fn call(&'c self, request: HttpRequest) -> Self::Future {
        Box::pin(self.send(Request::try_from(request)))
    }
}
