//! Decides whether a discovery is believable enough to replace the last good version.

use std::collections::BTreeSet;

use crate::{Error, Instance, Member, Model, Result};

/// In a small cluster, a tray or two is a large part.
const FEW: usize = 2;

/// `asked` is the request's own node set, if it has one. Nodes that it leaves out are not missed.
pub fn check(last: &Model, new: &Model, asked: &[Member], max_shrink_percent: u8) -> Result<()> {
    let asked = BTreeSet::from_iter(asked.iter().map(|member| &member.node));
    let count = |model: &Model, has: fn(&Instance) -> bool| {
        model.instances().iter().filter(|one| has(one) && (asked.is_empty() || asked.contains(&one.node))).count()
    };
    if count(new, Instance::is_placed) == 0 {
        return Err(Error::upstream(
            "discovery found no switch and no NVLink domain for any node, so nothing was published",
        ));
    }
    for (what, has) in [("a switch", Instance::has_switch as fn(&_) -> _), ("an NVLink domain", Instance::has_domain)] {
        let (before, now) = (count(last, has), count(new, has));
        let lost = before.saturating_sub(now);
        if lost > FEW && lost * 100 > before * usize::from(max_shrink_percent) {
            return Err(Error::upstream(format!(
                "discovery found {what} for {now} nodes, down from {before}, so the last good version stays; if that \
                 is right, accept it with --accept-shrink, or \"acceptShrink\": true in a request"
            )));
        }
    }
    Ok(())
}
