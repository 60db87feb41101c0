//! What an attempt has had over time, in a report's terms.

use std::collections::HashSet;

use rackem_accounting::Size;
use rackem_state::{Attempt, JobSpec, Member, NodeName, Shape, Span, Time, gpus_of};

/// The members and spares that it has, each node once: a role that rides has none of its own.
pub fn held<'a>(shape: &'a Shape, attempt: &'a Attempt) -> impl Iterator<Item = &'a Member> {
    attempt.with_spares().filter(|member| !member.vacant && !shape.role(member.role).rides)
}

/// Those of the job's least size with all of its spares, on nodes like the attempt's.
pub fn least_gpus(shape: &Shape, attempt: &Attempt) -> u64 {
    let of_role = |(id, role): (_, &Shape)| {
        let own = || attempt.members_of(id).iter().chain(attempt.spares.iter().filter(move |spare| spare.role == id));
        (gpus_of(own()) * u64::from(role.nodes)).checked_div(own().count() as u64).unwrap_or(0)
    };
    shape.placed_roles().map(of_role).sum()
}

/// Empty for a job of one shape and one size. `place` gives a node's index in the record.
pub fn of(spec: &JobSpec, attempt: &Attempt, place: impl Fn(&NodeName) -> Option<u32>) -> Vec<Size> {
    let (shape, changes) = (&spec.shape, &attempt.slices.sizes[..]);
    if changes.is_empty() && shape.roles.is_none() && !shape.has_range() {
        return Vec::new();
    }
    let last = Size {
        from: changes.last().map_or(attempt.allocated_at, |last| last.at),
        gpus: attempt.gpus() as u32,
        extra_gpus: attempt.extra_gpus() as u32,
        nodes: held(shape, attempt).filter_map(|member| place(&member.node)).collect(),
    };
    let [first, ..] = changes else { return vec![last] };

    // Of the earlier sizes only the totals are kept. Each is taken to have had the least size before any extra, and the
    // nodes that the attempt has now before those that it has left.
    let past = attempt.slices.past_launches.iter().rev().flat_map(|launch| &launch.nodes);
    let vacant = attempt.members.iter().filter(|member| member.vacant).map(|member| &member.node);
    let mut seen = HashSet::new();
    let known = last.nodes.iter().copied().chain(vacant.chain(past).filter_map(&place));
    let known = Vec::from_iter(known.filter(|node| seen.insert(*node)));
    let leased = if spec.resize.is_some() { least_gpus(shape, attempt) } else { u64::MAX };
    let size = |from: Time, gpus: u64, nodes: u32| Size {
        from,
        gpus: gpus.min(leased) as u32,
        extra_gpus: gpus.saturating_sub(leased) as u32,
        nodes: known.iter().copied().take(nodes as usize + attempt.spares.len()).collect(),
    };
    let forgotten =
        spread(attempt.allocated_at, first.at, first.gpu_time).map(|(from, gpus)| size(from, gpus, first.nodes));
    let earlier = changes[..changes.len() - 1].iter().map(|change| size(change.at, change.gpus, change.nodes));
    forgotten.chain(earlier).chain([last.clone()]).collect()
}

/// Whole numbers of GPUs, each from some time on, that come to exactly this GPU time between two times.
fn spread(from: Time, until: Time, gpu_time: u64) -> impl Iterator<Item = (Time, u64)> {
    let length = until.since(from).0;
    let even = gpu_time.checked_div(length);
    even.into_iter().flat_map(move |gpus| [(from, gpus + 1), (from + Span(gpu_time % length), gpus)])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_before_the_oldest_size_is_spread_evenly() {
        assert_eq!(Vec::from_iter(spread(Time(10), Time(20), 83)), [(Time(10), 9), (Time(13), 8)]);
        assert_eq!(spread(Time(10), Time(10), 0).count(), 0);
    }
}
