//! What running jobs use, as their nodes last said. It lives in the leader's memory, beside the planner and the log.
//!
//! Nodes send totals, so a new leader knows all again after one heartbeat. Only the charts begin anew.

mod history;
pub mod totals;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use rackem_proto::SAMPLED_STEPS;
use rackem_proto::api::{CurrentUsage, Usage, UsagePoint};
use rackem_proto::node as pb;
use rackem_state::{AttemptId, Job, JobId, JobState, LaunchNumber, NodeName, Span, State, Time, limits};

use self::history::History;
use crate::controller::Controller;
use crate::leader::Office;

/// Between the points of a young job's charts.
const INTERVAL: Duration = Duration::from_secs(2);
/// An older sample says nothing about the present.
const STALE: Span = Span::secs(10);
/// How many jobs that no longer run keep their charts.
const RESTING_HISTORIES: usize = 1_000;

/// One launch of an attempt on one node.
pub type Seat = (NodeName, LaunchNumber);
/// A copy costs a pointer, so no reader of a large job holds up the heartbeats.
type Seats = imbl::OrdMap<Seat, Arc<Heard>>;

struct Heard {
    at: Time,
    usage: Usage,
    now: Option<CurrentUsage>,
    steps: pb::StepUsages,
}

impl Heard {
    fn current(&self, now: Time) -> Option<CurrentUsage> {
        self.now.filter(|_| now.since(self.at) <= STALE)
    }
}

/// What is known of a job's live attempt beyond the state.
#[derive(Default)]
pub struct Live {
    /// Those that the attempt holds.
    pub seats: BTreeMap<Seat, LiveSeat>,
    pub steps: pb::StepUsages,
}

pub struct LiveSeat {
    pub usage: Usage,
    pub now: Option<CurrentUsage>,
}

#[derive(Default)]
pub struct Samples {
    attempts: Mutex<BTreeMap<AttemptId, Seats>>,
    histories: Mutex<BTreeMap<JobId, History>>,
}

fn lock<T>(table: &Mutex<T>) -> MutexGuard<'_, T> {
    table.lock().expect("a panic stops the process")
}

fn is_held(state: &State, id: AttemptId, (node, launch): &Seat) -> bool {
    state.node(node).is_some_and(|node| node.hold(id.launch(*launch)).is_some())
}

/// Each step over all of its nodes.
fn steps_of(seats: &Seats) -> pb::StepUsages {
    let mut steps = BTreeMap::<(&String, u32), Usage>::new();
    for part in seats.values().flat_map(|heard| &heard.steps.steps) {
        let all = steps.entry((&part.role, part.step)).or_default();
        *all = *all + part.usage.unwrap_or_default();
    }
    let steps =
        steps.into_iter().map(|((role, step), usage)| pb::StepUsage { step, role: role.clone(), usage: Some(usage) });
    pb::StepUsages { script: seats.values().find_map(|heard| heard.steps.script), steps: steps.collect() }
}

impl Samples {
    /// A node speaks only for the launches that it holds. The test jobs of group checks are left out.
    pub fn hear(&self, state: &State, node: &NodeName, at: Time, launches: Vec<pb::LaunchUsage>) {
        for (id, sample) in launches.into_iter().filter_map(|launch| launch.id.zip(launch.sample)) {
            let attempt = AttemptId { job: JobId(id.job), number: id.attempt };
            let seat = (node.clone(), LaunchNumber(id.launch));
            if attempt.job.is_test() || !is_held(state, attempt, &seat) {
                continue;
            }
            let pb::StepUsages { script, steps } = sample.steps.unwrap_or_default();
            let steps = steps.iter().filter(|step| step.role.len() <= limits::ROLE_NAME_BYTES).take(SAMPLED_STEPS);
            let steps = pb::StepUsages { script, steps: steps.cloned().collect() };
            let heard = Heard { at, usage: sample.usage.unwrap_or_default(), now: sample.now, steps };
            lock(&self.attempts).entry(attempt).or_default().insert(seat, Arc::new(heard));
        }
    }

    fn seats(&self, id: AttemptId) -> Option<Seats> {
        lock(&self.attempts).get(&id).cloned()
    }

    fn forget(&self, id: AttemptId, seat: &Seat) {
        let mut attempts = lock(&self.attempts);
        let Some(seats) = attempts.get_mut(&id) else { return };
        seats.remove(seat);
        if seats.is_empty() {
            attempts.remove(&id);
        }
    }

    fn live(&self, state: &State, id: AttemptId, now: Time) -> Live {
        let Some(seats) = self.seats(id) else { return Live::default() };
        let held = seats.iter().filter(|(seat, _)| is_held(state, id, seat));
        let held = held.map(|(seat, heard)| (seat.clone(), LiveSeat { usage: heard.usage, now: heard.current(now) }));
        Live { seats: held.collect(), steps: steps_of(&seats) }
    }

    pub fn history(&self, job: JobId) -> Vec<UsagePoint> {
        lock(&self.histories).get(&job).map(History::points).unwrap_or_default()
    }

    /// Adds a point to each running job's charts, and forgets the launches that have ended.
    fn tick(&self, state: &State, now: Time) {
        let ids = Vec::from_iter(lock(&self.attempts).keys().copied());
        for id in ids {
            let (job, seats) = (state.live_job(id), self.seats(id).unwrap_or_default());
            // The steps of a stopping attempt are added up again at each of its releases. A sample that is newer than
            // `now` may be of a hold that this state does not have yet.
            if job.is_none_or(|job| job.state != JobState::Stopping) {
                let ended = seats.iter().filter(|(seat, heard)| heard.at < now && !is_held(state, id, seat));
                ended.for_each(|(seat, _)| self.forget(id, seat));
            }
            let current = CurrentUsage::of_all(seats.values().filter_map(|heard| heard.current(now)));
            if let Some(current) = current.filter(|_| job.is_some()) {
                lock(&self.histories).entry(id.job).or_default().push(now, current);
            }
        }
        let mut histories = lock(&self.histories);
        let rests = |id: JobId| state.job(id).is_none_or(|job| !job.state.has_nodes());
        let resting = histories.iter().filter(|(id, _)| rests(**id));
        let mut resting = Vec::from_iter(resting.map(|(id, history)| (history.last_at(), *id)));
        resting.sort_unstable();
        for (_, id) in resting.into_iter().rev().skip(RESTING_HISTORIES) {
            histories.remove(&id);
        }
    }
}

/// Nothing, unless the job has nodes and this controller leads.
pub fn live(controller: &Controller, state: &State, job: &Job) -> Live {
    let of_attempt = |(id, _)| controller.office().ok().map(|office| office.usage.live(state, id, office.clock.now()));
    job.live_attempt().and_then(of_attempt).unwrap_or_default()
}

pub async fn follow(controller: Arc<Controller>, office: Arc<Office>) {
    loop {
        tokio::time::sleep(INTERVAL).await;
        let (controller, office) = (controller.clone(), office.clone());
        let tick = move || {
            let now = office.clock.now();
            office.usage.tick(&controller.state(), now);
        };
        let _ = tokio::task::spawn_blocking(tick).await;
    }
}

#[cfg(test)]
pub(crate) mod tests;
