//! The leader's calls, and sending it a step's output and progress.

use std::sync::Arc;

use futures_util::future::join_all;
use rackem_proto::api::{OutputChunk, OutputPosition};
use rackem_proto::node::from_supervisor::Message as Answer;
use rackem_proto::node::to_supervisor::Message;
use rackem_proto::node::{self as pb, StepProgress};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{mpsc, watch};

use crate::forward::Loopback;
use crate::frames;
use crate::output::spool::Spool;
use crate::supervise::{Event, WATCH_INTERVAL};

/// The way back to the leader. The call ends when this is dropped.
pub type Line = mpsc::Sender<Answer>;

/// Each call in progress holds a receiver of `calls`.
pub async fn answer_calls(
    listener: UnixListener,
    told: watch::Sender<pb::Progress>,
    calls: watch::Sender<()>,
    events: mpsc::Sender<Event>,
    loopback: Option<Loopback>,
) {
    // A script on another node may ask for a step before this one has heard of the commit.
    drop(told.subscribe().wait_for(|progress| progress.started || progress.gone).await);
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(WATCH_INTERVAL).await;
            continue;
        };
        let (call, events, loopback) = (calls.subscribe(), events.clone(), loopback.clone());
        tokio::spawn(async move {
            converse(socket, events, loopback).await;
            drop(call);
        });
    }
}

async fn converse(socket: UnixStream, events: mpsc::Sender<Event>, loopback: Option<Loopback>) -> Option<()> {
    let (mut reader, mut writer) = socket.into_split();
    let first = frames::receive::<pb::ToSupervisor>(&mut reader).await?.message?;
    if let Message::Connect(port) = first {
        return loopback?.serve(port, reader, writer).await;
    }
    let step = if let Message::Open(open) = &first { Some(open.step) } else { None };
    let (line, mut answers) = mpsc::channel(2);
    events.send(Event::Call(first.into(), line)).await.ok()?;
    let down = async {
        while let Some(pb::ToSupervisor { message }) = frames::receive(&mut reader).await {
            if let Some((step, message)) = step.zip(message) {
                let _ = events.send(Event::Steer(step, message.into())).await;
            }
        }
    };
    let up = async {
        while let Some(answer) = answers.recv().await
            && frames::send(&mut writer, &pb::FromSupervisor { message: Some(answer) }).await.is_ok()
        {}
    };
    tokio::select! {
        () = down => None,
        () = up => Some(()),
    }
}

/// Lets the tasks run ahead again once their reader has gone, unless another has come.
struct Attached(u64, Vec<Arc<Spool>>);

impl Drop for Attached {
    fn drop(&mut self) {
        for spool in &self.1 {
            spool.marks.send_modify(|marks| _ = marks.reader.take_if(|(reader, _)| *reader == self.0));
        }
    }
}

/// Until the step has ended and all is sent, or the leader has gone. `reader` numbers the call.
pub async fn follow(
    reader: u64,
    spools: Vec<Arc<Spool>>,
    resume: Vec<OutputPosition>,
    mut progress: watch::Receiver<StepProgress>,
    line: Line,
) {
    let attached = Attached(reader, spools);
    for spool in &attached.1 {
        let resumed = resume.iter().find(|at| (at.rank, at.stderr) == (spool.rank, spool.stderr));
        spool.marks.send_modify(|marks| marks.reader = Some((reader, resumed.map_or(0, |at| at.offset))));
    }
    let output = async {
        join_all(attached.1.iter().map(|spool| send_output(reader, spool, &line))).await;
    };
    let news = async {
        loop {
            let now = StepProgress { ended: false, ..progress.borrow_and_update().clone() };
            let _ = line.send(Answer::Progress(now)).await;
            if progress.borrow().ended || progress.changed().await.is_err() {
                return;
            }
        }
    };
    tokio::select! {
        _ = async { tokio::join!(output, news) } => {}
        () = line.closed() => return,
    }
    let last = progress.borrow().clone();
    let _ = line.send(Answer::Progress(last)).await;
}

async fn send_output(reader: u64, spool: &Spool, line: &Line) -> Option<()> {
    let (rank, mut changes) = (spool.rank, spool.marks.subscribe());
    let mut offset = changes.borrow().reader?.1;
    loop {
        drop(changes.wait_for(|marks| marks.closed || marks.size > offset).await);
        let slot = line.reserve().await.ok()?;
        let marks = *changes.borrow();
        if marks.punched > offset {
            let missing = marks.punched - std::mem::replace(&mut offset, marks.punched);
            slot.send(Answer::Gap(format!("{missing} bytes of rank {rank}'s output were over the node's limit")));
        } else if marks.size > offset {
            let data = match spool.read(offset, marks.size) {
                Ok(data) => data,
                Err(error) => {
                    slot.send(Answer::Gap(format!("cannot read the output of rank {rank}: {error}")));
                    spool.marks.send_modify(|marks| marks.reader = None);
                    return None;
                }
            };
            let position = Some(OutputPosition {
                rank,
                stderr: spool.stderr,
                offset,
                launch: Default::default(),
                role: Default::default(),
            });
            offset += data.len() as u64;
            slot.send(Answer::Chunk(OutputChunk { position, data }));
        } else {
            let gap = format!("the node's disk did not take {} bytes of rank {rank}'s output", marks.lost);
            return (marks.lost > 0).then(|| slot.send(Answer::Gap(gap)));
        }
        spool.marks.send_modify(|marks| marks.reader = Some((reader, offset)));
    }
}
