//! Answers other controllers, on the port and the threads that Raft has to itself.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use openraft::ServerState;
use openraft::raft::{AppendEntriesRequest, AppendError, TransferLeaderRequest, VoteRequest, VoteResponse};
use rackem_proto::peer::peer_server::Peer;
use rackem_proto::{api, peer as pb};
use tonic::{Request, Response, Status, Streaming};

use crate::auth::keys;
use crate::controller::Controller;
use crate::leader::Leadership;
use crate::raft::{compaction, succession};
use rackem_setup::pki::{Authority, Claims, Holder};
use rackem_store::codec::Wire;
use rackem_store::raft::Types;
use rackem_store::raft::Vote;
use rackem_store::unix_ms;
use rackem_store::{self as store, SnapshotData};

/// Well inside the interval, after which the next heartbeat is due.
const HEARTBEAT_PATIENCE: Duration = Duration::from_millis(10);

pub struct PeerService(pub Arc<Controller>);

type Answer<T> = Result<Response<T>, Status>;

fn read<T: Wire<W>, W>(wire: W) -> Result<T, Status> {
    T::from_wire(wire).map_err(|error| Status::invalid_argument(error.to_string()))
}

fn failed(error: impl std::fmt::Display) -> Status {
    Status::unavailable(format!("{error:#}"))
}

fn vote_response(reply: VoteResponse<Types>) -> Response<pb::VoteResponse> {
    Response::new(pb::VoteResponse {
        vote: reply.vote.to_wire(),
        granted: reply.vote_granted,
        last: reply.last_log_id.to_wire(),
    })
}

impl PeerService {
    /// Lets through only controllers.
    pub fn guard(request: Request<()>) -> Result<Request<()>, Status> {
        match Claims::shown(request.extensions()).and_then(|claims| claims.holder) {
            Some(Holder::Controller) => Ok(request),
            _ => Err(Status::permission_denied("this port is for controllers")),
        }
    }

    fn routed<T>(&self, request: Request<T>) -> Result<T, Status> {
        self.0.peers.check_route(&request).map(|()| request.into_inner())
    }

    fn vote_request(&self, request: Request<pb::VoteRequest>) -> Result<VoteRequest<Types>, Status> {
        let request = self.routed(request)?;
        let named: Option<Vote> = read(request.transferred_by)?;
        // During a rolling upgrade a candidate may not say who handed over. It means the leader that we follow.
        let (followed, _) = self.0.log.extent();
        Ok(VoteRequest {
            vote: read(request.vote)?,
            last_log_id: read(request.last)?,
            leadership_transfer_from: named.or(followed).filter(|_| request.transfer),
        })
    }

    /// openraft answers a heartbeat only once the log is flushed, and a leader with no answers stops sending them. So
    /// slow disks would cause an election, which cannot help. Our vote is all that the leader needs to know.
    async fn answer_heartbeat(&self, leader: Vote) {
        tokio::time::sleep(HEARTBEAT_PATIENCE).await;
        let (vote, _) = self.0.log.extent();
        if vote != Some(leader) {
            std::future::pending::<()>().await;
        }
    }

    /// Finds a store that was rolled back under a running controller's identity, or a disk that lied about a flush.
    fn check_memory(&self, leader: Vote, acknowledged_below: u64) {
        let (vote, last) = self.0.log.extent();
        let end = last.map_or(0, |id| id.index + 1);
        // Only a later leader can have had those entries removed.
        if acknowledged_below > end.max(self.0.state().index() + 1) && vote.is_none_or(|vote| vote <= leader) {
            self.0.peers.runs.retire("its store has lost log entries that it had acknowledged");
        }
    }
}

/// This controller, as `cluster status` shows it.
pub async fn describe(controller: &Controller) -> api::Controller {
    let (metrics, state, leadership) =
        (controller.metrics(), controller.state(), controller.leadership.borrow().clone());
    let applied = state.index();
    let hash = controller.hasher.hash(state).await.map(|hash| hash.to_string());
    let role = match metrics.state {
        // Raft goes on saying so on a leader that is cut off, or whose disk has stalled.
        ServerState::Leader => match leadership {
            Leadership::Here(_) => "leader",
            Leadership::Elsewhere(_) => "follower",
            Leadership::Unknown => "candidate",
        },
        ServerState::Follower => "follower",
        ServerState::Candidate => "candidate",
        ServerState::Learner | ServerState::Shutdown => "learner",
    };
    api::Controller {
        name: controller.identity.name.clone(),
        role: role.into(),
        address: String::new(),
        version: Some(env!("CARGO_PKG_VERSION").into()),
        term: Some(metrics.current_term),
        applied: Some(applied),
        state_hash: hash,
        snapshot: metrics.snapshot.map(|id| id.index),
        purged: metrics.purged.map(|id| id.index),
        feature_level: Some(controller.max_feature_level),
        http_port: Some(controller.http_port.into()),
    }
}

#[tonic::async_trait]
impl Peer for PeerService {
    async fn meet(&self, request: Request<pb::Greeting>) -> Answer<pb::Greeting> {
        let greeting = request.into_inner();
        let from = greeting.from;
        // A caller whose store has gone back learns so from the answer.
        self.0.peers.greeted(greeting).await?;
        Ok(Response::new(self.0.peers.greeting(from)))
    }

    async fn ask(&self, request: Request<pb::AskRequest>) -> Answer<pb::Condition> {
        let dead_leader = if request.get_ref().about_leader { succession::dead_leader(&self.0).await } else { None };
        let (controller, metrics) = (&self.0, self.0.metrics());
        let (members, (_, last)) = (&metrics.committed_membership_config, controller.log.extent());
        Ok(Response::new(pb::Condition {
            cluster_id: controller.identity.cluster_id.clone(),
            epoch: controller.identity.epoch,
            id: controller.identity.controller_id,
            feature_level: controller.max_feature_level,
            can_lead: controller.can_lead(),
            dead_leaders_term: dead_leader.map(|vote| vote.leader_id.term),
            last_index: last.map_or(0, |id| id.index),
            last_term: last.map_or(0, |id| id.leader_id.term),
            members_index: members.log_id().map_or(0, |id| id.index),
            members: members.nodes().map(|(id, _)| *id).collect(),
            leads: controller.office().is_ok(),
            baseline: Some(store::baseline(&controller.state())),
            ca_stage: controller.keys.held().and_then(|held| held.stage().to_wire()),
        }))
    }

    async fn append(&self, request: Request<pb::AppendRequest>) -> Answer<pb::AppendResponse> {
        use pb::append_response::Result::{Accepted, Conflict, HigherVote};
        let request = self.routed(request)?;
        self.0.leader_heard.send_replace(std::time::Instant::now());
        let (vote, is_heartbeat) = (read(request.vote)?, request.is_heartbeat);
        self.check_memory(vote, request.acknowledged_below);
        if !request.entries.is_empty() {
            compaction::await_room(&self.0.log, self.0.states.clone()).await;
        }
        let request = AppendEntriesRequest {
            vote,
            prev_log_id: read(request.previous)?,
            entries: read(request.entries)?,
            leader_commit: read(request.committed)?,
        };
        let last = request.last_log_id();
        let response = tokio::select! {
            biased;
            response = self.0.raft.append_entries(request) => response.map_err(failed)?,
            () = self.answer_heartbeat(vote), if is_heartbeat => Ok(last),
        };
        let result = match response {
            Ok(accepted) if accepted == last => Accepted(pb::Accepted::default()),
            Ok(accepted) => Accepted(pb::Accepted { partly: true, up_to: accepted.to_wire() }),
            Err(AppendError::Conflict { .. }) => Conflict(pb::Conflict {}),
            Err(AppendError::HigherVote(vote)) => HigherVote(vote.to_wire()),
        };
        Ok(Response::new(pb::AppendResponse { result: Some(result) }))
    }

    async fn vote(&self, request: Request<pb::VoteRequest>) -> Answer<pb::VoteResponse> {
        self.0.raft.vote(self.vote_request(request)?).await.map(vote_response).map_err(failed)
    }

    async fn pre_vote(&self, request: Request<pb::VoteRequest>) -> Answer<pb::VoteResponse> {
        self.0.raft.pre_vote(self.vote_request(request)?).await.map(vote_response).map_err(failed)
    }

    async fn install_snapshot(&self, request: Request<Streaming<pb::SnapshotChunk>>) -> Answer<pb::SnapshotResponse> {
        let mut chunks = self.routed(request)?;
        let mut file = tempfile::tempfile_in(&self.0.store_folder).map_err(failed)?;
        let mut vote = None;
        while let Some(chunk) = chunks.message().await? {
            vote = vote.or(chunk.vote);
            if chunk.omitted_below > store::baseline(&self.0.state()).below {
                return Err(Status::failed_precondition("this controller has restarted, and needs more of the rows"));
            }
            tokio::task::block_in_place(|| file.write_all(&chunk.data)).map_err(failed)?;
        }
        let snapshot = tokio::task::block_in_place(|| SnapshotData::received(file)).map_err(failed)?;
        let reply = self.0.raft.install_full_snapshot(read(vote)?, snapshot).await.map_err(failed)?;
        Ok(Response::new(pb::SnapshotResponse { vote: reply.vote.to_wire() }))
    }

    async fn transfer_leader(&self, request: Request<pb::TransferRequest>) -> Answer<pb::TransferResponse> {
        let request = self.routed(request)?;
        let request = TransferLeaderRequest::new(read(request.from)?, request.to, read(request.last)?);
        self.0.raft.handle_transfer_leader(request).await.map_err(failed)?.map_err(failed)?;
        Ok(Response::new(pb::TransferResponse {}))
    }

    async fn read_clock(&self, request: Request<pb::ReadClockRequest>) -> Answer<pb::ReadClockResponse> {
        self.routed(request)?;
        Ok(Response::new(pb::ReadClockResponse { unix_ms: unix_ms() }))
    }

    async fn share_ca(&self, request: Request<pb::ShareCaRequest>) -> Answer<pb::ShareCaResponse> {
        let offered = self.routed(request)?.authority.unwrap_or_default();
        let next = Authority::from_wire(offered).map_err(|error| Status::invalid_argument(format!("{error:#}")))?;
        let controller = self.0.clone();
        tokio::task::spawn_blocking(move || keys::accept(&controller, next)).await.map_err(failed)?.map_err(failed)?;
        Ok(Response::new(pb::ShareCaResponse {}))
    }

    async fn describe(&self, request: Request<pb::DescribeRequest>) -> Answer<api::Controller> {
        self.routed(request)?;
        Ok(Response::new(describe(&self.0).await))
    }
}
