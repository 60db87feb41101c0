//! Running a step in a job. It goes on through a failover, with no input or output lost or repeated.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt};
use rackem_proto::{INPUT_WINDOW_BYTES, STEP_SIGNALS};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tonic::metadata::MetadataMap;
use tonic::{Extensions, Request, Status, Streaming};

use crate::api::run_step_response::Item;
use crate::api::{
    InputChunk, OutputPosition, ProbeLeaderRequest, ProbeLeaderResponse, RunStepRequest, RunStepResponse, StepControl,
    StepEnd, StepLayout, StepSignal, StepSpec, StepStart, TaskExit, run_step_request,
};
use crate::connection::{Stub, is_transient, refused};
use crate::streams::{RECONNECT_PAUSE, Sink, produce};
use crate::{Client, Error};

/// How often a call whose events are not being read is checked.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// A shell's status for SIGKILL.
const KILLED: u32 = 137;

/// What happens in a step.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum StepEvent {
    /// Other steps have what it needs. It starts once they have ended.
    Waiting(String),
    /// Its number, nodes and ranks. This comes before any output.
    Placed(StepLayout),
    /// Bytes as a task wrote them. They may stop in the middle of a line.
    Data {
        /// The task's rank in the step.
        rank: u32,
        /// A terminal has no standard error of its own.
        stderr: bool,
        /// The bytes.
        bytes: Vec<u8>,
    },
    /// Says what is missing, and why: some output, or what a job from before an upgrade cannot give.
    Gap(String),
    /// A task has ended.
    Exit(TaskExit),
    /// The last event.
    Ended(StepEnd),
}

#[derive(Default)]
struct Wishes {
    key: String,
    control: StepControl,
    /// What not every node has taken yet.
    input: InputChunk,
}

/// Steers a step. Clones share it, and nothing happens until the step's events are first polled.
#[derive(Clone)]
pub struct Step(watch::Sender<Wishes>);

impl Step {
    /// By which [`Client::kill_step`] finds it.
    pub fn key(&self) -> String {
        self.0.borrow().key.clone()
    }

    /// Adds to the tasks' standard input. It waits while they are far behind.
    pub async fn write(&self, mut bytes: &[u8]) {
        let mut wishes = self.0.subscribe();
        while !bytes.is_empty() && wishes.wait_for(|wishes| wishes.input.data.len() < INPUT_WINDOW_BYTES).await.is_ok()
        {
            self.0.send_modify(|Wishes { input, .. }| {
                let now;
                (now, bytes) = bytes.split_at(bytes.len().min(INPUT_WINDOW_BYTES - input.data.len()));
                input.data.extend(if input.end { &[] } else { now });
            });
        }
    }

    /// Ends the tasks' standard input.
    pub fn close_input(&self) {
        self.0.send_modify(|wishes| wishes.input.end = true);
    }

    /// Sets the size of its terminal.
    pub fn resize(&self, rows: u16, columns: u16) {
        self.0.send_modify(|Wishes { control, .. }| (control.rows, control.columns) = (rows.into(), columns.into()));
    }

    /// Sends the signal with this Linux number to each task's process, or to its whole `group`.
    pub fn signal(&self, signal: u32, group: bool) {
        self.0.send_modify(|Wishes { control: StepControl { signals, .. }, .. }| {
            signals.push(StepSignal { sequence: signals.last().map_or(0, |last| last.sequence) + 1, signal, group });
            signals.drain(..signals.len().saturating_sub(STEP_SIGNALS));
        });
    }

    /// SIGTERM, the job's grace, then SIGKILL.
    pub fn stop(&self) {
        self.0.send_modify(|wishes| wishes.control.stop = true);
    }

    /// SIGKILL at once.
    pub fn kill(&self) {
        self.0.send_modify(|wishes| wishes.control.kill = true);
    }

    /// Ends a step that has no tasks, with this status.
    pub fn finish(&self, status: u32) {
        self.0.send_modify(|wishes| _ = wishes.control.done.get_or_insert(status));
    }

    /// One call's requests: the start, and then every change, until the sender that comes with them is dropped.
    fn requests(&self, mut start: StepStart) -> (impl Stream<Item = RunStepRequest> + Send + use<>, mpsc::Sender<()>) {
        use run_step_request::Item;
        let (mut wishes, (keeper, mut dropped)) = (self.0.subscribe(), mpsc::channel(1));
        let mut told = start.control.insert(wishes.borrow().control.clone()).clone();
        let requests = produce(|sink| async move {
            sink.send(Item::Start(start)).await;
            let mut sent = Some(0);
            loop {
                let (control, chunk) = {
                    let Wishes { control, input, .. } = &*wishes.borrow_and_update();
                    let chunk = sent.map(|sent: u64| sent.max(input.offset)).map(|offset| {
                        let data = input.data.get((offset - input.offset) as usize..).unwrap_or_default().to_vec();
                        InputChunk { offset, data, end: input.end }
                    });
                    (control.clone(), chunk.filter(|chunk| chunk.end || !chunk.data.is_empty()))
                };
                if std::mem::replace(&mut told, control.clone()) != control {
                    sink.send(Item::Control(control)).await;
                }
                if let Some(chunk) = chunk {
                    sent = (!chunk.end).then(|| chunk.offset + chunk.data.len() as u64);
                    sink.send(Item::Input(chunk)).await;
                }
                tokio::select! {
                    Ok(()) = wishes.changed() => {}
                    _ = dropped.recv() => return Ok(()),
                }
            }
        });
        (requests.map(|item| RunStepRequest { item: item.ok() }), keeper)
    }
}

/// What earlier calls have brought, so that a new one repeats nothing.
#[derive(Default)]
struct Seen {
    offsets: BTreeMap<(u32, bool), u64>,
    exits: BTreeSet<u32>,
    is_waiting: bool,
    is_placed: bool,
    end: Option<StepEnd>,
    /// It waits for the reader, and counts as seen.
    undelivered: Option<StepEvent>,
}

impl Seen {
    fn news(&mut self, item: Item, step: &Step) -> Option<StepEvent> {
        match item {
            Item::Waiting(cause) => {
                (!std::mem::replace(&mut self.is_waiting, true)).then_some(StepEvent::Waiting(cause))
            }
            Item::Layout(layout) => {
                (!std::mem::replace(&mut self.is_placed, true)).then_some(StepEvent::Placed(layout))
            }
            Item::Gap(gap) => Some(StepEvent::Gap(gap)),
            Item::Exit(exit) => self.exits.insert(exit.rank).then_some(StepEvent::Exit(exit)),
            Item::Chunk(chunk) => {
                let OutputPosition { rank, stderr, offset, .. } = chunk.position.unwrap_or_default();
                self.offsets.insert((rank, stderr), offset + chunk.data.len() as u64);
                Some(StepEvent::Data { rank, stderr, bytes: chunk.data })
            }
            Item::InputTaken(offset) => {
                step.0.send_modify(|Wishes { input, .. }| {
                    let length = offset.saturating_sub(input.offset).min(input.data.len() as u64);
                    input.data.drain(..length as usize);
                    input.offset += length;
                });
                None
            }
            Item::Ended(end) => {
                step.finish(self.end.get_or_insert(end).status);
                None
            }
        }
    }
}

/// Notices the end of a call that is not being read. Its last word lies behind the output that it has buffered.
struct Lookout {
    /// The call's own connection.
    stub: Stub,
    metadata: MetadataMap,
    /// What its controller said just before the call.
    leadership: Option<ProbeLeaderResponse>,
    /// Closed once the transport has dropped the call's requests.
    keeper: mpsc::Sender<()>,
}

impl Lookout {
    async fn probe(&mut self) -> Result<ProbeLeaderResponse, Status> {
        let request = Request::from_parts(self.metadata.clone(), Extensions::default(), ProbeLeaderRequest {});
        Ok(self.stub.probe_leader(request).await?.into_inner())
    }

    async fn until_broken(&mut self, sink: &Sink<StepEvent>) {
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            if !sink.is_full() {
                continue;
            }
            if self.keeper.is_closed() || self.probe().await.is_ok_and(|now| Some(now) != self.leadership) {
                return;
            }
        }
    }
}

/// Passes one call's news on, until the call ends. Nothing is lost if this is dropped.
async fn pass_on(
    mut items: Streaming<RunStepResponse>,
    step: &Step,
    seen: &mut Seen,
    sink: &Sink<StepEvent>,
) -> Result<(), Status> {
    loop {
        sink.send_from(&mut seen.undelivered).await;
        let Some(response) = items.message().await? else { return Ok(()) };
        seen.undelivered = response.item.and_then(|item| seen.news(item, step));
    }
}

impl Client {
    /// Runs a step in this attempt of a job. For its owner and operators.
    ///
    /// Once the step has been taken, its events wait through any outage of the controllers. If they
    /// are dropped before [`StepEvent::Ended`], the step is stopped after a while. A reader that pauses
    /// holds the tasks' output up, and keeps the step for as long as its runtime runs.
    pub fn run_step(
        &self,
        job_id: u64,
        attempt: u32,
        spec: StepSpec,
    ) -> (Step, BoxStream<'static, Result<StepEvent, Error>>) {
        self.run_step_in_role(job_id, attempt, "", spec)
    }

    /// [`Client::run_step`], on the nodes of the role with this name and with its environment. An empty name, like
    /// `run_step` itself, means the job's first role.
    pub fn run_step_in_role(
        &self,
        job_id: u64,
        attempt: u32,
        role: &str,
        spec: StepSpec,
    ) -> (Step, BoxStream<'static, Result<StepEvent, Error>>) {
        let (key, role) = (hex::encode(rand::random::<[u8; 12]>()), role.into());
        self.call_step(StepStart { job_id, attempt, key, role, spec: Some(spec), ..Default::default() })
    }

    /// Kills the step with this key in place of its caller, who has gone, and waits until it has ended.
    pub async fn kill_step(&self, job_id: u64, attempt: u32, key: String) -> Result<(), Error> {
        self.kill_step_in_role(job_id, attempt, "", key).await
    }

    /// [`Client::kill_step`], for a step of [`Client::run_step_in_role`].
    pub async fn kill_step_in_role(&self, job_id: u64, attempt: u32, role: &str, key: String) -> Result<(), Error> {
        let start = StepStart { job_id, attempt, key, role: role.into(), ..Default::default() };
        let (step, mut events) = self.call_step(start);
        step.kill();
        while let Some(event) = events.next().await {
            // It has no tasks, or had not begun.
            if matches!(event?, StepEvent::Placed(layout) if layout.nodes.is_empty()) {
                step.finish(KILLED);
            }
        }
        Ok(())
    }

    fn call_step(&self, start: StepStart) -> (Step, BoxStream<'static, Result<StepEvent, Error>>) {
        let wishes = Wishes { key: start.key.clone(), ..Wishes::default() };
        let (client, step) = (self.clone(), Step(watch::Sender::new(wishes)));
        let steered = step.clone();
        let events = produce(|sink| async move {
            // A task of its own calls a new leader even while nobody polls the events. It ends when they are dropped.
            let mut task = JoinSet::new();
            task.spawn(client.attend_step(start, step, sink));
            task.join_all().await.into_iter().collect()
        });
        (steered, events)
    }

    async fn attend_step(self, start: StepStart, step: Step, sink: Sink<StepEvent>) -> Result<(), Error> {
        let mut seen = Seen::default();
        let followed = self.follow_step(start, &step, &mut seen, &sink).await;
        sink.send_from(&mut seen.undelivered).await;
        let finished = step.0.borrow().control.done.map(|status| StepEnd { status, ..StepEnd::default() });
        // Once it has ended, the job may be over before the call is.
        let Some(end) = seen.end.or(finished) else { return followed };
        sink.send(StepEvent::Ended(end)).await;
        Ok(())
    }

    async fn follow_step(
        mut self,
        mut start: StepStart,
        step: &Step,
        seen: &mut Seen,
        sink: &Sink<StepEvent>,
    ) -> Result<(), Error> {
        let steered = step.clone();
        let rpc = move |mut stub: Stub, request: Request<StepStart>| {
            let (metadata, extensions, start) = request.into_parts();
            let (requests, keeper) = steered.requests(start);
            let mut lookout = Lookout { stub: stub.clone(), metadata: metadata.clone(), leadership: None, keeper };
            async move {
                lookout.leadership = lookout.probe().await.ok();
                let answer = stub.run_step(Request::from_parts(metadata, extensions, requests)).await?;
                Ok(answer.map(|items| (items, lookout)))
            }
        };
        self.require_level_3(start.spec.as_ref().and_then(StepSpec::level_3_feature)).await?;
        loop {
            let (items, mut lookout) = self.call(start.clone(), rpc.clone()).await?;
            self = self.with_patience(Duration::MAX);
            tokio::select! {
                ended = pass_on(items, step, seen, sink) => match ended {
                    Ok(()) if step.0.borrow().control.done.is_some() => return Ok(()),
                    Err(status) if !is_transient(&status) => return Err(refused(&status)),
                    Ok(()) | Err(_) => {}
                },
                () = lookout.until_broken(sink) => {}
            }
            start.has_begun = seen.is_placed;
            let offsets = seen.offsets.iter();
            start.resume = offsets
                .map(|(&(rank, stderr), &offset)| OutputPosition { rank, stderr, offset, ..Default::default() })
                .collect();
            tokio::time::sleep(RECONNECT_PAUSE).await;
        }
    }
}
