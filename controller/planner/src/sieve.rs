//! Finds the next line worth trying, and passes over the rest at a glance.

use std::collections::BTreeSet;
use std::sync::Arc;

use rackem_state::{Job, JobId, Span, Time};

use crate::backlog::Line;
use crate::books::Books;

/// How many lines one pass tries in vain, and how far down the queue it makes reservations.
pub(crate) const DEPTH: usize = 50_000;

/// The first job of a line.
pub(crate) struct Head {
    pub job: Arc<Job>,
    pub shape: usize,
    pub length: Span,
}

impl Books {
    /// The first in order of the lines that `is_hopeful` picks.
    pub fn head(&self, lines: &[Line], is_hopeful: impl Fn(&Line) -> bool) -> Option<Head> {
        self.head_of(lines.iter().filter(|line| is_hopeful(line)).min_by_key(|line| line.first)?)
    }

    pub fn head_of(&self, line: &Line) -> Option<Head> {
        Some(Head { job: self.job(line.first.job)?, shape: line.shape, length: line.length })
    }
}

/// The lines known to have failed. While nodes are only taken away, what has failed once fails again,
/// and so does anything longer.
#[derive(Debug, Clone, Default)]
pub(crate) struct Failures {
    /// By shape.
    shortest: Vec<Span>,
    /// Where accounts have booked nodes, one account's failure says nothing of another's.
    lines: Option<BTreeSet<JobId>>,
    count: usize,
}

impl Failures {
    pub fn new(books: &Books) -> Failures {
        let lines = books.state().bookings().any(|booking| booking.account.is_some()).then(BTreeSet::new);
        Failures { shortest: Vec::new(), lines, count: 0 }
    }

    pub fn has(&self, line: &Line) -> bool {
        self.count >= DEPTH
            || self.shortest.get(line.shape).is_some_and(|shortest| *shortest <= line.length)
            || self.lines.as_ref().is_some_and(|lines| lines.contains(&line.first.job))
    }

    pub fn add(&mut self, head: &Head) {
        self.count += 1;
        match &mut self.lines {
            Some(lines) => drop(lines.insert(head.job.id)),
            None => self.add_shape(head.shape, head.length),
        }
    }

    /// For every account.
    pub fn add_shape(&mut self, shape: usize, length: Span) {
        self.shortest.resize(self.shortest.len().max(shape + 1), Span(u64::MAX));
        self.shortest[shape] = length.min(self.shortest[shape]);
    }
}

/// Nodes that are promised from the same time.
#[derive(Debug, Clone, Copy, Default)]
struct Tier {
    /// The longest lease that is over by then.
    longest: Span,
    nodes: usize,
    whole_nodes: usize,
    /// The most that one node has.
    gpus: u32,
}

/// Upper bounds on what some nodes could hold.
#[derive(Debug, Clone, Default)]
pub(crate) struct Room {
    tiers: Vec<Tier>,
    nodes: usize,
}

impl Room {
    /// Of the nodes that have something free now.
    pub fn of(books: &Books) -> Room {
        let Books { capacity, timeline, .. } = books;
        let could_need_lane = (capacity.open.len() + crate::lane::size(capacity)) * 4 > capacity.in_service
            || !capacity.state().config().partitions.is_empty();
        let mut room = Room::default();
        for node in capacity.open.iter().filter(|node| could_need_lane || !timeline.lane.contains(node)) {
            let spot = &capacity.spots[*node];
            room.add(timeline.due(*node), timeline.now, spot.free.gpus.count(), spot.total.gpus.count());
        }
        room
    }

    /// After a start. Old bounds still hold, so with many nodes they are worked out only now and then.
    pub fn shrink(&mut self, books: &Books) {
        if self.nodes <= 64 || books.capacity.open.len() * 4 < self.nodes * 3 {
            *self = Room::of(books);
        }
    }

    #[inline]
    pub fn add(&mut self, due: Time, now: Time, gpus: u32, total: u32) {
        let longest = due.since(now);
        let place = self.tiers.iter().position(|tier| tier.longest == longest).unwrap_or_else(|| {
            self.tiers.push(Tier { longest, ..Tier::default() });
            self.tiers.len() - 1
        });
        let tier = &mut self.tiers[place];
        (tier.nodes, tier.whole_nodes) = (tier.nodes + 1, tier.whole_nodes + usize::from(gpus >= total));
        (tier.gpus, self.nodes) = (tier.gpus.max(gpus), self.nodes + 1);
    }

    pub fn is_empty(&self) -> bool {
        self.nodes == 0
    }

    pub fn admits(&self, line: &Line) -> bool {
        let nodes = |tier: &Tier| match line.gpus {
            _ if tier.longest < line.length => 0,
            None => tier.whole_nodes,
            Some(gpus) => tier.nodes * usize::from(gpus <= tier.gpus),
        };
        line.nodes <= self.nodes && line.nodes <= self.tiers.iter().map(nodes).sum()
    }
}
