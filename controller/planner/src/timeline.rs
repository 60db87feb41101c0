//! When nodes come free, and who has them promised: bookings, exclusive jobs, and waiting gangs.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rackem_state::{Booking, Hold, Job, JobId, Liveness, Span, State, Time};

use crate::Capacity;
use crate::placement::{Look, Outlook, Request};

/// What a running job with no time limit is planned to take. Such jobs then end in the order that they began.
const UNLIMITED: Span = Span::days(36_500);
/// The length of a waiting job with no time limit: far longer, so that it never seems to end before a running one.
const ENDLESS: Span = Span::days(100 * 36_500);
const NEVER: Time = Time(u64::MAX);

/// A job's place in the queue.
pub(crate) type Rank = (Reverse<i32>, JobId);

#[derive(Debug, Clone)]
pub(crate) enum Owner {
    Booking(Arc<Booking>),
    /// A running job, on the rest of its blocks.
    Exclusive(JobId),
    /// A waiting job. It keeps off only those behind it.
    Reservation(Rank),
}

#[derive(Debug, Clone)]
pub(crate) struct Window {
    pub start: Time,
    pub end: Time,
    pub owner: Owner,
}

/// What the timeline needs to know of a job that wants nodes.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Seeker<'a> {
    pub rank: Rank,
    pub account: Option<&'a str>,
    /// Until its nodes are free again, at the latest.
    pub length: Span,
}

impl<'a> Seeker<'a> {
    pub fn of(job: &'a Job, state: &State) -> Seeker<'a> {
        let length = job.spec.time_limit.map_or(ENDLESS, |limit| Span(limit.0 + job.grace(state.policy()).0));
        Seeker { rank: (Reverse(job.spec.priority), job.id), account: job.spec.account.as_deref(), length }
    }

    pub fn has_limit(&self) -> bool {
        self.length < ENDLESS
    }
}

/// Nodes set aside for a waiting gang.
#[derive(Debug, Clone)]
pub(crate) struct Reservation {
    pub start: Time,
    pub nodes: Vec<usize>,
}

#[derive(Debug)]
pub(crate) struct Timeline {
    pub now: Time,
    pub windows: Vec<Window>,
    on_node: BTreeMap<usize, Vec<usize>>,
}

impl Timeline {
    pub fn new(capacity: &Capacity, now: Time) -> Timeline {
        let mut timeline = Timeline { now, windows: Vec::new(), on_node: BTreeMap::new() };
        for booking in capacity.state().bookings().filter(|booking| booking.end > now) {
            let window = Window { start: booking.start, end: booking.end, owner: Owner::Booking(booking.clone()) };
            timeline.add(window, booking.nodes.iter().filter_map(|name| capacity.place_of(name)));
        }
        capacity.exclusive.iter().for_each(|job| timeline.fence(capacity, *job));
        timeline
    }

    fn add(&mut self, window: Window, nodes: impl IntoIterator<Item = usize>) {
        nodes.into_iter().for_each(|node| self.on_node.entry(node).or_default().push(self.windows.len()));
        self.windows.push(window);
    }

    /// Closes the blocks of an exclusive job that has nodes.
    pub fn fence(&mut self, capacity: &Capacity, id: JobId) {
        let Some(job) = capacity.state().job(id) else { return };
        let nodes = job
            .attempt()
            .into_iter()
            .flat_map(|attempt| attempt.members.iter())
            .filter_map(|member| capacity.place_of(&member.node));
        let window = Window { start: Time(0), end: self.end_of(job, capacity.state()), owner: Owner::Exclusive(id) };
        self.add(window, with_their_units(capacity, job, nodes));
    }

    /// Whether a time is one to tell people, and not one that waits on a job without a limit.
    pub fn is_foreseeable(&self, time: Time) -> bool {
        time.since(self.now).0 < UNLIMITED.0 / 2
    }

    /// Never in the past: a job that should be gone and is not may go at any moment.
    fn end_of(&self, job: &Job, state: &State) -> Time {
        let end = match job.attempt() {
            Some(rackem_state::Attempt { stopped: Some(stopped), .. }) => stopped.at + job.grace(state.policy()),
            attempt => {
                attempt.and_then(|attempt| attempt.committed_at).unwrap_or(self.now)
                    + Seeker::of(job, state).length.min(UNLIMITED)
            }
        };
        end.max(self.now + Span(1))
    }

    /// A hold that has outlived its attempt waits on a process that will not die, and nothing can be planned on that.
    pub fn hold_end(&self, hold: &Hold, state: &State) -> Time {
        state.live_job(hold.attempt).map_or(NEVER, |job| self.end_of(job, state))
    }

    pub fn windows_on(&self, node: usize) -> impl Iterator<Item = &Window> {
        self.on_node.get(&node).into_iter().flatten().map(|i| &self.windows[*i])
    }

    /// The windows that keep the seeker off a node if it starts at `start`.
    pub fn conflicts(&self, node: usize, seeker: &Seeker, start: Time) -> impl Iterator<Item = &Window> {
        self.windows_on(node).filter(move |window| {
            let applies = match &window.owner {
                Owner::Booking(booking) => !booking.admits(seeker.account),
                Owner::Exclusive(_) => true,
                Owner::Reservation(rank) => *rank < seeker.rank,
            };
            applies && window.start < start + seeker.length && start < window.end
        })
    }

    /// Whether a waiting gang or the seeker's own account has the node. It is then of less use to others, so a
    /// job that may use it goes there first.
    fn is_spoken_for(&self, node: usize, seeker: &Seeker) -> bool {
        self.windows_on(node).any(|window| match &window.owner {
            Owner::Booking(booking) => booking.admits(seeker.account) && window.start <= self.now,
            Owner::Exclusive(_) | Owner::Reservation(_) => true,
        })
    }

    /// The cluster for a start right now, heeding the windows that `heeds` picks.
    pub fn present<'a>(&'a self, request: &'a Request, seeker: &'a Seeker, heeds: fn(&Owner) -> bool) -> Present<'a> {
        Present { timeline: self, request, seeker, heeds, shunned: BTreeSet::new() }
    }

    /// Finds the job's earliest start, and keeps those behind it off its nodes from then on.
    pub fn reserve(&mut self, request: &Request, job: &Job) -> Option<Reservation> {
        let seeker = Seeker::of(job, request.capacity.state());
        let reservation = self.earliest(request, &seeker)?;
        let window = Window {
            start: reservation.start,
            end: reservation.start + seeker.length,
            owner: Owner::Reservation(seeker.rank),
        };
        let nodes = reservation.nodes.iter().copied();
        self.add(
            window,
            if job.spec.shape.exclusive { with_their_units(request.capacity, job, nodes) } else { nodes.collect() },
        );
        Some(reservation)
    }

    fn earliest(&self, request: &Request, seeker: &Seeker) -> Option<Reservation> {
        let ready: Vec<Time> = (0..request.capacity.spots.len()).map(|node| self.ready(request, node)).collect();
        let at = |start| Future { timeline: self, request, seeker, ready: &ready, start };
        let mut times: BTreeSet<Time> =
            ready.iter().copied().chain(self.windows.iter().map(|window| window.end)).collect();
        if request.shape.exclusive {
            let holds = request.capacity.spots.iter().flat_map(|spot| &spot.node.holds);
            times.extend(holds.map(|hold| self.hold_end(hold, request.capacity.state())));
        }
        let times: Vec<Time> = times.range(self.now..NEVER).copied().collect();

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
    fn ready(&self, request: &Request, node: usize) -> Time {
        let spot = &request.capacity.spots[node];
        // A node whose daemon is restarting is back in a moment, and a gang must not lose its place to that.
        let is_away = spot.node.liveness == Liveness::Suspect && spot.node.is_fit();
        if !(spot.in_service || is_away) || !request.suits(node) {
            return NEVER;
        }
        let need = request.shape.ask.on(&spot.total);
        let mut holds: Vec<_> =
            spot.node.holds.iter().map(|hold| (self.hold_end(hold, request.capacity.state()), hold)).collect();
        holds.sort_by_key(|(end, _)| Reverse(*end));
        let mut left = spot.total;
        let in_the_way = holds.iter().find(|(_, hold)| (left = left.without(&hold.resources), !left.covers(&need)).1);
        in_the_way.map_or(self.now + Span(is_away.into()), |(end, _)| *end)
    }

    /// Whether no other job would be in the unit. What a down node may still hold does not count.
    fn is_clear(
        &self,
        request: &Request,
        seeker: &Seeker,
        unit: usize,
        start: Time,
        heeds: fn(&Owner) -> bool,
    ) -> bool {
        request.terrain.units[unit].all_nodes.iter().all(|node| {
            let own = &request.capacity.spots[*node].node;
            (own.liveness == Liveness::Down
                || own.holds.iter().all(|hold| self.hold_end(hold, request.capacity.state()) <= start))
                && !self.conflicts(*node, seeker, start).any(|window| {
                    heeds(&window.owner)
                        && !matches!(&window.owner, Owner::Booking(booking) if booking.account.is_none())
                })
        })
    }
}

fn with_their_units(capacity: &Capacity, job: &Job, nodes: impl Iterator<Item = usize>) -> Vec<usize> {
    // A running job's partition may have been removed since.
    let terrain = capacity.terrain(job.spec.shape.partition.as_deref()).or_else(|_| capacity.terrain(None));
    let Ok(terrain) = terrain else { return nodes.collect() };
    let nodes: BTreeSet<usize> = nodes.collect();
    let units: BTreeSet<usize> =
        nodes.iter().filter_map(|node| terrain.unit_of[*node]).filter(|unit| Some(*unit) != terrain.loose).collect();
    let all: BTreeSet<usize> =
        units.into_iter().flat_map(|unit| terrain.units[unit].all_nodes.iter().copied()).chain(nodes).collect();
    all.into_iter().collect()
}

pub(crate) struct Present<'a> {
    timeline: &'a Timeline,
    request: &'a Request<'a>,
    seeker: &'a Seeker<'a>,
    heeds: fn(&Owner) -> bool,
    /// Nodes to leave out for some other reason.
    pub shunned: BTreeSet<usize>,
}

impl Outlook for Present<'_> {
    fn nodes(&self) -> impl Iterator<Item = usize> {
        self.request.capacity.open.iter().copied()
    }

    fn look(&self, node: usize) -> Look {
        let spot = &self.request.capacity.spots[node];
        let usable = spot.in_service
            && !self.shunned.contains(&node)
            && !self.timeline.conflicts(node, self.seeker, self.timeline.now).any(|window| (self.heeds)(&window.owner));
        Look {
            available: usable && spot.free.covers(&self.request.shape.ask.on(&spot.total)),
            idle: usable && spot.is_idle() && !self.timeline.is_spoken_for(node, self.seeker),
            preference: u64::from(spot.free.gpus.count()) << 32 | u64::from(spot.free.cpus),
        }
    }

    fn is_clear(&self, unit: usize) -> bool {
        self.timeline.is_clear(self.request, self.seeker, unit, self.timeline.now, self.heeds)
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
    fn look(&self, node: usize) -> Look {
        let available =
            self.ready[node] <= self.start && self.timeline.conflicts(node, self.seeker, self.start).next().is_none();
        let idle =
            available && self.request.capacity.spots[node].is_idle() && !self.timeline.is_spoken_for(node, self.seeker);
        Look { available, idle, preference: self.start.since(self.ready[node]).0 }
    }

    fn is_clear(&self, unit: usize) -> bool {
        self.timeline.is_clear(self.request, self.seeker, unit, self.start, |_| true)
    }
}
