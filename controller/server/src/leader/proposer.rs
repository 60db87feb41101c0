//! Packs commands into log entries. Whatever arrives while earlier entries are in flight shares the next.
//!
//! Submissions wait in a queue of their own, behind all else, so that a flood of them holds up no cancellation.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use openraft::impls::ProgressResponder;
use prometheus_client::metrics::histogram::Histogram;
use prost::Message;
use rackem_proto::store::Batch;
use rackem_state::command::{Action, Call};
use rackem_state::{Command, Refusal, Reply, RequestKey};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::Clock;
use super::claims::{Claim, Claims};
use crate::controller::Controller;
use rackem_store::codec;
use rackem_store::raft::LeaderId;
use rackem_store::raft::Proposal;
use rackem_store::raft::Raft;

const ENTRIES_IN_FLIGHT: usize = 2;
const ENTRY_BYTES: usize = 512 << 10;
/// Bounds the time for which one entry keeps `apply` from the next. An array is never split.
const ENTRY_JOBS: u32 = 1_024;
/// For each queue. Calls beyond these are shed with a retryable error.
const QUEUE_COMMANDS: usize = 8_192;
const QUEUE_BYTES: usize = 64 << 20;
const QUEUE_JOBS: usize = 2 * rackem_text::array::MAX_TASKS;
const COMMIT_TIMEOUT: Duration = Duration::from_secs(5);

type Results = Vec<Result<Reply, Refusal>>;
type Answer = Result<Result<Reply, Refusal>, Status>;

struct Queued {
    bytes: Bytes,
    /// How many it makes.
    jobs: u32,
    answer: oneshot::Sender<Answer>,
    claim: Option<Claim>,
    /// Held until it is answered, even if its caller has hung up.
    _room: [OwnedSemaphorePermit; 2],
}

struct Queue {
    sender: mpsc::Sender<Queued>,
    bytes: Arc<Semaphore>,
    jobs: Arc<Semaphore>,
}

impl Queue {
    fn new() -> (Queue, mpsc::Receiver<Queued>) {
        let (sender, receiver) = mpsc::channel(QUEUE_COMMANDS);
        (Queue { sender, bytes: Semaphore::new(QUEUE_BYTES).into(), jobs: Semaphore::new(QUEUE_JOBS).into() }, receiver)
    }

    fn offer(&self, bytes: Bytes, jobs: u32, claim: Option<Claim>) -> Result<oneshot::Receiver<Answer>, Status> {
        let busy = || crate::layers::overloaded("the leader has more requests than it can queue");
        let take = |room: &Arc<Semaphore>, amount| room.clone().try_acquire_many_owned(amount).map_err(|_| busy());
        let (answer, answered) = oneshot::channel();
        let _room = [take(&self.jobs, jobs)?, take(&self.bytes, bytes.len() as u32)?];
        let sent = self.sender.try_send(Queued { bytes, jobs, answer, claim, _room });
        sent.map(|()| answered).map_err(|_| if self.sender.is_closed() { unknown() } else { busy() })
    }
}

/// The commands of the next entry.
async fn gather(others: &mut mpsc::Receiver<Queued>, submissions: &mut mpsc::Receiver<Queued>) -> Option<Vec<Queued>> {
    let first = tokio::select! {
        biased;
        Some(first) = others.recv() => first,
        Some(first) = submissions.recv() => first,
        else => return None,
    };
    let (mut bytes, mut jobs) = (first.bytes.len(), first.jobs);
    let mut batch = vec![first];
    while bytes < ENTRY_BYTES
        && jobs < ENTRY_JOBS
        && let Ok(next) = others.try_recv().or_else(|_| submissions.try_recv())
    {
        (bytes, jobs) = (bytes + next.bytes.len(), jobs + next.jobs);
        batch.push(next);
    }
    Some(batch)
}

pub struct Proposer {
    writer: Writer,
    submissions: Queue,
    others: Queue,
    claims: Claims,
}

fn jobs_made(command: &Command) -> u32 {
    match command {
        Command::Call(Call { action: Action::Submit(submit), .. }) => {
            submit.array.as_ref().map_or(1, |array| array.indexes.len() as u32)
        }
        _ => 0,
    }
}

#[derive(Clone)]
struct Writer {
    raft: Raft,
    /// Nothing is logged in a later term, in which this office would know too little.
    leader: LeaderId,
    clock: Arc<Clock>,
    commits: Histogram,
    closed: CancellationToken,
}

fn unknown() -> Status {
    Status::unavailable("the leader lost its quorum or its place before it knew the outcome")
}

impl Writer {
    async fn write(&self, commands: Vec<Bytes>, claims: Vec<Claim>) -> Result<Results, Status> {
        let batch = Batch { at: self.clock.now().0, commands };
        let (raft, leader) = (self.raft.clone(), self.leader);
        let write = async move {
            let _claims = claims;
            let (responder, response) = ProgressResponder::complete_only();
            raft.write(Proposal(batch.encode_to_vec().into())).with_leader(leader).responder(responder).await.ok()?;
            Some(response.await.ok()?.ok()?.data)
        };
        let (mut write, began) = (Box::pin(self.closed.clone().run_until_cancelled_owned(write)), Instant::now());
        let written = tokio::time::timeout(COMMIT_TIMEOUT, &mut write).await;
        self.commits.observe(began.elapsed().as_secs_f64());
        if written.is_err() {
            // The entry may yet be applied, so the claims outlast the callers' patience.
            tokio::spawn(write);
        }
        written.ok().flatten().flatten().ok_or_else(unknown)
    }

    async fn drain(self, mut others: mpsc::Receiver<Queued>, mut submissions: mpsc::Receiver<Queued>) {
        let slots = Arc::new(Semaphore::new(ENTRIES_IN_FLIGHT));
        while let Ok(slot) = slots.clone().acquire_owned().await
            && let Some(mut batch) = gather(&mut others, &mut submissions).await
        {
            let commands = batch.iter_mut().map(|queued| std::mem::take(&mut queued.bytes)).collect();
            let claims = batch.iter_mut().filter_map(|queued| queued.claim.take()).collect();
            let writer = self.clone();
            tokio::spawn(async move {
                let mut results = writer.write(commands, claims).await.map(Vec::into_iter);
                for queued in batch {
                    let _ = queued.answer.send(results.as_mut().ok().and_then(Iterator::next).ok_or_else(unknown));
                }
                drop(slot);
            });
        }
    }
}

impl Proposer {
    pub fn start(controller: &Controller, term: u64, clock: Arc<Clock>, closed: &CancellationToken) -> Proposer {
        let ((others, first), (submissions, second)) = (Queue::new(), Queue::new());
        let (raft, commits) = (controller.raft.clone(), controller.meters.commits.clone());
        let leader = LeaderId { term, node_id: controller.identity.controller_id };
        let writer = Writer { raft, leader, clock, commits, closed: closed.clone() };
        tokio::spawn(closed.clone().run_until_cancelled_owned(writer.clone().drain(first, second)));
        Proposer { writer, submissions, others, claims: Claims::default() }
    }

    /// Waits until no other call with this key is in progress.
    pub async fn claim(&self, request: &RequestKey) -> Result<Claim, Status> {
        let claimed = tokio::time::timeout(COMMIT_TIMEOUT, self.claims.take(request.key)).await;
        claimed.map_err(|_| Status::unavailable("an earlier try of this request is still in progress"))
    }

    /// Returns once the command is on a majority's disks and has been applied. After an error it may still be.
    pub async fn propose(&self, command: &Command) -> Answer {
        self.propose_claimed(command, None).await
    }

    /// [`Proposer::propose`] for a call with a request key. The claim is held while the outcome is open.
    pub async fn propose_claimed(&self, command: &Command, claim: Option<Claim>) -> Answer {
        let jobs = jobs_made(command);
        let queue = if jobs > 0 { &self.submissions } else { &self.others };
        queue.offer(codec::encode_command(command), jobs, claim)?.await.map_err(|_| unknown())?
    }

    /// Logs the time alone, for an entry to come that carries none.
    pub async fn log_time(&self) -> Result<(), Status> {
        self.writer.write(Vec::new(), Vec::new()).await.map(drop)
    }

    /// Logs the planner's commands, in order and ahead of the queue.
    pub async fn propose_plan(&self, commands: &[Command]) -> Result<Results, Status> {
        let mut encoded = commands.iter().map(codec::encode_command).peekable();
        let mut results = Vec::new();
        while encoded.peek().is_some() {
            let mut bytes = 0;
            let next = || encoded.next_if(|_| bytes < ENTRY_BYTES).inspect(|command| bytes += command.len());
            let entry = std::iter::from_fn(next).collect();
            results.extend(self.writer.write(entry, Vec::new()).await?);
        }
        Ok(results)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_flood_of_arrays_is_shed_and_holds_up_no_other_call() {
        let ((others, mut first), (submissions, mut second)) = (Queue::new(), Queue::new());
        let array = || submissions.offer("array".into(), 1_000, None).map(drop);
        assert_eq!(std::iter::repeat_with(array).take_while(Result::is_ok).count(), QUEUE_JOBS / 1_000);
        let refusal = array().unwrap_err();
        assert_eq!(refusal.code(), tonic::Code::Unavailable);
        assert!(refusal.metadata().contains_key(rackem_proto::RETRY_AFTER_HEADER));

        others.offer("cancel".into(), 0, None).unwrap();
        let entry = gather(&mut first, &mut second).await.unwrap();
        assert_eq!(Vec::from_iter(entry.iter().map(|queued| &queued.bytes)), ["cancel", "array", "array"]);
        // Their callers have hung up, and they take room all the same until they are answered.
        assert!(array().is_err());
        drop(entry);
        assert!(array().is_ok());
    }
}
