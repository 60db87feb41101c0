//! Amazon's `DescribeInstanceTopology`, signed with SigV4.

mod credentials;

use std::time::SystemTime;

use async_trait::async_trait;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use reqwest::{RequestBuilder, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use self::credentials::{Chain, Keys};
use super::Cloud;
use super::listing::{Api, Regional, all_pages, page_size, present, regional_url, tiers};
use crate::providers::Provider;
use crate::web::{Answer, Web, sensitive};
use crate::{Credentials, Error, Instance, Member, Params, Result};

/// That one call may name.
const MAX_IDS: usize = 100;

struct Aws {
    web: Web,
    endpoint: Option<Url>,
    page_size: String,
    chain: Chain,
}

pub fn open(params: &Params, credentials: &Credentials) -> Result<Box<dyn Provider>> {
    let is_throttled =
        |answer: &Answer| matches!(error_code(answer).as_deref(), Some("RequestLimitExceeded" | "Throttling"));
    let aws = Aws {
        web: Web::from_params(params)?.throttled_if(is_throttled),
        endpoint: params.url("endpoint")?,
        chain: Chain::new(params, credentials)?,
        page_size: page_size(params, 100, 1..=100)?.to_string(),
    };
    Regional::open(aws, params, None)
}

/// An enum, so that the root's name is checked and other XML is not read as an empty page.
#[derive(Deserialize)]
enum Reply {
    #[serde(rename = "DescribeInstanceTopologyResponse", rename_all = "camelCase")]
    Page {
        #[serde(default)]
        instance_set: Set<Item>,
        next_token: Option<String>,
    },
}

#[derive(Default, Deserialize)]
struct Set<T> {
    #[serde(default = "Vec::new")]
    item: Vec<T>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Item {
    instance_id: String,
    /// Root first.
    #[serde(default)]
    network_node_set: Set<String>,
    capacity_block_id: Option<String>,
}

#[async_trait]
impl Api for Aws {
    const CLOUD: Option<Cloud> = Some(Cloud::Aws);

    async fn list(&self, region: &str, wanted: &[&Member]) -> Result<Vec<Instance>> {
        let url = service_url(self.endpoint.as_ref(), "ec2", region)?;
        let keys = self.chain.keys(&self.web, region).await?;
        let can_name = wanted.len() <= MAX_IDS && wanted.iter().all(|member| member.id().starts_with("i-"));
        let ids = wanted.iter().zip(1..).map(|(member, number)| (format!("InstanceId.{number}"), member.id()));
        let (ids, all) = (Vec::from_iter(ids), [("MaxResults".into(), self.page_size.as_str())]);
        let (url, keys) = (&url, &keys);
        let describe = |choice| {
            all_pages(move |token| async move { instances(self.ask(url, region, keys, choice, token).await?) })
        };
        if can_name && !ids.is_empty() {
            let answer = self.ask(url, region, keys, &ids, None).await?;
            // One instance that has been terminated fails a call that names it.
            if !error_code(&answer).is_some_and(|code| code.starts_with("InvalidInstanceID.")) {
                return match instances(answer)? {
                    (instances, None) => Ok(instances),
                    (_, Some(_)) => describe(&ids[..]).await,
                };
            }
        }
        describe(&all).await
    }
}

impl Aws {
    async fn ask(
        &self,
        url: &Url,
        region: &str,
        keys: &Keys,
        choice: &[(String, &str)],
        token: Option<String>,
    ) -> Result<Answer> {
        let mut form = vec![("Action", "DescribeInstanceTopology"), ("Version", "2016-11-15")];
        form.extend(choice.iter().map(|(key, value)| (key.as_str(), *value)));
        form.extend(token.as_deref().map(|token| ("NextToken", token)));
        self.web.answer(|client| signed(client.post(url.clone()).form(&form), keys, region)).await
    }
}

/// A page's, and the next page's token.
fn instances(answer: Answer) -> Result<(Vec<Instance>, Option<String>)> {
    let Reply::Page { instance_set, next_token } = xml(answer)?;
    let instance = |item: Item| Instance {
        id: item.instance_id,
        tiers: tiers(item.network_node_set.item.into_iter().rev()),
        domain: present(item.capacity_block_id),
        ..Instance::default()
    };
    Ok((instance_set.item.into_iter().map(instance).collect(), next_token))
}

fn service_url(configured: Option<&Url>, service: &str, region: &str) -> Result<Url> {
    regional_url(
        configured,
        service,
        region,
        if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" },
    )
}

fn signed(request: RequestBuilder, keys: &Keys, region: &str) -> Result<RequestBuilder> {
    fn unsigned(_: impl std::error::Error) -> Error {
        Error::invalid("these AWS credentials cannot sign a request")
    }
    let (client, request) = request.build_split();
    let request = request.map_err(unsigned)?;
    let Keys { access_key_id, secret_access_key, token } = keys.clone();
    let identity =
        aws_credential_types::Credentials::new(access_key_id, secret_access_key, token, None, "rackem").into();
    let params = SigningParams::builder().identity(&identity).region(region).name("ec2").time(SystemTime::now());
    let params = params.settings(SigningSettings::default()).build().map_err(unsigned)?.into();
    let headers = request.headers().iter().filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?)));
    let body = SignableBody::Bytes(request.body().and_then(|body| body.as_bytes()).unwrap_or_default());
    let signable = SignableRequest::new("POST", request.url().as_str(), headers, body).map_err(unsigned)?;
    let (instructions, _) = sign(signable, &params).map_err(unsigned)?.into_parts();
    let add = |request: RequestBuilder, (name, value)| Ok(request.header(name, sensitive(value)?));
    instructions.headers().try_fold(RequestBuilder::from_parts(client, request), add)
}

fn error_code(answer: &Answer) -> Option<String> {
    let body = std::str::from_utf8(&answer.body).ok().filter(|_| !answer.status.is_success())?;
    let (code, _) = body.split_once("<Code>")?.1.split_once("</Code>")?;
    (code.len() <= 64 && code.chars().all(|c| c.is_ascii_alphabetic() || c == '.')).then(|| code.into())
}

/// Of a refusal only the code is quoted, since its text may repeat the request. STS's answer is all secrets.
fn xml<T: DeserializeOwned>(answer: Answer) -> Result<T> {
    let code = error_code(&answer).unwrap_or_else(|| "no error code".into());
    let answer = answer.quiet_success().map_err(|error| Error::upstream(format!("{error}: {code}")))?;
    quick_xml::de::from_reader(&answer.body[..])
        .map_err(|_| Error::upstream(format!("{}: the answer is not the XML expected", answer.call)))
}
