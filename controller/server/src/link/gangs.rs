//! What every node of a gang is sent alike, made once: its hostlists, and its membership.
//!
//! A gang is named in one hostlist with every number folded, such as `r[1-555]t[01-18]`. Its length follows the gaps among
//! the names, and not their count. Names with no pattern do not fold.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use rackem_proto::api::JobNode;
use rackem_proto::node as pb;
use rackem_state::{Attempt, AttemptId, Job, Member, State};
use rackem_topology::hostlist;
use serde::Serialize;

use super::desired::wire_id;
use crate::views::parts;

/// Up to this many names are folded faster than they are looked up.
const FEW: usize = 4;

/// An attempt's nodes at one generation.
pub struct Roster {
    /// Of all members.
    pub hostlist: String,
    pub roles: Vec<pb::RoleNodes>,
}

#[derive(Default)]
pub struct Gangs {
    rosters: Mutex<Known<Roster>>,
    memberships: Mutex<Known<pb::Membership>>,
}

struct Known<T> {
    by_attempt: BTreeMap<AttemptId, (u64, Arc<T>)>,
    /// How many were left when those of attempts that are over were last removed.
    kept: usize,
}

impl<T> Default for Known<T> {
    fn default() -> Self {
        Known { by_attempt: BTreeMap::new(), kept: 0 }
    }
}

impl<T> Known<T> {
    fn get(&mut self, state: &State, id: AttemptId, generation: u64, make: impl FnOnce() -> T) -> Arc<T> {
        if self.by_attempt.len() > 2 * self.kept {
            self.by_attempt.retain(|id, _| state.live_job(*id).is_some());
            self.kept = self.by_attempt.len();
        }
        match self.by_attempt.get(&id).filter(|(known, _)| *known == generation) {
            Some((_, value)) => value.clone(),
            None => {
                let value = Arc::new(make());
                self.by_attempt.insert(id, (generation, value.clone()));
                value
            }
        }
    }
}

fn fold(members: &[Member]) -> String {
    hostlist::fold(members.iter().map(|member| member.node.as_str()))
}

fn roster(state: &State, job: &Job, attempt: &Attempt) -> Roster {
    let role = |role: rackem_state::JobRole| {
        let own = attempt.members_of(role.id);
        let address = own.first().and_then(|first| state.node(&first.node)).map(|node| node.inventory.address.clone());
        pb::RoleNodes {
            name: role.name.unwrap_or_default().into(),
            hostlist: fold(own),
            address: address.unwrap_or_default(),
            master_port: own.first().filter(|first| !first.vacant).map_or(0, |first| first.ports.master),
        }
    };
    let roles = Vec::from_iter(job.spec.all_roles().map(role));
    let hostlists = Vec::from_iter(roles.iter().map(|role| role.hostlist.as_str()));
    Roster { hostlist: hostlists.join(","), roles }
}

/// A restarting segment waits for this, so it is written with no tree of JSON values between.
#[derive(Serialize)]
struct MembersFile<'a> {
    generation: u64,
    nodes: Vec<ListedNode<'a>>,
}

/// As in the job's JSON.
#[derive(Serialize)]
struct ListedNode<'a> {
    name: &'a str,
    block: &'a str,
    segment: u32,
    imex_channel: u32,
    gpus: &'a [u32],
    cpus: u32,
    memory_bytes: u64,
    bandwidth_mbit: u64,
    isolation: &'static str,
    role: Option<&'a str>,
    rank: u32,
    extra: bool,
    lost: bool,
}

fn listed(node: &JobNode) -> ListedNode<'_> {
    ListedNode {
        name: &node.name,
        block: &node.block,
        segment: node.segment,
        imex_channel: node.imex_channel,
        gpus: &node.gpus,
        cpus: node.cpus,
        memory_bytes: node.memory_bytes,
        bandwidth_mbit: node.bandwidth_mbit,
        isolation: if node.isolated { "enforced" } else { "none" },
        role: Some(node.role.as_str()).filter(|role| !role.is_empty()),
        rank: node.rank,
        extra: node.extra,
        lost: node.lost,
    }
}

fn members_file(job: &Job, generation: u64) -> Vec<u8> {
    let nodes = parts::nodes(job);
    let file = MembersFile { generation, nodes: nodes.iter().map(listed).collect() };
    let mut text = serde_json::to_vec(&file).expect("it is written to memory");
    text.push(b'\n');
    zstd::bulk::compress(&text, 1).expect("it is written to memory")
}

impl Gangs {
    pub fn roster(&self, state: &State, job: &Job, id: AttemptId, attempt: &Attempt) -> Arc<Roster> {
        if attempt.members.len() <= FEW {
            return Arc::new(roster(state, job, attempt));
        }
        let mut known = self.rosters.lock().expect("a panic stops the process");
        known.get(state, id, attempt.slices.generation, || roster(state, job, attempt))
    }

    /// Of the job's live attempt.
    pub fn membership(&self, state: &State, job: &Job, id: AttemptId, attempt: &Attempt) -> Arc<pb::Membership> {
        let generation = attempt.slices.generation;
        self.memberships.lock().expect("a panic stops the process").get(state, id, generation, || pb::Membership {
            id: wire_id(id.first_launch()),
            generation,
            file: members_file(job, generation),
            roles: self.roster(state, job, id, attempt).roles.clone(),
        })
    }
}
