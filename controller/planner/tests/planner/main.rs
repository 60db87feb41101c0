//! The planner and the state together, with made-up nodes on a virtual clock.

mod backfill;
mod blame;
mod brute_force;
mod charging;
mod fencing;
mod gates;
mod histories;
mod lifecycle;
mod mending;
mod own_priority;
mod placement;
mod preemption;
mod promises;
mod repairs;
mod restarts;
mod rig;
mod stalls;
mod warnings;
