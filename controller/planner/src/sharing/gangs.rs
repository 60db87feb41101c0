//! Which waiting gangs get a reservation, and which go first where many nodes lie idle.
//!
//! Reserved nodes are of use only to short leases, so there are few reservations at a time: in each
//! partition one for a large gang, and a handful for the first in their teams.

use std::cmp::Reverse;
use std::sync::Arc;

use rackem_state::Job;

use super::promises::Occasion;
use super::{MANY, Sharing};
use crate::backlog::{Line, team_of};
use crate::books::Books;
use crate::knob;
use crate::sieve::Failures;
use crate::timeline::Rank;

/// A large gang has more than this part of the cluster, and more nodes than a block.
const LARGE: usize = 25;
/// For gangs that are not large. A team that is far behind can have as many again, and the others one.
const RESERVATIONS: usize = 4;
/// How far above the waiting teams' mean, in hundredths, a team may be and still have a large gang go first.
const TOLERANCE: u64 = 110;
/// A gang fills idle nodes if it finds this part of its nodes among them.
const FILLS: usize = 3;
/// With more than this part of the cluster idle, it does so whatever its standing.
const SLACK: usize = 50;

/// Whether its team is behind, and then how much its wait weighs.
type Urgency = (bool, u128);

impl Books {
    fn is_large(&self, job: &Job) -> bool {
        let block = self.capacity.terrain(job.spec.shape.partition.as_deref()).map_or(0, |terrain| terrain.largest);
        job.spec.shape.nodes as usize > block.max(MANY).max(self.capacity.in_service / LARGE)
    }

    fn holders(&self, large: bool) -> impl Iterator<Item = &Arc<Job>> {
        self.claimants().filter(move |(job, claim)| !claim.firm && self.is_large(job) == large).map(|(job, _)| job)
    }

    /// The lines of gangs with many nodes and the team's highest priority. They do not wait for its older, smaller jobs.
    fn gangs(&self, team: usize) -> impl Iterator<Item = (&Line, &Arc<Job>)> {
        let lines = self.backlog.lines((false, team));
        let top = lines.iter().map(|line| line.first.priority).min();
        let gangs =
            lines.iter().filter(move |line| line.nodes > MANY && !line.is_cooling && Some(line.first.priority) == top);
        gangs.filter_map(|line| Some((line, self.state().job(line.first.job)?)))
    }
}

impl Sharing<'_, '_> {
    /// The larger a gang, the less its chance of a start by luck, so size counts squared. A first start counts tenfold.
    fn urgency(&self, team: usize, line: &Line, job: &Job) -> Urgency {
        let waited = u128::from(self.pass.now.since(line.since).0) + 3_600_000;
        (
            self.order.is_behind(team),
            (line.nodes as u128).pow(2) * waited * if job.attempts.is_empty() { 10 } else { 1 },
        )
    }

    pub(super) fn promise_to_large_gangs(&mut self) {
        while !self.pass.is_full() {
            let (this, books) = (&*self, &*self.pass.books);
            let taken = Vec::from_iter(books.holders(true).map(|job| &job.spec.shape.partition));
            if taken.len() >= books.state().config().partitions.len().max(1) {
                return;
            }
            let teams = self.order.teams.iter().filter(|team| self.order.is_entitled(books, **team, TOLERANCE));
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

    /// When a gang ends, another that can start at once takes its nodes, before a reservation can leave them idle.
    pub(super) fn fill_idle_nodes(&mut self) {
        while !self.pass.is_full() {
            let books = &*self.pass.books;
            let is_idle = |node: &&usize| books.capacity.spots[**node].is_idle();
            let idle = books.capacity.open.iter().filter(is_idle).count();
            if idle <= MANY {
                return;
            }
            let holders = books
                .claimants()
                .filter(|(_, claim)| !claim.firm && (MANY + 1..=idle * 8).contains(&claim.nodes.len()));
            let mut gangs: Vec<_> = holders.map(|(job, _)| (None, job, None)).collect();
            for &team in &self.order.teams {
                let is_entitled = self.order.is_entitled(books, team, TOLERANCE);
                let may_fill = is_entitled || idle * SLACK > books.capacity.in_service;
                let own = books.gangs(team).filter(|(line, _)| may_fill && line.nodes <= idle * FILLS);
                gangs.extend(
                    own.map(|(line, job)| {
                        (Some(Reverse((is_entitled, self.urgency(team, line, job)))), job, Some(line))
                    }),
                );
            }
            if gangs.is_empty() {
                return;
            }
            gangs.sort_by_key(|(key, ..)| *key);
            let field = books.field(|_| true, |tenant| (tenant.nodes.len() <= MANY).then(|| self.price(tenant)));
            let mut failures = Failures::new(books);
            let found = gangs.into_iter().find_map(|(_, job, line)| {
                let Some(line) = line else { return Some((job.clone(), self.search(&field, job, false)?)) };
                let head = books.head_of(line).filter(|_| !failures.has(line) && field.room.admits(line))?;
                let eviction = self.search(&field, job, false);
                let eviction =
                    eviction.filter(|found| found.nodes.iter().filter(is_idle).count() * FILLS >= line.nodes);
                eviction.map(|eviction| (job.clone(), eviction)).or_else(|| (failures.add(&head), None).1)
            });
            let Some((job, eviction)) = found else { return };
            if !self.pass.start(&job, false) && !self.claim(&job, Some(eviction)) {
                return;
            }
            self.moved();
        }
    }

    /// Gives a reservation to the team's first job that is not large, if that comes before `limit` and smaller jobs
    /// could keep it waiting. The caller has seen it fail to start.
    pub(super) fn promise_to_first(&mut self, team: usize, limit: Option<Rank>) -> bool {
        let books = &*self.pass.books;
        let is_small = |line: &&Line| {
            line.nodes <= MANY || books.state().job(line.first.job).is_some_and(|job| !books.is_large(job))
        };
        let first = books.backlog.lines((false, team)).iter().filter(is_small).min_by_key(|line| line.first);
        let first = first.filter(|line| {
            self.reserves
                && line.all_gpus > knob("MINGPU", 1)
                && !line.is_cooling
                && limit.is_none_or(|limit| line.first < limit)
                && self.pace.may_plan(line.first.job, self.pass.now)
        });
        let Some(job) = first.and_then(|line| books.job(line.first.job)) else { return false };
        let rivals = books.holders(false).filter(|other| other.spec.shape.partition == job.spec.shape.partition);
        let teams = Vec::from_iter(rivals.map(|other| team_of(other, books.state().config())));
        let own = teams.iter().filter(|other| **other == team).count();
        let has_room = match self.order.is_far_behind(team) {
            true => own < knob("OWNK", RESERVATIONS as u64) as usize,
            false => own == 0 && teams.len() < knob("KS", RESERVATIONS as u64) as usize,
        };
        has_room && self.order.is_entitled(books, team, 100) && self.reserve(&job, Occasion::Grant { is_large: false })
    }
}
