//! The one loop. For each job in `order`, `find` makes a decision, and the pass carries it out.
//!
//! Each decision goes through the real `apply`, so the next one meets exactly what it will meet in the log.

mod bounds;
mod find;
mod order;
mod pace;
mod reclaim;
mod running;
mod trial;
mod turn;
mod view;

use std::collections::BTreeMap;
use std::sync::Arc;

use find::Finder;
use order::{Order, Outcome};
use pace::Depth;
pub(crate) use pace::Pace;
use rackem_state::command::{Allocate, Keep, Preempt, Reserve};
use rackem_state::{Claim, Command, Job, JobId, Refusal, Span, Time};
use turn::Turn;
use view::View;

use crate::cache::Cache;
use crate::cluster::jobs::{has_budgets, length, longest_notice, team_of};
use crate::cluster::{Candidate, NodeId, Owner, start_margin};
use crate::decision::Decision;
use crate::fair_share::Standings;
use crate::placement::{Gang, Shortage};
use crate::preemption::Eviction;
use crate::queue::{Arrival, ClassId};
use crate::reservations::Plan;
use crate::{Tuning, caps};

/// Bound one log entry, and the time until the leader next listens.
const NODES_PER_PASS: usize = 4_096;
const COMMANDS_PER_PASS: usize = 512;

/// What one pass has decided.
#[derive(Debug, Default)]
pub struct Decisions {
    /// To be logged, in order.
    pub commands: Vec<Command>,
    /// Decisions that `apply` would not take. Each is a fault of the scheduler's.
    pub refused: Vec<Refusal>,
}

pub(crate) struct Pass<'a> {
    cache: &'a mut Cache,
    pace: &'a mut Pace,
    tuning: &'a Tuning,
    now: Time,
    depth: Depth,
    arrivals: BTreeMap<ClassId, Arrival>,
    decisions: Decisions,
    nodes_given: usize,
}

impl<'a> Pass<'a> {
    /// Applies its decisions to the cache's state.
    pub fn run(cache: &mut Cache, pace: &mut Pace, tuning: &Tuning, now: Time) -> Decisions {
        cache.advance(now, tuning);
        let (depth, arrivals) = (Depth::Arrivals, BTreeMap::new());
        let mut pass =
            Pass { cache, pace, tuning, now, depth, arrivals, decisions: Decisions::default(), nodes_given: 0 };
        pass.begin();
        let mut finder = Finder::new(std::mem::take(&mut pass.pace.memo), tuning);
        for turn in Turn::ALL {
            pass.take_turn(turn, &mut finder);
            match turn {
                Turn::Claim => pass.restart_slices(),
                Turn::Debug => pass.reclaim(),
                _ => {}
            }
        }
        pass.start_burn_ins();
        pass.give_way();
        pass.use_leftovers();
        pass.drop_capped_reservations();
        pass.pace.memo = finder.memo;
        if pass.is_full() {
            pass.pace.cut_short(pass.depth.max(Depth::Starts));
            pass.cache.queue.arrivals.append(&mut pass.arrivals);
        }
        pass.decisions
    }

    fn begin(&mut self) {
        self.reorder();
        self.free_nodes_of_jobs_set_aside();
        if self.cache.events.any {
            self.cache.draw_pool();
        }
        let events = std::mem::take(&mut self.cache.events);
        self.depth = self.pace.begin(self.cache, events, self.tuning);
        self.arrivals = std::mem::take(&mut self.cache.queue.arrivals);
        let timeline = &mut self.cache.snapshot.timeline;
        if self.depth >= Depth::Round {
            let unpromised = timeline.reservations().filter(|one| !one.is_promised).map(|one| one.job.id);
            Vec::from_iter(unpromised).into_iter().for_each(|job| _ = timeline.remove(Owner::Reservation(job)));
            let Cache { snapshot, broken, set_aside, .. } = self.cache;
            let has_promise = |id: &JobId| snapshot.state().job(*id).is_some_and(|job| job.promised.is_some());
            broken.retain(|id| has_promise(id) && !set_aside.contains_key(id));
            let standings =
                Standings::of(self.cache.state(), self.now, &self.cache.tree, &self.cache.leased(), self.tuning);
            self.pace.standings = Arc::new(standings);
        }
    }

    /// A reservation with no promise does not count against caps, so later starts may have put its job over one.
    fn drop_capped_reservations(&mut self) {
        let snapshot = &mut self.cache.snapshot;
        if !snapshot.state().has_caps() {
            return;
        }
        let unpromised = snapshot.timeline.reservations().filter(|one| !one.is_promised);
        let capped = unpromised.filter(|one| caps::cap_on(&one.job, &snapshot.capacity).is_some());
        for job in Vec::from_iter(capped.map(|one| one.job.id)) {
            self.cache.events.opening |= snapshot.timeline.remove(Owner::Reservation(job));
        }
    }

    fn start_burn_ins(&mut self) {
        for job in Vec::from_iter(self.cache.burn_ins.values().cloned()) {
            if self.is_full() {
                break;
            }
            self.cache.at_hand.set(Some(job.id));
            let Some(members) = crate::burn_in::find(&job, &self.cache.snapshot, &self.cache.claimants) else {
                continue;
            };
            self.nodes_given += members.len();
            let (attempt, members) = (job.next_attempt(), Arc::new(members));
            self.issue(Command::Allocate(Allocate { attempt, members, spares: Arc::default() }));
        }
        self.cache.at_hand.set(None);
    }

    fn free_nodes_of_jobs_set_aside(&mut self) {
        let jobs = self.cache.set_aside.keys().filter_map(|id| self.cache.state().job(*id));
        for job in Vec::from_iter(jobs.filter(|job| job.claim.is_some() || job.kept.is_some()).cloned()) {
            let decision = if job.claim.is_some() { Decision::Release } else { Decision::Disband };
            self.give_up(&job, &decision);
        }
    }

    fn take_turn(&mut self, turn: Turn, finder: &mut Finder) {
        if turn == Turn::Team && std::mem::take(&mut self.cache.events.opening) {
            self.depth = self.depth.max(Depth::Starts);
        }
        let mut order = Order::of(turn, &self.view(), self.pace.last_best_effort);
        while !self.is_full()
            && let Some(job) = order.next(turn, &self.view(), finder)
        {
            self.cache.at_hand.set(Some(job.id));
            let decision = finder.find(turn, &job, &self.view());
            if turn == Turn::Promise && self.depth >= Depth::Round {
                self.cache.broken.remove(&job.id);
            }
            let has_leftovers = self.has_leftovers(&decision);
            let outcome = self.carry_out(turn, &job, decision);
            if matches!(outcome, Outcome::Moved | Outcome::Reordered) {
                finder.note_change(has_leftovers);
            }
            order.note(turn, &job, outcome, &self.view());
        }
        self.cache.at_hand.set(None);
    }

    fn view(&self) -> View<'_> {
        View {
            cache: self.cache,
            standings: &self.pace.standings,
            tuning: self.tuning,
            depth: self.depth,
            arrivals: &self.arrivals,
        }
    }

    fn is_full(&self) -> bool {
        self.decisions.commands.len() >= COMMANDS_PER_PASS || self.nodes_given >= NODES_PER_PASS
    }

    /// Whether its victims have more nodes than it takes.
    fn has_leftovers(&self, decision: &Decision) -> bool {
        let Decision::Preempt(Eviction { placement, victims }) = decision else { return false };
        let theirs = victims.iter().filter_map(|job| self.cache.running.get(*job)).map(|job| job.nodes.len());
        theirs.sum::<usize>() > placement.0.iter().map(Vec::len).sum()
    }

    fn carry_out(&mut self, turn: Turn, job: &Arc<Job>, decision: Decision) -> Outcome {
        let attempt = job.next_attempt();
        let has_moved = match decision {
            Decision::Start(gang) => self.start(turn, job, gang),
            Decision::Preempt(eviction) => self.preempt(job, eviction),
            Decision::Reserve(plan) => self.reserve(job, plan),
            Decision::Release | Decision::Disband => self.give_up(job, &decision),
            Decision::Keep(nodes) => self.issue(Command::Keep(Keep { attempt, nodes })),
            Decision::Wait => return Outcome::Waits,
            Decision::Blocked(shortage) => {
                self.record(turn, job, shortage);
                false
            }
        };
        if !has_moved {
            return Outcome::Blocked;
        }
        if turn == Turn::BestEffort {
            self.pace.last_best_effort = team_of(job, self.cache.state().config());
        } else if has_budgets(self.cache.state()) {
            Arc::make_mut(&mut self.pace.standings).rerank(&self.cache.leased());
        }
        if self.reorder() { Outcome::Reordered } else { Outcome::Moved }
    }

    fn record(&mut self, turn: Turn, job: &Job, shortage: Shortage) {
        let queue = &mut self.cache.queue;
        let is_news = matches!(shortage, Shortage::Channel(_)) || !queue.short_of_channels.is_empty();
        if is_news
            && matches!(turn, Turn::Team | Turn::BestEffort)
            && let Some(key) = queue.class_of(job.id).map(|(_, class)| class.key.clone())
        {
            match shortage {
                Shortage::Channel(domain) => queue.short_of_channels.insert(key, domain),
                Shortage::Nodes => queue.short_of_channels.remove(&key),
            };
        }
    }

    /// Returns whether it took effect.
    fn issue(&mut self, command: Command) -> bool {
        let results =
            self.cache.apply(self.cache.state().index(), self.now, vec![command.clone()], self.tuning).results;
        if let Some(refusal) = results.into_iter().find_map(Result::err) {
            self.decisions.refused.push(refusal);
            return false;
        }
        self.decisions.commands.push(command);
        true
    }

    fn start(&mut self, turn: Turn, job: &Job, Gang { members, spares }: Gang) -> bool {
        let nodes = self.cache.snapshot.capacity.nodes.ids_of(members.iter().chain(&spares).map(|one| &one.node));
        let allocate = Allocate { attempt: job.next_attempt(), members: Arc::new(members), spares: Arc::new(spares) };
        let has_started = self.issue(Command::Allocate(allocate));
        self.nodes_given += nodes.len();
        match (turn, has_started) {
            // A claim has had its effect on others already.
            (Turn::Claim, true) => {}
            (_, true) => self.displace(job, &nodes, self.now),
            // Or it would keep its nodes idle for ever.
            (Turn::Claim, false) => return self.give_up(job, &Decision::Release),
            (Turn::Restart | Turn::Resize, false) => return self.give_up(job, &Decision::Disband),
            (_, false) => {}
        }
        has_started
    }

    fn preempt(&mut self, job: &Job, Eviction { placement, victims }: Eviction) -> bool {
        let nodes = placement.nodes();
        let preempt = Preempt {
            claimant: Some(job.next_attempt()),
            nodes: Arc::new(self.cache.snapshot.capacity.nodes.names(&nodes)),
            ..self.eviction_of(&victims, job.as_claimant())
        };
        let has_claimed = self.issue(Command::Preempt(preempt));
        self.nodes_given += nodes.len();
        if has_claimed {
            self.displace(job, &nodes, self.now + longest_notice(self.cache.state()));
        }
        has_claimed
    }

    fn eviction_of(&self, victims: &[JobId], by: String) -> Preempt {
        let victims = victims.iter().filter_map(|job| Some(self.cache.running.get(*job)?.id)).collect();
        Preempt { claimant: None, nodes: Arc::default(), victims, by }
    }

    /// With budgets a reservation is a promise, which a new leader must keep, so it is logged.
    fn reserve(&mut self, job: &Arc<Job>, Plan { start, placement }: Plan) -> bool {
        let nodes = placement.nodes();
        if !has_budgets(self.cache.state()) {
            self.cache.snapshot.reserve(job, start, &nodes, false);
            return true;
        }
        // Any node can be had within one lease, so this leaves time to replace one that fails.
        let promised = Some(start + self.cache.state().config().longest_lease() + start_margin(self.cache.state()));
        let names = Arc::new(self.cache.snapshot.capacity.nodes.names(&nodes));
        let claim = Claim {
            nodes: names,
            due: start,
            firm: false,
            spares: Arc::default(),
            spares_due: start,
            whole_node_gpus: 0,
        };
        let has_reserved =
            self.issue(Command::Reserve(Reserve { attempt: job.next_attempt(), claim: Some(claim), promised }));
        if has_reserved {
            self.displace(job, &nodes, start);
        }
        has_reserved
    }

    fn give_up(&mut self, job: &Job, decision: &Decision) -> bool {
        let attempt = job.next_attempt();
        let has_let_go = self.issue(match decision {
            Decision::Disband => Command::Keep(Keep { attempt, nodes: Vec::new() }),
            _ => Command::Reserve(Reserve { attempt, claim: None, promised: None }),
        });
        // Its promise stands.
        if job.firm_claim().is_some() && job.promised.is_some() && job.kept.is_none() {
            self.cache.broken.insert(job.id);
        }
        has_let_go
    }

    /// The job has these nodes from `start`. Reservations that it delays must be planned anew, and the pool moves.
    fn displace(&mut self, job: &Job, nodes: &[NodeId], start: Time) {
        let (timeline, state) = (&self.cache.snapshot.timeline, self.cache.snapshot.state());
        // A reservation slips by as much as a launch may take, and keeps its place.
        let length = Span(length(job, state).0.saturating_sub(state.policy().start_timeout.0));
        let candidate = Candidate { length, ..Candidate::of(job, state) };
        let mut is_on_pool = false;
        for window in nodes.iter().flat_map(|node| timeline.conflicts(*node, &candidate, start)) {
            self.cache.broken.extend(window.reservation().map(|reservation| reservation.job.id));
            is_on_pool |= window.owner() == Owner::DebugPool;
        }
        if is_on_pool {
            self.cache.draw_pool();
        }
    }

    /// Lets users' jobs trade places by their own priorities. Returns whether any did.
    fn reorder(&mut self) -> bool {
        let mut has_traded = false;
        while !self.is_full()
            && let Some(trade) = self.cache.queue.users.next_trade()
        {
            has_traded |= self.issue(Command::Reorder(trade));
        }
        has_traded
    }

    fn reclaim(&mut self) {
        if !has_budgets(self.cache.state()) || (self.depth == Depth::Arrivals && self.decisions.commands.is_empty()) {
            return;
        }
        for booking in Vec::from_iter(self.cache.state().bookings().filter(|_| self.depth >= Depth::Round).cloned()) {
            let victims = reclaim::from_booking(&booking, self.view().circumstances());
            if !victims.is_empty() {
                self.issue(Command::Preempt(self.eviction_of(&victims, format!("reservation {}", booking.id))));
            }
        }
        let mut pool = self.cache.draw_pool();
        while let Some(victims) = reclaim::for_pool(&pool, self.view().circumstances())
            && self.issue(Command::Preempt(self.eviction_of(&victims, "debug jobs".into())))
        {
            let before = std::mem::replace(&mut pool, self.cache.draw_pool());
            if pool.sound.len() <= before.sound.len() {
                break;
            }
        }
    }
}
