//! NVIDIA's NMX, which knows each compute tray's NVLink domain.

use std::collections::BTreeMap;

use async_trait::async_trait;
use http::StatusCode;
use rackem_topology::NodeName;
use reqwest::Url;
use serde::Deserialize;

use crate::model::is_cluster;
use crate::providers::Provider;
use crate::web::{Answer, Web, below};
use crate::{Credentials, Error, Instance, Member, Params, Result};

/// A server, and the account there. NetQ and NMX share one.
#[derive(Clone)]
pub struct Account {
    pub web: Web,
    pub url: Url,
    pub username: String,
    pub password: String,
}

#[derive(Deserialize)]
struct ComputeNode {
    #[serde(rename = "Name")]
    name: Option<String>,
    #[serde(rename = "DomainUUID")]
    domain: Option<String>,
}

impl Account {
    pub fn from_params(params: &Params, credentials: &Credentials) -> Result<Account> {
        let (url, web) = (params.need("apiUrl", Params::url)?, Web::from_params(params)?);
        Ok(Account {
            web,
            url,
            username: credentials.need("username")?.into(),
            password: credentials.need("password")?.into(),
        })
    }
}

/// It quotes no answer, which may echo a secret. A refusal is final, since more tries could lock the account.
pub fn accepted(answer: Answer) -> Result<Answer> {
    match answer.status {
        status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => {
            Err(Error::invalid(format!("{} answered {status}: check the username and password", answer.call)))
        }
        _ => answer.quiet_success(),
    }
}

pub struct Nmx(pub Account);

pub fn open(params: &Params, credentials: &Credentials) -> Result<Box<dyn Provider>> {
    Ok(Box::new(Nmx(Account::from_params(params, credentials)?)))
}

impl Nmx {
    /// The trays that are in a domain. If NMX `is_optional`, a server without it has none.
    pub async fn trays(&self, is_optional: bool) -> Result<Vec<Instance>> {
        let Account { web, url, username, password } = &self.0;
        let url = below(url, &["nmx", "v1", "compute-nodes"]);
        let answer = web.answer(|client| Ok(client.get(url.clone()).basic_auth(username, Some(password)))).await?;
        if is_optional && answer.status == StatusCode::NOT_FOUND {
            return Ok(Vec::new());
        }
        let mut domains = BTreeMap::<String, Option<String>>::new();
        for ComputeNode { name, domain } in accepted(answer)?.json::<Vec<_>>()? {
            let name = name.filter(|name| name.parse::<NodeName>().is_ok());
            let Some((name, domain)) = name.zip(domain.filter(|uuid| is_cluster(uuid))) else { continue };
            // A name that trays of two domains have says nothing about either.
            domains.entry(name).or_insert(Some(domain.clone())).take_if(|known| *known != domain);
        }
        let trays = domains.into_iter().map(|(id, domain)| Instance { id, domain, ..Instance::default() });
        Ok(trays.filter(Instance::is_placed).collect())
    }
}

#[async_trait]
impl Provider for Nmx {
    async fn discover(&self, _wanted: &[Member]) -> Result<Vec<Instance>> {
        let trays = Some(self.trays(false).await?).filter(|trays| !trays.is_empty());
        trays.ok_or_else(|| Error::upstream("NMX lists no named compute node that is in a domain"))
    }
}
