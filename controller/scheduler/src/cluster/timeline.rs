//! Who has nodes set aside, and for when: bookings, exclusive jobs, reservations and the debug pool.

use std::sync::Arc;

use rackem_state::{Booking, Job, JobId, Span, State, Time};
use smallvec::SmallVec;

use super::jobs::{ENDLESS, NEVER, Rank, TeamId, just_after, length, longest_notice};
use super::table::{NodeId, NodeTable};

/// Nodes for a waiting job, from a time by which every lease on them will have ended.
#[derive(Debug, Clone)]
pub(crate) struct Reservation {
    pub job: Arc<Job>,
    pub rank: Rank,
    pub team: Option<TeamId>,
    pub start: Time,
    /// In rank order.
    pub nodes: Arc<[NodeId]>,
    /// A promised reservation is in the log, and keeps off every job. One with no promise keeps off only the jobs
    /// behind it, and is planned anew in each round.
    pub is_promised: bool,
}

#[derive(Debug, Clone)]
pub(crate) enum Purpose {
    Booking(Arc<Booking>),
    /// The rest of the blocks of an exclusive job that has, keeps or has claimed nodes.
    Exclusive(JobId),
    Reservation(Reservation),
    DebugPool,
}

/// Each has at most one window.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Owner {
    Reservation(JobId),
    Exclusive(JobId),
    Booking(u64),
    DebugPool,
}

#[derive(Debug, Clone)]
pub(crate) struct Window {
    pub start: Time,
    pub end: Time,
    pub purpose: Purpose,
    pub nodes: Vec<NodeId>,
}

/// Which promised reservations a job may delay.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Delays {
    None,
    /// Those that begin at this time or later.
    From(Time),
    /// Those that were promised a later start than this. No two jobs can delay each other.
    PromisedAfter(Option<Time>),
    All,
}

/// What the timeline needs to know of a job that wants nodes.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Candidate<'a> {
    pub rank: Rank,
    pub user: Option<&'a str>,
    pub account: Option<&'a str>,
    /// Until its nodes are free again, or can be taken back.
    pub length: Span,
    pub may_use_pool: bool,
    pub delays: Delays,
}

impl<'a> Candidate<'a> {
    pub fn of(job: &'a Job, state: &State) -> Candidate<'a> {
        Candidate { rank: Rank::of(job), ..Candidate::owned_like(job, length(job, state)) }
    }

    /// No job in particular, of this one's user and account.
    pub fn owned_like(job: &'a Job, length: Span) -> Candidate<'a> {
        Candidate { user: Some(job.user.as_str()), account: job.spec.account.as_deref(), ..Candidate::anyone(length) }
    }

    /// No job in particular.
    pub fn anyone(length: Span) -> Candidate<'a> {
        Candidate {
            rank: Rank::last_of(i32::MIN),
            user: None,
            account: None,
            length,
            may_use_pool: false,
            delays: Delays::None,
        }
    }

    /// For a lease that will begin only once victims have left.
    pub fn after_notice(self, state: &State) -> Candidate<'a> {
        Candidate { length: Span(self.length.0 + longest_notice(state).0), ..self }
    }

    pub fn has_limit(&self) -> bool {
        self.length < ENDLESS
    }
}

impl Window {
    pub fn owner(&self) -> Owner {
        match &self.purpose {
            Purpose::Booking(booking) => Owner::Booking(booking.id),
            Purpose::Exclusive(job) => Owner::Exclusive(*job),
            Purpose::Reservation(reservation) => Owner::Reservation(reservation.job.id),
            Purpose::DebugPool => Owner::DebugPool,
        }
    }

    pub fn job(&self) -> Option<JobId> {
        match self.owner() {
            Owner::Exclusive(job) | Owner::Reservation(job) => Some(job),
            Owner::Booking(_) | Owner::DebugPool => None,
        }
    }

    pub fn reservation(&self) -> Option<&Reservation> {
        if let Purpose::Reservation(reservation) = &self.purpose { Some(reservation) } else { None }
    }

    /// Whether an exclusive job must keep clear of its whole block. The debug pool moves out of the way.
    pub fn brings_jobs(&self) -> bool {
        match &self.purpose {
            Purpose::Booking(booking) => !booking.is_maintenance(),
            Purpose::Exclusive(_) | Purpose::Reservation(_) => true,
            Purpose::DebugPool => false,
        }
    }

    /// From when it keeps the candidate off its nodes, if it does.
    #[inline]
    pub fn closes_for(&self, candidate: &Candidate) -> Option<Time> {
        let applies = match &self.purpose {
            Purpose::Booking(booking) => !booking.admits(candidate.user, candidate.account),
            Purpose::Exclusive(job) => *job != candidate.rank.job,
            Purpose::DebugPool => !candidate.may_use_pool,
            Purpose::Reservation(Reservation { rank, .. }) if rank.job == candidate.rank.job => false,
            Purpose::Reservation(Reservation { job, rank, is_promised, .. }) => match candidate.delays {
                Delays::All => false,
                _ if !is_promised => *rank < candidate.rank,
                Delays::From(time) => self.start < time,
                Delays::PromisedAfter(time) => (job.promised, job.id) < (time, candidate.rank.job),
                Delays::None => true,
            },
        };
        applies.then_some(self.start)
    }
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Timeline {
    pub now: Time,
    windows: imbl::OrdMap<Owner, Arc<Window>>,
    by_node: NodeTable<SmallVec<[Arc<Window>; 2]>>,
}

impl Timeline {
    pub fn new(nodes: usize, now: Time) -> Timeline {
        Timeline { now, windows: imbl::OrdMap::new(), by_node: vec![SmallVec::new(); nodes].into() }
    }

    /// It replaces any other of its owner's.
    pub fn put(&mut self, window: Window) {
        let window = Arc::new(window);
        self.remove(window.owner());
        window.nodes.iter().for_each(|node| self.by_node[*node].push(window.clone()));
        self.windows.insert(window.owner(), window);
    }

    /// Returns whether there was one.
    pub fn remove(&mut self, owner: Owner) -> bool {
        // A removal copies what a forecast shares, even if it finds nothing.
        let Some(window) = self.windows.contains_key(&owner).then(|| self.windows.remove(&owner)).flatten() else {
            return false;
        };
        window.nodes.iter().for_each(|node| self.by_node[*node].retain(|other| !Arc::ptr_eq(other, &window)));
        true
    }

    pub fn windows(&self) -> impl Iterator<Item = &Window> {
        self.windows.values().map(Arc::as_ref)
    }

    pub fn reservations(&self) -> impl Iterator<Item = &Reservation> {
        // They sort first.
        self.windows().map_while(Window::reservation)
    }

    pub fn reservation(&self, job: JobId) -> Option<&Reservation> {
        self.windows.get(&Owner::Reservation(job))?.reservation()
    }

    pub fn debug_pool(&self) -> &[NodeId] {
        self.windows.get(&Owner::DebugPool).map_or(&[], |window| &window.nodes)
    }

    #[inline]
    pub fn on(&self, node: NodeId) -> impl Iterator<Item = &Window> {
        self.by_node[node].iter().map(Arc::as_ref)
    }

    /// An exclusive job may run on past its lease.
    #[inline]
    pub fn end_of(&self, window: &Window) -> Time {
        if matches!(window.purpose, Purpose::Exclusive(_)) { window.end.max(just_after(self.now)) } else { window.end }
    }

    /// The windows that keep the candidate off a node if it starts at `start`.
    #[inline]
    pub fn conflicts(&self, node: NodeId, candidate: &Candidate, start: Time) -> impl Iterator<Item = &Window> {
        let end = just_after(start).max(start + candidate.length);
        self.on(node).filter(move |window| {
            start < self.end_of(window) && window.closes_for(candidate).is_some_and(|closes| closes < end)
        })
    }

    #[inline]
    pub fn is_barred(&self, node: NodeId, candidate: &Candidate, start: Time) -> bool {
        !self.by_node[node].is_empty() && self.conflicts(node, candidate, start).next().is_some()
    }

    /// The first time from `time` on at which the candidate could start on the node.
    #[inline]
    pub fn next_opening(&self, node: NodeId, candidate: &Candidate, mut time: Time) -> Time {
        while time < NEVER
            && let Some(end) = self.conflicts(node, candidate, time).map(|window| self.end_of(window)).max()
        {
            time = end;
        }
        time
    }

    /// Whether another job or the candidate's own account has the node. It is then of less use to others, so a
    /// job that may use it goes there first.
    #[inline]
    pub fn is_spoken_for(&self, node: NodeId, candidate: &Candidate) -> bool {
        self.on(node).any(|window| match &window.purpose {
            Purpose::Booking(booking) => booking.admits(candidate.user, candidate.account) && booking.start <= self.now,
            Purpose::Exclusive(_) => true,
            Purpose::Reservation(reservation) => reservation.rank.job != candidate.rank.job,
            Purpose::DebugPool => false,
        })
    }
}
