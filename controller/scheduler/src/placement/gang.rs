//! Turns a placement into a gang: its GPUs, its IMEX channels, and which of its nodes are spares.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rackem_state::{ChannelId, Domain, Job, JobId, Member, Resources, Shape};

use super::request::{Only, Outlook, Placement, Request};
use super::role::Role;
use crate::cluster::{Capacity, NodeId, NodeInfo};

/// A job whose victims have been told to stop, and the nodes that it will have.
#[derive(Debug)]
pub(crate) struct Claimant {
    pub job: Arc<Job>,
    pub nodes: Vec<NodeId>,
}

pub(crate) type Claimants = BTreeMap<JobId, Claimant>;

/// Why a job cannot start.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Shortage {
    Nodes,
    Channel(Domain),
}

/// Which end of a range of sizes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Size {
    Smallest,
    Largest,
}

impl Size {
    fn place(self, request: &Request, outlook: &impl Outlook) -> Option<Placement> {
        if self == Size::Largest { request.place_largest(outlook) } else { request.place(outlook) }
    }
}

/// The gang, with any spares among its members, if the outlook has the nodes and their domains the channels.
pub(crate) fn assemble(
    request: &Request,
    outlook: impl Outlook,
    claimants: &Claimants,
    size: Size,
) -> Result<Vec<Member>, Shortage> {
    let exhausted = std::cell::RefCell::new(BTreeSet::new());
    let has_channels = |node| !exhausted.borrow().contains(&request.capacity.nodes[node].domain);
    let mut placement = size.place(request, &outlook).ok_or(Shortage::Nodes)?;
    let outlook = Only(outlook, &has_channels);
    loop {
        let claimed = (!claimants.is_empty()).then(|| short_of_channels(request, &placement, claimants, &[]));
        let domain = match claimed.flatten().map_or_else(|| equip(request, &placement, |info| info.free), Err) {
            Ok(members) => return Ok(members),
            Err(domain) => domain,
        };
        exhausted.borrow_mut().insert(domain.clone());
        placement = size.place(request, &outlook).ok_or(Shortage::Channel(domain))?;
    }
}

/// Those of a job's nodes that share a channel in each domain: all of them, or one segment.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Sharers {
    Job,
    Segment { role: usize, index: u32 },
}

fn sharers(role: usize, shape: &Shape, rank: usize) -> Sharers {
    if shape.channel_per_segment { Sharers::Segment { role, index: shape.segment_of(rank) } } else { Sharers::Job }
}

/// The channels that a gang needs in one domain.
struct Wanted {
    /// Their ids must be below this.
    limit: u32,
    sharers: BTreeSet<Sharers>,
}

fn wanted<'a>(roles: impl Iterator<Item = (&'a Shape, &'a [NodeId])>, capacity: &Capacity) -> BTreeMap<Domain, Wanted> {
    let mut by_domain = BTreeMap::new();
    for (role, (shape, nodes)) in roles.enumerate() {
        for (rank, info) in nodes.iter().map(|node| &capacity.nodes[*node]).enumerate() {
            let none = Wanted { limit: u32::MAX, sharers: BTreeSet::new() };
            let wanted = by_domain.entry(info.domain.clone()).or_insert(none);
            wanted.limit = info.node.inventory.imex_channels.min(wanted.limit);
            wanted.sharers.insert(sharers(role, shape, rank));
        }
    }
    by_domain
}

fn wanted_by(request: &Request, placement: &Placement) -> BTreeMap<Domain, Wanted> {
    let roles = request.roles.iter().zip(&placement.0).map(|(role, nodes)| (role.shape, &nodes[..]));
    wanted(roles, request.capacity)
}

/// A domain in which the gang would get no channel, or only one that a claimant will need.
/// The channels of the `victims`, and of the jobs that are leaving claimed nodes, count as free.
pub(crate) fn short_of_channels(
    request: &Request,
    placement: &Placement,
    claimants: &Claimants,
    victims: &[JobId],
) -> Option<Domain> {
    let capacity = request.capacity;
    // With roles, this counts as if all were like the one that needs the most.
    let neediest = |shape| Shape::all_roles(shape).iter().find(|role| role.channel_per_segment).unwrap_or(shape);
    let claims = || claimants.values().map(|claimant| (neediest(&claimant.job.spec.shape), &claimant.nodes[..]));
    let at_most: usize = claims().map(|(shape, nodes)| if shape.channel_per_segment { nodes.len() } else { 1 }).sum();
    let is_short = |(domain, own): &(Domain, Wanted)| {
        let enough = own.sharers.len() + at_most;
        let free = capacity.state().free_channels(domain, own.limit).take(enough).count();
        if free == enough {
            return false;
        }
        let claimed =
            claims().filter_map(|claim| Some(wanted([claim].into_iter(), capacity).get(domain)?.sharers.len()));
        let nodes = claims().flat_map(|(_, nodes)| nodes).chain(placement.0.iter().flatten());
        let leaving = nodes.flat_map(|node| &capacity.nodes[*node].node.holds).filter(|hold| {
            let is_stopping = hold.stopped_at.is_some() && capacity.state().is_going(hold);
            hold.domain == *domain && (is_stopping || victims.contains(&hold.attempt.job))
        });
        free + BTreeSet::from_iter(leaving.map(|hold| hold.channel)).len() < own.sharers.len() + claimed.sum::<usize>()
    };
    wanted_by(request, placement).into_iter().find(is_short).map(|(domain, _)| domain)
}

/// Chooses the GPUs on these nodes, and their channels. Fails with a domain that has too few free.
pub(crate) fn equip(
    request: &Request,
    placement: &Placement,
    free: impl Fn(&NodeInfo) -> Resources,
) -> Result<Vec<Member>, Domain> {
    let capacity = request.capacity;
    let mut channels = BTreeMap::<Domain, BTreeMap<Sharers, ChannelId>>::new();
    for (domain, Wanted { limit, sharers }) in wanted_by(request, placement) {
        let own = BTreeMap::from_iter(sharers.iter().copied().zip(capacity.state().free_channels(&domain, limit)));
        if own.len() < sharers.len() {
            return Err(domain);
        }
        channels.insert(domain, own);
    }
    let mut members = Vec::new();
    for (place, (role, nodes)) in request.roles.iter().zip(&placement.0).enumerate() {
        for (rank, node) in nodes.iter().enumerate() {
            let info = &capacity.nodes[*node];
            let channel = channels[&info.domain][&sharers(place, role.shape, rank)];
            members.extend(member(role, *node, free(info), role.shape.segment_of(rank), channel));
        }
    }
    Ok(members)
}

/// Takes what the role needs of the node out of `free`.
pub(crate) fn member(role: &Role, node: NodeId, free: Resources, segment: u32, channel: ChannelId) -> Option<Member> {
    let own = &role.capacity.nodes[node].node;
    let block = role.capacity.state().block_in(role.shape.partition.as_deref(), own);
    Some(Member { role: role.id, ..Member::new(own, block, segment, free.take(role.need(node)?)?, channel) })
}

#[derive(Debug)]
pub(crate) struct Gang {
    pub members: Vec<Member>,
    pub spares: Vec<Member>,
}

impl Gang {
    /// The last nodes of each segment become its spares, unless the job names them.
    pub fn of(shape: &Shape, nodes: Vec<Member>) -> Gang {
        if !shape.has_spares() {
            return Gang { members: nodes, spares: Vec::new() };
        }
        let mut gang = Gang { members: Vec::new(), spares: Vec::new() };
        for piece in nodes.chunk_by(|a, b| (a.role, a.segment) == (b.role, b.segment)) {
            let (shape, mut piece) = (shape.role(piece[0].role), piece.to_vec());
            if shape.spares == 0 {
                gang.members.extend(piece);
                continue;
            }
            piece.sort_by_key(|member| shape.nodelist.binary_search(&member.node).is_err());
            let spares = piece.split_off(piece.len().saturating_sub(shape.spares as usize));
            gang.spares.extend(spares.into_iter().map(|spare| Member { channel: ChannelId(0), ..spare }));
            gang.members.extend(piece);
        }
        gang
    }
}
