//! The record of a period, from the state and the history.

use std::time::{Duration, Instant};

use rackem_accounting as accounting;
use rackem_accounting::{Record, Repair, Run, Split, Team};
use rackem_state::{Attempt, AttemptSplit, Job, JobId, JobSpec, JobState, NodeName, Outcome, Span, State, Time};
use tonic::Status;

use rackem_store::Rows;

use super::sizes;
use super::trays::Trays;

/// Bounds the memory of one report.
const MAX_JOBS: usize = 3_000_000;
/// Under the 8 s after which our client sends the call again.
const PATIENCE: Duration = Duration::from_secs(5);

/// Has the jobs that were in the system at some time in the period, as they are `now`. `visit` sees each of them, and
/// some others.
pub fn of(
    state: &State,
    rows: &Rows,
    since: Time,
    until: Time,
    now: Time,
    mut visit: impl FnMut(&Job),
) -> Result<Record, Status> {
    let deadline = Instant::now() + PATIENCE;
    let check = |jobs: usize| match jobs < MAX_JOBS && Instant::now() < deadline {
        true => Ok(()),
        false => Err(Status::out_of_range("the period has too many jobs for one report; ask for a shorter one")),
    };
    let site = Site::new(state, since, now);
    let mut jobs = Vec::new();
    // Ids are in the order of submission.
    for job in state.jobs().take_while(|job| job.submitted_at <= until) {
        check(jobs.len())?;
        visit(job);
        jobs.extend(site.job(job).filter(|job| job.left.is_none_or(|left| left >= since)));
    }
    let mut older: Vec<JobId> = Vec::new();
    for id in rows.ended_since(since).filter(|id| *id <= state.last_job() && state.job(*id).is_none()) {
        check(0)?;
        older.push(id);
    }
    older.sort_unstable();
    older.dedup();
    for job in older.into_iter().filter_map(|id| rows.job(id)).take_while(|job| job.submitted_at <= until) {
        check(jobs.len())?;
        visit(&job);
        jobs.extend(site.job(&job));
    }

    jobs.retain(|job| job.submitted <= until);

    let past = state.past_repairs().map(|repair| Repair { from: repair.from, needed_person: repair.needed_person });
    let present = state.nodes().filter_map(|node| node.repair.as_ref());
    let repairs = past.chain(present.map(|repair| Repair { from: repair.since, needed_person: repair.needed_person }));
    Ok(Record {
        end: now,
        block_size: state.blocks().map(|(_, nodes)| nodes.len() as u32).max().unwrap_or(1),
        nodes: site.trays.nodes,
        outages: site.trays.outages,
        repairs: repairs.collect(),
        teams: Team::all_of(state.config()),
        caps: state.has_caps().then(|| state.config().clone()),
        jobs,
    })
}

/// `None` for an attempt that reported no step.
fn in_order(attempt: &Attempt, AttemptSplit { time, .. }: &AttemptSplit) -> Option<Split> {
    let training = attempt.training.as_ref()?;
    let before_work = training.began_at.since(attempt.allocated_at);
    let (mut working, mut redone) = (time.productive, time.redone());
    for setback in &training.setbacks {
        working = Span(working.0.saturating_add(setback.total().0));
        redone = Span(redone.0.saturating_sub(setback.redone.0));
    }
    let recovering = Span(time.total().0.saturating_sub(before_work.0 + working.0 + redone.0));
    Some(Split::InOrder { before_work, working, redone, recovering })
}

struct Site<'a> {
    state: &'a State,
    now: Time,
    trays: Trays<'a>,
    /// What a job that has not run, and asks for all of each node's GPUs, is taken to ask for.
    most_gpus: u32,
}

impl Site<'_> {
    fn new(state: &State, since: Time, now: Time) -> Site<'_> {
        let most_gpus = state.nodes().map(|node| node.inventory.gpus.len() as u32).max().unwrap_or(0);
        Site { state, now, trays: Trays::of(state, since, now), most_gpus }
    }

    /// A held or gated job asks for nothing. The time of a hold is not kept, so it counts from when the job last ran.
    fn job(&self, job: &Job) -> Option<accounting::Job> {
        let (shape, last) = (&job.spec.shape, job.attempt());
        let is_held = job.is_gated() || (job.state == JobState::Pending && job.held_by.is_some());
        if last.is_none() && job.ended.is_some_and(|ended| job.ungated_at == Some(ended.at)) {
            return None;
        }
        let asked = || shape.gpus(self.most_gpus);
        let mut runs = Vec::from_iter(job.attempts.iter().map(|attempt| self.run(&job.spec, attempt)));
        let splits = job.attempt_splits(self.now).unwrap_or_default();
        for ((run, attempt), split) in runs.iter_mut().zip(&job.attempts).zip(&splits) {
            run.split = in_order(attempt, split);
        }
        Some(accounting::Job {
            id: job.id.0,
            account: job.spec.account.clone().unwrap_or_default(),
            user: job.user.clone(),
            nodes: shape.nodes,
            gpus: last.map_or_else(asked, |attempt| sizes::least_gpus(shape, attempt)) as u32,
            segment: shape.segment,
            lease: last.map_or_else(|| job.spec.lease(self.state.config()), |attempt| attempt.lease),
            submitted: job.eligible_at(),
            left: if is_held { last?.ended_at } else { job.ended.map(|ended| ended.at) },
            runs,
            promised: job.promised.filter(|_| job.is_queued()),
            closures: self.state.closures_for(job, self.now),
        })
    }

    fn run(&self, spec: &JobSpec, attempt: &Attempt) -> Run {
        let end = attempt.ended_at.unwrap_or(self.now);
        let outcome = attempt.stopped.as_ref().map_or(accounting::Outcome::Running, |stopped| match stopped.outcome {
            Outcome::Completed => accounting::Outcome::Completed,
            Outcome::Failed | Outcome::Stalled => accounting::Outcome::Failed,
            Outcome::Cancelled => accounting::Outcome::Cancelled,
            Outcome::TimedOut => accounting::Outcome::TimedOut,
            Outcome::NodeFailed | Outcome::Aborted => accounting::Outcome::NodeFailed,
            Outcome::Requeued => accounting::Outcome::Requeued,
            // To grow, it gave way to nobody.
            Outcome::Preempted if stopped.grows => accounting::Outcome::Requeued,
            Outcome::Preempted => accounting::Outcome::Preempted,
        });
        let place = |node: &NodeName| self.trays.place(node, attempt.allocated_at);
        Run {
            attempt: attempt.number,
            start: attempt.allocated_at,
            stop: attempt.stopped.as_ref().map_or(end, |stopped| stopped.at),
            end,
            outcome,
            cause: attempt.loss_cause(),
            setbacks: attempt.training.as_ref().map(|training| training.setbacks.clone()).unwrap_or_default(),
            promised: attempt.promised,
            nodes: sizes::held(&spec.shape, attempt).filter_map(|member| place(&member.node)).collect(),
            sizes: sizes::of(spec, attempt, place),
            ..Run::default()
        }
    }
}
