//! Rotating the CA while the other lanes' faults go on, and checking afterwards that the first CA is good for nothing.

use std::fs;
use std::time::Duration;

use anyhow::{Context, ensure};
use rackem_proto::dial::Dialer;
use rackem_proto::node::PingRequest;
use rackem_proto::node::node_link_client::NodeLinkClient;
use tokio::time::timeout;

use super::Draw;
use super::controllers::{insist, within};
use crate::history::Harm;
use crate::lab::site::{NODE_HOSTS, Site};
use crate::lab::{Lab, PATIENCE, locked};

/// A rotation waits for a controller that has stopped, which may be mended only once the faults have ended.
const FOLLOWED_FOR: Duration = Duration::from_secs(30);
const PING_TIMEOUT: Duration = Duration::from_secs(5);

/// What the first tray shows.
#[derive(Clone)]
pub struct Identity {
    certificate: Vec<u8>,
    key: Vec<u8>,
}

impl Identity {
    fn read(site: &Site) -> anyhow::Result<Identity> {
        let folder = site.own_folder(*NODE_HOSTS.start());
        Ok(Identity { certificate: fs::read(folder.join("cert.pem"))?, key: fs::read(folder.join("key.pem"))? })
    }

    async fn is_accepted(&self, ca: &str, address: &str) -> bool {
        let dialer = Dialer::new(ca.as_bytes()).with_identity(&self.certificate, &self.key);
        let Ok(endpoint) = dialer.endpoint(address) else { return false };
        let mut client = NodeLinkClient::new(endpoint.connect_lazy());
        timeout(PING_TIMEOUT, client.ping(PingRequest {})).await.is_ok_and(|answer| answer.is_ok())
    }
}

pub async fn harm(draw: Draw<'_>) -> anyhow::Result<()> {
    let lab = draw.lab;
    let present = Identity::read(&lab.site)?;
    locked(&lab.first_identity).get_or_insert(present);
    let rotate = timeout(FOLLOWED_FOR, insist(lab, &["cluster", "rotate-ca"], &[]));
    // It silences no node and is no outage, so it excuses nothing.
    draw.inject("the CA".into(), Harm::Silences(Vec::new()), rotate).await.unwrap_or(Ok(()))
}

/// For a cluster that has been mended. Passes if the CA was never to be rotated.
pub async fn check_rotation(lab: &Lab) -> anyhow::Result<()> {
    let Some(first) = locked(&lab.first_identity).clone() else { return Ok(()) };
    let mut last_seen = None;
    let has_finished = within(PATIENCE, async || {
        let status = lab.client.with_patience(Duration::ZERO).cluster().await;
        last_seen = status.ok().filter(|status| !status.stale).and_then(|status| status.value.ca);
        last_seen.as_ref().is_some_and(|ca| ca.rotation.is_none() && ca.behind.is_empty())
    })
    .await;
    let ca = last_seen.context("no leader names the CA")?;
    ensure!(
        has_finished,
        "the rotation of the CA does not finish: its phase is {:?}, it waits for {:?}, and {:?} are behind",
        ca.rotation,
        ca.waiting_for,
        ca.behind
    );

    let members = locked(&lab.members).hosts.clone();
    for host in members.iter().copied().chain(NODE_HOSTS) {
        let trusted = fs::read_to_string(lab.site.own_folder(host).join("ca.pem"))?;
        ensure!(trusted == ca.certificate, "{} trusts an earlier CA", Site::name(host));
    }
    let present = Identity::read(&lab.site)?;
    for address in lab.site.endpoints(members.into_iter()) {
        // Or the refusal below could be a mere failure to connect.
        let is_reached = within(PATIENCE, async || present.is_accepted(&ca.certificate, &address).await).await;
        ensure!(is_reached, "{address} refuses a certificate of the new CA");
        ensure!(!first.is_accepted(&ca.certificate, &address).await, "{address} accepts a certificate of the first CA");
    }
    Ok(())
}
