//! The nodes of an attempt. A launch names them in a hostlist, which only those who need every name expand.

use std::borrow::Cow;

use rackem_proto::node::Launch;
use rackem_topology::hostlist;

/// A plan that was stored at feature level 2 has the names one by one.
fn list(launch: &Launch) -> Cow<'_, str> {
    if launch.hostlist.is_empty() { launch.nodes.join(",").into() } else { (&launch.hostlist).into() }
}

/// In rank order.
pub fn nodes(launch: &Launch) -> Vec<String> {
    hostlist::expand(&list(launch)).unwrap_or_default()
}

/// The first `count` of [`nodes`].
pub fn first(launch: &Launch, count: usize) -> Vec<String> {
    hostlist::first(&list(launch), count).unwrap_or_default()
}
