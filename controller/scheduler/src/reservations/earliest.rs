//! Works out when and where a waiting job could start, from the leases of those that run.
//!
//! Every lease ends at a known time, so a job's nodes can be chosen now and taken back then.

use std::cmp::Reverse;

use rackem_state::{Hold, Time};

use crate::cluster::jobs::{NEVER, just_after, length, longest_notice};
use crate::cluster::{Candidate, NodeId, Running, RunningJob, Snapshot, Unit};
use crate::placement::{NodeOffer, Outlook, Placement, Request, Role};

#[derive(Debug)]
pub(crate) struct Plan {
    pub start: Time,
    pub placement: Placement,
}

/// `stays` picks the jobs that will not make way.
pub(crate) fn earliest(
    request: &Request,
    candidate: &Candidate,
    snapshot: &Snapshot,
    running: &Running,
    stays: impl Fn(&RunningJob) -> bool,
) -> Option<Plan> {
    let ends = Ends::of(snapshot, running, &stays);
    let ready = Vec::from_iter(request.roles.iter().map(|role| ends.readiness(role)));
    let at = |start| Future { request, snapshot, candidate, ready: &ready, start };
    let plan_at = |start| Some(Plan { start, placement: request.place(&at(start))? });

    let timeline = &snapshot.timeline;
    let bounds = request.roles.iter().zip(&ready).map(|(role, ready)| {
        let openings =
            ready.iter().enumerate().map(|(node, time)| timeline.next_opening(NodeId::new(node), candidate, *time));
        role.lower_bound(&Vec::from_iter(openings)).unwrap_or(NEVER)
    });
    let bound = bounds.max().filter(|bound| *bound < NEVER)?;
    if let Some(plan) = plan_at(bound) {
        return Some(plan);
    }

    let mut times =
        Vec::from_iter(ready.iter().flatten().copied().chain(timeline.windows().map(|one| timeline.end_of(one))));
    if request.roles.iter().any(|role| role.shape.exclusive) {
        let holds = snapshot.capacity.nodes.iter().flat_map(|(_, info)| &info.node.holds);
        times.extend(holds.map(|hold| snapshot.hold_end(hold)));
    }
    times.dedup();
    times.retain(|time| (bound..NEVER).contains(time));
    times.sort_unstable();
    times.dedup();

    // Waiting only ever adds nodes, until the job would reach into one more window.
    let mut starts = Vec::from_iter(timeline.windows().filter_map(|window| window.closes_for(candidate)));
    starts.sort_unstable();
    let reached = |time: &Time| starts.partition_point(|start| *start < *time + candidate.length);
    let mut stretches = times.chunk_by(|a, b| reached(a) == reached(b));
    let stretch = stretches.find(|stretch| stretch.last().is_some_and(|last| request.fits(&at(*last))))?;
    plan_at(*stretch.get(stretch.partition_point(|time| !request.fits(&at(*time))))?)
}

/// When each node's jobs will have made way.
struct Ends<'a, F> {
    snapshot: &'a Snapshot,
    running: &'a Running,
    stays: F,
    /// For each node: the last end of its committed, running jobs, and how many those are.
    last: Vec<(Time, usize)>,
}

impl<'a, F: Fn(&RunningJob) -> bool> Ends<'a, F> {
    fn of(snapshot: &'a Snapshot, running: &'a Running, stays: F) -> Self {
        let mut ends =
            Ends { snapshot, running, stays, last: vec![(snapshot.now(), 0); snapshot.capacity.nodes.len()] };
        for job in running.iter() {
            let Some(end) = ends.end_of(job) else { continue };
            for node in job.nodes.iter() {
                let (last, jobs) = &mut ends.last[node.index()];
                (*last, *jobs) = (end.max(*last), *jobs + 1);
            }
        }
        ends
    }

    fn end_of(&self, job: &RunningJob) -> Option<Time> {
        if (self.stays)(job) { Some(NEVER) } else { Some(job.end?.max(just_after(self.snapshot.now()))) }
    }

    fn hold_end(&self, hold: &Hold) -> Time {
        let job =
            self.running.get(hold.attempt.job).filter(|job| job.id == hold.attempt && !hold.extra && !hold.abandoned);
        job.and_then(|job| self.end_of(job)).unwrap_or_else(|| self.snapshot.hold_end(hold))
    }

    /// When each node would have room for the role.
    fn readiness(&self, role: &Role) -> Vec<Time> {
        let ready = self.snapshot.capacity.nodes.iter().zip(&self.last).map(|((node, info), (last, jobs))| {
            let Some(need) = role.need(node) else { return NEVER };
            // Most nodes are wanted whole, or have one job, and those are settled without looking anything up.
            let is_plain = info.in_service && !info.is_claimed && info.holds == *jobs;
            let needs_all_gone = need.cpus == info.total.cpus || (*jobs == 1 && info.free.cpus == 0);
            if is_plain && needs_all_gone { *last } else { self.ready(node, need) }
        });
        ready.collect()
    }

    /// When enough of the node's jobs will have ended.
    fn ready(&self, node: NodeId, need: &rackem_state::Need) -> Time {
        let (info, state, now) = (&self.snapshot.capacity.nodes[node], self.snapshot.state(), self.snapshot.now());
        let mut earliest = match (info.in_service, info.is_back_soon()) {
            (true, _) => now,
            (false, true) => just_after(now),
            (false, false) => return NEVER,
        };
        if info.is_claimed {
            let claimants = state.claimants(&info.node.name).iter().filter_map(|id| state.job(*id));
            earliest = claimants.map(|job| now + longest_notice(state) + length(job, state)).fold(earliest, Time::max);
        }
        let mut holds = Vec::from_iter(info.node.holds.iter().map(|hold| (self.hold_end(hold), hold)));
        holds.sort_by_key(|(end, _)| Reverse(*end));
        let mut left = info.total;
        for (end, hold) in holds {
            left = left.without(&hold.resources);
            if !left.covers(need) {
                return earliest.max(end);
            }
        }
        earliest
    }
}

/// The cluster as a job sees it that would start at `start`.
struct Future<'a> {
    request: &'a Request<'a>,
    snapshot: &'a Snapshot,
    candidate: &'a Candidate<'a>,
    /// For each role and node.
    ready: &'a [Vec<Time>],
    start: Time,
}

impl Outlook for Future<'_> {
    /// Nodes that come free just in time go first, which leaves the idle ones for backfill.
    fn offers(&self, role: &Role) -> Vec<NodeOffer> {
        let Snapshot { capacity, timeline } = self.snapshot;
        let place = self.request.roles.iter().position(|own| own.id == role.id).unwrap_or(0);
        let ready = capacity.nodes.ids().zip(&self.ready[place]).filter(|(_, ready)| **ready <= self.start);
        let open = ready.filter(|(node, _)| !timeline.is_barred(*node, self.candidate, self.start));
        let offers = open.map(|(node, ready)| NodeOffer {
            preference: self.start.since(*ready).0,
            ..NodeOffer::plain(node, capacity.nodes[node].is_idle() && !timeline.is_spoken_for(node, self.candidate))
        });
        offers.collect()
    }

    fn is_clear(&self, unit: &Unit) -> bool {
        self.snapshot.is_clear(unit, self.candidate, self.start, |_| false)
    }
}
