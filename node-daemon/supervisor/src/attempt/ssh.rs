//! Takes the user's ssh sessions into the attempt's cgroups.
//!
//! The thread that stops the attempt also adopts, so a session is either refused or there for the stop. What runs
//! in a session gets SIGTERM and the grace, since it may be a launcher's ranks. sshd's own processes get only the kill,
//! and the attempt does not wait for them.

use std::fs::File;
use std::os::fd::AsFd;
use std::time::Duration;

use rackem_proto::node as pb;
use rustix::process::{Pid, Resource, Signal, getrlimit, prlimit};
use tokio::io::Interest;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{sleep, timeout};

use super::Attempt;
use crate::frames;
use crate::processes;
use crate::sandbox::cgroup;
use crate::supervise::{Event, WATCH_INTERVAL};
use crate::task::environment;

/// A launcher on another node may log in before this one has heard of the commit.
const COMMIT_PATIENCE: Duration = Duration::from_secs(3);
/// The second is its name from OpenSSH 9.8.
const SSHD_NAMES: [&str; 2] = ["sshd", "sshd-session"];

/// Only the daemon's user can reach the socket.
pub async fn answer_logins(listener: UnixListener, told: watch::Sender<pb::Progress>, events: mpsc::Sender<Event>) {
    loop {
        match listener.accept().await {
            Ok((socket, _)) => drop(tokio::spawn(converse(socket, told.subscribe(), events.clone()))),
            Err(_) => sleep(WATCH_INTERVAL).await,
        }
    }
}

async fn converse(
    mut socket: UnixStream,
    mut progress: watch::Receiver<pb::Progress>,
    events: mpsc::Sender<Event>,
) -> Option<()> {
    let request: pb::SshRequest = frames::receive(&mut socket).await?;
    let is_adoption = request.adopt.is_some();
    let commit = async { progress.wait_for(|now| now.started || now.gone || !now.prepared).await.is_ok() };
    let _ = timeout(COMMIT_PATIENCE, commit).await;
    let (line, answer) = oneshot::channel();
    events.send(Event::Ssh(request, line)).await.ok()?;
    let reply = answer.await.ok()?;
    frames::send(&mut socket, &reply).await.ok()?;
    if is_adoption && reply.refusal.is_none() {
        send_namespaces(&socket).await.ok()?;
    }
    Some(())
}

/// Once a thread here has acted as the user, another process needs `CAP_SYS_PTRACE` to open these, and sshd may lack it.
async fn send_namespaces(socket: &UnixStream) -> std::io::Result<()> {
    for name in ["ipc", "mnt"] {
        let namespace = File::open(format!("/proc/self/ns/{name}"))?;
        socket.async_io(Interest::WRITABLE, || frames::send_file(socket, Some(namespace.as_fd()))).await?;
    }
    Ok(())
}

impl Attempt {
    /// All that runs in the sessions, except sshd. None of it is the supervisor's child.
    pub(super) fn ssh_programs(&self) -> Vec<i32> {
        let mut programs = self.cgroups().map(cgroup::adopted).unwrap_or_default();
        programs.retain(|pid| !SSHD_NAMES.iter().any(|name| processes::is_named(*pid, name)));
        programs
    }

    pub(super) fn terminate_ssh_programs(&self) {
        processes::terminate(|| self.ssh_programs());
        // An interactive shell ignores SIGTERM, and would keep the node for the whole grace.
        let mut on_terminals = self.ssh_programs();
        on_terminals.retain(|pid| processes::controls_terminal(*pid));
        processes::signal(&on_terminals, Signal::HUP);
    }

    pub(super) fn answer_login(&self, request: pb::SshRequest) -> pb::SshReply {
        let refuse = |why: anyhow::Error| pb::SshReply { refusal: Some(format!("{why:#}")), ..Default::default() };
        self.admit(request).unwrap_or_else(refuse)
    }

    fn admit(&self, request: pb::SshRequest) -> anyhow::Result<pb::SshReply> {
        anyhow::ensure!(!self.countdown.is_stopping(), "is stopping");
        let Some(steps) = self.steps.as_ref().filter(|_| self.launched) else { anyhow::bail!("has not started yet") };
        let stage = &steps.stage;
        let Some(cgroups) = stage.cgroups() else { anyhow::bail!("has no sandbox") };
        anyhow::ensure!(stage.owner().is_some_and(|owner| owner.name == request.user), "runs as another user");
        // The login would hang.
        anyhow::ensure!(self.is_permitted(), "is frozen until the node hears from the cluster");

        if let Some(sshd) = request.adopt {
            // The request may have waited so long that another process has its id.
            anyhow::ensure!(processes::lives(&sshd), "found that the connection had closed");
            cgroup::adopt(cgroups, sshd.pid).map_err(|error| error.context("cannot take the session"))?;
            // RDMA pins memory, and pam_limits has set a login's limit.
            let _ =
                Pid::from_raw(sshd.pid).map(|pid| prlimit(Some(pid), Resource::Memlock, getrlimit(Resource::Memlock)));
        }
        Ok(pb::SshReply {
            refusal: None,
            memory_nodes: stage.binding().unwrap_or_default().memory_nodes,
            variables: environment::of_ssh_session(stage),
        })
    }
}
