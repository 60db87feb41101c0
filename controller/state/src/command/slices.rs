//! The commands that change a part of an attempt while the rest runs on.

use crate::{AttemptId, Failure, LaunchNumber, Member, NodeName, Outcome, Place, Ports};

/// Takes one slice a step further.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ChangeSlice {
    pub attempt: AttemptId,
    pub first: Place,
    /// That of its first member when the step was decided, or 0 if it had none.
    pub launch: LaunchNumber,
    pub step: SliceStep,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum SliceStep {
    Claim(ClaimForSlice),
    Allocate(AllocateSlice),
    Commit(CommitSlice),
    MarkStarted(MarkSliceStarted),
    Stop(StopSlice),
    Settle(SettleSlice),
}

/// Replaces the slice's claim, and stops attempts whose leases have ended; both or neither.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ClaimForSlice {
    pub nodes: Vec<NodeName>,
    pub victims: Vec<AttemptId>,
}

/// Gives nodes to a slice that waits, or by which the job grows.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AllocateSlice {
    pub members: Vec<Member>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CommitSlice {
    pub ports: Vec<FoundPorts>,
}

/// What one member has found.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FoundPorts {
    pub place: Place,
    pub ports: Ports,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct MarkSliceStarted {}

/// For a slice that is stopping after a crash, `NodeFailed` makes that crash the node's doing.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StopSlice {
    /// Only an extra can be `Preempted`.
    pub outcome: Outcome,
    pub failure: Option<Failure>,
    /// In words, who or what needs its place.
    pub by: Option<String>,
}

/// Goes on without the slice's stragglers, which keep their holds.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SettleSlice {}

/// Stops an attempt, and keeps its core for another of a different size.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ResizeGang {
    pub attempt: AttemptId,
    /// In words, who or what needs the place of its extras, or the size that it is to grow to.
    pub by: String,
    pub grows: bool,
}

/// Gives a running attempt spares in place of those that it has used or lost.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AddSpares {
    pub attempt: AttemptId,
    pub spares: Vec<Member>,
}

/// Some of the attempt's tasks are done, so nodes that joined it now would come too late.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct EndGrowth {
    pub attempt: AttemptId,
}
