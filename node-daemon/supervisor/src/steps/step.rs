//! One node's part of a step: prepared, started once, perhaps stopped, and cleaned up after.

use std::sync::Arc;

use rackem_proto::api::{OutputPosition, StepControl, StepEnd, TaskExit};
use rackem_proto::node::from_supervisor::Message as Answer;
use rackem_proto::node::to_supervisor::Message;
use rackem_proto::node::{self as pb, StepProgress};
use rustix::process::{Pid, Signal, WaitStatus, kill_process_group};
use rustix::termios::{Winsize, tcsetwinsize};
use tokio::sync::{mpsc, watch};
use tokio::task::AbortHandle;

use super::calls::{self, Line};
use super::input::Input;
use super::memory::{Kills, MemoryLimit};
use super::wiring::Wiring;
use crate::attempt::KILL_INTERVAL_MS;
use crate::countdown::{Countdown, Notice};
use crate::folder::AttemptFolder;
use crate::helpers::Helpers;
use crate::mpi::Sockets;
use crate::output::named_files::Watch;
use crate::processes;
use crate::sandbox::cgroup;
use crate::task::stage::{Part, Stage};
use crate::task::{self, Task};
use crate::uptime_ms;
use crate::usage::{Exited, Processes, StepMeter};

pub struct Step {
    tasks: Vec<Task>,
    helpers: Helpers,
    memory: Option<MemoryLimit>,
    pub meter: StepMeter,
    wiring: Wiring,
    input: Input,
    named: Option<Arc<Watch>>,
    cgroup: Option<pb::Cgroups>,
    progress: watch::Sender<StepProgress>,
    launched: bool,
    countdown: Countdown,
    grace_ms: u64,
    /// The attempt's own stop has sent SIGTERM, and has the say over the grace.
    is_terminated: bool,
    /// Its caller is done with it.
    pub is_forgotten: bool,
    last_signal: u64,
    /// The number of the latest call that follows it, and that call's task.
    follower: (u64, Option<AbortHandle>),
}

/// A line that passes all on, and says ahead of the step's end if its files may lack output.
fn with_notice(named: Arc<Watch>, line: Line) -> Line {
    let (inner, mut answers) = mpsc::channel(1);
    tokio::spawn(async move {
        let pass_on = async {
            while let Some(answer) = answers.recv().await {
                if matches!(&answer, Answer::Progress(progress) if progress.ended) {
                    named.conclude().await;
                    if let Some(notice) = named.notice() {
                        let _ = line.send(Answer::Gap(notice)).await;
                    }
                }
                let _ = line.send(answer).await;
            }
        };
        tokio::select! {
            () = pass_on => {}
            () = line.closed() => {}
        }
    });
    inner
}

impl Step {
    /// Starts a waiting process for each task. A failure is in its progress.
    pub fn prepare(stage: &Stage, part: &Part, gpus: &pb::GpuMeters) -> Step {
        let (mut tasks, mut wiring, mut cgroup) = (Vec::new(), Wiring::default(), None);
        let mut helpers = Helpers::default();
        // With all of the job's memory, only the job's limit can be passed.
        let limit = part.spec.shape.as_ref().and_then(|shape| shape.memory_bytes);
        let limit = limit.filter(|bytes| *bytes < stage.launch.memory_bytes);
        let mut start = || {
            stage.check_output(part)?;
            cgroup = stage.cgroups().map(|job| cgroup::create_for_step(job, part.open.step, limit)).transpose()?;
            helpers.spawn_tasks(stage, part, cgroup.as_ref(), &mut tasks, |setup, rank| {
                wiring.connect(stage, part, setup, rank)
            })
        };
        let began_at_level_3 = stage.launch.feature_level >= 3;
        let (started, progress) =
            (start(), watch::Sender::new(StepProgress { began_at_level_3, ..Default::default() }));
        let mut step = Step {
            input: Input::start(std::mem::take(&mut wiring.inputs), wiring.terminal.is_some(), progress.clone()),
            named: std::mem::take(&mut wiring.named).watch(),
            tasks,
            helpers,
            memory: limit.zip(cgroup.clone()).map(|(bytes, cgroup)| MemoryLimit::new(bytes, cgroup)),
            meter: StepMeter::new(stage, part, gpus),
            wiring,
            cgroup,
            progress,
            launched: false,
            countdown: Countdown::default(),
            grace_ms: stage.launch.grace_ms,
            is_terminated: false,
            is_forgotten: false,
            last_signal: 0,
            follower: (0, None),
        };
        if let Err(error) = started {
            step.fail(1, format!("{error:#}"));
        }
        step
    }

    /// A new call replaces the last, which may be hanging.
    pub fn attach(&mut self, resume: Vec<OutputPosition>, line: Line) {
        self.follower.1.iter().for_each(AbortHandle::abort);
        let reader = self.follower.0 + 1;
        let line = match &self.named {
            Some(named) => with_notice(named.clone(), line),
            None => line,
        };
        let follow = calls::follow(reader, self.wiring.spools.clone(), resume, self.progress.subscribe(), line);
        self.follower = (reader, Some(tokio::spawn(follow).abort_handle()));
    }

    pub fn has_ended(&self) -> bool {
        self.progress.borrow().ended
    }

    pub fn has_terminal(&self) -> bool {
        self.wiring.terminal.is_some()
    }

    /// Its tasks that have not ended, started or not.
    pub fn size(&self) -> usize {
        task::living(&self.tasks).count()
    }

    /// Those that run the user's program.
    pub fn living(&self) -> impl Iterator<Item = i32> {
        task::living(&self.tasks).filter(|_| self.launched)
    }

    fn fail(&mut self, status: u32, cause: String) {
        self.progress.send_modify(|progress| {
            _ = progress.failure.get_or_insert(StepEnd { status, failure: Some(cause), out_of_memory: false })
        });
        self.stop(0);
    }

    /// What goes wrong once a step has been told to stop comes of that.
    pub fn fail_unless_stopping(&mut self, status: u32, cause: String) {
        if !self.countdown.is_stopping() && !self.is_terminated && !self.has_ended() {
            self.fail(status, cause);
        }
    }

    pub fn note_mpi(&mut self) {
        self.progress.send_modify(|progress| progress.uses_mpi = true);
    }

    pub fn settle_rank(&mut self, rank: u32) {
        if let Some(cause) = self.helpers.settle(rank) {
            self.fail_unless_stopping(1, cause);
        }
    }

    pub fn serve_mpi(&mut self, stage: &Stage, sockets: Sockets) {
        if let Err(error) = self.helpers.serve_mpi(stage, sockets) {
            self.fail_unless_stopping(1, format!("{error:#}"));
        }
    }

    pub fn note_out_of_memory(&mut self) {
        self.progress.send_if_modified(|progress| !std::mem::replace(&mut progress.out_of_memory, true));
    }

    pub fn memory_kills(&self) -> Kills {
        self.memory.as_ref().map(MemoryLimit::kills).unwrap_or_default()
    }

    /// It never starts, if it has not yet.
    pub fn call_off(&mut self, cause: &str) {
        if !self.launched {
            self.fail(1, cause.to_owned());
        }
    }

    pub fn stop(&mut self, grace_ms: u64) {
        self.countdown.stop(Notice::unwarned(if self.launched { grace_ms } else { 0 }), uptime_ms());
    }

    pub fn note_terminated(&mut self) {
        self.is_terminated = true;
        self.hang_up();
    }

    /// An interactive shell ignores SIGTERM.
    fn hang_up(&self) {
        processes::signal(&Vec::from_iter(self.living().take(usize::from(self.has_terminal()))), Signal::HUP);
    }

    pub fn heard(&mut self, place: usize, reply: Option<pb::TaskReply>) {
        match reply {
            Some(pb::TaskReply { failure: Some(failed), .. }) => {
                self.fail(failed.exit_code.unwrap_or(1), failed.message)
            }
            Some(reply @ pb::TaskReply { ready: true, .. }) => {
                self.helpers.task_is_ready(&reply);
                self.tasks[place].ready = true;
                if self.tasks.iter().all(|task| task.ready) && !self.countdown.is_stopping() {
                    self.progress.send_modify(|progress| progress.prepared = true);
                }
            }
            _ => {}
        }
    }

    pub fn steer(&mut self, message: Message) {
        match message {
            Message::Input(chunk) => self.input.add(chunk),
            Message::Steer(pb::Steer { go, control }) => {
                self.control(control.unwrap_or_default());
                if go && !self.launched && !self.countdown.is_stopping() && self.progress.borrow().prepared {
                    self.launched = true;
                    self.tasks.iter_mut().for_each(|task| task.go(&[]));
                }
            }
            _ => {}
        }
    }

    fn control(&mut self, StepControl { rows, columns, signals, stop, kill, .. }: StepControl) {
        if let Some(terminal) = self.wiring.terminal.as_ref().filter(|_| rows > 0) {
            let size = Winsize { ws_row: rows as u16, ws_col: columns as u16, ws_xpixel: 0, ws_ypixel: 0 };
            // Linux signals only a change.
            let _ = tcsetwinsize(terminal, size);
        }
        for one in signals {
            let is_new = one.sequence > self.last_signal;
            self.last_signal = self.last_signal.max(one.sequence);
            let Some(signal) = Signal::from_named_raw(one.signal as i32).filter(|_| is_new) else { continue };
            // With no program to handle it, an interrupt would be lost.
            if signal == Signal::INT {
                self.call_off("it was interrupted before it started");
            }
            let send = if one.group { kill_process_group } else { rustix::process::kill_process };
            self.living().filter_map(Pid::from_raw).for_each(|pid| _ = send(pid, signal));
        }
        if kill || stop {
            self.stop(if kill { 0 } else { self.grace_ms });
        }
    }

    /// Returns whether the process was one of its tasks.
    pub fn reaped(&mut self, stage: &Stage, pid: i32, status: WaitStatus, is_job_stopping: bool) -> bool {
        let Some(task) = self.tasks.iter_mut().find(|task| task.process.pid == pid && !task.ended) else {
            if let Some(cause) = self.helpers.reaped(pid, status) {
                self.fail_unless_stopping(1, cause);
            }
            return false;
        };
        task.ended = true;
        let (rank, (status, message)) = (task.rank, task::ending(status));
        task.succeeded = self.launched && status == 0;
        if self.launched {
            let exit = TaskExit { rank, status, message, stopped: is_job_stopping || self.countdown.is_stopping() };
            let deserts = status != 0 && !exit.stopped && self.helpers.is_missed(rank);
            // So that its last words come before the news of its end.
            self.wiring.spools.iter().filter(|spool| spool.rank == rank).for_each(|spool| spool.flush());
            self.progress.send_modify(|progress| {
                progress.has_deserter |= deserts;
                progress.exits.push(exit);
            });
            if status == 0 {
                self.helpers.task_has_succeeded(stage, rank);
            }
        } else if !self.countdown.is_stopping() {
            self.fail(1, format!("a task's process {message} while preparing"));
        }
        true
    }

    /// Returns whether the process was the step's.
    pub fn count_exited(&mut self, child: &Exited) -> bool {
        let is_own = child.is_of(&self.tasks);
        if is_own {
            self.meter.host.count_exited(child);
        }
        is_own
    }

    pub fn sample(&mut self, processes: &Processes, gpus: &pb::GpuMeters) {
        self.meter.sample(self.cgroup.as_ref(), &self.tasks, processes, gpus);
    }

    fn processes(&self) -> Vec<i32> {
        let mut all = match &self.cgroup {
            Some(cgroup) => cgroup::processes(cgroup),
            None => processes::in_sessions(&Vec::from_iter(self.tasks.iter().map(|task| task.process.pid))),
        };
        // One that is still preparing may not have joined yet.
        all.extend(
            task::living(&self.tasks).chain(self.helpers.pids()).filter(|pid| !all.contains(pid)).collect::<Vec<_>>(),
        );
        all
    }

    /// Does all that is due, and gives the time until more may be.
    pub fn advance(&mut self, stage: &Stage, folder: &AttemptFolder) -> Option<u64> {
        if self.has_ended() {
            return None;
        }
        if let Some(cause) = self.memory.as_mut().and_then(MemoryLimit::watch) {
            self.note_out_of_memory();
            self.fail(128 + libc::SIGKILL as u32, cause);
        }
        let (has_tasks, is_stopping) = (self.size() > 0, self.countdown.is_stopping() || self.is_terminated);
        if !has_tasks
            && let Err(error) =
                self.helpers.tasks_ended(stage, !is_stopping && self.tasks.iter().all(|task| task.succeeded))
        {
            self.fail(1, format!("{error:#}"));
        }
        let now = uptime_ms();
        if (has_tasks || self.helpers.are_busy()) && !self.countdown.is_stopping() {
            return None;
        }
        if self.countdown.take_due(now).is_some() && !self.is_terminated {
            processes::terminate(|| self.processes());
            self.hang_up();
        }
        // What tasks leave behind is killed at once, unless it is using a grace.
        let has_grace = match self.countdown.is_stopping() {
            true => self.countdown.overdue_ms(now).is_none(),
            false => self.is_terminated,
        };
        if has_tasks && has_grace {
            return self.countdown.left_ms(now);
        }
        let left = self.processes();
        if !left.is_empty() && has_grace {
            return self.countdown.left_ms(now);
        }
        processes::signal(&left, Signal::KILL);
        if let Some(cgroup) = &self.cgroup {
            self.meter.host.read_cgroup(cgroup);
        }
        if !self.cgroup.as_ref().is_none_or(cgroup::kill_and_remove) || !left.is_empty() {
            return Some(self.countdown.overdue_ms(now).unwrap_or(0).max(KILL_INTERVAL_MS));
        }
        self.end(folder);
        None
    }

    /// No process is left.
    pub fn end(&mut self, folder: &AttemptFolder) {
        if !self.has_ended()
            && let Ok(gpus) = rackem_disk::record::load(&folder.gpu_usage())
        {
            self.meter.sample_gpus(&gpus);
        }
        let usage = self.launched.then(|| self.meter.usage());
        self.progress.send_modify(|progress| (progress.ended, progress.usage) = (true, usage));
        self.wiring.spools.iter().for_each(|spool| spool.close());
    }
}
