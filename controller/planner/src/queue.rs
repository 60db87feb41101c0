//! Starts jobs in order of priority, then age, with backfill.
//!
//! The first jobs that cannot start get reservations on exact nodes, from the time limits of those
//! that run. A later job starts only if it delays none of them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use rackem_state::command::Allocate;
use rackem_state::{ChannelId, Command, Domain, Job, JobId, Member, Shape, Span, State, Time};

use crate::Capacity;
use crate::placement::Request;
use crate::timeline::{Reservation, Seeker, Timeline};

pub(crate) const RESERVATIONS: usize = 16;
/// How far down the queue one pass looks.
pub(crate) const DEPTH: usize = 50_000;
/// Searches for a reservation that may come to nothing in one pass, such as for jobs that wait on a repair.
const FUTILE_SEARCHES: usize = 64;
/// Bound one log entry, and the time until the planner next listens.
const NODES_PER_PLAN: usize = 4_096;
const JOBS_PER_PLAN: usize = 512;

/// What one pass over the queue decides.
#[derive(Debug)]
pub(crate) struct Schedule {
    pub starts: Vec<Allocate>,
    pub reservations: BTreeMap<JobId, Reservation>,
    pub timeline: Timeline,
}

/// Jobs with the same key fare alike, but for their length.
type Kind<'a> = (&'a Shape, Option<&'a str>);

fn kind(job: &Job) -> Kind<'_> {
    (&job.spec.shape, job.spec.account.as_deref())
}

struct Pass<'a> {
    schedule: Schedule,
    /// Blocked, and not yet given a reservation. That work is put off until some later job could start.
    blocked: VecDeque<&'a Job>,
    unreservable: BTreeSet<Kind<'a>>,
}

/// With `thorough`, reservations are made even if no start depends on them. `capacity` ends at the state after the starts.
pub(crate) fn schedule(before: &State, capacity: &mut Capacity, now: Time, thorough: bool) -> Schedule {
    let mut state = before.clone();
    let timeline = Timeline::new(capacity.follow(&state), now);
    let schedule = Schedule { starts: Vec::new(), reservations: BTreeMap::new(), timeline };
    let mut pass = Pass { schedule, blocked: VecDeque::new(), unreservable: BTreeSet::new() };
    // A pass only takes nodes away, so what has failed once fails again, and so does anything longer.
    let mut failed = BTreeMap::<Kind, Span>::new();
    let mut nodes_given = 0;
    for job in before.queue().take(DEPTH) {
        let is_full = pass.schedule.starts.len() >= JOBS_PER_PLAN || nodes_given >= NODES_PER_PLAN;
        if is_full || (capacity.open.is_empty() && !thorough) {
            break;
        }
        let length = Seeker::of(job, before).length;
        let hopeless = failed.get(&kind(job)).is_some_and(|shortest| *shortest <= length);
        let members = if hopeless { Err(length) } else { pass.try_start(job, capacity) };
        match members {
            Err(shortest) => {
                failed.entry(kind(job)).and_modify(|known| *known = shortest.min(*known)).or_insert(shortest);
                pass.blocked.push_back(job);
            }
            Ok(members) => {
                let allocate = Allocate { attempt: job.next_attempt(), members: Arc::new(members) };
                // The real `apply` charges each start, so the next job meets exactly what it will meet in the log.
                if state
                    .apply(state.index(), now, [Command::Allocate(allocate.clone())])
                    .results
                    .iter()
                    .all(Result::is_ok)
                {
                    nodes_given += allocate.members.len();
                    pass.schedule.starts.push(allocate);
                    capacity.follow(&state);
                    if job.spec.shape.exclusive {
                        pass.schedule.timeline.fence(capacity, job.id);
                    }
                }
            }
        }
    }
    if thorough {
        pass.reserve(capacity);
    }
    pass.schedule
}

impl Pass<'_> {
    /// Fails with the shortest length at which a job of this kind is known to fail.
    fn try_start(&mut self, job: &Job, capacity: &Capacity) -> Result<Vec<Member>, Span> {
        let request = Request::new(&job.spec.shape, capacity).map_err(|_| Span::ZERO)?;
        let seeker = Seeker::of(job, capacity.state());
        if !request.fits(&self.schedule.timeline.present(&request, &seeker, |_| false)) {
            return Err(Span::ZERO);
        }
        self.reserve(capacity);
        start_now(&self.schedule.timeline, &request, &seeker).map_err(|_| seeker.length)
    }

    fn reserve(&mut self, capacity: &Capacity) {
        while self.schedule.reservations.len() < RESERVATIONS
            && self.unreservable.len() < FUTILE_SEARCHES
            && let Some(job) = self.blocked.pop_front()
        {
            if self.unreservable.contains(&kind(job)) {
                continue;
            }
            match Request::new(&job.spec.shape, capacity)
                .ok()
                .and_then(|request| self.schedule.timeline.reserve(&request, job))
            {
                Some(reservation) => drop(self.schedule.reservations.insert(job.id, reservation)),
                None => drop(self.unreservable.insert(kind(job))),
            }
        }
    }
}

/// The gang, if it can start now and delay nobody. The error names a domain whose lack of channels was in the way.
pub(crate) fn start_now(
    timeline: &Timeline,
    request: &Request,
    seeker: &Seeker,
) -> Result<Vec<Member>, Option<Domain>> {
    let (mut present, mut short) = (timeline.present(request, seeker, |_| true), None);
    loop {
        let nodes = request.place(&present).ok_or_else(|| short.clone())?;
        let domain = match equip(request, &nodes) {
            Ok(members) => return Ok(members),
            Err(domain) => domain,
        };
        let spots = &request.capacity.spots;
        present.shunned.extend(request.capacity.open.iter().filter(|node| spots[**node].node.domain() == domain));
        short = Some(domain);
    }
}

/// Chooses the GPUs on these nodes, and their channels. Fails with a domain that has too few free.
fn equip(request: &Request, nodes: &[usize]) -> Result<Vec<Member>, Domain> {
    let (shape, state) = (request.shape, request.capacity.state());
    let spots = || nodes.iter().map(|node| &request.capacity.spots[*node]).enumerate();
    let sharer = |rank: usize| if shape.channel_per_segment { shape.segment_of(rank) } else { 0 };
    let mut wanted = BTreeMap::<Domain, (u32, BTreeSet<u32>)>::new();
    for (rank, spot) in spots() {
        let (limit, sharers) = wanted.entry(spot.node.domain()).or_insert((u32::MAX, BTreeSet::new()));
        *limit = spot.node.inventory.imex_channels.min(*limit);
        sharers.insert(sharer(rank));
    }
    let mut channels = BTreeMap::<(Domain, u32), ChannelId>::new();
    for (domain, (limit, sharers)) in wanted {
        let mut free = state.free_channels(&domain, limit);
        for sharer in sharers {
            channels.insert((domain.clone(), sharer), free.next().ok_or_else(|| domain.clone())?);
        }
    }
    let members = spots().filter_map(|(rank, spot)| {
        Some(Member {
            node: spot.node.name.clone(),
            block: state.block_in(shape.partition.as_deref(), &spot.node),
            segment: shape.segment_of(rank),
            resources: spot.free.take(&shape.ask.on(&spot.total))?,
            channel: *channels.get(&(spot.node.domain(), sharer(rank)))?,
            isolated: spot.node.inventory.isolated,
        })
    });
    Ok(members.collect())
}
