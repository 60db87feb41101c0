//! With budgets: the pass that shares the cluster. `docs/sharing.md` gives the policy to its users.
//!
//! In order: claims whose victims have left, reservations, debug jobs, the teams by their standing,
//! and last the jobs at lease 0. Starts on free nodes are tried at every event. The search for
//! victims and for reservations costs more, so it is made in rounds, and at once for a job that is new.

mod debug;
mod fair_tree;
mod promises;
mod standing;
mod victims;

use std::collections::{BTreeMap, BTreeSet};

pub(crate) use fair_tree::FairTree;
use rackem_state::{Job, JobId, Span, Time};
pub(crate) use standing::Order;
pub use standing::{Standing, standings};
use victims::{Eviction, Field};

use crate::backlog::{Line, NO_TEAM};
use crate::books::{Books, News};
use crate::knob;
use crate::pass::Pass;
use crate::placement::Request;
use crate::sieve::{Failures, Room};
use crate::tenants::Tenant;
use crate::timeline::closing;

/// What a preemption is taken to cost its victim: the grace, and getting back to work.
const RESTART: Span = Span::secs(150);

/// Most searches spare the jobs with more GPUs than this, and need not look at their many nodes.
const NARROW: u64 = 500;

/// What lasts from pass to pass. A new leader does without it at no cost but a little work.
#[derive(Debug, Default)]
pub(crate) struct Pace {
    last_round: Time,
    last_pass: Time,
    /// Something has happened since then.
    is_stale: bool,
    /// When the standings will have moved enough for another look.
    review: Option<Time>,
    /// When each reservation is next planned again, or each job that got none may next try.
    replans: BTreeMap<JobId, Time>,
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
    /// Rounds cost more on a larger cluster, and have more to gather.
    fn interval(books: &Books) -> Span {
        Span(books.capacity.spots.len() as u64 * knob("ROUND", 20))
    }

    pub fn next_wake(&self, books: &Books, now: Time) -> Option<Time> {
        let round = self.last_round + Pace::interval(books);
        let is_wanted = books.backlog.groups.keys().any(|(is_free, _)| !is_free)
            || !books.backlog.claimants.is_empty()
            || books.state().bookings().next().is_some()
            || crate::lane::size(&books.capacity) > 0;
        let changes =
            [self.is_stale.then_some(now), self.review, books.tenants.next_expiry(), books.backlog.next_cooled()];
        let change = changes.into_iter().flatten().min().filter(|_| is_wanted).map(|time| time.max(round));
        let dues = books.claimants().map(|(_, claim)| claim.due);
        let edges = books.state().bookings().map(|booking| closing(booking, books.state()));
        dues.chain(edges).filter(|time| *time > now).chain(change).min()
    }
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
    let is_round = pace.is_stale && now >= pace.last_round + Pace::interval(pass.books);
    let mut sharing = Sharing { order: Order::of(pass.books, now), pass, pace, news, is_round, reserves };
    let broken = sharing.pass.start_claimants();
    sharing.pass.draw_lane();
    sharing.keep_promises(&broken);
    sharing.clear_bookings();
    sharing.serve_debug_jobs();
    sharing.promise_to_large_gangs();
    sharing.serve_teams();
    sharing.serve_guests();

    let Sharing { order, .. } = sharing;
    pace.last_pass = now;
    if pass.is_full() {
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
    /// Guests go first, and then the teams that stand worst.
    fn price(&self, tenant: &Tenant) -> u64 {
        let behind = self.order.teams.iter().rev().position(|team| *team == tenant.team).unwrap_or(0);
        if tenant.is_guest {
            knob("GUEST", 8)
        } else {
            64 + knob("RANKP", 32) * behind as u64 / self.order.teams.len() as u64
        }
    }

    fn search(&self, field: &Field, job: &Job, is_debug: bool, largest: u64) -> Option<Eviction> {
        let books = &*self.pass.books;
        field.search(
            books,
            &Request::new(&job.spec.shape, &books.capacity).ok()?,
            &books.seeker(job, is_debug),
            largest,
            &[],
        )
    }

    fn claim(&mut self, job: &Job, eviction: Option<Eviction>) -> bool {
        eviction.is_some_and(|Eviction { nodes, victims }| self.pass.preempt(Ok(job), &nodes, &victims))
    }

    fn forget_old_failures(&mut self) {
        let books = &*self.pass.books;
        if self.pace.cannot_start.0 != books.openings {
            self.pace.cannot_start = (books.openings, Failures::new(books));
        }
        if self.is_round || self.pace.cannot_evict.0 != books.backlog.renumberings {
            self.pace.cannot_evict = (books.backlog.renumberings, BTreeMap::new());
        }
    }

    /// Goes down the teams, and from the top again after each start.
    fn serve_teams(&mut self) {
        self.forget_old_failures();
        let (mut room, mut done) = (Room::of(self.pass.books), BTreeSet::new());
        let mut fields = BTreeMap::<Reach, Field>::new();
        while !self.pass.is_full()
            && (self.is_round || !room.is_empty() || !self.pass.books.backlog.fresh.is_empty())
            && let Some(&team) = self.order.teams.iter().find(|team| !done.contains(*team))
        {
            let books = &*self.pass.books;
            let lines = books.backlog.lines((false, team));
            let could_start = |line: &Line| room.admits(line) && !self.pace.cannot_start.1.has(line);
            let has_fresh = books.backlog.fresh.values().any(|own| *own == team);
            let may_evict =
                |line: &Line| !line.is_cooling && (self.is_round || books.backlog.fresh.contains_key(&line.first.job));
            let reach = (!lines.is_empty() && (self.is_round || has_fresh)).then(|| self.reach(team, lines));
            // A line's reach is its team's, up to some size of victim.
            let known: Vec<_> = reach
                .iter()
                .flat_map(|reach| [false, true].map(|is_wide| Reach { is_wide, ..reach.clone() }))
                .map(|reach| (self.pace.cannot_evict.1.get(&reach), fields.get(&reach)))
                .collect();
            let could_evict = |line: &Line| {
                known.get(usize::from(self.is_wide(line))).is_some_and(|(failures, field)| {
                    failures.is_none_or(|failures| !failures.has(line))
                        && field.is_none_or(|field| field.room.admits(line))
                        && may_evict(line)
                })
            };
            let has_moved = match books.head(lines, |line| could_start(line) || could_evict(line)) {
                None => (done.insert(team), self.promise_in_order(team)).1,
                Some((head, line)) if could_start(line) => {
                    self.promise_ahead_of(team, &head.job)
                        || self.pass.start(&head.job, false)
                        || (self.pace.cannot_start.1.add(&head), false).1
                }
                Some((head, line)) => {
                    let reach = Reach { is_wide: self.is_wide(line), ..reach.unwrap_or_default() };
                    let eviction = self.cheap_eviction(&head.job).or_else(|| {
                        let field = fields.entry(reach.clone()).or_insert_with(|| self.field_within(&reach));
                        self.search(field, &head.job, false, self.largest_victim(line))
                    });
                    self.claim(&head.job, eviction) || {
                        self.pace
                            .cannot_evict
                            .1
                            .entry(reach)
                            .or_insert_with(|| Failures::new(self.pass.books))
                            .add(&head);
                        false
                    }
                }
            };
            if has_moved {
                self.order.rerank(self.pass.books, self.pass.now);
                room.shrink(self.pass.books);
                fields.clear();
            }
        }
    }

    /// A job of one node can do no better than to take the place of one guest no larger than itself.
    fn cheap_eviction(&self, job: &Job) -> Option<Eviction> {
        let books = &*self.pass.books;
        let (gpus, seeker) = (books.capacity.gpus_of(job), books.seeker(job, false));
        let guests = books.tenants.guests.iter().rev().filter_map(|job| books.tenants.get(*job));
        let alike = guests.filter(|guest| {
            (guest.gpus, guest.nodes.len()) == (gpus, job.spec.shape.nodes as usize)
                && !books.timeline.is_barred(guest.nodes[0], &seeker, self.pass.now, |_| true)
        });
        let guest = (job.spec.shape.nodes <= 2).then(|| alike.into_iter().next()).flatten()?;
        self.search(&Field::new(books, [(guest, 1)].into_iter()), job, false, u64::MAX)
    }

    fn reach(&self, team: usize, lines: &[Line]) -> Reach {
        let books = &*self.pass.books;
        let with_expired = books.tenants.expired.iter().filter(|(_, jobs)| !jobs.is_empty()).map(|(other, _)| *other);
        let teams = with_expired.filter(|other| self.order.outranks(books, team, *other)).collect();
        // Only the team's most urgent jobs may have its own jobs' places, and they come first in any case.
        let top = lines.iter().map(|line| line.first.priority).min().filter(|_| team != NO_TEAM);
        let own = books.tenants.expired.get(&team).into_iter().flatten().filter_map(|job| books.tenants.get(*job));
        let has_lower = top.is_some_and(|top| {
            lines.iter().any(|line| line.first.priority == top)
                && own.into_iter().any(|tenant| tenant.rank.priority > top)
        });
        Reach { teams, is_wide: false, own: top.filter(|_| has_lower).map(|top| (team, top.0)) }
    }

    fn field_within(&self, reach: &Reach) -> Field {
        let is_lower =
            |tenant: &Tenant| reach.own.is_some_and(|(team, top)| tenant.team == team && tenant.rank.priority.0 < top);
        self.pass.books.field(
            |team| reach.teams.contains(&team) || reach.own.is_some_and(|(own, _)| own == team),
            |tenant| {
                ((reach.is_wide || tenant.gpus <= NARROW)
                    && (tenant.is_guest || reach.teams.contains(&tenant.team) || is_lower(tenant)))
                .then(|| self.price(tenant))
            },
        )
    }

    /// A small job stops a much larger one only once its own wait has cost as much.
    fn largest_victim(&self, line: &Line) -> u64 {
        let (gpus, waited) = (line.all_gpus.max(1), self.pass.now.since(line.since));
        knob("ALLOW", 144) + gpus * knob("OVER", 2) + gpus * waited.0 / RESTART.0 / knob("PATIENCE", 1)
    }

    fn is_wide(&self, line: &Line) -> bool {
        let (gpus, waited) = (line.all_gpus.max(1), self.pass.now.since(line.since));
        144 + gpus * 2 + gpus * waited.0 / RESTART.0 > NARROW
    }

    /// The teams take turns, whatever their standing.
    fn serve_guests(&mut self) {
        let mut failures = std::mem::take(&mut self.pace.cannot_start.1);
        let (mut room, mut done) = (Room::of(self.pass.books), BTreeSet::new());
        while !self.pass.is_full() && !room.is_empty() {
            let books = &*self.pass.books;
            let teams =
                books.backlog.groups.range((true, 0)..).map(|((_, team), _)| *team).filter(|team| !done.contains(team));
            let Some(team) = teams.min_by_key(|team| (*team <= self.pace.last_guest, *team)) else { break };
            match books
                .head(books.backlog.lines((true, team)), |line| room.admits(line) && !failures.has(line))
                .map(|(head, _)| head)
            {
                None => drop(done.insert(team)),
                Some(head) if self.pass.start(&head.job, false) => {
                    (self.pace.last_guest = team, room.shrink(self.pass.books)).1
                }
                Some(head) => failures.add(&head),
            }
        }
        self.pace.cannot_start.1 = failures;
    }

    /// Preempts what is past its lease on nodes that are booked for others.
    fn clear_bookings(&mut self) {
        let (state, now) = (self.pass.books.state().clone(), self.pass.now);
        let has_closed =
            |booking: &&std::sync::Arc<rackem_state::Booking>| closing(booking, &state) <= now && now < booking.end;
        for booking in state
            .bookings()
            .filter(has_closed)
            .filter(|booking| self.is_round || closing(booking, &state) > self.pace.last_round)
        {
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

/// Whose expired jobs a team may preempt, besides guests.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Reach {
    /// Jobs of any size.
    is_wide: bool,
    teams: Vec<usize>,
    /// Its own, below this priority.
    own: Option<(usize, i32)>,
}
