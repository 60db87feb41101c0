//! The hostlists of the gangs that are preparing. Every node of a gang is sent the same one, so it is made once.

use std::collections::BTreeMap;
use std::sync::Mutex;

use rackem_state::{AttemptId, Member, State};
use rackem_topology::hostlist;

/// Up to this many names are folded faster than they are looked up.
const FEW: usize = 4;

#[derive(Default)]
pub struct Gangs(Mutex<Known>);

#[derive(Default)]
struct Known {
    lists: BTreeMap<AttemptId, String>,
    /// How many were left when those that no longer prepare were last removed.
    kept: usize,
}

impl Gangs {
    pub fn hostlist(&self, state: &State, id: AttemptId, members: &[Member]) -> String {
        let fold = || hostlist::fold(members.iter().map(|member| member.node.as_str()));
        if members.len() <= FEW {
            return fold();
        }
        let mut known = self.0.lock().expect("a panic stops the process");
        if known.lists.len() > 2 * known.kept {
            let is_preparing = |id: AttemptId| {
                let attempt = state.live_job(id).and_then(|job| job.live_attempt());
                attempt.is_some_and(|(_, attempt)| attempt.committed_at.is_none())
            };
            known.lists.retain(|id, _| is_preparing(*id));
            known.kept = known.lists.len();
        }
        known.lists.entry(id).or_insert_with(fold).clone()
    }
}
