//! Turns a placement into a gang: its GPUs and its channels.

use std::collections::{BTreeMap, BTreeSet};

use rackem_state::{ChannelId, Domain, Member, Resources};

use crate::capacity::Spot;
use crate::placement::Request;
use crate::timeline::{Seeker, Timeline};

/// The gang, if it can start now and delay nobody. The error names a domain whose lack of channels was in the way.
pub(crate) fn start_now(
    timeline: &Timeline,
    request: &Request,
    seeker: &Seeker,
) -> Result<Vec<Member>, Option<Domain>> {
    let (mut present, mut short) = (timeline.present(request, seeker, |_| true), None);
    loop {
        let nodes = request.place(&present).ok_or_else(|| short.clone())?;
        let domain = match equip(request, &nodes, |spot| spot.free) {
            Ok(members) => return Ok(members),
            Err(domain) => domain,
        };
        let spots = &request.capacity.spots;
        present.shunned.extend(request.capacity.open.iter().filter(|node| spots[**node].node.domain() == domain));
        short = Some(domain);
    }
}

/// Chooses the GPUs on these nodes, and their channels. Fails with a domain that has too few free.
pub(crate) fn equip(request: &Request, nodes: &[usize], free: fn(&Spot) -> Resources) -> Result<Vec<Member>, Domain> {
    let (shape, state) = (request.shape, request.capacity.state());
    let spots = || nodes.iter().map(|node| &request.capacity.spots[*node]).enumerate();
    let sharer = |rank: usize| if shape.channel_per_segment { shape.segment_of(rank) } else { 0 };
    let mut wanted = BTreeMap::<Domain, (u32, BTreeSet<u32>)>::new();
    for (rank, spot) in spots() {
        let (limit, sharers) = wanted.entry(spot.node.domain()).or_insert((u32::MAX, BTreeSet::new()));
        *limit = spot.node.inventory.imex_channels.min(*limit);
        sharers.insert(sharer(rank));
    }
    let mut channels = BTreeMap::<(Domain, u32), ChannelId>::new();
    for (domain, (limit, sharers)) in wanted {
        let mut ids = state.free_channels(&domain, limit);
        for sharer in sharers {
            channels.insert((domain.clone(), sharer), ids.next().ok_or_else(|| domain.clone())?);
        }
    }
    let members = spots().filter_map(|(rank, spot)| {
        Some(Member {
            node: spot.node.name.clone(),
            block: state.block_in(shape.partition.as_deref(), &spot.node),
            segment: shape.segment_of(rank),
            resources: free(spot).take(request.need(nodes[rank])?)?,
            channel: *channels.get(&(spot.node.domain(), sharer(rank)))?,
            isolated: spot.node.inventory.isolated,
        })
    });
    Ok(members.collect())
}
