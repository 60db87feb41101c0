//! The queue, the history and one job, for the page.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use rackem_proto::api as pb;
use rackem_text::array::JobRef;
use rackem_text::excerpt;
use rackem_topology::hostlist;
use serde_json::{Value, json};
use tonic::Status;

use super::call::Call;
use super::{gang, time, word};

const PAGE_JOBS: u32 = 100;
const NAMED_JOBS: usize = 1_000;
const LISTED_BLOCKERS: usize = 30;

fn state(state: pb::JobState) -> String {
    word(state.as_str_name(), "JOB_STATE_")
}

fn seconds(duration: Option<prost_types::Duration>) -> Option<i64> {
    duration.map(|duration| duration.seconds)
}

/// `12`, or `12_3` for a task of an array.
pub fn label(id: u64, task: Option<pb::ArrayTask>) -> String {
    task.map_or(JobRef::from(id), |task| JobRef { id: task.job_id, index: Some(task.index) }).to_string()
}

pub fn summary(job: &pb::JobSummary) -> Value {
    json!({
        "id": job.id, "label": label(job.id, job.array), "name": job.name, "user": job.user, "account": job.account,
        "state": state(job.state()), "reason": job.reason, "held": job.held, "stalled": job.stalled, "node_count": job.nodes,
        "segment": job.segment, "since": time(job.since), "started_at": time(job.started_at), "exit_code": job.exit_code,
        "array": job.array.map(array), "held_by": job.held_by, "hostlist": job.hostlist, "gpus_per_node": job.gpus_per_node,
    })
}

fn array(task: pb::ArrayTask) -> Value {
    json!({"id": task.job_id, "index": task.index, "count": task.count})
}

pub async fn summaries(call: &Call, ids: &[u64]) -> Result<Vec<pb::JobSummary>, Status> {
    if ids.is_empty() {
        return Ok(Vec::new());
    }
    let request =
        pb::ListJobSummariesRequest { job_ids: ids.iter().copied().take(NAMED_JOBS).collect(), ..Default::default() };
    Ok(call.api().list_job_summaries(call.request(request)).await?.into_inner().jobs)
}

fn search(call: &Call, phase: pb::JobPhase) -> pb::ListJobSummariesRequest {
    let (search, user) = (call.text("search").into(), call.text("user").into());
    pb::ListJobSummariesRequest { phase: phase.into(), search, user, page_size: PAGE_JOBS, ..Default::default() }
}

pub async fn history(call: Call) -> Result<Value, Status> {
    let state = match call.text("state") {
        "" => pb::JobState::Unspecified,
        "completed" => pb::JobState::Completed,
        "failed" => pb::JobState::Failed,
        "cancelled" => pb::JobState::Cancelled,
        "timed_out" => pb::JobState::TimedOut,
        other => {
            let other = excerpt(other, 40);
            return Err(Status::invalid_argument(format!(
                "state: {other:?} is not completed, failed, cancelled or timed_out"
            )));
        }
    };
    let before_s: u32 = call.number("before_s")?;
    let request = pb::ListJobSummariesRequest {
        state: state.into(),
        page_token: call.text("page").into(),
        ended_before: (before_s > 0).then_some(prost_types::Timestamp { seconds: before_s.into(), nanos: 0 }),
        ..search(&call, pb::JobPhase::History)
    };
    let found = call.api().list_job_summaries(call.request(request)).await?.into_inner();
    Ok(json!({
        "jobs": Vec::from_iter(found.jobs.iter().map(summary)), "next_page": found.next_page_token,
        "searched_back_to": time(found.searched_back_to), "stale": found.stale,
    }))
}

pub async fn queue(call: Call) -> Result<Value, Status> {
    let phase = match call.text("phase") {
        "" => pb::JobPhase::Unspecified,
        "waiting" => pb::JobPhase::Waiting,
        "active" => pb::JobPhase::Active,
        "finished" => pb::JobPhase::Finished,
        other => {
            let other = excerpt(other, 40);
            return Err(Status::invalid_argument(format!("phase: {other:?} is not waiting, active or finished")));
        }
    };
    let offset: u32 = call.number("offset")?;
    let request = pb::ListJobSummariesRequest { offset, ..search(&call, phase) };
    let found = call.api().list_job_summaries(call.request(request)).await?.into_inner();
    let jobs = found.jobs.iter().map(summary);
    Ok(json!({
        "jobs": Vec::from_iter(jobs), "offset": offset, "page_size": PAGE_JOBS, "matching": found.matching,
        "partial": found.partial, "waiting": found.waiting, "active": found.active, "finished": found.finished,
        "stale": found.stale,
    }))
}

async fn array_task(call: &Call, job_id: u64) -> Result<Option<pb::ArrayTask>, Status> {
    let found = call.api().get_job(call.request(pb::GetJobRequest { job_id })).await?.into_inner();
    Ok(found.job.and_then(|job| job.array))
}

/// An array's tasks have consecutive ids, in the order of their indexes.
async fn id_of(call: &Call, job: JobRef) -> Result<u64, Status> {
    let Some(index) = job.index else { return Ok(job.id) };
    let first = array_task(call, job.id).await?.filter(|task| task.job_id == job.id);
    let (mut low, mut high) = (job.id, job.id + first.map_or(0, |task| u64::from(task.count)));
    while low < high {
        let id = low.midpoint(high);
        match array_task(call, id).await?.map_or(0, |task| task.index).cmp(&index) {
            Ordering::Equal => return Ok(id),
            Ordering::Less => low = id + 1,
            Ordering::Greater => high = id,
        }
    }
    Err(Status::not_found(format!("there is no job {job}")))
}

pub async fn job(call: Call) -> Result<Value, Status> {
    let named = match call.text("id") {
        "" => JobRef::from(0),
        text => text.parse::<JobRef>().map_err(|error| Status::invalid_argument(error.0))?,
    };
    let job_id = id_of(&call, named).await?;
    let found = call.api().get_job(call.request(pb::GetJobRequest { job_id })).await?.into_inner();
    let job = found.job.unwrap_or_default();
    let why = match job.state() {
        pb::JobState::Pending => call.api().get_why(call.request(pb::GetWhyRequest { job_id })).await?.into_inner(),
        _ => Default::default(),
    };
    let usage = super::usage::of_job(&call, job_id).await;
    let blockers = Vec::from_iter(why.blocking_jobs.iter().copied().take(LISTED_BLOCKERS));
    let mut mentioned = blockers.clone();
    mentioned.extend(job.attempts.iter().filter_map(|attempt| attempt.preempted_by));
    // A job's own token may not list summaries. The page then shows plain ids.
    let mentioned = summaries(&call, &mentioned).await.unwrap_or_default();
    let labels =
        BTreeMap::from_iter(mentioned.iter().map(|other| (other.id.to_string(), label(other.id, other.array))));
    let spec = job.spec.clone().unwrap_or_default();
    let kind = word(spec.kind().as_str_name(), "JOB_KIND_").replace("unspecified", "tasks");
    let asked = json!({
        "roles": gang::roles(&spec), "same_block": Vec::from_iter(spec.same_block.iter().map(|group| &group.roles)),
        "max_nodes": spec.max_nodes, "restart": gang::restart(&spec), "resize": gang::resize(&spec), "ranks": gang::ranks(&spec),
        "name": spec.name, "kind": kind, "account": spec.account, "partition": spec.partition, "comment": spec.comment,
        "node_count": spec.nodes, "segment": spec.segment, "tasks_per_node": spec.tasks_per_node,
        "gpus_per_node": spec.gpus_per_node, "priority": spec.priority, "time_limit_s": seconds(spec.time_limit),
        "dependency": spec.dependency, "command": spec.command, "chdir": spec.working_dir,
        "image": spec.container.map(|container| container.image), "constraint": spec.constraint, "gpu_type": spec.gpu_type,
        "requeues": !spec.no_requeue,
    });
    let waits = json!({
        "blocking_jobs": blockers, "unlisted_blockers": why.blocking_jobs.len() - blockers.len(),
        "starts_by": time(why.starts_by), "reserved_nodes": why.reserved_nodes,
        "would_start_with_segment": why.would_start_with_segment, "promised_by": time(why.promised_by),
    });
    Ok(json!({
        "id": job.id, "user": job.user, "state": state(job.state()), "held": job.held, "reason": job.reason,
        "stalled": job.stalled_since.is_some(), "exit_code": job.exit_code, "attempt": job.attempt,
        "array": job.array.map(array), "label": label(job.id, job.array), "labels": labels, "held_by": job.held_by,
        "submitted_at": time(job.submitted_at), "started_at": time(job.started_at), "ended_at": time(job.ended_at),
        "lease_ends_at": time(job.lease_ends_at), "spec": asked, "why": waits,
        "placement": gang::placement(&job), "parts": gang::parts(&job), "sizes": gang::sizes(&job),
        "goodput": job.goodput.as_ref().map(goodput),
        "usage": usage,
        "spares": hostlist::compress(job.spares.iter().map(|node| &node.name)),
        "attempts": Vec::from_iter(job.attempts.iter().map(attempt)), "stale": found.stale || why.stale,
    }))
}

fn goodput(all: &pb::JobGoodput) -> Value {
    let losses = all.losses.iter().map(|loss| {
        let cause = word(loss.cause().as_str_name(), "JOB_LOSS_CAUSE_");
        json!({"cause": cause, "redone_s": seconds(loss.redone), "recovering_s": seconds(loss.recovering)})
    });
    json!({
        "queued_s": seconds(all.queued), "starting_s": seconds(all.starting), "productive_s": seconds(all.productive),
        "redone_s": seconds(all.redone), "recovering_s": seconds(all.recovering), "ratio": all.ratio,
        "losses": Vec::from_iter(losses), "step": all.step, "checkpoint_step": all.checkpoint_step,
        "step_at": time(all.step_at),
    })
}

fn attempt(attempt: &pb::Attempt) -> Value {
    let outcome = Some(attempt.outcome()).filter(|outcome| *outcome != pb::Outcome::Unspecified);
    let failure = attempt.first_failure.as_ref().map(|failure| {
        json!({"node": failure.node, "rank": failure.rank, "role": failure.role, "message": failure.message, "last_lines": failure.last_lines})
    });
    json!({
        "attempt": attempt.attempt, "outcome": outcome.map(|known| word(known.as_str_name(), "OUTCOME_")),
        "first_failure": failure, "hostlist": attempt.nodes, "preempted_by": attempt.preempted_by,
        "resized": attempt.resized,
        "started_at": time(attempt.started_at), "ended_at": time(attempt.ended_at),
    })
}
