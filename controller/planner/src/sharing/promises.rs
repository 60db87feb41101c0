//! Reservations: which waiting gangs get a promised start, and how the promise is kept.
//!
//! Every lease ends at a known time, so a gang's nodes can be chosen now and taken back then. Until
//! that time they go only to jobs whose leases end before it, and what is past its lease runs on.

use std::collections::BTreeSet;
use std::sync::Arc;

use rackem_state::command::Reserve;
use rackem_state::{Claim, Command, Job, JobId, Shape, Span, Time};

use super::{Order, Sharing};
use crate::backlog::{Line, NO_TEAM, cools_at, team_of};
use crate::books::Books;
use crate::knob;
use crate::placement::Request;
use crate::tenants::Tenant;
use crate::timeline::{NEVER, Rank, Reservation, Seeker, longest_notice};

/// A gang is large if it has more nodes than this, and than a block.
const LARGE: usize = 16;

#[derive(Debug, Default)]
pub(crate) struct Prospect {
    pub start: Option<Time>,
    pub blockers: BTreeSet<JobId>,
}

impl Books {
    fn is_large(&self, nodes: usize, job: &Job) -> bool {
        let block = self.capacity.terrain(job.spec.shape.partition.as_deref()).map_or(0, |terrain| terrain.largest);
        nodes > block.max(LARGE).max(self.capacity.in_service * knob("LARGE", 4) as usize / 100)
    }

    /// Picks the running jobs that keep their places against the gang's reservation even after their leases:
    /// those of a size with it that are ahead of it, unless they are on nodes that it has reserved already.
    fn resisters(&self, order: &Order, job: &Job) -> impl Fn(&Tenant) -> bool + use<> {
        let (team, rank, own) = (team_of(job, self.state().config()), Rank::of(job), self.on_claim(job));
        let better = Vec::from_iter(
            (0..order.usage.len()).map(|other| knob("OTHER", 1) == 1 && order.outranks(self, other, team)),
        );
        let least = job.spec.shape.nodes as usize / knob("PEER", 4) as usize;
        let owns = knob("OWN", 1) == 1;
        move |tenant| {
            let is_ahead = || {
                if tenant.team == team { owns && tenant.rank < rank } else { better.get(tenant.team) == Some(&true) }
            };
            tenant.nodes.len() > least && !tenant.is_guest && is_ahead() && own.binary_search(&tenant.id.job).is_err()
        }
    }

    /// The jobs on the gang's reserved nodes, which make way whatever their standing is by then.
    fn on_claim(&self, job: &Job) -> Vec<JobId> {
        let nodes = self.claimed(job.id).into_iter().flatten();
        let mut jobs: Vec<_> =
            nodes.flat_map(|node| &self.capacity.spots[*node].node.holds).map(|hold| hold.attempt.job).collect();
        jobs.dedup();
        jobs.sort_unstable();
        jobs
    }

    /// The gang's earliest start, and when each node is ready for it. With `insists`, nobody resists.
    pub fn plan_promise(&self, order: &Order, job: &Job, insists: bool) -> Option<(Reservation, Vec<Time>)> {
        let (request, resists) = (Request::new(&job.spec.shape, &self.capacity).ok()?, self.resisters(order, job));
        let ready = self.timeline.readiness(&request, &self.tenants, |tenant| !insists && resists(tenant));
        Some((self.timeline.earliest(&request, &self.promise_seeker(job), &ready)?, ready))
    }

    fn promise_seeker<'a>(&self, job: &'a Job) -> Seeker<'a> {
        let seeker = self.seeker(job, false);
        Seeker { length: Span(seeker.length.0 + longest_notice(self.state().policy()).0), ..seeker }
    }

    /// When the job's claim should let it start, and who is in its way; with no claim, when a reservation would.
    pub fn prospect(&self, job: &Job) -> Prospect {
        let (state, now) = (self.state(), self.timeline.now);
        let plan = match &job.claim {
            Some(claim) => Some(Reservation { start: claim.due, nodes: self.claimed(job.id)[0].to_vec() }),
            None => self.plan_promise(&Order::of(self, now), job, true).map(|(plan, _)| plan),
        };
        let Some(Reservation { start, nodes }) = plan else { return Prospect::default() };
        let holds = nodes.iter().flat_map(|node| &self.capacity.spots[*node].node.holds);
        let in_the_way: BTreeSet<_> = holds
            .filter(|hold| self.timeline.hold_end(hold, state) <= start.max(now) + longest_notice(state.policy()))
            .map(|hold| hold.attempt)
            .collect();
        let gone = |holder: &Arc<Job>| {
            holder.attempt().and_then(|attempt| attempt.stopped.as_ref()).map_or(start.max(now), |stopped| stopped.at)
                + holder.notice(state.policy())
        };
        let gone = in_the_way.iter().filter_map(|id| state.live_job(*id)).map(gone).fold(start.max(now), Time::max);
        let is_first = || self.is_next_in_line(job) && self.timeline.is_foreseeable(start);
        Prospect {
            start: (job.claim.is_some() || is_first()).then_some(gone),
            blockers: in_the_way.iter().map(|id| id.job).collect(),
        }
    }

    /// Whether no waiting job is ahead of it, and it could have every place once the lease there is over.
    fn is_next_in_line(&self, job: &Job) -> bool {
        let (order, own) = (Order::of(self, self.timeline.now), team_of(job, self.state().config()));
        let mut heads = order
            .teams
            .iter()
            .filter_map(|team| self.backlog.lines((false, *team)).iter().map(|line| line.first).min());
        heads.next() == Some(Rank::of(job))
            && self.backlog.claimants.is_empty()
            && cools_at(job) <= Some(self.timeline.now)
            && self.tenants.iter().all(|tenant| tenant.is_guest || order.outranks(self, own, tenant.team))
    }

    /// Enough further nodes to make up for those that are likely to fail during the wait.
    fn plan_spares(&self, job: &Job, plan: &Reservation, mut ready: Vec<Time>) -> Option<Reservation> {
        let (shape, wait) = (&job.spec.shape, plan.start.since(self.timeline.now));
        // In thousandths, at 5 faults in 1,000 node-days.
        let faults = u64::from(shape.nodes) * wait.0 / Span::days(1).0.div_ceil(5);
        let block = self.capacity.terrain(shape.partition.as_deref()).ok()?.largest as u32;
        let piece = shape.segment.unwrap_or(shape.nodes).min(block.max(1));
        let pieces = if faults < knob("SPAREMIN", 3) { return None } else { 1 + faults * knob("SPARES", 2) / 1_000 };
        let spare = Shape {
            nodes: piece * pieces as u32,
            segment: Some(piece),
            consolidate: false,
            nodelist: Vec::new(),
            ..shape.clone()
        };
        plan.nodes.iter().for_each(|node| ready[*node] = NEVER);
        ready.iter_mut().for_each(|time| *time = plan.start.max(*time));
        self.timeline.earliest(&Request::new(&spare, &self.capacity).ok()?, &self.promise_seeker(job), &ready)
    }
}

impl Sharing<'_, '_> {
    /// Starts, or clears the way for, the gangs whose time has come, and moves the others earlier where it can.
    pub(super) fn keep_promises(&mut self, broken: &[Arc<Job>]) {
        for job in broken {
            self.pass.drop_claim(job);
            if let Some(job) =
                self.pass.books.job(job.id).filter(|job| job.promised.is_some() || job.spec.shape.nodes > 1)
            {
                self.replan(&job, true);
            }
        }
        let mut jobs: Vec<_> = self
            .pass
            .books
            .claimants()
            .filter(|(_, claim)| !claim.firm)
            .map(|(job, claim)| (claim.due, job.clone()))
            .collect();
        jobs.sort_by_key(|(due, job)| (*due, job.id));
        let commands = self.pass.commands.len();
        for (due, job) in jobs {
            let (books, now) = (&*self.pass.books, self.pass.now);
            let may_fit =
                books.capacity.open.len() >= job.spec.shape.nodes as usize && (self.news.freed > 0 || self.is_round);
            if may_fit && self.pass.start(&job, false) {
                continue;
            }
            let books = &*self.pass.books;
            let is_sound = |node: &usize| books.capacity.spots[*node].node.is_healthy();
            let is_broken = self.news.service && !books.claimed(job.id)[0].iter().all(is_sound);
            let is_late = due <= now && self.is_round;
            if is_late && self.take_place(&job) {
                continue;
            }
            if is_broken || is_late {
                self.replan(&job, is_broken || is_late);
            }
        }
        if self.pass.commands.len() > commands {
            self.pass.draw_lane();
            self.order.rerank(self.pass.books, self.pass.now);
        }
    }

    /// Starts the gang or preempts for it, if its way is clear of leases.
    fn take_place(&mut self, job: &Job) -> bool {
        if self.pass.start(job, false) {
            return true;
        }
        let resists = self.pass.books.resisters(&self.order, job);
        let field = self.pass.books.field(|_| true, |tenant| (!resists(tenant)).then(|| self.price(tenant)));
        let eviction = self.search(&field, job, false);
        self.claim(job, eviction)
    }

    /// Gives the gang the earliest reservation. Unless it `must`, it keeps the one that it has if this is no earlier.
    fn replan(&mut self, job: &Job, must: bool) -> bool {
        let (books, now) = (&*self.pass.books, self.pass.now);
        let policy = books.state().policy();
        let pause = Span(super::Pace::interval(books).0 * knob("REPLAN", 5));
        self.pace.replans.insert(job.id, now + pause);
        let margin = Span(longest_notice(policy).0 + policy.start_timeout.0);
        let mut plan = books.plan_promise(&self.order, job, false);
        if must
            && job.promised.is_some_and(|promised| plan.as_ref().is_none_or(|(plan, _)| plan.start + margin > promised))
        {
            plan = books.plan_promise(&self.order, job, true);
        }
        // It waits for a repair, or for a job that began with no lease.
        let Some((plan, ready)) = plan.filter(|(plan, _)| books.timeline.is_foreseeable(plan.start)) else {
            if must && job.claim.is_some() {
                self.pass.drop_claim(job);
            }
            return false;
        };
        let idle = |nodes: &[usize]| nodes.iter().filter(|node| books.capacity.spots[**node].is_idle()).count();
        let is_now = plan.start <= now + Span(1);
        if !is_now
            && job.claim.as_ref().is_some_and(|claim| {
                if must {
                    claim.due == plan.start && claim.nodes == books.names(&plan.nodes)
                } else {
                    claim.due <= plan.start + pause
                        && !(plan.start <= claim.due
                            && idle(&plan.nodes) + knob("SWAP", 8) as usize <= idle(books.claimed(job.id)[0]))
                }
            })
        {
            return false;
        }
        if job.claim.is_none()
            && !must
            && !books.is_large(job.spec.shape.nodes as usize, job)
            && self.needs_one_place(&plan)
        {
            return false;
        }
        if is_now && self.take_place(job) {
            return true;
        }
        let books = &*self.pass.books;
        if is_now && job.claim.as_ref().is_some_and(|claim| claim.nodes == books.names(&plan.nodes)) {
            return false;
        }
        let spares = books
            .plan_spares(job, &plan, ready)
            .filter(|spares| spares.start <= plan.start + books.state().policy().max_min_runtime());
        let spares = spares.unwrap_or(Reservation { start: plan.start, nodes: Vec::new() });
        let claim = Claim {
            nodes: books.names(&plan.nodes),
            due: plan.start,
            firm: false,
            spares: books.names(&spares.nodes),
            spares_due: spares.start,
        };
        self.pass.issue(Command::Reserve(Reserve {
            attempt: job.next_attempt(),
            claim: Some(claim),
            promised: Some(spares.start + margin),
        }))
    }

    /// Whether one job has all of the plan's nodes. They will then come free together, and the order alone can decide.
    fn needs_one_place(&self, plan: &Reservation) -> bool {
        let holders = |node: &usize| self.pass.books.capacity.spots[*node].node.holds.iter().map(|hold| hold.attempt);
        let first = plan.nodes.first().and_then(|node| holders(node).next());
        first.is_some() && plan.nodes.iter().all(|node| holders(node).eq(first))
    }

    /// Whether the team has used no more of its share than the waiting teams have on average.
    fn is_entitled(&self, team: usize, tolerance: u64) -> bool {
        let books = &*self.pass.books;
        let Some(branch) = books.tree.branches.get(team).filter(|branch| branch.fraction.0 > 0) else { return false };
        let waiting =
            books.backlog.groups.keys().filter(|(is_free, team)| !is_free && *team != NO_TEAM).map(|(_, team)| *team);
        let (usage, part) = waiting.fold((0u128, 0u128), |(usage, part), team| {
            (usage + u128::from(self.order.usage[team]), part + u128::from(books.tree.branches[team].fraction.0 >> 20))
        });
        let any_short = knob("NOSHORT", 0) > 0
            && self.order.credit[team] > knob("NOSHORT", 0) as i64
            && self
                .order
                .teams
                .iter()
                .any(|other| self.order.is_short(*other) && !books.backlog.lines((false, *other)).is_empty());
        self.order.is_short(team)
            || (!any_short
                && u128::from(self.order.usage[team]) * part * 100
                    <= usage * u128::from(branch.fraction.0 >> 20) * u128::from(tolerance))
    }

    /// The teams of the reservations that there are, for large gangs or for others.
    fn promised_teams(&self, large: bool) -> Vec<usize> {
        let books = &*self.pass.books;
        let soft =
            books.claimants().filter(|(job, claim)| !claim.firm && books.is_large(claim.nodes.len(), job) == large);
        soft.map(|(job, _)| team_of(job, books.state().config())).collect()
    }

    fn may_ask(&self, line: &Line) -> bool {
        !line.is_cooling && self.pace.replans.get(&line.first.job).is_none_or(|time| *time <= self.pass.now)
    }

    /// Large gangs do not wait for their team's smaller jobs. The one that has waited the most node-hours goes first.
    pub(super) fn promise_to_large_gangs(&mut self) {
        let is_due = self.is_round;
        while self.reserves && is_due && !self.pass.is_full() {
            let this = &*self;
            let (books, promised) = (&*self.pass.books, self.promised_teams(true));
            if promised.len() >= knob("K", 1) as usize {
                return;
            }
            let reserved: usize = books
                .claimants()
                .filter(|(_, claim)| !claim.firm && claim.nodes.len() > LARGE)
                .map(|(_, claim)| claim.nodes.len())
                .sum();
            let room = (books.capacity.in_service * knob("CAP", 60) as usize / 100).saturating_sub(reserved);
            let is_slack = books.capacity.open.len() * 1000 > books.capacity.in_service * knob("SLACK", 1000) as usize;
            let teams = books.backlog.groups.iter().filter(|((is_free, team), _)| {
                !is_free && promised.iter().filter(|one| *one == team).count() < knob("KT", 1) as usize
            });
            let gangs = teams
                .filter(|((_, team), lines)| {
                    lines.iter().any(|line| line.nodes > LARGE)
                        && (is_slack || self.is_entitled(*team, knob("GATE", 110)))
                })
                .flat_map(|(_, lines)| {
                    let top = lines.iter().map(|line| line.first.priority).min();
                    lines.iter().filter(move |line| {
                        line.nodes > LARGE && Some(line.first.priority) == top && this.may_ask(line)
                    })
                });
            let gangs = gangs
                .filter_map(|line| Some((line, books.state().job(line.first.job)?)))
                .filter(|(line, job)| books.is_large(line.nodes, job));
            let score = |(line, job): &(&Line, &Arc<Job>)| self.score(line, job);
            let fits = |line: &Line| reserved == 0 || line.nodes <= room;
            let skip = knob("SKIP", 0) == 1;
            let Some(job) = gangs
                .filter(|(line, _)| !skip || fits(line))
                .max_by_key(score)
                .filter(|(line, _)| fits(line))
                .map(|(_, job)| job.clone())
            else {
                return;
            };
            if self.replan(&job, false) {
                self.pass.draw_lane();
                self.order.rerank(self.pass.books, self.pass.now);
            }
        }
    }

    fn score(&self, line: &Line, job: &Job) -> (bool, u128) {
        let waited = (self.pass.now.since(if knob("AGE", 0) == 1 { job.submitted_at } else { line.since }).0 / 1000
            + knob("BASE", 3600)) as f64;
        let fresh = if job.attempts.is_empty() { knob("FIRST", 10) as f64 } else { 1.0 };
        let team = team_of(job, self.pass.books.state().config());
        (
            self.order.is_short(team) && knob("SHORT1", 1) == 1,
            ((job.spec.shape.nodes as f64).powf(knob("POW", 200) as f64 / 100.0) * waited * fresh) as u128,
        )
    }

    /// Where many nodes lie idle, a gang that would fill them goes ahead whatever its standing.
    pub(super) fn fill_idle_nodes(&mut self) {
        while self.reserves && self.is_round && !self.pass.is_full() {
            let books = &*self.pass.books;
            let is_idle = |node: &&usize| books.capacity.spots[**node].is_idle();
            let idle = books.capacity.open.iter().filter(is_idle).count();
            let ratio = knob("FILL", 3) as usize;
            if idle <= LARGE || ratio == 0 {
                return;
            }
            let mut gangs: Vec<_> = books
                .claimants()
                .filter(|(_, claim)| {
                    !claim.firm && claim.nodes.len() > LARGE && claim.nodes.len() <= idle * knob("HOLDFILL", 8) as usize
                })
                .map(|(job, _)| ((2, (true, 0)), job.clone(), None))
                .collect();
            for team in &self.order.teams {
                let lines = books.backlog.lines((false, *team));
                let (top, entitled) =
                    (lines.iter().map(|line| line.first.priority).min(), self.is_entitled(*team, knob("GATE", 110)));
                let lines = lines.iter().filter(|line| {
                    line.nodes > LARGE
                        && line.nodes <= idle * ratio
                        && !line.is_cooling
                        && Some(line.first.priority) == top
                        && (entitled || idle * 1000 > books.capacity.in_service * knob("ANY", 20) as usize)
                });
                gangs.extend(lines.filter_map(|line| {
                    let job = books.job(line.first.job)?;
                    Some(((i32::from(entitled), self.score(line, &job)), job, Some(line)))
                }));
            }
            if gangs.is_empty() {
                return;
            }
            gangs.sort_by_key(|(key, ..)| std::cmp::Reverse(*key));
            let field = books.field(|_| true, |tenant| (tenant.nodes.len() <= LARGE).then(|| self.price(tenant)));
            let mut failures = crate::sieve::Failures::new(books);
            let found = gangs.into_iter().find_map(|(_, job, line)| {
                if line.is_some_and(|line| failures.has(line) || !field.room.admits(line)) {
                    return None;
                }
                let eviction = self.search(&field, &job, false).filter(|eviction| {
                    line.is_none() || eviction.nodes.iter().filter(is_idle).count() * ratio >= eviction.nodes.len()
                });
                if eviction.is_none() {
                    line.and_then(|line| books.head_of(line)).inspect(|head| failures.add(head));
                }
                Some((job, eviction?))
            });
            let Some((job, eviction)) = found else { return };
            if !self.pass.start(&job, false) && !self.claim(&job, Some(eviction)) {
                return;
            }
            self.pass.draw_lane();
            self.order.rerank(self.pass.books, self.pass.now);
        }
    }

    pub(super) fn improve_promises(&mut self) {
        let mut jobs: Vec<_> = self
            .pass
            .books
            .claimants()
            .filter(|(_, claim)| !claim.firm && self.is_round)
            .map(|(job, claim)| (claim.due, job.clone()))
            .collect();
        jobs.sort_by_key(|(due, job)| (*due, job.id));
        for (_, job) in jobs {
            if (self.news.freed > LARGE || self.pace.replans.get(&job.id).is_none_or(|time| *time <= self.pass.now))
                && self.replan(&job, false)
            {
                self.pass.draw_lane();
            }
        }
    }

    /// Gives the team's first job a reservation, if that is a gang that could not start.
    pub(super) fn promise_in_order(&mut self, team: usize) -> bool {
        self.is_round && self.promise_to_first(team, None)
    }

    /// The same, before a later job of the team goes past it.
    pub(super) fn promise_ahead_of(&mut self, team: usize, job: &Job) -> bool {
        self.promise_to_first(team, Some(Rank::of(job)))
    }

    fn promise_to_first(&mut self, team: usize, limit: Option<Rank>) -> bool {
        let books = &*self.pass.books;
        let first = books.backlog.lines((false, team)).iter().min_by_key(|line| line.first);
        let first = first.filter(|line| {
            self.reserves && line.nodes > 1 && limit.is_none_or(|limit| line.first < limit) && self.may_ask(line)
        });
        let Some(job) = first
            .and_then(|line| books.job(line.first.job))
            .filter(|job| !books.is_large(job.spec.shape.nodes as usize, job))
        else {
            return false;
        };
        let promised = self.promised_teams(false);
        let is_granted = (promised.len() < knob("KS", 4) as usize
            || self.order.credit.get(team).is_some_and(|credit| *credit < -(knob("LIGHT", 50) as i64)))
            && !promised.contains(&team)
            && self.is_entitled(team, knob("GATES", 100))
            && self.replan(&job, false);
        if is_granted {
            self.pass.draw_lane();
        }
        is_granted
    }
}
