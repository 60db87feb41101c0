//! Oracle's request signatures, which follow draft-cavage-http-signatures-08.

use std::time::SystemTime;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use reqwest::RequestBuilder;
use sha2::{Digest, Sha256};

use crate::providers::cloud::keys::Key;
use crate::web::{innermost, sensitive};
use crate::{Error, Result};

const TARGET: &str = "(request-target)";

pub struct Signer {
    pub tenancy: String,
    pub key_id: String,
    pub key: Key,
}

impl Signer {
    /// For a GET, or the POST of JSON that federates an instance. Oracle's SDKs sign that one without `host`.
    pub fn sign(&self, request: RequestBuilder) -> Result<RequestBuilder> {
        let (client, request) = request.build_split();
        let mut request = request.map_err(|error| Error::invalid(innermost(&error)))?;
        let url = request.url();
        let query = url.query().map(|query| format!("?{query}")).unwrap_or_default();
        let target = format!("{} {}{query}", request.method().as_str().to_lowercase(), url.path());
        let mut signed = vec![("date", httpdate::fmt_http_date(SystemTime::now())), (TARGET, target)];
        match request.body().and_then(|body| body.as_bytes()) {
            None => signed.push(("host", url.authority().into())),
            Some(body) => signed.extend([
                ("content-length", body.len().to_string()),
                ("content-type", "application/json".into()),
                ("x-content-sha256", BASE64_STANDARD.encode(Sha256::digest(body))),
            ]),
        }
        let text = Vec::from_iter(signed.iter().map(|(name, value)| format!("{name}: {value}"))).join("\n");
        let authorization = format!(
            r#"Signature algorithm="rsa-sha256",headers="{}",keyId="{}",signature="{}",version="1""#,
            Vec::from_iter(signed.iter().map(|(name, _)| *name)).join(" "),
            self.key_id,
            BASE64_STANDARD.encode(self.key.sign(&text)?),
        );
        for (name, value) in signed.into_iter().filter(|(name, _)| *name != TARGET) {
            request.headers_mut().insert(name, value.parse().map_err(Error::invalid)?);
        }
        Ok(RequestBuilder::from_parts(client, request).header("authorization", sensitive(&authorization)?))
    }
}
