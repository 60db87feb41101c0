//! Decides who runs where. The controller and the simulator both drive this.

use rackem_state::{Command, State, Time};

use crate::books::Books;
use crate::pass::Pass;
use crate::sharing::{self, Pace};
use crate::timeline::Owner;
use crate::{lane, mending, queue};

/// Call [`Scheduler::plan`] whenever the state has changed, and at [`Scheduler::next_wake`].
#[derive(Debug, Default)]
pub struct Scheduler {
    pub(crate) books: Books,
    pace: Pace,
    never_reserves: bool,
    /// With no budgets: when the reservations were last made anew.
    reserved_at: Time,
    wake: Option<Time>,
}

impl Scheduler {
    /// One that makes no reservations under budgets, to measure what they bring.
    pub fn without_reservations() -> Scheduler {
        Scheduler { never_reserves: true, ..Scheduler::default() }
    }

    /// Applies its decisions to `state`, and gives them in order.
    pub fn plan(&mut self, state: &mut State, now: Time) -> Vec<Command> {
        self.pass(state, now, false)
    }

    /// Brings the books to `state` for an explanation. With no budgets reservations are not in the state, so
    /// this goes through a whole pass to make them, and gives its commands.
    pub(crate) fn rehearse(&mut self, state: &State, now: Time) -> Vec<Command> {
        if state.config().budgets.is_empty() {
            return self.pass(&mut state.clone(), now, true);
        }
        self.books.follow(state, now);
        self.books.timeline.lane = lane::choose(&self.books, lane::size(&self.books.capacity), &[]).nodes;
        Vec::new()
    }

    fn pass(&mut self, state: &mut State, now: Time, thorough: bool) -> Vec<Command> {
        let drawings = self.books.drawings;
        self.books.follow(state, now);
        let until = self.reserved_at + queue::shelf_life(&self.books);
        let keeps = !thorough && now < until && drawings == self.books.drawings && queue::may_keep(&mut self.books);
        if !keeps {
            self.books.reservations.clear();
            self.reserved_at = now;
        }
        let drawn = self.books.timeline.windows.iter().filter(|window| matches!(window.owner, Owner::Reservation(_)));
        if drawn.count() != self.books.reservations.len() || !self.books.capacity.exclusive.is_empty() {
            self.books.redraw();
        }
        let (has_budgets, lane_size) = (self.books.has_budgets(), lane::size(&self.books.capacity));
        let mut pass = Pass::new(&mut self.books, state, now, lane_size);
        match has_budgets {
            true => sharing::run(&mut pass, &mut self.pace, !self.never_reserves),
            false => queue::run(&mut pass, thorough),
        }
        let (is_full, commands) = (pass.is_full(), pass.commands);
        let edges = state.bookings().flat_map(|booking| [booking.start, booking.end]).filter(|edge| *edge > now);
        let next = self.pace.next_wake(&self.books, now).filter(|_| has_budgets);
        let next = next.into_iter().chain(mending::next_deadline(&self.books).filter(|time| *time > now));
        self.wake = edges.chain(next).chain(keeps.then_some(until)).chain(is_full.then_some(now)).min();
        commands
    }

    /// When it may have more to decide with no other event.
    pub fn next_wake(&self) -> Option<Time> {
        self.wake
    }
}
