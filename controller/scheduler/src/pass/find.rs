//! Finds what one job can have in its turn: free nodes, else victims' nodes, else a reservation.

use rackem_state::{Job, Span};

use super::bounds::{ANY, Bounds};
use super::pace::Memo;
use super::trial::Trial;
use super::turn::Turn;
use super::view::View;
use crate::cache::Cache;
use crate::cluster::jobs::{Rank, has_budgets, longest_notice};
use crate::cluster::{Candidate, Delays, NodeId};
use crate::decision::Decision;
use crate::placement::{FreeNow, Gang, Only, Request, Room, Shortage, Size, assemble};
use crate::preemption::{Eviction, Ground, Rules, victims};
use crate::queue::{ClassId, JobClass};
use crate::reservations::{FirstWaiting, is_needless, may_reserve};
use crate::{Tuning, caps, claims, debug_pool, restarts, sizes};

/// What a pass learns as it goes.
#[derive(Debug)]
pub(super) struct Finder {
    bounds: Bounds,
    rules: Rules,
    first_waiting: FirstWaiting,
    pub memo: Memo,
    /// How many more plans may come to nothing, such as those for jobs that wait on a repair.
    futile_plans_left: usize,
}

impl Finder {
    pub fn new(memo: Memo, tuning: &Tuning) -> Finder {
        Finder {
            bounds: Bounds::default(),
            rules: Rules::default(),
            first_waiting: FirstWaiting::default(),
            memo,
            futile_plans_left: tuning.reservations * 4,
        }
    }

    /// A decision has taken effect.
    pub fn note_change(&mut self, has_leftovers: bool) {
        self.rules = Rules::default();
        self.first_waiting = FirstWaiting::default();
        self.bounds.loosen();
        if has_leftovers {
            self.bounds.forget_searches();
        }
    }

    pub fn may_plan(&self, class: ClassId) -> bool {
        self.futile_plans_left > 0 && !self.memo.unreservable.contains(&class)
    }

    /// The longest job of the class that might start on free nodes.
    #[inline]
    pub fn hope_to_start(&mut self, class: &JobClass, view: &View) -> Option<Span> {
        self.bounds.longest_start(class, &view.cache.snapshot)
    }

    /// The longest job of the class, from this rank on, for which the turn might find anything.
    pub fn hope(&mut self, turn: Turn, (id, class): (ClassId, &JobClass), rank: Rank, view: &View) -> Option<Span> {
        let (snapshot, at) = (&view.cache.snapshot, view.circumstances());
        view.cache.at_hand.set(Some(class.first.job));
        if caps::holds_back(class, &snapshot.capacity) {
            return None;
        }
        let to_start = self.hope_to_start(class, view);
        if !has_budgets(snapshot.state()) {
            let may_reserve = self.may_plan(id) && view.is_near_the_front(rank);
            return if may_reserve { Some(ANY) } else { to_start };
        }
        if turn != Turn::Team || !view.searches_for(id) {
            return to_start;
        }
        if self.may_plan(id) && may_reserve(class.first_job()?, class, &view.cache.queue, &self.first_waiting, at) {
            return Some(ANY);
        }
        to_start.max(self.hope_to_preempt(turn, class, view))
    }

    /// The longest job of the class that might start by preempting. Its first job may preempt the most.
    pub fn hope_to_preempt(&mut self, turn: Turn, class: &JobClass, view: &View) -> Option<Span> {
        let (snapshot, rule) =
            (&view.cache.snapshot, self.rules.of(turn.ground()?, class.first_job()?, view.circumstances()));
        let with_notice = self.bounds.longest_preemptor(class, &rule, snapshot)?;
        with_notice.0.checked_sub(longest_notice(snapshot.state()).0).map(Span)
    }

    pub fn find(&mut self, turn: Turn, job: &Job, view: &View) -> Decision {
        let (Cache { snapshot, running, claimants, .. }, at) = (view.cache, view.circumstances());
        if caps::cap_on(job, &snapshot.capacity).is_some() {
            let has_plan = job.claim.is_some() || (turn == Turn::Promise && job.promised.is_some());
            return if has_plan { Decision::Release } else { Decision::Wait };
        }
        let may_use_pool =
            turn == Turn::Debug || debug_pool::yields_to(job, snapshot, running, view.tuning, &mut self.memo.hemmed_in);
        let candidate = Candidate { may_use_pool, ..Candidate::of(job, snapshot.state()) };
        match turn {
            Turn::Claim => claimants.get(&job.id).map_or(Decision::Wait, |own| claims::find(own, &candidate, snapshot)),
            Turn::Restart | Turn::Resize => {
                let deadline = view.cache.restart_deadline(job, view.tuning);
                restarts::find(job, candidate, &self.rules.of(Ground::Restart, job, at), claimants, deadline, at)
            }
            // Promises go with the budgets.
            Turn::Promise if !has_budgets(snapshot.state()) => Decision::Release,
            _ => match Request::of(job.shape(), &snapshot.capacity) {
                Ok(request) => self.try_each_way(turn, &Trial { job, request, candidate, view }),
                Err(_) if job.claim.is_some() => Decision::Release,
                Err(_) => Decision::Blocked(Shortage::Nodes),
            },
        }
    }

    fn try_each_way(&mut self, turn: Turn, trial: &Trial) -> Decision {
        // A job with a promise is in no class.
        let class = trial.view.cache.queue.class_of(trial.job.id);
        let shortage = match self.start(turn, trial, class.map(|(_, class)| class)) {
            Ok(decision) => return decision,
            Err(shortage) => shortage,
        };
        let Some((id, class)) = class.filter(|_| turn != Turn::Promise) else {
            return trial.keep_promise().unwrap_or(Decision::Wait);
        };
        if let Some(eviction) = self.preempt(turn, trial, (id, class)) {
            return Decision::Preempt(eviction);
        }
        // No plan knows when a channel will come free.
        let reservation = (shortage == Shortage::Nodes).then(|| self.reserve(turn, trial, (id, class)));
        reservation.flatten().unwrap_or(Decision::Blocked(shortage))
    }

    /// On free nodes, or else by a claim, if extras have its nodes or its part of a cap.
    fn start(&mut self, turn: Turn, trial: &Trial, class: Option<&JobClass>) -> Result<Decision, Shortage> {
        let (Trial { job, request, candidate, view }, snapshot) = (trial, &trial.view.cache.snapshot);
        // A bound holds only for the jobs behind the one that left it, and only these turns go in that order.
        let class = class.filter(|_| matches!(turn, Turn::Team | Turn::BestEffort));
        if class.is_some_and(|class| self.bounds.longest_start(class, snapshot) < Some(candidate.length)) {
            return Err(Shortage::Nodes);
        }
        // With no budgets, a debug job goes out of its turn only onto the pool.
        let is_anywhere = turn != Turn::Debug || has_budgets(snapshot.state());
        let is_open = |node: NodeId| is_anywhere || snapshot.timeline.debug_pool().contains(&node);
        let is_unused = |node: NodeId| is_open(node) && !snapshot.capacity.nodes[node].is_borrowed;
        let assemble = |request: &Request, candidate: &Candidate, size| {
            assemble(request, Only(FreeNow::new(snapshot, candidate), &is_unused), &view.cache.claimants, size)
        };
        let as_large =
            sizes::starts_large(&job.spec).then(|| sizes::for_large_start(job, *candidate, view.circumstances()));
        let large = as_large.and_then(|candidate| {
            if !snapshot.state().has_caps() {
                return assemble(request, &candidate, Size::Largest).ok();
            }
            let shape = caps::largest_shape(job, &snapshot.capacity);
            let within_caps = Request::of(&shape, &snapshot.capacity).ok()?;
            assemble(&within_caps, &candidate, Size::Largest).ok()
        });
        let shortage = match large.map_or_else(|| assemble(request, candidate, Size::Smallest), Ok) {
            Ok(members) if !trial.is_beside_extras(&members) && !caps::waits_for_extras(job, &snapshot.capacity) => {
                return Ok(Decision::Start(Gang::of(&job.spec.shape, members)));
            }
            Ok(_) => Shortage::Nodes,
            Err(shortage) => shortage,
        };
        let borrowed =
            snapshot.capacity.is_any_borrowed().then(|| sizes::over_extras(request, candidate, snapshot, &is_open));
        let eviction = borrowed.flatten().map(|placement| Eviction { placement, victims: Vec::new() });
        if let Some(eviction) = eviction.filter(|eviction| trial.has_channels(eviction)) {
            return Ok(Decision::Preempt(eviction));
        }
        if let Some(demand) = class.and_then(|class| class.demand) {
            let free = snapshot.capacity.open().map(|node| (node, snapshot.capacity.nodes[node].free.gpus.count()));
            self.bounds
                .start_failed(demand.terrain, || Room::of(free, snapshot, request.main_role().terrain, candidate));
        }
        Err(shortage)
    }

    fn preempt(&mut self, turn: Turn, trial: &Trial, (id, class): (ClassId, &JobClass)) -> Option<Eviction> {
        let (view, snapshot) = (trial.view, &trial.view.cache.snapshot);
        let ground = turn.ground().filter(|_| has_budgets(snapshot.state()))?;
        if ground == Ground::Debug {
            return trial.evict(&trial.rule(ground), Delays::None, &|_| true);
        }
        let rule = view.searches_for(id).then(|| self.rules.of(ground, trial.job, view.circumstances()))?;
        if self.bounds.longest_preemptor(class, &rule, snapshot)
            < Some(trial.candidate.after_notice(snapshot.state()).length)
        {
            return None;
        }
        let mut search = trial.search(Delays::None);
        let Some(eviction) = search.run(&trial.request, victims(&rule, view.circumstances()), &|_| true) else {
            let room = Room::of(search.supply(), snapshot, trial.request.main_role().terrain, search.candidate());
            self.bounds.search_failed(class.demand?.terrain, rule, room);
            return None;
        };
        let idle = || snapshot.capacity.count_idle(eviction.placement.nodes()) as f64;
        let is_worth_it = ground != Ground::Fill || idle() >= trial.request.size() as f64 * view.tuning.fills;
        (is_worth_it && trial.has_channels(&eviction)).then_some(eviction)
    }

    fn reserve(&mut self, turn: Turn, trial: &Trial, (id, class): (ClassId, &JobClass)) -> Option<Decision> {
        let (view, Cache { snapshot, queue, .. }) = (trial.view, trial.view.cache);
        if snapshot.timeline.reservation(trial.job.id).is_some() {
            return Some(Decision::Wait);
        }
        let is_for_team = turn == Turn::Team && has_budgets(snapshot.state());
        let is_granted = match turn {
            Turn::LargeGang => true,
            Turn::Team if is_for_team => {
                view.searches_for(id) && may_reserve(trial.job, class, queue, &self.first_waiting, view.circumstances())
            }
            Turn::Team => view.is_near_the_front(trial.candidate.rank),
            _ => false,
        };
        if !is_granted || !self.may_plan(id) {
            return None;
        }
        let planned = trial.plan(Ground::Reservation, Delays::None);
        let needed =
            planned.filter(|planned| !(is_for_team && is_needless(&planned.plan, class, view.circumstances())));
        let decision = needed.and_then(|planned| trial.decide(planned));
        if decision.is_none() {
            self.memo.unreservable.insert(id);
            self.futile_plans_left -= 1;
        }
        decision
    }
}
