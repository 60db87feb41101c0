//! What the Kubernetes providers and engines share: the client, the objects that it reads, and the rules for names.

mod client;
mod exec;
pub mod names;
mod object;
mod selector;
mod watch;
mod write;

pub use client::{Cluster, Detail, NODES};
pub use exec::PodSet;
pub use object::Object;
pub use selector::Selector;
pub use write::Write;

use crate::{Params, Result};

/// A parameter that is itself a table, whose keys may be spelled as freely as the parameters' are.
pub fn table(params: &Params, key: &str) -> Result<Params> {
    Ok(Params::default().with_callers(&params.get(key)?.unwrap_or_default(), None))
}
