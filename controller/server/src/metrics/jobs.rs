//! A running tally of the jobs. The queue may hold millions, so it follows what changes and walks them only once.

use std::collections::BTreeMap;
use std::sync::Arc;

use rackem_state::{Job, JobState, State, Time};

use super::Meters;
use super::sheet::{Sheet, seconds};

/// Up to 2 nodes, up to 31, and more.
pub const SIZES: [&str; 3] = ["small", "medium", "gang"];
const STAGES: [&str; 6] = ["queued", "held", "gated", "preparing", "running", "stopping"];

pub struct Jobs {
    seen: Arc<State>,
    by_stage: BTreeMap<&'static str, i64>,
    stalled: i64,
    /// The rest are of queued jobs. By size, the nodes that they ask for.
    nodes: BTreeMap<&'static str, i64>,
    /// How many of each size joined the queue at each time.
    since: BTreeMap<(&'static str, Time), i64>,
    /// How many need so many nodes together: a segment, or else the whole job.
    pieces: BTreeMap<u32, i64>,
}

fn size(job: &Job) -> &'static str {
    SIZES[[3, 32].partition_point(|least| *least <= job.spec.shape.nodes)]
}

fn stage(job: &Job) -> Option<&'static str> {
    Some(match job.state {
        JobState::Pending if job.is_queued() => "queued",
        JobState::Pending if job.held_by.is_some() => "held",
        JobState::Pending => "gated",
        JobState::Preparing => "preparing",
        JobState::Running => "running",
        JobState::Stopping => "stopping",
        JobState::Completed | JobState::Failed | JobState::Cancelled | JobState::TimedOut => return None,
    })
}

fn add<K: Ord + Copy>(counts: &mut BTreeMap<K, i64>, key: K, change: i64) {
    match counts.get(&key).unwrap_or(&0) + change {
        0 => counts.remove(&key),
        count => counts.insert(key, count),
    };
}

/// Counts what has happened to the job's attempts since it was `old`.
fn note_events(old: Option<&Job>, job: &Job, meters: &Meters) {
    let last_seen = old.and_then(Job::attempt);
    for attempt in job.attempts.iter().filter(|one| last_seen.is_none_or(|seen| one.number >= seen.number)) {
        let before = last_seen.filter(|seen| seen.number == attempt.number);
        if before.is_none() && attempt.number == 1 {
            meters.note_wait(size(job), attempt.allocated_at.since(job.eligible_at()));
        }
        if let Some(at) = attempt.committed_at.filter(|_| before.is_none_or(|seen| seen.committed_at.is_none())) {
            meters.launches.observe(seconds(at.since(attempt.allocated_at).0));
        }
        if let Some(stopped) = attempt.stopped.as_ref().filter(|_| before.is_none_or(|seen| seen.stopped.is_none())) {
            meters.note_stop(stopped.outcome);
        }
    }
}

impl Jobs {
    /// What happened before `state` was an earlier leader's to count.
    pub fn of(state: &Arc<State>) -> Jobs {
        let (by_stage, nodes, since, pieces) = Default::default();
        let mut jobs = Jobs { seen: state.clone(), by_stage, stalled: 0, nodes, since, pieces };
        state.jobs().for_each(|job| jobs.count(job, 1));
        jobs
    }

    pub fn follow(&mut self, state: &Arc<State>, meters: &Meters) {
        let seen = std::mem::replace(&mut self.seen, state.clone());
        meters.submitted.inc_by(state.last_job().0.saturating_sub(seen.last_job().0));
        for id in state.jobs_changed_since(&seen) {
            let old = seen.job(id).map(Arc::as_ref);
            old.inspect(|old| self.count(old, -1));
            if let Some(job) = state.job(id) {
                self.count(job, 1);
                note_events(old, job, meters);
            }
        }
    }

    /// In (`1`) or out (`-1`).
    fn count(&mut self, job: &Job, sign: i64) {
        let Some(stage) = stage(job) else { return };
        add(&mut self.by_stage, stage, sign);
        self.stalled += sign * i64::from(job.stall().is_some());
        if job.is_queued() {
            let shape = &job.spec.shape;
            let since = job.attempt().and_then(|attempt| attempt.ended_at).unwrap_or(job.eligible_at());
            add(&mut self.nodes, size(job), sign * i64::from(shape.nodes));
            add(&mut self.since, (size(job), since), sign);
            add(&mut self.pieces, shape.segment.unwrap_or(shape.nodes), sign);
        }
    }

    pub fn state(&self) -> &State {
        &self.seen
    }

    /// `None` if nothing is queued.
    pub fn smallest_piece(&self) -> Option<u32> {
        self.pieces.keys().next().copied()
    }

    pub fn write(&self, sheet: &mut Sheet, now: Time) {
        let of = |counts: &BTreeMap<&str, i64>, key| ([key], *counts.get(key).unwrap_or(&0) as f64);
        sheet.gauges("rackem_jobs", "Unfinished jobs", ["state"], STAGES.map(|stage| of(&self.by_stage, stage)));
        sheet.gauge("rackem_jobs_stalled", "Running jobs that are flagged as stalled", self.stalled as f64);
        sheet.gauges(
            "rackem_queue_nodes",
            "What queued jobs ask for",
            ["size"],
            SIZES.map(|size| of(&self.nodes, size)),
        );
        let longest = SIZES.map(|size| {
            let first = self.since.range((size, Time(0))..=(size, Time(u64::MAX))).next();
            ([size], first.map_or(0.0, |((_, since), _)| seconds(now.since(*since).0)))
        });
        sheet.gauges("rackem_queue_longest_wait_seconds", "Of the jobs that are queued now", ["size"], longest);
    }
}
