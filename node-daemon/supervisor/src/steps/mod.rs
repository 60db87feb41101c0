//! The steps that an attempt is asked for while it runs, on one node.
//!
//! They live here and not in the log, and calls from the leader only steer and follow them, so they
//! run on through the loss of the leader, the quorum or the daemon.

mod calls;
mod input;
mod layout;
mod ledger;
mod memory;
mod records;
mod step;
mod wiring;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

pub use calls::{Line, answer_calls};
use rackem_proto::api::{JobKind, SignalJobRequest, StepEnd, StepRecord};
use rackem_proto::node::from_supervisor::Message as Answer;
use rackem_proto::node::to_supervisor::Message;
use rackem_proto::node::{self as pb, StepProgress};
use rustix::process::WaitStatus;

use self::ledger::Ledger;
use self::memory::Kills;
use self::records::Records;
use self::step::Step;
use crate::first_step;
use crate::folder::AttemptFolder;
use crate::heartbeat;
use crate::mpi::{Hub, Sockets};
use crate::processes;
use crate::task::stage::{Part, Stage};
use crate::usage::{Exited, Meter, Processes};

/// Of all steps together, on one node.
const TASKS: usize = 1_024;
const SIGNALS_REMEMBERED: usize = 256;
const STOPPING: &str = "the job is stopping";

pub struct Steps {
    pub stage: Stage,
    /// Only on the first node, as are the next four.
    ledger: Option<Ledger>,
    records: Records,
    pub hub: Option<Hub>,
    /// Oldest first.
    waiting: Vec<(pb::Allot, Line)>,
    verdict: Option<StepEnd>,
    running: BTreeMap<u32, Step>,
    /// Of those that run here and have not been forgotten.
    keys: BTreeMap<u32, String>,
    forgotten: BTreeSet<u32>,
    /// Each request's id, and how many tasks got its signal.
    signals: VecDeque<(String, u32)>,
    /// What [`Steps::memory_kills`] counts of the steps that have been removed.
    past_memory_kills: Kills,
    folder: AttemptFolder,
    /// As of the last sample, or the last step's start.
    gpus: pb::GpuMeters,
    is_closed: bool,
}

/// A call has room for two answers, and none gets more this way.
fn say(line: &Line, answer: Answer) {
    let _ = line.try_send(answer);
}

impl Steps {
    pub fn new(stage: Stage, folder: AttemptFolder, mut hub: Option<Hub>) -> Steps {
        hub.iter_mut().for_each(|hub| hub.watch(&stage, Duration::ZERO));
        let launch = &stage.launch;
        let earlier_starts = launch.segment_attempt.saturating_sub(1);
        let ledger = || Ledger::new(stage.nodes.clone(), launch.rooms.clone()).after(earlier_starts);
        Steps {
            ledger: (launch.node_rank == 0).then(ledger),
            stage,
            records: Records::default(),
            hub,
            past_memory_kills: Kills::default(),
            folder,
            gpus: pb::GpuMeters::default(),
            waiting: Vec::new(),
            verdict: None,
            running: BTreeMap::new(),
            keys: BTreeMap::new(),
            forgotten: BTreeSet::new(),
            signals: VecDeque::new(),
            is_closed: false,
        }
    }

    fn is_session(&self) -> bool {
        self.ledger.is_some() && first_step::kind(&self.stage.launch) == JobKind::Session
    }

    /// The attempt is getting SIGTERM, so no step starts any more.
    pub fn close(&mut self) {
        self.is_closed = true;
        self.waiting.drain(..).for_each(|(_, line)| say(&line, Answer::Refusal(STOPPING.into())));
        self.running.values_mut().for_each(|step| step.call_off(STOPPING));
    }

    pub fn note_terminated(&mut self) {
        self.running.values_mut().for_each(Step::note_terminated);
    }

    /// No process of the attempt is left.
    pub fn finish(mut self) -> Steps {
        self.running.values_mut().for_each(|step| step.end(&self.folder));
        self.records.end_all();
        self
    }

    /// That within which the steps are numbered.
    fn role(&self) -> &str {
        let launch = &self.stage.launch;
        let has_command = first_step::kind(launch) == JobKind::Unspecified;
        launch.roles.get(launch.role as usize).filter(|_| has_command).map_or("", |role| &role.name)
    }

    pub fn records(&self) -> Vec<StepRecord> {
        self.records.list().into_iter().map(|record| StepRecord { role: self.role().into(), ..record }).collect()
    }

    /// Returns whether the process was a step's.
    pub fn count_exited(&mut self, child: &Exited) -> bool {
        self.running.values_mut().filter(|step| !step.has_ended()).any(|step| step.count_exited(child))
    }

    pub fn keep_within(&mut self, launch: &Meter) {
        self.running.values_mut().filter(|step| !step.has_ended()).for_each(|step| step.meter.host.keep_within(launch));
    }

    pub fn sample(&mut self, processes: &Processes, gpus: Option<pb::GpuMeters>) {
        if let Some(gpus) = gpus {
            self.gpus = gpus;
        }
        self.running.values_mut().filter(|step| !step.has_ended()).for_each(|step| step.sample(processes, &self.gpus));
    }

    /// Of the steps whose callers are not done with them.
    pub fn usage(&self) -> Vec<pb::StepUsage> {
        let of_step = |(number, step): (&u32, &Step)| pb::StepUsage {
            step: *number,
            role: self.role().into(),
            usage: Some(step.meter.usage()),
        };
        self.running.iter().take(rackem_proto::SAMPLED_STEPS).map(of_step).collect()
    }

    pub fn has_tasks(&self) -> bool {
        self.running.values().any(|step| step.size() > 0)
    }

    /// The kills for memory in all steps that have had a limit of their own.
    pub fn memory_kills(&self) -> Kills {
        self.running.values().fold(self.past_memory_kills, |all, step| all + step.memory_kills())
    }

    /// The attempt has passed its own limit.
    pub fn note_out_of_memory(&mut self) {
        self.running.values_mut().filter(|step| !step.has_ended()).for_each(|step| step.note_out_of_memory());
    }

    pub fn serve_mpi(&mut self, number: u32, sockets: Sockets) {
        let _ = self.running.get_mut(&number).map(|step| step.serve_mpi(&self.stage, sockets));
    }

    pub fn note_mpi(&mut self, number: u32) {
        if let Some(step) = self.running.get_mut(&number) {
            step.note_mpi();
        }
    }

    pub fn settle_rank(&mut self, number: u32, rank: u32) {
        if let Some(step) = self.running.get_mut(&number) {
            step.settle_rank(rank);
        }
    }

    pub fn serve_hub(&mut self) {
        self.hub.iter_mut().for_each(|hub| hub.serve(&self.stage));
    }

    pub fn fail(&mut self, number: u32, status: u32, cause: String) {
        let _ = self.running.get_mut(&number).map(|step| step.fail_unless_stopping(status, cause));
    }

    /// How a session has ended.
    pub fn take_verdict(&mut self) -> Option<StepEnd> {
        self.verdict.take()
    }

    /// The tasks of this step, or of all that have no terminal: a shell would die of a signal meant for a trainer.
    pub fn living(&self, number: Option<u32>) -> impl Iterator<Item = i32> {
        let chosen =
            self.running.iter().filter(move |(own, step)| number.map_or(!step.has_terminal(), |one| one == **own));
        chosen.flat_map(|(_, step)| step.living())
    }

    pub fn signal_once(&mut self, request: SignalJobRequest, targets: &[i32], line: Line) {
        let earlier = self.signals.iter().find(|(id, _)| !id.is_empty() && *id == request.request_id);
        let tasks = earlier.map(|(_, tasks)| *tasks).unwrap_or_else(|| {
            processes::signal_by_number(targets, request.signal);
            self.signals.push_front((request.request_id, targets.len() as u32));
            self.signals.truncate(SIGNALS_REMEMBERED);
            targets.len() as u32
        });
        say(&line, Answer::Done(tasks));
    }

    pub fn answer(&mut self, message: Message, line: Line) {
        match message {
            Message::Allot(_) | Message::Vacate(_) | Message::ListSteps(_) if self.ledger.is_none() => {
                say(&line, Answer::Elsewhere(self.stage.nodes.first().cloned().unwrap_or_default()));
            }
            Message::Allot(ask) => self.allot(ask, line, true),
            Message::Vacate(pb::Vacate { key, end, usage }) => {
                self.records.note_usage(&key, usage);
                self.records.end(&key, &end.clone().unwrap_or_default());
                let vacated = self.ledger.as_mut().and_then(|ledger| ledger.vacate(key));
                if vacated.as_ref().is_some_and(|(_, ends_job)| *ends_job) && self.is_session() {
                    self.verdict = end;
                }
                say(&line, vacated.map_or(Answer::Done(0), |(layout, _)| Answer::Layout(layout)));
                std::mem::take(&mut self.waiting).into_iter().for_each(|(ask, line)| self.allot(ask, line, false));
            }
            Message::ListSteps(_) => {
                let keys = self.ledger.iter().flat_map(Ledger::keys).cloned().collect();
                say(&line, Answer::Steps(pb::StepKeys { keys, records: self.records() }));
            }
            Message::ListParts(_) => {
                say(&line, Answer::Parts(pb::PartKeys { keys: self.keys.clone().into_iter().collect() }));
            }
            Message::Open(open) => self.open(open, line),
            Message::Forget(number) => {
                self.keys.remove(&number);
                self.forgotten.insert(number);
                if let Some(step) = self.running.get_mut(&number) {
                    step.is_forgotten = true;
                    step.stop(self.stage.launch.grace_ms);
                }
                say(&line, Answer::Done(0));
            }
            Message::Signal(_) | Message::Steer(_) | Message::Input(_) | Message::Connect(_) | Message::PortData(_) => {
            }
        }
    }

    fn allot(&mut self, ask: pb::Allot, line: Line, is_new: bool) {
        let Some(ledger) = self.ledger.as_mut().filter(|_| !line.is_closed()) else { return };
        let answer = match self.is_closed {
            true => ledger.find(&ask.key).map_or(ledger::Answer::Refused(STOPPING.into()), ledger::Answer::Layout),
            false => ledger.allot(&ask),
        };
        ledger.record(&ask.key).into_iter().for_each(|record| self.records.begin(&ask.key, record));
        self.waiting.retain(|(_, line)| !is_new || !line.is_closed());
        match answer {
            ledger::Answer::Layout(layout) => say(&line, Answer::Layout(layout)),
            ledger::Answer::Refused(cause) => say(&line, Answer::Refusal(cause)),
            ledger::Answer::Wait(_) if self.waiting.len() >= ledger::STEPS_AT_ONCE => {
                say(&line, Answer::Refusal(format!("at most {} steps can wait at once", ledger::STEPS_AT_ONCE)));
            }
            ledger::Answer::Wait(cause) => {
                if is_new {
                    say(&line, Answer::Waiting(cause));
                }
                self.waiting.push((ask, line));
            }
        }
    }

    fn open(&mut self, mut open: pb::Open, line: Line) {
        let (number, resume) = (open.step, std::mem::take(&mut open.resume));
        let part = Part { number: Some(number), spec: open.spec.take().unwrap_or_default(), open };
        let refusal = match self.running.contains_key(&number) {
            _ if self.forgotten.contains(&number) => Some("the step is over".to_owned()),
            true => None,
            false if self.is_closed => Some(STOPPING.into()),
            false => (self.running.values().map(Step::size).sum::<usize>() + part.ranks().len() > TASKS)
                .then(|| format!("a job's steps can have at most {TASKS} tasks on a node at once")),
        };
        if refusal.is_some() {
            let failure = Some(StepEnd { status: 1, failure: refusal, out_of_memory: false });
            return say(&line, Answer::Progress(StepProgress { failure, ended: true, ..Default::default() }));
        }
        self.keys.insert(number, part.open.key.clone());
        // The last sample may be a minute old.
        if let Ok(gpus) = rackem_disk::record::load(&self.folder.gpu_usage()) {
            self.gpus = gpus;
        }
        self.running
            .entry(number)
            .or_insert_with(|| Step::prepare(&self.stage, &part, &self.gpus))
            .attach(resume, line);
    }

    pub fn heard(&mut self, number: u32, place: usize, reply: Option<pb::TaskReply>) {
        let _ = self.running.get_mut(&number).map(|step| step.heard(place, reply));
    }

    pub fn steer(&mut self, number: u32, message: Message) {
        let _ = self.running.get_mut(&number).map(|step| step.steer(message));
    }

    pub fn reaped(&mut self, pid: i32, status: WaitStatus) {
        self.stage.spawner.take_if(|spawner| spawner.pid.as_raw_pid() == pid);
        self.hub.iter_mut().for_each(|hub| hub.reaped(&self.stage, pid));
        self.running.values_mut().any(|step| step.reaped(&self.stage, pid, status, self.is_closed));
    }

    /// Does all that is due, and gives the time until more may be.
    pub fn advance(&mut self) -> Option<u64> {
        let ended = |steps: &BTreeMap<u32, Step>| steps.values().filter(|step| step.has_ended()).count();
        let before = ended(&self.running);
        let left_ms = self.running.values_mut().filter_map(|step| step.advance(&self.stage, &self.folder)).min();
        let has_one_ended = ended(&self.running) > before;
        self.running.retain(|number, step| {
            let is_over = step.is_forgotten && step.has_ended();
            if is_over {
                self.past_memory_kills = self.past_memory_kills + step.memory_kills();
                crate::container::discard(&self.stage.plan, *number);
            }
            !is_over
        });
        if has_one_ended && first_step::kind(&self.stage.launch) != JobKind::Unspecified {
            heartbeat::reset(&self.stage.plan);
        }
        left_ms
    }
}
