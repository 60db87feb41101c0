//! Searching and counting jobs for a screen, at a cost that does not grow with the longest queue or the history.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use prost::Message;
use rackem_proto::api as pb;
use rackem_state::{Job, JobId, JobState, Member, State, Time, limits};
use rackem_store::{JobEnd, Rows};
use rackem_text::array::JobRef;
use rackem_topology::hostlist;
use tonic::Status;

use super::{Context, bad_page_token, page_size, views};
use crate::controller::Reading;

const PAGE_JOBS: usize = 5_000;
/// Before the reasons are added.
const PAGE_BYTES: usize = 1 << 20;
const WAITING_SCAN: usize = 200_000;
const HISTORY_SCAN: usize = 10_000;
const NAMED_JOBS: usize = 1_000;

pub async fn list(
    context: Context,
    request: pb::ListJobSummariesRequest,
) -> Result<pb::ListJobSummariesResponse, Status> {
    let phase = pb::JobPhase::try_from(request.phase).map_err(|_| Status::invalid_argument("the phase is unknown"))?;
    if request.job_ids.len() > NAMED_JOBS {
        return Err(Status::invalid_argument(format!("name at most {NAMED_JOBS} jobs")));
    }
    let (search, start) = (Search::new(&request)?, history_start(&request)?);
    let Reading { state, stale } = context.read().await?;
    let forecast = context.controller.forecast(&state).await?;
    let answer = move || {
        let active = active(&state);
        let waiting = state.live_jobs().saturating_sub(active.len());
        let size = page_size(request.page_size, PAGE_JOBS);
        let pending = || state.jobs().filter(|job| job.state == JobState::Pending).take(WAITING_SCAN);
        let find = |id: &u64| context.controller.job(&state, JobId(*id)).ok();
        let named = Vec::from_iter(request.job_ids.iter().filter_map(find));
        let mut page = match phase {
            _ if !request.job_ids.is_empty() => Page::at_offset(named.iter(), &search, request.offset, size),
            pb::JobPhase::Unspecified => {
                Page::at_offset(pending().chain(active.iter().copied()), &search, request.offset, size)
            }
            pb::JobPhase::Waiting => Page::at_offset(pending(), &search, request.offset, size),
            pb::JobPhase::Active => Page::at_offset(active.iter().copied(), &search, request.offset, size),
            pb::JobPhase::Finished => Page::at_offset(state.finished_jobs().rev(), &search, request.offset, size),
            pb::JobPhase::History => Page::of_history(&context.controller.rows, &state, &search, start, size),
        };
        let mut reasons = forecast.reasons();
        for (job, summary) in &mut page.jobs {
            let job: &Arc<Job> = job;
            summary.reason = rackem_lifecycle::reason(&state, &views::readable(job, context.reader(job)), &mut reasons);
        }
        let lists_waiting =
            request.job_ids.is_empty() && matches!(phase, pb::JobPhase::Unspecified | pb::JobPhase::Waiting);
        pb::ListJobSummariesResponse {
            jobs: page.jobs.into_iter().map(|(_, summary)| summary).collect(),
            matching: page.matching,
            partial: lists_waiting && waiting > WAITING_SCAN,
            waiting: waiting as u32,
            active: active.len() as u32,
            finished: state.finished_jobs().count() as u32,
            stale,
            next_page_token: page.stopped_at.map(|end| format!("{}.{}", end.at.0, end.job)).unwrap_or_default(),
            searched_back_to: page.stopped_at.map(|end| views::timestamp(end.at)),
        }
    };
    super::off_thread(answer).await
}

fn history_start(request: &pb::ListJobSummariesRequest) -> Result<JobEnd, Status> {
    if request.page_token.is_empty() {
        return Ok(JobEnd { at: request.ended_before.map_or(Time(u64::MAX), views::time), job: JobId(0) });
    }
    let (at, job) = request.page_token.split_once('.').ok_or_else(|| bad_page_token(()))?;
    Ok(JobEnd { at: Time(at.parse().map_err(bad_page_token)?), job: JobId(job.parse().map_err(bad_page_token)?) })
}

#[derive(Default)]
struct Page {
    jobs: Vec<(Arc<Job>, pb::JobSummary)>,
    bytes: usize,
    matching: u32,
    /// The last job looked at, if the history goes on beyond it.
    stopped_at: Option<JobEnd>,
}

impl Page {
    fn at_offset<'a>(jobs: impl Iterator<Item = &'a Arc<Job>>, search: &Search, offset: u32, size: usize) -> Page {
        let mut page = Page::default();
        for job in jobs.filter(|job| search.matches(job)) {
            if page.matching >= offset && page.has_room(size) {
                page.add(job.clone());
            }
            page.matching += 1;
        }
        page
    }

    fn of_history(rows: &Rows, state: &State, search: &Search, start: JobEnd, size: usize) -> Page {
        let (mut page, mut last) = (Page::default(), None);
        for (scanned, end) in rows.ends_before(start).enumerate() {
            if !page.has_room(size) || scanned >= HISTORY_SCAN {
                page.stopped_at = last;
                break;
            }
            last = Some(end);
            // A requeued job keeps its row until it finishes again.
            if end.job.is_test() || state.job(end.job).is_some_and(|job| !job.state.is_finished()) {
                continue;
            }
            if let Some(job) = rows.job(end.job).filter(|job| search.matches(job)) {
                page.add(Arc::new(job));
                page.matching += 1;
            }
        }
        page
    }

    fn has_room(&self, size: usize) -> bool {
        self.jobs.len() < size && self.bytes < PAGE_BYTES
    }

    fn add(&mut self, job: Arc<Job>) {
        let summary = summary(&job);
        self.bytes += summary.encoded_len();
        self.jobs.push((job, summary));
    }
}

/// Found through the nodes, which are far fewer than the queue can be long.
fn active(state: &State) -> Vec<&Arc<Job>> {
    let holds = state.nodes().flat_map(|node| node.holds.iter().map(|hold| hold.attempt));
    BTreeSet::from_iter(holds.filter(|attempt| !attempt.job.is_test()))
        .into_iter()
        .filter_map(|attempt| state.live_job(attempt))
        .collect()
}

struct Search {
    /// In lower case, each with the job that it names if it is an id.
    words: BTreeMap<String, Option<JobRef>>,
    user: Option<String>,
    state: Option<pb::JobState>,
}

impl Search {
    fn new(request: &pb::ListJobSummariesRequest) -> Result<Search, Status> {
        if request.search.len() > limits::NAME_BYTES {
            return Err(Status::invalid_argument(format!("a search can have at most {} bytes", limits::NAME_BYTES)));
        }
        let state =
            pb::JobState::try_from(request.state).map_err(|_| Status::invalid_argument("the state is unknown"))?;
        Ok(Search {
            words: request.search.split_whitespace().map(|word| (word.to_lowercase(), word.parse().ok())).collect(),
            user: Some(request.user.clone()).filter(|user| !user.is_empty()),
            state: Some(state).filter(|state| *state != pb::JobState::Unspecified),
        })
    }

    fn matches(&self, job: &Job) -> bool {
        self.user.as_ref().is_none_or(|user| *user == job.user)
            && self.state.is_none_or(|state| state == views::job_state(job.state))
            && (self.words.is_empty() || self.has_words(job))
    }

    fn has_words(&self, job: &Job) -> bool {
        let account = job.spec.account.as_deref().unwrap_or_default();
        let text = [&job.spec.name, &job.user, account].join(" ").to_lowercase();
        // An array's id finds all of its tasks.
        let ids = [JobRef::from(job.id.0), job.label(), JobRef::from(job.label().id)];
        self.words.iter().all(|(word, id)| text.contains(word.as_str()) || id.is_some_and(|id| ids.contains(&id)))
    }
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
    let members = job.live_attempt().map_or(&[][..], |(_, live)| &live.members[..]);
    let held = members.iter().filter(has_rank).filter(|member| !member.vacant);
    let gpus = job.spec.shape.placed_roles().next().and_then(|(_, role)| role.ask.gpus);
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
        array: views::array_task(job),
        started_at: job.attempt().and_then(|attempt| attempt.committed_at).map(views::timestamp),
        exit_code: job.exit_code(),
        held_by: job.held_by.clone(),
        hostlist: hostlist::compress(held.map(|member| &member.node)),
        gpus_per_node: gpus.filter(|_| job.spec.shape.placed_roles().all(|(_, role)| role.ask.gpus == gpus)),
    }
}
