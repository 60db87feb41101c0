//! One call of RunStep: its caller, the step's layout, and its end.

mod nodes;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use rackem_proto::api::run_step_response::Item;
use rackem_proto::api::{self as pb, StepEnd, StepLayout, run_step_request};
use rackem_proto::node;
use rackem_proto::node::from_supervisor::Message as Answer;
use rackem_proto::node::to_supervisor::Message;
use rackem_state::Span;
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tonic::{Status, Streaming};

use super::absence::{TICK, silence_counts};
use super::callers::Presence;
use super::supervisors::{LOSS_INTERVAL, RETRY_INTERVAL, Supervisors};
use super::wishes::Wishes;

type Client = mpsc::Sender<Result<pb::RunStepResponse, Status>>;

pub struct Relay {
    supervisors: Supervisors,
    allot: node::Allot,
    spec: pb::StepSpec,
    resume: BTreeMap<(u32, bool), u64>,
    layout: OnceLock<StepLayout>,
    /// Of all the step's nodes, once it has ended on each.
    usage: OnceLock<pb::Usage>,
    /// Dropped to end the call.
    client: Mutex<Option<Client>>,
    /// The caller is one of the job's own processes.
    is_inside: bool,
    pub wishes: watch::Sender<Wishes>,
}

fn failed(cause: impl Into<String>) -> StepEnd {
    StepEnd { status: 1, failure: Some(cause.into()), out_of_memory: false }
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
            usage: OnceLock::new(),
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
        let _present = self.allot.ends_job.then(|| office.steps.attend(key.0.job, Presence::Holding));
        let replaced = CancellationToken::new();
        office.steps.steps().insert(key.clone(), replaced.clone()).inspect(CancellationToken::cancel);
        tokio::select! {
            () = self.attend(requests) => {}
            () = replaced.cancelled() => self.hang_up(Some(Status::unavailable("the step has had another call"))),
            () = office.closed.cancelled() => self.hang_up(Some(Status::unavailable("the leader changed"))),
        }
        let mut table = office.steps.steps();
        if !replaced.is_cancelled() {
            table.remove(&key);
        }
    }

    async fn attend(&self, requests: Streaming<pb::RunStepRequest>) {
        let mut ending = StepEnd::default();
        let conduct = async {
            let end = self.conduct().await;
            ending.clone_from(&end);
            self.send(Item::Ended(end)).await;
            std::future::pending().await
        };
        let done = tokio::select! {
            biased;
            done = self.listen(requests) => done,
            never = conduct => never,
        };
        let key = self.allot.key.clone();
        match done {
            Ok(status) => {
                let vacated =
                    self.supervisors.vacate(key, StepEnd { status, ..ending }, self.usage.get().copied()).await;
                self.hang_up(None);
                match vacated {
                    Some(layout) => self.supervisors.forget(&layout).await,
                    None => self.forget_beyond_restarts().await,
                }
            }
            Err(status) => {
                self.hang_up(Some(status));
                let policy = self.supervisors.controller.state().policy().clone();
                tokio::select! {
                    () = self.await_return(if self.is_inside { policy.node_timeout } else { policy.lost_timeout }) => {}
                    () = self.await_end(policy.node_timeout), if !self.is_inside => {}
                }
                self.supervisors.abandon(key).await;
                self.forget_beyond_restarts().await;
            }
        }
    }

    /// Stops the step, if the first node may have restarted and lost its own record of that.
    async fn forget_beyond_restarts(&self) {
        if !self.supervisors.may_have_lost_steps() {
            return;
        }
        match self.layout.get() {
            Some(layout) => self.supervisors.forget(layout).await,
            None => self.supervisors.forget_where(|key| key == self.allot.key).await,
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

    /// Returns once a caller that has gone has had this long to come back.
    async fn await_return(&self, patience: Span) {
        let Supervisors { controller, id, .. } = &self.supervisors;
        let mut left = Duration::from(patience);
        while !left.is_zero() {
            let tick = left.min(TICK);
            sleep(tick).await;
            if silence_counts(&controller.state(), id.job) {
                left -= tick;
            }
        }
    }

    /// A step that has ended keeps others waiting, so its caller gets less time. Its output is left on the nodes.
    async fn await_end(&self, patience: Span) {
        let Some(layout) = self.layout.get().filter(|layout| !layout.nodes.is_empty()) else {
            return std::future::pending().await;
        };
        self.follow_all(layout, false).await;
        self.await_return(patience).await;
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

    async fn until_roster_differs(&self, roster: &[node::RosterNode]) {
        while self.supervisors.roster() == roster {
            sleep(LOSS_INTERVAL).await;
        }
    }

    async fn tell_of_silence(&self) -> Infallible {
        let first = self.supervisors.until_first_is_silent().await;
        self.send(Item::Waiting(format!("{first}, which starts the job's steps, is not answering"))).await;
        std::future::pending().await
    }

    async fn allot(&self) -> Result<StepLayout, String> {
        loop {
            let roster = self.supervisors.roster();
            let allot = Message::Allot(node::Allot { roster: roster.clone(), ..self.allot.clone() });
            let answered = tokio::select! {
                answered = self.supervisors.call_first(&allot) => answered,
                never = self.tell_of_silence() => match never {},
            };
            let (mut tunnel, first) = answered.ok_or_else(|| match self.supervisors.roster().is_empty() {
                true => "the job has ended",
                false => "the job's first node, which starts its steps, has stopped",
            })?;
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
                    () = self.until_roster_differs(&roster), if !roster.is_empty() => None,
                    _ = wishes.wait_for(Wishes::calls_off) => {
                        return Err("the step was stopped while it waited".into());
                    }
                };
            }
            sleep(RETRY_INTERVAL).await;
        }
    }
}
