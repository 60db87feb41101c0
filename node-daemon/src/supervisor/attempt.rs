//! The supervisor's tasks: their launch, their signals and their exits, and the record of how far they have got.

use std::io;
use std::time::Duration;

use rackem_disk::{Survive, record};
use rackem_proto::node::failure::Kind;
use rackem_proto::node::{self as pb, wanted::Goal};
use rackem_text::quantity::show_size;
use rustix::process::{Signal, WaitOptions, WaitStatus};
use tokio::sync::{mpsc, watch};

use super::capture::Output;
use super::prepare::{self, Task};
use super::{Event, WATCH_INTERVAL, environment};
use crate::countdown::{Countdown, Due, Notice};
use crate::fence::{self, Fence};
use crate::folder::AttemptFolder;
use crate::sandbox::cgroup;
use crate::{failure, heartbeat, processes, uptime_ms};

/// While killing, to catch processes forked in the meantime.
const KILL_INTERVAL_MS: u64 = 20;

pub struct Attempt {
    folder: AttemptFolder,
    plan: pb::Plan,
    output: Output,
    tasks: Vec<Task>,
    progress: pb::Progress,
    told: watch::Sender<pb::Progress>,
    /// The tasks have been told to execute.
    launched: bool,
    countdown: Countdown,
    /// Until it closes.
    fence: Option<Fence>,
}

impl Attempt {
    pub fn prepare(
        folder: AttemptFolder,
        plan: pb::Plan,
        told: watch::Sender<pb::Progress>,
        events: &mpsc::Sender<Event>,
    ) -> Attempt {
        let mut attempt = Attempt {
            fence: Fence::new(plan.launch.as_ref().map_or(0, |launch| launch.fence_after_ms), uptime_ms()),
            output: Output::new(&plan),
            folder,
            plan,
            tasks: Vec::new(),
            progress: Default::default(),
            told,
            launched: false,
            countdown: Countdown::default(),
        };
        match prepare::prepare(&attempt.plan, &mut attempt.output, &mut attempt.tasks, events) {
            Ok(port) => attempt.progress.master_port = port,
            Err(failed) => attempt.fail(failed),
        }
        attempt
    }

    /// Does all that is due, and gives the time until more may be. `None` once the attempt has stopped.
    pub fn advance(&mut self) -> Option<Duration> {
        self.watch_fence();
        let has_children = self.reap();
        self.send_signals(has_children);
        if self.advance_stop(has_children) {
            return None;
        }
        self.record();
        let now = uptime_ms();
        // A process stuck in the kernel may stay for hours.
        let killing = self.countdown.overdue_ms(now).map(|overdue| overdue.max(KILL_INTERVAL_MS));
        let waits = [killing.or(self.countdown.left_ms(now)), self.fence.map(|fence| fence.left_ms(now))];
        Some(waits.into_iter().flatten().map(Duration::from_millis).fold(WATCH_INTERVAL, Duration::min))
    }

    /// The supervisor itself has had SIGTERM.
    pub fn terminate(&mut self) {
        let grace_ms = self.plan.launch.as_ref().map_or(0, |launch| launch.grace_ms);
        self.stop(Notice::unwarned(grace_ms), Some("the attempt's supervisor was told to terminate".into()));
    }

    pub async fn finish(mut self) {
        self.output.finish().await;
        heartbeat::remove(&self.plan);
        self.progress.gone = true;
        self.record();
    }

    fn cgroups(&self) -> Option<&pb::Cgroups> {
        self.plan.sandbox.as_ref()?.cgroups.as_ref()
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
        record::save(
            &self.folder.status(),
            Survive::Crash,
            &pb::Status { progress: Some(self.progress.clone()), tasks },
        )
    }

    /// Writes down and announces any progress.
    fn record(&mut self) {
        let all = |done: fn(&Task) -> bool| self.progress.failure.is_none() && self.tasks.iter().all(done);
        let (sandboxed, prepared, succeeded) =
            (all(|task| task.sandboxed), all(|task| task.ready), all(|task| task.succeeded));
        self.progress.sandboxed |= sandboxed;
        self.progress.prepared |= prepared && !self.countdown.is_stopping();
        self.progress.started |= self.launched && self.tasks.iter().all(|task| task.executed);
        self.progress.succeeded |= self.launched && succeeded;
        if *self.told.borrow() != self.progress {
            if let Err(error) = self.save() {
                tracing::error!(%error, "cannot record the attempt's status");
            }
            self.told.send_replace(self.progress.clone());
        }
    }

    pub fn handle(&mut self, event: Event) {
        match event {
            Event::Order(pb::Order { wanted, interruption, confirmed_ms }) => {
                self.fence.iter_mut().for_each(|fence| fence.renew(confirmed_ms, uptime_ms()));
                self.watch_fence();
                let wanted @ pb::Wanted { warning_ms, grace_ms, .. } = wanted.unwrap_or_default();
                match wanted.goal() {
                    Goal::Run => self.launch(wanted.master_port),
                    Goal::Stop => self.stop(Notice { warning_ms, grace_ms }, interruption),
                    Goal::Prepare | Goal::Unspecified => {}
                }
            }
            Event::Task(i, Some(pb::TaskReply { failure: Some(failed), .. })) => {
                let rank = Some(self.tasks[i].rank).filter(|_| failed.kind() == Kind::Job);
                self.fail(pb::Failure { rank, ..failed });
            }
            Event::Task(i, Some(pb::TaskReply { ready: false, .. })) => self.tasks[i].sandboxed = true,
            Event::Task(i, Some(pb::TaskReply { output_size, .. })) => {
                self.tasks[i].ready = true;
                self.output.opened(self.tasks[i].rank, output_size);
            }
            Event::Task(i, None) => self.tasks[i].executed = self.launched,
        }
    }

    fn watch_fence(&mut self) {
        if let Some(closed) = self.fence.take_if(|fence| fence.left_ms(uptime_ms()) == 0) {
            self.stop(Notice::unwarned(fence::GRACE_MS), Some(closed.reason()));
        }
    }

    fn launch(&mut self, master_port: u32) {
        if self.launched || self.countdown.is_stopping() || !self.progress.prepared || self.progress.failure.is_some() {
            return;
        }
        self.launched = true;
        if let Err(error) = self.output.save_index().and_then(|()| self.save()) {
            self.launched = false;
            return self.fail(failure(Kind::Node, None, format!("cannot record the start: {error}")));
        }
        self.countdown.start(self.plan.launch.as_ref().map_or(0, |launch| launch.warn_after_ms), uptime_ms());
        let go = pb::TaskGo { variables: environment::after_commit(master_port) };
        for task in self.tasks.iter_mut().filter_map(|task| task.go.take()) {
            // A task that has died is found by `reap`.
            let _ = task.send(go.clone());
        }
    }

    fn stop(&mut self, notice: Notice, interruption: Option<String>) {
        // What has ended by now has ended by itself.
        self.reap();
        self.record();
        if let Some(why) = interruption.filter(|_| !self.countdown.is_stopping() && !self.progress.succeeded) {
            self.fail(failure(Kind::Node, None, why));
        }
        self.countdown.stop(if self.launched { notice } else { Notice::unwarned(0) }, uptime_ms());
    }

    fn send_signals(&mut self, has_children: bool) {
        let (now, living) = (uptime_ms(), self.tasks.iter().filter(|task| !task.ended));
        let living: Vec<i32> = living.map(|task| task.process.pid).collect();
        // What they leave behind was never warned, so it has no use for the lead.
        if living.is_empty() {
            self.countdown.skip_lead(now);
        }
        while let Some(due) = self.countdown.take_due(now) {
            match due {
                _ if !self.launched || !has_children => {}
                // A launcher passes it on as it sees fit, and its helpers might die of it.
                Due::Warning => {
                    let number = self.plan.launch.as_ref().map_or(0, |launch| launch.warning_signal);
                    Signal::from_named_raw(number as i32)
                        .into_iter()
                        .for_each(|signal| processes::signal(&living, signal));
                }
                Due::Terminate => {
                    let all = processes::descendants();
                    processes::signal(&all, Signal::TERM);
                    processes::signal(&all, Signal::CONT);
                }
            }
        }
    }

    /// Kills what has outlasted the grace. Returns whether the attempt has stopped and nothing is left.
    fn advance_stop(&self, has_children: bool) -> bool {
        if !self.countdown.is_stopping() || (has_children && self.countdown.overdue_ms(uptime_ms()).is_none()) {
            return false;
        }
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
            match rustix::process::wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) => ended.push((pid.as_raw_pid(), status)),
                Ok(None) => break true,
                Err(error) => break error != rustix::io::Errno::CHILD,
            }
        };
        // Asked after the wait, since the kernel counts the kill before the process dies.
        if !self.countdown.is_stopping()
            && !self.progress.succeeded
            && self.cgroups().is_some_and(cgroup::ran_out_of_memory)
        {
            let limit = show_size(self.plan.launch.as_ref().map_or(0, |launch| launch.memory_bytes));
            let killed = ended.iter().filter(|(_, status)| status.terminating_signal() == Some(libc::SIGKILL));
            let rank = killed
                .filter_map(|(pid, _)| self.tasks.iter().find(|task| task.process.pid == *pid))
                .map(|task| task.rank)
                .next();
            let message = format!("out of memory: killed for passing its limit of {limit}");
            self.fail(pb::Failure { rank, ..failure(Kind::Job, Some(128 + libc::SIGKILL as u32), message) });
        }
        ended.into_iter().for_each(|(pid, status)| self.task_ended(pid, status));
        has_children
    }

    fn task_ended(&mut self, pid: i32, status: WaitStatus) {
        let Some(task) = self.tasks.iter_mut().find(|task| task.process.pid == pid && !task.ended) else { return };
        let (code, how) = match (status.exit_status(), status.terminating_signal()) {
            (Some(code), _) => (code as u32, format!("exited with status {code}")),
            (None, signal) => {
                let signal = signal.unwrap_or(0);
                let name = nix::sys::signal::Signal::try_from(signal).map_or("signal", |known| known.as_str());
                (128 + signal as u32, format!("killed by {name} ({signal})"))
            }
        };
        let stopping = self.countdown.is_stopping();
        // A task that exits 0 on the stop signal, or on a preemption's warning, has not finished its work.
        (task.ended, task.executed, task.succeeded) = (true, self.launched, self.launched && code == 0 && !stopping);
        heartbeat::retire(&self.plan, task.rank);
        let rank = Some(task.rank);
        match (self.launched, stopping) {
            (true, _) if code == 0 => {}
            (true, false) => self.fail(pb::Failure { rank, ..failure(Kind::Job, Some(code), how) }),
            (true, true) => self.fail(pb::Failure { rank, ..failure(Kind::Stopped, Some(code), how) }),
            (false, false) => self.fail(failure(Kind::Node, None, format!("a task's process {how} while preparing"))),
            (false, true) => {}
        }
    }
}
