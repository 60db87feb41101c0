//! What discovery needs of a rackem cluster.

use std::sync::Arc;

use async_trait::async_trait;
use rackem_topology::Topologies;

use crate::{Member, Nudge, Result};

/// What a node's daemon has reported.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Tray {
    pub member: Member,
    /// `ClusterUUID.CliqueId`.
    pub domain: Option<String>,
    /// The operator's name for its block.
    pub block: Option<String>,
    pub is_down: bool,
}

impl Tray {
    /// How it differs from what it was, if in a way that bears on the topology.
    pub fn news(&self, earlier: Option<&Tray>) -> Option<String> {
        let what = match earlier {
            None => "joined",
            Some(earlier) if earlier == self => return None,
            Some(earlier) if earlier.domain != self.domain => "reported another NVLink domain",
            Some(earlier) if earlier.is_down == self.is_down => "has other settings",
            Some(_) if self.is_down => "went down",
            Some(_) => "came back",
        };
        Some(format!("{} {what}", self.member.node))
    }
}

#[async_trait]
pub trait Cluster: Send + Sync {
    /// Those that are down too, since a dead tray is still in its rack.
    async fn trays(&self) -> Result<Vec<Tray>>;

    /// Calls `nudge` with each tray's [`Tray::news`], until it is dropped.
    async fn watch(&self, nudge: Nudge);

    /// Only inside its leading controller.
    fn scheduler(&self) -> Option<&dyn Scheduler> {
        None
    }
}

#[async_trait]
pub trait Scheduler: Send + Sync {
    fn discovered(&self) -> Arc<Topologies>;

    /// Returns once the change is replicated.
    async fn redraw(&self, discovered: Topologies) -> Result<()>;
}
