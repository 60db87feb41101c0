//! What a gang that keeps its nodes does next: start again, take replacements, wait, or join the queue.

use std::collections::BTreeSet;

use rackem_state::{Job, JobState, Member, Time};

use super::gaps::GapSearch;
use super::spares::{gang_of, kept_nodes};
use super::window;
use crate::cluster::jobs::has_budgets;
use crate::cluster::{Candidate, Delays, NodeId};
use crate::decision::Decision;
use crate::placement::{Claimants, FreeNow, Only, Placement, Request, Role, With, equip, short_of_channels};
use crate::preemption::{Circumstances, Eviction, Rule};
use crate::{caps, sizes};

struct Restart<'a> {
    job: &'a Job,
    request: &'a Request<'a>,
    candidate: Candidate<'a>,
    /// The kept nodes that are of use. Sorted.
    own: Vec<NodeId>,
    is_early: bool,
    at: Circumstances<'a>,
}

pub(crate) fn find(
    job: &Job,
    candidate: Candidate,
    rule: &Rule,
    claimants: &Claimants,
    deadline: Option<Time>,
    at: Circumstances,
) -> Decision {
    let (snapshot, shape, is_early) = (at.snapshot, job.next_shape(), window::is_early(job, at.tuning));
    let Ok(request) = Request::of(&shape, &snapshot.capacity) else { return Decision::Disband };
    let with_pool = Candidate { may_use_pool: candidate.may_use_pool || is_early, ..candidate };
    let own = kept_nodes(job, &request, &Candidate { delays: Delays::All, ..with_pool }, snapshot);
    // It was stopped late in its lease, and its nodes are promised to another gang.
    if !is_early && own.len() > kept_nodes(job, &request, &with_pool, snapshot).len() {
        return Decision::Disband;
    }
    let restart = Restart { job, request: &request, candidate: with_pool, own, is_early, at };
    let may_wait = deadline.is_some_and(|time| snapshot.now() < time);
    let otherwise = if may_wait { Decision::Wait } else { Decision::Disband };
    if job.state == JobState::Stopping {
        // The queue would take a free tray while the survivors stop.
        let nodes = snapshot.capacity.nodes.names(&restart.free_replacements());
        return if may_wait && !nodes.is_empty() { Decision::Keep(nodes) } else { otherwise };
    }
    let rule = has_budgets(snapshot.state()).then_some(rule);
    let mended = || restart.mend(|gaps| gaps.run(rule));
    let Some(eviction) = restart.at_last_size().or_else(mended).or_else(|| restart.anew()) else { return otherwise };
    match restart.members_on(&eviction.placement) {
        Some(members) if eviction.victims.is_empty() => {
            let members = restart.enlarged(&eviction.placement).unwrap_or(members);
            Decision::Start(gang_of(job, members, &candidate, snapshot))
        }
        _ if short_of_channels(&request, &eviction.placement, claimants, &eviction.victims).is_some() => otherwise,
        _ => Decision::Preempt(eviction),
    }
}

impl<'a> Restart<'a> {
    /// The role's members in the last attempt, as far as the size that is asked for goes.
    fn old_members(&self, role: &Role) -> &'a [Member] {
        let members = self.job.attempt().map_or(&[][..], |attempt| attempt.members_of(role.id));
        &members[..role.size().min(members.len())]
    }

    fn old_nodes(&self, role: &Role) -> Vec<NodeId> {
        self.at.snapshot.capacity.nodes.ids_of(self.old_members(role).iter().map(|member| &member.node))
    }

    /// A vacant rank still names its last node, which may have come back at another rank.
    fn reassigned(&self, role: &Role) -> BTreeSet<usize> {
        let members = self.old_members(role);
        let mut ranked = BTreeSet::from_iter(members.iter().filter(|one| !one.vacant).map(|one| &one.node));
        (0..members.len()).filter(|rank| members[*rank].vacant && !ranked.insert(&members[*rank].node)).collect()
    }

    /// A node that was kept for one role may be shared with other jobs, and have too little left for another.
    fn has_room(&self, role: &Role, node: NodeId) -> bool {
        let (state, info) = (self.at.snapshot.state(), &self.at.snapshot.capacity.nodes[node]);
        role.need(node).is_some_and(|need| state.has_room(&info.node, self.job.id, need, |_| false))
    }

    /// `is_open` keeps it off the other roles' nodes.
    fn gaps<'s>(&'s self, role: &'s Role<'a>, is_open: &'s dyn Fn(NodeId) -> bool) -> GapSearch<'s> {
        let own = Vec::from_iter(self.own.iter().copied().filter(|node| is_open(*node) && self.has_room(role, *node)));
        let Restart { at, candidate, is_early, .. } = *self;
        GapSearch {
            at,
            role,
            candidate,
            old: self.old_nodes(role),
            reassigned: self.reassigned(role),
            own,
            is_early,
            is_open,
        }
    }

    fn free_replacements(&self) -> Vec<NodeId> {
        if self.job.spec.roles.is_empty() {
            self.gaps(&self.request.roles[0], &|_| true).free_replacements()
        } else {
            Vec::new()
        }
    }

    /// Fills each role's gaps, and leaves every other node its rank.
    fn mend(&self, search: impl Fn(&GapSearch) -> Option<Eviction>) -> Option<Eviction> {
        let (attempt, nodes) = (self.job.attempt()?, &self.at.snapshot.capacity.nodes);
        let (mut placement, mut victims) = (Placement(Vec::new()), BTreeSet::new());
        for role in &self.request.roles {
            let later = attempt.core().filter(|one| one.role > role.id && !self.request.shape.role(one.role).rides);
            let others =
                BTreeSet::from_iter(nodes.ids_of(later.map(|one| &one.node)).into_iter().chain(placement.nodes()));
            let home = self.old_nodes(role).first().map(|node| role.terrain.unit_of(*node));
            let home = home.filter(|_| self.request.shape.block_group(role.id).is_some());
            let is_open = |node| !others.contains(&node) && home.is_none_or(|home| role.terrain.unit_of(node) == home);
            let found = search(&self.gaps(role, &is_open))?;
            placement.0.extend(found.placement.0);
            victims.extend(found.victims);
        }
        self.request.can_lie(&placement).then(|| Eviction { placement, victims: victims.into_iter().collect() })
    }

    /// Roles that cannot be mended one by one may still fit together, on the kept nodes and the free ones.
    fn anew(&self) -> Option<Eviction> {
        let nodes = &self.at.snapshot.capacity.nodes;
        let kept = nodes.ids_of(self.job.kept.iter().flat_map(|kept| kept.iter()));
        // A node that is only silent is not worth a move.
        if self.job.spec.roles.is_empty() || kept.iter().any(|node| nodes[*node].is_away()) {
            return None;
        }
        let placement = self.request.place(&With(FreeNow::new(self.at.snapshot, &self.candidate), &self.own))?;
        let mut roles = self.request.roles.iter().zip(&placement.0);
        let has_room = roles.all(|(role, nodes)| nodes.iter().all(|node| self.has_room(role, *node)));
        has_room.then_some(Eviction { placement, victims: Vec::new() })
    }

    /// Its members, if all of these nodes are free now and their domains have channels.
    fn members_on(&self, placement: &Placement) -> Option<Vec<Member>> {
        let members = equip(self.request, placement, |info| info.node.free()).ok()?;
        (members.len() == placement.nodes().len()).then_some(members)
    }

    /// The job as it takes nodes beyond its smallest size.
    fn large_candidate(&self) -> Candidate<'a> {
        sizes::for_large_start(self.job, Candidate { may_use_pool: false, ..self.candidate }, self.at)
    }

    /// The kept nodes that it may have beyond its smallest size. Sorted.
    fn own_for(&self, candidate: &Candidate) -> Vec<NodeId> {
        let snapshot = self.at.snapshot;
        self.own.iter().copied().filter(|node| !snapshot.timeline.is_barred(*node, candidate, snapshot.now())).collect()
    }

    /// A job with a range that does not resize has kept all of its nodes. They keep their ranks if free ones fill the gaps.
    fn at_last_size(&self) -> Option<Eviction> {
        if !self.job.spec.shape.has_range() || self.job.spec.resize.is_some() {
            return None;
        }
        let (attempt, candidate) = (self.job.attempt()?, self.large_candidate());
        let roles = self.request.roles.iter().map(|role| role.at_size(attempt.members_of(role.id).len()));
        let request = Request { roles: roles.collect(), ..*self.request };
        let whole = Restart { request: &request, candidate, own: self.own_for(&candidate), is_early: false, ..*self };
        let fill = |gaps: &GapSearch| {
            let found = gaps.fill(None)?;
            let mut ranks = found.placement.nodes().into_iter().enumerate();
            let has_moved = ranks.any(|(rank, new)| gaps.survivor(rank).is_some_and(|old| old != new));
            // A role with no segments moves as a whole, which its size is not worth.
            (gaps.role.shape.segment.is_some() || !has_moved).then_some(found)
        };
        whole.mend(fill).filter(|mended| self.members_on(&mended.placement).is_some())
    }

    /// A job with a range of sizes takes what else there is, for the ranks after these.
    fn enlarged(&self, core: &Placement) -> Option<Vec<Member>> {
        // One that had to give way before it had even started would only take the same nodes again.
        let was_too_large = self.job.resized_attempt().is_some_and(|last| last.committed_at.is_none());
        if was_too_large || !sizes::starts_large(&self.job.spec) {
            return None;
        }
        let (snapshot, candidate) = (self.at.snapshot, self.large_candidate());
        let is_unused = |node: NodeId| !snapshot.capacity.nodes[node].is_borrowed;
        let own = self.own_for(&candidate);
        let outlook = With(Only(FreeNow::new(snapshot, &candidate), &is_unused), &own);
        if !snapshot.state().has_caps() {
            return self.members_on(&self.request.extend(core, &outlook));
        }
        let shape = caps::largest_shape(self.job, &snapshot.capacity).map_roles(|role| role.with_spares(0));
        let larger = Request::of(&shape, &snapshot.capacity).ok()?.extend(core, &outlook);
        self.members_on(&larger).filter(|members| caps::may_have(self.job, members, &snapshot.capacity))
    }
}
