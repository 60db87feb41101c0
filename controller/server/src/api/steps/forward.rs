//! One call of ForwardPort: who may make it, which node it goes to, and passing its bytes on.
//!
//! A connection is a tunnel to a supervisor, and no step. It has no number, record or state, so it is quick to open
//! and ends with the leader. Each chooses its node afresh, and so follows the job through its restarts.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use rackem_proto::PORT_CHUNK_BYTES;
use rackem_proto::api::forward_port_request::Item;
use rackem_proto::api::{ForwardPortRequest, ForwardPortResponse, ForwardStart};
use rackem_proto::node::from_supervisor::Message as Answer;
use rackem_proto::node::to_supervisor::Message;
use rackem_state::{Job, JobState, Member, NodeName, RequestKey, RoleId};
use rackem_store::journal::Deed;
use rackem_text::excerpt;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

use super::supervisors::{NoAnswer, Supervisors};
use super::{KEY_BYTES, NODE_PATIENCE, note_stranger, own_job, running};
use crate::api::{Answers, Context};
use crate::layers::overloaded;
use crate::leader::Office;
use crate::link::Tunnel;
use crate::views;

const TOO_OLD: &str = "port-forward needs a job that began at feature level 3";
/// For a node to learn that the caller has gone.
const DRAIN_PATIENCE: Duration = Duration::from_secs(10);

type Caller = mpsc::Sender<Result<ForwardPortResponse, Status>>;

pub async fn forward_port(
    context: Context,
    mut requests: Streaming<ForwardPortRequest>,
) -> Result<Answers<ForwardPortResponse>, Status> {
    let Some(Item::Start(start)) = requests.message().await?.and_then(|first| first.item) else {
        return Err(Status::invalid_argument("a connection's first message must be its start"));
    };
    let (office, state) = (context.controller.office()?, context.controller.confirmed().await?);
    let job = own_job(&context, &state, start.job_id)?;
    if !state.at_level(3) {
        return Err(Status::failed_precondition(TOO_OLD));
    }
    let role = (!start.role.is_empty()).then(|| views::roles::find(&job.spec, &start.role));
    let role = role.transpose().map_err(Status::invalid_argument)?;
    let Some(port) = start.port else {
        check(&job, role, &start)?;
        return Ok(futures_util::stream::empty().boxed());
    };
    if !(1..=u32::from(u16::MAX)).contains(&port) || start.key.len() > KEY_BYTES {
        return Err(Status::invalid_argument(format!(
            "a port is from 1 to 65535, and a key has at most {KEY_BYTES} bytes"
        )));
    }

    let id = running(&context, &state, start.job_id, None)?;
    let member = choose(&job, role, &start)?;
    if member.vacant {
        return Err(overloaded(format!(
            "job {} no longer has {}, and no node has taken its place",
            job.id, member.node
        )));
    }
    let what = format!("port {port} of {}", member.node);
    let key = RequestKey::new(&context.caller.user, &format!("\0{what} in {id}: {}", start.key), b"");
    note_stranger(&context, &state, id, Some(key), Deed::PortForward, &what).await?;

    let supervisors = Supervisors { controller: context.controller, office, id, role: member.role };
    let tunnel = connect(&supervisors, &member.node, port).await?;
    let (caller, stream) = mpsc::channel(2);
    tokio::spawn(relay(supervisors.office, tunnel, requests, caller));
    Ok(ReceiverStream::new(stream).boxed())
}

/// Refuses what waiting would not mend.
fn check(job: &Job, role: Option<RoleId>, start: &ForwardStart) -> Result<(), Status> {
    match job.state {
        JobState::Running => choose(job, role, start).map(drop),
        state if state.is_finished() => {
            Err(Status::failed_precondition(format!("job {} has ended: it is {state}", job.id)))
        }
        _ => Ok(()),
    }
}

/// It may be vacant.
fn choose<'a>(job: &'a Job, role: Option<RoleId>, start: &ForwardStart) -> Result<&'a Member, Status> {
    let lacks = |what: String| {
        let within = if role.is_some() { format!(" in the role {}", start.role) } else { String::new() };
        Status::failed_precondition(format!("job {} has no {what}{within}", job.id))
    };
    let attempt = job.attempt().ok_or_else(|| lacks("nodes".into()))?;
    let of_role = role.map(|role| attempt.members_of(role));
    if !start.node.is_empty() {
        let members = of_role.unwrap_or(&attempt.members[..]);
        let named = members.iter().filter(|member| member.node.as_str() == start.node);
        return named
            .min_by_key(|member| member.vacant)
            .ok_or_else(|| lacks(format!("node {}", excerpt(&start.node, 80))));
    }
    let members = of_role.unwrap_or(job.world(attempt, RoleId::default()));
    let tasks_per_node = job.spec.role(role.unwrap_or_default()).step.tasks_per_node.max(1);
    members.get((start.rank / tasks_per_node) as usize).ok_or_else(|| lacks(format!("rank {}", start.rank)))
}

async fn connect(supervisors: &Supervisors, node: &NodeName, port: u32) -> Result<Tunnel, Status> {
    let message = Message::Connect(port);
    match timeout(NODE_PATIENCE, supervisors.call_if_known(node, &message)).await {
        Ok(Ok((tunnel, Answer::Done(_)))) => Ok(tunnel),
        Ok(Ok((_, Answer::Refusal(cause)))) => {
            Err(Status::failed_precondition(format!("{node}: {}", excerpt(&cause, 300))))
        }
        Ok(Err(NoAnswer::Unknown)) => Err(Status::failed_precondition(format!("{node} hangs up; {TOO_OLD}"))),
        Ok(Ok(_) | Err(NoAnswer::Gone)) => Err(overloaded(format!("job {} has ended on {node}", supervisors.id.job))),
        Err(_) => Err(overloaded(format!("port {port} of {node} does not answer"))),
    }
}

async fn relay(office: Arc<Office>, tunnel: Tunnel, mut requests: Streaming<ForwardPortRequest>, caller: Caller) {
    let Tunnel { down, mut up } = tunnel;
    let to_node = async move {
        loop {
            let Ok(Some(ForwardPortRequest { item: Some(Item::Data(chunk)) })) = requests.message().await else {
                return Status::cancelled("the caller has broken off before the end of its data");
            };
            if chunk.data.len() > PORT_CHUNK_BYTES {
                return Status::invalid_argument(format!("a message has at most {PORT_CHUNK_BYTES} bytes of data"));
            }
            let is_last = chunk.end;
            down.send(Message::PortData(chunk)).await;
            if is_last {
                // Dropping `down` would end the other direction too.
                return std::future::pending().await;
            }
        }
    };
    let to_caller = async {
        while let Some(Answer::PortData(chunk)) = up.next().await {
            let _ = caller.send(Ok(ForwardPortResponse { data: Some(chunk) })).await;
        }
    };
    let failure = tokio::select! {
        status = to_node => Some(status),
        () = to_caller => None,
        () = caller.closed() => None,
        () = office.closed.cancelled() => Some(Status::unavailable("the leader changed")),
    };
    let tell = async move {
        if let Some(status) = failure {
            let _ = caller.send(Err(status)).await;
        }
    };
    // The tunnel's end lies behind data that a server may not read until its own has been taken.
    let drain = timeout(DRAIN_PATIENCE, async { while up.next().await.is_some() {} });
    let _ = tokio::join!(tell, drain);
}
