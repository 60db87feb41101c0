//! The rules of `State::apply`, by subject.

mod apply;
mod ledger;
mod preemption;
mod steps;
