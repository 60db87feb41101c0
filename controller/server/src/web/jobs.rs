//! The queue, one job, and the end of a task's output, for the page.

use rackem_proto::api as pb;
use rackem_proto::api::read_output_response::Item;
use rackem_text::excerpt;
use rackem_topology::hostlist;
use serde_json::{Value, json};
use tonic::Status;

use super::call::Call;
use super::{gang, time, word};

const PAGE_JOBS: u32 = 100;
/// Of standard output, and again of standard error.
const TAIL_BYTES: usize = 64 << 10;

fn state(state: pb::JobState) -> String {
    word(state.as_str_name(), "JOB_STATE_")
}

fn seconds(duration: Option<prost_types::Duration>) -> Option<i64> {
    duration.map(|duration| duration.seconds)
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
    let (search, offset) = (call.text("search").into(), call.number("offset")?);
    let request = pb::ListJobSummariesRequest { phase: phase.into(), search, offset, page_size: PAGE_JOBS };
    let found = call.api().list_job_summaries(call.request(request)).await?.into_inner();
    let jobs = found.jobs.iter().map(|job| {
        json!({
            "id": job.id, "name": job.name, "user": job.user, "account": job.account, "state": state(job.state()),
            "reason": job.reason, "held": job.held, "stalled": job.stalled, "node_count": job.nodes,
            "segment": job.segment, "since": time(job.since),
        })
    });
    Ok(json!({
        "jobs": Vec::from_iter(jobs), "offset": offset, "page_size": PAGE_JOBS, "matching": found.matching,
        "partial": found.partial, "waiting": found.waiting, "active": found.active, "finished": found.finished,
        "stale": found.stale,
    }))
}

pub async fn job(call: Call) -> Result<Value, Status> {
    let job_id = call.number("id")?;
    let found = call.api().get_job(call.request(pb::GetJobRequest { job_id })).await?.into_inner();
    let job = found.job.unwrap_or_default();
    let why = match job.state() {
        pb::JobState::Pending => call.api().get_why(call.request(pb::GetWhyRequest { job_id })).await?.into_inner(),
        _ => Default::default(),
    };
    let usage = super::usage::of_job(&call, job_id).await;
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
    });
    let waits = json!({
        "blocking_jobs": why.blocking_jobs, "starts_by": time(why.starts_by), "reserved_nodes": why.reserved_nodes,
        "would_start_with_segment": why.would_start_with_segment, "promised_by": time(why.promised_by),
    });
    Ok(json!({
        "id": job.id, "user": job.user, "state": state(job.state()), "held": job.held, "reason": job.reason,
        "stalled": job.stalled_since.is_some(), "exit_code": job.exit_code, "attempt": job.attempt,
        "array": job.array.map(|task| json!({"id": task.job_id, "index": task.index, "count": task.count})),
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

pub async fn output(call: Call) -> Result<Value, Status> {
    let request = pb::ReadOutputRequest {
        job_id: call.number("id")?,
        attempt: call.number("attempt")?,
        rank: Some(call.number("rank")?),
        role: call.text("role").into(),
        tail_bytes: TAIL_BYTES as u64,
        ..Default::default()
    };
    let mut items = call.api().read_output(call.request(request)).await?.into_inner();
    let (mut tails, mut gaps) = ([Vec::new(), Vec::new()], Vec::new());
    let mut launches = [None; 2];
    while let Some(answer) = items.message().await? {
        match answer.item {
            Some(Item::Chunk(chunk)) => {
                let pb::OutputPosition { stderr, launch, .. } = chunk.position.unwrap_or_default();
                let tail = &mut tails[usize::from(stderr)];
                if launches[usize::from(stderr)].replace(launch).is_some_and(|earlier| earlier != launch) {
                    tail.extend((!tail.ends_with(b"\n")).then_some(b'\n'));
                    tail.extend(b"rackem: the task starts again\n");
                }
                tail.extend(chunk.data);
                tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
            }
            Some(Item::Gap(gap)) => gaps.push(gap),
            None => {}
        }
    }
    let [stdout, stderr] = tails.map(|tail| {
        let is_cut = tail.len() == TAIL_BYTES;
        let first_line = tail.iter().position(|byte| *byte == b'\n').filter(|end| is_cut && *end < TAIL_BYTES / 2);
        json!({"text": String::from_utf8_lossy(&tail[first_line.map_or(0, |end| end + 1)..]), "cut": is_cut})
    });
    Ok(json!({"stdout": stdout, "stderr": stderr, "gaps": gaps}))
}
