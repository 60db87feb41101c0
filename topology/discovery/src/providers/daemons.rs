//! The provider `rackem`: the NVLink domains that our own node daemons report.

use std::collections::BTreeSet;
use std::sync::Arc;

use async_trait::async_trait;

use super::Provider;
use crate::{Cluster, Instance, Member, Nudge, Result, Tray};

pub struct Daemons(pub Arc<dyn Cluster>);

/// Where no tray of a named block has multi-node NVLink, the operator's word is all that there is.
pub fn instances(trays: &[Tray]) -> Vec<Instance> {
    let linked: BTreeSet<_> = trays.iter().filter(|tray| tray.domain.is_some()).map(|tray| &tray.block).collect();
    let instance = |Tray { member, domain, block, .. }: &Tray| Instance {
        id: member.id().into(),
        node: member.node.clone(),
        region: member.region.clone(),
        domain: domain.clone().or_else(|| block.clone().filter(|_| !linked.contains(block))),
        ..Instance::default()
    };
    trays.iter().map(instance).collect()
}

#[async_trait]
impl Provider for Daemons {
    async fn discover(&self, _: &[Member]) -> Result<Vec<Instance>> {
        Ok(instances(&self.0.trays().await?))
    }

    fn lists_nodes(&self) -> bool {
        true
    }

    async fn watch(&self, nudge: Nudge) {
        self.0.watch(nudge).await;
    }
}
