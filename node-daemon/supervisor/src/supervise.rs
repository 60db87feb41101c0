//! One attempt on one node, in a process that outlives the daemon.
//!
//! It records the step before starting it and how it ended afterwards, so a daemon that comes back
//! later finds out. A failure is reported, and the controller orders the stop. By itself the supervisor
//! only freezes the tasks when their permit lapses, and stops them at a `--fence-after`.

use std::path::Path;
use std::time::Duration;

use rackem_disk::record;
use rackem_proto::node as pb;
use rustix::process::{getpid, set_child_subreaper};
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{sleep, timeout};

use crate::attempt::{Attempt, ssh};
use crate::folder::AttemptFolder;
use crate::forker::set_name;
use crate::frames;
use crate::launcher::BeforeTask;
use crate::{mpi, steps, task};

/// While running, to notice a helper process killed for memory.
pub const WATCH_INTERVAL: Duration = Duration::from_secs(1);

/// For those who follow steps to get the last of the output.
const LAST_OUTPUT_PATIENCE: Duration = Duration::from_secs(2);

pub enum Event {
    Order(pb::Order),
    /// `None` when the task's socket closes, which a successful `exec` does.
    Task(task::Address, Option<pb::TaskReply>),
    /// The first message of a call from the leader, and the way back.
    Call(Box<pb::to_supervisor::Message>, steps::Line),
    /// A later message of the call that opened this step.
    Steer(u32, Box<pb::to_supervisor::Message>),
    /// These five are of a step, or with `None` of the attempt's own tasks.
    MpiCalled(Option<u32>, mpi::Sockets),
    MpiBegun(Option<u32>),
    /// This rank has finalized after all, or has had its time to.
    MpiSettled(Option<u32>, u32),
    MpiAborted(Option<u32>, pb::MpiAbort),
    HelperFailed(Option<u32>, pb::Failure),
    HubCalled,
    Ssh(pb::SshRequest, oneshot::Sender<pb::SshReply>),
}

/// The body of the supervisor process, whose standard input is the socket that it listens on.
pub fn supervise(folder: &Path, before_task: BeforeTask) -> anyhow::Result<()> {
    let listener = std::os::unix::net::UnixListener::from(frames::take_stdin()?);
    listener.set_nonblocking(true)?;
    rustix::process::setsid()?;
    set_child_subreaper(Some(getpid()))?;
    set_name(&format!("job {}", folder.file_name().unwrap_or_default().display()));
    let folder = AttemptFolder(folder.to_owned());
    let plan = record::load(&folder.plan())?;
    // One thread, because the mount namespace belongs to the thread that makes it.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(run(folder, plan, listener, before_task));
    runtime.shutdown_background();
    outcome
}

async fn run(
    folder: AttemptFolder,
    plan: pb::Plan,
    listener: std::os::unix::net::UnixListener,
    before_task: BeforeTask,
) -> anyhow::Result<()> {
    let (mut children, mut terminate) = (signal(SignalKind::child())?, signal(SignalKind::terminate())?);
    // None of these ends a supervisor.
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

    let calls = watch::Sender::new(());
    let callers = folder.listen_for_steps()?;
    tokio::spawn(ssh::answer_logins(folder.listen_for_ssh()?, told.clone(), events.clone()));

    let mut attempt = Attempt::prepare(folder, plan, told.clone(), &events, before_task);
    tokio::spawn(steps::answer_calls(callers, told.clone(), calls.clone(), events.clone(), attempt.loopback()));
    while let Some(patience) = attempt.advance() {
        tokio::select! {
            Some(event) = inbox.recv() => attempt.handle(event),
            _ = terminate.recv() => attempt.terminate(),
            _ = children.recv() => {}
            () = sleep(patience) => {}
        }
    }
    drop(inbox);
    attempt.finish(async { drop(timeout(LAST_OUTPUT_PATIENCE, calls.closed()).await) }).await;
    // The file has the last word for a daemon that is away; this is for one whose disk is full.
    let _ = timeout(Duration::from_secs(1), told.closed()).await;
    Ok(())
}

async fn answer_daemons(listener: UnixListener, told: watch::Sender<pb::Progress>, events: mpsc::Sender<Event>) {
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            sleep(WATCH_INTERVAL).await;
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
