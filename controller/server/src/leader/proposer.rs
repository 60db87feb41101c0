//! Packs commands into log entries. Whatever arrives while earlier entries are in flight shares the next.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use prometheus_client::metrics::histogram::Histogram;
use prost::Message;
use rackem_proto::store::Batch;
use rackem_state::{Command, Refusal, Reply};
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::Clock;
use crate::codec;
use crate::controller::Controller;
use crate::raft::{Proposal, Raft};

const ENTRIES_IN_FLIGHT: usize = 2;
const ENTRY_BYTES: usize = 512 << 10;
/// Calls beyond these are shed with a retryable error.
const QUEUE_COMMANDS: usize = 8_192;
const QUEUE_BYTES: usize = 64 << 20;
const COMMIT_TIMEOUT: Duration = Duration::from_secs(5);

type Results = Vec<Result<Reply, Refusal>>;
type Queued = (Bytes, oneshot::Sender<Result<Result<Reply, Refusal>, Status>>);

pub struct Proposer {
    writer: Writer,
    queue: mpsc::Sender<Queued>,
    room: Semaphore,
}

#[derive(Clone)]
struct Writer {
    raft: Raft,
    clock: Arc<Clock>,
    commits: Histogram,
    closed: CancellationToken,
}

fn unknown() -> Status {
    Status::unavailable("the leader lost its quorum or its place before it knew the outcome")
}

impl Writer {
    async fn write(&self, commands: Vec<Bytes>) -> Result<Results, Status> {
        let batch = Batch { at: self.clock.now().0, commands };
        let write = self.raft.client_write(Proposal(batch.encode_to_vec().into()));
        let began = Instant::now();
        let written = self.closed.run_until_cancelled(tokio::time::timeout(COMMIT_TIMEOUT, write)).await;
        self.commits.observe(began.elapsed().as_secs_f64());
        match written {
            Some(Ok(Ok(response))) => Ok(response.data),
            _ => Err(unknown()),
        }
    }

    async fn drain(self, mut queue: mpsc::Receiver<Queued>) {
        let slots = Arc::new(Semaphore::new(ENTRIES_IN_FLIGHT));
        while let Ok(slot) = slots.clone().acquire_owned().await
            && let Some(first) = queue.recv().await
        {
            let mut bytes = first.0.len();
            let mut batch = vec![first];
            while bytes < ENTRY_BYTES
                && let Ok(next) = queue.try_recv()
            {
                bytes += next.0.len();
                batch.push(next);
            }
            let (commands, callers): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
            let writer = self.clone();
            tokio::spawn(async move {
                let mut results = writer.write(commands).await.map(Vec::into_iter);
                for caller in callers {
                    let _ = caller.send(results.as_mut().ok().and_then(Iterator::next).ok_or_else(unknown));
                }
                drop(slot);
            });
        }
    }
}

impl Proposer {
    pub fn start(controller: &Controller, clock: Arc<Clock>, closed: &CancellationToken) -> Proposer {
        let (queue, queued) = mpsc::channel(QUEUE_COMMANDS);
        let (raft, commits) = (controller.raft.clone(), controller.meters.commits.clone());
        let writer = Writer { raft, clock, commits, closed: closed.clone() };
        tokio::spawn(closed.clone().run_until_cancelled_owned(writer.clone().drain(queued)));
        Proposer { writer, queue, room: Semaphore::new(QUEUE_BYTES) }
    }

    /// Returns once the command is on a majority's disks and has been applied. After an error it may still be.
    pub async fn propose(&self, command: &Command) -> Result<Result<Reply, Refusal>, Status> {
        let busy = || Status::unavailable("the leader has more requests than it can queue");
        let bytes = codec::encode_command(command);
        let _room = self.room.try_acquire_many(bytes.len() as u32).map_err(|_| busy())?;
        let (answer, answered) = oneshot::channel();
        self.queue.try_send((bytes, answer)).map_err(|_| if self.queue.is_closed() { unknown() } else { busy() })?;
        answered.await.map_err(|_| unknown())?
    }

    /// Logs the time alone, for an entry to come that carries none.
    pub async fn log_time(&self) -> Result<(), Status> {
        self.writer.write(Vec::new()).await.map(drop)
    }

    /// Logs the planner's commands, in order and ahead of the queue.
    pub async fn propose_plan(&self, commands: &[Command]) -> Result<Results, Status> {
        let mut encoded = commands.iter().map(codec::encode_command).peekable();
        let mut results = Vec::new();
        while encoded.peek().is_some() {
            let mut bytes = 0;
            let next = || encoded.next_if(|_| bytes < ENTRY_BYTES).inspect(|command| bytes += command.len());
            let entry = std::iter::from_fn(next).collect();
            results.extend(self.writer.write(entry).await?);
        }
        Ok(results)
    }
}
