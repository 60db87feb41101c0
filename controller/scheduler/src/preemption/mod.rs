//! Taking nodes from jobs whose leases are over: `rule` says whom, and `search` finds the cheapest of them.

mod rule;
mod search;

pub(crate) use rule::{Circumstances, Ground, Rule, Rules, is_large, victims};
pub(crate) use search::{Eviction, VictimSearch};
