//! Watching a job and reading its output. Both go on from where they were after a failover.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use tokio::sync::mpsc;

use crate::api::read_output_response::Item;
use crate::api::{Job, JobKind, OutputPosition, ReadOutputRequest, WatchJobRequest};
use crate::calls::rpc;
use crate::connection::{Stub, is_transient, refused};
use crate::{Client, Error};

pub(crate) const RECONNECT_PAUSE: Duration = Duration::from_millis(20);
/// The cluster remembers this many of a job's attempts.
const ATTEMPTS_KEPT: usize = 100;

/// Which output [`Client::output`] reads. The default is all that there is now.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct OutputOptions {
    /// Only this attempt's; otherwise every attempt's, oldest first.
    pub attempt: Option<u32>,
    /// Only this rank's. In a job with roles it counts within `role`, or else within the first.
    pub rank: Option<u32>,
    /// Only the tasks of the role with this name.
    pub role: Option<String>,
    /// Goes on until the job, or the chosen attempt, has ended.
    pub follow: bool,
    /// Only the last so many lines that each task has written so far. Without `attempt`, it begins with the last
    /// attempt that has started.
    pub tail: Option<u64>,
    /// In place of the tasks' output: what the operator's stall hook last printed on each node.
    pub stall_hook: bool,
}

/// A piece of a job's output.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Output {
    /// What follows is from the attempt with this number.
    Attempt(u32),
    /// The data that follows is from this role and launch, until the next of these or the next attempt.
    ///
    /// An attempt begins with no role and launch 0, so a job with no roles whose nodes start together has none of these.
    #[non_exhaustive]
    Origin {
        /// The name of the role within which ranks count.
        role: Option<String>,
        /// Tells apart the starts of one rank within an attempt. A later one is higher.
        launch: u32,
    },
    /// Bytes as a task wrote them. They may stop in the middle of a line.
    Data {
        /// The task's rank.
        rank: u32,
        /// Only if the job keeps standard error apart.
        stderr: bool,
        /// The bytes.
        bytes: Vec<u8>,
    },
    /// Says which output is missing, and why.
    Gap(String),
}

/// Turns a producer into a stream. The producer runs only while the stream is polled, and ends with it.
pub(crate) fn produce<T: Send + 'static, F>(producer: impl FnOnce(Sink<T>) -> F) -> BoxStream<'static, Result<T, Error>>
where
    F: Future<Output = Result<(), Error>> + Send + 'static,
{
    let (sender, mut items) = mpsc::channel(1);
    let running = producer(Sink(sender.clone()));
    let ending = futures_util::stream::once(async move {
        if let Err(error) = running.await {
            let _ = sender.send(Err(error)).await;
        }
    });
    let items = futures_util::stream::poll_fn(move |context| items.poll_recv(context));
    futures_util::stream::select(items, ending.filter_map(|()| std::future::ready(None))).boxed()
}

pub(crate) struct Sink<T>(mpsc::Sender<Result<T, Error>>);

impl<T> Sink<T> {
    pub(crate) async fn send(&self, item: T) {
        let _ = self.0.send(Ok(item)).await;
    }

    /// Takes the item, if there is one, only once there is room for it.
    pub(crate) async fn send_from(&self, item: &mut Option<T>) {
        if item.is_some()
            && let Ok(room) = self.0.reserve().await
            && let Some(item) = item.take()
        {
            room.send(Ok(item));
        }
    }

    pub(crate) fn is_full(&self) -> bool {
        self.0.capacity() == 0
    }
}

/// The roles of a batch job have no output of their own.
fn roles_with_ranks(job: &Job) -> Vec<String> {
    let spec = job.spec.iter().filter(|spec| spec.kind() == JobKind::Unspecified);
    spec.flat_map(|spec| &spec.roles).map(|role| role.name.clone()).collect()
}

impl Client {
    /// The job now, and again as it changes, until it has finished. A slow reader skips states.
    ///
    /// Once it has given the first, the stream waits through any outage of the controllers.
    pub fn watch(&self, job_id: u64) -> BoxStream<'static, Result<Job, Error>> {
        let mut client = self.clone();
        produce(|sink| async move {
            let mut last = None;
            loop {
                let mut updates = client.call(WatchJobRequest { job_id }, rpc!(watch_job)).await?;
                client = client.with_patience(Duration::MAX);
                loop {
                    match updates.message().await.map(|update| update.and_then(|update| update.job)) {
                        Ok(Some(job)) if last.as_ref() == Some(&job) => {}
                        Ok(Some(job)) => {
                            sink.send(last.insert(job).clone()).await;
                            if last.as_ref().is_some_and(|job| job.state().is_finished()) {
                                return Ok(());
                            }
                        }
                        Err(status) if !is_transient(&status) => return Err(refused(&status)),
                        Ok(None) | Err(_) => break,
                    }
                }
                tokio::time::sleep(RECONNECT_PAUSE).await;
            }
        })
    }

    /// Waits, through requeues and failovers, until the job has finished.
    pub async fn wait(&self, job_id: u64) -> Result<Job, Error> {
        self.wait_for(job_id, |_| false).await
    }

    /// Waits until the job is as `wanted`, or has finished.
    pub async fn wait_for(&self, job_id: u64, wanted: impl Fn(&Job) -> bool) -> Result<Job, Error> {
        let mut changes = self.watch(job_id);
        while let Some(job) = changes.try_next().await? {
            if wanted(&job) || job.state().is_finished() {
                return Ok(job);
            }
        }
        Err(Error::Unavailable("the watch ended before the job did".into()))
    }

    /// A job's output, with nothing lost or repeated by a failover. For its owner and operators.
    pub fn output(&self, job_id: u64, options: OutputOptions) -> BoxStream<'static, Result<Output, Error>> {
        let mut client = self.clone();
        produce(|sink| async move {
            let mut job = client.job(job_id).await?.value;
            let novelty = options.tail.map(|_| "--tail").or(options.stall_hook.then_some("--stall-hook"));
            client.require_level_3(novelty).await?;
            let last_started = job.attempts.iter().rfind(|one| one.started_at.is_some()).map_or(0, |one| one.attempt);
            let first = if options.tail.is_some() { last_started.max(1) } else { 1 };
            if options.follow {
                client = client.with_patience(Duration::MAX);
            }
            let (roles, mut next) = (roles_with_ranks(&job), options.attempt.unwrap_or(first));
            loop {
                if options.follow && job.attempt < next {
                    job = client.wait_for(job_id, |job| job.attempt >= next).await?;
                }
                if job.attempt < next && options.attempt.is_none() {
                    return Ok(());
                }
                let oldest = job.attempts.first().map_or(1, |oldest| oldest.attempt);
                if options.attempt.is_none() && next < oldest && job.attempts.len() >= ATTEMPTS_KEPT {
                    let gap = format!("attempts before {oldest} are too old to be listed, so their output is left out");
                    sink.send(Output::Gap(gap)).await;
                }
                // A restore skips attempt numbers.
                let later = job.attempts.iter().map(|attempt| attempt.attempt).find(|number| *number >= next);
                next = options.attempt.or(later).unwrap_or(next);
                let request = ReadOutputRequest {
                    job_id,
                    attempt: next,
                    rank: options.rank,
                    follow: options.follow,
                    resume: Vec::new(),
                    tail_bytes: 0,
                    tail_lines: options.tail.filter(|_| next <= last_started),
                    stall_hook: options.stall_hook,
                    role: options.role.clone().unwrap_or_default(),
                };
                client.attempt_output(request, &roles, &sink).await?;
                if options.attempt.is_some() {
                    return Ok(());
                }
                next += 1;
            }
        })
    }

    async fn attempt_output(
        &self,
        mut request: ReadOutputRequest,
        roles: &[String],
        sink: &Sink<Output>,
    ) -> Result<(), Error> {
        let (mut offsets, mut announcement) = (BTreeMap::new(), Some(Output::Attempt(request.attempt)));
        let mut origin = (None, 0);
        loop {
            let mut items = self.call(request.clone(), rpc!(read_output)).await?;
            if let Some(announcement) = announcement.take() {
                sink.send(announcement).await;
            }
            loop {
                match items.message().await.map(|message| message.map(|message| message.item)) {
                    Ok(None) => return Ok(()),
                    Ok(Some(None)) => {}
                    Ok(Some(Some(Item::Gap(gap)))) => sink.send(Output::Gap(gap)).await,
                    Ok(Some(Some(Item::Chunk(chunk)))) => {
                        let at @ OutputPosition { role, launch, rank, stderr, offset } =
                            chunk.position.unwrap_or_default();
                        let end = OutputPosition { offset: offset + chunk.data.len() as u64, ..at };
                        offsets.insert((role, launch, rank, stderr), end);
                        if chunk.data.is_empty() {
                            continue;
                        }
                        let name = roles.get(role as usize);
                        if std::mem::replace(&mut origin, (name, launch)) != (name, launch) {
                            sink.send(Output::Origin { role: name.cloned(), launch }).await;
                        }
                        sink.send(Output::Data { rank, stderr, bytes: chunk.data }).await;
                    }
                    Err(status) if is_transient(&status) => break,
                    Err(status) => return Err(refused(&status)),
                }
            }
            request.resume = offsets.values().copied().collect();
            tokio::time::sleep(RECONNECT_PAUSE).await;
        }
    }
}
