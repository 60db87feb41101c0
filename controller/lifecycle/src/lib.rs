//! The lives of attempts and nodes: when a gang may start and must stop, when to give up on a node, and whose fault a
//! failure is. The [`Planner`] makes those decisions, and then has the scheduler say who runs where.
//!
//! Pure, like the state: reports and the time go in, commands come out. None of it is replicated,
//! and `apply` refuses a decision that has gone stale, so policy can change without a new feature
//! level. A new leader starts a new [`Planner`], which rebuilds all that it knows from the state and
//! from the nodes' next reports.

mod adoption;
mod blame;
mod conditions;
mod explain;
mod fencing;
mod gangs;
mod investigations;
mod liveness;
mod orders;
mod planner;
mod ras;
mod repairs;
mod report;
mod stalls;
mod training;

pub use blame::{search, widespread_troubles};
pub use conditions::{Condition, REVOKED, conditions, node_reason};
pub use explain::{Why, after_start, ending, reason, resizing, slice_ending, slice_name, why};
pub use fencing::Testimony;
pub use liveness::{heartbeat_interval, suspect_after};
pub use orders::{CONFIRMATION_AGE, Order, RepairOrder, orders, pace, permitted, reboot_order, repair_order};
pub use planner::{Planner, SchedulerFault};
pub use ras::{RankFault, Ras, Standstill, Suspect};
pub use report::{
    Activity, Blame, Communicator, Progress, Repaired, Report, ReportedFailure, Share, StallHook, WitnessReport,
};
pub use training::{StepReport, StepReportKind};
