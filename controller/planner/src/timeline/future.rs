//! When nodes will have room for a job, and its earliest start.

use std::cmp::Reverse;

use rackem_state::{Hold, Liveness, Span, Time};

use super::{NEVER, Reservation, Seeker, Timeline, longest_notice};
use crate::Capacity;
use crate::capacity::Spot;
use crate::placement::{Look, Outlook, Request};
use crate::tenants::{Tenant, Tenants};

impl Timeline {
    /// When each node would have room for the job. `stays` picks the jobs that will not make way.
    pub fn readiness(&self, request: &Request, tenants: &Tenants, stays: impl Fn(&Tenant) -> bool) -> Vec<Time> {
        let Capacity { spots, .. } = request.capacity;
        let end_of =
            |tenant: &Tenant| if stays(tenant) { Some(NEVER) } else { Some(tenant.end?.max(self.now + Span(1))) };
        // Most nodes are wanted whole and have only running jobs, and those are settled without looking anything up.
        let mut last = vec![(self.now, 0); spots.len()];
        for (tenant, end) in tenants.iter().filter_map(|tenant| Some((tenant, end_of(tenant)?))) {
            tenant.nodes.iter().for_each(|node| last[*node] = (last[*node].0.max(end), last[*node].1 + 1));
        }
        let end = |hold: &Hold| {
            let tenant = tenants.get(hold.attempt.job).filter(|tenant| tenant.id == hold.attempt);
            tenant.and_then(end_of).unwrap_or_else(|| self.hold_end(hold, request.capacity.state()))
        };
        let ready = |(node, (spot, (last, holds))): (usize, (&Spot, (Time, usize)))| {
            let is_plain = spot.in_service && !spot.is_claimed && spot.holds == holds && request.suits(node);
            match is_plain && request.need(node).is_some_and(|need| need.cpus == spot.total.cpus) {
                true => last,
                false => self.ready(request, node, end),
            }
        };
        spots.iter().zip(last).enumerate().map(ready).collect()
    }

    /// The job's earliest start, and its nodes then.
    pub fn earliest(&self, request: &Request, seeker: &Seeker, ready: &[Time]) -> Option<Reservation> {
        let at = |start| Future { timeline: self, request, seeker, ready, start };
        let past_windows = |(node, ready): (usize, &Time)| {
            let mut time = *ready;
            while time < NEVER && self.is_barred(node, seeker, time, |_| true) {
                time = self
                    .conflicts(node, seeker, time)
                    .map(|window| window.end.max(time + Span(1)))
                    .max()
                    .unwrap_or(NEVER);
            }
            time
        };
        let bound = request.lower_bound(&Vec::from_iter(ready.iter().enumerate().map(past_windows))).unwrap_or(NEVER);
        if let Some(nodes) = (bound < NEVER).then(|| request.place(&at(bound)))? {
            return Some(Reservation { start: bound, nodes });
        }
        let mut times: Vec<Time> = ready.iter().copied().chain(self.windows.iter().map(|window| window.end)).collect();
        if request.shape.exclusive {
            let holds = request.capacity.spots.iter().flat_map(|spot| &spot.node.holds);
            times.extend(holds.map(|hold| self.hold_end(hold, request.capacity.state())));
        }
        times.dedup();
        times.retain(|time| (bound..NEVER).contains(time));
        times.sort_unstable();
        times.dedup();

        // Waiting only ever adds nodes, until the job would reach into one more window.
        let mut starts: Vec<Time> = self.windows.iter().map(|window| window.start).collect();
        starts.sort_unstable();
        let reached = |time: &Time| starts.partition_point(|start| *start < *time + seeker.length);
        let mut stretches = times.chunk_by(|a, b| reached(a) == reached(b));
        let stretch = stretches.find(|stretch| stretch.last().is_some_and(|last| request.fits(&at(*last))))?;
        let start = *stretch.get(stretch.partition_point(|time| !request.fits(&at(*time))))?;
        Some(Reservation { start, nodes: request.place(&at(start))? })
    }

    /// When enough of the node's jobs will have ended.
    fn ready(&self, request: &Request, node: usize, end: impl Fn(&Hold) -> Time) -> Time {
        let spot = &request.capacity.spots[node];
        // A node whose daemon is restarting is back in a moment, and a gang must not lose its place to that.
        let is_away = spot.node.liveness == Liveness::Suspect && spot.node.is_fit();
        let Some(need) = request.need(node).filter(|_| (spot.in_service || is_away) && request.suits(node)) else {
            return NEVER;
        };
        let state = request.capacity.state();
        let claimants = if spot.is_claimed { state.claimants(&spot.node.name) } else { &[] };
        let lengths = claimants.iter().filter_map(|id| Some(Seeker::of(state.job(*id)?, state).length));
        let earliest = lengths
            .max()
            .map_or(self.now + Span(is_away.into()), |length| self.now + longest_notice(state.policy()) + length);
        let mut holds: Vec<_> = spot.node.holds.iter().map(|hold| (end(hold), hold)).collect();
        holds.sort_by_key(|(end, _)| Reverse(*end));
        let mut left = spot.total;
        let in_the_way = holds.iter().find(|(_, hold)| (left = left.without(&hold.resources), !left.covers(need)).1);
        in_the_way.map_or(earliest, |(end, _)| earliest.max(*end))
    }
}

struct Future<'a> {
    timeline: &'a Timeline,
    request: &'a Request<'a>,
    seeker: &'a Seeker<'a>,
    ready: &'a [Time],
    start: Time,
}

impl Outlook for Future<'_> {
    fn nodes(&self) -> impl Iterator<Item = usize> {
        (0..self.ready.len()).filter(|node| self.ready[*node] <= self.start)
    }

    /// Nodes that come free just in time go first, which leaves the idle ones for backfill.
    #[inline]
    fn look(&self, node: usize) -> Look {
        let available =
            self.ready[node] <= self.start && !self.timeline.is_barred(node, self.seeker, self.start, |_| true);
        let idle = available
            && self.request.capacity.spots[node].is_idle()
            && !self.timeline.is_claimed_by_others(node, self.seeker);
        Look { available, idle, preference: self.start.since(self.ready[node]).0 }
    }

    fn is_clear(&self, unit: usize) -> bool {
        self.timeline.is_clear(self.request, self.seeker, unit, self.start, |_| true)
    }
}
