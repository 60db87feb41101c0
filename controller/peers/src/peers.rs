//! Connections to other controllers, and the meeting that must precede any call of Raft's.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use rackem_proto::dial::Dialer;
use rackem_proto::peer as pb;
use rackem_proto::peer::peer_client::PeerClient;
use rackem_proto::store::{Authority, Baseline, Identity};
use tokio::runtime::Handle;
use tonic::transport::Channel;
use tonic::{Request, Status};

use crate::Addresses;
use rackem_store::raft::{Member, Vote};
use rackem_store::{Runs, runs};

const ROUTE_HEADER: &str = "rackem-route";
const ASK_TIMEOUT: Duration = Duration::from_secs(1);

/// Each has a connection of its own, so that a snapshot or a client's call cannot delay a heartbeat.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    Log,
    Heartbeat,
    Snapshot,
    Query,
    Api,
}

struct Tables {
    dialer: Dialer,
    channels: BTreeMap<(Lane, String), Channel>,
    /// Those that this run has met, and that have answered since.
    acquainted: BTreeSet<u64>,
    /// The index below which each has acknowledged every entry, to the leader with this vote.
    acknowledged: BTreeMap<u64, (Vote, u64)>,
    /// The log index of the last snapshot sent to each follower that has yet to catch up.
    catching_up: BTreeMap<u64, u64>,
    /// A follower that needs an earlier entry must take a snapshot.
    first_replicated: u64,
}

pub struct Peers {
    identity: Identity,
    pub runs: Arc<Runs>,
    overrides: BTreeMap<String, Addresses>,
    /// Drives every lane but the clients', whoever opens it.
    raft_threads: Handle,
    tables: Mutex<Tables>,
}

impl Peers {
    pub fn new(
        identity: Identity,
        runs: Arc<Runs>,
        dialer: Dialer,
        overrides: BTreeMap<String, Addresses>,
        raft_threads: Handle,
    ) -> Peers {
        let tables = Tables {
            dialer,
            channels: BTreeMap::new(),
            acquainted: BTreeSet::new(),
            acknowledged: BTreeMap::new(),
            catching_up: BTreeMap::new(),
            first_replicated: 0,
        };
        Peers { identity, runs, overrides, raft_threads, tables: Mutex::new(tables) }
    }

    /// After a renewal. A channel that was kept would show the old certificate whenever it reconnected.
    pub fn dial_with(&self, dialer: Dialer) {
        let mut tables = self.tables();
        (tables.dialer, tables.channels) = (dialer, BTreeMap::new());
    }

    fn tables(&self) -> MutexGuard<'_, Tables> {
        self.tables.lock().expect("a panic stops the process")
    }

    /// Both ends are an id and a nonce.
    fn route(&self, receiver: (u64, u64), sender: (u64, u64)) -> String {
        let Identity { cluster_id, epoch, .. } = &self.identity;
        format!("{cluster_id}/{epoch}/{}/{}/{}/{}", receiver.0, receiver.1, sender.0, sender.1)
    }

    fn own_end(&self) -> (u64, u64) {
        (self.identity.controller_id, self.runs.nonce())
    }

    fn end_of(&self, id: u64) -> Option<(u64, u64)> {
        self.runs.met(id).map(|run| (id, run.nonce))
    }

    /// Keeps out a call that is for another cluster or epoch, for another controller that had this
    /// address, or from a run that has not met this one.
    pub fn check_route<T>(&self, request: &Request<T>) -> Result<(), Status> {
        let header = request.metadata().get(ROUTE_HEADER).and_then(|header| header.to_str().ok()).unwrap_or_default();
        let sender = header.rsplit('/').nth(1).and_then(|id| self.end_of(id.parse().ok()?));
        match sender.is_some_and(|sender| header == self.route(self.own_end(), sender)) {
            true => Ok(()),
            false => Err(Status::failed_precondition("the caller has not met this run of this controller")),
        }
    }

    pub fn greeting(&self, to: u64) -> pb::Greeting {
        let Identity { cluster_id, epoch, controller_id: from, .. } = self.identity.clone();
        pb::Greeting { cluster_id, epoch, from, to, runs: self.runs.own(), met: self.runs.met(to) }
    }

    /// Takes a peer's greeting, and stops this controller if that shows its store to have gone back.
    pub async fn greeted(self: &Arc<Self>, greeting: pb::Greeting) -> Result<bool, Status> {
        let Identity { cluster_id, epoch, controller_id, .. } = &self.identity;
        if (&greeting.cluster_id, &greeting.epoch, &greeting.to) != (cluster_id, epoch, controller_id) {
            return Err(Status::failed_precondition(format!(
                "this is controller {controller_id} of cluster {cluster_id} in epoch {epoch}"
            )));
        }
        if !runs::continues(&self.runs.own(), greeting.met) {
            self.runs.retire("its store is an earlier copy, which has forgotten votes and entries");
        }
        let (peers, from) = (self.clone(), greeting.from);
        let known = tokio::task::spawn_blocking(move || peers.runs.meet(from, &greeting.runs)).await.unwrap_or(false);
        self.tables().acquainted.extend(known.then_some(from));
        Ok(known)
    }

    pub fn catching_up(&self) -> BTreeMap<u64, u64> {
        self.tables().catching_up.clone()
    }

    /// Unless it has been sent another snapshot since.
    pub fn note_caught_up(&self, id: u64, snapshot: u64) {
        self.tables().catching_up.retain(|other, sent| (*other, *sent) != (id, snapshot));
    }

    pub fn replicate_from(&self, index: u64) {
        self.tables().first_replicated = index;
    }

    pub fn api_address<'a>(&'a self, member: &'a Member) -> &'a str {
        self.overrides.get(&member.name).and_then(|own| own.api.as_deref()).unwrap_or(&member.api_address)
    }

    pub fn api_channel(&self, address: &str) -> Result<Channel, Status> {
        self.channel(Lane::Api, address)
    }

    fn channel(&self, lane: Lane, address: &str) -> Result<Channel, Status> {
        let (mut tables, key) = (self.tables(), (lane, address.to_owned()));
        if let Some(channel) = tables.channels.get(&key) {
            return Ok(channel.clone());
        }
        let _context = (lane != Lane::Api).then(|| self.raft_threads.enter());
        let channel = tables.dialer.endpoint(address).map_err(Status::unavailable)?.connect_lazy();
        tables.channels.insert(key, channel.clone());
        Ok(channel)
    }

    pub fn link(self: &Arc<Self>, lane: Lane, id: u64, member: &Member) -> Link {
        let address = self.overrides.get(&member.name).and_then(|own| own.peer.clone());
        Link { peers: self.clone(), lane, id, address: address.unwrap_or_else(|| member.peer_address.clone()) }
    }

    /// How whoever is at the member's address is doing, if it answers and is of this cluster.
    pub async fn ask_address(self: &Arc<Self>, member: &Member) -> Option<pb::Condition> {
        self.put(member, pb::AskRequest::default()).await
    }

    async fn put(self: &Arc<Self>, member: &Member, question: pb::AskRequest) -> Option<pb::Condition> {
        let mut client = self.link(Lane::Query, 0, member).client().ok()?;
        let answer = tokio::time::timeout(ASK_TIMEOUT, client.ask(question)).await.ok()?.ok()?;
        Some(answer.into_inner()).filter(|condition| condition.cluster_id == self.identity.cluster_id)
    }

    /// How the member is doing, if it answers.
    pub async fn ask(self: &Arc<Self>, id: u64, member: &Member) -> Option<pb::Condition> {
        self.ask_address(member).await.filter(|condition| (condition.epoch, condition.id) == (self.identity.epoch, id))
    }

    /// [`Peers::ask`], and what the member finds of its leader.
    pub async fn ask_about_leader(self: &Arc<Self>, id: u64, member: &Member) -> Option<pb::Condition> {
        let condition = self.put(member, pb::AskRequest { about_leader: true }).await;
        condition.filter(|condition| (condition.epoch, condition.id) == (self.identity.epoch, id))
    }

    /// The peer's wall clock.
    pub async fn clock(self: &Arc<Self>, id: u64, member: &Member) -> Result<u64, Status> {
        let link = self.link(Lane::Query, id, member);
        let (mut client, request) = link.call(pb::ReadClockRequest {}).await?;
        Ok(client.read_clock(request).await.inspect_err(|_| link.meet_again())?.into_inner().unix_ms)
    }

    pub async fn share_ca(self: &Arc<Self>, id: u64, member: &Member, authority: Authority) -> Result<(), Status> {
        let link = self.link(Lane::Query, id, member);
        let (mut client, request) = link.call(pb::ShareCaRequest { authority: Some(authority) }).await?;
        client.share_ca(request).await.inspect_err(|_| link.meet_again()).map(drop)
    }

    pub async fn describe(self: &Arc<Self>, id: u64, member: &Member) -> Result<rackem_proto::api::Controller, Status> {
        let link = self.link(Lane::Query, id, member);
        let (mut client, request) = link.call(pb::DescribeRequest {}).await?;
        Ok(client.describe(request).await.inspect_err(|_| link.meet_again())?.into_inner())
    }
}

/// One lane to one peer.
pub struct Link {
    peers: Arc<Peers>,
    pub lane: Lane,
    id: u64,
    pub address: String,
}

impl Link {
    fn client(&self) -> Result<PeerClient<Channel>, Status> {
        self.peers.channel(self.lane, &self.address).map(PeerClient::new)
    }

    pub async fn meet(&self) -> Result<(), Status> {
        if !self.peers.tables().acquainted.contains(&self.id) {
            let answer = self.client()?.meet(self.peers.greeting(self.id)).await?.into_inner();
            if !self.peers.greeted(answer).await? {
                return Err(Status::failed_precondition("the peer's store is an earlier copy"));
            }
        }
        Ok(())
    }

    /// After a failed call, since the peer may have restarted.
    pub fn meet_again(&self) {
        self.peers.tables().acquainted.remove(&self.id);
    }

    pub async fn call<T>(&self, message: T) -> Result<(PeerClient<Channel>, Request<T>), Status> {
        self.meet().await?;
        let route = self.peers.route(self.peers.end_of(self.id).unwrap_or_default(), self.peers.own_end());
        let route = route.parse().map_err(|_| Status::internal("the cluster's id is not ASCII"))?;
        let mut request = Request::new(message);
        request.metadata_mut().insert(ROUTE_HEADER, route);
        Ok((self.client()?, request))
    }

    /// Notes that the peer is about to be sent the snapshot at this log index, and asks which rows it has.
    pub async fn begin_snapshot(&self, index: u64) -> Result<Baseline, Status> {
        self.peers.tables().catching_up.insert(self.id, index);
        let condition = self.client()?.ask(pb::AskRequest::default()).await?.into_inner();
        Ok(condition.baseline.unwrap_or_default())
    }

    pub fn first_replicated(&self) -> u64 {
        self.peers.tables().first_replicated
    }

    pub fn acknowledged_below(&self, vote: Vote) -> u64 {
        self.peers.tables().acknowledged.get(&self.id).filter(|(to, _)| *to == vote).map_or(0, |(_, below)| *below)
    }

    pub fn note_acknowledged(&self, vote: Vote, index: u64) {
        let below = self.acknowledged_below(vote).max(index + 1);
        self.peers.tables().acknowledged.insert(self.id, (vote, below));
    }
}
