//! When and where a job grows. It takes only idle nodes that every other job has passed over.

use rackem_state::{Job, JobSpec, Resize, RoleId, Shape, Span, Time};

use crate::cluster::{Candidate, NodeId, Snapshot};
use crate::placement::{FreeNow, Only, Placement, Request, Role, With};
use crate::preemption::Circumstances;
use crate::restarts::ranked_shape;
use crate::restarts::slices::Vicinity;

/// Whether its attempts begin with as many nodes as fit. One that resizes live grows from its least instead.
pub(crate) fn starts_large(spec: &JobSpec) -> bool {
    spec.shape.has_range() && spec.resize != Some(Resize::Live)
}

/// For how long a node must be needed by nobody, to be worth starting on and leaving again.
fn least_stay(job: &Job, at: Circumstances) -> Span {
    Span(job.notice(at.snapshot.state().policy()).0 + at.tuning.restart_cost.0)
}

/// Extras keep off every window that is near, whatever their job's rank or lease.
fn as_extra<'a>(job: &'a Job, length: Span) -> Candidate<'a> {
    Candidate::owned_like(job, length)
}

/// The job as it starts at its largest. If it resizes, any node that it has not kept may turn out to be an extra.
pub(crate) fn for_large_start<'a>(job: &'a Job, own: Candidate<'a>, at: Circumstances) -> Candidate<'a> {
    if job.spec.resize.is_none() {
        return own;
    }
    let rank = crate::cluster::jobs::Rank { job: job.id, ..as_extra(job, own.length).rank };
    Candidate { rank, ..as_extra(job, own.length.max(least_stay(job, at))) }
}

fn is_unused(node: NodeId, snapshot: &Snapshot) -> bool {
    let info = &snapshot.capacity.nodes[node];
    info.is_idle() && !info.is_borrowed
}

/// Nodes for the role's next extras, up to about `most` of them, segment by segment.
pub(crate) fn grow_live(job: &Job, role: RoleId, most: usize, at: Circumstances) -> Option<Vec<Vec<NodeId>>> {
    let (snapshot, shape, attempt) = (at.snapshot, ranked_shape(job), job.active_attempt()?);
    let next = job.next_extra(role, snapshot.now()).filter(|next| next.not_before <= Some(snapshot.now()))?;
    let vicinity = Vicinity::of(job, &shape, &next, snapshot)?;
    let has = attempt.members_of(role).iter().filter(|member| !member.extra || !member.vacant).count() as u32;
    let lacks = shape.role(role).largest().saturating_sub(has).min(most as u32) / next.nodes * next.nodes;
    let segment = vicinity.role.terrain.has_blocks().then_some(next.nodes);
    let own = Shape { most: Some(lacks).filter(|most| *most > next.nodes), ..vicinity.shape_of(next.nodes, segment) };
    let (candidate, avoided) =
        (as_extra(job, least_stay(job, at)), snapshot.capacity.nodes.ids_of(next.false_starts.last()));
    let request = Request::of(&own, &snapshot.capacity).ok()?;
    let place = |avoided: &[NodeId]| {
        let is_open = |node| is_unused(node, snapshot) && vicinity.has(node) && !avoided.contains(&node);
        request.place_largest(&Only(FreeNow::new(snapshot, &candidate), &is_open))
    };
    let nodes = place(&avoided).or_else(|| (!avoided.is_empty()).then(|| place(&[]))?)?.nodes();
    Some(nodes.chunks(next.nodes as usize).map(<[NodeId]>::to_vec).collect())
}

/// When a job that has grown by restarting may do so again.
pub(crate) fn next_growth(job: &Job, at: Circumstances) -> Option<Time> {
    let mut stops = job.attempts.iter().rev().filter_map(|earlier| earlier.stopped.as_ref());
    stops.find(|stopped| stopped.grows).map(|last| last.at + at.tuning.growth_interval)
}

/// The size that a job could restart at now, if that would make up for the restart. One that is held would not start again.
pub(crate) fn size_worth_a_restart(job: &Job, at: Circumstances) -> Option<usize> {
    let (snapshot, now, nodes) = (at.snapshot, at.snapshot.now(), &at.snapshot.capacity.nodes);
    let may_grow =
        |attempt: &&rackem_state::Attempt| attempt.started && !attempt.slices.is_finishing && job.held_by.is_none();
    let attempt = job.active_attempt().filter(may_grow)?;
    let own = {
        let mut own = nodes.ids_of(attempt.members.iter().map(|member| &member.node));
        own.sort_unstable();
        own.dedup();
        own
    };
    let left = job.spec.time_limit.and_then(|limit| attempt.deadline(limit)).map_or(Span::MAX, |end| end.since(now));
    let horizon = left.min(at.tuning.growth_horizon);
    let lease = attempt.lease_end().map_or(left, |end| end.since(now));
    let cost = least_stay(job, at);
    // What the restart will ask of its nodes, and the time for which the new ones are counted on.
    let candidate = as_extra(job, Span(horizon.max(lease).0 + cost.0));
    if own.iter().any(|node| !nodes[*node].in_service || snapshot.timeline.is_barred(*node, &candidate, now)) {
        return None;
    }
    let shape = crate::caps::largest_shape(job, &snapshot.capacity);
    let request = Request::of(&shape, &snapshot.capacity).ok()?;
    let is_open = |node| is_unused(node, snapshot);
    let core_of = |role: &Role| nodes.ids_of(attempt.members_of(role.id).iter().take(role.size()).map(|one| &one.node));
    let core = Placement(request.roles.iter().map(core_of).collect());
    let larger = request.extend(&core, &With(Only(FreeNow::new(snapshot, &candidate), &is_open), &own)).nodes().len();
    let work = |nodes: usize, time: u64| nodes as u128 * u128::from(time);
    (work(larger, horizon.0.saturating_sub(cost.0)) > work(own.len(), horizon.0)).then_some(larger)
}
