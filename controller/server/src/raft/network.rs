//! Calls to other controllers, and openraft's view of them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{RPCOption, RaftNetworkFactory, v2::RaftNetworkV2};
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, TransferLeaderRequest, TransferLeaderResponse,
    VoteRequest, VoteResponse,
};
use rackem_proto::dial::Dialer;
use rackem_proto::peer::peer_client::PeerClient;
use rackem_proto::{peer as pb, store::Identity};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Channel;
use tonic::{Request, Status};

use super::{Member, Snapshot, Types, Vote};
use crate::codec::Wire;
use crate::settings::Addresses;

pub const ROUTE_HEADER: &str = "rackem-route";
/// Pings find a dead peer sooner. This ends the wait on one whose disk has stalled.
const APPEND_TIMEOUT: Duration = Duration::from_secs(10);
const SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// Each has a connection of its own, so that a snapshot or a client's call cannot delay a heartbeat.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Lane {
    Log,
    Heartbeat,
    Snapshot,
    Query,
    Api,
}

pub struct Peers {
    identity: Identity,
    dialer: Dialer,
    overrides: BTreeMap<String, Addresses>,
    channels: Mutex<BTreeMap<(Lane, String), Channel>>,
}

impl Peers {
    pub fn new(identity: Identity, dialer: Dialer, overrides: BTreeMap<String, Addresses>) -> Peers {
        Peers { identity, dialer, overrides, channels: Mutex::default() }
    }

    /// What a call to controller `id` must carry. It keeps a call from being taken by another
    /// cluster, by another epoch, or by another controller that now has the address.
    pub fn route(&self, id: u64) -> String {
        format!("{}/{}/{id}", self.identity.cluster_id, self.identity.epoch)
    }

    pub fn api_address<'a>(&'a self, member: &'a Member) -> &'a str {
        self.overrides.get(&member.name).and_then(|own| own.api.as_deref()).unwrap_or(&member.api_address)
    }

    pub fn api_channel(&self, address: &str) -> Result<Channel, Status> {
        self.channel(Lane::Api, address)
    }

    fn channel(&self, lane: Lane, address: &str) -> Result<Channel, Status> {
        let mut channels = self.channels.lock().expect("a panic stops the process");
        let key = (lane, address.to_owned());
        if let Some(channel) = channels.get(&key) {
            return Ok(channel.clone());
        }
        let channel = self.dialer.endpoint(address).map_err(Status::unavailable)?.connect_lazy();
        channels.insert(key, channel.clone());
        Ok(channel)
    }

    fn link(self: &Arc<Self>, lane: Lane, id: u64, member: &Member) -> Link {
        let address = self.overrides.get(&member.name).and_then(|own| own.peer.clone());
        Link { peers: self.clone(), lane, id, address: address.unwrap_or_else(|| member.peer_address.clone()) }
    }

    /// The peer's wall clock.
    pub async fn clock(self: &Arc<Self>, id: u64, member: &Member) -> Result<u64, Status> {
        let (mut client, request) = self.link(Lane::Query, id, member).call(pb::ReadClockRequest {})?;
        Ok(client.read_clock(request).await?.into_inner().unix_ms)
    }

    pub async fn describe(self: &Arc<Self>, id: u64, member: &Member) -> Result<rackem_proto::api::Controller, Status> {
        let (mut client, request) = self.link(Lane::Query, id, member).call(pb::DescribeRequest {})?;
        Ok(client.describe(request).await?.into_inner())
    }
}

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

pub struct Link {
    peers: Arc<Peers>,
    lane: Lane,
    id: u64,
    address: String,
}

impl Link {
    fn call<T>(&self, message: T) -> Result<(PeerClient<Channel>, Request<T>), Status> {
        let mut request = Request::new(message);
        let route = self.peers.route(self.id).parse().map_err(|_| Status::internal("the cluster's id is not ASCII"))?;
        request.metadata_mut().insert(ROUTE_HEADER, route);
        Ok((PeerClient::new(self.peers.channel(self.lane, &self.address)?), request))
    }

    /// Runs a call under a deadline. To openraft, every failure is a reason to back off and try again.
    async fn within<T>(
        &self,
        limit: Duration,
        call: impl Future<Output = anyhow::Result<T>>,
    ) -> Result<T, Unreachable<Types>> {
        let result = tokio::time::timeout(limit, call).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
        result.map_err(|error| {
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
                transfer: rpc.leadership_transfer,
            };
            let (mut client, request) = self.call(message)?;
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
    type SnapshotData = crate::store::SnapshotData;

    async fn append_entries(
        &mut self,
        rpc: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendEntriesResponse<Types>, RPCError<Types>> {
        use pb::append_response::Result::{Accepted, Conflict, HigherVote};
        let call = async {
            let (mut client, request) = self.call(pb::AppendRequest {
                vote: rpc.vote.to_wire(),
                previous: rpc.prev_log_id.to_wire(),
                entries: rpc.entries.to_wire(),
                committed: rpc.leader_commit.to_wire(),
            })?;
            Ok(match client.append(request).await?.into_inner().result {
                Some(Accepted(part)) if part.partly => {
                    AppendEntriesResponse::PartialSuccess(Wire::from_wire(part.up_to)?)
                }
                Some(Accepted(_)) => AppendEntriesResponse::Success,
                Some(Conflict(_)) => AppendEntriesResponse::Conflict,
                Some(HigherVote(vote)) => AppendEntriesResponse::HigherVote(Wire::from_wire(vote)?),
                None => anyhow::bail!("an answer of an unknown kind"),
            })
        };
        Ok(self.within(APPEND_TIMEOUT, call).await?)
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
        let (chunks, stream) = mpsc::channel(4);
        let mut vote = Some(vote);
        tokio::task::spawn_blocking(move || {
            snapshot
                .snapshot
                .send(|data| chunks.blocking_send(pb::SnapshotChunk { vote: vote.take().to_wire(), data }).is_ok());
        });
        let call = async {
            let (mut client, request) = self.call(ReceiverStream::new(stream))?;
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
            let (mut client, request) =
                self.call(pb::TransferRequest { from: rpc.from_leader().to_wire(), to: *rpc.to_node_id(), last })?;
            client.transfer_leader(request).await?;
            Ok(Ok(()))
        };
        Ok(self.within(option.hard_ttl(), call).await?)
    }
}
