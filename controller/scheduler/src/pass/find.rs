//! Finds what one job can have in its turn: free nodes, else victims' nodes, else a reservation.

use std::collections::{BTreeMap, BTreeSet};

use rackem_state::{Job, Span, Time};

use super::bounds::{ANY, Bounds};
use super::pace::{Depth, Memo, interval};
use super::turn::Turn;
use crate::cache::Cache;
use crate::cluster::jobs::{Rank, has_budgets, just_after, longest_notice};
use crate::cluster::{Candidate, Delays, NodeId, Reservation, start_margin};
use crate::decision::Decision;
use crate::fair_share::Standings;
use crate::placement::{FreeNow, Gang, Only, Request, Room, Shortage, assemble, short_of_channels};
use crate::preemption::{Circumstances, Eviction, Ground, Rule, Rules, VictimSearch, victims};
use crate::queue::{Arrival, ClassId, JobClass};
use crate::reservations::{Plan, earliest, is_near_the_front, may_reserve, postponement};
use crate::{Tuning, claims, debug_pool, restarts};

/// All that a pass reads.
#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    pub cache: &'a Cache,
    pub standings: &'a Standings,
    pub tuning: &'a Tuning,
    pub depth: Depth,
    pub arrivals: &'a BTreeMap<ClassId, Arrival>,
}

impl<'a> View<'a> {
    pub fn circumstances(&self) -> Circumstances<'a> {
        let Cache { snapshot, running, .. } = self.cache;
        Circumstances { snapshot, running, standings: self.standings, tuning: self.tuning }
    }

    pub fn delays(&self, turn: Turn) -> Delays {
        if turn == Turn::Postpone { postponement(self.circumstances()).unwrap_or(Delays::None) } else { Delays::None }
    }

    /// Whether the class gets a search for victims and a reservation in this pass.
    pub fn searches_for(&self, class: ClassId) -> bool {
        self.depth >= Depth::Round || self.arrivals.get(&class) == Some(&Arrival::InFront)
    }
}

/// One job in its turn.
struct Trial<'a> {
    turn: Turn,
    job: &'a Job,
    /// A job with a promise is in none.
    class: Option<(ClassId, &'a JobClass)>,
    request: Request<'a>,
    candidate: Candidate<'a>,
}

/// What a pass learns as it goes.
#[derive(Debug)]
pub(super) struct Finder {
    bounds: Bounds,
    rules: Rules,
    pub memo: Memo,
    /// How many more plans may come to nothing, such as those for jobs that wait on a repair.
    futile_plans_left: usize,
}

impl Finder {
    pub fn new(memo: Memo, tuning: &Tuning) -> Finder {
        Finder { bounds: Bounds::default(), rules: Rules::default(), memo, futile_plans_left: tuning.reservations * 4 }
    }

    /// A decision has taken effect.
    pub fn note_change(&mut self, has_leftovers: bool) {
        self.rules = Rules::default();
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
        self.bounds.to_start(class, &view.cache.snapshot)
    }

    /// The longest job of the class, from this rank on, for which the turn might find anything.
    pub fn hope(&mut self, turn: Turn, (id, class): (ClassId, &JobClass), rank: Rank, view: &View) -> Option<Span> {
        let (snapshot, at) = (&view.cache.snapshot, view.circumstances());
        let to_start = self.hope_to_start(class, view);
        if !has_budgets(snapshot.state()) {
            let may_reserve = self.may_plan(id) && is_near_the_front(rank, snapshot, view.tuning.reservations);
            return if may_reserve { Some(ANY) } else { to_start };
        }
        if turn != Turn::Team || !view.searches_for(id) {
            return to_start;
        }
        if self.may_plan(id) && may_reserve(class.first_job()?, class, &view.cache.queue, at) {
            return Some(ANY);
        }
        to_start.max(self.hope_to_preempt(turn, class, view))
    }

    /// The longest job of the class that might start by preempting. Its first job may preempt the most.
    pub fn hope_to_preempt(&mut self, turn: Turn, class: &JobClass, view: &View) -> Option<Span> {
        let (snapshot, rule) =
            (&view.cache.snapshot, self.rules.of(turn.ground()?, class.first_job()?, view.circumstances()));
        let with_notice = self.bounds.to_preempt(class, &rule, view.delays(turn), snapshot)?;
        with_notice.0.checked_sub(longest_notice(snapshot.state()).0).map(Span)
    }

    pub fn find(&mut self, turn: Turn, job: &Job, view: &View) -> Decision {
        let (Cache { snapshot, running, claimants, queue, .. }, at) = (view.cache, view.circumstances());
        let may_use_pool = turn == Turn::Debug
            || (turn != Turn::Claim && debug_pool::yields_to(job, snapshot, running, &mut self.memo.hemmed_in));
        let candidate = Candidate { may_use_pool, delays: view.delays(turn), ..Candidate::of(job, snapshot.state()) };
        match turn {
            Turn::Claim => {
                return claimants.get(&job.id).map_or(Decision::Wait, |own| claims::find(own, &candidate, snapshot));
            }
            Turn::Restart => {
                return restarts::find(job, candidate, &self.rules.of(Ground::Restart, job, at), claimants, at);
            }
            Turn::Promise if !has_budgets(snapshot.state()) => return Decision::Release,
            _ => {}
        }
        let Ok(request) = Request::of(job.shape(), &snapshot.capacity) else {
            return if job.claim.is_some() { Decision::Release } else { Decision::Blocked(Shortage::Nodes) };
        };
        let trial = Trial { turn, job, class: queue.class_of(job.id), request, candidate };
        let shortage = match self.start(&trial, view) {
            Ok(gang) => return Decision::Start(gang),
            Err(shortage) => shortage,
        };
        if let Some(eviction) = self.preempt(&trial, view) {
            return Decision::Preempt(eviction);
        }
        self.reserve(&trial, view).unwrap_or(Decision::Blocked(shortage))
    }

    fn start(&mut self, Trial { turn, job, class, request, candidate }: &Trial, view: &View) -> Result<Gang, Shortage> {
        let Cache { snapshot, claimants, .. } = view.cache;
        let class = class.map(|(_, class)| class).filter(|_| matches!(turn, Turn::Team | Turn::BestEffort));
        if class.is_some_and(|class| self.bounds.to_start(class, snapshot) < Some(candidate.length)) {
            return Err(Shortage::Nodes);
        }
        // With no budgets, a debug job goes out of its turn only onto the pool.
        let is_anywhere = *turn != Turn::Debug || has_budgets(snapshot.state());
        let is_open = |node: NodeId| is_anywhere || snapshot.timeline.debug_pool().contains(&node);
        let members = assemble(request, Only(FreeNow::new(snapshot, candidate), &is_open), claimants);
        if let Some(demand) = class.and_then(|class| class.demand).filter(|_| members.is_err()) {
            let free = snapshot.capacity.open().map(|node| (node, snapshot.capacity.nodes[node].free.gpus.count()));
            self.bounds.start_failed(demand.terrain, || Room::of(free, snapshot, request.roles[0].terrain, candidate));
        }
        Ok(Gang::of(&job.spec.shape, members?))
    }

    fn preempt(&mut self, trial: &Trial, view: &View) -> Option<Eviction> {
        let (snapshot, candidate) = (&view.cache.snapshot, trial.candidate);
        let ground = trial.turn.ground().filter(|_| has_budgets(snapshot.state()))?;
        let rule = || Rules::default().of(ground, trial.job, view.circumstances());
        match trial.turn {
            Turn::Debug => evict(trial, candidate, &rule(), &|_| true, view).ok(),
            Turn::Promise => {
                let own = snapshot.timeline.reservation(trial.job.id).filter(|own| own.start <= snapshot.now())?;
                // It is a moment late, and the next reservation on its nodes begins exactly where its own ends.
                let insisting = Candidate { delays: Delays::From(own.start), ..candidate };
                let (rule, own) = (rule(), BTreeSet::from_iter(own.nodes.iter().copied()));
                let anywhere = evict(trial, candidate, &rule, &|_| true, view);
                anywhere.or_else(|_| evict(trial, insisting, &rule, &|node| own.contains(&node), view)).ok()
            }
            _ => {
                let (id, class) = trial.class?;
                let rule = view.searches_for(id).then(|| self.rules.of(ground, trial.job, view.circumstances()))?;
                let eviction = self.evict_within_bounds(trial, class, rule, view)?;
                let idle = || snapshot.capacity.count_idle(eviction.placement.nodes()) as f64;
                (ground != Ground::Fill || idle() >= trial.request.size() as f64 * view.tuning.fills)
                    .then_some(eviction)
            }
        }
    }

    fn evict_within_bounds(&mut self, trial: &Trial, class: &JobClass, rule: Rule, view: &View) -> Option<Eviction> {
        let (snapshot, delays) = (&view.cache.snapshot, trial.candidate.delays);
        if self.bounds.to_preempt(class, &rule, delays, snapshot)
            < Some(trial.candidate.after_notice(snapshot.state()).length)
        {
            return None;
        }
        let search = match evict(trial, trial.candidate, &rule, &|_| true, view) {
            Ok(eviction) => return Some(eviction),
            Err(search) => search?,
        };
        let room = Room::of(search.supply(), snapshot, trial.request.roles[0].terrain, search.candidate());
        self.bounds.search_failed(class.demand?.terrain, delays, rule, room);
        None
    }

    fn reserve(&mut self, trial: &Trial, view: &View) -> Option<Decision> {
        let (Cache { snapshot, queue, .. }, job) = (view.cache, trial.job);
        if trial.turn == Turn::Promise {
            return Some(replan(trial, snapshot.timeline.reservation(job.id), view));
        }
        if snapshot.timeline.reservation(job.id).is_some() {
            return Some(Decision::Wait);
        }
        let (id, class) = trial.class.filter(|(id, _)| self.may_plan(*id))?;
        let is_granted = match trial.turn {
            Turn::LargeGang => true,
            Turn::Team if has_budgets(snapshot.state()) && !view.searches_for(id) => false,
            Turn::Team => may_reserve(job, class, queue, view.circumstances()),
            _ => false,
        };
        if !is_granted {
            return None;
        }
        let decision = plan(trial, Ground::Reservation, Delays::None, view).map(|planned| planned.decide(trial, view));
        if matches!(decision, None | Some(Decision::Wait)) {
            self.memo.unreservable.insert(id);
            self.futile_plans_left -= 1;
            return None;
        }
        decision
    }
}

/// Fails with the search, if that has looked at every victim.
fn evict<'a>(
    trial: &Trial,
    candidate: Candidate<'a>,
    rule: &Rule,
    is_open: &dyn Fn(NodeId) -> bool,
    view: &View<'a>,
) -> Result<Eviction, Option<Box<VictimSearch<'a>>>> {
    let mut search = VictimSearch::new(&view.cache.snapshot, candidate);
    let Some(eviction) = search.run(&trial.request, victims(rule, view.circumstances()), is_open) else {
        return Err(Some(Box::new(search)));
    };
    match short_of_channels(&trial.request, &eviction.placement, &view.cache.claimants, &eviction.victims) {
        Some(_) => Err(None),
        None => Ok(eviction),
    }
}

/// The earliest start, and on what terms.
struct Planned {
    plan: Plan,
    rule: Rule,
    delays: Delays,
}

impl Planned {
    /// A plan for now is a preemption. If that fails, the job waits for something that no plan knows of, such as a channel.
    fn decide(self, trial: &Trial, view: &View) -> Decision {
        let snapshot = &view.cache.snapshot;
        if self.plan.start > just_after(snapshot.now()) || !has_budgets(snapshot.state()) {
            return Decision::Reserve(self.plan);
        }
        let candidate = Candidate { delays: self.delays, ..trial.candidate };
        evict(trial, candidate, &self.rule, &|_| true, view).map_or(Decision::Wait, Decision::Preempt)
    }
}

/// There is none while the job waits for a repair, or under budgets for a job that began with no lease.
fn plan(trial: &Trial, ground: Ground, delays: Delays, view: &View) -> Option<Planned> {
    let Cache { snapshot, running, .. } = view.cache;
    let (rule, has_budgets) =
        (Rules::default().of(ground, trial.job, view.circumstances()), has_budgets(snapshot.state()));
    let candidate = Candidate { delays, ..trial.candidate.after_notice(snapshot.state()) };
    let plan = earliest(&trial.request, &candidate, snapshot, running, |other| has_budgets && !rule.allows(other))?;
    (!has_budgets || snapshot.is_foreseeable(plan.start)).then_some(Planned { plan, rule, delays })
}

/// Moves a promised reservation that cannot be kept, or for which something better has turned up.
fn replan(trial: &Trial, old: Option<&Reservation>, view: &View) -> Decision {
    let (snapshot, job) = (&view.cache.snapshot, trial.job);
    let sound = old.filter(|old| old.start > snapshot.now() && !view.cache.broken.contains(&job.id));
    if let Some(old) = sound {
        let is_reviewed = view.depth == Depth::Review && (view.tuning.x & 2 == 0 || old.nodes.len() > 16);
        let planned = is_reviewed.then(|| plan(trial, Ground::Reservation, Delays::None, view)).flatten();
        return planned
            .filter(|new| is_better(&new.plan, old, view))
            .map_or(Decision::Wait, |new| new.decide(trial, view));
    }
    let latest = job.promised.map(|promised| Time(promised.0.saturating_sub(start_margin(snapshot.state()).0)));
    let in_time = |new: &Planned| latest.is_none_or(|latest| new.plan.start <= latest);
    let delays = Delays::From(old.map_or(snapshot.now(), |old| old.start));
    let planned = plan(trial, Ground::Reservation, Delays::None, view).filter(in_time);
    let planned = planned.or_else(|| plan(trial, Ground::Promise, Delays::None, view).filter(in_time));
    match planned.or_else(|| plan(trial, Ground::Promise, delays, view)) {
        Some(new) => new.decide(trial, view),
        None if old.is_some() => Decision::Release,
        None => Decision::Wait,
    }
}

/// Whether the plan is worth a log entry: it is clearly earlier, or no later and leaves more nodes free for others.
fn is_better(new: &Plan, old: &Reservation, view: &View) -> bool {
    let (capacity, now) = (&view.cache.snapshot.capacity, view.cache.snapshot.now());
    let is_earlier = new.start <= just_after(now) || new.start + interval(view.cache, view.tuning) < old.start;
    let frees_nodes = view.tuning.x & 4 == 0
        && capacity.count_idle(new.placement.nodes()) + 8 <= capacity.count_idle(old.nodes.iter().copied());
    is_earlier || (new.start <= old.start && frees_nodes)
}
