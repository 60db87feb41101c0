//! Searching and counting jobs for a screen, at a cost that does not grow with the longest queue.

use std::collections::BTreeSet;
use std::sync::Arc;

use prost::Message;
use rackem_proto::api as pb;
use rackem_state::{Job, JobState, Member, State, limits};
use tonic::Status;

use super::{Context, page_size, views};
use crate::controller::Reading;

const PAGE_JOBS: usize = 5_000;
/// Before the reasons are added.
const PAGE_BYTES: usize = 1 << 20;
const WAITING_SCAN: usize = 200_000;

pub async fn list(
    context: Context,
    request: pb::ListJobSummariesRequest,
) -> Result<pb::ListJobSummariesResponse, Status> {
    if request.search.len() > limits::NAME_BYTES {
        return Err(Status::invalid_argument(format!("a search can have at most {} bytes", limits::NAME_BYTES)));
    }
    let phase = pb::JobPhase::try_from(request.phase).map_err(|_| Status::invalid_argument("the phase is unknown"))?;
    let Reading { state, stale } = context.read().await?;
    let forecast = context.controller.forecast(&state).await?;
    let answer = move || {
        let active = active(&state);
        let waiting = state.live_jobs().saturating_sub(active.len());
        let pending = || state.jobs().filter(|job| job.state == JobState::Pending).take(WAITING_SCAN);
        let (jobs, partial): (Box<dyn Iterator<Item = &Arc<Job>>>, _) = match phase {
            pb::JobPhase::Unspecified => (Box::new(pending().chain(active.iter().copied())), waiting > WAITING_SCAN),
            pb::JobPhase::Waiting => (Box::new(pending()), waiting > WAITING_SCAN),
            pb::JobPhase::Active => (Box::new(active.iter().copied()), false),
            pb::JobPhase::Finished => (Box::new(state.finished_jobs().rev()), false),
        };
        let search = request.search.to_lowercase();
        let words = BTreeSet::from_iter(search.split_whitespace());
        let (mut chosen, mut bytes, mut matching) = (Vec::new(), 0, 0);
        for job in jobs.filter(|job| words.is_empty() || matches(job, &words)) {
            if matching >= request.offset
                && chosen.len() < page_size(request.page_size, PAGE_JOBS)
                && bytes < PAGE_BYTES
            {
                let summary = summary(job);
                bytes += summary.encoded_len();
                chosen.push((job, summary));
            }
            matching += 1;
        }
        let mut reasons = forecast.reasons();
        let explained = |(job, summary): (&Arc<Job>, _)| pb::JobSummary {
            reason: rackem_lifecycle::reason(&state, &views::readable(job, context.reader(job)), &mut reasons),
            ..summary
        };
        let jobs = chosen.into_iter().map(explained).collect();
        let [waiting, active, finished] = [waiting, active.len(), state.finished_jobs().count()].map(|n| n as u32);
        pb::ListJobSummariesResponse { jobs, matching, partial, waiting, active, finished, stale }
    };
    super::off_thread(answer).await
}

/// Found through the nodes, which are far fewer than the queue can be long.
fn active(state: &State) -> Vec<&Arc<Job>> {
    let holds = state.nodes().flat_map(|node| node.holds.iter().map(|hold| hold.attempt));
    BTreeSet::from_iter(holds.filter(|attempt| !attempt.job.is_test()))
        .into_iter()
        .filter_map(|attempt| state.live_job(attempt))
        .collect()
}

fn matches(job: &Job, words: &BTreeSet<&str>) -> bool {
    let account = job.spec.account.as_deref().unwrap_or_default();
    let text = [&job.spec.name, &job.user, account].join(" ").to_lowercase();
    words.iter().all(|word| text.contains(word) || word.parse() == Ok(job.id.0))
}

fn summary(job: &Job) -> pb::JobSummary {
    let ranked = job.spec.shape.ranked();
    let has_rank = |member: &&Member| !job.spec.shape.role(member.role).rides;
    let nodes = match job.live_attempt() {
        Some((_, live)) => live.members.iter().filter(has_rank).filter(|member| !member.vacant).count() as u32,
        None => job.attempt().filter(|_| job.ended.is_some()).map_or(ranked.nodes, |last| {
            last.members.iter().filter(has_rank).filter(|member| !(member.extra && member.vacant)).count() as u32
        }),
    };
    let since = match job.state {
        JobState::Pending => Some(job.submitted_at),
        _ => job.ended.map(|ended| ended.at).or_else(|| job.attempt()?.committed_at),
    };
    pb::JobSummary {
        id: job.id.0,
        name: job.spec.name.clone(),
        user: job.user.clone(),
        account: job.spec.account.clone().unwrap_or_default(),
        state: views::job_state(job.state).into(),
        reason: None,
        held: job.held_by.is_some(),
        stalled: job.stall().is_some(),
        nodes,
        segment: ranked.segment,
        since: since.map(views::timestamp),
    }
}
