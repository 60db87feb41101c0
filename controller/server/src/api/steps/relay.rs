//! One call of RunStep: gets the step's layout, follows its nodes, and passes things both ways.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use rackem_proto::api::run_step_response::Item;
use rackem_proto::api::{self as pb, StepEnd, StepInput, StepLayout, run_step_request};
use rackem_proto::node::from_supervisor::Message as Answer;
use rackem_proto::node::to_supervisor::Message;
use rackem_proto::node::{self, StepProgress};
use rackem_proto::slurm;
use rackem_state::{AttemptId, Liveness, NodeName};
use rackem_topology::hostlist;
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tonic::{Status, Streaming};

use super::gang::Gang;
use super::supervisors::{RETRY_INTERVAL, Supervisors};
use super::wishes::Wishes;
use crate::api::views;
use crate::link::Tunnel;

/// Running, waiting, or waiting for their callers to come back.
const STEPS: usize = 100_000;
const JOB_ENDED: &str = "the job has ended there";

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
                self.await_return().await;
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

    async fn conduct(&self) -> StepEnd {
        let layout = match self.layout().await {
            Ok(layout) => layout,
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
        let (reports, inbox) = mpsc::channel(16);
        let open = self.common_part(&layout);
        let followers = (0..layout.nodes.len()).map(|place| self.follow(&layout, place, &open, &reports));
        tokio::join!(self.judge(&layout, inbox), futures_util::future::join_all(followers)).0
    }

    async fn layout(&self) -> Result<StepLayout, String> {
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

    /// What all of the step's nodes are told alike.
    fn common_part(&self, layout: &StepLayout) -> node::Open {
        let (state, names) = (self.supervisors.controller.state(), layout.nodes.iter().map(|node| &node.name));
        let job = state.live_job(self.supervisors.id);
        let first = names.clone().next().and_then(|name| state.node(&name.parse().ok()?));
        let mut slurm_variables =
            job.map(|job| slurm::job_variables(&views::job(job, None, false))).unwrap_or_default();
        slurm_variables.extend(slurm::step_variables(layout, hostlist::compress(names)));
        node::Open {
            step: layout.step,
            spec: Some(self.spec.clone()),
            nodes: layout.nodes.len() as u32,
            tasks: layout.nodes.iter().map(|node| node.ranks.len() as u32).sum(),
            master_address: first.map(|node| node.inventory.address.clone()).unwrap_or_default(),
            master_port: job.and_then(|job| job.attempt()).map_or(0, |attempt| attempt.master_port),
            slurm_variables,
            ..Default::default()
        }
    }

    /// Rank 0 is on the first node.
    fn takes_input(&self, place: usize) -> bool {
        match self.spec.input() {
            _ if self.spec.terminal => place == 0,
            StepInput::All => true,
            StepInput::First => place == 0,
            StepInput::Unspecified => false,
        }
    }

    async fn judge(&self, layout: &StepLayout, mut inbox: mpsc::Receiver<(usize, StepProgress)>) -> StepEnd {
        let (mut gang, mut wishes) = (Gang::new(layout, |place| self.takes_input(place)), self.wishes.subscribe());
        loop {
            let exits = tokio::select! {
                Some((place, progress)) = inbox.recv() => gang.hear(place, progress),
                // The nodes may have taken this input from an earlier call.
                _ = wishes.changed() => Vec::new(),
            };
            let (orders, mut taken) = ((gang.may_go(), gang.must_halt(self.spec.kill_on_bad_exit)), None);
            self.wishes.send_if_modified(|wishes| {
                taken = wishes.forget_input(gang.input_taken());
                let before = (wishes.go, wishes.halt);
                (wishes.go, wishes.halt) = orders;
                before != orders
            });
            for item in exits.into_iter().map(Item::Exit).chain(taken.map(Item::InputTaken)) {
                self.send(item).await;
            }
            if let Some(end) = gang.end() {
                return end;
            }
        }
    }

    /// Until the node's part has ended, or the node is lost.
    async fn follow(
        &self,
        layout: &StepLayout,
        place: usize,
        common: &node::Open,
        reports: &mpsc::Sender<(usize, StepProgress)>,
    ) {
        let own = &layout.nodes[place];
        let streams = own.ranks.iter().flat_map(|rank| [(*rank, false), (*rank, true)]);
        let mut offsets = BTreeMap::from_iter(streams.filter_map(|stream| Some((stream, *self.resume.get(&stream)?))));
        while let Ok(name) = own.name.parse::<NodeName>() {
            let resume = offsets.iter().map(|(&(rank, stderr), &offset)| pb::OutputPosition { rank, stderr, offset });
            let open =
                node::Open { own: Some(own.clone()), place: place as u32, resume: resume.collect(), ..common.clone() };
            let called = self.supervisors.call(&name, &Message::Open(open)).await;
            let Some((Tunnel { down, mut up }, first)) = called else { break };
            let hear = async {
                let mut next = Some(first);
                while let Some(answer) = next {
                    match answer {
                        Answer::Chunk(chunk) => {
                            let at = chunk.position.unwrap_or_default();
                            offsets.insert((at.rank, at.stderr), at.offset.saturating_add(chunk.data.len() as u64));
                            self.send(Item::Chunk(chunk)).await;
                        }
                        Answer::Gap(gap) => self.send(Item::Gap(format!("{name}: {gap}"))).await,
                        Answer::Progress(progress) => {
                            let has_ended = progress.ended;
                            let _ = reports.send((place, progress)).await;
                            if has_ended {
                                return true;
                            }
                        }
                        _ => {}
                    }
                    next = up.next().await;
                }
                false
            };
            let tell = async {
                let (mut wishes, mut told) = (self.wishes.subscribe(), None);
                let mut offset = self.takes_input(place).then_some(0);
                loop {
                    let (steer, input) = {
                        let now = wishes.borrow_and_update();
                        (now.steer(), offset.and_then(|offset| now.input_after(offset)))
                    };
                    if told.replace(steer.clone()).as_ref() != Some(&steer) {
                        down.send(Message::Steer(steer)).await;
                    }
                    if let Some(chunk) = input {
                        offset = (!chunk.end).then(|| chunk.offset + chunk.data.len() as u64);
                        down.send(Message::Input(chunk)).await;
                    }
                    let _ = wishes.changed().await;
                }
            };
            tokio::select! {
                has_ended = hear => if has_ended { return },
                () = tell => {}
                () = self.supervisors.until_down(&name) => break,
            }
            sleep(RETRY_INTERVAL).await;
        }
        let lost = StepProgress { failure: Some(failed(JOB_ENDED)), ended: true, ..Default::default() };
        let _ = reports.send((place, lost)).await;
    }
}
