//! The witnesses, who tell a node whether a silence is the controllers' outage or its own partition.

use serde::Serialize;

use crate::{Hold, NodeName, Span, State};

/// The nodes that may renew a permit when no leader does, and the permit's length.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Panel {
    /// The log index of its appointment.
    pub generation: u64,
    pub witnesses: Vec<Seat>,
    pub permit: Span,
}

/// One witness.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Seat {
    pub node: NodeName,
    /// Where it answers other nodes.
    pub host: String,
    pub port: u32,
}

/// A node that cannot reach the witnesses renews its own permits, so it cannot be fenced.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Exemption {
    /// The log index at which it was taken back. It ends once the node has acted on that.
    pub revoked_at: Option<u64>,
}

impl Hold {
    /// Whether its tasks run under a permit that is not known to have lapsed for good.
    pub fn awaits_fence(&self) -> bool {
        self.panel.is_some() && !self.fenced
    }
}

impl State {
    /// Oldest first. All but the last are kept because a silent node may still go by them.
    pub fn panels(&self) -> &[Panel] {
        &self.header.panels
    }

    /// The one that nodes are told of. `None` below feature level 3.
    pub fn panel(&self) -> Option<&Panel> {
        self.panels().last()
    }
}
