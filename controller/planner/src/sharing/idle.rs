//! Where many nodes lie idle, lets a gang that would fill them go out of its turn.
//!
//! A gang's end frees more than small jobs can use, and a reservation would leave that idle for hours.

use std::cmp::Reverse;
use std::sync::Arc;

use rackem_state::{Job, JobId, Span};

use super::victims::{Eviction, Field};
use super::{MANY, Sharing};
use crate::backlog::Line;
use crate::books::Books;
use crate::placement::Request;
use crate::sieve::Failures;
use crate::timeline::{Rank, Seeker};

/// A gang fills idle nodes if it finds one in this many of its nodes among them.
const FILLS: usize = 3;
/// The same for a gang that has a reservation.
const EARLY: usize = 8;
/// With more than one in this many nodes idle, a gang may fill them whatever its standing.
const SLACK: usize = 50;
/// A reservation that keeps more than one in this many nodes idle may be asked to wait.
const WASTE: usize = 25;
/// How many gangs in a round may ask a reservation to wait.
const ASKS: usize = 4;

impl Books {
    fn count_idle<'a>(&self, nodes: impl IntoIterator<Item = &'a usize>) -> usize {
        nodes.into_iter().filter(|node| self.capacity.spots[**node].is_idle()).count()
    }
}

impl Sharing<'_, '_> {
    pub(super) fn fill_idle_nodes(&mut self) {
        while !self.pass.is_full() && self.fill_once() {
            self.moved();
        }
    }

    fn fill_once(&mut self) -> bool {
        let books = &*self.pass.books;
        let idle = books.count_idle(&books.capacity.open);
        let holders = books
            .claimants()
            .filter(|(_, claim)| !claim.firm && (MANY + 1..=idle * EARLY).contains(&claim.nodes.len()));
        let holders = Vec::from_iter(holders.map(|(job, _)| job.clone()));
        let gangs = self.fillers(idle);
        if idle <= MANY || (holders.is_empty() && gangs.is_empty()) {
            return false;
        }
        let field = books.field(|_| true, |tenant| (tenant.nodes.len() <= MANY).then(|| self.order.price(tenant)));
        let found = holders.iter().find_map(|job| {
            Some((job.clone(), self.search(&field, job, false).filter(|found| self.does_fill(job, found, EARLY))?))
        });
        if let Some((job, eviction)) = found.or_else(|| self.fills(&gangs, &field, None).next()) {
            return self.pass.start(&job, false) || self.claim(&job, Some(eviction));
        }
        let is_wasteful =
            |job: &&Arc<Job>| books.count_idle(books.claimed(job.id)[0]) * WASTE > books.capacity.in_service;
        // One that has never run, and has waited for two leases, has waited enough.
        let patience = Span(books.state().policy().max_min_runtime().0 * 2);
        let can_wait = |job: &&Arc<Job>| !job.attempts.is_empty() || self.pass.now.since(job.eligible_at()) < patience;
        let mut large = holders.iter().filter(|job| self.order.is_saturated && books.is_large(job));
        let Some(holder) = large.find(|job| can_wait(job) && is_wasteful(job)) else { return false };
        let asks = Vec::from_iter(self.fills(&gangs, &field, Some(holder.id)).take(ASKS));
        asks.into_iter().any(|(job, eviction)| {
            let lease = job.spec.lease(self.pass.books.state().config()).unwrap_or_default();
            self.postpone(holder, &eviction.nodes, lease) && self.claim(&job, Some(eviction))
        })
    }

    /// Whether one in `part` of its nodes is idle, and no victim is a peer that is ahead of it.
    fn does_fill(&self, job: &Job, Eviction { nodes, victims }: &Eviction, part: usize) -> bool {
        let books = &*self.pass.books;
        books.count_idle(nodes) * part >= nodes.len() && {
            let resists = books.resisters_anywhere(&self.order, job);
            !victims.iter().filter_map(|victim| books.tenants.get(*victim)).any(resists)
        }
    }

    /// The lines that might fill so many idle nodes, the most urgent first.
    fn fillers(&self, idle: usize) -> Vec<&Line> {
        let (books, mut gangs) = (&*self.pass.books, Vec::new());
        for &team in self.order.teams.iter().filter(|_| idle > MANY) {
            let is_entitled = self.order.may_go_first(books, team);
            let may_fill = is_entitled || idle * SLACK > books.capacity.in_service;
            let own = books.gangs(team).filter(|(line, _)| may_fill && line.nodes <= idle * FILLS);
            gangs.extend(own.map(|(line, job)| (Reverse((is_entitled, self.urgency(team, line, job))), line)));
        }
        gangs.sort_by_key(|(key, _)| *key);
        gangs.into_iter().map(|(_, line)| line).collect()
    }

    /// Those that could start now, if the reservation of `past` were not in the way.
    fn fills<'a>(
        &'a self,
        lines: &'a [&Line],
        field: &'a Field,
        past: Option<JobId>,
    ) -> impl Iterator<Item = (Arc<Job>, Eviction)> {
        let books = &*self.pass.books;
        let mut failures = Failures::new(books);
        lines.iter().filter_map(move |line| {
            let head =
                books.head_of(line).filter(|_| !failures.has(line) && (past.is_some() || field.room.admits(line)))?;
            let seeker = books.seeker_ahead(&head.job, false);
            let seeker = Seeker { rank: Rank { job: past.unwrap_or(head.job.id), ..seeker.rank }, ..seeker };
            let eviction = field.search(books, &Request::new(head.job.shape(), &books.capacity).ok()?, &seeker, &[]);
            let eviction = eviction.filter(|found| self.does_fill(&head.job, found, FILLS));
            if eviction.is_none() {
                failures.add(&head);
            }
            Some((head.job, eviction?))
        })
    }
}
