//! Whose fault a failure is. Every rule for that is here, and each goes by evidence from more than one place.
//!
//! | Module | Question |
//! |---|---|
//! | `starts` | A job cannot start on a node. Is that the node's fault, or the job's? |
//! | `casualties` | Nodes fail under a job. Is the job bringing them down? |
//! | `crashes` | A job's tasks have crashed. Did a node's fabric or GPU cause that? |
//! | `black_holes` | Job after job fails at once on a node. Is that the node's fault, or the jobs'? |
//! | `checks` | A check fails on a node. Is it the node, or the script or a service that all nodes share? |
//! | `suspicion` | Do these crashes call for a group check? What becomes of a node that is found bad? |
//! | `search` | A group check fails. Is it one of the group's nodes, their block, or the check? |

mod allowance;
mod black_holes;
mod casualties;
mod checks;
mod crashes;
pub mod search;
mod slices;
mod starts;
mod suspicion;

use allowance::Allowance;
pub(crate) use casualties::Casualties;
pub use checks::widespread_troubles;
pub(crate) use checks::{Checks, is_by_script};
pub(crate) use crashes::Crashes;
pub(crate) use slices::{end_wait, judge_idle_attempt, judge_slice};
pub(crate) use starts::{FalseStart, Starts, diverted_until, end_diversion};
pub(crate) use suspicion::{accused, convictions, crash_to_test, investigate_crash, standing_conviction};

/// What goes wrong in the same way on this many nodes is taken to have one cause, which is not theirs.
const FEW: usize = 3;
