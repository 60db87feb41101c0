//! Relays an attempt's output from its nodes to a client, with flow control from end to end.

mod post_mortem;
mod sources;
mod stand_in;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use rackem_proto::api::read_output_response::Item;
use rackem_proto::node::output_part::Part;
use rackem_proto::{api as pb, node};
use rackem_state::{AttemptId, Job, JobId, Liveness, Outcome, Place, State};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use self::sources::{Selection, Source};
use self::stand_in::StandIn;
use super::{Answers, Context};
use crate::controller::Controller;
use crate::leader::Office;

/// For a node to open its connection.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// Of an attached node, in a row.
const FAILURES: u32 = 4;

struct Relay {
    controller: Arc<Controller>,
    office: Arc<Office>,
    id: AttemptId,
    request: pb::ReadOutputRequest,
    /// As it was when the read began.
    job: Arc<Job>,
    selection: Selection,
    /// Those that had begun by then, if a tail is asked for. Later ones are read whole.
    tailed: BTreeSet<Source>,
    client: mpsc::Sender<Result<pb::ReadOutputResponse, Status>>,
}

/// What the client has had of one node's output.
struct Sent {
    offsets: BTreeMap<(u32, bool), u64>,
    /// The notices since the last chunk, which a second read would repeat.
    told: Vec<String>,
}

pub async fn read(context: Context, request: pb::ReadOutputRequest) -> Result<Answers<pb::ReadOutputResponse>, Status> {
    // The stream would outlast the pass.
    if request.follow {
        context.refuse_pass()?;
    }
    let Context { controller, caller, .. } = context;
    let office = controller.office()?;
    let job = controller.job(&*controller.confirmed().await?, JobId(request.job_id))?;
    if !caller.acts_for(&job.user) {
        return Err(Status::permission_denied(format!("job {} belongs to {}", job.id, job.user)));
    }
    let missing = || Status::not_found(format!("job {} has no attempt {}", job.id, request.attempt));
    let attempt = job.attempt_numbered(request.attempt).ok_or_else(missing)?;
    let has_tail = request.tail_lines.is_some();
    if request.stall_hook && (request.follow || request.rank.is_some() || has_tail || request.tail_bytes > 0) {
        return Err(Status::invalid_argument("the stall hook's output is read whole, with no rank, tail or following"));
    }
    // An earlier daemon would send all of the tasks' output instead.
    if (request.stall_hook || has_tail) && !controller.state().at_level(3) {
        return Err(Status::failed_precondition("a tail of lines and the stall hook's output need feature level 3"));
    }
    if !job.spec.first_step.has_tasks() && !request.stall_hook {
        return Err(Status::failed_precondition(format!(
            "job {} runs only steps; their output goes to their callers",
            job.id
        )));
    }
    let selection = Selection::of(&job, attempt, &request).map_err(Status::invalid_argument)?;

    let tailed = if has_tail { selection.sources(&job, attempt).into_iter().collect() } else { BTreeSet::new() };

    let (client, stream) = mpsc::channel(4);
    let id = AttemptId { job: job.id, number: request.attempt };
    let relay = Relay { controller, office, id, request, job, selection, tailed, client };
    tokio::spawn(async move {
        let all = async {
            if relay.request.follow {
                relay.follow().await;
            } else if relay.request.stall_hook {
                relay.relay_stall_hook().await;
            } else {
                futures_util::stream::iter(relay.sources(&relay.controller.state()))
                    .for_each(|one| relay.relay(one))
                    .await;
            }
        };
        tokio::select! {
            () = all => {}
            () = relay.client.closed() => {}
            () = relay.office.closed.cancelled() => {
                let _ = relay.client.send(Err(Status::unavailable("the leader changed"))).await;
            }
        }
    });
    Ok(ReceiverStream::new(stream).boxed())
}

impl Relay {
    fn is_live(&self, state: &State) -> bool {
        state.live_job(self.id).is_some()
    }

    fn sources(&self, state: &State) -> Vec<Source> {
        let job = self.controller.job(state, self.id.job).unwrap_or_else(|_| self.job.clone());
        job.attempt_numbered(self.id.number).map(|attempt| self.selection.sources(&job, attempt)).unwrap_or_default()
    }

    /// Reads from every node at once, and from each that the attempt starts on later.
    async fn follow(&self) {
        let (mut states, mut reads, mut begun) =
            (self.controller.states.clone(), FuturesUnordered::new(), BTreeSet::new());
        let launches = |state: &State| {
            let attempt = state.live_job(self.id)?.attempt()?;
            let committed = attempt.slices.list.iter().map(|slice| u64::from(slice.starts)).sum::<u64>();
            Some((attempt.committed_at, committed))
        };
        loop {
            let state = states.borrow_and_update().clone();
            let (known, sources) = (launches(&state), self.sources(&state));
            reads.extend(
                sources.into_iter().filter(|source| begun.insert(source.clone())).map(|source| self.relay(source)),
            );
            let may_start_more = known.is_some_and(|(commit, _)| commit.is_none() || self.job.spec.has_slices());
            drop(state);
            let changed = async { states.wait_for(|state| launches(state) != known).await.is_ok() };
            let mut changed = std::pin::pin!(changed);
            loop {
                tokio::select! {
                    Some(()) = reads.next() => {}
                    is_open = &mut changed, if may_start_more => if is_open { break } else { return },
                    else => return,
                }
            }
        }
    }

    async fn send(&self, item: Item) {
        let _ = self.client.send(Ok(pb::ReadOutputResponse { item: Some(item) })).await;
    }

    async fn tell(&self, gap: String, told: &mut Vec<String>) {
        if !told.contains(&gap) {
            told.push(gap.clone());
            self.send(Item::Gap(gap)).await;
        }
    }

    /// Once an attempt with a shared file has ended, unless all of its tasks were done before any node stopped.
    fn shared_end(&self) -> Option<node::SharedOutputEnd> {
        let job = self.controller.job(&self.controller.state(), self.id.job).ok()?;
        let attempt = job.attempt_numbered(self.id.number)?;
        let ended_at = attempt.ended_at?;
        let has_successor = job.attempts.iter().any(|one| one.number > attempt.number && one.committed_at.is_some());
        let was_cut_short = attempt.stopped.as_ref()?.outcome != Outcome::Completed;
        was_cut_short.then_some(node::SharedOutputEnd { unix_ms: ended_at.0, has_successor })
    }

    /// Those that have run at the source's place by now.
    fn launches_beside(&self, source: &Source) -> impl Iterator<Item = rackem_state::LaunchNumber> {
        let all = if self.job.spec.has_slices() { self.sources(&self.controller.state()) } else { Vec::new() };
        all.into_iter().filter(|other| other.place == source.place).map(|other| other.launch)
    }

    fn resumed(&self, source: &Source) -> BTreeMap<(u32, bool), u64> {
        let (Place { role, rank }, each) = (source.place, self.job.spec.role(source.place.role).step.tasks_per_node);
        let is_own = |at: &&pb::OutputPosition| (at.role, at.launch, at.rank / each) == (role.0, source.launch.0, rank);
        self.request.resume.iter().filter(is_own).map(|at| ((at.rank, at.stderr), at.offset)).collect()
    }

    async fn relay(&self, source: Source) {
        let is_in_one_file = sources::is_shared(&self.job, source.place.role);
        // Only the last launch reads on to where the other nodes stopped, since a later one reads from where it began.
        let is_last = || !self.launches_beside(&source).any(|other| other > source.launch);
        let shared_end = self.shared_end().filter(|_| is_in_one_file && is_last());
        let mut sent = Sent { offsets: self.resumed(&source), told: Vec::new() };
        if is_in_one_file && self.launches_beside(&source).any(|other| other < source.launch) {
            let gap = "what other nodes wrote while the first one was restarting is only in the output file";
            self.tell(gap.into(), &mut sent.told).await;
        }
        self.read_file(&source, shared_end, &mut sent).await;
        // The other nodes may write for the rest of their grace.
        if is_in_one_file && self.request.follow && shared_end.is_none() {
            let _ = self.controller.states.clone().wait_for(|state| !self.is_live(state)).await.map(drop);
            if let Some(end) = self.shared_end().filter(|_| is_last()) {
                self.read_file(&source, Some(end), &mut sent).await;
            }
        }
    }

    /// A node that can read the source's file in its stead, unless reading there could repeat output.
    fn stand_in(&self, source: &Source, reads_on: bool) -> Option<StandIn> {
        let state = self.controller.state();
        let may_repeat = self.launches_beside(source).any(|other| other != source.launch)
            || (self.request.follow && self.is_live(&state));
        if may_repeat || self.request.rank.is_some() {
            return None;
        }
        let job = self.controller.job(&state, self.id.job).ok()?;
        let is_alive = |name: &_| state.node(name).is_some_and(|node| node.liveness == Liveness::Alive);
        StandIn::find(&job, job.attempt_numbered(self.id.number)?, source, reads_on, is_alive)
    }

    /// From the source's node, or from another if that is silent and they share the file.
    async fn read_file(&self, source: &Source, shared_end: Option<node::SharedOutputEnd>, sent: &mut Sent) {
        if self.read_node(source, None, shared_end, sent).await {
            return;
        }
        let node = &source.node;
        let Some(path) = sources::shared_path(&self.job, self.id.number, source.place.role) else {
            let gap = format!("{node} is not answering, so output that it holds is missing");
            self.tell(gap, &mut sent.told).await;
            return self.tell_last_lines(source, sent).await;
        };
        if let Some(other) = self.stand_in(source, shared_end.is_some()) {
            let gap = format!("{node} is not answering, so {path} is read on {}", other.node);
            self.tell(gap, &mut sent.told).await;
            if self.read_node(source, Some(&other), shared_end, sent).await {
                return;
            }
        }
        self.tell(format!("{node} is not answering, so output is missing here; it is in {path}"), &mut sent.told).await;
    }

    /// Goes on from where it was if the node's daemon restarts. Gives whether the node answered to the end.
    async fn read_node(
        &self,
        source: &Source,
        stand_in: Option<&StandIn>,
        shared_end: Option<node::SharedOutputEnd>,
        sent: &mut Sent,
    ) -> bool {
        let (Sent { offsets, told }, node) = (sent, stand_in.map_or(&source.node, |other| &other.node));
        let first_rank = source.place.rank * self.job.spec.role(source.place.role).step.tasks_per_node;
        let mut failures = 0;
        while failures < FAILURES {
            let wanted = node::OutputWanted {
                ticket: 0,
                id: Some(node::AttemptId { job: self.id.job.0, attempt: self.id.number, launch: source.launch.0 }),
                rank: if self.request.stall_hook { Some(first_rank) } else { self.request.rank },
                follow: self.request.follow,
                // A read that goes on after a break must not skip anything more.
                tail_bytes: if offsets.is_empty() { self.request.tail_bytes } else { 0 },
                resume: offsets
                    .iter()
                    .map(|(&(rank, stderr), &offset)| pb::OutputPosition { rank, stderr, offset, ..Default::default() })
                    .filter_map(|at| stand_in.map_or(Some(at), |other| other.files.to_stand_in(at)))
                    .collect(),
                shared_end,
                tail_lines: self.request.tail_lines.filter(|_| self.tailed.contains(source)),
                stall_hook: self.request.stall_hook,
            };
            if let Some(mut parts) = self.office.links.want_output(node, wanted).await {
                failures += 1;
                let mut next = tokio::time::timeout(ANSWER_TIMEOUT, parts.recv()).await.ok().flatten();
                while let Some(part) = next {
                    match part {
                        Part::Ticket(_) => failures = 0,
                        Part::End(_) => return true,
                        Part::Gap(gap) => self.tell(format!("{node}: {gap}"), told).await,
                        Part::Chunk(mut chunk) => {
                            let at = chunk.position.unwrap_or_default();
                            if let Some(mut at) = stand_in.map_or(Some(at), |other| other.files.to_source(at)) {
                                (at.role, at.launch) = (source.place.role.0, source.launch.0);
                                offsets.insert((at.rank, at.stderr), at.offset.saturating_add(chunk.data.len() as u64));
                                chunk.position = Some(at);
                                told.clear();
                                self.send(Item::Chunk(chunk)).await;
                            }
                        }
                    }
                    next = parts.recv().await;
                }
            }
            let state = self.controller.state();
            match state.node(node).map(|node| node.liveness) {
                Some(Liveness::Alive) => {}
                Some(Liveness::Suspect) if self.request.follow && self.is_live(&state) => failures = 0,
                _ => break,
            }
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
        false
    }
}
