//! When a queued job will start, who is in its way, and what it could do about that.

use std::collections::BTreeSet;

use rackem_state::{Hold, Job, JobId, JobSpec, JobState, NodeName, Shape, Span, Time};

use super::reasons::is_not_reservation;
use super::record::Forecast;
use crate::cluster::jobs::{ENDLESS, has_budgets, just_after, with_checks};
use crate::cluster::{Candidate, NodeId, Running, Window};
use crate::placement::{Claimants, Empty, FreeNow, Only, Outlook, Request, Size, assemble, main_role};
use crate::reservations::earliest;

/// What the pass has set aside for a job. It is empty for one with no reservation.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Prospect {
    pub starts_by: Option<Time>,
    pub reserved_nodes: Vec<NodeName>,
}

impl Forecast {
    /// The start and the nodes of its reservation or its claim.
    fn plan_of(&self, job: JobId) -> Option<(Time, Vec<NodeId>)> {
        if let Some(reservation) = self.snapshot.timeline.reservation(job) {
            return Some((reservation.start, reservation.nodes.to_vec()));
        }
        let claim = self.state().job(job)?.firm_claim()?;
        Some((claim.due, self.capacity().nodes.ids_of(claim.nodes.iter())))
    }

    /// The holds on these nodes that will have made way by `due`, and those that leave the job no room. A lease runs
    /// from the commit, so one may end a little later than it was planned to.
    fn in_the_way<'a>(&'a self, job: &'a Job, nodes: &'a [NodeId], due: Time) -> impl Iterator<Item = &'a Hold> {
        nodes.iter().map(|node| &self.capacity().nodes[*node]).flat_map(move |info| {
            let need = main_role(job.shape()).1.ask.on(&info.total);
            info.node.holds.iter().filter(move |hold| {
                let leaves_room = info.total.without(&hold.resources).covers(&need);
                !leaves_room || hold.stopped_at.is_some() || self.snapshot.hold_end(hold) <= due
            })
        })
    }

    /// When the hold's job will have left. One that is preempted first takes its notice.
    fn gone_by(&self, hold: &Hold, due: Time) -> Option<Time> {
        let (state, holder) = (self.state(), self.state().holder(hold)?);
        // It leaves ahead of a reservation, and as soon as its node is claimed.
        if hold.extra {
            return Some(holder.stop_of(hold).map_or(due, |stopped| stopped.at + holder.notice(state.policy())));
        }
        let is_preempted = has_budgets(state) && holder.state != JobState::Stopping;
        let end = self.snapshot.hold_end(hold);
        Some(if is_preempted { end.max(due) + holder.notice(state.policy()) } else { end })
    }

    pub fn prospect(&self, job: &Job) -> Prospect {
        let (state, now) = (self.state(), self.snapshot.now());
        let seen = state.job(job.id);
        if seen.is_some_and(|seen| seen.state.has_nodes() && seen.next_attempt() > job.next_attempt()) {
            return Prospect { starts_by: Some(now), reserved_nodes: Vec::new() };
        }
        let Some((start, nodes)) = self.plan_of(job.id) else {
            let kept = seen.and_then(|seen| seen.kept.as_ref()).into_iter().flat_map(|kept| kept.iter());
            let healthy = kept.filter(|name| state.node(name).is_some_and(|node| node.is_healthy()));
            return Prospect { starts_by: None, reserved_nodes: healthy.cloned().collect() };
        };
        let due = start.max(just_after(now));
        let gone = self.in_the_way(job, &nodes, due).filter_map(|hold| self.gone_by(hold, due));
        let start = gone.fold(due, Time::max);
        let is_sure =
            self.snapshot.is_foreseeable(start) && nodes.iter().all(|node| self.capacity().nodes[*node].in_service);
        Prospect { starts_by: is_sure.then_some(start), reserved_nodes: self.capacity().nodes.names(&nodes) }
    }

    /// For a job that has not been submitted: the first gap that every running job and reservation leaves it.
    /// One that would wait for a cap has none, just as it would once it was queued.
    pub fn estimate(&self, spec: &JobSpec, user: &str) -> Prospect {
        let caps = self.state().gpu_caps_on_new(user, spec.account.as_deref());
        if caps.iter().any(|cap| crate::caps::least_gpus(&spec.shape, self.capacity()) > cap.room()) {
            return Prospect::default();
        }
        let whole = spec.time_limit.map(|limit| Span(limit.0 + self.state().policy().grace.0));
        let length = with_checks(spec, spec.lease(self.state().config()).or(whole).unwrap_or(ENDLESS), self.state());
        let candidate = Candidate { user: Some(user), account: spec.account.as_deref(), ..Candidate::anyone(length) };
        let request = Request::of(&spec.shape, self.capacity()).ok();
        let plan =
            request.and_then(|request| earliest(&request, &candidate, &self.snapshot, &Running::default(), |_| false));
        match plan.filter(|plan| self.snapshot.is_foreseeable(plan.start)) {
            Some(plan) => Prospect {
                starts_by: Some(plan.start).max(spec.begin),
                reserved_nodes: self.capacity().nodes.names(&plan.placement.nodes()),
            },
            None => Prospect::default(),
        }
    }

    /// Those that hold its reserved nodes, or have nodes reserved ahead of it.
    pub fn blocking_jobs(&self, job: &Job) -> Vec<JobId> {
        let (timeline, now) = (&self.snapshot.timeline, self.snapshot.now());
        let Ok(request) = Request::of(job.shape(), self.capacity()) else { return Vec::new() };
        let (role, candidate) = (request.main_role(), Candidate::of(job, self.state()));
        let mut blockers = BTreeSet::new();
        match self.plan_of(job.id) {
            Some((start, nodes)) => {
                let nodes = if role.shape.exclusive { role.terrain.with_their_blocks(&nodes) } else { nodes };
                blockers.extend(self.in_the_way(job, &nodes, start.max(just_after(now))).map(|hold| hold.attempt.job));
                let windows = nodes.iter().flat_map(|node| timeline.on(*node));
                blockers.extend(windows.filter(|window| window.end <= start).filter_map(Window::job));
            }
            None if request.fits(&Empty(&|node| self.capacity().nodes[node].in_service)) => {
                let ahead = timeline.reservations().filter(|other| !other.is_promised && other.rank < candidate.rank);
                blockers.extend(ahead.map(|other| other.job.id));
            }
            None => {}
        }
        // It may fit nowhere else only because of nodes that it leaves to others.
        if let Some(placement) = request.place(&FreeNow::heeding(&self.snapshot, &candidate, is_not_reservation)) {
            let windows = placement.nodes().into_iter().flat_map(|node| timeline.conflicts(node, &candidate, now));
            blockers.extend(windows.filter_map(Window::job));
        }
        blockers.into_iter().collect()
    }

    /// The scheduler counts an extra's node as free, but a job that takes it must wait for the extra to leave.
    pub(super) fn has_no_extra(&self, node: NodeId) -> bool {
        !self.capacity().nodes[node].is_borrowed
    }

    /// The nodes that it could use now but for reservations, in every block.
    pub fn free_by_block(&self, job: &Job) -> Vec<(String, usize)> {
        let Ok(request) = Request::of(job.shape(), self.capacity()) else { return Vec::new() };
        let candidate = Candidate::of(job, self.state());
        let outlook = FreeNow::heeding(&self.snapshot, &candidate, is_not_reservation);
        let role = request.misfit(&outlook).0;
        let offers = Only(outlook, &|node| self.has_no_extra(node)).usable_offers(role);
        let free = std::collections::BTreeMap::from_iter(role.available(offers));
        let units = role.terrain.units.iter().filter(|unit| !unit.nodes.is_empty());
        units.map(|unit| (unit.name.clone(), free.get(unit.name.as_str()).copied().unwrap_or(0))).collect()
    }

    /// The largest smaller segment with which it would start now.
    pub fn would_start_with_segment(&self, job: &Job) -> Option<u32> {
        let (asked, candidate) = (job.shape().ranked(), Candidate::of(job, self.state()));
        let starts = |size: &u32| {
            let shape = Shape { segment: Some(*size), ..Shape::clone(&asked) }.with_spares(job.shape().spares);
            let spec = JobSpec { shape, ..JobSpec::clone(&job.spec) };
            let has_no_extra = |node| self.has_no_extra(node);
            let free = || Only(FreeNow::new(&self.snapshot, &candidate), &has_no_extra);
            let fits = |request| assemble(&request, free(), &Claimants::new(), Size::Smallest).is_ok();
            self.state().config().check_rules(&spec, &job.user).is_ok()
                && Request::of(&spec.shape, self.capacity()).is_ok_and(fits)
        };
        let divides = |size: &u32| asked.nodes.is_multiple_of(*size) && asked.largest().is_multiple_of(*size);
        (1..asked.piece()).rev().take_while(|_| asked.roles.is_none()).filter(divides).find(starts)
    }
}
