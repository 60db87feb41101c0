//! The nodes that a gang has kept, and which of them are its spares when it restarts.

use rackem_state::{ChannelId, Job, Member};

use crate::cluster::{Candidate, NodeId, Snapshot};
use crate::placement::{FreeNow, Gang, Outlook, Role, member};

/// Those that the job could run on once its own tasks have left them. Sorted.
pub(super) fn kept_nodes(job: &Job, role: &Role, candidate: &Candidate, snapshot: &Snapshot) -> Vec<NodeId> {
    let mut nodes = snapshot.capacity.nodes.ids_of(job.kept.iter().flat_map(|kept| kept.iter()));
    nodes.retain(|node| {
        let info = &snapshot.capacity.nodes[*node];
        info.in_service
            && role.need(*node).is_some_and(|need| snapshot.state().has_room(&info.node, job.id, need, |_| false))
            && !snapshot.timeline.is_barred(*node, candidate, snapshot.now())
    });
    nodes
}

/// `nodes` are of the job's next shape, which has no spares if it has kept its nodes.
pub(crate) fn gang_of(job: &Job, nodes: Vec<Member>, candidate: &Candidate, snapshot: &Snapshot) -> Gang {
    if job.kept.is_none() || job.spec.shape.spares == 0 {
        return Gang::of(&job.spec.shape, nodes);
    }
    Gang { spares: spares_left(job, &nodes, candidate, snapshot).unwrap_or_default(), members: nodes }
}

/// The kept nodes that it has no rank for, and then free ones that nobody is waiting for.
fn spares_left(job: &Job, members: &[Member], candidate: &Candidate, snapshot: &Snapshot) -> Option<Vec<Member>> {
    let (nodes, shape) = (&snapshot.capacity.nodes, job.next_shape());
    let role = Role::new(&shape, &snapshot.capacity).ok()?;
    let ranked = nodes.ids_of(members.iter().map(|one| &one.node));
    let mut pool = kept_nodes(job, &role, candidate, snapshot);
    pool.retain(|node| role.need(*node).is_some_and(|need| nodes[*node].node.free().covers(need)));
    let mut free = FreeNow::new(snapshot, candidate).offers(&role);
    free.retain(|offer| offer.available && !pool.contains(&offer.node));
    pool.extend(free.iter().map(|offer| offer.node));
    pool.retain(|node| !ranked.contains(node));

    let unit_of = |node: NodeId| role.terrain.unit_of(node).filter(|_| shape.segment.is_some());
    let mut spares = Vec::new();
    for (segment, piece) in (0..).zip(ranked.chunks(shape.piece() as usize)) {
        let beside =
            pool.extract_if(.., |node| unit_of(*node) == unit_of(piece[0])).take(job.spec.shape.spares as usize);
        spares.extend(beside.filter_map(|node| member(&role, node, nodes[node].node.free(), segment, ChannelId(0))));
    }
    Some(spares)
}
