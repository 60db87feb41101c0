//! One attempt on one node, in a process that outlives the daemon.
//!
//! It records the step before starting it and how it ended afterwards, so a daemon that comes back
//! later finds out. A failure is reported, and the controller orders the stop. Only at a fence does
//! the supervisor stop the tasks by itself.

mod capture;
mod environment;
mod prepare;

use std::io;
use std::path::Path;
use std::time::Duration;

pub use environment::marks;
use rackem_disk::{Survive, record};
use rackem_proto::node::failure::Kind;
use rackem_proto::node::{self as pb, wanted::Goal};
use rackem_text::quantity::show_size;
use rustix::process::{
    Resource, Rlimit, Signal, WaitOptions, WaitStatus, getpid, getrlimit, set_child_subreaper, setrlimit,
};
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until, timeout};

use self::capture::Output;
use self::prepare::Task;
use crate::fence::{self, Fence};
use crate::folder::AttemptFolder;
use crate::sandbox::cgroup;
use crate::{failure, frames, processes, uptime_ms};

/// While running, to notice a helper process killed for memory.
const WATCH_INTERVAL: Duration = Duration::from_secs(1);
/// While killing, to catch processes forked in the meantime.
const KILL_INTERVAL: Duration = Duration::from_millis(20);

enum Event {
    Order(pb::Order),
    /// From the task at this place; `None` when its socket closes, which a successful `exec` does.
    Task(usize, Option<pb::TaskReply>),
}

/// The body of the supervisor process, whose standard input is the socket that it listens on.
pub fn supervise(folder: &Path) -> anyhow::Result<()> {
    let listener = std::os::unix::net::UnixListener::from(frames::take_stdin()?);
    listener.set_nonblocking(true)?;
    rustix::process::setsid()?;
    set_child_subreaper(Some(getpid()))?;
    // Each task takes up to five descriptors here. Tasks inherit the limit, and collectives need many too.
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(most.unwrap_or(u64::MAX).min(1 << 20)), maximum: most });
    let folder = AttemptFolder(folder.to_owned());
    let plan = record::load(&folder.plan())?;
    // One thread, because the mount namespace belongs to the thread that makes it.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(run(folder, plan, listener));
    runtime.shutdown_background();
    outcome
}

async fn run(folder: AttemptFolder, plan: pb::Plan, listener: std::os::unix::net::UnixListener) -> anyhow::Result<()> {
    let (mut children, mut terminate) = (signal(SignalKind::child())?, signal(SignalKind::terminate())?);
    // Handling these also means that tasks start with them at their defaults, however the daemon was started.
    for kind in [
        SignalKind::hangup(),
        SignalKind::interrupt(),
        SignalKind::quit(),
        SignalKind::user_defined1(),
        SignalKind::user_defined2(),
    ] {
        drop(signal(kind)?);
    }
    let (events, mut inbox) = mpsc::channel(64);
    let told = watch::Sender::new(pb::Progress::default());
    tokio::spawn(answer_daemons(UnixListener::from_std(listener)?, told.clone(), events.clone()));

    let output = Output::new(&plan);
    let mut attempt = Attempt {
        fence: Fence::new(plan.launch.as_ref().map_or(0, |launch| launch.fence_after_ms), uptime_ms()),
        folder,
        plan,
        output,
        tasks: Vec::new(),
        progress: Default::default(),
        told,
        launched: false,
        kill_at: None,
    };
    match prepare::prepare(&attempt.plan, &mut attempt.output, &mut attempt.tasks, &events) {
        Ok(port) => attempt.progress.master_port = port,
        Err(failed) => attempt.fail(failed),
    }
    loop {
        attempt.watch_fence();
        let has_children = attempt.reap();
        if attempt.advance_stop(has_children) {
            break;
        }
        attempt.record();
        let wake = match attempt.kill_at {
            Some(at) if at > Instant::now() => at,
            // A process stuck in the kernel may stay for hours.
            Some(at) => Instant::now() + at.elapsed().clamp(KILL_INTERVAL, WATCH_INTERVAL),
            None => Instant::now() + WATCH_INTERVAL,
        };
        let fence_left = attempt.fence.map(|fence| Duration::from_millis(fence.left_ms(uptime_ms())));
        let wake = fence_left.map_or(wake, |left| wake.min(Instant::now() + left));
        tokio::select! {
            Some(event) = inbox.recv() => attempt.handle(event),
            _ = terminate.recv() => {
                let grace_ms = attempt.plan.launch.as_ref().map_or(0, |launch| launch.grace_ms);
                attempt.stop(grace_ms, Some("the attempt's supervisor was told to terminate".into()));
            }
            _ = children.recv() => {}
            () = sleep_until(wake) => {}
        }
    }
    attempt.output.finish().await;
    attempt.progress.gone = true;
    attempt.record();
    // The file has the last word for a daemon that is away; this is for one whose disk is full.
    let _ = timeout(Duration::from_secs(1), attempt.told.closed()).await;
    Ok(())
}

async fn answer_daemons(listener: UnixListener, told: watch::Sender<pb::Progress>, events: mpsc::Sender<Event>) {
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(WATCH_INTERVAL).await;
            continue;
        };
        let ((mut reader, mut writer), mut progress, events) = (socket.into_split(), told.subscribe(), events.clone());
        let down = async move {
            while let Some(order) = frames::receive(&mut reader).await {
                let _ = events.send(Event::Order(order)).await;
            }
        };
        let up = async move {
            loop {
                let now = progress.borrow_and_update().clone();
                if frames::send(&mut writer, &now).await.is_err() || now.gone || progress.changed().await.is_err() {
                    return;
                }
            }
        };
        tokio::spawn(down);
        tokio::spawn(up);
    }
}

struct Attempt {
    folder: AttemptFolder,
    plan: pb::Plan,
    output: Output,
    tasks: Vec<Task>,
    progress: pb::Progress,
    told: watch::Sender<pb::Progress>,
    /// The tasks have been told to execute.
    launched: bool,
    /// Set by the stop: when the grace ends.
    kill_at: Option<Instant>,
    /// Until it closes.
    fence: Option<Fence>,
}

impl Attempt {
    fn cgroups(&self) -> Option<&pb::Cgroups> {
        self.plan.sandbox.as_ref()?.cgroups.as_ref()
    }

    fn fail(&mut self, failure: pb::Failure) {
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
        self.progress.prepared |= prepared && self.kill_at.is_none();
        self.progress.started |= self.launched && self.tasks.iter().all(|task| task.executed);
        self.progress.succeeded |= self.launched && succeeded;
        if *self.told.borrow() != self.progress {
            if let Err(error) = self.save() {
                tracing::error!(%error, "cannot record the attempt's status");
            }
            self.told.send_replace(self.progress.clone());
        }
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Order(pb::Order { wanted, interruption, confirmed_ms }) => {
                self.fence.iter_mut().for_each(|fence| fence.renew(confirmed_ms, uptime_ms()));
                self.watch_fence();
                let wanted = wanted.unwrap_or_default();
                match wanted.goal() {
                    Goal::Run => self.launch(wanted.master_port),
                    Goal::Stop => self.stop(wanted.grace_ms, interruption),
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
            self.stop(fence::GRACE_MS, Some(closed.reason()));
        }
    }

    fn launch(&mut self, master_port: u32) {
        if self.launched || self.kill_at.is_some() || !self.progress.prepared || self.progress.failure.is_some() {
            return;
        }
        self.launched = true;
        if let Err(error) = self.output.save_index().and_then(|()| self.save()) {
            self.launched = false;
            return self.fail(failure(Kind::Node, None, format!("cannot record the start: {error}")));
        }
        let go = pb::TaskGo { variables: environment::after_commit(master_port) };
        for task in self.tasks.iter_mut().filter_map(|task| task.go.take()) {
            // A task that has died is found by `reap`.
            let _ = task.send(go.clone());
        }
    }

    fn stop(&mut self, grace_ms: u64, interruption: Option<String>) {
        let has_children = self.reap();
        self.record();
        let kill_at = Instant::now() + Duration::from_millis(if self.launched { grace_ms } else { 0 });
        if self.kill_at.is_none() {
            if let Some(why) = interruption.filter(|_| !self.progress.succeeded) {
                self.fail(failure(Kind::Node, None, why));
            }
            if self.launched && has_children {
                let all = processes::descendants();
                processes::signal(&all, Signal::TERM);
                processes::signal(&all, Signal::CONT);
            }
        }
        self.kill_at = Some(self.kill_at.map_or(kill_at, |earlier| earlier.min(kill_at)));
    }

    /// Kills what has outlasted the grace. Returns whether the attempt has stopped and nothing is left.
    fn advance_stop(&self, has_children: bool) -> bool {
        let Some(kill_at) = self.kill_at else { return false };
        if has_children && Instant::now() < kill_at {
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
        if self.kill_at.is_none() && !self.progress.succeeded && self.cgroups().is_some_and(cgroup::ran_out_of_memory) {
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
        let stopping = self.kill_at.is_some();
        // A task that exits 0 on the stop signal has not finished its work.
        (task.ended, task.executed, task.succeeded) = (true, self.launched, self.launched && code == 0 && !stopping);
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
