//! Which waiting gangs get a reservation.
//!
//! Reserved nodes are of use only to short leases, so there are few reservations at a time: in each
//! partition one for a large gang, and a handful for the first in their teams.

use std::cmp::Reverse;
use std::sync::Arc;

use rackem_state::{Job, Span};

use super::promises::Occasion;
use super::{MANY, Sharing};
use crate::backlog::{Line, team_of};
use crate::books::Books;
use crate::timeline::Rank;

/// A large gang has more than one in this many of the nodes, and more nodes than a block.
const LARGE: usize = 25;
/// For gangs that are not large: one for each team and this many in all, or this many for a team that is far behind.
const RESERVATIONS: usize = 4;
/// How many times as much the wait of a gang counts if it has never run.
const FIRST_START: u128 = 30;

/// Whether its team is behind on a full cluster, and then how much its wait weighs.
pub(super) type Urgency = (bool, u128);

impl Books {
    pub(super) fn is_large(&self, job: &Job) -> bool {
        let block = self.capacity.terrain(job.spec.shape.partition.as_deref()).map_or(0, |terrain| terrain.largest);
        job.spec.shape.nodes as usize > block.max(MANY).max(self.capacity.in_service / LARGE)
    }

    fn holders(&self, large: bool) -> impl Iterator<Item = &Arc<Job>> {
        self.claimants().filter(move |(job, claim)| !claim.firm && self.is_large(job) == large).map(|(job, _)| job)
    }

    /// The lines of gangs with many nodes and the team's highest priority. They do not wait for its older, smaller jobs.
    pub(super) fn gangs(&self, team: usize) -> impl Iterator<Item = (&Line, &Arc<Job>)> {
        let lines = self.backlog.lines((false, team));
        let top = lines.iter().map(|line| line.first.priority).min();
        let gangs =
            lines.iter().filter(move |line| line.nodes > MANY && !line.is_cooling && Some(line.first.priority) == top);
        gangs.filter_map(|line| Some((line, self.state().job(line.first.job)?)))
    }
}

impl Sharing<'_, '_> {
    /// The larger a gang, the less its chance of a start by luck, so size counts squared.
    pub(super) fn urgency(&self, team: usize, line: &Line, job: &Job) -> Urgency {
        let waited = u128::from(self.pass.now.since(line.since).0) + 3_600_000;
        let weight = (line.nodes as u128).pow(2) * waited * if job.attempts.is_empty() { FIRST_START } else { 1 };
        (self.order.is_saturated && self.order.is_behind(team), weight)
    }

    pub(super) fn promise_to_large_gangs(&mut self) {
        while !self.pass.is_full() {
            let (this, books) = (&*self, &*self.pass.books);
            let taken = Vec::from_iter(books.holders(true).map(|job| &job.spec.shape.partition));
            if taken.len() >= books.state().config().partitions.len().max(1) {
                return;
            }
            let teams = self.order.teams.iter().filter(|team| self.order.may_go_first(books, **team));
            let gangs =
                teams.flat_map(|team| books.gangs(*team).map(move |(line, job)| (this.urgency(*team, line, job), job)));
            let may_ask = |job: &Job| {
                books.is_large(job)
                    && !taken.contains(&&job.spec.shape.partition)
                    && self.pace.may_plan(job.id, self.pass.now)
            };
            let first = gangs.filter(|(_, job)| may_ask(job)).max_by_key(|(urgency, job)| (*urgency, Reverse(job.id)));
            let Some(job) = first.map(|(_, job)| job.clone()) else { return };
            if self.reserve(&job, Occasion::Grant { is_large: true }) {
                self.moved();
            }
        }
    }

    /// Gives a reservation to the team's first job that is not large, if that comes before `limit` and smaller jobs
    /// could keep it waiting. The caller has seen it fail to start.
    pub(super) fn promise_to_first(&mut self, team: usize, limit: Option<Rank>) -> bool {
        let books = &*self.pass.books;
        // A job of one node mostly finds a place by itself.
        let longest = books.state().policy().max_min_runtime();
        let is_small = |line: &&Line| {
            line.nodes <= MANY || books.state().job(line.first.job).is_some_and(|job| !books.is_large(job))
        };
        let first = books.backlog.lines((false, team)).iter().filter(is_small).min_by_key(|line| line.first);
        let first = first.filter(|line| {
            self.reserves
                && (line.nodes > 1 || self.pass.now.since(line.since) >= longest)
                && !line.is_cooling
                && limit.is_none_or(|limit| line.first < limit)
                && self.pace.may_plan(line.first.job, self.pass.now)
        });
        // A reservation would take a debug job out of the line for the lane.
        let has_lane =
            |job: &Arc<Job>| job.spec.shape.nodes as usize <= self.pass.lane_size && books.backlog.is_debug(job.id);
        let Some(job) = first.and_then(|line| books.job(line.first.job)).filter(|job| !has_lane(job)) else {
            return false;
        };
        let rivals = books.holders(false).filter(|other| other.spec.shape.partition == job.spec.shape.partition);
        let teams = Vec::from_iter(rivals.map(|other| team_of(other, books.state().config())));
        let own = teams.iter().filter(|other| **other == team).count();
        let has_room = match self.order.is_far_behind(team) {
            true => own < RESERVATIONS,
            false => {
                own == 0
                    && teams.len() < RESERVATIONS
                    && self.pace.grants.get(&team).is_none_or(|time| *time <= self.pass.now)
            }
        };
        // Each may preempt whoever is in its way, so with no pause a backlog would leave no job past its lease.
        let pause = Span(longest.0 / 8);
        let is_granted = has_room
            && self.order.is_entitled(books, team, 100)
            && self.reserve(&job, Occasion::Grant { is_large: false });
        self.pace.grants.extend(is_granted.then_some((team, self.pass.now + pause)));
        is_granted
    }
}
