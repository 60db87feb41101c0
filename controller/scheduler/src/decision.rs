//! What the scheduler finds for one job.

use rackem_state::NodeName;

use crate::placement::{Gang, Shortage};
use crate::preemption::Eviction;
use crate::reservations::Plan;

#[derive(Debug)]
pub(crate) enum Decision {
    Start(Gang),
    /// The victims are told to stop, and the nodes are the job's from then on.
    Preempt(Eviction),
    Reserve(Plan),
    /// It gives up its claim or its reservation.
    Release,
    /// A gang that has lost a node keeps these others too.
    Keep(Vec<NodeName>),
    /// It gives up the nodes that it has kept, and joins the queue.
    Disband,
    /// It waits for nodes that are its own already.
    Wait,
    Blocked(Shortage),
}
