//! With budgets: the pass that shares the cluster. `docs/sharing.md` gives the policy to its users.
//!
//! In order: claims whose victims have left, kept gangs, reservations, debug jobs, the teams by their standing,
//! and last the jobs at lease 0. Starts on free nodes are tried at every event. The search for
//! victims and for reservations costs more, so it is made in rounds, and at once for a job that is new.

mod debug;
mod fair_tree;
mod gangs;
mod idle;
mod order;
mod plans;
mod promises;
mod standing;
mod teams;
mod victims;

use std::collections::{BTreeMap, BTreeSet};

pub(crate) use fair_tree::FairTree;
use order::Order;
use rackem_state::{Job, JobId, Span, Time};
pub use standing::{Standing, standings};
use teams::Reach;
pub(crate) use victims::{Eviction, Field};

use crate::books::{Books, News};
use crate::pass::Pass;
use crate::placement::Request;
use crate::sieve::Failures;
use crate::tenants::Tenant;
use crate::timeline::{Seeker, closing};

/// More nodes than this are many: a segment's worth in an NVL72 rack.
const MANY: usize = 16;

/// What lasts from pass to pass. A new leader does without it at no cost but a little work.
#[derive(Debug, Default)]
pub(crate) struct Pace {
    last_round: Time,
    last_pass: Time,
    /// As of the last round, and of the starts since.
    order: Option<Order>,
    /// Something has happened since then.
    is_stale: bool,
    /// When the standings will have moved enough for another look.
    review: Option<Time>,
    /// When each reservation is next planned again, or each job that got none may next try.
    replans: BTreeMap<JobId, Time>,
    /// When each team may next have a reservation for a gang that is not large.
    grants: BTreeMap<usize, Time>,
    /// Whose turn it is at lease 0: the team after this one.
    last_guest: usize,
    /// The debug jobs that have looked for victims since the last round.
    tried_debug: BTreeSet<JobId>,
    /// What has failed to start, and at what count of openings.
    cannot_start: (u64, Failures),
    /// What has failed to preempt since the last round.
    cannot_evict: (u64, BTreeMap<Reach, Failures>),
}

impl Pace {
    /// Rounds cost more on a larger cluster, and have more to gather. On a small one, every pass is a round.
    fn interval(books: &Books) -> Span {
        Span((books.capacity.spots.len() as u64).saturating_sub(32) * 100).min(Span::minutes(4))
    }

    fn may_plan(&self, job: JobId, now: Time) -> bool {
        self.replans.get(&job).is_none_or(|time| *time <= now)
    }

    pub fn next_wake(&self, books: &Books, now: Time) -> Option<Time> {
        let round = self.last_round + Pace::interval(books);
        let is_wanted = books.backlog.groups.keys().any(|(is_free, _)| !is_free)
            || !books.backlog.claimants.is_empty()
            || !books.backlog.kept.is_empty()
            || books.state().bookings().next().is_some()
            || crate::lane::size(&books.capacity) > 0;
        let changes =
            [self.is_stale.then_some(now), self.review, books.tenants.next_expiry(), books.backlog.next_cooled()];
        let change = changes.into_iter().flatten().min().filter(|_| is_wanted).map(|time| time.max(round));
        deadlines(books).filter(|time| *time > now).chain(change).min()
    }
}

/// What must be acted on at once, whenever the last round was.
fn deadlines(books: &Books) -> impl Iterator<Item = Time> {
    let dues = books.claimants().filter(|(_, claim)| !claim.firm).map(|(_, claim)| claim.due);
    dues.chain(books.state().bookings().flat_map(|booking| [closing(booking, books.state()), booking.end]))
}

struct Sharing<'a, 'b> {
    pass: &'a mut Pass<'b>,
    pace: &'a mut Pace,
    order: Order,
    news: News,
    is_round: bool,
    reserves: bool,
}

pub(crate) fn run(pass: &mut Pass, pace: &mut Pace, reserves: bool) {
    let (now, news) = (pass.now, std::mem::take(&mut pass.books.news));
    pace.is_stale |= news.any || pace.review.is_some_and(|review| review <= now);
    let is_due = deadlines(pass.books).any(|time| pace.last_pass < time && time <= now);
    let is_round = is_due
        || news.service
        || pass.books.is_much_freed(&news)
        || (pace.is_stale && now >= pace.last_round + Pace::interval(pass.books));
    let order = pace.order.take().filter(|_| !is_round).unwrap_or_else(|| Order::of(pass.books, now));
    let mut sharing = Sharing { order, pass, pace, news, is_round, reserves };
    let broken = sharing.pass.start_claimants();
    sharing.pass.draw_lane();
    sharing.mend_gangs();
    sharing.keep_promises(&broken);
    sharing.serve_debug_jobs();
    if is_round {
        sharing.clear_bookings();
    }
    if is_round && reserves {
        sharing.fill_idle_nodes();
        sharing.review_promises();
    }
    if reserves && (is_round || !sharing.pass.books.backlog.fresh.is_empty()) {
        sharing.promise_to_large_gangs();
    }
    sharing.serve_teams();
    sharing.serve_guests();

    let Sharing { order, .. } = sharing;
    let order = pace.order.insert(order);
    pace.last_pass = now;
    if pass.is_full() {
        // The next pass takes up where this one has stopped.
        pass.books.news = News { any: true, service: true, ..news };
        return;
    }
    pass.books.backlog.fresh.clear();
    pass.books.news = News::default();
    if is_round {
        let is_waited_for =
            pass.books.backlog.groups.keys().any(|(is_free, _)| !is_free) || !pass.books.backlog.claimants.is_empty();
        (pace.last_round, pace.is_stale) = (now, false);
        pace.review = is_waited_for.then(|| now + order.holds_for(pass.books));
        pace.replans.retain(|_, time| *time > now);
        pace.tried_debug.clear();
    }
}

impl Books {
    /// The jobs past their leases that `price` puts a price on, and all guests that it does.
    fn field(&self, teams: impl Fn(usize) -> bool, price: impl Fn(&Tenant) -> Option<u64>) -> Field {
        let expired = self.tenants.expired.iter().filter(|(team, _)| teams(**team)).flat_map(|(_, jobs)| jobs);
        let tenants = self.tenants.guests.iter().chain(expired).filter_map(|job| self.tenants.get(*job));
        Field::new(self, tenants.filter_map(|tenant| Some((tenant, price(tenant)?))))
    }
}

impl Sharing<'_, '_> {
    /// After a start, a claim or a reservation.
    fn moved(&mut self) {
        self.order.rerank(self.pass.books, self.pass.now);
        self.pass.check_lane();
    }

    /// A kept gang may preempt what is past its lease and no larger than itself, except a peer that is ahead of it.
    fn mend_gangs(&mut self) {
        let order = &self.order;
        let victims = |books: &Books, job: &Job| {
            let may_evict = job.spec.lease(books.state().config()) > Some(Span::ZERO)
                && !job.strikes.is_looping(books.state().restart_rules());
            let resists = may_evict.then(|| books.resisters_anywhere(order, job))?;
            let gives_way = |tenant: &Tenant| tenant.nodes.len() <= job.spec.shape.nodes as usize && !resists(tenant);
            Some(books.field(|_| true, |tenant| gives_way(tenant).then(|| order.price(tenant))))
        };
        let gangs = self.pass.books.backlog.kept.clone();
        if crate::mending::run(self.pass, &victims) {
            self.make_way_for(&gangs);
            self.moved();
            self.pass.draw_lane();
        }
    }

    fn search(&self, field: &Field, job: &Job, is_debug: bool) -> Option<Eviction> {
        let books = &*self.pass.books;
        let insists = job.claim.as_ref().is_some_and(|claim| claim.due <= self.pass.now + Span(1));
        let seeker = Seeker { insists, ..books.seeker_ahead(job, is_debug) };
        field.search(books, &Request::new(job.shape(), &books.capacity).ok()?, &seeker, &[])
    }

    fn claim(&mut self, job: &Job, eviction: Option<Eviction>) -> bool {
        eviction.is_some_and(|Eviction { nodes, victims }| self.pass.preempt(Ok(job), &nodes, &victims))
    }

    /// Preempts what is past its lease on nodes that are booked for others.
    fn clear_bookings(&mut self) {
        let (state, now) = (self.pass.books.state().clone(), self.pass.now);
        let has_closed =
            |booking: &&std::sync::Arc<rackem_state::Booking>| closing(booking, &state) <= now && now < booking.end;
        for booking in state.bookings().filter(has_closed) {
            let holds = booking.nodes.iter().filter_map(|name| state.node(name)).flat_map(|node| &node.holds);
            let jobs = holds.filter_map(|hold| state.live_job(hold.attempt)).filter(|job| {
                self.pass.books.tenants.has_expired(job.id) && !booking.admits(job.spec.account.as_deref())
            });
            let victims = Vec::from_iter(BTreeSet::from_iter(jobs.map(|job| job.id)));
            if !victims.is_empty() {
                self.pass.preempt(Err(format!("reservation {}", booking.id)), &[], &victims);
            }
        }
    }
}
