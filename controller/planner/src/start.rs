//! Turns a placement into a gang: its GPUs and its channels.

use std::collections::{BTreeMap, BTreeSet};

use rackem_state::{ChannelId, Domain, JobId, Member, Resources, Shape};

use crate::Capacity;
use crate::books::Books;
use crate::capacity::Spot;
use crate::placement::Request;
use crate::timeline::{Seeker, Timeline};

/// The gang, if it can start now and delay nobody. The error names a domain whose lack of channels was in the way.
pub(crate) fn start_now(
    books: &Books,
    timeline: &Timeline,
    request: &Request,
    seeker: &Seeker,
) -> Result<Vec<Member>, Option<Domain>> {
    let (mut present, mut short) = (timeline.present(request, seeker, |_| true), None);
    loop {
        let nodes = request.place(&present).ok_or_else(|| short.clone())?;
        let kept =
            books.claimants().any(|(_, claim)| claim.firm).then(|| books.short_of_channels(request.shape, &nodes, &[]));
        let domain = match kept.flatten().map_or_else(|| equip(request, &nodes, |spot| spot.free), Err) {
            Ok(members) => return Ok(members),
            Err(domain) => domain,
        };
        let spots = &request.capacity.spots;
        present.shunned.extend(request.capacity.open.iter().filter(|node| spots[**node].domain == domain));
        short = Some(domain);
    }
}

/// For each domain: the bound on its ids, and the segments that need a channel there.
fn channels_wanted(shape: &Shape, capacity: &Capacity, nodes: &[usize]) -> BTreeMap<Domain, (u32, BTreeSet<u32>)> {
    let mut wanted = BTreeMap::<Domain, (u32, BTreeSet<u32>)>::new();
    for (rank, spot) in nodes.iter().map(|node| &capacity.spots[*node]).enumerate() {
        let (limit, sharers) = wanted.entry(spot.domain.clone()).or_insert((u32::MAX, BTreeSet::new()));
        *limit = spot.node.inventory.imex_channels.min(*limit);
        sharers.insert(sharer(shape, rank));
    }
    wanted
}

fn sharer(shape: &Shape, rank: usize) -> u32 {
    if shape.channel_per_segment { shape.segment_of(rank) } else { 0 }
}

impl Books {
    /// A domain in which a gang on these nodes would get no channel, or only one that a claimant will need.
    /// The channels of the `victims`, and of the jobs that are leaving claimed nodes, count as free.
    pub fn short_of_channels(&self, shape: &Shape, nodes: &[usize], victims: &[JobId]) -> Option<Domain> {
        let (capacity, state) = (&self.capacity, self.state());
        let claims = || {
            self.claimants().filter(|(_, claim)| claim.firm).map(|(job, _)| (&job.spec.shape, self.claimed(job.id)[0]))
        };
        let at_most: usize =
            claims().map(|(shape, nodes)| if shape.channel_per_segment { nodes.len() } else { 1 }).sum();
        let is_short = |(domain, (limit, sharers)): &(Domain, (u32, BTreeSet<u32>))| {
            let free = state.free_channels(domain, *limit).take(sharers.len() + at_most).count();
            if free == sharers.len() + at_most {
                return false;
            }
            let claimed = claims()
                .filter_map(|(shape, nodes)| Some(channels_wanted(shape, capacity, nodes).remove(domain)?.1.len()));
            let holds =
                claims().flat_map(|(_, nodes)| nodes).chain(nodes).flat_map(|node| &capacity.spots[*node].node.holds);
            let leaving = holds.filter(|hold| {
                hold.domain == *domain && (hold.stopped_at.is_some() || victims.contains(&hold.attempt.job))
            });
            free + BTreeSet::from_iter(leaving.map(|hold| hold.channel)).len() < sharers.len() + claimed.sum::<usize>()
        };
        channels_wanted(shape, capacity, nodes).into_iter().find(is_short).map(|(domain, _)| domain)
    }
}

/// Chooses the GPUs on these nodes, and their channels. Fails with a domain that has too few free.
pub(crate) fn equip(request: &Request, nodes: &[usize], free: fn(&Spot) -> Resources) -> Result<Vec<Member>, Domain> {
    let (shape, state) = (request.shape, request.capacity.state());
    let spots = || nodes.iter().map(|node| &request.capacity.spots[*node]).enumerate();
    let mut channels = BTreeMap::<(Domain, u32), ChannelId>::new();
    for (domain, (limit, sharers)) in channels_wanted(shape, request.capacity, nodes) {
        let mut ids = state.free_channels(&domain, limit);
        for sharer in sharers {
            channels.insert((domain.clone(), sharer), ids.next().ok_or_else(|| domain.clone())?);
        }
    }
    let members = spots().filter_map(|(rank, spot)| {
        let channel = *channels.get(&(spot.domain.clone(), sharer(shape, rank)))?;
        member(request, nodes[rank], free(spot), shape.segment_of(rank), channel)
    });
    Ok(members.collect())
}

/// Takes what the job needs of the node out of `free`.
pub(crate) fn member(
    request: &Request,
    node: usize,
    free: Resources,
    segment: u32,
    channel: ChannelId,
) -> Option<Member> {
    let own = &request.capacity.spots[node].node;
    Some(Member {
        node: own.name.clone(),
        block: request.capacity.state().block_in(request.shape.partition.as_deref(), own),
        segment,
        resources: free.take(request.need(node)?)?,
        channel,
        isolated: own.inventory.isolated,
    })
}
