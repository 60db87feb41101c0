//! The commands that keep two attempts of a job from running at once.

use crate::{NodeName, Seat, Span};

/// Makes a new panel the current one.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Appoint {
    pub witnesses: Vec<Seat>,
    pub permit: Span,
}

/// No permit of this panel, or of an earlier one, is left.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Retire {
    pub generation: u64,
}

/// Takes a node's exemption from fencing a step further.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Exempt {
    pub node: NodeName,
    pub step: ExemptStep,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ExemptStep {
    Grant,
    Revoke,
    /// The node has acted on the revocation.
    End,
}

/// The permits of a node that is down have lapsed, and no witness can renew them.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Fence {
    pub node: NodeName,
}
