//! A slice's way from waiting to running: claim, allocate, commit, started.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::RefusalKind::{Conflict, Invalid};
use super::launch::{last_attempt, note_ports};
use super::members::{carve, check_accepted, check_distinct, stale};
use super::{Change, Refusal};
use crate::command::{AllocateSlice, ChangeSlice, ClaimForSlice, CommitSlice, SliceStep};
use crate::{
    Attempt, AttemptId, ChannelId, Job, Member, Node, Place, RESTORE, Resize, Shape, Slice, SliceState, State,
};

impl Job {
    /// The slice by which the role would grow next: the first that it lacks. It may have to wait for its `not_before`.
    pub fn next_extra(&self, role: crate::RoleId, now: crate::Time) -> Option<Slice> {
        let attempt = self.active_attempt().filter(|attempt| !attempt.slices.is_finishing)?;
        let (shape, own) = (self.spec.shape.role(role), attempt.members_of(role));
        self.spec.resize.filter(|resize| *resize == Resize::Live)?;
        let is_lacking =
            |slice: &&Arc<Slice>| slice.extra && slice.first.role == role && slice.state == SliceState::Waiting;
        if let Some(lacking) = attempt.slices.list.iter().find(is_lacking) {
            return Some(Slice::clone(lacking));
        }
        let first = Place { role, rank: own.len() as u32 };
        (first.rank < shape.largest()).then(|| Slice::new(first, shape.step(), now))
    }
}

impl State {
    /// The channel that a new member of this segment must have on this node: that of the attempt's working members
    /// which it shares one with. `None` if there are none in the node's domain.
    pub fn shared_channel(
        &self,
        shape: &Shape,
        attempt: &Attempt,
        own: (crate::RoleId, u32),
        node: &Node,
    ) -> Option<ChannelId> {
        let (domain, is_apart) = (node.domain(), |role| shape.role(role).channel_per_segment);
        let shares =
            |other: &Member| if is_apart(own.0) { (other.role, other.segment) == own } else { !is_apart(other.role) };
        let is_working = |place: Place, member: &Member| {
            let is_active = attempt.slices.is_active_at(place);
            !member.vacant && !shape.role(member.role).rides && shares(member) && is_active
        };
        // A domain has whole blocks, so one node of each says all that there is to know.
        let mut last_block = None;
        for (place, member) in attempt.placed_members() {
            if last_block == Some(&member.block) || !is_working(place, member) {
                continue;
            }
            if self.node(&member.node).is_some_and(|other| other.is_in(&domain)) {
                return Some(member.channel);
            }
            last_block = Some(&member.block);
        }
        None
    }

    /// After a restore, the slice may be running where no node has said so yet.
    pub fn may_start_slices(&self, job: &Job) -> bool {
        job.held_by.as_deref() != Some(RESTORE)
            && !job.awaits_checks()
            && self.adopted(job.id).next().is_none()
            && !self.channels.awaits_reports()
    }
}

impl Change<'_> {
    pub(super) fn change_slice(&mut self, change: ChangeSlice) -> Result<(), Refusal> {
        let ChangeSlice { attempt: id, first, launch, step } = change;
        let mut job = self.job_at(id, |attempt| attempt.stopped.is_none())?;
        let current = job.attempt().and_then(|attempt| attempt.member_at(first));
        let slice = match current {
            Some(_) => job.slice_at(first),
            None => job.next_extra(first.role, self.state.now()),
        };
        let is_current = current.map(|member| member.launch).unwrap_or_default() == launch;
        let moved_on = || Conflict.because(format!("that part of {id} has moved on"));
        let slice = slice.filter(|slice| slice.first == first && is_current).ok_or_else(moved_on)?;
        let is_committed = job.attempt().is_some_and(|attempt| attempt.committed_at.is_some());
        match (step, slice.state) {
            (SliceStep::Claim(claim), SliceState::Stopping | SliceState::Waiting) => {
                return self.claim_for_slice(job, slice, claim);
            }
            (SliceStep::Allocate(allocate), SliceState::Waiting) => {
                self.allocate_slice(id, &mut job, slice, allocate)?
            }
            (SliceStep::Commit(commit), SliceState::Preparing) if is_committed => {
                self.commit_slice(&mut job, slice, commit)
            }
            (SliceStep::MarkStarted(_), SliceState::Starting) => self.mark_slice_started(&mut job, slice),
            (SliceStep::Stop(stop), state) if state.is_active() || state == SliceState::Stopping => {
                self.order_slice_stop(&mut job, slice, stop)?;
            }
            (SliceStep::Settle(_), SliceState::Stopping) => self.end_slice(&mut job, slice),
            _ => return Err(moved_on()),
        }
        self.save(job);
        Ok(())
    }

    fn claim_for_slice(&mut self, mut job: Job, mut slice: Slice, claim: ClaimForSlice) -> Result<(), Refusal> {
        let ClaimForSlice { nodes, victims } = claim;
        if slice.extra || nodes.len() > slice.nodes as usize || victims.iter().any(|id| id.job == job.id) {
            return Err(
                Invalid.because("a slice claims no more than its size, and only one with a lease claims at all")
            );
        }
        let (evicted, shape) = (self.check_victims(&victims)?, job.spec.shape.role(slice.first.role));
        check_distinct(nodes.iter(), nodes.len())?;
        let others = job.slice_claims().map(|(name, _)| name).filter(|name| !slice.claim.contains(name));
        let (others, mut in_the_way) = (BTreeSet::from_iter(others), BTreeSet::new());
        for name in &nodes {
            let node = self.known(name)?;
            check_accepted(shape, &node)?;
            let (need, leaving) = (shape.ask.on(&node.inventory.total()), |id| victims.iter().any(|one| one.job == id));
            if !node.takes_work() || others.contains(name) || !self.state.has_room(&node, job.id, &need, leaving) {
                return Err(Conflict.because(format!("{name}: job {} would not fit there", job.id)));
            }
            in_the_way.extend(node.holds.iter().map(|hold| hold.attempt));
        }
        self.check_in_the_way(shape, &victims, &in_the_way)?;
        let (claimant, by) = (job.id, job.as_claimant());
        slice.claim = nodes;
        if let Some(attempt) = last_attempt(&mut job) {
            attempt.slices.put(slice);
        }
        self.save(job);
        self.evict(evicted, Some(claimant), &by);
        Ok(())
    }

    fn check_slice(&self, id: AttemptId, job: &Job, slice: &Slice, members: &[Member]) -> Result<(), Refusal> {
        let (whole, role) = (&*job.spec.shape.ranked(), slice.first.role);
        let Some(attempt) = job.attempt().filter(|_| self.state.may_start_slices(job)) else {
            return Err(Conflict.because(format!("{id} waits for its nodes to report after the restore")));
        };
        if slice.not_before > Some(self.state.now()) || (slice.extra && attempt.slices.is_finishing) {
            return Err(Conflict.because(format!("that part of {id} is not due to start")));
        }
        check_distinct(members.iter().map(|member| &member.node), slice.nodes as usize)?;
        let mut known = None;
        for (place, member) in slice.places().zip(members) {
            let node = self.check_member(id, whole.role(role), member)?;
            let segment = whole.role(role).segment_of(place.rank as usize);
            let is_anothers = |hold: &crate::Hold| !slice.has(job.spec.host_of(hold.place()));
            let is_spare = |spare: &Member| spare.node == member.node && (spare.role, spare.segment) == (role, segment);
            let is_taken = node.holds_of(id).any(is_anothers) && !attempt.spares.iter().any(is_spare);
            if (member.role, member.segment) != (role, segment) || is_taken {
                return Err(stale(member, "this is not what the job asks for"));
            }
            if slice.extra && (!node.holds.is_empty() || !self.state.claimants(&node.name).is_empty()) {
                return Err(stale(member, "a job grows only onto idle nodes"));
            }
            if known.as_ref().is_none_or(|(domain, _)| !node.is_in(domain))
                && let Some(shared) = self.state.shared_channel(whole, attempt, (role, segment), node)
            {
                if shared != member.channel {
                    return Err(stale(member, "the job has another channel there"));
                }
                known = Some((node.domain(), shared));
            }
            self.check_free_channel(node, member, &mut known)?;
        }
        // Its segment, and one node of the roles that it shares a block with.
        let (own, size) = (attempt.members_of(role), whole.role(role).step());
        let first = slice.first.rank / size * size;
        let block = |rank: u32| {
            let new = rank.checked_sub(slice.first.rank).and_then(|place| members.get(place as usize));
            Some((role, &new.or(own.get(rank as usize))?.block))
        };
        let segment = (first..(first + size).max(slice.first.rank + slice.nodes)).filter_map(block);
        self.check_blocks(whole, segment)?;
        let group = whole.block_group(role).unwrap_or_default();
        let is_peer = |(place, member): &(Place, &Member)| {
            group.contains(&place.role) && !member.vacant && !slice.has(job.spec.host_of(*place))
        };
        match attempt.placed_members().filter(|_| !group.is_empty()).find(is_peer) {
            Some((_, peer)) if members.iter().any(|member| member.block != peer.block) => {
                Err(Conflict.because("roles that must share a block are in several"))
            }
            _ => Ok(()),
        }
    }

    fn allocate_slice(
        &mut self,
        id: AttemptId,
        job: &mut Job,
        slice: Slice,
        allocate: AllocateSlice,
    ) -> Result<(), Refusal> {
        let AllocateSlice { mut members } = allocate;
        self.check_slice(id, job, &slice, &members)?;
        self.let_go_of_kept(id, job, &slice);
        let (spec, now) = (job.spec.clone(), self.state.now());
        let Some(attempt) = last_attempt(job) else { return Ok(()) };
        // It may have started since the backup that was restored, and no two of its starts may have one number.
        let skipped_starts = attempt.slices.skipped_starts;
        let starts = slice.starts.saturating_add(skipped_starts.saturating_sub(slice.skipped_starts));
        let is_used_or_left = |spare: &Member| {
            let has_moved = spec.shape.role(spare.role).segment.is_some() && spare.block != members[0].block;
            let is_own = members.iter().any(|member| (member.role, member.segment) == (spare.role, spare.segment));
            is_own && (has_moved || members.iter().any(|member| member.node == spare.node))
        };
        for spare in Vec::from_iter(Arc::make_mut(&mut attempt.spares).extract_if(.., |spare| is_used_or_left(spare))) {
            self.state.edit_node(&spare.node, |node| node.holds.retain(|hold| hold.attempt != id));
        }

        let launch = attempt.slices.next_launch();
        members.iter_mut().for_each(|member| (member.launch, member.extra) = (launch, slice.extra));
        let mut riders = Vec::new();
        for ride in spec.shape.rides_on(&slice) {
            let host = &mut members[(ride.host.rank - slice.first.rank) as usize];
            let rider = carve(self.state, host, ride.rider.role, spec.shape.role(ride.rider.role));
            riders.push((ride.rider, Member { launch: attempt.slices.next_launch(), ..rider }));
        }
        let seated = Vec::from_iter(slice.places().zip(members).chain(riders));
        self.take_holds(id, seated.iter().map(|(place, member)| (*place, member)), false);
        for (place, member) in seated {
            let end = attempt.range_of(place.role).end;
            match attempt.member_at_mut(place) {
                Some(old) => *old = member,
                None => Arc::make_mut(&mut attempt.members).insert(end, member),
            }
        }
        let (state, claim) = (SliceState::Preparing, Vec::new());
        attempt.slices.put(Slice {
            state,
            since: now,
            starts,
            skipped_starts,
            committed_at: None,
            stopped: None,
            sidecars_done: 0,
            not_before: None,
            claim,
            ..slice
        });
        self.note_change(job);
        Ok(())
    }

    /// Frees the nodes that the slice has kept since it stopped.
    pub(super) fn let_go_of_kept(&mut self, id: AttemptId, job: &mut Job, slice: &Slice) {
        let places = job.spec.places_of(slice);
        let Some(attempt) = last_attempt(job) else { return };
        for place in places {
            let Some(member) = attempt.member_at_mut(place).filter(|member| !member.vacant) else { continue };
            member.vacant = true;
            self.state.edit_node(&member.node, |node| node.holds.retain(|hold| hold.attempt != id || !hold.spare));
        }
    }

    fn commit_slice(&mut self, job: &mut Job, mut slice: Slice, CommitSlice { ports }: CommitSlice) {
        let Some(attempt) = last_attempt(job) else { return };
        note_ports(attempt, &ports);
        let (committed_at, starts) = (Some(self.state.now()), slice.starts.saturating_add(1));
        if let Some(outage) = &mut slice.outage {
            outage.ended_at = outage.ended_at.or(committed_at);
        }
        attempt.slices.put(Slice { state: SliceState::Starting, committed_at, starts, ..slice });
    }

    fn mark_slice_started(&mut self, job: &mut Job, mut slice: Slice) {
        let Some(attempt) = last_attempt(job) else { return };
        self.clear_strikes(attempt.members_in(&slice));
        // An extra that crashes at once is no better off for having started.
        if !slice.extra {
            slice.false_starts.clear();
        }
        attempt.slices.put(Slice { state: SliceState::Running, since: self.state.now(), ..slice });
    }
}
