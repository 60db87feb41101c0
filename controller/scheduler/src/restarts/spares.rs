//! The nodes that a gang has kept, and its spares: those that it restarts with, and new ones while it runs.

use std::collections::BTreeSet;

use rackem_state::{ChannelId, Job, Member, Place, Shape, State};

use super::window::resizes_within_lease;
use crate::caps;
use crate::cluster::jobs::ENDLESS;
use crate::cluster::{Candidate, NodeId, Snapshot};
use crate::placement::{FreeNow, Gang, Outlook, Request, Role, member};

/// Those that the job could run on once its own tasks have left them. Sorted.
pub(super) fn kept_nodes(job: &Job, request: &Request, candidate: &Candidate, snapshot: &Snapshot) -> Vec<NodeId> {
    let mut nodes = snapshot.capacity.nodes.ids_of(job.kept.iter().flat_map(|kept| kept.iter()));
    // A window closes a whole node, even for a job that is to share it. A resize gets no new time, so it delays nobody.
    let is_entitled = resizes_within_lease(job, snapshot.state(), snapshot.now());
    nodes.retain(|node| {
        let info = &snapshot.capacity.nodes[*node];
        let mut needs = request.roles.iter().filter_map(|role| role.need(*node));
        info.in_service
            && needs.any(|need| snapshot.state().has_room(&info.node, job.id, need, |_| false))
            && (is_entitled || !snapshot.timeline.is_barred(*node, candidate, snapshot.now()))
    });
    nodes
}

/// `nodes` are of the job's next shape, which has no spares if it has kept its nodes.
pub(crate) fn gang_of(job: &Job, nodes: Vec<Member>, candidate: &Candidate, snapshot: &Snapshot) -> Gang {
    if job.kept.is_none() || !job.spec.shape.has_spares() {
        return Gang::of(&job.spec.shape, nodes);
    }
    let shape = job.next_shape();
    let Ok(request) = Request::of(&shape, &snapshot.capacity) else {
        return Gang { members: nodes, spares: Vec::new() };
    };
    let kept = kept_nodes(job, &request, candidate, snapshot);
    let mut spares = find(&job.spec.shape, &request, (&nodes, &[]), &kept, &FreeNow::new(snapshot, candidate));
    // Other jobs may have taken the part of a cap that its lost spares had.
    if !caps::may_have(job, &[&nodes[..], &spares[..]].concat(), &snapshot.capacity) {
        spares.retain(|spare| job.kept.as_ref().is_some_and(|names| names.contains(&spare.node)));
    }
    Gang { spares, members: nodes }
}

/// Whether its running attempt has used or lost any.
pub(crate) fn lacks_spares(job: &Job, state: &State) -> bool {
    let wanted: u32 = job.spec.shape.placed_roles().map(|(_, role)| role.spares * role.pieces()).sum();
    state.at_level(3)
        && job.active_attempt().is_some_and(|attempt| attempt.started && attempt.spares.len() < wanted as usize)
}

/// Free nodes in place of the spares that a running attempt lacks.
pub(crate) fn refill(job: &Job, snapshot: &Snapshot) -> Vec<Member> {
    // A spare on a node that is promised to another gang would get the whole job preempted.
    let candidate = &Candidate { length: ENDLESS, may_use_pool: false, ..Candidate::of(job, snapshot.state()) };
    let Some(attempt) = job.active_attempt() else { return Vec::new() };
    let shape = ranked_shape(job);
    let Ok(request) = Request::of(&shape, &snapshot.capacity) else { return Vec::new() };
    let mut spares =
        find(&job.spec.shape, &request, (&attempt.members, &attempt.spares), &[], &FreeNow::new(snapshot, candidate));
    // A segment that waits for nodes may move to another block.
    spares.retain(|spare| {
        let first = Place { role: spare.role, rank: spare.segment * shape.role(spare.role).piece() };
        let is_own = |node: &rackem_state::Node| node.holds.iter().any(|hold| hold.attempt.job == job.id);
        let is_claimed = job.slice_claims().any(|(name, _)| *name == spare.node);
        attempt.slices.is_active_at(first)
            && !is_claimed
            && !snapshot.state().node(&spare.node).is_some_and(|node| is_own(node))
    });
    spares
}

/// For placing the spares and replacements of a running job. They stand in even for a node that it must have.
pub(crate) fn ranked_shape(job: &Job) -> Shape {
    job.spec.shape.map_roles(|role| {
        let nodelist = if role.adds_to_nodelist() { Vec::new() } else { role.nodelist.clone() };
        Shape { nodelist, ..role.with_spares(0) }
    })
}

/// For each segment, the spares that it lacks: `kept` nodes with no rank, and then free ones that nobody is waiting for.
fn find(
    asked: &Shape,
    request: &Request,
    (members, had): (&[Member], &[Member]),
    kept: &[NodeId],
    free: &FreeNow,
) -> Vec<Member> {
    let nodes = &request.capacity.nodes;
    let mut taken = BTreeSet::from_iter(nodes.ids_of(members.iter().chain(had).map(|one| &one.node)));
    let mut spares = Vec::new();
    for role in request.roles.iter().filter(|role| asked.role(role.id).spares > 0) {
        let offered = free.offers(role).into_iter().filter(|offer| offer.available).map(|offer| offer.node);
        let is_free = |node: &NodeId| role.need(*node).is_some_and(|need| nodes[*node].node.free().covers(need));
        let pool = Vec::from_iter(kept.iter().copied().chain(offered).filter(is_free));
        let own = Vec::from_iter(members.iter().filter(|one| one.role == role.id));
        for first in own.into_iter().step_by(role.shape.piece() as usize).take_while(|_| !pool.is_empty()) {
            let has = had.iter().filter(|spare| (spare.role, spare.segment) == (role.id, first.segment)).count();
            let home = nodes.id(&first.node).and_then(|node| block_of(role, node));
            let is_beside = |node: &&NodeId| block_of(role, **node) == home && taken.insert(**node);
            let beside = pool.iter().filter(is_beside).take(asked.role(role.id).spares as usize - has);
            spares.extend(
                beside.filter_map(|node| member(role, *node, nodes[*node].node.free(), first.segment, ChannelId(0))),
            );
        }
    }
    spares
}

fn block_of(role: &Role, node: NodeId) -> Option<usize> {
    role.terrain.unit_of(node).filter(|_| role.shape.segment.is_some())
}
