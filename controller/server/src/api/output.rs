//! Relays an attempt's output from its nodes to a client, with flow control from end to end.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use rackem_proto::api::read_output_response::Item;
use rackem_proto::node::output_part::Part;
use rackem_proto::{api as pb, node};
use rackem_state::{AttemptId, JobId, Liveness, NodeName, Outcome, State};
use rackem_text::pattern;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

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
    tasks_per_node: u32,
    /// Several nodes write to one file.
    is_shared: bool,
    client: mpsc::Sender<Result<pb::ReadOutputResponse, Status>>,
}

/// What the client has had of one node's output.
struct Sent {
    offsets: BTreeMap<(u32, bool), u64>,
    /// The notices since the last chunk, which a second read would repeat.
    told: Vec<String>,
}

pub async fn read(context: Context, request: pb::ReadOutputRequest) -> Result<Answers<pb::ReadOutputResponse>, Status> {
    let Context { controller, caller, .. } = context;
    let office = controller.office()?;
    let job = controller.job(&*controller.confirmed().await?, JobId(request.job_id))?;
    if !caller.acts_for(&job.user) {
        return Err(Status::permission_denied(format!("job {} belongs to {}", job.id, job.user)));
    }
    let missing = || Status::not_found(format!("job {} has no attempt {}", job.id, request.attempt));
    let members = job.attempt_numbered(request.attempt).ok_or_else(missing)?.members.clone();
    let step = &job.spec.first_step;
    if !step.has_tasks() {
        return Err(Status::failed_precondition(format!(
            "job {} is an allocation; its steps' output goes to their callers",
            job.id
        )));
    }
    let nodes = if step.kind.is_some() { 1 } else { members.len() as u32 };
    let ranks = nodes * step.tasks_per_node;
    // One name on every node means one file on a shared file system.
    let is_shared = nodes > 1 && step.output.as_deref().is_some_and(pattern::is_shared_by_nodes);
    let node_ranks = match request.rank {
        Some(rank) if rank >= ranks => {
            return Err(Status::invalid_argument(format!("job {} has ranks 0 to {}", job.id, ranks - 1)));
        }
        Some(rank) => rank / step.tasks_per_node..rank / step.tasks_per_node + 1,
        None if is_shared => 0..1,
        None => 0..nodes,
    };

    let (client, stream) = mpsc::channel(4);
    let id = AttemptId { job: job.id, number: request.attempt };
    let relay = Relay { controller, office, id, request, tasks_per_node: step.tasks_per_node, is_shared, client };
    tokio::spawn(async move {
        let all = async {
            if relay.has_started().await {
                let nodes = futures_util::stream::iter(node_ranks);
                let at_once = if relay.request.follow { None } else { Some(1) };
                nodes.for_each_concurrent(at_once, |rank| relay.relay_node(rank, &members[rank as usize].node)).await;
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

    /// Whether any task may have run. A follower waits until that is known.
    async fn has_started(&self) -> bool {
        let committed = |state: &State| {
            let job = self.controller.job(state, self.id.job).ok();
            job.is_some_and(|job| job.attempt_numbered(self.id.number).is_some_and(|a| a.committed_at.is_some()))
        };
        if self.request.follow {
            let _ = self
                .controller
                .states
                .clone()
                .wait_for(|state| committed(state) || !self.is_live(state))
                .await
                .map(drop);
        }
        committed(&self.controller.state())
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
        let job = self.controller.job(&self.controller.state(), self.id.job).ok().filter(|_| self.is_shared)?;
        let attempt = job.attempt_numbered(self.id.number)?;
        let ended_at = attempt.ended_at?;
        let has_successor = job.attempts.iter().any(|one| one.number > attempt.number && one.committed_at.is_some());
        let was_cut_short = attempt.stopped.as_ref()?.outcome != Outcome::Completed;
        was_cut_short.then_some(node::SharedOutputEnd { unix_ms: ended_at.0, has_successor })
    }

    async fn relay_node(&self, node_rank: u32, node: &NodeName) {
        let own = self.request.resume.iter().filter(|position| position.rank / self.tasks_per_node == node_rank);
        let offsets = own.map(|at| ((at.rank, at.stderr), at.offset)).collect();
        let (mut sent, shared_end) = (Sent { offsets, told: Vec::new() }, self.shared_end());
        self.read_node(node, shared_end, &mut sent).await;
        // The other nodes may write for the rest of their grace.
        if self.is_shared && self.request.follow && shared_end.is_none() {
            let _ = self.controller.states.clone().wait_for(|state| !self.is_live(state)).await.map(drop);
            if let Some(end) = self.shared_end() {
                self.read_node(node, Some(end), &mut sent).await;
            }
        }
    }

    /// Goes on from where it was if the node's daemon restarts.
    async fn read_node(&self, node: &NodeName, shared_end: Option<node::SharedOutputEnd>, sent: &mut Sent) {
        let Sent { offsets, told } = sent;
        let mut failures = 0;
        while failures < FAILURES {
            let wanted = node::OutputWanted {
                ticket: 0,
                id: Some(node::AttemptId { job: self.id.job.0, attempt: self.id.number }),
                rank: self.request.rank,
                follow: self.request.follow,
                // A read that goes on after a break must not skip anything more.
                tail_bytes: if offsets.is_empty() { self.request.tail_bytes } else { 0 },
                resume: offsets
                    .iter()
                    .map(|(&(rank, stderr), &offset)| pb::OutputPosition { rank, stderr, offset })
                    .collect(),
                shared_end,
            };
            if let Some(mut parts) = self.office.links.want_output(node, wanted).await {
                failures += 1;
                let mut next = tokio::time::timeout(ANSWER_TIMEOUT, parts.recv()).await.ok().flatten();
                while let Some(part) = next {
                    match part {
                        Part::Ticket(_) => failures = 0,
                        Part::End(_) => return,
                        Part::Gap(gap) => self.tell(format!("{node}: {gap}"), told).await,
                        Part::Chunk(chunk) => {
                            let at = chunk.position.unwrap_or_default();
                            offsets.insert((at.rank, at.stderr), at.offset.saturating_add(chunk.data.len() as u64));
                            told.clear();
                            self.send(Item::Chunk(chunk)).await;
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
        self.tell(format!("{node} is not answering, so output that it holds is missing"), told).await;
    }
}
