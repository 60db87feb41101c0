//! Works out when and where a waiting gang could start, from the leases of those that run.

use std::collections::BTreeSet;
use std::sync::Arc;

use rackem_state::{Job, JobId, Shape, Span, Time};

use super::Order;
use crate::backlog::{cools_at, team_of};
use crate::books::Books;
use crate::placement::Request;
use crate::tenants::Tenant;
use crate::timeline::{NEVER, Rank, Reservation, Seeker};

/// A job is a gang's peer if it has more than one in this many of the gang's nodes.
const PEER: usize = 4;
/// How long a node is taken to run between faults.
const NODE_LIFE: Span = Span::days(200);

pub(super) struct Plan {
    pub reservation: Reservation,
    /// When each node would have room for the gang.
    ready: Vec<Time>,
}

/// What `why` says of a waiting job.
#[derive(Debug, Default)]
pub(crate) struct Prospect {
    pub start: Option<Time>,
    pub blockers: BTreeSet<JobId>,
}

impl Books {
    /// Picks the running jobs that keep their places against the gang even after their leases: its peers that
    /// are ahead of it. Only a large gang wins against a team that stands as well as its own.
    pub(super) fn resisters_anywhere(&self, order: &Order, job: &Job) -> impl Fn(&Tenant) -> bool + use<> {
        let (team, rank, least) =
            (team_of(job, self.state().config()), Rank::of(job), job.spec.shape.nodes as usize / PEER);
        let is_large = self.is_large(job);
        let resists =
            |other| if is_large { order.outranks(self, other, team) } else { !order.outranks(self, team, other) };
        let better = Vec::from_iter((0..self.tree.branches.len()).map(resists));
        move |tenant| {
            let is_ahead =
                || if tenant.team == team { tenant.rank < rank } else { better.get(tenant.team) == Some(&true) };
            tenant.nodes.len() > least && !tenant.is_guest && is_ahead()
        }
    }

    /// The same, but for those on nodes that it has reserved: a promise holds whatever the standings have become.
    pub(super) fn resisters(&self, order: &Order, job: &Job) -> impl Fn(&Tenant) -> bool + use<> {
        let resists = self.resisters_anywhere(order, job);
        let holds = self.claimed(job.id).into_iter().flatten().flat_map(|node| &self.capacity.spots[*node].node.holds);
        let mut on_claim: Vec<JobId> = holds.map(|hold| hold.attempt.job).collect();
        on_claim.dedup();
        on_claim.sort_unstable();
        move |tenant| resists(tenant) && on_claim.binary_search(&tenant.id.job).is_err()
    }

    /// The gang's earliest start. With `insists`, nobody resists, and later reservations give way. There is none while it waits for a
    /// repair, or for a job that began with no lease.
    pub(super) fn plan(&self, order: &Order, job: &Job, insists: bool) -> Option<Plan> {
        self.plan_around(order, job, insists, &[], Time(0))
    }

    /// The same, as if another job had the `taken` nodes `until` then.
    pub(super) fn plan_around(
        &self,
        order: &Order,
        job: &Job,
        insists: bool,
        taken: &[usize],
        until: Time,
    ) -> Option<Plan> {
        let (request, resists) = (Request::new(job.shape(), &self.capacity).ok()?, self.resisters(order, job));
        let mut ready = self.timeline.readiness(&request, &self.tenants, |tenant| !insists && resists(tenant));
        taken.iter().for_each(|node| ready[*node] = until.max(ready[*node]));
        let reservation =
            self.timeline.earliest(&request, &Seeker { insists, ..self.seeker_ahead(job, false) }, &ready)?;
        self.timeline.is_foreseeable(reservation.start).then_some(Plan { reservation, ready })
    }

    pub(super) fn seeker_ahead<'a>(&self, job: &'a Job, is_debug: bool) -> Seeker<'a> {
        self.seeker(job, is_debug).ahead(self.state())
    }

    /// Further segments, for twice the faults that the plan's nodes can expect during the wait.
    pub(super) fn spares(&self, job: &Job, Plan { reservation, mut ready }: Plan) -> Option<Reservation> {
        let (shape, start) = (job.shape(), reservation.start);
        let thousandths = u64::from(shape.nodes) * start.since(self.timeline.now).0 / (NODE_LIFE.0 / 1_000);
        let block = self.capacity.terrain(shape.partition.as_deref()).ok().filter(|_| thousandths >= 3)?.largest as u32;
        let piece = shape.segment.unwrap_or(shape.nodes).min(block.max(1));
        let nodes = piece * (1 + thousandths / 500).min(64) as u32;
        let spare = Shape { nodes, segment: Some(piece), consolidate: false, nodelist: Vec::new(), ..shape.clone() };
        reservation.nodes.iter().for_each(|node| ready[*node] = NEVER);
        ready.iter_mut().for_each(|time| *time = start.max(*time));
        let spares = self.timeline.earliest(
            &Request::new(&spare, &self.capacity).ok()?,
            &self.seeker_ahead(job, false),
            &ready,
        )?;
        (spares.start <= start + self.state().policy().max_min_runtime()).then_some(spares)
    }

    /// When the job's claim should let it start, and who is in its way. With no claim, only the job that
    /// is next in line has a time.
    pub fn prospect(&self, job: &Job) -> Prospect {
        let (state, order) = (self.state(), Order::of(self, self.timeline.now));
        let plan = match &job.claim {
            Some(claim) => Some(Reservation { start: claim.due, nodes: self.claimed(job.id)[0].to_vec() }),
            None => self.plan(&order, job, true).map(|plan| plan.reservation),
        };
        let Some(Reservation { start, nodes }) = plan else { return Prospect::default() };
        let due = start.max(self.timeline.now + Span(1));
        let holds = nodes.iter().flat_map(|node| &self.capacity.spots[*node].node.holds);
        let in_the_way = holds.filter(|hold| hold.stopped_at.is_some() || self.timeline.hold_end(hold, state) <= due);
        let blockers: BTreeSet<JobId> = in_the_way.map(|hold| hold.attempt.job).collect();
        let gone = |holder: &Arc<Job>| {
            let stopped = holder.attempt().and_then(|attempt| attempt.stopped.as_ref());
            stopped.map_or(due, |stopped| stopped.at) + holder.notice(state.policy())
        };
        let gone = blockers.iter().filter_map(|id| state.job(*id)).map(gone).fold(due, Time::max);
        Prospect { start: (job.claim.is_some() || self.is_next(&order, job, &blockers)).then_some(gone), blockers }
    }

    /// Whether no waiting job is ahead of it, and it may have its blockers' places once their leases are over.
    fn is_next(&self, order: &Order, job: &Job, blockers: &BTreeSet<JobId>) -> bool {
        let own = team_of(job, self.state().config());
        let first = |team: &usize| self.backlog.lines((false, *team)).iter().map(|line| line.first).min();
        let gives_way = |tenant: &Tenant| tenant.is_guest || order.outranks(self, own, tenant.team);
        order.teams.iter().find_map(first) == Some(Rank::of(job))
            && self.backlog.claimants.is_empty()
            && cools_at(job, self.state()) <= Some(self.timeline.now)
            && blockers.iter().filter_map(|id| self.tenants.get(*id)).all(gives_way)
    }
}
