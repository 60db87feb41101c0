//! One call of RunStep: its caller, the step's layout, and its end.

mod nodes;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use rackem_proto::api::run_step_response::Item;
use rackem_proto::api::{self as pb, StepEnd, StepLayout, run_step_request};
use rackem_proto::node;
use rackem_proto::node::from_supervisor::Message as Answer;
use rackem_proto::node::to_supervisor::Message;

use rackem_state::{AttemptId, Liveness};

use tokio::sync::{mpsc, watch};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tonic::{Status, Streaming};

use super::supervisors::{RETRY_INTERVAL, Supervisors};
use super::wishes::Wishes;

/// Running, waiting, or waiting for their callers to come back.
const STEPS: usize = 100_000;
type Client = mpsc::Sender<Result<pb::RunStepResponse, Status>>;

/// Each step's latest call. A new one ends the last, and so keeps it from giving the step up.
#[derive(Default)]
pub struct Callers(Mutex<BTreeMap<(AttemptId, String), CancellationToken>>);

impl Callers {
    pub fn check_room(&self) -> Result<(), Status> {
        match self.table().len() < STEPS {
            true => Ok(()),
            false => Err(Status::unavailable(format!("the leader is at its limit of {STEPS} steps"))),
        }
    }

    fn table(&self) -> MutexGuard<'_, BTreeMap<(AttemptId, String), CancellationToken>> {
        self.0.lock().expect("a panic stops the process")
    }
}

pub struct Relay {
    supervisors: Supervisors,
    allot: node::Allot,
    spec: pb::StepSpec,
    resume: BTreeMap<(u32, bool), u64>,
    layout: OnceLock<StepLayout>,
    /// Dropped to end the call.
    client: Mutex<Option<Client>>,
    /// The caller is one of the job's own processes.
    is_inside: bool,
    pub wishes: watch::Sender<Wishes>,
}

fn failed(cause: impl Into<String>) -> StepEnd {
    StepEnd { status: 1, failure: Some(cause.into()) }
}

impl Relay {
    pub fn new(
        supervisors: Supervisors,
        allot: node::Allot,
        spec: pb::StepSpec,
        resume: Vec<pb::OutputPosition>,
        client: Client,
        is_inside: bool,
    ) -> Relay {
        let resume = resume.into_iter().map(|at| ((at.rank, at.stderr), at.offset)).collect();
        Relay {
            supervisors,
            allot,
            spec,
            resume,
            layout: OnceLock::new(),
            client: Mutex::new(Some(client)),
            is_inside,
            wishes: Default::default(),
        }
    }

    fn client(&self) -> MutexGuard<'_, Option<Client>> {
        self.client.lock().expect("a panic stops the process")
    }

    async fn send(&self, item: Item) {
        let client = self.client().clone();
        if let Some(client) = client {
            let _ = client.send(Ok(pb::RunStepResponse { item: Some(item) })).await;
        }
    }

    /// Ends the call. Its last word waits for a slow caller on a task of its own.
    fn hang_up(&self, status: Option<Status>) {
        if let Some((client, status)) = self.client().take().zip(status) {
            tokio::spawn(async move { client.send(Err(status)).await });
        }
    }

    pub async fn run(self: Arc<Self>, requests: Streaming<pb::RunStepRequest>) {
        let (office, key) = (&self.supervisors.office, (self.supervisors.id, self.allot.key.clone()));
        let replaced = CancellationToken::new();
        office.steps.table().insert(key.clone(), replaced.clone()).inspect(CancellationToken::cancel);
        tokio::select! {
            () = self.attend(requests) => {}
            () = replaced.cancelled() => self.hang_up(Some(Status::unavailable("the step has had another call"))),
            () = office.closed.cancelled() => self.hang_up(Some(Status::unavailable("the leader changed"))),
        }
        let mut table = office.steps.table();
        if !replaced.is_cancelled() {
            table.remove(&key);
        }
    }

    async fn attend(&self, requests: Streaming<pb::RunStepRequest>) {
        let mut cause = None;
        let conduct = async {
            let end = self.conduct().await;
            cause.clone_from(&end.failure);
            self.send(Item::Ended(end)).await;
            std::future::pending().await
        };
        let done = tokio::select! {
            biased;
            done = self.listen(requests) => done,
            never = conduct => never,
        };
        let end = match done {
            Ok(status) => StepEnd { status, failure: cause },
            Err(status) => {
                self.hang_up(Some(status));
                tokio::select! {
                    () = self.await_return() => {}
                    () = self.await_end(), if !self.is_inside => {}
                }
                failed("the command that ran its step has gone")
            }
        };
        let vacate = Message::Vacate(node::Vacate { key: self.allot.key.clone(), end: Some(end) });
        let vacated = self.supervisors.call_first(&vacate).await.map(|(_, answer)| answer);
        self.hang_up(None);
        if let Some(Answer::Layout(StepLayout { step, nodes })) = vacated {
            let names = nodes.iter().filter_map(|node| node.name.parse().ok());
            let forget = |name| async move { drop(self.supervisors.call(&name, &Message::Forget(step)).await) };
            futures_util::future::join_all(names.map(forget)).await;
        }
    }

    /// Gives the status with which the caller is done. An error if it has gone, or has broken the rules.
    async fn listen(&self, mut requests: Streaming<pb::RunStepRequest>) -> Result<u32, Status> {
        loop {
            if let Some(status) = self.wishes.borrow().control.done {
                return Ok(status);
            }
            let request = requests.message().await.map_err(|broken| Status::unavailable(broken.message()))?;
            let mut taken = Ok(());
            match request.ok_or_else(|| Status::cancelled("the caller has closed its side"))?.item {
                Some(run_step_request::Item::Control(control)) => {
                    self.wishes.send_modify(|wishes| wishes.control(control))
                }
                Some(run_step_request::Item::Input(chunk)) => {
                    self.wishes.send_modify(|wishes| taken = wishes.add_input(chunk))
                }
                Some(run_step_request::Item::Start(_)) => return Err(Status::invalid_argument("a call has one start")),
                None => {}
            }
            taken?;
        }
    }

    /// Returns once a caller that has gone has had its time to come back. One inside the job is not
    /// blamed for a time in which the job's first node could not be heard either.
    async fn await_return(&self) {
        let Supervisors { controller, .. } = &self.supervisors;
        let policy = controller.state().policy().clone();
        let is_heard = || {
            let first = self.supervisors.nodes().into_iter().next();
            first.is_none_or(|name| controller.state().node(&name).is_none_or(|node| node.liveness == Liveness::Alive))
        };
        loop {
            let was_heard = is_heard();
            sleep(if self.is_inside { policy.node_timeout } else { policy.lost_timeout }.into()).await;
            if !self.is_inside || (was_heard && is_heard()) {
                return;
            }
        }
    }

    /// A step that has ended keeps others waiting, so its caller gets less time. Its output is left on the nodes.
    async fn await_end(&self) {
        let Some(layout) = self.layout.get().filter(|layout| !layout.nodes.is_empty()) else {
            return std::future::pending().await;
        };
        self.follow_all(layout, false).await;
        let patience = self.supervisors.controller.state().policy().node_timeout;
        sleep(patience.into()).await;
    }

    async fn conduct(&self) -> StepEnd {
        let layout = match self.allot().await {
            Ok(layout) => self.layout.get_or_init(|| layout),
            Err(cause) => return failed(cause),
        };
        self.send(Item::Layout(layout.clone())).await;
        if layout.nodes.is_empty() {
            let id = self.supervisors.id;
            let is_over = |state: &Arc<rackem_state::State>| {
                state.live_job(id).and_then(|job| job.attempt()).is_none_or(|attempt| attempt.stopped.is_some())
            };
            let _ = self.supervisors.controller.states.clone().wait_for(is_over).await.map(drop);
            return failed("the job has been stopped");
        }
        self.follow_all(layout, true).await
    }

    async fn allot(&self) -> Result<StepLayout, String> {
        let allot = Message::Allot(self.allot.clone());
        loop {
            let (mut tunnel, first) = self.supervisors.call_first(&allot).await.ok_or("the job has ended")?;
            let mut next = Some(first);
            while let Some(answer) = next {
                match answer {
                    Answer::Layout(layout) => return Ok(layout),
                    Answer::Refusal(cause) => return Err(cause),
                    Answer::Waiting(cause) => self.send(Item::Waiting(cause)).await,
                    _ => {}
                }
                let mut wishes = self.wishes.subscribe();
                next = tokio::select! {
                    next = tunnel.up.next() => next,
                    _ = wishes.wait_for(Wishes::calls_off) => {
                        return Err("the step was stopped while it waited".into());
                    }
                };
            }
            sleep(RETRY_INTERVAL).await;
        }
    }
}
