//! A cluster as discovery sees it from outside, through the client file.

use std::collections::BTreeMap;
use std::time::Duration;

use rackem_client::Client;
use rackem_client::api::{Node, NodeState};
use rackem_discovery::{Cluster, Error, Member, Nudge, Result, Tray};
use tokio::sync::OnceCell;

const POLL: Duration = Duration::from_secs(5);

/// The client file is read only if a provider or the node set needs the cluster.
#[derive(Default)]
pub struct Remote(OnceCell<Client>);

fn tray(node: Node) -> Tray {
    let is_down = node.state() == NodeState::Down;
    let Node { name, nvlink_domain: domain, instance, region, .. } = node;
    Tray { member: Member { node: name, instance, region }, domain, block: None, is_down }
}

#[async_trait::async_trait]
impl Cluster for Remote {
    async fn trays(&self) -> Result<Vec<Tray>> {
        let client = self.0.get_or_try_init(async || Client::from_env()).await.map_err(Error::invalid)?;
        let nodes = client.nodes().await.map_err(Error::upstream)?;
        if nodes.stale {
            return Err(Error::upstream("the controllers have no quorum, so their list of nodes may be stale"));
        }
        Ok(nodes.value.into_iter().map(tray).collect())
    }

    async fn watch(&self, nudge: Nudge) {
        let mut seen = BTreeMap::new();
        loop {
            // A regeneration raises the alarm if the cluster stays out of reach.
            for tray in self.trays().await.unwrap_or_default() {
                tray.news(seen.get(&tray.member.node)).inspect(|news| nudge(news));
                seen.insert(tray.member.node.clone(), tray);
            }
            tokio::time::sleep(POLL).await;
        }
    }
}
