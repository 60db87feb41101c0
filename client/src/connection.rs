//! Finding the leader, and trying again.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rackem_proto::api::ProbeLeaderRequest;
use rackem_proto::api::scheduler_client::SchedulerClient;
use rackem_proto::dial::{Dialer, Unreachable, bare, describe};
use rackem_proto::{LEADER_HEADER, MAX_MESSAGE_BYTES, MAX_REQUEST_BYTES, RETRY_AFTER_HEADER};
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep, timeout};
use tonic::metadata::{AsciiMetadataValue, MetadataMap};
use tonic::transport::Channel;
use tonic::{Code, Request, Response, Status};

use crate::{Config, Error};

const DEFAULT_PATIENCE: Duration = Duration::from_secs(20);
/// Longer than a controller waits for a quorum or for a commit.
const TRY_TIMEOUT: Duration = Duration::from_secs(8);
/// A leader that hangs is replaced long before its connection fails. So once a call has waited this
/// long, the other controllers are asked at this interval whether one of them leads.
const PROBE_AFTER: Duration = Duration::from_millis(400);
const PROBE_INTERVAL: Duration = Duration::from_millis(100);
/// A call that has failed for this long has met an outage, and not an election.
const OUTAGE_AFTER: Duration = Duration::from_secs(10);

pub(crate) type Stub = SchedulerClient<Channel>;

/// A connection to a cluster. Clones share it.
#[derive(Clone)]
pub struct Client {
    shared: Arc<Shared>,
    patience: Duration,
    request_id: Option<String>,
}

struct Shared {
    ca: Vec<u8>,
    /// Read again for each connection, so that a client that runs for long follows the rotations of the CA.
    ca_file: Option<PathBuf>,
    token: String,
    authorization: AsciiMetadataValue,
    route: Mutex<Route>,
    /// Connections for probes, held by the one call that is probing.
    probes: Mutex<BTreeMap<String, Channel>>,
    /// The epoch and term of the latest leader that a probe has found.
    found: watch::Sender<(u64, u64)>,
    /// Why calls get no answer, until one does.
    outage: watch::Sender<Option<String>>,
}

struct Route {
    /// The most promising first. The connection, if there is one, is to the first.
    addresses: Vec<String>,
    channel: Option<Channel>,
    /// Counts connections, so that many calls failing on one replace it once.
    generation: u64,
}

/// Whether the same call may fare better later, or elsewhere.
pub(crate) fn is_transient(status: &Status) -> bool {
    use std::error::Error;
    status.source().is_some()
        || matches!(
            status.code(),
            Code::Unavailable | Code::DeadlineExceeded | Code::Cancelled | Code::Unknown | Code::Internal
        )
}

/// How long to wait, if the call was turned away for a limit on the user's calls or on everyone's.
fn retry_after(status: &Status) -> Option<Duration> {
    Some(Duration::from_millis(status.metadata().get(RETRY_AFTER_HEADER)?.to_str().ok()?.parse().ok()?))
}

fn bearer(token: &str) -> Option<AsciiMetadataValue> {
    let mut authorization = format!("Bearer {}", token.trim()).parse::<AsciiMetadataValue>().ok()?;
    authorization.set_sensitive(true);
    Some(authorization)
}

pub(crate) fn refused(status: &Status) -> Error {
    Error::Refused { code: status.code(), message: status.message().to_owned() }
}

impl Client {
    /// From the client file that [`Config::find`] finds.
    pub fn from_env() -> Result<Client, Error> {
        Client::new(Config::load(&Config::find()?)?)
    }

    /// For calls about one job. Inside that job it has the attempt's own token, and waits through any
    /// outage of the controllers, so that a script does not fail for one. Elsewhere it is [`Client::from_env`].
    pub fn for_job(job_id: u64) -> Result<Client, Error> {
        match Config::of_job(job_id) {
            Some(path) => Ok(Client::new(Config::load(&path)?)?.with_patience(Duration::MAX)),
            None => Client::from_env(),
        }
    }

    /// Checks the configuration. The first call connects.
    pub fn new(config: Config) -> Result<Client, Error> {
        let ca = rackem_disk::read_limited(&config.ca, 1 << 20).map_err(|error| Error::Setup(format!("{error:#}")))?;
        Client::open(ca, Some(config.ca), &config.endpoints, &config.token)
    }

    pub(crate) fn trusting(ca: Vec<u8>, endpoints: &[String], token: &str) -> Result<Client, Error> {
        Client::open(ca, None, endpoints, token)
    }

    fn open(ca: Vec<u8>, ca_file: Option<PathBuf>, endpoints: &[String], token: &str) -> Result<Client, Error> {
        let dialer = Dialer::new(&ca);
        if endpoints.is_empty() {
            return Err(Error::Setup("the client file's `endpoints` is empty".into()));
        }
        endpoints.iter().try_for_each(|address| dialer.endpoint(address).map(drop)).map_err(Error::Setup)?;
        let authorization =
            bearer(token).ok_or_else(|| Error::Setup("the token has characters that no token has".into()))?;
        let addresses = endpoints.iter().map(|address| bare(address).to_owned()).collect();
        let route = Mutex::new(Route { addresses, channel: None, generation: 0 });
        Ok(Client {
            shared: Arc::new(Shared {
                ca,
                ca_file,
                token: token.trim().to_owned(),
                authorization,
                route,
                probes: Mutex::default(),
                found: watch::Sender::default(),
                outage: watch::Sender::default(),
            }),
            patience: DEFAULT_PATIENCE,
            request_id: None,
        })
    }

    /// A client that keeps trying a call for this long. The default is 20 seconds.
    #[must_use]
    pub fn with_patience(&self, patience: Duration) -> Client {
        Client { patience, ..self.clone() }
    }

    /// A client whose changes carry this request id instead of a random one. Use it for one change.
    ///
    /// For a day, the same user's same request with this id gets the first answer and changes
    /// nothing. A different request with it is refused.
    #[must_use]
    pub fn with_request_id(&self, request_id: impl Into<String>) -> Client {
        Client { request_id: Some(request_id.into()), ..self.clone() }
    }

    /// The certificate that this client trusted when it was made, as PEM.
    pub fn ca(&self) -> &[u8] {
        &self.shared.ca
    }

    /// Waits until an outage of the controllers begins to hold up a call of this client or a clone, and gives its cause.
    pub async fn next_outage(&self) -> String {
        let mut outage = self.shared.outage.subscribe();
        loop {
            let _ = outage.changed().await;
            if let Some(cause) = outage.borrow_and_update().clone() {
                return cause;
            }
        }
    }

    pub(crate) fn patience(&self) -> Duration {
        self.patience
    }

    /// The controllers that this client knows, as `host:port`.
    pub async fn addresses(&self) -> Vec<String> {
        self.shared.route.lock().await.addresses.clone()
    }

    pub(crate) async fn controllers(&self) -> usize {
        self.shared.route.lock().await.addresses.len()
    }

    fn dialer(&self) -> Dialer {
        let file = self.shared.ca_file.as_ref().filter(|file| file.is_file());
        let present = file.and_then(|file| rackem_disk::read_limited(file, 1 << 20).ok());
        Dialer::new(present.as_deref().filter(|ca| !ca.is_empty()).unwrap_or(&self.shared.ca))
    }

    async fn connect(&self) -> Result<(Stub, u64), Unreachable> {
        let mut route = self.shared.route.lock().await;
        let channel = match route.channel.clone() {
            Some(channel) => channel,
            None => {
                let (chosen, channel) = self.dialer().any(&route.addresses).await?;
                route.addresses.rotate_left(chosen);
                route.generation += 1;
                route.channel.insert(channel).clone()
            }
        };
        Ok((SchedulerClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES), route.generation))
    }

    /// Goes to the leader that an answer names, if that is one of ours; else, if the call `failed`, to the next controller.
    async fn steer(&self, generation: u64, metadata: &MetadataMap, failed: bool) {
        let mut route = self.shared.route.lock().await;
        let named =
            metadata.get(LEADER_HEADER).and_then(|leader| route.addresses.iter().position(|address| leader == address));
        if route.generation == generation
            && route.channel.is_some()
            && let Some(place) = named.or(failed.then_some(1))
        {
            route.addresses.rotate_left(place);
            route.channel = None;
        }
    }

    fn authorized<M>(&self, message: M) -> Request<M> {
        let mut request = Request::new(message);
        let present = crate::config::present_token(&self.shared.token).and_then(|token| bearer(&token));
        request.metadata_mut().insert("authorization", present.unwrap_or_else(|| self.shared.authorization.clone()));
        request
    }

    /// Returns once the route has moved to a leader that is later than any known when this began.
    async fn superseded(&self) {
        let mut found = self.shared.found.subscribe();
        let probing = async {
            sleep(PROBE_AFTER).await;
            let mut channels = self.shared.probes.lock().await;
            let mut probes = Vec::new();
            for address in self.addresses().await.into_iter().skip(1) {
                let Ok(endpoint) = self.dialer().endpoint(&address) else { continue };
                let channel = channels.entry(address.clone()).or_insert_with(|| endpoint.connect_lazy()).clone();
                probes.push(self.probe(address, channel));
            }
            futures_util::future::join_all(probes).await;
            std::future::pending().await
        };
        tokio::select! {
            _ = found.changed() => {}
            () = probing => {}
        }
    }

    async fn probe(&self, address: String, channel: Channel) {
        loop {
            let answer =
                SchedulerClient::new(channel.clone()).probe_leader(self.authorized(ProbeLeaderRequest {})).await;
            let leader = answer.ok().map(Response::into_inner).filter(|one| one.leads).map(|one| (one.epoch, one.term));
            if let Some(leader) = leader.filter(|leader| *leader > *self.shared.found.borrow()) {
                let mut route = self.shared.route.lock().await;
                let place = route.addresses.iter().position(|one| *one == address).unwrap_or(0);
                route.addresses.rotate_left(place);
                (route.channel, route.generation) = (Some(channel.clone()), route.generation + 1);
                self.shared.found.send_replace(leader);
            }
            sleep(PROBE_INTERVAL).await;
        }
    }

    /// Makes the next call start with another controller.
    pub(crate) async fn move_on(&self) {
        let generation = self.shared.route.lock().await.generation;
        self.steer(generation, &MetadataMap::new(), true).await;
    }

    /// Tries until there is an answer or the patience is spent. The request must be safe to repeat.
    pub(crate) async fn call<M: Clone, R, F>(&self, message: M, rpc: impl Fn(Stub, Request<M>) -> F) -> Result<R, Error>
    where
        F: Future<Output = Result<Response<R>, Status>>,
    {
        let (start, mut is_in_doubt) = (Instant::now(), false);
        loop {
            let mut is_untrusted = false;
            let attempt = async {
                let connected = self.connect().await.inspect_err(|error| is_untrusted = error.is_untrusted);
                let (stub, generation) = connected.map_err(|error| error.cause)?;
                let answer = tokio::select! {
                    biased;
                    answer = timeout(TRY_TIMEOUT, rpc(stub, self.authorized(message.clone()))) => answer,
                    () = self.superseded() => return Err("the leader has changed".to_owned()),
                };
                match answer.unwrap_or_else(|_| Err(Status::deadline_exceeded("the controller did not answer"))) {
                    Ok(response) => {
                        self.steer(generation, response.metadata(), false).await;
                        Ok(Ok(response.into_inner()))
                    }
                    Err(status) if is_transient(&status) && retry_after(&status).is_none() => {
                        self.steer(generation, status.metadata(), true).await;
                        Err(std::error::Error::source(&status).map_or_else(|| status.message().to_owned(), describe))
                    }
                    Err(status) => Ok(Err(status)),
                }
            };
            let left = self.patience.saturating_sub(start.elapsed()).max(TRY_TIMEOUT);
            let cause: String = match timeout(left, attempt).await {
                Ok(Ok(Ok(answer))) => {
                    self.shared.outage.send_if_modified(|outage| outage.take().is_some());
                    return Ok(answer);
                }
                Ok(Ok(Err(status))) => match retry_after(&status) {
                    Some(wait) if start.elapsed() < self.patience => {
                        // Many calls that wait for one allowance must not all come back at once.
                        let spread = (start.elapsed() / 4).min(Duration::from_secs(1));
                        sleep(wait + spread.mul_f64(rand::random())).await;
                        continue;
                    }
                    Some(_) if is_in_doubt || is_transient(&status) => status.message().to_owned(),
                    _ => return Err(refused(&status)),
                },
                Ok(Err(cause)) => cause,
                Err(_) => "the controllers did not answer".into(),
            };
            is_in_doubt = true;
            if is_untrusted && start.elapsed() < Duration::from_secs(1) {
                return Err(Error::Setup(format!(
                    "the client file's `ca` is not this cluster's: {cause}; get the cluster's ca.pem from an operator, and point `ca` at it"
                )));
            }
            if start.elapsed() >= self.patience {
                return Err(Error::Unavailable(cause));
            }
            if start.elapsed() >= OUTAGE_AFTER {
                self.shared.outage.send_if_modified(|outage| outage.replace(cause).is_none());
            }
            // Short while an election may be under way, and longer in an outage.
            let pause = (start.elapsed() / 16).clamp(Duration::from_millis(20), Duration::from_secs(1));
            sleep(pause.mul_f64(rand::random_range(0.5..1.5))).await;
        }
    }

    /// [`Client::call`] for a change, whose message is made from its request id.
    pub(crate) async fn change<M: Clone + prost::Message, R, F>(
        &self,
        message: impl FnOnce(String) -> M,
        rpc: impl Fn(Stub, Request<M>) -> F,
    ) -> Result<R, Error>
    where
        F: Future<Output = Result<Response<R>, Status>>,
    {
        let request_id = self.choose_request_id();
        let message = message(request_id.clone());
        if message.encoded_len() > MAX_REQUEST_BYTES {
            let message =
                format!("the request has {} bytes, and the limit is {MAX_REQUEST_BYTES}", message.encoded_len());
            return Err(Error::Refused { code: Code::OutOfRange, message });
        }
        self.call(message, rpc).await.map_err(|error| error.of_change(request_id))
    }

    pub(crate) fn choose_request_id(&self) -> String {
        let given = self.request_id.clone().filter(|id| !id.is_empty());
        given.unwrap_or_else(|| hex::encode(rand::random::<[u8; 12]>()))
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// Makes a change that is shed for 20 ms this many times, and checks that it waits and stays with its controller.
    async fn shed(times: u32, patience: Duration) -> Result<(), Error> {
        let addresses = ["127.0.0.1:1", "127.0.0.1:2"].map(String::from);
        let client = Client::trusting(Vec::new(), &addresses, "token").unwrap().with_patience(patience);
        client.shared.route.lock().await.channel = Some(Channel::from_static("http://127.0.0.1:1").connect_lazy());
        let (start, tries) = (Instant::now(), Cell::new(0));
        let answer = |_, request: Request<String>| {
            assert_eq!(request.get_ref(), "key");
            let before = tries.replace(tries.get() + 1);
            assert!(start.elapsed() >= before * Duration::from_millis(20));
            let mut busy = Status::unavailable("busy");
            busy.metadata_mut().insert(RETRY_AFTER_HEADER, 20.into());
            std::future::ready(if before < times { Err(busy) } else { Ok(Response::new(())) })
        };
        let outcome = client.with_request_id("key").change(|key| key, answer).await;
        assert_eq!(client.addresses().await, addresses);
        outcome
    }

    #[tokio::test]
    async fn a_call_that_is_shed_waits_for_as_long_as_its_patience_lasts() {
        shed(3, Duration::MAX).await.unwrap();
        let outcome = shed(u32::MAX, Duration::from_millis(50)).await;
        assert!(matches!(&outcome, Err(Error::OutcomeUnknown { cause, .. }) if cause == "busy"), "{outcome:?}");
    }
}
