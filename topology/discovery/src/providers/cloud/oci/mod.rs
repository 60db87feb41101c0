//! Oracle's compute hosts, in each availability domain of a tenancy.

mod credentials;
pub mod imds;
mod signer;

use std::collections::BTreeSet;

use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt, stream};
use reqwest::Url;
use serde::Deserialize;
use serde_json::Value;

use self::credentials::Chain;
use self::signer::Signer;
use super::Cloud;
use super::listing::{Api, Regional, all_pages, is_word, page_size, present, regional_url, tiers};
use crate::providers::Provider;
use crate::providers::numbering::number_switches;
use crate::web::{Answer, Web, below};
use crate::{Credentials, Error, Instance, Member, Params, Result};

const API_VERSION: &str = "20160918";
const REALM: &str = "oraclecloud.com";
const HOSTS_AT_ONCE: usize = 16;

struct Oci {
    web: Web,
    endpoint: Option<Url>,
    identity_endpoint: Option<Url>,
    page_size: String,
    chain: Chain,
}

pub fn open(params: &Params, credentials: &Credentials) -> Result<Box<dyn Provider>> {
    let oci = Oci {
        web: Web::from_params(params)?,
        endpoint: params.url("endpoint")?,
        identity_endpoint: params.url("identityEndpoint")?,
        chain: Chain::new(params, credentials)?,
        page_size: page_size(params, 1_000, 1..=1_000)?.to_string(),
    };
    Regional::open(oci, params, credentials.get("region").map(str::trim))
}

#[derive(Deserialize)]
struct AvailabilityDomain {
    name: String,
}

#[derive(Deserialize)]
struct Page {
    items: Vec<Host>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Host {
    id: String,
    instance_id: Option<String>,
    local_block_id: Option<String>,
    network_block_id: Option<String>,
    hpc_island_id: Option<String>,
    gpu_memory_fabric_id: Option<String>,
    /// A listing leaves it out.
    #[serde(default)]
    additional_data: Value,
}

#[async_trait]
impl Api for Oci {
    const CLOUD: Option<Cloud> = Some(Cloud::Oci);

    async fn list(&self, region: &str, wanted: &[&Member]) -> Result<Vec<Instance>> {
        let identity = regional_url(self.identity_endpoint.as_ref(), "identity", region, &format!("oci.{REALM}"))?;
        let compute = regional_url(self.endpoint.as_ref(), "iaas", region, REALM)?;
        let (url, signer) = (&below(&compute, &[API_VERSION, "computeHosts"]), &self.chain.signer(&self.web).await?);
        let tenancy = ("compartmentId", Some(signer.tenancy.as_str()));
        let domains = self.get(signer, &below(&identity, &[API_VERSION, "availabilityDomains"]), &[tenancy]).await?;
        let mut hosts = Vec::new();
        for AvailabilityDomain { name } in &domains.json::<Vec<_>>()? {
            let listed = all_pages(|token| async move {
                let query = [
                    tenancy,
                    ("availabilityDomain", Some(name)),
                    ("limit", Some(&self.page_size)),
                    ("page", token.as_deref()),
                ];
                let answer = self.get(signer, url, &query).await?;
                let next = answer.headers.get("opc-next-page").and_then(|token| token.to_str().ok());
                Ok((answer.json::<Page>()?.items, next.map(Into::into)))
            });
            hosts.extend(listed.await?);
        }
        let ids: BTreeSet<&str> = wanted.iter().map(|member| member.id()).collect();
        hosts.retain(|host| host.instance_id.as_deref().is_some_and(|id| ids.is_empty() || ids.contains(id)));
        stream::iter(hosts).map(|host| self.instance(signer, url, host)).buffered(HOSTS_AT_ONCE).try_collect().await
    }

    fn finish(found: &mut [Instance]) {
        number_switches(found);
    }
}

impl Oci {
    async fn get(&self, signer: &Signer, url: &Url, query: &[(&str, Option<&str>)]) -> Result<Answer> {
        self.web.answer(|client| signer.sign(client.get(url.clone()).query(query))).await?.success()
    }

    async fn instance(&self, signer: &Signer, hosts: &Url, listed: Host) -> Result<Instance> {
        if !is_word(&listed.id) {
            return Err(Error::upstream("the listing has a host whose id is not an OCID"));
        }
        let host: Host = self.get(signer, &below(hosts, &[&listed.id]), &[]).await?.json()?;
        let domain = present(host.gpu_memory_fabric_id);
        let rack = host.additional_data["locationDetails"]["rack"].as_str().filter(|rack| !rack.is_empty());
        Ok(Instance {
            id: host.instance_id.unwrap_or_default(),
            tiers: tiers([host.local_block_id, host.network_block_id, host.hpc_island_id]),
            sub_domain: domain.as_ref().zip(rack).map(|(domain, rack)| format!("{domain}.{rack}")),
            domain,
            ..Instance::default()
        })
    }
}
