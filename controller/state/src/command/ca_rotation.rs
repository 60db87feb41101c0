//! The commands that replace the cluster's CA.

use crate::{CaStage, Digest, Host, Span};

/// Begins a rotation. If one is under way, only its `wait` changes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RotateCa {
    pub wait: Span,
}

/// Names the new CA, in place of any that has yet to reach every controller.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ProposeCa {
    pub generation: u32,
    pub fingerprint: Digest,
}

/// Every controller has reached this stage, so the next phase begins.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AdvanceRotation {
    pub from: CaStage,
}

/// The host trusts this CA and no other.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ConfirmCa {
    pub host: Host,
    pub generation: u32,
}
