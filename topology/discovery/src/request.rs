//! The body of `/v1/generate`.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{Credentials, Error, Member, Result};

pub const MAX_REQUEST_BYTES: usize = 32 << 20;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Request {
    pub provider: Choice,
    /// A second provider, whose NVLink domains replace the first's.
    pub domains: Choice,
    pub engine: Choice,
    /// Empty if the service is to find the nodes.
    pub nodes: Vec<Member>,
    /// Take the result even if it is empty or much smaller than the last.
    pub accept_shrink: bool,
}

/// A provider or an engine. With no name it is the service's own.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Choice {
    pub name: Option<String>,
    pub params: Map<String, Value>,
    pub credentials: Credentials,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Body {
    provider: Option<WrittenChoice>,
    domains: Option<WrittenChoice>,
    engine: Option<WrittenChoice>,
    nodes: Option<Vec<Region>>,
    #[serde(rename = "acceptShrink")]
    accept_shrink: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WrittenChoice {
    name: Option<String>,
    params: Option<Map<String, Value>>,
    /// Any value, so that a message about its type cannot quote it.
    creds: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Region {
    region: Option<String>,
    instances: Option<BTreeMap<String, String>>,
}

impl Request {
    pub fn parse(body: &[u8]) -> Result<Request> {
        let wrong = |cause: String| Error::invalid(format!("the request: {}", rackem_text::excerpt(&cause, 300)));
        if body.len() > MAX_REQUEST_BYTES {
            return Err(wrong(format!("it is larger than the limit of {} MiB", MAX_REQUEST_BYTES >> 20)));
        }
        let text = rackem_text::decode(body).map_err(|error| wrong(error.0))?.replace('\u{a0}', " ");
        let body = if text.trim().is_empty() { Ok(Body::default()) } else { serde_json::from_str(&text) };
        let Body { provider, domains, engine, nodes, accept_shrink } =
            body.map_err(|error| wrong(error.to_string()))?;
        let choice = |written: Option<WrittenChoice>| {
            let WrittenChoice { name, params, creds } = written.unwrap_or_default();
            let credentials = match &creds {
                Value::Null => Credentials::default(),
                Value::Object(values) => Credentials::new(values),
                _ => return Err(wrong("creds must be an object".into())),
            };
            let name = name.map(|name| name.trim().to_lowercase()).filter(|name| !name.is_empty());
            Ok(Choice { name, params: params.unwrap_or_default(), credentials })
        };
        let members = nodes.into_iter().flatten().flat_map(|Region { region, instances }| {
            let region = region.filter(|region| !region.is_empty());
            let member = move |(instance, node)| Member { node, instance: Some(instance), region: region.clone() };
            instances.into_iter().flatten().map(member)
        });
        let nodes = members.collect();
        Ok(Request {
            provider: choice(provider)?,
            domains: choice(domains)?,
            engine: choice(engine)?,
            nodes,
            accept_shrink,
        })
    }
}
