//! Staying with a step: its terminal, input, signals, output and ending. `exec`, `run --pty` and `srun` share this.

mod files;
mod parts;
mod session;
pub mod shepherd;
mod terminal;

use std::time::Duration;

pub use files::Files;
use futures_util::TryStreamExt;
use futures_util::stream::BoxStream;
use rackem_client::api::{StepEnd, StepInput, StepLayout, StepSpec, TaskExit};
use rackem_client::{Client, Step, StepEvent};
use rustix::process::Signal;
pub use session::{hold, narrate, session, submit_unless_interrupted};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep_until};

use crate::exit::{Exit, Outcome, UNKNOWN};
use crate::show;
use crate::show::output::{Printer, Style};
use crate::signals::StopSignals;

/// When a gang crashes, all of its ranks do.
const FAILURES_NAMED: usize = 16;

#[derive(Default)]
pub struct Options {
    /// What messages begin with.
    pub program: &'static str,
    /// The one on whose nodes it runs. Empty is the job's first.
    pub role: String,
    pub label: bool,
    /// Bytes pass as they come, even if several tasks then share a line.
    pub unbuffered: bool,
    /// Says only what has gone wrong.
    pub quiet: bool,
    /// The rest are stopped this long after the first task has ended.
    pub wait: Option<Duration>,
    pub time_limit: Option<Duration>,
    pub files: Vec<Files>,
}

pub struct Ending {
    pub status: u8,
    /// Why the step did not start, or was cut short. It has not been printed.
    pub failure: Option<String>,
}

impl Ending {
    /// As one of rackem's own commands ends.
    pub fn into_outcome(self) -> Outcome {
        match self {
            Ending { status: 0, failure: None } => Ok(()),
            Ending { status, failure } => Err(Exit::new(status, failure.unwrap_or_default())),
        }
    }
}

impl From<StepEnd> for Ending {
    fn from(StepEnd { status, failure, .. }: StepEnd) -> Ending {
        Ending { status: status.min(255) as u8, failure }
    }
}

pub async fn run(client: &Client, job_id: u64, attempt: u32, spec: StepSpec, options: Options) -> Outcome<Ending> {
    let (has_terminal, ends_job) = (spec.terminal, spec.ends_job);
    let has_input = has_terminal || spec.input() != StepInput::Unspecified;
    // A session has its nodes already, and must not lose them to an outage of the controllers.
    let caller = if ends_job { client.with_patience(Duration::MAX) } else { client.clone() };
    let (step, events) = caller.run_step_in_role(job_id, attempt, &options.role, spec);
    let _shepherd = shepherd::Shepherd::start(job_id, attempt, &options.role, &step);
    let signals = pass_signals(&step, options.program)?;
    if has_terminal {
        terminal::pass_size(&step);
    }
    // A script's output is the job's, and an outage changes nothing in it.
    let (program, is_watched) = (options.program, !options.quiet && std::env::var_os("RACKEM_JOB_ID").is_none());
    let mut attendant = Attendant::new(&step, options, has_terminal);
    let placed = attendant.placed.clone();
    let input = async {
        // Until then a line that is typed is the shell's, and Ctrl-C is this process's.
        placed.notified().await;
        let input = async {
            if has_input {
                terminal::pass_input(&step, has_terminal).await
            }
        };
        let _ = tokio::join!(input, async { if has_terminal { terminal::pass_resizes(&step).await } else { Ok(()) } });
        std::future::pending().await
    };
    let ending = tokio::select! {
        ending = attendant.follow(events) => ending,
        exit = signals => Err(exit),
        never = input => never,
        never = session::tell_of_outages(client, program), if is_watched => match never {},
    };
    let (is_placed, was_stopped) = (attendant.layout.is_some(), attendant.was_stopped);
    attendant.leave();
    if ends_job && !is_placed {
        let _ = client.with_patience(Duration::ZERO).cancel(job_id).await;
    }
    if ends_job && ending.is_ok() && !was_stopped {
        session::linger(client, job_id).await;
    }
    // Tasks that are stopped with their job do not say why.
    if was_stopped
        && let Ok(job) = client.with_patience(Duration::ZERO).job(job_id).await.map(|job| job.value)
        && job.attempts.iter().any(|one| one.attempt == attempt && one.stopped_at.is_some())
        && !job.reason().is_empty()
    {
        return ending.map(|ending| Ending { failure: ending.failure.or(Some(session::ended(&job))), ..ending });
    }
    ending
}

/// Listens from now on. The future ends if the user gives up waiting.
fn pass_signals<'a>(step: &'a Step, program: &'a str) -> Outcome<impl Future<Output = Exit> + 'a> {
    let mut stops = StopSignals::listen()?;
    let passed = [Signal::USR1, Signal::USR2, Signal::QUIT].map(Signal::as_raw);
    let mut others =
        passed.map(|number| signal(SignalKind::from_raw(number))).into_iter().collect::<Result<Vec<_>, _>>()?;
    Ok(async move {
        let mut count = 0;
        loop {
            let other = futures_util::future::select_all(others.iter_mut().map(|one| Box::pin(one.recv())));
            let is_interrupt = tokio::select! {
                is_interrupt = stops.next_is_interrupt() => is_interrupt,
                (_, place, _) = other => {
                    step.signal(passed[place] as u32, false);
                    continue;
                }
            };
            // A job's stop and its script's trap may both send SIGTERM, and must leave the grace whole.
            if !is_interrupt {
                step.stop();
                continue;
            }
            count += 1;
            match count {
                1 => step.signal(Signal::INT.as_raw() as u32, true),
                2 => {
                    show::note(format_args!("{program}: killing the step; interrupt again to stop waiting for it"));
                    step.kill();
                }
                _ => return Exit::new(UNKNOWN, "interrupted; the step may not have stopped yet"),
            }
        }
    })
}

struct Attendant<'a> {
    step: &'a Step,
    options: Options,
    has_terminal: bool,
    raw: Option<terminal::Raw>,
    placed: std::sync::Arc<tokio::sync::Notify>,
    layout: Option<StepLayout>,
    /// `None` before the layout, and once the output has nowhere to go.
    printer: Option<Printer>,
    /// When the step is to be stopped, and why.
    deadline: Option<(Instant, &'static str)>,
    /// Why this process has stopped it.
    own_failure: Option<Ending>,
    failures: usize,
    was_stopped: bool,
    /// Not printed yet. They are held back while the terminal is raw.
    notes: Vec<String>,
}

impl<'a> Attendant<'a> {
    fn new(step: &'a Step, options: Options, has_terminal: bool) -> Attendant<'a> {
        Attendant {
            step,
            options,
            has_terminal,
            raw: None,
            placed: Default::default(),
            layout: None,
            printer: None,
            deadline: None,
            own_failure: None,
            failures: 0,
            was_stopped: false,
            notes: Vec::new(),
        }
    }

    fn note(&mut self, text: impl std::fmt::Display) {
        self.notes.push(format!("{}: {text}", self.options.program));
    }

    /// On another thread, so that the call is kept while a pager is not reading standard error.
    async fn print_notes(&mut self) {
        if self.raw.is_none() && !self.notes.is_empty() {
            let notes = std::mem::take(&mut self.notes);
            let _ = tokio::task::spawn_blocking(move || notes.iter().for_each(show::note)).await;
        }
    }

    fn leave(mut self) {
        self.raw = None;
        self.notes.iter().for_each(show::note);
    }

    fn give_up(&mut self, status: u8, failure: Option<String>) {
        self.own_failure.get_or_insert(Ending { status, failure });
        self.step.stop();
    }

    fn stop_after(&mut self, wait: Option<Duration>, why: &'static str) {
        self.deadline = self.deadline.into_iter().chain(wait.map(|wait| (Instant::now() + wait, why))).min();
    }

    async fn follow(&mut self, mut events: BoxStream<'_, Result<StepEvent, rackem_client::Error>>) -> Outcome<Ending> {
        loop {
            self.print_notes().await;
            let event = tokio::select! {
                event = events.try_next() => event?,
                () = sleep_until(self.deadline.map_or_else(Instant::now, |(at, _)| at)), if self.deadline.is_some() => {
                    let why = self.deadline.take().map_or("", |(_, why)| why);
                    self.note(format_args!("error: stopping the step: {why}"));
                    self.step.stop();
                    continue;
                }
            };
            match event.ok_or_else(|| Exit::new(UNKNOWN, "the step's end is unknown"))? {
                StepEvent::Waiting(cause) if !self.options.quiet => self.note(format_args!("the step waits: {cause}")),
                StepEvent::Placed(layout) => self.place(layout),
                StepEvent::Gap(gap) => self.note(gap),
                StepEvent::Data { rank, stderr, bytes } => {
                    let Some(printer) = &mut self.printer else { continue };
                    let printed = printer.add(rank, stderr, &bytes).await;
                    self.check(printed);
                }
                StepEvent::Exit(exit) => self.exited(exit),
                StepEvent::Ended(end) => {
                    if let Some(mut printer) = self.printer.take() {
                        self.check(printer.finish().await);
                    }
                    if self.failures > FAILURES_NAMED {
                        self.note(format!("error: {} tasks have failed in all", self.failures));
                    }
                    if end.out_of_memory && end.failure.is_none() {
                        self.note("error: out of memory: a process was killed for passing the job's limit");
                    }
                    return Ok(self.own_failure.take().unwrap_or(end.into()));
                }
                _ => {}
            }
        }
    }

    fn place(&mut self, layout: StepLayout) {
        let is_single = layout.nodes.iter().map(|node| node.ranks.len()).sum::<usize>() == 1;
        let whole_lines = !(is_single || self.options.unbuffered || self.has_terminal);
        let mut printer = Printer::new(Style { label: self.options.label && !self.has_terminal, whole_lines }, false);
        match self.options.files.iter().map(|files| files.open(&layout)).collect::<Result<Vec<_>, _>>() {
            Ok(files) => {
                printer.files = files.into_iter().flatten().collect();
                self.printer = Some(printer);
            }
            Err(error) => self.give_up(1, Some(format!("{error:#}"))),
        }
        self.stop_after(self.options.time_limit, "it has reached its time limit");
        (self.layout, self.raw) = (Some(layout), self.has_terminal.then(terminal::Raw::enter).flatten());
        self.placed.notify_one();
    }

    fn check(&mut self, printed: std::io::Result<()>) {
        let Err(error) = printed else { return };
        self.printer = None;
        match error.kind() {
            // As in `srun yes | head`.
            std::io::ErrorKind::BrokenPipe => self.give_up(128 + 13, None),
            _ => self.give_up(1, Some(format!("cannot write the step's output: {error}"))),
        }
    }

    fn exited(&mut self, TaskExit { rank, status, message, stopped }: TaskExit) {
        self.was_stopped |= stopped;
        self.stop_after(self.options.wait.filter(|_| !stopped), "a task ended, and the rest have had their --wait");
        // A shell's status is that of its last command, which its user has seen.
        if status == 0 || stopped || (self.has_terminal && rank == 0) {
            return;
        }
        self.failures += 1;
        let node = self.layout.iter().flat_map(|layout| &layout.nodes).find(|node| node.ranks.contains(&rank));
        if let Some(node) = node.filter(|_| self.failures <= FAILURES_NAMED).map(|node| node.name.clone()) {
            self.note(format_args!("error: {node}: task {rank}: {message}"));
        }
    }
}
