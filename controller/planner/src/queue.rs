//! With no budgets: starts jobs in order of priority, then age, with backfill.
//!
//! The first jobs that cannot start get reservations on exact nodes, from the time limits of those
//! that run. A later job starts only if it delays none of them.

use std::collections::BTreeSet;
use std::iter::Peekable;
use std::sync::Arc;

use rackem_state::{Command, Job, Shape, Span};

use crate::backlog::NO_TEAM;
use crate::books::Books;
use crate::pass::Pass;
use crate::placement::Request;
use crate::sieve::{DEPTH, Failures, Room};
use crate::timeline::Rank;

const RESERVATIONS: usize = 16;
/// Searches for a reservation that may come to nothing in one pass, such as for jobs that wait on a repair.
const FUTILE_SEARCHES: usize = 64;

/// Hands out reservations in the queue's order. That work is put off for as long as no start depends on it.
struct Reserver<'a, I: Iterator<Item = &'a Arc<Job>>> {
    queue: Peekable<I>,
    unreservable: BTreeSet<(&'a Shape, Option<&'a str>)>,
}

impl<'a, I: Iterator<Item = &'a Arc<Job>>> Reserver<'a, I> {
    /// Makes one more reservation for a job ahead of `limit`, if there is one to make.
    fn next(&mut self, books: &mut Books, limit: Option<Rank>) -> bool {
        while books.reservations.len() < RESERVATIONS
            && self.unreservable.len() < FUTILE_SEARCHES
            && let Some(job) = self.queue.next_if(|job| limit.is_none_or(|limit| Rank::of(job) < limit))
        {
            let kind = (job.shape(), job.spec.account.as_deref());
            if self.unreservable.contains(&kind)
                || books.reservations.contains_key(&job.id)
                || !books.state().job(job.id).is_some_and(|job| is_in_line(job))
            {
                continue;
            }
            let found = Request::new(job.shape(), &books.capacity).ok().and_then(|request| {
                let ready = books.timeline.readiness(&request, &books.tenants, |_| false);
                books.timeline.earliest(&request, &books.seeker(job, false), &ready)
            });
            let Some(reservation) = found else {
                self.unreservable.insert(kind);
                continue;
            };
            books.timeline.reserve(&books.capacity, job, &reservation);
            books.reservations.insert(job.id, reservation);
            return true;
        }
        false
    }
}

fn is_in_line(job: &Job) -> bool {
    job.is_queued() && job.kept.is_none()
}

/// How long reservations may serve before they are made anew. They stay good, but may miss an earlier start.
pub(crate) fn shelf_life(books: &Books) -> Span {
    Span((books.capacity.spots.len() as u64).saturating_sub(512) * 50).min(Span::minutes(4))
}

/// Drops the reservations of jobs that have left the queue. Returns whether the rest are still the first in
/// line, with no fault and no gang's end since.
pub(crate) fn may_keep(books: &mut Books) -> bool {
    if books.has_budgets() {
        return false;
    }
    let (news, state) = (std::mem::take(&mut books.news), books.capacity.state());
    books.reservations.retain(|id, _| state.job(*id).is_some_and(|job| is_in_line(job)));
    let mut first = state.queue().filter(|job| is_in_line(job)).take(books.reservations.len());
    !news.service && !books.is_much_freed(&news) && first.all(|job| books.reservations.contains_key(&job.id))
}

/// Lets users' jobs trade places by their own priorities. Returns whether any did.
fn reorder(pass: &mut Pass) -> bool {
    let mut has_traded = false;
    while !pass.is_full()
        && let Some(trade) = pass.books.backlog.users.next_trade()
    {
        has_traded |= pass.issue(Command::Reorder(trade));
    }
    has_traded
}

/// With `thorough`, reservations are made even if no start depends on them.
pub(crate) fn run(pass: &mut Pass, thorough: bool) {
    // Claims are left over from when there were budgets.
    let mut leftovers = pass.start_claimants();
    leftovers.extend(pass.books.claimants().filter(|(_, claim)| !claim.firm).map(|(job, _)| job.clone()));
    leftovers.iter().for_each(|job| _ = pass.drop_claim(job));

    // Reservations go by the order of the queue.
    if reorder(pass) && !pass.books.reservations.is_empty() {
        pass.books.reservations.clear();
        pass.books.redraw();
    }

    crate::mending::run(pass, &|_, _| None);

    pass.draw_lane();
    for job in pass.books.debug_jobs(pass.lane_size) {
        // Anywhere but on the lane it waits for its turn.
        let is_on_lane = |member: &rackem_state::Member| {
            pass.books.capacity.place_of(&member.node).is_some_and(|node| pass.books.timeline.lane.contains(&node))
        };
        if pass.books.gang(&job, true, pass.lane_size).is_some_and(|members| members.iter().all(is_on_lane)) {
            pass.start(&job, true);
        }
    }

    let before = pass.books.state().clone();
    let mut reserver = Reserver { queue: before.queue().take(DEPTH).peekable(), unreservable: BTreeSet::new() };
    let (mut failures, mut room) = (Failures::new(pass.books), Room::of(pass.books));
    while !pass.is_full()
        && let Some(head) =
            pass.books.head(pass.books.backlog.lines((false, NO_TEAM)), |line| room.admits(line) && !failures.has(line))
    {
        let is_debug = pass.books.is_debug_turn(&head.job, pass.lane_size);
        let fits = |books: &Books, heeds| {
            let seeker = crate::timeline::Seeker { may_use_lane: true, ..books.seeker(&head.job, is_debug) };
            let request = Request::new(head.job.shape(), &books.capacity);
            request.is_ok_and(|request| request.fits(&books.timeline.present(&request, &seeker, heeds)))
        };
        if !fits(pass.books, |_| false) {
            failures.add_shape(head.shape, Span::ZERO);
            continue;
        }
        while fits(pass.books, |_| true) && reserver.next(pass.books, Some(Rank::of(&head.job))) {}
        match pass.start(&head.job, is_debug) {
            true => {
                room.shrink(pass.books);
                reorder(pass);
            }
            false => failures.add(&head),
        }
    }
    while thorough && reserver.next(pass.books, None) {}
}
