//! openraft's view of the calls to other controllers.

use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{RPCOption, RaftNetworkFactory, v2::RaftNetworkV2};
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, SnapshotResponse, TransferLeaderRequest, TransferLeaderResponse,
    VoteRequest, VoteResponse,
};
use rackem_proto::peer as pb;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use crate::Peers;
use crate::peers::{Lane, Link};
use rackem_store::codec::Wire;
use rackem_store::priority;
use rackem_store::raft::{Member, Snapshot, Types, Vote};

/// Pings find a dead peer sooner. This ends the wait on one whose disk has stalled.
const APPEND_TIMEOUT: Duration = Duration::from_secs(10);
/// openraft sends no heartbeat while the last one is unanswered.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(1);
const SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(30 * 60);

pub struct Network(pub Arc<Peers>);

impl RaftNetworkFactory<Types> for Network {
    type Network = Link;

    async fn new_client(&mut self, id: u64, member: &Member) -> Link {
        self.0.link(Lane::Log, id, member)
    }

    async fn new_heartbeat_client(&mut self, id: u64, member: &Member) -> Link {
        self.0.link(Lane::Heartbeat, id, member)
    }

    async fn new_snapshot_client(&mut self, id: u64, member: &Member) -> Link {
        self.0.link(Lane::Snapshot, id, member)
    }
}

impl Link {
    /// Runs a call under a deadline. To openraft, every failure is a reason to back off and try again.
    async fn within<T>(
        &self,
        limit: Duration,
        call: impl Future<Output = anyhow::Result<T>>,
    ) -> Result<T, Unreachable<Types>> {
        let result = tokio::time::timeout(limit, call).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
        result.map_err(|error| {
            self.meet_again();
            Unreachable::new(&std::io::Error::other(format!("{}: {}", self.address, error.root_cause())))
        })
    }

    async fn ask_vote(
        &self,
        rpc: VoteRequest<Types>,
        option: RPCOption,
        pre: bool,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let call = async {
            let message = pb::VoteRequest {
                vote: rpc.vote.to_wire(),
                last: rpc.last_log_id.to_wire(),
                transfer: rpc.leadership_transfer_from.is_some(),
                transferred_by: rpc.leadership_transfer_from.to_wire(),
            };
            let (mut client, request) = self.call(message).await?;
            let reply = if pre { client.pre_vote(request).await } else { client.vote(request).await }?.into_inner();
            Ok(VoteResponse {
                vote: Wire::from_wire(reply.vote)?,
                vote_granted: reply.granted,
                last_log_id: Wire::from_wire(reply.last)?,
            })
        };
        Ok(self.within(option.hard_ttl(), call).await?)
    }
}

impl RaftNetworkV2<Types> for Link {
    type SnapshotData = rackem_store::SnapshotData;

    async fn append_entries(
        &mut self,
        rpc: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendResult<Types>, RPCError<Types>> {
        use pb::append_response::Result::{Accepted, Conflict, HigherVote};
        let call = async {
            // openraft purges nothing that it is still sending, so a slow follower would make the log grow for ever.
            let next = rpc.prev_log_id.map_or(0, |id| id.index + 1);
            ensure!(self.lane == Lane::Heartbeat || next >= self.first_replicated(), "it is too far behind");
            let (mut client, request) = self
                .call(pb::AppendRequest {
                    vote: rpc.vote.to_wire(),
                    previous: rpc.prev_log_id.to_wire(),
                    entries: rpc.entries.to_wire(),
                    committed: rpc.leader_commit.to_wire(),
                    acknowledged_below: self.acknowledged_below(rpc.vote),
                    is_heartbeat: self.lane == Lane::Heartbeat,
                })
                .await?;
            Ok(match client.append(request).await?.into_inner().result {
                Some(Accepted(part)) if part.partly => Ok(Wire::from_wire(part.up_to)?),
                Some(Accepted(_)) => {
                    rpc.entries.last().inspect(|last| self.note_acknowledged(rpc.vote, last.log_id.index));
                    Ok(rpc.last_log_id())
                }
                Some(Conflict(_)) => {
                    let log_id = rpc.prev_log_id.context("a conflict with the start of the log")?;
                    Err(AppendError::Conflict { log_id, hint: None })
                }
                Some(HigherVote(vote)) => Err(AppendError::HigherVote(Wire::from_wire(vote)?)),
                None => anyhow::bail!("an answer of an unknown kind"),
            })
        };
        let limit = if self.lane == Lane::Heartbeat { HEARTBEAT_TIMEOUT } else { APPEND_TIMEOUT };
        Ok(self.within(limit, call).await?)
    }

    async fn vote(
        &mut self,
        rpc: VoteRequest<Types>,
        option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.ask_vote(rpc, option, false).await
    }

    async fn pre_vote(
        &mut self,
        rpc: VoteRequest<Types>,
        option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.ask_vote(rpc, option, true).await
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let call = async {
            let baseline = self.begin_snapshot(snapshot.meta.last_log_id.map_or(0, |id| id.index)).await?;
            let (chunks, stream) = mpsc::channel(4);
            let mut first = pb::SnapshotChunk { vote: vote.to_wire(), omitted_below: baseline.below, data: Vec::new() };
            let deliver = move |data| chunks.blocking_send(pb::SnapshotChunk { data, ..take(&mut first) }).is_ok();
            tokio::task::spawn_blocking(move || priority::unhurried(|| snapshot.snapshot.send(baseline, deliver)));
            let (mut client, request) = self.call(ReceiverStream::new(stream)).await?;
            Ok(SnapshotResponse { vote: Wire::from_wire(client.install_snapshot(request).await?.into_inner().vote)? })
        };
        tokio::select! {
            result = self.within(SNAPSHOT_TIMEOUT, call) => Ok(result?),
            closed = cancel => Err(closed.into()),
        }
    }

    async fn transfer_leader(
        &mut self,
        rpc: TransferLeaderRequest<Types>,
        option: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        let call = async {
            let last = rpc.last_log_id().copied().to_wire();
            let (mut client, request) = self
                .call(pb::TransferRequest { from: rpc.from_leader().to_wire(), to: *rpc.to_node_id(), last })
                .await?;
            client.transfer_leader(request).await?;
            Ok(Ok(()))
        };
        Ok(self.within(option.hard_ttl(), call).await?)
    }
}
