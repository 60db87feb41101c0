//! Whether the nodes that the scheduler has chosen are what the job asks for, and free; and who rides on them.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::RefusalKind::{Conflict, Invalid};
use super::{Change, Refusal};
use crate::attempt::placed;
use crate::{
    AttemptId, BlockName, ChannelId, Claim, Domain, Job, JobSpec, Member, Need, Node, NodeName, Resize, RoleId, Shape,
    Slices, State,
};

pub(super) fn check_accepted(shape: &Shape, node: &Node) -> Result<(), Refusal> {
    if shape.accepts(&node.inventory) {
        return Ok(());
    }
    let wanted = shape.describe_constraints().unwrap_or_default();
    Err(Conflict.because(format!("{}: it lacks {wanted}", node.name)))
}

pub(super) fn check_distinct<'a>(
    nodes: impl ExactSizeIterator<Item = &'a NodeName>,
    wanted: usize,
) -> Result<(), Refusal> {
    match nodes.len() == wanted && BTreeSet::from_iter(nodes).len() == wanted {
        true => Ok(()),
        false => Err(Invalid.because(format!("the gang needs {wanted} distinct nodes"))),
    }
}

/// Takes a rider's part out of what its host has. The host keeps at least half.
pub(super) fn carve(state: &State, host: &mut Member, role: RoleId, shape: &Shape) -> Member {
    let total = state.node(&host.node).map(|node| node.inventory.total()).unwrap_or_default();
    let had = host.resources;
    let half = Need { gpus: 0, cpus: had.cpus / 2, memory: had.memory / 2, bandwidth: had.bandwidth / 2 };
    let resources = had.take(&shape.ask.on(&total).least(&half)).unwrap_or_default();
    host.resources = had.without(&resources);
    Member { role, segment: 0, resources, ..host.clone() }
}

/// The gang as the attempt has it: with its extras marked, and the roles that ride.
pub(super) fn seat(state: &State, spec: &JobSpec, chosen: Arc<Vec<Member>>, slices: &mut Slices) -> Arc<Vec<Member>> {
    if spec.roles.is_empty() && spec.resize.is_none() {
        return chosen;
    }
    let mark = |(place, member): (crate::Place, &Member)| Member {
        extra: spec.resize.is_some() && place.rank >= spec.shape.role(place.role).nodes,
        ..member.clone()
    };
    let mut members = Vec::from_iter(placed(&chosen).map(mark));
    for own in spec.shape.rides().chunk_by(|a, b| a.rider.role == b.rider.role) {
        let (role, launch) = (own[0].rider.role, slices.next_launch());
        for ride in own {
            let first = chosen.partition_point(|member| member.role < ride.host.role);
            let Some(host) = members.get_mut(first + ride.host.rank as usize) else { continue };
            let rider = carve(state, host, role, spec.shape.role(role));
            members.push(Member { launch, ..rider });
        }
    }
    members.sort_by_key(|member| member.role);
    Arc::new(members)
}

impl Change<'_> {
    pub(super) fn check_members(&self, job: &Job, members: &[Member], spares: &[Member]) -> Result<(), Refusal> {
        let (shape, names) = (&*job.spec.shape.ranked(), || members.iter().map(|member| &member.node));
        let roles = Vec::from_iter(members.chunk_by(|a, b| a.role == b.role));
        let is_whole = roles.iter().map(|own| own[0].role).eq(shape.placed_roles().map(|(id, _)| id));
        // A job that resizes live starts at its smallest, and grows from there.
        let has_size = |own: &&[Member]| match job.spec.resize {
            Some(Resize::Live) => own.len() == shape.role(own[0].role).nodes as usize,
            _ => shape.role(own[0].role).has_size(own.len()),
        };
        check_distinct(
            names(),
            if is_whole && roles.iter().all(has_size) { members.len() } else { shape.nodes as usize },
        )?;
        if !is_whole || !roles.iter().all(has_size) {
            return Err(Invalid.because("the nodes are not those of the job's roles"));
        }
        self.check_spares(job, members, spares)?;
        let is_as_claimed = |claim: &Claim| match job.next_shape().has_spares() {
            false => claim.nodes.iter().eq(names()),
            true => {
                BTreeSet::from_iter(claim.nodes.iter())
                    == names().chain(spares.iter().map(|spare| &spare.node)).collect()
            }
        };
        if job.firm_claim().is_some_and(|claim| !is_as_claimed(claim)) {
            return Err(Conflict.because(format!("job {} has claimed other nodes", job.id)));
        }
        let (id, mut free_channel) = (job.next_attempt(), None);
        for (place, member) in placed(members) {
            let node = self.check_member(id, shape.role(member.role), member)?;
            if member.segment != shape.role(member.role).segment_of(place.rank as usize) {
                return Err(stale(member, "this is not what the job asks for"));
            }
            self.check_free_channel(node, member, &mut free_channel)?;
        }
        spares.iter().try_for_each(|spare| self.check_member(id, shape.role(spare.role), spare).map(drop))?;
        self.check_blocks(shape, members.iter().map(|member| (member.role, &member.block)))
    }

    /// Gives the node. What the attempt keeps there counts as free.
    pub(super) fn check_member(&self, id: AttemptId, shape: &Shape, member: &Member) -> Result<&Node, Refusal> {
        let is_burn_in = || self.state.job(id.job).is_some_and(|job| job.spec.burn_in);
        let node = self.state.node(&member.node);
        let Some(node) = node.filter(|node| node.takes_work() || (node.takes_burn_in() && is_burn_in())) else {
            return Err(stale(member, "it takes no work"));
        };
        let is_as_seen = self.state.block_in(shape.partition.as_deref(), node) == member.block;
        if !is_as_seen || node.inventory.isolated != member.isolated {
            return Err(stale(member, "it has changed"));
        }
        check_accepted(shape, node)?;
        let is_fresh = (member.launch, member.extra, member.vacant, member.ports) == Default::default();
        if !is_fresh || member.resources.amounts() != shape.ask.on(&node.inventory.total()) {
            return Err(stale(member, "this is not what the job asks for"));
        }
        if node.working_holds().any(|hold| hold.attempt == id) || !node.free_for(id).contains(&member.resources) {
            return Err(stale(member, "the resources are not free"));
        }
        let is_kept = node.holds_of(id).next().is_some();
        if !is_kept
            && self.state.claimants(&node.name).iter().any(|other| *other != id.job)
            && !self.state.has_room(node, id.job, &member.resources.amounts(), |_| false)
        {
            return Err(stale(member, "another job has claimed it"));
        }
        Ok(node)
    }

    /// `known` is the last that was found free. A gang's nodes in one domain mostly share a channel.
    pub(super) fn check_free_channel(
        &self,
        node: &Node,
        member: &Member,
        known: &mut Option<(Domain, ChannelId)>,
    ) -> Result<(), Refusal> {
        let is_known = known.as_ref().is_some_and(|(domain, id)| *id == member.channel && node.is_in(domain));
        if member.channel.0 >= node.inventory.imex_channels
            || !(is_known || self.state.channels.is_free(&node.domain(), member.channel))
        {
            return Err(stale(member, "the channel is not free"));
        }
        if !is_known {
            *known = Some((node.domain(), member.channel));
        }
        Ok(())
    }

    /// `nodes` are the roles and the blocks of the gang's nodes, in rank order.
    pub(super) fn check_blocks<'a>(
        &self,
        shape: &Shape,
        nodes: impl Iterator<Item = (RoleId, &'a BlockName)>,
    ) -> Result<(), Refusal> {
        let nodes = Vec::from_iter(nodes);
        for own in nodes.chunk_by(|a, b| a.0 == b.0) {
            let role = shape.role(own[0].0);
            let Some(size) = role.segment.map(|size| size.max(1) as usize) else { continue };
            let split = own.chunks(size).any(|segment| segment.iter().any(|(_, block)| *block != segment[0].1));
            let largest = if self.state.at_level(3) { State::largest_whole_segment } else { State::largest_block };
            if split && size <= largest(self.state, role.partition.as_deref()) {
                return Err(Conflict.because("a segment that fits in one block is split"));
            }
        }
        for group in shape.same_block() {
            let blocks = nodes.iter().filter(|(role, _)| group.roles.contains(role)).map(|(_, block)| *block);
            if BTreeSet::from_iter(blocks).len() > 1 {
                return Err(Conflict.because("roles that must share a block are in several"));
            }
        }
        Ok(())
    }

    /// Only a kept gang may have fewer than it asks for.
    fn check_spares(&self, job: &Job, members: &[Member], spares: &[Member]) -> Result<(), Refusal> {
        if !job.spec.shape.has_spares() && spares.is_empty() {
            return Ok(());
        }
        check_spares_beside(&job.spec.shape, members, spares)?;
        let least = job.next_shape().placed_roles().map(|(_, role)| role.spares * role.pieces()).sum::<u32>();
        match spares.len() >= least as usize {
            true => Ok(()),
            false => Err(Invalid.because("a segment lacks some of its spares")),
        }
    }
}

/// Each must be in its segment's block and have no rank, and no segment may have more than it asks for.
pub(super) fn check_spares_beside(shape: &Shape, members: &[Member], spares: &[Member]) -> Result<(), Refusal> {
    let mut counts = std::collections::BTreeMap::<(RoleId, u32), u32>::new();
    let mut taken = BTreeSet::from_iter(members.iter().filter(|member| !member.vacant).map(|member| &member.node));
    for spare in spares {
        let (role, count) = (shape.role(spare.role), counts.entry((spare.role, spare.segment)).or_default());
        let rank = spare.segment as usize * (role.piece() - role.spares) as usize;
        let first = members.get(members.partition_point(|member| member.role < spare.role) + rank);
        let is_beside = first
            .is_some_and(|first| first.role == spare.role && (role.segment.is_none() || first.block == spare.block));
        *count += 1;
        if !is_beside || *count > role.spares || spare.channel.0 != 0 || !taken.insert(&spare.node) {
            return Err(Invalid.because(format!("{} cannot be a spare of that segment", spare.node)));
        }
    }
    Ok(())
}

pub(super) fn stale(member: &Member, what: &str) -> Refusal {
    Conflict.because(format!("{}: {what}", member.node))
}
