//! The one rule for who may be preempted. A new kind of eviction is a [`Ground`], and what it allows is a [`Rule`].
//!
//! Whatever it says, only jobs past their leases are ever offered to it, and `apply` refuses to break a lease.

use std::sync::Arc;

use fixedbitset::FixedBitSet;
use rackem_state::{Job, JobId, Span, Time};

use crate::Tuning;
use crate::cluster::jobs::{Rank, TeamId, queued_at, team_of};
use crate::cluster::{Running, RunningJob, Snapshot, Tier};
use crate::fair_share::Standings;
use crate::queue::cools_at;

/// Bounds a team's need as a factor of a price, so that no sum of prices overflows.
const DEAREST: f64 = 1_000.0;

/// Why a job may have others' places.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ground {
    /// Its team is more deserving, or within the team its priority is higher.
    Standing,
    /// It has a reservation, or is to get one.
    Reservation,
    /// Its promise could not be kept otherwise.
    Promise,
    /// It has lost a node, and keeps the others.
    Restart,
    /// It would fill many idle nodes.
    Fill,
    /// It is a debug job.
    Debug,
}

/// Some teams, and perhaps the jobs with none.
#[derive(Debug, Clone, Default)]
struct Teams(Arc<FixedBitSet>);

impl Teams {
    fn bit(team: Option<TeamId>) -> usize {
        team.map_or(0, |team| team.0 + 1)
    }

    fn of(teams: impl Iterator<Item = Option<TeamId>>) -> Teams {
        Teams(Arc::new(teams.map(Teams::bit).collect()))
    }

    fn contains(&self, team: Option<TeamId>) -> bool {
        self.0.contains(Teams::bit(team))
    }
}

/// Whom one job may preempt. `reaches` and `covers` save searches, and name every field so that none is forgotten.
#[derive(Debug, Clone, Default)]
pub(crate) struct Rule {
    /// No job with more GPUs than this gives way. With `None`, nobody does.
    largest: Option<u64>,
    /// Any job up to this many GPUs gives way.
    small: Option<u64>,
    /// So do these teams' jobs.
    teams: Teams,
    /// So do this team's jobs behind this rank.
    own: Option<(Option<TeamId>, Rank)>,
    /// These do in any case. They are on the job's reserved nodes, and a promise holds whatever has changed. Sorted.
    reserved: Vec<JobId>,
}

/// What a rule is made from.
#[derive(Clone, Copy)]
pub(crate) struct Circumstances<'a> {
    pub snapshot: &'a Snapshot,
    pub running: &'a Running,
    pub standings: &'a Standings,
    pub tuning: &'a Tuning,
}

impl Rule {
    /// Whether the running job gives way once its lease is over.
    #[inline]
    pub fn allows(&self, victim: &RunningJob) -> bool {
        let gives_way = Some(victim.size) <= self.largest
            && (victim.tier == Tier::BestEffort
                || Some(victim.size) <= self.small
                || self.teams.contains(victim.team)
                || self.own.is_some_and(|(team, rank)| victim.team == team && victim.rank > rank));
        gives_way || self.reserved.binary_search(&victim.id.job).is_ok()
    }

    /// Whether it could allow any job of the tier.
    pub fn reaches(&self, tier: Tier) -> bool {
        let Tier::Leased(team) = tier else { return self.largest.is_some() };
        let Rule { largest: _, small, teams, own, reserved } = self;
        small.is_some() || teams.contains(team) || own.is_some_and(|(own, _)| own == team) || !reserved.is_empty()
    }

    /// Whether it allows every job that the other does, so that a search which failed under it would fail again.
    pub fn covers(&self, other: &Rule) -> bool {
        let Rule { largest, small, teams, own, reserved } = other;
        self.largest >= *largest
            && self.small >= *small
            && self.teams.0.is_superset(&teams.0)
            && (own.is_none() || self.own == *own)
            && reserved.is_empty()
    }

    /// Small jobs, whatever their standing.
    pub fn for_debug_jobs(tuning: &Tuning) -> Rule {
        Rule::up_to(tuning.small_gpus)
    }

    fn up_to(gpus: u64) -> Rule {
        Rule { largest: Some(gpus), small: Some(gpus), ..Rule::default() }
    }
}

/// Makes rules, and remembers what one team's jobs have in common until the standings change.
#[derive(Debug, Default)]
pub(crate) struct Rules {
    outranked: Option<(TeamId, Teams)>,
}

impl Rules {
    pub fn of(&mut self, ground: Ground, job: &Job, at: Circumstances) -> Rule {
        let (state, tuning) = (at.snapshot.state(), at.tuning);
        let gpus = at.snapshot.capacity.gpus_of(job.shape());
        let has_lease = job.spec.lease(state.config()) > Some(Span::ZERO);
        match ground {
            _ if !has_lease => Rule::default(),
            Ground::Debug => Rule::for_debug_jobs(tuning),
            Ground::Promise => Rule::up_to(u64::MAX),
            Ground::Reservation => Rule { reserved: on_reserved_nodes(job, at), ..for_gang(job, gpus, at) },
            Ground::Restart if job.strikes.is_looping(state.restart_rules()) => Rule::default(),
            Ground::Restart => Rule { largest: Some(gpus), ..for_gang(job, gpus, at) },
            // One that keeps crashing would stop others for nothing. It may still claim nodes that are being left.
            Ground::Standing | Ground::Fill if cools_at(job, state, tuning) > Some(at.snapshot.now()) => {
                Rule::default()
            }
            Ground::Standing => self.by_standing(job, gpus, at),
            Ground::Fill => Rule::up_to(tuning.modest_gpus),
        }
    }

    /// The jobs of teams that are clearly less deserving, and its own team's of a lower priority.
    fn by_standing(&mut self, job: &Job, gpus: u64, at: Circumstances) -> Rule {
        let Some(team) = team_of(job, at.snapshot.state().config()) else { return Rule::default() };
        self.outranked.take_if(|(known, _)| *known != team);
        // Only those with jobs past their leases matter now, and without the rest more rules cover each other.
        let others = at.running.expired_tiers().filter_map(Tier::team);
        let outranked = || (team, Teams::of(others.filter(|other| at.standings.outranks(Some(team), *other))));
        let priority = job.queue_priority();
        let has_lower = at.running.lowest_expired_priority(Some(team)).is_some_and(|lowest| lowest < priority);
        Rule {
            largest: at.running.largest_expired(largest_worth_stopping(job, gpus, at)),
            small: None,
            teams: self.outranked.get_or_insert_with(outranked).1.clone(),
            own: has_lower.then(|| (Some(team), Rank::last_of(priority))),
            reserved: Vec::new(),
        }
    }
}

/// A small job stops a much larger one only once its own wait has cost as much as that one's restart.
fn largest_worth_stopping(job: &Job, gpus: u64, at: Circumstances) -> u64 {
    let restarts = at.snapshot.now().since(queued_at(job)).0 / at.tuning.restart_cost.0.max(1);
    gpus.max(1).saturating_mul(1 + restarts).max(at.tuning.modest_gpus)
}

/// All but the gang's peers in size that are ahead of it. Only a large gang wins against a team that stands as well as
/// its own.
fn for_gang(job: &Job, gpus: u64, at: Circumstances) -> Rule {
    let team = team_of(job, at.snapshot.state().config());
    let is_large = is_large(job, at.snapshot, at.tuning);
    let gives_way = |other: Option<TeamId>| match is_large {
        true => other != team && !at.standings.outranks(other, team),
        false => at.standings.outranks(team, other),
    };
    Rule {
        largest: Some(if is_large { u64::MAX } else { largest_worth_stopping(job, gpus, at) }),
        small: Some(largest_outweighed(gpus, at.tuning)),
        teams: Teams::of(at.standings.order().filter(|other| gives_way(*other))),
        own: Some((team, Rank::of(job))),
        reserved: Vec::new(),
    }
}

/// The largest job that makes way for a gang by size alone.
fn largest_outweighed(gpus: u64, tuning: &Tuning) -> u64 {
    let ratio = tuning.outweighs.max(1);
    let small = (gpus / ratio).min(tuning.small_gpus);
    small.max(gpus / ratio / ratio)
}

/// Whether the job is too large to start by luck: more than a block, and than a set part of the cluster.
pub(crate) fn is_large(job: &Job, snapshot: &Snapshot, tuning: &Tuning) -> bool {
    let (capacity, shape) = (&snapshot.capacity, &job.spec.shape);
    let block = capacity.terrain(shape.partition.as_deref()).map_or(0, |terrain| terrain.largest);
    shape.nodes as usize > block.max((capacity.in_service as f64 * tuning.large_gang) as usize).max(1)
}

fn on_reserved_nodes(job: &Job, at: Circumstances) -> Vec<JobId> {
    let nodes = at.snapshot.timeline.reservation(job.id).into_iter().flat_map(|reservation| reservation.nodes.iter());
    let holds = nodes.flat_map(|node| &at.snapshot.capacity.nodes[*node].node.holds);
    let mut jobs = Vec::from_iter(holds.filter(|hold| !hold.extra).map(|hold| hold.attempt.job));
    jobs.sort_unstable();
    jobs.dedup();
    jobs
}

/// The jobs that the rule allows, the cheapest first, each with the price of one of its GPUs.
pub(crate) fn victims<'a>(rule: &Rule, at: Circumstances<'a>) -> impl Iterator<Item = (&'a RunningJob, f64)> {
    let price = move |tier: Tier| match tier {
        Tier::BestEffort => 1.0,
        Tier::Leased(team) => {
            let ahead = 1.0 - at.standings.place(team) as f64 / at.standings.teams().max(1) as f64;
            at.tuning.lease_price * (1.0 + ahead) * team.map_or(1.0, |team| at.standings.need(team)).min(DEAREST)
        }
    };
    let tiers = at.running.expired_tiers().filter(|tier| rule.reaches(*tier));
    let mut tiers = Vec::from_iter(tiers.map(|tier| (tier, price(tier))));
    tiers.sort_by(|a, b| a.1.total_cmp(&b.1));
    let lately = Time(at.snapshot.now().0.saturating_sub(at.tuning.just_saved.0));
    let jobs = tiers.into_iter().flat_map(move |(tier, price)| {
        let discounted = price * (1.0 - at.tuning.saved_discount.clamp(0.0, 1.0));
        let saved = at.running.expired_and_saved(tier, lately).map(move |job| (job, discounted));
        let others = at.running.expired(tier).filter(move |job| job.saved_until < Some(lately));
        saved.chain(others.map(move |job| (job, price)))
    });
    jobs.filter(|(job, _)| rule.allows(job))
}
