//! Which team goes first.

mod fair_tree;
mod report;
mod standings;

pub(crate) use fair_tree::FairTree;
pub use report::{Standing, standings};
pub(crate) use standings::Standings;
