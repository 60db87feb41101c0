//! Which key speaks for each node and login host.

use std::fmt;

use serde::Serialize;

use crate::{AttemptId, Digest, NodeName, Refusal, RefusalKind, State, Time};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum HostKind {
    Node,
    /// It may vouch for its Unix users.
    Login,
}

/// What a certificate names.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Host {
    pub kind: HostKind,
    pub name: NodeName,
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", if self.kind == HostKind::Node { "node" } else { "login host" }, self.name)
    }
}

/// A host's key outlasts its certificates, so that is what is recorded and revoked.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Certificate {
    pub host: Host,
    /// The hash of its public key. `None`, as is `expires_at`, if it was revoked before it was ever shown.
    pub key: Option<Digest>,
    pub enrolled_at: Time,
    /// Of the latest one issued.
    pub expires_at: Option<Time>,
    pub revoked_at: Option<Time>,
    /// Of the newest CA that the host is known to trust.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub ca_generation: u32,
}

impl State {
    pub fn certificate(&self, host: &Host) -> Option<&Certificate> {
        self.certificates.get(host)
    }

    /// The nodes' by name, and then the login hosts'.
    pub fn certificates(&self) -> impl Iterator<Item = &Certificate> {
        self.certificates.values()
    }

    /// Whether a node that the cluster does not have is barred from joining, as one that has been removed is.
    pub fn is_shut_out(&self, node: &NodeName) -> bool {
        self.at_level(3) && self.is_revoked(node)
    }

    pub(crate) fn is_revoked(&self, node: &NodeName) -> bool {
        let host = Host { kind: HostKind::Node, name: node.clone() };
        self.certificate(&host).is_some_and(|known| known.revoked_at.is_some())
    }

    /// A node that holds this attempt, and whose certificate has been revoked.
    pub fn revoked_member(&self, id: AttemptId) -> Option<&NodeName> {
        let holds_it = |name: &&NodeName| self.node(name).is_some_and(|node| node.holds_of(id).next().is_some());
        self.revoked_nodes.iter().find(holds_it)
    }

    /// Whether this key, which the CA has certified, still speaks for the host.
    ///
    /// `cluster init` certifies nodes before there is a state, so a node's first key is taken on the CA's word.
    /// During a rotation that word may be a thief's.
    pub fn check_key(&self, host: &Host, key: &Digest) -> Result<(), Refusal> {
        let why = match self.certificate(host) {
            None if host.kind == HostKind::Node && self.ca_rotation().is_none() => return Ok(()),
            None => "is not known to the cluster",
            Some(known) if known.revoked_at.is_some() => "has been revoked",
            Some(known) if known.key != Some(*key) => "is not the one that was last enrolled",
            Some(_) => return Ok(()),
        };
        Err(RefusalKind::Denied.because(format!(
            "the certificate of {host} {why}; run `rackem enrol` there, with a token from `rackem cluster join-token --replace`"
        )))
    }
}
