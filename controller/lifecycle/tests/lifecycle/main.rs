//! The planner and the state together, with made-up nodes on a virtual clock.

mod attempts;
mod backfill;
mod blame;
mod changing_histories;
mod checked_histories;
mod fencing;
mod forecast;
mod gates;
mod goodput;
mod group_checks;
mod histories;
mod notifications;
mod own_priority;
mod placement;
mod preemption;
mod promises;
mod repairs;
mod restarts;
mod restarts_in_place;
mod rig;
mod roles;
mod sizes;
mod slice_orders;
mod slices;
mod stalls;
mod warnings;
