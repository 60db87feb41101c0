//! Words for how things stand with a job. For a queued one they come from the scheduler's forecast.

mod attempts;
mod gates;
mod slices;

pub use attempts::{after_start, ending, resizing};
use rackem_scheduler::{Forecast, Prospect, Reasons, Standing, standings};
use rackem_state::{Job, JobId, JobState, NodeName, Outcome, State, Time, lineage};
pub use slices::{slice_ending, slice_name};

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

/// Always `Some` for a pending job.
pub fn reason(state: &State, job: &Job, reasons: &mut Reasons) -> Option<String> {
    if job.state != JobState::Pending {
        return after_start(state, job);
    }
    let waiting = held(state, job)
        .or_else(|| gates::reason(state, job))
        .or_else(|| attempts::between_attempts(state, job, reasons.forecast()))
        .unwrap_or_else(|| reasons.of(job));
    Some(match job.attempt().and_then(|attempt| Some((attempt.number, ending(job, attempt)?))) {
        Some((number, ending)) => format!("{waiting}; attempt {number} ended: {ending}"),
        None => waiting,
    })
}

fn held(state: &State, job: &Job) -> Option<String> {
    let user = job.held_by.as_ref()?;
    Some(match (&job.hold_reason, state.adopted(job.id).next()) {
        (_, Some((id, _))) if user == rackem_state::RESTORE => {
            format!("held by {user}: attempt {} began after the backup, and is running", id.number)
        }
        _ if user == rackem_state::RESTORE => {
            format!("held by {user}: it may have run or been cancelled since the backup")
        }
        (Some(reason), _) => format!("held by {user}: {reason}"),
        (None, _) => format!("held by {user}"),
    })
}

pub fn why(state: &State, now: Time, job: &Job, forecast: &Forecast) -> Why {
    let stopped = job.attempt().and_then(|attempt| attempt.stopped.as_ref());
    let preempted = stopped.filter(|stopped| stopped.outcome == Outcome::Preempted);
    let mut why = Why {
        reason: reason(state, job, &mut forecast.reasons()),
        promised_by: job.promised.or_else(|| forecast.state().job(job.id)?.promised),
        preempted_by: preempted.and_then(|stopped| stopped.successor),
        ..Why::default()
    };
    if job.state.is_finished() {
        return why;
    }
    // The scheduler ranks the teams only while jobs wait.
    let all = if job.is_queued() { forecast.standings() } else { standings(state, now) };
    let path = Vec::from_iter(job.spec.account.iter().flat_map(|account| lineage(account)));
    why.standing = all.into_iter().filter(|standing| path.contains(&standing.account.as_str())).collect();
    why.blocking_jobs = gates::awaited(state, job);
    if job.is_queued() || job.kept.is_some() {
        Prospect { starts_by: why.starts_by, reserved_nodes: why.reserved_nodes } = forecast.prospect(job);
    }
    if job.is_queued() && job.kept.is_none() && !forecast.is_set_aside(job.id) && forecast.cap_on(job).is_none() {
        why.free_by_block = forecast.free_by_block(job);
        if forecast.state().job(job.id).is_some_and(|seen| seen.is_queued()) {
            why.blocking_jobs = forecast.blocking_jobs(job);
            why.would_start_with_segment = forecast.would_start_with_segment(job);
        }
    }
    why
}
