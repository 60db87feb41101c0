//! Makes reservations, moves them, and keeps them.
//!
//! Every lease ends at a known time, so a gang's nodes can be chosen now and taken back then. Until
//! that time they go only to jobs whose leases end before it, and what is past its lease runs on.

use std::collections::BTreeSet;
use std::sync::Arc;

use rackem_state::command::Reserve;
use rackem_state::{Claim, Command, Job, JobId, Span};

use super::plans::Plan;
use super::{MANY, Pace, Sharing};
use crate::books::Books;
use crate::timeline::{Reservation, longest_notice};

/// A reservation moves, at the same time, to give up at least this many idle nodes.
const WORTH_FREEING: usize = 8;
/// An idle node-hour weighs as much as this many node-hours of a gang's wait.
const IDLE_WEIGHT: u64 = 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Occasion {
    /// It has none. Unless `is_large`, it gets none where one job has all the nodes that it wants: they will
    /// come free together, and the order alone can decide.
    Grant { is_large: bool },
    /// It keeps the one that it has, unless there is a better.
    Review,
    /// Its time has come, and it cannot start.
    Late,
    /// Some of its nodes are out of service, or have gone to a gang that lost one.
    Broken,
}

impl Sharing<'_, '_> {
    /// Those with a reservation, the first due first.
    fn holders(&self) -> Vec<Arc<Job>> {
        let mut jobs: Vec<_> = self.pass.books.claimants().filter(|(_, claim)| !claim.firm).collect();
        jobs.sort_by_key(|(job, claim)| (claim.due, job.id));
        jobs.into_iter().map(|(job, _)| job.clone()).collect()
    }

    /// Starts, or clears the way for, the gangs whose time has come. The `broken` have lost a firm claim.
    pub(super) fn keep_promises(&mut self, broken: &[Arc<Job>]) {
        let commands = self.pass.commands.len();
        for job in broken {
            self.pass.drop_claim(job);
            if let Some(job) = self
                .pass
                .books
                .job(job.id)
                .filter(|job| self.reserves && (job.promised.is_some() || job.spec.shape.nodes > 1))
            {
                self.reserve(&job, Occasion::Broken);
            }
        }
        for job in self.holders() {
            let books = &*self.pass.books;
            let may_fit =
                books.capacity.open.len() >= job.spec.shape.nodes as usize && (self.news.freed > 0 || self.is_round);
            let is_sound = |node: &usize| books.capacity.spots[*node].node.is_healthy();
            let is_broken = self.news.service && !books.claimed(job.id)[0].iter().all(is_sound);
            let is_due = self.is_round && job.claim.as_ref().is_some_and(|claim| claim.due <= self.pass.now);
            let is_placed = if is_due { self.take_place(&job) } else { may_fit && self.pass.start(&job, false) };
            if !is_placed && (is_broken || is_due) {
                self.reserve(&job, if is_broken { Occasion::Broken } else { Occasion::Late });
            }
        }
        if self.pass.commands.len() > commands {
            self.moved();
        }
    }

    /// Plans anew the reservations on whose nodes these kept gangs have restarted, or are about to.
    pub(super) fn make_way_for(&mut self, gangs: &BTreeSet<JobId>) {
        for job in self.holders() {
            let books = &*self.pass.books;
            let is_taken = |node: &usize| {
                let node = &books.capacity.spots[*node].node;
                let has_claimed = |id: &JobId| books.backlog.claimants.contains(id) && gangs.contains(id);
                node.holds.iter().any(|hold| hold.stopped_at.is_none() && gangs.contains(&hold.attempt.job))
                    || books.state().claimants(&node.name).iter().any(has_claimed)
            };
            if books.claimed(job.id)[0].iter().any(is_taken) {
                self.reserve(&job, Occasion::Broken);
            }
        }
    }

    /// Jobs end before their leases do, so an earlier start keeps turning up.
    pub(super) fn review_promises(&mut self) {
        for job in self.holders() {
            if (self.news.freed > MANY || self.pace.may_plan(job.id, self.pass.now))
                && self.reserve(&job, Occasion::Review)
            {
                self.moved();
            }
        }
    }

    /// Starts the gang or preempts for it, if its way is clear of leases.
    fn take_place(&mut self, job: &Job) -> bool {
        if self.pass.start(job, false) {
            return true;
        }
        let resists = self.pass.books.resisters(&self.order, job);
        let field = self.pass.books.field(|_| true, |tenant| (!resists(tenant)).then(|| self.order.price(tenant)));
        let eviction = self.search(&field, job, false);
        self.claim(job, eviction)
    }

    /// Gives the gang the earliest reservation, or its place if that can be had now. Returns whether anything changed.
    pub(super) fn reserve(&mut self, job: &Job, occasion: Occasion) -> bool {
        let (books, now) = (&*self.pass.books, self.pass.now);
        let pause = Span(Pace::interval(books).0 * 5 + 1);
        self.pace.replans.insert(job.id, now + pause);
        let margin = margin(books);
        let is_forced = matches!(occasion, Occasion::Late | Occasion::Broken);
        let mut plan = books.plan(&self.order, job, false);
        let misses = |promised| plan.as_ref().is_none_or(|plan| plan.reservation.start + margin > promised);
        if is_forced && job.promised.is_some_and(misses) {
            plan = books.plan(&self.order, job, true);
        }
        let Some(plan) = plan else {
            return is_forced && job.claim.is_some() && self.pass.drop_claim(job);
        };
        let (is_now, is_better) =
            (plan.reservation.start <= now + Span(1), self.is_worth_logging(job, &plan.reservation, occasion, pause));
        if is_now && (is_better || job.claim.is_some()) && self.take_place(job) {
            return true;
        }
        if !is_better {
            return false;
        }
        let claim = self.pass.books.claim_for(job, plan);
        // On a full cluster, a large gang's promise leaves room to let one other go first.
        let slack = if self.order.is_saturated && self.pass.books.is_large(job) {
            self.pass.books.state().policy().max_min_runtime()
        } else {
            Span::ZERO
        };
        let promised = Some(claim.spares_due + slack + margin);
        self.pass.issue(Command::Reserve(Reserve { attempt: job.next_attempt(), claim: Some(claim), promised }))
    }

    fn is_worth_logging(
        &self,
        job: &Job,
        Reservation { start, nodes }: &Reservation,
        occasion: Occasion,
        pause: Span,
    ) -> bool {
        let books = &*self.pass.books;
        let holders = |node: &usize| books.capacity.spots[*node].node.holds.iter().map(|hold| hold.attempt);
        let idle = |nodes: &[usize]| nodes.iter().filter(|node| books.capacity.spots[**node].is_idle()).count();
        match (occasion, &job.claim) {
            (Occasion::Grant { is_large: false }, _) => {
                let first = nodes.first().and_then(|node| holders(node).next());
                first.is_none() || !nodes.iter().all(|node| holders(node).eq(first))
            }
            (Occasion::Review, Some(claim)) => {
                let frees_nodes = idle(nodes) + WORTH_FREEING <= idle(books.claimed(job.id)[0]);
                *start + pause < claim.due || (*start <= claim.due && frees_nodes)
            }
            // Otherwise it waits for something that no plan knows of, such as a channel.
            (Occasion::Late, _) => *start > self.pass.now + Span(1),
            _ => true,
        }
    }

    /// Moves the holder's reservation off these nodes for the length of another gang's lease, if that keeps its promise
    /// and the idle time saved is worth its delay.
    pub(super) fn postpone(&mut self, holder: &Job, nodes: &[usize], lease: Span) -> bool {
        let (books, now) = (&*self.pass.books, self.pass.now);
        let until = now + longest_notice(books.state().policy()) + lease;
        let Some((old, plan)) = holder.claim.as_ref().zip(books.plan_around(&self.order, holder, false, nodes, until))
        else {
            return false;
        };
        let idle = nodes.iter().filter(|node| books.capacity.spots[**node].is_idle()).count() as u64;
        let (saved, delay) =
            (idle * old.due.since(now).0, old.nodes.len() as u64 * plan.reservation.start.since(old.due).0);
        let claim = (saved * IDLE_WEIGHT >= delay).then(|| books.claim_for(holder, plan));
        let claim = claim.filter(|claim| Some(claim.spares_due + margin(books)) <= holder.promised);
        claim.is_some()
            && self.pass.issue(Command::Reserve(Reserve { attempt: holder.next_attempt(), claim, promised: None }))
    }
}

/// From when a reservation is due until the gang has started: the victims take their notice, and a lease that
/// began late in preparing ends late.
fn margin(books: &Books) -> Span {
    Span(longest_notice(books.state().policy()).0 + books.state().policy().start_timeout.0)
}

impl Books {
    fn claim_for(&self, job: &Job, plan: Plan) -> Claim {
        let (nodes, due) = (self.names(&plan.reservation.nodes), plan.reservation.start);
        let spares = self.spares(job, plan).unwrap_or(Reservation { start: due, nodes: Vec::new() });
        Claim { nodes, due, firm: false, spares: self.names(&spares.nodes), spares_due: spares.start }
    }
}
