//! Builds the sandbox, and starts a waiting process for each task.

use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::Context;
use rackem_proto::node::failure::Kind;
use rackem_proto::node::{self as pb, Failure};
use tokio::sync::{mpsc, oneshot};

use super::Event;
use super::capture::Output;
use super::environment::Variables;
use crate::sandbox::{self, account};
use crate::{failure, frames, heartbeat, processes};

/// Below the range from which Linux gives ports to outgoing connections.
const MASTER_PORTS: std::ops::Range<u32> = 20_000..32_000;

pub struct Task {
    pub rank: u32,
    pub process: pb::Process,
    /// Tells the process to execute the program.
    pub go: Option<oneshot::Sender<pb::TaskGo>>,
    pub ended: bool,
    pub sandboxed: bool,
    pub ready: bool,
    pub executed: bool,
    pub succeeded: bool,
}

/// Gives the master's port on the node of rank 0. The tasks say through `events` when they are ready.
pub fn prepare(
    plan: &pb::Plan,
    output: &mut Output,
    tasks: &mut Vec<Task>,
    events: &mpsc::Sender<Event>,
) -> Result<u32, Failure> {
    let node_fault = |error: anyhow::Error| failure(Kind::Node, None, error);
    let launch = plan.launch.as_ref().context("the plan has no launch").map_err(node_fault)?;
    let step = launch.first_step.as_ref().context("the launch has no step").map_err(node_fault)?;
    let run_as = account::resolve(launch, plan.run_as_self).map_err(node_fault)?;
    let run_as = run_as.map_err(|refusal| failure(Kind::Job, Some(1), refusal))?;
    let device =
        plan.channel_folder.as_ref().map(|folder| sandbox::channel_path(Path::new(folder), launch.imex_channel));
    let device = device.map(|path| path.display().to_string());

    let mut start = || {
        let variables = Variables::new(&plan.cluster_id, launch, step, &run_as, device.as_deref())?;
        output.create_folder()?;
        heartbeat::create(plan, run_as.account.as_ref())?;
        if let Some(sandbox) = &plan.sandbox {
            sandbox::build(sandbox, launch, plan.channel_folder.as_deref())?;
        }
        for local_rank in 0..step.tasks_per_node {
            let rank = launch.node_rank * step.tasks_per_node + local_rank;
            let mut command = crate::own_program(crate::TASK_INIT_COMMAND);
            let setup = pb::TaskSetup {
                command: step.command.clone(),
                working_dir: step.working_dir.clone(),
                variables: variables.of_task(rank, local_rank, heartbeat::path(plan, rank)),
                umask: variables.umask,
                account: run_as.account.clone(),
                cgroups: plan.sandbox.as_ref().and_then(|sandbox| sandbox.cgroups.clone()),
                output: output.connect(&mut command, launch, step, rank, run_as.account.as_ref())?,
                channel_device: device.clone().filter(|_| plan.sandbox.is_some()),
                ..Default::default()
            };
            let (ours, theirs) = UnixStream::pair()?;
            // The supervisor reaps all of its descendants itself.
            let child = command.stdin(OwnedFd::from(theirs)).spawn().context("cannot start a task's process")?;
            let go = Some(converse(frames::into_async(ours)?, setup, tasks.len(), events.clone()));
            let process = processes::identify(child.id() as i32);
            tasks.push(Task {
                rank,
                process,
                go,
                ended: false,
                sandboxed: false,
                ready: false,
                executed: false,
                succeeded: false,
            });
        }
        if launch.node_rank == 0 { master_port(&plan.cluster_id, launch) } else { Ok(0) }
    };
    start().map_err(node_fault)
}

/// Sends the setup, and later the word to go, and turns the answers into events.
fn converse(
    socket: tokio::net::UnixStream,
    setup: pb::TaskSetup,
    place: usize,
    events: mpsc::Sender<Event>,
) -> oneshot::Sender<pb::TaskGo> {
    let (mut reader, mut writer) = socket.into_split();
    let (go, word) = oneshot::channel();
    tokio::spawn(async move {
        frames::send(&mut writer, &setup).await?;
        drop(setup);
        frames::send(&mut writer, &word.await.map_err(std::io::Error::other)?).await?;
        // Left open: a process whose `exec` fails waits on it, to be stopped like any other.
        writer.forget();
        std::io::Result::Ok(())
    });
    tokio::spawn(async move {
        loop {
            let reply = frames::receive(&mut reader).await;
            let closed = reply.is_none();
            if events.send(Event::Task(place, reply)).await.is_err() || closed {
                return;
            }
        }
    });
    go
}

/// Jobs that prepare together start their search at different ports, since none holds its port yet.
fn master_port(cluster_id: &str, launch: &pb::Launch) -> anyhow::Result<u32> {
    let seed = cluster_id.bytes().fold(0u64, |seed, byte| seed.wrapping_mul(31).wrapping_add(byte.into()));
    let first = seed.wrapping_add(launch.id.map_or(0, |id| id.job).wrapping_mul(7)) % MASTER_PORTS.len() as u64;
    let mut ports = MASTER_PORTS.cycle().skip(first as usize).take(MASTER_PORTS.len());
    ports
        .find(|port| TcpListener::bind((Ipv4Addr::UNSPECIFIED, *port as u16)).is_ok())
        .context("no port is free for MASTER_PORT")
}
