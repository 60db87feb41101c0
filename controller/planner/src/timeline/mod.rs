//! When nodes come free, and who has them promised: bookings, exclusive jobs, waiting gangs, and debug jobs.

mod future;
mod present;

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

use rackem_state::{Booking, Hold, Job, JobId, Liveness, Policy, QueuePlace, Span, State, Time};

use crate::Capacity;
use crate::placement::Request;

/// What a running job with no time limit is planned to take. Such jobs then end in the order that they began.
const UNLIMITED: Span = Span::days(36_500);
/// The length of a waiting job with no time limit: far longer, so that it never seems to end before a running one.
const ENDLESS: Span = Span::days(100 * 36_500);
pub(crate) const NEVER: Time = Time(u64::MAX);

static LANE: Window = Window { start: Time(0), end: NEVER, owner: Owner::Lane };

/// A job's place in the queue, or with budgets among its team's jobs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    pub priority: Reverse<i32>,
    /// A job at lease 0 that has had a turn goes behind those that have not.
    pub has_had_turn: bool,
    pub place: QueuePlace,
    pub job: JobId,
}

impl Rank {
    pub fn of(job: &Job) -> Rank {
        let has_had_turn =
            job.attempts.first().is_some_and(|first| first.lease == Some(Span::ZERO) && first.ended_at.is_some());
        Rank { priority: Reverse(job.queue_priority()), has_had_turn, place: job.queue_place(), job: job.id }
    }
}

/// The longest that any preempted job takes to leave.
pub(crate) fn longest_notice(policy: &Policy) -> Span {
    Span(policy.grace.0 + policy.max_warning().0)
}

#[derive(Debug, Clone)]
pub(crate) enum Owner {
    Booking(Arc<Booking>),
    /// A running job, on the rest of its blocks.
    Exclusive(JobId),
    /// A waiting job. It keeps off only those behind it.
    Reservation(Rank),
    /// A waiting job under budgets. It keeps off every lease that would not be over in time.
    Promise(JobId),
    /// Kept idle for debug jobs.
    Lane,
}

impl Owner {
    /// Whether an exclusive job must keep clear of its whole block. The debug nodes move out of the way.
    pub fn brings_jobs(&self) -> bool {
        !matches!(self, Owner::Lane) && !matches!(self, Owner::Booking(booking) if booking.account.is_none())
    }

    pub fn job(&self) -> Option<JobId> {
        match self {
            Owner::Exclusive(job) | Owner::Reservation(Rank { job, .. }) | Owner::Promise(job) => Some(*job),
            Owner::Booking(_) | Owner::Lane => None,
        }
    }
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
    /// Until its nodes are free again at the latest, or with budgets until they can be taken back.
    pub length: Span,
    pub may_use_lane: bool,
    /// On its reserved nodes, the reservations that come after its own must wait for it.
    pub insists: bool,
    /// It is a gang that restarts within its turn, and so goes before those to which nodes are promised.
    pub is_resuming: bool,
}

impl<'a> Seeker<'a> {
    pub fn of(job: &'a Job, state: &State) -> Seeker<'a> {
        let length = job.spec.lease(state.config()).unwrap_or_else(|| whole_length(job, state));
        Seeker {
            rank: Rank::of(job),
            account: job.spec.account.as_deref(),
            length,
            may_use_lane: false,
            insists: false,
            is_resuming: false,
        }
    }

    /// No job in particular.
    pub fn anyone(length: Span) -> Seeker<'a> {
        Seeker {
            rank: Rank {
                priority: Reverse(i32::MIN),
                has_had_turn: true,
                place: QueuePlace { newest: JobId(u64::MAX), sequence: 0 },
                job: JobId(u64::MAX),
            },
            account: None,
            length,
            may_use_lane: false,
            insists: false,
            is_resuming: false,
        }
    }

    /// For a lease that will begin only once victims have left.
    pub fn ahead(self, state: &State) -> Seeker<'a> {
        Seeker { length: Span(self.length.0 + longest_notice(state.policy()).0), ..self }
    }

    pub fn has_limit(&self) -> bool {
        self.length < ENDLESS
    }
}

/// When a booking's nodes close. With budgets that is early enough to preempt what is left there.
pub(crate) fn closing(booking: &Booking, state: &State) -> Time {
    let notice = if state.config().budgets.is_empty() { Span::ZERO } else { longest_notice(state.policy()) };
    Time(booking.start.0.saturating_sub(notice.0))
}

/// From the commit of its attempt until the job's nodes are free, or with budgets until they can be taken back.
pub(crate) fn tenure(job: &Job, state: &State) -> Span {
    let lease = job.attempt().and_then(|attempt| attempt.lease).filter(|_| !state.config().budgets.is_empty());
    lease.unwrap_or_else(|| whole_length(job, state).min(UNLIMITED))
}

fn whole_length(job: &Job, state: &State) -> Span {
    job.spec.time_limit.map_or(ENDLESS, |limit| Span(limit.0 + job.grace(state.policy()).0))
}

/// Nodes set aside for a waiting gang.
#[derive(Debug, Clone)]
pub(crate) struct Reservation {
    pub start: Time,
    pub nodes: Vec<usize>,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Timeline {
    pub now: Time,
    pub windows: Vec<Window>,
    pub lane: Vec<usize>,
    /// For each node, when its first promise falls due, and its windows.
    on_node: Vec<(Time, Vec<usize>)>,
}

impl Timeline {
    pub fn new(capacity: &Capacity, now: Time) -> Timeline {
        let mut timeline = Timeline { now, ..Timeline::default() };
        for booking in capacity.state().bookings().filter(|booking| booking.end > now) {
            let window = Window {
                start: closing(booking, capacity.state()),
                end: booking.end,
                owner: Owner::Booking(booking.clone()),
            };
            timeline.add(window, booking.nodes.iter().filter_map(|name| capacity.place_of(name)));
        }
        capacity.exclusive.iter().for_each(|job| timeline.fence(capacity, *job));
        timeline
    }

    fn add(&mut self, window: Window, nodes: impl IntoIterator<Item = usize>) {
        for node in nodes {
            if self.on_node.len() <= node {
                self.on_node.resize(node + 1, (NEVER, Vec::new()));
            }
            let (due, windows) = &mut self.on_node[node];
            *due = if matches!(window.owner, Owner::Promise(_)) { window.start.min(*due) } else { *due };
            windows.push(self.windows.len());
        }
        self.windows.push(window);
    }

    /// Sets the nodes aside for a waiting job, and for an exclusive one their whole blocks.
    pub fn set_aside(&mut self, capacity: &Capacity, job: &Job, window: Window, nodes: impl Iterator<Item = usize>) {
        self.add(
            window,
            if job.spec.shape.exclusive { with_their_units(capacity, job, nodes) } else { nodes.collect() },
        );
    }

    /// Keeps those behind the job off the reservation's nodes.
    pub fn reserve(&mut self, capacity: &Capacity, job: &Job, Reservation { start, nodes }: &Reservation) {
        let end = *start + whole_length(job, capacity.state());
        let window = Window { start: *start, end, owner: Owner::Reservation(Rank::of(job)) };
        self.set_aside(capacity, job, window, nodes.iter().copied());
    }

    /// Closes the blocks of an exclusive job that has or keeps nodes.
    fn fence(&mut self, capacity: &Capacity, id: JobId) {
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
            Some(rackem_state::Attempt { stopped: Some(stopped), .. }) => stopped.at + job.notice(state.policy()),
            attempt => attempt.and_then(|attempt| attempt.committed_at).unwrap_or(self.now) + tenure(job, state),
        };
        end.max(self.now + Span(1))
    }

    /// A hold that has outlived its attempt waits on a process that will not die, and nothing can be planned on that.
    pub fn hold_end(&self, hold: &Hold, state: &State) -> Time {
        state.live_job(hold.attempt).map_or(NEVER, |job| self.end_of(job, state))
    }

    /// When the first promise on the node falls due.
    pub fn due(&self, node: usize) -> Time {
        self.on_node.get(node).map_or(NEVER, |(due, _)| *due)
    }

    fn fixed_windows_on(&self, node: usize) -> impl Iterator<Item = &Window> {
        self.on_node.get(node).map_or(&[][..], |(_, windows)| windows).iter().map(|i| &self.windows[*i])
    }

    pub fn windows_on(&self, node: usize) -> impl Iterator<Item = &Window> {
        self.fixed_windows_on(node).chain(self.lane.contains(&node).then_some(&LANE))
    }

    #[inline]
    fn keeps_off(&self, node: usize, window: &Window, seeker: &Seeker, start: Time) -> bool {
        let applies = match &window.owner {
            Owner::Booking(booking) => !booking.admits(seeker.account),
            // It may run on past its lease.
            Owner::Exclusive(job) => return *job != seeker.rank.job && (start <= self.now || start < window.end),
            Owner::Reservation(_) | Owner::Promise(_) if seeker.is_resuming => false,
            Owner::Reservation(rank) => *rank < seeker.rank,
            Owner::Promise(job) => {
                *job != seeker.rank.job && !(seeker.insists && self.comes_before(node, seeker, window))
            }
            Owner::Lane => !seeker.may_use_lane,
        };
        applies && window.start.0 < start.0.saturating_add(seeker.length.0.max(1)) && start < window.end
    }

    fn comes_before(&self, node: usize, seeker: &Seeker, other: &Window) -> bool {
        self.fixed_windows_on(node).any(|own| own.owner.job() == Some(seeker.rank.job) && own.start <= other.start)
    }

    /// The windows that keep the seeker off a node if it starts at `start`.
    pub fn conflicts(&self, node: usize, seeker: &Seeker, start: Time) -> impl Iterator<Item = &Window> {
        self.windows_on(node).filter(move |window| self.keeps_off(node, window, seeker, start))
    }

    /// Whether there are any that `heeds` picks. This is asked of every open node for every start.
    #[inline]
    pub fn is_barred(&self, node: usize, seeker: &Seeker, start: Time, heeds: fn(&Owner) -> bool) -> bool {
        self.fixed_windows_on(node).any(|window| self.keeps_off(node, window, seeker, start) && heeds(&window.owner))
            || (!seeker.may_use_lane && self.lane.contains(&node) && heeds(&Owner::Lane))
    }

    /// Whether a waiting gang or the seeker's own account has the node. It is then of less use to others, so a
    /// job that may use it goes there first.
    fn is_spoken_for(&self, node: usize, seeker: &Seeker) -> bool {
        self.fixed_windows_on(node).any(|window| match &window.owner {
            Owner::Booking(booking) => booking.admits(seeker.account) && booking.start <= self.now,
            Owner::Exclusive(_) | Owner::Reservation(_) | Owner::Promise(_) => true,
            Owner::Lane => false,
        })
    }

    /// The same, but a gang's own reservation does not count: an idle node is better given up.
    fn is_claimed_by_others(&self, node: usize, seeker: &Seeker) -> bool {
        self.is_spoken_for(node, seeker)
            && !self
                .fixed_windows_on(node)
                .all(|window| matches!(window.owner, Owner::Promise(job) if job == seeker.rank.job))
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
            let (own, state) = (&request.capacity.spots[*node].node, request.capacity.state());
            (own.liveness == Liveness::Down || own.holds.iter().all(|hold| self.hold_end(hold, state) <= start))
                && (start > self.now || state.claimants(&own.name).iter().all(|job| *job == seeker.rank.job))
                && !self
                    .conflicts(*node, seeker, start)
                    .any(|window| heeds(&window.owner) && window.owner.brings_jobs())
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
