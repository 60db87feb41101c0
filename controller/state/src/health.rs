//! What is wrong with a node, how far its repair has got, and the repairs that are over.
//!
//! ```text
//! draining -> running -> back in service
//!    |           |            ^
//!    |           +-> needs a person
//!    +-> quarantined
//! ```
//!
//! An operator's resume leads from any phase to `checking`, and that back into service or to `draining`.

use serde::Serialize;

use crate::{Node, NodeName, State, Time};

/// What one of a node's checks has found.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Trouble {
    pub check: String,
    /// The node's jobs cannot go on. Otherwise it is a warning.
    pub fatal: bool,
    pub message: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Diagnosis {
    pub trouble: Trouble,
    pub since: Time,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub enum Phase {
    /// It takes no new work, and waits to be empty.
    Draining,
    /// It has been told to run its repair hook.
    Running,
    /// An operator has resumed it, and it has been told to check itself.
    Checking,
    /// It still returns by itself once its checks pass.
    NeedsPerson,
    /// It has had too many repairs, and stays out until it is resumed.
    Quarantined,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Repair {
    pub cause: String,
    pub fatal: bool,
    pub since: Time,
    pub phase: Phase,
    pub phase_since: Time,
    /// Why it needs a person, or is quarantined.
    pub note: String,
    /// Tells the node's orders apart. Zero before the first.
    pub order: u64,
    /// That order came from a resume.
    pub only_check: bool,
    pub needed_person: bool,
    /// A job was its cause, so it does not count against the node.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub acquitted: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct PastRepair {
    pub node: NodeName,
    pub cause: String,
    pub from: Time,
    pub until: Time,
    pub needed_person: bool,
}

impl Node {
    pub fn has_failed(&self) -> bool {
        self.repair.as_ref().is_some_and(|repair| repair.fatal)
    }

    /// The first of its worst troubles.
    pub fn worst_trouble(&self) -> Option<&Trouble> {
        self.troubles.iter().min_by_key(|found| (!found.trouble.fatal, found.since)).map(|found| &found.trouble)
    }
}

impl State {
    /// In the order that they ended.
    pub fn past_repairs(&self) -> impl Iterator<Item = &PastRepair> {
        self.past_repairs.iter()
    }
}
