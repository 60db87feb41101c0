//! The supervisor's tasks: their launch and their exits, and the record of how far they have got.

mod freezer;
mod helpers;
mod limits;
mod ports;
mod prepare;
mod signals;
pub mod ssh;

use std::io;
use std::time::Duration;

use rackem_disk::record;
use rackem_proto::api::{JobKind, StepEnd};
use rackem_proto::node::failure::Kind;
use rackem_proto::node::to_supervisor::Message;
use rackem_proto::node::{self as pb, wanted::Goal};
use rustix::process::{Signal, WaitStatus};
use tokio::sync::{mpsc, watch};

use self::freezer::Freezer;
use crate::countdown::{Countdown, Notice};
use crate::failure;
use crate::fence::{self, Fence};
use crate::first_step;
use crate::folder::AttemptFolder;
use crate::forward::Loopback;
use crate::heartbeat;
use crate::launcher::BeforeTask;
use crate::output::capture::Output;
use crate::permit::Permit;
use crate::processes;
use crate::sandbox::cgroup;
use crate::steps::Steps;
use crate::supervise::{Event, WATCH_INTERVAL};
use crate::task::environment;
use crate::task::{self, Task};
use crate::training;
use crate::uptime_ms;
use crate::usage::{self, LaunchMeter};

/// While killing, to catch processes forked in the meantime.
pub const KILL_INTERVAL_MS: u64 = 20;
/// What has not gone this long after the kill is reported as killed, so that its job need not wait for it for ever.
const LINGER_MS: u64 = 200;
/// While no child ends, the cgroup is asked at most this often whether a limit has been hit.
const LIMITS_INTERVAL_MS: u64 = 250;

pub struct Attempt {
    folder: AttemptFolder,
    plan: pb::Plan,
    output: Output,
    meter: LaunchMeter,
    private: prepare::Private,
    tasks: Vec<Task>,
    progress: pb::Progress,
    told: watch::Sender<pb::Progress>,
    /// Absent if the attempt could not even begin to prepare.
    steps: Option<Steps>,
    /// The tasks have been told to execute.
    launched: bool,
    /// When, and how long after that they are warned of the time limit.
    launched_ms: u64,
    warn_after_ms: u64,
    limits_watched_ms: u64,
    /// When a task last got further with its image.
    pulled_ms: Option<u64>,
    countdown: Countdown,
    /// Until it closes.
    fence: Option<Fence>,
    /// Absent if the tasks need no permit.
    freezer: Option<Freezer>,
    /// From the launch.
    training: Option<training::Watch>,
}

impl Attempt {
    pub fn prepare(
        folder: AttemptFolder,
        plan: pb::Plan,
        told: watch::Sender<pb::Progress>,
        events: &mpsc::Sender<Event>,
        before_task: BeforeTask,
    ) -> Attempt {
        let permit = Permit::new(plan.launch.as_ref().map_or(0, |launch| launch.permit_ms), uptime_ms());
        let cgroups = plan.sandbox.as_ref().and_then(|sandbox| sandbox.cgroups.clone());
        let mut attempt = Attempt {
            freezer: permit.map(|permit| Freezer::new(permit, cgroups)),
            fence: Fence::new(plan.launch.as_ref().map_or(0, |launch| launch.fence_after_ms), uptime_ms()),
            output: Output::new(&plan),
            meter: LaunchMeter::new(folder.clone(), &plan),
            private: Default::default(),
            folder,
            plan,
            tasks: Vec::new(),
            progress: Default::default(),
            told,
            steps: None,
            launched: false,
            launched_ms: 0,
            warn_after_ms: 0,
            limits_watched_ms: uptime_ms(),
            pulled_ms: None,
            training: None,
            countdown: Countdown::default(),
        };
        let prepared = prepare::stage(&attempt.plan, events).and_then(|mut stage| {
            let ports = prepare::prepare(
                &mut stage,
                &attempt.folder,
                before_task,
                &mut attempt.private,
                &mut attempt.output,
                &mut attempt.tasks,
            );
            attempt.steps = Some(Steps::new(stage, attempt.folder.clone(), attempt.private.hub.take()));
            ports
        });
        match prepared {
            Ok(ports) => (attempt.progress.master_port, attempt.progress.segment_port) = (ports.master, ports.segment),
            Err(failed) => attempt.fail(failed),
        }
        attempt
    }

    /// Does all that is due, and gives the time until more may be. `None` once the attempt has stopped.
    pub fn advance(&mut self) -> Option<Duration> {
        self.watch_fence();
        let mut has_children = self.reap();
        self.skip_useless_lead();
        // No step can start any more, and it must not be taken for a process that the tasks have left.
        if self.countdown.is_past_lead(uptime_ms())
            && let Some(spawner) = self.steps.as_mut().and_then(|steps| steps.stage.spawner.take())
        {
            spawner.stop();
            has_children = self.reap();
        }
        self.dismiss_helpers();
        self.send_signals(has_children);
        let steps_left_ms = self.steps.as_mut().and_then(Steps::advance);
        if let Some(end) = self.steps.as_mut().and_then(Steps::take_verdict) {
            self.end_session(end);
        }
        if self.advance_stop(has_children) {
            return None;
        }
        self.output.record_loss();
        let now = uptime_ms();
        self.progress.killed |= self.countdown.overdue_ms(now) >= Some(LINGER_MS) && !self.countdown.is_in_lead();
        self.record();
        let sampling = self.meter.advance(&self.tasks, self.steps.as_mut());
        // A process stuck in the kernel may stay for hours.
        let killing = self.countdown.overdue_ms(now).map(|overdue| overdue.max(KILL_INTERVAL_MS));
        // No SIGCHLD tells of the end of a program in an ssh session.
        let killing = killing.or((self.countdown.is_past_lead(now) && !has_children).then_some(KILL_INTERVAL_MS));
        // A signal that is due waits while the tasks are frozen.
        let signalling =
            self.countdown.left_ms(now).map(|left| left.max(if self.is_permitted() { 0 } else { LINGER_MS }));
        let waits = [killing.or(signalling), self.fence.map(|fence| fence.left_ms(now)), steps_left_ms, sampling];
        Some(waits.into_iter().flatten().map(Duration::from_millis).fold(WATCH_INTERVAL, Duration::min))
    }

    /// `None` if the job's user could not be found.
    pub fn loopback(&self) -> Option<Loopback> {
        self.steps.as_ref().map(|steps| Loopback::new(steps.stage.owner().cloned()))
    }

    /// The supervisor itself has had SIGTERM.
    pub fn terminate(&mut self) {
        let grace_ms = self.plan.launch.as_ref().map_or(0, |launch| launch.grace_ms);
        self.stop(
            Notice::unwarned(grace_ms),
            Some(failure(Kind::Node, None, "the attempt's supervisor was told to terminate")),
        );
    }

    pub async fn finish(mut self, until_calls_end: impl Future<Output = ()>) {
        let steps = self.steps.take().map(Steps::finish);
        self.meter.finish(steps.as_ref());
        self.output.finish().await;
        if let Some(training) = &mut self.training {
            training.read_last_output().await;
        }
        if self.launched {
            until_calls_end.await;
        }
        self.progress.steps = steps.map(|steps| steps.records()).unwrap_or_default();
        if let Some(shared_memory) = self.private.shared_memory.take() {
            shared_memory.release();
        }
        heartbeat::remove(&self.plan);
        self.progress.gone = true;
        self.record();
    }

    fn cgroups(&self) -> Option<&pb::Cgroups> {
        self.plan.sandbox.as_ref()?.cgroups.as_ref()
    }

    fn is_permitted(&self) -> bool {
        self.freezer.as_ref().is_none_or(|freezer| freezer.hold().is_permitted())
    }

    fn only_hosts(&self) -> bool {
        self.plan.launch.as_ref().is_some_and(first_step::only_hosts)
    }

    /// Nothing that happens here can fail the attempt any more.
    fn is_done(&self) -> bool {
        self.progress.succeeded && !self.only_hosts()
    }

    fn end_session(&mut self, StepEnd { status, failure: cause, .. }: StepEnd) {
        match status {
            _ if self.countdown.is_stopping() => {}
            0 => self.progress.succeeded = self.progress.failure.is_none(),
            _ => self.fail(failure(
                Kind::Job,
                Some(status),
                cause.unwrap_or(format!("its step ended with status {status}")),
            )),
        }
    }

    fn fail(&mut self, mut failure: pb::Failure) {
        let is_first_crash = self.launched && self.progress.failure.is_none() && failure.kind() == Kind::Job;
        if let Some(rank) = failure.rank.filter(|_| is_first_crash) {
            failure.output = self.output.last_lines(rank);
        }
        self.progress.failure.get_or_insert(failure);
    }

    fn save(&self) -> io::Result<()> {
        let tasks = self.tasks.iter().filter(|_| self.launched).map(|task| task.process).collect();
        record::overwrite(&self.folder.status(), &pb::Status { progress: Some(self.progress.clone()), tasks })
    }

    /// Writes down and announces any progress.
    fn record(&mut self) {
        let all = |done: fn(&Task) -> bool| self.progress.failure.is_none() && self.tasks.iter().all(done);
        let (sandboxed, prepared, succeeded) = (
            all(|task| task.sandboxed),
            all(|task| task.ready),
            all(|task| task.succeeded) && !self.private.helpers.are_busy(),
        );
        self.progress.frozen = !self.is_permitted();
        let start_timeout_ms = self.plan.launch.as_ref().map_or(0, |launch| launch.start_timeout_ms);
        self.progress.pulling = self.pulled_ms.is_some_and(|last| uptime_ms() < last + start_timeout_ms);
        self.progress.sandboxed |= sandboxed;
        self.progress.prepared |= prepared && !self.countdown.is_stopping();
        self.progress.started |= self.launched && self.tasks.iter().all(|task| task.executed);
        let is_group_check = self.plan.launch.as_ref().is_some_and(|launch| launch.group_check.is_some());
        if is_group_check && self.launched && succeeded && !self.progress.succeeded {
            self.progress.figure = self.output.figure();
        }
        self.progress.succeeded |= self.launched && succeeded && (self.only_hosts() || !self.tasks.is_empty());
        if let Some(training) = &mut self.training {
            let has_other_news = *self.told.borrow() != self.progress;
            training.update(&mut self.progress.step_reports, has_other_news);
        }
        if *self.told.borrow() != self.progress {
            if let Err(error) = self.save() {
                tracing::error!(%error, "cannot record the attempt's status");
            }
            self.told.send_replace(self.progress.clone());
        }
    }

    pub fn handle(&mut self, event: Event) {
        match event {
            Event::Order(pb::Order { wanted, interruption, confirmed_ms, renewal }) => {
                self.freezer.iter().zip(renewal).for_each(|(freezer, renewal)| freezer.renew(renewal));
                self.fence.iter_mut().for_each(|fence| fence.renew(confirmed_ms, uptime_ms()));
                self.watch_fence();
                self.with_steps(|steps| steps.stage.refresh_members());
                let wanted = wanted.unwrap_or_default();
                let pb::Wanted { warning_ms, grace_ms, .. } = wanted;
                match wanted.goal() {
                    Goal::Run => {
                        self.launch(&wanted);
                        wanted.warn_after_ms.into_iter().for_each(|after| self.move_warning(after));
                    }
                    Goal::Stop => {
                        self.output.announce(&wanted.announcement);
                        self.stop(
                            Notice { warning_ms, grace_ms },
                            interruption.map(|why| failure(Kind::Node, None, why)),
                        );
                    }
                    Goal::Prepare | Goal::Unspecified => {}
                }
            }
            Event::Task((None, i), Some(pb::TaskReply { failure: Some(failed), .. })) => {
                let rank = Some(self.tasks[i].rank).filter(|_| failed.kind() == Kind::Job);
                self.fail(pb::Failure { rank, ..failed });
            }
            Event::Task((None, _), Some(pb::TaskReply { pulling: true, .. })) => self.pulled_ms = Some(uptime_ms()),
            Event::Task((None, i), Some(pb::TaskReply { ready: false, .. })) => self.tasks[i].sandboxed = true,
            Event::Task((None, i), Some(reply @ pb::TaskReply { output_size, error_size, .. })) => {
                self.private.helpers.task_is_ready(&reply);
                self.tasks[i].ready = true;
                self.output.opened(self.tasks[i].rank, [output_size, error_size]);
            }
            Event::Task((None, i), None) => self.tasks[i].executed = self.launched,
            Event::Task((Some(step), i), reply) => self.with_steps(|steps| steps.heard(step, i, reply)),
            Event::Call(message, line) => match *message {
                Message::Signal(request) => self.signal(request, line),
                message => {
                    self.watch_spawner(&message);
                    self.with_steps(|steps| steps.answer(message, line));
                }
            },
            Event::Steer(step, message) => self.with_steps(|steps| steps.steer(step, *message)),
            Event::MpiCalled(step, sockets) => self.serve_mpi(step, sockets),
            Event::MpiBegun(Some(step)) => self.with_steps(|steps| steps.note_mpi(step)),
            // Any task's failure stops these.
            Event::MpiBegun(None) => {}
            Event::MpiSettled(step, rank) => self.settle_rank(step, rank),
            Event::MpiAborted(step, abort) => self.abort(step, abort),
            Event::HelperFailed(step, failed) => self.fail_part(step, failed),
            Event::HubCalled => self.with_steps(Steps::serve_hub),
            Event::Ssh(request, line) => _ = line.send(self.answer_login(request)),
        }
    }

    fn with_steps(&mut self, act: impl FnOnce(&mut Steps)) {
        let _ = self.steps.as_mut().map(act);
    }

    /// A job whose work is its steps cannot go on once someone has killed the spawner, and is not to blame.
    fn watch_spawner(&mut self, message: &Message) {
        let Some(Steps { stage, .. }) = &self.steps else { return };
        let needs_it = matches!(message, Message::Open(_)) && first_step::kind(&stage.launch) != JobKind::Unspecified;
        if needs_it && stage.spawner.is_none() && !self.countdown.is_stopping() {
            self.fail(failure(Kind::Node, None, "the process that starts the attempt's tasks has been killed"));
        }
    }

    fn watch_fence(&mut self) {
        if let Some(closed) = self.fence.take_if(|fence| fence.left_ms(uptime_ms()) == 0) {
            let cause = pb::Failure { fenced: true, ..failure(Kind::Node, None, closed.reason()) };
            self.stop(Notice::unwarned(fence::GRACE_MS), Some(cause));
        }
    }

    fn launch(&mut self, wanted: &pb::Wanted) {
        if self.launched || self.countdown.is_stopping() || !self.progress.prepared || self.progress.failure.is_some() {
            return;
        }
        // The order comes again with the next renewal.
        if !self.is_permitted() {
            return;
        }
        let spawner = self.steps.as_ref().and_then(|steps| Some(steps.stage.spawner.as_ref()?.pid));
        if let Some(Err(error)) = self.freezer.as_ref().map(|freezer| freezer.start(spawner)) {
            return self.fail(failure(Kind::Node, None, format!("cannot start a thread: {error}")));
        }
        self.launched = true;
        if let Err(error) = self.output.begin().and_then(|()| self.save()) {
            self.launched = false;
            return self.fail(failure(Kind::Node, None, format!("cannot record the start: {error}")));
        }
        self.launched_ms = uptime_ms();
        let nodes = self.steps.as_ref().map_or(1, |steps| steps.stage.nodes.len());
        self.training = training::Watch::start(&self.plan, nodes, self.output.files());
        self.meter.start(self.launched_ms);
        self.move_warning(self.plan.launch.as_ref().map_or(0, |launch| launch.warn_after_ms));
        self.with_steps(|Steps { stage, .. }| {
            (stage.master_port, stage.segment_port) = (wanted.master_port, wanted.segment_port)
        });
        let variables = self.steps.as_ref().map(|steps| environment::after_commit(&steps.stage));
        self.tasks.iter_mut().for_each(|task| task.go(variables.as_deref().unwrap_or_default()));
    }

    fn stop(&mut self, notice: Notice, interruption: Option<pb::Failure>) {
        // What has ended by now has ended by itself.
        self.reap();
        self.record();
        if let Some(cause) = interruption.filter(|_| !self.countdown.is_stopping() && !self.is_done()) {
            self.fail(cause);
        }

        self.countdown.stop(if self.launched { notice } else { Notice::unwarned(0) }, uptime_ms());
    }

    /// Kills what has outlasted the grace. Returns whether the attempt has stopped and nothing is left.
    fn advance_stop(&mut self, has_children: bool) -> bool {
        if !self.countdown.is_stopping() || self.countdown.is_in_lead() {
            return false;
        }
        let is_in_grace = self.countdown.overdue_ms(uptime_ms()).is_none();
        if is_in_grace && (has_children || !self.ssh_programs().is_empty()) {
            return false;
        }
        self.meter.read_cgroup();
        let emptied = self.cgroups().is_none_or(cgroup::kill_and_remove);
        if has_children {
            processes::signal(&processes::descendants(), Signal::KILL);
        }
        emptied && !has_children
    }

    /// Collects the children that have ended. Returns whether any is left.
    fn reap(&mut self) -> bool {
        let mut ended = Vec::new();
        let has_children = loop {
            match usage::reap() {
                Ok(Some(child)) => {
                    self.meter.count_exited(&child, &self.tasks, self.steps.as_mut());
                    ended.push((child.pid, child.status));
                }
                Ok(None) => break true,
                Err(error) => break error != rustix::io::Errno::CHILD,
            }
        };
        // Asked after the wait, since the kernel counts the kill before the process dies.
        if !ended.is_empty() || uptime_ms() >= self.limits_watched_ms + LIMITS_INTERVAL_MS {
            self.limits_watched_ms = uptime_ms();
            self.watch_memory_limit(&ended);
            self.watch_process_limit();
        }
        ended.into_iter().for_each(|(pid, status)| self.task_ended(pid, status));
        has_children
    }

    fn task_ended(&mut self, pid: i32, status: WaitStatus) {
        let Some(task) = self.tasks.iter_mut().find(|task| task.process.pid == pid && !task.ended) else {
            if let Some(cause) = self.private.helpers.reaped(pid, status) {
                self.fail_part(None, failure(Kind::Job, Some(1), cause));
            }
            return self.with_steps(|steps| steps.reaped(pid, status));
        };
        let (code, how) = task::ending(status);
        let stopping = self.countdown.is_stopping();
        // A task that exits 0 on the stop signal, or on a preemption's warning, has not finished its work.
        (task.ended, task.executed, task.succeeded) = (true, self.launched, self.launched && code == 0 && !stopping);
        heartbeat::retire(&self.plan, task.rank);
        let rank = Some(task.rank);
        match (self.launched, stopping) {
            (true, false) if code == 0 => {
                if let Some(steps) = &self.steps {
                    self.private.helpers.task_has_succeeded(&steps.stage, task.rank);
                }
            }
            (true, _) if code == 0 => {}
            (true, false) => self.fail(pb::Failure { rank, ..failure(Kind::Job, Some(code), how) }),
            (true, true) => self.fail(pb::Failure { rank, ..failure(Kind::Stopped, Some(code), how) }),
            (false, false) => self.fail(failure(Kind::Node, None, format!("a task's process {how} while preparing"))),
            (false, true) => {}
        }
    }
}
