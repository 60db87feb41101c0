//! Finds nodes for one slice of a running attempt, which has lost one of its own.
//!
//! The order is a gang's: a spare, a free tray in its block, one whose jobs can be preempted, and another block. The
//! slice delays no promise, and waits for as long as the rest of its job runs.

use std::collections::{BTreeMap, BTreeSet};

use rackem_state::command::{AllocateSlice, ClaimForSlice, SliceStep};
use rackem_state::{Attempt, AttemptId, Job, Member, Place, Shape, Slice, SliceState, Span, Time};

use super::gaps::GapSearch;
use super::spares::ranked_shape;
use crate::cluster::jobs::{end_of, has_budgets};
use crate::cluster::{Candidate, NodeId, Snapshot};
use crate::debug_pool;
use crate::placement::{Placement, Role, member};
use crate::preemption::{Circumstances, Eviction, Ground, Rules};

/// How long a slice looks only at other nodes than those on which it could not start.
const AVOIDANCE: Span = Span::secs(10);

/// Whether the scheduler has anything to find for it. One that has crashed may yet end its job.
pub(crate) fn needs_nodes(slice: &Slice) -> bool {
    !slice.extra
        && (slice.state == SliceState::Waiting || (slice.state == SliceState::Stopping && slice.stopped_for_node))
}

/// When it may find more than it has, with no other event.
pub(crate) fn wakes(slice: &Slice) -> impl Iterator<Item = Time> {
    slice.not_before.into_iter().chain((!slice.false_starts.is_empty()).then_some(slice.since + AVOIDANCE))
}

/// A running job, for nodes that it would have until the end of its lease.
pub(crate) fn candidate<'a>(job: &'a Job, snapshot: &Snapshot) -> Candidate<'a> {
    let (state, now) = (snapshot.state(), snapshot.now());
    let is_endless = !has_budgets(state) && job.spec.time_limit.is_none();
    let whole = Candidate::of(job, state);
    Candidate { length: if is_endless { whole.length } else { end_of(job, state, now).since(now) }, ..whole }
}

/// The nodes that a slice may take, as its role and the rest of its job lie.
pub(crate) struct Vicinity<'a> {
    pub role: Role<'a>,
    id: AttemptId,
    /// A slice of the core may take the nodes of the job's own extras.
    is_core: bool,
    claimed: BTreeSet<NodeId>,
    /// The units that it is kept to, if it is, and those that it is kept out of.
    within: Option<BTreeSet<usize>>,
    outside: BTreeSet<usize>,
}

impl<'a> Vicinity<'a> {
    /// `shape` is the job's [`ranked_shape`].
    pub fn of(job: &Job, shape: &'a Shape, slice: &Slice, snapshot: &'a Snapshot) -> Option<Vicinity<'a>> {
        let ((id, attempt), nodes) = (job.live_attempt()?, &snapshot.capacity.nodes);
        let role = Role::of(shape, slice.first.role, &snapshot.capacity).ok()?;
        let (own, terrain) = (role.shape, role.terrain);
        let units = |is_chosen: &dyn Fn(Place, &Member) -> bool| {
            let chosen = attempt.placed_members().filter(|(place, member)| {
                !slice.has(*place) && !shape.role(place.role).rides && is_chosen(*place, member)
            });
            let ids = nodes.ids_of(chosen.map(|(_, member)| &member.node));
            BTreeSet::from_iter(ids.into_iter().filter_map(|node| terrain.unit_of(node)))
        };
        let segment = own.segment_of(slice.first.rank as usize);
        let of_role = || units(&|place, member| place.role == role.id && !member.vacant);
        let within = if !terrain.has_blocks() {
            BTreeSet::new()
        } else if own.segment.is_some_and(|size| slice.nodes < size) {
            units(&|place, member| place.role == role.id && member.segment == segment)
        } else if let Some(group) = shape.block_group(role.id) {
            units(&|place, member| group.contains(&place.role) && !member.vacant)
        } else if own.consolidate || (own.segment.is_none() && own.largest() as usize <= terrain.one_block) {
            of_role()
        } else {
            BTreeSet::new()
        };
        let outside = if own.spread && slice.nodes >= own.step() { of_role() } else { BTreeSet::new() };
        let others = job.slice_claims().map(|(name, _)| name).filter(|name| !slice.claim.contains(name));
        let claimed = nodes.ids_of(others).into_iter().collect();
        Some(Vicinity {
            role,
            id,
            is_core: !slice.extra,
            claimed,
            within: Some(within).filter(|units| !units.is_empty()),
            outside,
        })
    }

    /// Of the nodes that are not in the job's core.
    pub fn has(&self, node: NodeId) -> bool {
        let is_there =
            |unit| !self.outside.contains(&unit) && self.within.as_ref().is_none_or(|units| units.contains(&unit));
        self.role.need(node).is_some()
            && self.role.terrain.unit_of(node).is_some_and(is_there)
            && !self.claimed.contains(&node)
            && self.role.capacity.nodes[node].node.holds_of(self.id).all(|hold| hold.extra && self.is_core)
    }

    /// Of so many nodes, for choosing among those that [`Vicinity::has`].
    pub fn shape_of(&self, nodes: u32, segment: Option<u32>) -> Shape {
        let Shape { ask, partition, exclusive, spread, .. } = self.role.shape;
        let spread = *spread && segment.is_some();
        Shape {
            nodes,
            segment,
            ask: *ask,
            partition: partition.clone(),
            exclusive: *exclusive,
            spread,
            ..Shape::default()
        }
    }

    /// The slice's members on these nodes, if all of them are free now and their domains have channels.
    pub fn equip(&self, shape: &Shape, attempt: &Attempt, slice: &Slice, nodes: &[NodeId]) -> Option<Vec<Member>> {
        let (state, infos, mut channels) = (self.role.capacity.state(), &self.role.capacity.nodes, BTreeMap::new());
        let limit = nodes.iter().map(|node| infos[*node].node.inventory.imex_channels).min()?;
        let equip = |(place, node): (Place, &NodeId)| {
            let (info, segment) = (&infos[*node], self.role.shape.segment_of(place.rank as usize));
            let channel = *channels.entry(&info.domain).or_insert_with(|| {
                let shared = state.shared_channel(shape, attempt, (place.role, segment), &info.node);
                shared.or_else(|| state.free_channels(&info.domain, limit).next())
            });
            let is_left = !info.node.working_holds().any(|hold| hold.attempt == self.id);
            let channel = channel.filter(|channel| channel.0 < limit && is_left)?;
            member(&self.role, *node, info.node.free_for(self.id), segment, channel)
        };
        slice.places().zip(nodes).map(equip).collect()
    }
}

/// What it has that it can use again: its survivors, its segment's spares, and what it has claimed. Sorted.
fn own_nodes(job: &Job, attempt: &Attempt, slice: &Slice, role: &Role) -> Vec<NodeId> {
    let (nodes, state) = (&role.capacity.nodes, role.capacity.state());
    let survivors = attempt.members_in(slice).iter().filter(|member| !member.vacant);
    let segment = role.shape.segment_of(slice.first.rank as usize);
    let spares = attempt.spares.iter().filter(|spare| (spare.role, spare.segment) == (role.id, segment));
    let has_room = |node: &NodeId| {
        role.need(*node).is_some_and(|need| state.has_room(&nodes[*node].node, job.id, need, |_| false))
    };
    let mut own = nodes.ids_of(survivors.chain(spares).map(|member| &member.node));
    own.extend(nodes.ids_of(&slice.claim).into_iter().filter(has_room));
    own.retain(|node| nodes[*node].in_service && role.need(*node).is_some());
    own.sort_unstable();
    own.dedup();
    own
}

/// The nodes of each extra, if extras are all that the job has running and the placement would stop them all.
fn last_extras(job: &Job, attempt: &Attempt, placement: &Placement, snapshot: &Snapshot) -> Vec<Vec<NodeId>> {
    if job.active_places().any(|place| attempt.member_at(place).is_some_and(|member| !member.extra)) {
        return Vec::new();
    }
    let (nodes, taken) = (&snapshot.capacity.nodes, BTreeSet::from_iter(placement.nodes()));
    let active = attempt.slices.list.iter().filter(|slice| slice.extra && slice.state.is_active());
    let extras = active.map(|slice| nodes.ids_of(attempt.members_in(slice).iter().map(|member| &member.node)));
    let staying = Vec::from_iter(extras.filter(|own| !own.iter().any(|node| nodes[*node].is_claimed)));
    let takes_all = staying.iter().all(|own| own.iter().any(|node| taken.contains(node)));
    if takes_all { staying } else { Vec::new() }
}

/// Nodes of the debug pool, if that can move. It prefers a block's last idle trays, which may be all that a slice can
/// use.
fn over_pool(gaps: GapSearch) -> Option<Eviction> {
    let Circumstances { snapshot, running, .. } = gaps.at;
    if gaps.candidate.may_use_pool || snapshot.timeline.debug_pool().is_empty() {
        return None;
    }
    let candidate = Candidate { may_use_pool: true, ..gaps.candidate };
    let found = GapSearch { candidate, ..gaps }.run(None)?;
    let mut taken = snapshot.capacity.nodes.names(&found.placement.nodes());
    taken.sort_unstable();
    debug_pool::can_leave(&taken, snapshot, running).then_some(found)
}

/// How far a search for a slice's nodes goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Search {
    FreeNodes,
    /// Also those whose jobs it may preempt.
    Victims,
}

/// Its next step, unless it waits.
pub(crate) fn find(job: &Job, slice: &Slice, extent: Search, at: Circumstances) -> Option<SliceStep> {
    let (snapshot, nodes, now) = (at.snapshot, &at.snapshot.capacity.nodes, at.snapshot.now());
    let ((id, attempt), shape) = (job.live_attempt()?, ranked_shape(job));
    let vicinity = Vicinity::of(job, &shape, slice, snapshot)?;
    let own_shape = vicinity.shape_of(slice.nodes, vicinity.role.shape.segment.filter(|size| *size <= slice.nodes));
    let role = Role::new(&own_shape, &snapshot.capacity).ok()?;

    let has_lease = has_budgets(snapshot.state()) && attempt.lease_end() > Some(now);
    let rule = (has_lease && extent == Search::Victims).then(|| Rules::default().of(Ground::Restart, job, at));
    let candidate = Candidate { may_use_pool: has_lease, ..candidate(job, snapshot) };
    let nearest = |avoided: &[NodeId]| {
        let mut own = own_nodes(job, attempt, slice, &vicinity.role);
        own.retain(|node| !avoided.contains(node));
        let old = nodes.ids_of(attempt.members_in(slice).iter().map(|member| &member.node));
        let is_open = |node| vicinity.has(node) && !avoided.contains(&node);
        let gaps = GapSearch {
            at,
            reassigned: Default::default(),
            role: &role,
            candidate,
            old,
            own,
            is_early: false,
            is_open: &is_open,
        };
        gaps.run(rule.as_ref()).or_else(|| over_pool(gaps))
    };
    // Any other way is better than one that leaves the job with nothing running.
    let search = |avoided: &[NodeId]| {
        let first = nearest(avoided)?;
        let last = last_extras(job, attempt, &first.placement, snapshot);
        last.iter().find_map(|spared| nearest(&[avoided, spared].concat())).or(Some(first))
    };
    let avoided = nodes.ids_of(&slice.false_starts);
    let may_return = !avoided.is_empty() && now >= slice.since + AVOIDANCE;
    let Some(Eviction { placement, victims }) = search(&avoided).or_else(|| may_return.then(|| search(&[]))?) else {
        let nothing = ClaimForSlice { nodes: Vec::new(), victims: Vec::new() };
        return (!slice.claim.is_empty()).then_some(SliceStep::Claim(nothing));
    };
    let chosen = placement.nodes();
    let is_due = slice.state == SliceState::Waiting && slice.not_before <= Some(now) && victims.is_empty();
    if is_due && let Some(members) = vicinity.equip(&shape, attempt, slice, &chosen) {
        return Some(SliceStep::Allocate(AllocateSlice { members }));
    }
    let mut new =
        Vec::from_iter(chosen.into_iter().filter(|node| nodes[*node].node.holds_of(id).all(|hold| hold.extra)));
    new.sort_unstable();
    let victims = Vec::from_iter(victims.iter().filter_map(|job| Some(at.running.get(*job)?.id)));
    let claim = ClaimForSlice { nodes: nodes.names(&new), victims };
    (claim.nodes != slice.claim || !claim.victims.is_empty()).then_some(SliceStep::Claim(claim))
}
