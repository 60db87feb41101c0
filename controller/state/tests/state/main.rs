//! The rules of `State::apply`, by subject.

mod access;
mod apply;
mod condition_lists;
mod constraints;
mod discovery;
mod gates;
mod gates_at_random;
mod ledger;
mod people;
mod preemption;
mod priority;
mod restart_rules;
mod steps;
mod update;
mod usage;
