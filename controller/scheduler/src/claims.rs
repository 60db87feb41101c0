//! Starts a job on the nodes that it has claimed, once its victims have left them.

use rackem_state::{Hold, Liveness, Span};

use crate::caps;
use crate::cluster::{Candidate, NodeId, Purpose, Snapshot, start_margin};
use crate::decision::Decision;
use crate::placement::{Claimant, Request, Role, equip};
use crate::restarts::gang_of;

/// The best first, so that a claim stands as its worst node does.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Readiness {
    Ready,
    Vacating,
    Lost,
}

pub(crate) fn find(Claimant { job, nodes }: &Claimant, candidate: &Candidate, snapshot: &Snapshot) -> Decision {
    let shape = job.next_shape();
    let Ok(request) = Request::of(&shape, &snapshot.capacity) else { return Decision::Release };
    let placement = request.split(nodes);
    let roles = request.roles.iter().zip(&placement.0);
    let own = roles.flat_map(|(role, nodes)| nodes.iter().map(move |node| readiness(*node, role, candidate, snapshot)));
    let blocks = if shape.exclusive { request.main_role().terrain.with_their_blocks(nodes) } else { Vec::new() };
    match own.chain(blocks.iter().map(|node| emptiness(*node, snapshot))).max() {
        // Its nodes may have changed blocks since.
        Some(Readiness::Ready) if request.can_lie(&placement) => {}
        Some(Readiness::Vacating) => return Decision::Wait,
        _ => return Decision::Release,
    }
    if caps::waits_for_extras(job, &snapshot.capacity) {
        return Decision::Wait;
    }
    // Others may have had its channels first, on their way out.
    let waited = job.claim.as_ref().map_or(Span::ZERO, |claim| snapshot.now().since(claim.due));
    match equip(&request, &placement, |info| info.node.free()) {
        Ok(members) => Decision::Start(gang_of(job, members, candidate, snapshot)),
        Err(_) if waited < start_margin(snapshot.state()) => Decision::Wait,
        Err(_) => Decision::Release,
    }
}

fn readiness(node: NodeId, role: &Role, candidate: &Candidate, snapshot: &Snapshot) -> Readiness {
    let info = &snapshot.capacity.nodes[node];
    let Some(need) = role.need(node).filter(|_| info.node.is_healthy()) else { return Readiness::Lost };
    // What is free may be all that the node will have, and another claimant's too.
    if !snapshot.state().has_room(&info.node, candidate.rank.job, need, |_| false) {
        return Readiness::Lost;
    }
    // A node that is only silent will soon have answered or be down.
    let room = if info.in_service && info.node.free().covers(need) { Readiness::Ready } else { Readiness::Vacating };
    let windows = snapshot.timeline.conflicts(node, candidate, snapshot.now()).map(|window| match window.purpose {
        Purpose::Exclusive(other) if snapshot.is_leaving(other) => Readiness::Vacating,
        Purpose::Exclusive(_) => Readiness::Lost,
        _ => Readiness::Ready,
    });
    windows.fold(room, Readiness::max)
}

/// Of a node in an exclusive job's block.
fn emptiness(node: NodeId, snapshot: &Snapshot) -> Readiness {
    let node = &snapshot.capacity.nodes[node].node;
    let holds = node.holds.iter().filter(|_| node.liveness != Liveness::Down);
    let readiness = |hold: &Hold| if snapshot.state().is_going(hold) { Readiness::Vacating } else { Readiness::Lost };
    holds.map(readiness).fold(Readiness::Ready, Readiness::max)
}
