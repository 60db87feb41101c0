//! Reading, watching and controlling jobs.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use prost::Message;
use rackem_proto::api as pb;
use rackem_scheduler::{Prospect, Reasons};
use rackem_state::command::{Action, ControlJob, JobAction};
use rackem_state::{Job, JobId, JobState, NodeName, State, Time};
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::{Answers, Context, bad_page_token, budgets, gates, off_thread, page_size, steps, views};
use crate::controller::Reading;

const PAGE_JOBS: usize = 1_000;
/// Under the 4 MiB that gRPC clients take by default.
const PAGE_BYTES: usize = 2 << 20;
/// A filter that matches nothing still returns in bounded time.
const PAGE_SCAN: usize = 20_000;
/// Why a job waits can change with any log entry, so a watcher is told at most this often.
const REASON_INTERVAL: Duration = Duration::from_secs(1);
/// With no budgets a reservation is not logged, so a job's start can move with no entry at all.
const FORECAST_INTERVAL: Duration = Duration::from_secs(10);

/// With what only the nodes' reports and the clock tell.
fn reported(context: &Context, state: &State, job: &Arc<Job>) -> pb::Job {
    let office = job.spec.has_worlds().then(|| context.controller.office().ok()).flatten();
    let completed_roles = office.map(|office| office.links.completed_roles(job)).unwrap_or_default();
    let goodput = Some(views::goodput::goodput(job, context.controller.now(), context.reader(job)));
    let mut view = pb::Job { completed_roles, goodput, ..views::job(&state.in_full(job), None, context.reader(job)) };
    views::usage::fill_job(&mut view, job, &crate::usage::live(&context.controller, state, job));
    view
}

/// Only a pending job needs the scheduler's word.
async fn view(context: &Context, state: &Arc<State>, job: &Arc<Job>) -> Result<pb::Job, Status> {
    let reader = context.reader(job);
    let view = reported(context, state, job);
    if job.state != JobState::Pending {
        return Ok(pb::Job { reason: rackem_lifecycle::after_start(state, &views::readable(job, reader)), ..view });
    }
    let (forecast, state, job) = (context.controller.forecast(state).await?, state.clone(), job.clone());
    off_thread(move || explained(view, &state, &views::readable(&job, reader), &mut forecast.reasons())).await
}

fn explained(view: pb::Job, state: &State, job: &Job, reasons: &mut Reasons) -> pb::Job {
    let Prospect { starts_by, reserved_nodes } =
        if job.is_queued() { reasons.forecast().prospect(job) } else { Prospect::default() };
    let gate = reasons.forecast().cap_on(job).map_or(view.gate, |cap| gate_of(cap).into());
    pb::Job {
        gate,
        reason: rackem_lifecycle::reason(state, job, reasons),
        starts_by: starts_by.map(views::timestamp),
        reserved_nodes: hostlist_of(&reserved_nodes),
        ..view
    }
}

fn gate_of(cap: rackem_state::Cap) -> pb::Gate {
    use rackem_state::{Cap, CapScope, GpuCap};
    match cap {
        Cap::ClosedPartition(_) => pb::Gate::PartitionClosed,
        Cap::Gpus(GpuCap { scope: CapScope::User(_), .. }) => pb::Gate::UserGpuLimit,
        Cap::Gpus(GpuCap { scope: CapScope::Budget(_), .. }) => pb::Gate::BudgetGpuLimit,
    }
}

fn hostlist_of(nodes: &[NodeName]) -> Option<String> {
    (!nodes.is_empty()).then(|| rackem_topology::hostlist::compress(nodes))
}

pub async fn control(context: Context, request: pb::ControlJobRequest) -> Result<pb::ControlJobResponse, Status> {
    let action = match request.action() {
        pb::JobAction::Cancel => JobAction::Cancel,
        pb::JobAction::Hold => JobAction::Hold,
        pb::JobAction::Release => JobAction::Release,
        pb::JobAction::Requeue => JobAction::Requeue,
        pb::JobAction::RequeueHeld => JobAction::RequeueHeld,
        pb::JobAction::Unspecified => return Err(Status::invalid_argument("the action is missing or unknown")),
    };
    if action == JobAction::RequeueHeld {
        context.refuse_pass()?;
    }
    let key = context.key(&request.request_id, "ControlJob", &request)?;

    let control = ControlJob { job: JobId(request.job_id), action };
    context.require_reach(request.job_id, request.whole_array)?;
    let decide = |state: &State| match request.whole_array && state.tasks(control.job).next().is_some() {
        true => Ok(Action::ControlArray(control)),
        false => Ok(Action::ControlJob(control)),
    };
    context.controller.call(context.caller.clone(), key, decide).await?;
    tracing::info!(job = request.job_id, user = context.caller.user, ?action, "job changed");
    Ok(pb::ControlJobResponse {})
}

/// A stale copy cannot say that there is no such job.
fn unseen(status: Status, stale: bool, id: u64) -> Status {
    match stale {
        true => Status::unavailable(format!("there is no quorum, and this controller has not seen job {id}")),
        false => status,
    }
}

pub(super) async fn read_job(context: &Context, id: u64) -> Result<(Reading, Arc<Job>), Status> {
    let reading = context.read().await?;
    let job = context.controller.job(&reading.state, JobId(id)).map_err(|status| unseen(status, reading.stale, id))?;
    Ok((reading, job))
}

pub async fn get(context: Context, request: pb::GetJobRequest) -> Result<pb::GetJobResponse, Status> {
    let (Reading { state, stale }, job) = read_job(&context, request.job_id).await?;
    let _present = steps::wait_for_session(&context, &job);
    Ok(pb::GetJobResponse { job: Some(view(&context, &state, &job).await?), stale })
}

pub async fn script(context: Context, request: pb::GetScriptRequest) -> Result<pb::GetScriptResponse, Status> {
    context.require_scope(request.job_id)?;
    let (Reading { state, .. }, job) = read_job(&context, request.job_id).await?;
    let (name, step) = (job.label(), &job.spec.first_step);
    if !context.owns(&job) {
        return Err(Status::permission_denied(format!("job {name} belongs to {}", job.user)));
    }
    let stored = context.controller.rows.blob(&step.environment).filter(|_| state.uses_blob(&step.environment));
    match stored.and_then(|bytes| pb::Environment::decode(bytes).ok()).map(|environment| environment.script) {
        Some(script) if !script.is_empty() => Ok(pb::GetScriptResponse { script }),
        Some(_) => Err(Status::failed_precondition(format!("job {name} has no script"))),
        None => Err(Status::failed_precondition(format!("job {name} finished too long ago to have its script"))),
    }
}

pub async fn why(context: Context, request: pb::GetWhyRequest) -> Result<pb::GetWhyResponse, Status> {
    let (Reading { state, stale }, job) = read_job(&context, request.job_id).await?;
    let (forecast, reader) = (context.controller.forecast(&state).await?, context.reader(&job));
    let (seen, asked, now) = (state.clone(), job.clone(), context.controller.now());
    let why =
        off_thread(move || rackem_lifecycle::why(&seen, now, &views::readable(&asked, reader), &forecast)).await?;
    Ok(pb::GetWhyResponse {
        state: views::job_state(job.state).into(),
        reason: why.reason,
        blocking_jobs: why.blocking_jobs.iter().map(|id| id.0).collect(),
        starts_by: why.starts_by.map(views::timestamp),
        reserved_nodes: hostlist_of(&why.reserved_nodes),
        would_start_with_segment: why.would_start_with_segment,
        free_by_block: why
            .free_by_block
            .into_iter()
            .map(|(block, free)| pb::FreeNodes { block, free: free as u32 })
            .collect(),
        standing: why.standing.iter().map(|one| budgets::view(state.config(), one)).collect(),
        promised_by: why.promised_by.map(views::timestamp),
        preempted_by: why.preempted_by.map(|id| id.0),
        stalled_since: job.stall().map(|stall| views::timestamp(stall.since)),
        stale,
    })
}

pub async fn list(context: Context, request: pb::ListJobsRequest) -> Result<pb::ListJobsResponse, Status> {
    let after =
        JobId(if request.page_token.is_empty() { 0 } else { request.page_token.parse().map_err(bad_page_token)? });
    let Reading { state, stale } = context.read().await?;
    let (after, last) = match request.array.map(JobId) {
        Some(id) => {
            let array = gates::array(&state, id, &|id| context.controller.job(&state, id));
            let count = array.map_err(|status| unseen(status, stale, id.0))?.map_or(1, |array| array.count);
            (after.max(JobId(id.0 - 1)), JobId(id.0 + u64::from(count) - 1))
        }
        None => (after, state.last_job()),
    };
    let ended_after = request.ended_after.map(views::time);
    let forecast = context.controller.forecast(&state).await?;
    let page = move || {
        let mut recent = state.jobs_after(after).take_while(|job| job.id <= last).cloned().peekable();
        let start = || after.max(history_start(&context, ended_after, last));
        let history = request.all.then(|| context.controller.rows.jobs_after(start())).into_iter().flatten();
        let older = history.take_while(|job| job.id <= last).filter(|job| state.job(job.id).is_none());
        let mut older = older.map(Arc::new).peekable();
        let merged = std::iter::from_fn(|| {
            older.next_if(|old| recent.peek().is_none_or(|new| old.id < new.id)).or_else(|| recent.next())
        });

        let (mut chosen, mut bytes, mut next_page_token) = (Vec::new(), 0, String::new());
        let mut reasons = forecast.reasons();
        for (scanned, job) in (1..).zip(merged) {
            let id = job.id;
            let is_shown = job.ended.is_none_or(|ended| request.all && Some(ended.at) >= ended_after);
            if is_shown && (request.user.is_empty() || request.user == job.user) {
                let reader = context.reader(&job);
                let view = reported(&context, &state, &job);
                let mut view = explained(view, &state, &views::readable(&job, reader), &mut reasons);
                if request.steps {
                    view.steps = views::steps(&job);
                }
                bytes += view.encoded_len();
                chosen.push(view);
            }
            if chosen.len() >= page_size(request.page_size, PAGE_JOBS) || bytes >= PAGE_BYTES || scanned >= PAGE_SCAN {
                next_page_token = id.to_string();
                break;
            }
        }
        pb::ListJobsResponse { jobs: chosen, next_page_token, stale }
    };
    off_thread(page).await
}

/// An id up to which no job has finished since this time. It spares a listing of the last day a scan of every month.
fn history_start(context: &Context, since: Option<Time>, last: JobId) -> JobId {
    let Some(since) = since else { return JobId(0) };
    let ids = Vec::from_iter(context.controller.rows.ended_since(since).take(PAGE_SCAN));
    if ids.len() == PAGE_SCAN { JobId(0) } else { ids.into_iter().min().map_or(last, |first| JobId(first.0 - 1)) }
}

pub async fn watch(context: Context, request: pb::WatchJobRequest) -> Result<Answers<pb::WatchJobResponse>, Status> {
    let id = JobId(request.job_id);
    let office = context.controller.office()?;
    let job = context.controller.job(&*context.controller.confirmed().await?, id)?;
    let present = steps::wait_for_session(&context, &job);
    let (updates, stream) = mpsc::channel(1);
    tokio::spawn(async move {
        let _present = present;
        let result = tokio::select! {
            result = send_changes(&context, id, &updates) => result,
            () = office.closed.cancelled() => Err(Status::unavailable("the leader changed")),
            () = updates.closed() => Ok(()),
        };
        if let Err(status) = result {
            let _ = updates.send(Err(status)).await;
        }
    });
    Ok(ReceiverStream::new(stream).boxed())
}

async fn send_changes(
    context: &Context,
    id: JobId,
    updates: &mpsc::Sender<Result<pb::WatchJobResponse, Status>>,
) -> Result<(), Status> {
    let mut states = context.controller.states.clone();
    let mut sent = None;
    loop {
        let state = states.borrow_and_update().clone();
        let job = context.controller.job(&state, id)?;
        let now = view(context, &state, &job).await?;
        // These change with the clock, with each step and with each sample, which is no news of the job.
        let mut news = pb::Job { goodput: None, usage: None, script_usage: None, ..now.clone() };
        news.attempts.iter_mut().for_each(|attempt| attempt.usage = None);
        let index = state.index();
        drop(state);
        if sent.as_ref() != Some(&news) {
            sent = Some(news);
            let _ = updates.send(Ok(pb::WatchJobResponse { job: Some(now) })).await;
        }
        if job.state.is_finished() {
            return Ok(());
        }
        let differs = |state: &Arc<State>| state.job(id).is_none_or(|now| !Arc::ptr_eq(now, &job));
        let quiet_until = Instant::now() + REASON_INTERVAL;
        let has_reason = matches!(job.state, JobState::Pending | JobState::Stopping);
        let _ = tokio::time::timeout_at(quiet_until, states.wait_for(differs)).await.map(drop);
        tokio::select! {
            _ = states.wait_for(|state| differs(state) || (has_reason && state.index() != index)) => {}
            () = tokio::time::sleep(FORECAST_INTERVAL), if job.is_queued() => {}
        }
    }
}
