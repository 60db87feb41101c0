//! Why a pending job waits, worked out by the same pass that starts jobs.

use std::collections::{BTreeMap, BTreeSet};

use rackem_state::{
    Command, Job, JobId, JobSpec, JobState, NodeName, Outcome, RuleAction, Shape, Span, State, Time, lineage,
};
use rackem_text::count;

use crate::admission::{check_possible, rule_messages};
use crate::backlog::cools_at;
use crate::books::Books;
use crate::explain::tally;
use crate::placement::{Empty, Request};
use crate::sieve::DEPTH;
use crate::start::start_now;
use crate::timeline::{Owner, Reservation, Seeker, Timeline};
use crate::{Capacity, Scheduler, Standing, explain, gates};

/// A forecast is reused for this long while the state stays the same.
const FRESH_FOR: Span = Span::secs(1);

/// All that is known of why a job has not started. Little but `reason` is filled for a job that is not queued.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Why {
    pub reason: Option<String>,
    /// Those that hold its reserved nodes, or have them reserved first; or those that it depends on.
    pub blocking_jobs: Vec<JobId>,
    pub starts_by: Option<Time>,
    pub reserved_nodes: Vec<NodeName>,
    /// The largest smaller segment with which it would start now.
    pub would_start_with_segment: Option<u32>,
    /// The nodes that it could use now, in every block.
    pub free_by_block: Vec<(String, usize)>,
    /// With budgets: the job's own, and each above it, from the top down. Filled for any unfinished job.
    pub standing: Vec<Standing>,
    /// The start that its reservation first promised, which allows for faults and warnings.
    pub promised_by: Option<Time>,
    /// The job that its last attempt made way for. Filled until it starts again.
    pub preempted_by: Option<JobId>,
}

/// Explains jobs and capacity. It keeps its work between calls, so many can be asked about at little cost.
#[derive(Debug, Default)]
pub struct Explainer {
    scheduler: Scheduler,
    forecast: Option<Forecast>,
}

#[derive(Debug)]
struct Forecast {
    index: u64,
    timeline: Timeline,
    reservations: BTreeMap<JobId, Reservation>,
    starting: BTreeSet<JobId>,
    standings: Vec<Standing>,
    /// By all that a reason depends on: shape, account, length, and the reservations ahead.
    reasons: BTreeMap<(Shape, Option<String>, Span, usize), String>,
}

impl Explainer {
    pub fn capacity(&mut self, state: &State) -> &Capacity {
        self.scheduler.books.follow(state, state.now());
        &self.scheduler.books.capacity
    }

    /// As [`crate::standings`], at a cost that follows the budgets and what has changed.
    pub fn standings(&mut self, state: &State, now: Time) -> Vec<Standing> {
        self.scheduler.books.follow(state, now);
        if state.config().budgets.is_empty() { Vec::new() } else { self.scheduler.books.standings(now) }
    }

    fn forecast(&mut self, state: &State, now: Time) -> (&Books, &mut Forecast) {
        let is_fresh =
            |forecast: &Forecast| forecast.index == state.index() && now.since(forecast.timeline.now) < FRESH_FOR;
        let forecast = self.forecast.take().filter(is_fresh).unwrap_or_else(|| {
            let commands = self.scheduler.rehearse(state, now);
            let started =
                |command: &Command| if let Command::Allocate(start) = command { Some(start.attempt.job) } else { None };
            let books = &mut self.scheduler.books;
            Forecast {
                index: state.index(),
                timeline: books.timeline.clone(),
                reservations: std::mem::take(&mut books.reservations),
                starting: commands.iter().filter_map(started).collect(),
                standings: books.standings(now),
                reasons: BTreeMap::new(),
            }
        });
        self.scheduler.books.follow(state, now);
        (&self.scheduler.books, self.forecast.insert(forecast))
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
            Some(user) => match &job.hold_reason {
                Some(reason) => format!("held by {user}: {reason}"),
                None => format!("held by {user}"),
            },
            None => gates::reason(state, job)
                .or_else(|| explain::between_attempts(state, job))
                .unwrap_or_else(|| self.waiting(state, now, job)),
        };
        Some(match job.attempt().and_then(|attempt| Some((attempt.number, explain::ending(job, attempt)?))) {
            Some((number, ending)) => format!("{waiting}; attempt {number} ended: {ending}"),
            None => waiting,
        })
    }

    fn waiting(&mut self, state: &State, now: Time, job: &Job) -> String {
        let (books, forecast) = self.forecast(state, now);
        if forecast.starting.contains(&job.id) {
            return "about to start".into();
        }
        if let Some(claim) = &job.claim {
            let nodes = count(claim.nodes.len(), "node");
            return match claim.firm {
                true => format!("it has claimed {nodes}, and waits for the jobs there to stop"),
                false => format!("it has reserved {nodes}, and waits for the leases there to end"),
            };
        }
        let (timeline, seeker) = (&forecast.timeline, books.seeker(job, false));
        let key =
            (job.shape().clone(), job.spec.account.clone(), seeker.length, reserved_ahead(timeline, &seeker).count());
        let obstacle = forecast.reasons.entry(key).or_insert_with(|| obstacle(books, timeline, job.shape(), &seeker));
        let standing = books.has_budgets().then(|| in_words(state, now, job, &forecast.standings));
        [obstacle.clone()].into_iter().chain(standing).collect::<Vec<_>>().join("; ")
    }

    pub fn why(&mut self, state: &State, now: Time, job: &Job) -> Why {
        let stopped = job.attempt().and_then(|attempt| attempt.stopped.as_ref());
        let mut why = Why {
            reason: self.reason(state, now, job),
            promised_by: job.promised,
            preempted_by: stopped
                .filter(|stopped| stopped.outcome == Outcome::Preempted)
                .and_then(|stopped| stopped.successor),
            ..Why::default()
        };
        if job.state.is_finished() {
            return why;
        }
        let (books, forecast) = self.forecast(state, now);
        let path = job.spec.account.iter().flat_map(|account| lineage(account));
        why.standing = path
            .filter_map(|account| forecast.standings.get(state.config().place_of_budget(account)?).cloned())
            .collect();
        why.standing.reverse();
        why.blocking_jobs = gates::awaited(state, job);
        let (capacity, shape, timeline, seeker) =
            (&books.capacity, job.shape(), &forecast.timeline, books.seeker(job, false));
        if let Some(kept) = &job.kept {
            return Why { reserved_nodes: job.claim.as_ref().map_or(kept, |claim| &claim.nodes).to_vec(), ..why };
        }
        let Some(request) = Request::new(shape, capacity).ok().filter(|_| job.is_queued()) else { return why };
        let free: BTreeMap<_, _> =
            request.available(&timeline.present(&request, &seeker, is_not_reservation)).into_iter().collect();
        let units = request.terrain.units.iter().filter(|unit| !unit.nodes.is_empty());
        why.free_by_block =
            units.map(|unit| (unit.name.clone(), free.get(unit.name.as_str()).copied().unwrap_or(0))).collect();
        if forecast.starting.contains(&job.id) {
            return Why { starts_by: Some(now), ..why };
        }

        let mut blockers = BTreeSet::new();
        match forecast.reservations.get(&job.id) {
            _ if books.has_budgets() => {
                let prospect = books.prospect(job);
                why.starts_by = prospect.start;
                why.reserved_nodes = job.claim.as_ref().map(|claim| claim.nodes.to_vec()).unwrap_or_default();
                blockers = prospect.blockers;
            }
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
                            .filter_map(|w| w.owner.job()),
                    );
                }
                // It may fit nowhere else only because of nodes that it leaves to others.
                if let Some(nodes) = request.place(&timeline.present(&request, &seeker, is_not_reservation)) {
                    blockers.extend(
                        nodes
                            .iter()
                            .flat_map(|node| timeline.conflicts(*node, &seeker, now))
                            .filter_map(|w| w.owner.job()),
                    );
                }
            }
            None if request.fits(&Empty { capacity, repaired: false, but: &[] }) => {
                blockers.extend(reserved_ahead(timeline, &seeker))
            }
            None => {}
        }
        why.blocking_jobs = blockers.into_iter().collect();
        let asked = shape.ranked();
        let smaller = (1..asked.piece()).rev().filter(|size| asked.nodes.is_multiple_of(*size));
        why.would_start_with_segment = smaller.into_iter().find(|size| {
            let shape = Shape { segment: Some(*size), ..Shape::clone(&asked) }.with_spares(shape.spares);
            let spec = JobSpec { shape, ..JobSpec::clone(&job.spec) };
            rule_messages(state.config(), &spec, RuleAction::Reject).is_empty()
                && Request::new(&spec.shape, capacity)
                    .is_ok_and(|request| start_now(books, timeline, &request, &seeker).is_ok())
        });
        why
    }
}

fn is_not_reservation(owner: &Owner) -> bool {
    !matches!(owner, Owner::Reservation(_) | Owner::Promise(_))
}

fn reserved_ahead(timeline: &Timeline, seeker: &Seeker) -> impl Iterator<Item = JobId> {
    let ahead =
        timeline.windows.iter().filter(|window| matches!(window.owner, Owner::Reservation(rank) if rank < seeker.rank));
    ahead.filter_map(|window| window.owner.job())
}

/// The nodes, then every node of their units if the job keeps those to itself.
fn wanted<'a>(request: &Request<'a>, shape: &Shape, nodes: &'a [usize]) -> impl Iterator<Item = &'a usize> {
    let terrain = request.terrain;
    let units: BTreeSet<usize> =
        nodes.iter().filter_map(|node| terrain.unit_of[*node]).filter(|_| shape.exclusive).collect();
    nodes.iter().chain(units.into_iter().flat_map(|unit| &terrain.units[unit].all_nodes))
}

/// How the job stands under budgets.
fn in_words(state: &State, now: Time, job: &Job, standings: &[Standing]) -> String {
    if job.spec.lease(state.config()) == Some(Span::ZERO) {
        return "at lease 0 it takes only nodes that nobody else wants".into();
    }
    let own = job.spec.account.as_deref().and_then(|account| standings.get(state.config().place_of_budget(account)?));
    let Some((own, rank)) = own.and_then(|own| Some((own, own.rank?))) else {
        return "it charges no team, so it comes after all that do".into();
    };
    let teams = standings.iter().filter(|standing| standing.rank.is_some()).count();
    let cooling = match (cools_at(job, state) > Some(now), job.strikes.quick) {
        (false, _) => "",
        (true, 0) => "; it has just been preempted, and so preempts nobody yet",
        (true, _) => "; it has failed soon after its start, and so preempts nobody",
    };
    format!("{} is number {rank} of {} in line{cooling}", own.account, count(teams, "team"))
}

/// The first thing in the way, from the most lasting to the least.
fn obstacle(books: &Books, timeline: &Timeline, shape: &Shape, seeker: &Seeker) -> String {
    let capacity = &books.capacity;
    let request = match check_possible(shape, capacity).and_then(|()| Request::new(shape, capacity)) {
        Ok(request) => request,
        Err(reason) => return reason,
    };
    let has_budgets = books.has_budgets();
    let (need, emptied) = (request.describe(), Empty { capacity, repaired: false, but: &[] });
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
    match start_now(books, timeline, &request, seeker) {
        Ok(_) if has_budgets => return "about to start, unless a job that is ahead of it takes the free nodes".into(),
        Ok(_) => return format!("behind more than {} jobs, which is as far as the planner looks", DEPTH),
        Err(Some(domain)) => return format!("waiting for a free IMEX channel in {}", domain.0),
        Err(None) => {}
    }
    let windows = wanted(&request, shape, &nodes).flat_map(|node| timeline.conflicts(*node, seeker, timeline.now));
    let first = windows.min_by_key(|window| (!is_not_reservation(&window.owner), window.start));
    let shorter = |start: Time| match (start > timeline.now, seeker.has_limit()) {
        (true, _) if has_budgets => ", and this job's lease does not end before then",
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
        Some((Owner::Lane, _)) => "the free nodes are kept for debug jobs".into(),
        Some((Owner::Reservation(crate::timeline::Rank { job, .. }) | Owner::Promise(job), start)) => {
            format!("the free nodes are reserved for the start of job {job}{}", shorter(start))
        }
        None => format!("waiting for resources: needs {need}"),
    }
}
