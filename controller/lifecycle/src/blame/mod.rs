//! Whose fault a failure is. Every rule for that is here, and each goes by evidence from more than one place.
//!
//! | Module | Question |
//! |---|---|
//! | `starts` | A job cannot start on a node. Is that the node's fault, or the job's? |
//! | `casualties` | Nodes fail under a job. Is the job bringing them down? |
//! | `crashes` | A job's tasks have crashed. Did a node's fabric or GPU cause that? |
//! | `black_holes` | Job after job fails at once on a node. Is that the node's fault, or the jobs'? |
//! | `checks` | A check fails on a node. Is it the node, or the script or a service that all nodes share? |

mod allowance;
mod black_holes;
mod casualties;
mod checks;
mod crashes;
mod slices;
mod starts;

use allowance::Allowance;
pub(crate) use casualties::Casualties;
pub use checks::widespread_troubles;
pub(crate) use checks::{Checks, is_by_script};
pub(crate) use crashes::Crashes;
pub(crate) use slices::{end_wait, judge_idle_attempt, judge_slice};
pub(crate) use starts::{FalseStart, Starts, diverted_until, end_diversion};

/// What goes wrong in the same way on this many nodes is taken to have one cause, which is not theirs.
const FEW: usize = 3;
