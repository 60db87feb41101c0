//! The rules of `State::apply`, by subject.

mod apply;
mod discovery;
mod ledger;
mod preemption;
mod steps;
