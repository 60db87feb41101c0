//! NVIDIA DSX's topology API, which lists switches with what is below each.

use std::collections::BTreeMap;

use async_trait::async_trait;
use rackem_text::excerpt;
use rackem_topology::Tree;
use reqwest::Url;
use serde::Deserialize;

use super::listing::{all_pages, page_size, placed, present, word};
use super::oauth;
use crate::providers::Provider;
use crate::web::{Web, below};
use crate::{Credentials, Error, Instance, Member, Params, Result, Tier};

struct Dsx {
    web: Web,
    url: Url,
    token_url: Option<Url>,
    issuer_url: Option<Url>,
    credentials: Credentials,
    page_size: String,
}

pub fn open(params: &Params, credentials: &Credentials) -> Result<Box<dyn Provider>> {
    let (web, token_url, issuer_url) = (Web::from_params(params)?, params.url("token_url")?, params.url("issuer_url")?);
    let api = below(&params.need("base_url", Params::url)?, &["v1", "topology"]);
    let url = match params.text("vpc_id")? {
        Some(vpc) => below(&api, &["vpcs", word("vpc_id", &vpc)?, "nodes"]),
        None => below(&api, &["nodes"]),
    };
    let page_size = page_size(params, 1_000, 100..=1_000)?.to_string();
    Ok(Box::new(Dsx { web, url, token_url, issuer_url, credentials: credentials.clone(), page_size }))
}

#[derive(Deserialize)]
struct Page {
    switches: Vec<BTreeMap<String, Switch>>,
    next_page_token: Option<String>,
}

#[derive(Deserialize)]
struct Switch {
    switches: Option<Vec<String>>,
    nodes: Option<Vec<Node>>,
}

#[derive(Deserialize)]
struct Node {
    node_id: String,
    accelerated_network_id: Option<String>,
}

#[async_trait]
impl Provider for Dsx {
    async fn discover(&self, wanted: &[Member]) -> Result<Vec<Instance>> {
        let access = &self.token().await?;
        // A switch and its parent may be on different pages.
        let switches = all_pages(|token| async move {
            let query = [("page_size", Some(&*self.page_size)), ("page_token", token.as_deref())];
            let page = self.web.json::<Page>(|client| {
                Ok(access
                    .iter()
                    .fold(client.get(self.url.clone()).query(&query), |request, token| request.bearer_auth(token)))
            });
            let page = page.await?;
            Ok((page.switches.into_iter().flatten().collect(), page.next_page_token))
        });
        Ok(placed(link(&switches.await?)?, wanted))
    }
}

impl Dsx {
    /// None if a proxy in front of the API authenticates us.
    async fn token(&self) -> Result<Option<String>> {
        #[derive(Deserialize)]
        struct Issuer {
            token_endpoint: String,
        }
        let (None, Some(client_id)) = (self.credentials.get("token"), self.credentials.get("client_id")) else {
            return Ok(self.credentials.get("token").map(|token| token.trim().into()));
        };
        let secret = self.credentials.need("client_secret")?;
        let url = match (&self.token_url, &self.issuer_url) {
            (Some(url), _) => url.clone(),
            (None, Some(issuer)) => {
                let url = below(issuer, &[".well-known", "openid-configuration"]);
                let issuer: Issuer = self.web.json(|client| Ok(client.get(url.clone()))).await?;
                issuer
                    .token_endpoint
                    .parse()
                    .map_err(|error| Error::upstream(error).within("the issuer's token_endpoint"))?
            }
            (None, None) => return Err(Error::invalid("a client_id needs the parameter token_url or issuer_url")),
        };
        let form =
            [("grant_type", "client_credentials"), ("client_id", client_id.trim()), ("client_secret", secret.trim())];
        oauth::grant(&self.web, &url, &form).await.map(Some)
    }
}

fn link(switches: &[(String, Switch)]) -> Result<Vec<Instance>> {
    let wrong = |switch: &str, cause: &str| Error::upstream(format!("switch {:?} {cause}", excerpt(switch, 80)));
    let mut parents = BTreeMap::new();
    for (name, switch) in switches {
        for child in switch.switches.iter().flatten() {
            if parents.insert(child, name).is_some_and(|other| other != name) {
                return Err(wrong(child, "is below two switches"));
            }
        }
    }
    let mut found = Vec::new();
    for (name, switch) in switches {
        let path = std::iter::successors(Some(name), |name| parents.get(name).copied());
        let tiers: Vec<Tier> = path.take(Tree::MAX_LEVELS + 1).map(Tier::from).collect();
        if tiers.len() > Tree::MAX_LEVELS {
            return Err(wrong(name, &format!("is in a cycle, or below more than {} tiers", Tree::MAX_LEVELS)));
        }
        found.extend(switch.nodes.iter().flatten().map(|node| Instance {
            id: node.node_id.clone(),
            tiers: tiers.clone(),
            domain: present(node.accelerated_network_id.clone()),
            ..Instance::default()
        }));
    }
    Ok(found)
}
