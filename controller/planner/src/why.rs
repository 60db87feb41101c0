//! Why a pending job waits, worked out by the same pass that starts jobs.

use std::collections::{BTreeMap, BTreeSet};

use rackem_state::{Job, JobId, JobSpec, JobState, NodeName, RuleAction, Shape, Span, State, Time};

use crate::admission::{check_possible, rule_messages};
use crate::explain::tally;
use crate::placement::{Empty, Request};
use crate::queue::{self, Schedule, start_now};
use crate::timeline::{Owner, Seeker, Timeline};
use crate::{Capacity, explain};

/// A forecast is reused for this long while the state stays the same.
const FRESH_FOR: Span = Span::secs(1);

/// All that is known of why a job has not started. Only `reason` is filled for a job that is not queued.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Why {
    pub reason: Option<String>,
    /// Those that hold its reserved nodes, or have them reserved first.
    pub blocking_jobs: Vec<JobId>,
    pub starts_by: Option<Time>,
    pub reserved_nodes: Vec<NodeName>,
    /// The largest smaller segment with which it would start now.
    pub would_start_with_segment: Option<u32>,
    /// The nodes that it could use now, in every block.
    pub free_by_block: Vec<(String, usize)>,
}

/// Explains jobs and capacity. It keeps its work between calls, so many can be asked about at little cost.
#[derive(Debug, Default)]
pub struct Explainer {
    capacity: Capacity,
    forecast: Option<Forecast>,
}

#[derive(Debug)]
struct Forecast {
    index: u64,
    schedule: Schedule,
    starting: BTreeSet<JobId>,
    /// By all that a reason depends on: shape, account, length, and the reservations ahead.
    reasons: BTreeMap<(Shape, Option<String>, Span, usize), String>,
}

impl Explainer {
    pub fn capacity(&mut self, state: &State) -> &Capacity {
        self.capacity.follow(state)
    }

    fn forecast(&mut self, state: &State, now: Time) -> (&Capacity, &mut Forecast) {
        let is_fresh = |forecast: &Forecast| {
            forecast.index == state.index() && now.since(forecast.schedule.timeline.now) < FRESH_FOR
        };
        let forecast = self.forecast.take().filter(is_fresh).unwrap_or_else(|| {
            let schedule = queue::schedule(state, &mut self.capacity, now, true);
            let starting = schedule.starts.iter().map(|start| start.attempt.job).collect();
            Forecast { index: state.index(), schedule, starting, reasons: BTreeMap::new() }
        });
        (self.capacity.follow(state), self.forecast.insert(forecast))
    }

    /// Always `Some` for a pending job.
    pub fn reason(&mut self, state: &State, now: Time, job: &Job) -> Option<String> {
        if job.state != JobState::Pending {
            return explain::after_start(state, job);
        }
        let waiting = match &job.held_by {
            Some(user) if user == rackem_state::RESTORE => match state.adopted(job.id).next() {
                Some((id, _)) => {
                    format!("held by {user}: attempt {} began after the backup, and is running", id.number)
                }
                None => format!("held by {user}: it may have run or been cancelled since the backup"),
            },
            Some(user) => format!("held by {user}"),
            None => self.waiting(state, now, job),
        };
        Some(match job.attempt().and_then(|attempt| Some((attempt.number, explain::ending(job, attempt)?))) {
            Some((number, ending)) => format!("{waiting}; attempt {number} ended: {ending}"),
            None => waiting,
        })
    }

    fn waiting(&mut self, state: &State, now: Time, job: &Job) -> String {
        let (capacity, forecast) = self.forecast(state, now);
        if forecast.starting.contains(&job.id) {
            return "about to start".into();
        }
        let (timeline, seeker) = (&forecast.schedule.timeline, Seeker::of(job, state));
        let key = (
            job.spec.shape.clone(),
            job.spec.account.clone(),
            seeker.length,
            reserved_ahead(timeline, &seeker).count(),
        );
        forecast.reasons.entry(key).or_insert_with(|| obstacle(capacity, timeline, &job.spec.shape, &seeker)).clone()
    }

    pub fn why(&mut self, state: &State, now: Time, job: &Job) -> Why {
        let mut why = Why { reason: self.reason(state, now, job), ..Why::default() };
        if !job.is_queued() {
            return why;
        }
        let (capacity, forecast) = self.forecast(state, now);
        let (shape, timeline, seeker) = (&job.spec.shape, &forecast.schedule.timeline, Seeker::of(job, state));
        let Ok(request) = Request::new(shape, capacity) else { return why };
        let free: BTreeMap<_, _> =
            request.available(&timeline.present(&request, &seeker, is_not_reservation)).into_iter().collect();
        let units = request.terrain.units.iter().filter(|unit| !unit.nodes.is_empty());
        why.free_by_block =
            units.map(|unit| (unit.name.clone(), free.get(unit.name.as_str()).copied().unwrap_or(0))).collect();
        if forecast.starting.contains(&job.id) {
            return Why { starts_by: Some(now), ..why };
        }

        let mut blockers = BTreeSet::new();
        match forecast.schedule.reservations.get(&job.id) {
            Some(reservation) => {
                why.starts_by = Some(reservation.start).filter(|start| {
                    timeline.is_foreseeable(*start)
                        && reservation.nodes.iter().all(|node| capacity.spots[*node].in_service)
                });
                why.reserved_nodes =
                    reservation.nodes.iter().map(|node| capacity.spots[*node].node.name.clone()).collect();
                for node in wanted(&request, shape, &reservation.nodes) {
                    let holds = capacity.spots[*node].node.holds.iter();
                    blockers.extend(
                        holds
                            .filter(|hold| timeline.hold_end(hold, state) <= reservation.start)
                            .map(|hold| hold.attempt.job),
                    );
                    blockers.extend(
                        timeline
                            .windows_on(*node)
                            .filter(|window| window.end <= reservation.start)
                            .filter_map(|w| job_of(&w.owner)),
                    );
                }
                // It may fit nowhere else only because of nodes that it leaves to others.
                if let Some(nodes) = request.place(&timeline.present(&request, &seeker, is_not_reservation)) {
                    blockers.extend(
                        nodes
                            .iter()
                            .flat_map(|node| timeline.conflicts(*node, &seeker, now))
                            .filter_map(|w| job_of(&w.owner)),
                    );
                }
            }
            None if request.fits(&Empty { capacity, repaired: false }) => {
                blockers.extend(reserved_ahead(timeline, &seeker))
            }
            None => {}
        }
        why.blocking_jobs = blockers.into_iter().collect();
        let smaller = (1..shape.segment.unwrap_or(shape.nodes)).rev().filter(|size| shape.nodes.is_multiple_of(*size));
        why.would_start_with_segment = smaller.into_iter().find(|size| {
            let spec = JobSpec { shape: Shape { segment: Some(*size), ..shape.clone() }, ..JobSpec::clone(&job.spec) };
            rule_messages(state.config(), &spec, RuleAction::Reject).is_empty()
                && Request::new(&spec.shape, capacity)
                    .is_ok_and(|request| start_now(timeline, &request, &seeker).is_ok())
        });
        why
    }
}

fn is_not_reservation(owner: &Owner) -> bool {
    !matches!(owner, Owner::Reservation(_))
}

fn job_of(owner: &Owner) -> Option<JobId> {
    match owner {
        Owner::Exclusive(job) | Owner::Reservation((_, job)) => Some(*job),
        Owner::Booking(_) => None,
    }
}

fn reserved_ahead(timeline: &Timeline, seeker: &Seeker) -> impl Iterator<Item = JobId> {
    let ahead =
        timeline.windows.iter().filter(|window| matches!(window.owner, Owner::Reservation(rank) if rank < seeker.rank));
    ahead.filter_map(|window| job_of(&window.owner))
}

/// The nodes, then every node of their units if the job keeps those to itself.
fn wanted<'a>(request: &Request<'a>, shape: &Shape, nodes: &'a [usize]) -> impl Iterator<Item = &'a usize> {
    let terrain = request.terrain;
    let units: BTreeSet<usize> =
        nodes.iter().filter_map(|node| terrain.unit_of[*node]).filter(|_| shape.exclusive).collect();
    nodes.iter().chain(units.into_iter().flat_map(|unit| &terrain.units[unit].all_nodes))
}

/// The first thing in the way, from the most lasting to the least.
fn obstacle(capacity: &Capacity, timeline: &Timeline, shape: &Shape, seeker: &Seeker) -> String {
    let request = match check_possible(shape, capacity).and_then(|()| Request::new(shape, capacity)) {
        Ok(request) => request,
        Err(reason) => return reason,
    };
    let (need, emptied) = (request.describe(), Empty { capacity, repaired: false });
    if !request.fits(&emptied) {
        return format!(
            "waiting for nodes to return to service: needs {need}; in service: {}",
            tally(request.available(&emptied))
        );
    }
    let heeding = |heeds| timeline.present(&request, seeker, heeds);
    let Some(nodes) = request.place(&heeding(is_not_reservation)).or_else(|| request.place(&heeding(|_| false))) else {
        return format!(
            "waiting for resources: needs {need}; free: {}",
            tally(request.available(&heeding(is_not_reservation)))
        );
    };
    match start_now(timeline, &request, seeker) {
        Ok(_) => return format!("behind more than {} jobs, which is as far as the planner looks", queue::DEPTH),
        Err(Some(domain)) => return format!("waiting for a free IMEX channel in {}", domain.0),
        Err(None) => {}
    }
    let windows = wanted(&request, shape, &nodes).flat_map(|node| timeline.conflicts(*node, seeker, timeline.now));
    let first = windows.min_by_key(|window| (!is_not_reservation(&window.owner), window.start));
    let shorter = |start: Time| match (start > timeline.now, seeker.has_limit()) {
        (true, true) => ", and this job's time limit does not end before then",
        (true, false) => ", and this job has no time limit",
        (false, _) => "",
    };
    match first.map(|window| (&window.owner, window.start)) {
        Some((Owner::Booking(booking), start)) => {
            let purpose =
                booking.account.as_ref().map_or("maintenance".into(), |account| format!("the account {account}"));
            format!("the free nodes are booked for {purpose} by reservation {}{}", booking.id, shorter(start))
        }
        Some((Owner::Exclusive(job), _)) => format!("the free nodes are in blocks that job {job} has to itself"),
        Some((Owner::Reservation((_, job)), start)) => {
            format!("the free nodes are reserved for the start of job {job}{}", shorter(start))
        }
        None => format!("waiting for resources: needs {need}"),
    }
}
