//! Starts a controller and runs it until it is signalled.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use openraft::errors::{InitializeError, RaftError};
use rackem_disk::lock::FolderLock;
use rackem_proto::api::scheduler_server::SchedulerServer;
use rackem_proto::dial::Dialer;
use rackem_proto::node::node_link_server::NodeLinkServer;
use rackem_proto::peer::peer_server::PeerServer;
use rackem_proto::{MAX_MESSAGE_BYTES, MAX_REQUEST_BYTES};
use tokio::net::TcpListener;
use tokio::runtime::Builder;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tonic::service::Routes;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Certificate, Identity, Server, ServerTlsConfig};

use crate::api::Api;
use crate::codec::Wire;
use crate::controller::Controller;
use crate::leader::{self, Leadership};
use crate::link::LinkService;
use crate::pki::Credentials;
use crate::raft::{self, Membership, Network, PeerService, Peers, Raft};
use crate::settings::Settings;
use crate::store::Store;
use crate::{fatal, layers, probe};

/// The log is in memory until it is purged, so large entries bring the next snapshot forward.
const SNAPSHOT_BYTES: u64 = 64 << 20;

#[derive(Debug, Clone)]
pub struct Options {
    /// Holds `controller.toml`, the certificates and `store/`.
    pub folder: PathBuf,
    /// Log entries between snapshots.
    pub snapshot_every: u64,
}

/// Returns only if the controller cannot start. Stopping needs no ceremony, since a crash must be safe anyway.
pub fn run(options: &Options) -> anyhow::Result<()> {
    let settings = Settings::load(&options.folder)?;
    let credentials = Credentials::load(&options.folder)?;
    let _lock = FolderLock::take(&options.folder)?;
    let store_folder = options.folder.join("store");
    let Store { identity, log, machine, rows } = Store::open(&store_folder)?;
    // A task that died alone would leave a controller that is up and does nothing.
    std::panic::set_hook(Box::new(|panic| fatal(panic)));

    let dialer = Dialer::new(&credentials.ca).with_identity(&credentials.certificate, &credentials.key);
    let peers = Arc::new(Peers::new(identity.clone(), dialer, settings.addresses));
    // Raft has its own threads, so that thousands of reconnecting nodes cannot cause an election.
    let raft_threads = Builder::new_multi_thread().worker_threads(2).thread_name("raft").enable_all().build()?;
    let api_threads = Builder::new_multi_thread().thread_name("api").enable_all().build()?;
    let (states, log_reader) = (machine.subscribe(), log.reader());
    let peer_listener = raft_threads.block_on(bind(settings.listen.peer))?;
    let api_listener = api_threads.block_on(bind(settings.listen.api))?;
    let http_listener = api_threads.block_on(bind(settings.listen.http))?;

    let config = Arc::new(raft::config(options.snapshot_every)?);
    let raft =
        raft_threads.block_on(Raft::new(identity.controller_id, config, Network(peers.clone()), log, machine))?;
    let controller = Arc::new(Controller {
        identity,
        store_folder,
        raft,
        peers,
        rows: rows.clone(),
        states,
        leadership: watch::Sender::new(Leadership::Unknown),
        leader_heard: watch::Sender::new(Instant::now()),
        explainer: Default::default(),
    });
    raft_threads.block_on(initialize(&controller))?;
    let peer_server = raft_threads.spawn(serve_peers(controller.clone(), peer_listener, server(&credentials, false)?));
    std::thread::Builder::new().name("scrub".into()).spawn(move || rows.scrub())?;

    let outcome = api_threads.block_on(async {
        let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        tokio::spawn(leader::follow_raft(controller.clone()));
        tokio::spawn(snapshot_by_size(controller.raft.clone(), move || log_reader.appended_bytes()));
        tracing::info!(name = controller.identity.name, api = %settings.listen.api, "controller started");
        tokio::select! {
            result = serve_api(controller.clone(), api_listener, server(&credentials, true)?) => result,
            result = probe::serve_https(controller.clone(), http_listener, &credentials) => result,
            result = peer_server => result?,
            _ = terminate.recv() => Ok(()),
            _ = interrupt.recv() => Ok(()),
        }
    });
    outcome.unwrap_or_else(|error| fatal(format_args!("{error:#}")));
    tracing::info!("controller stopped");
    std::process::exit(0)
}

async fn bind(address: SocketAddr) -> anyhow::Result<TcpListener> {
    let socket = if address.is_ipv4() { tokio::net::TcpSocket::new_v4() } else { tokio::net::TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    // Every node dials at once after a failover.
    socket.bind(address).and_then(|()| socket.listen(16_384)).with_context(|| format!("cannot listen on {address}"))
}

/// Every founder writes the same first entry, which openraft allows.
async fn initialize(controller: &Controller) -> anyhow::Result<()> {
    if controller.raft.is_initialized().await? {
        return Ok(());
    }
    let founders = Membership::from_wire(controller.identity.founders.clone())?;
    let members: std::collections::BTreeMap<_, _> =
        founders.nodes().map(|(id, member)| (*id, member.clone())).collect();
    match controller.raft.initialize(members).await {
        Ok(()) | Err(RaftError::APIError(InitializeError::NotAllowed(_))) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

async fn snapshot_by_size(raft: Raft, appended_bytes: impl Fn() -> u64) {
    let mut at_last = 0;
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        if appended_bytes() - at_last > SNAPSHOT_BYTES && raft.trigger().snapshot().await.is_ok() {
            at_last = appended_bytes();
        }
    }
}

fn server(credentials: &Credentials, certificate_optional: bool) -> anyhow::Result<Server> {
    let tls = ServerTlsConfig::new()
        .identity(Identity::from_pem(&credentials.certificate, &credentials.key))
        .client_ca_root(Certificate::from_pem(&credentials.ca))
        .client_auth_optional(certificate_optional)
        .timeout(Duration::from_secs(10));
    let server =
        Server::builder().http2_keepalive_interval(Some(Duration::from_secs(15))).max_concurrent_streams(16_384);
    server.tls_config(tls).context("cert.pem, key.pem or ca.pem cannot be used")
}

fn incoming(listener: TcpListener) -> TcpIncoming {
    TcpIncoming::from(listener).with_nodelay(Some(true))
}

async fn serve_peers(controller: Arc<Controller>, listener: TcpListener, mut server: Server) -> anyhow::Result<()> {
    let guard = PeerService::guard(&controller);
    let service = PeerServer::new(PeerService(controller)).max_decoding_message_size(MAX_MESSAGE_BYTES);
    Ok(server.add_service(InterceptedService::new(service, guard)).serve_with_incoming(incoming(listener)).await?)
}

async fn serve_api(controller: Arc<Controller>, listener: TcpListener, mut server: Server) -> anyhow::Result<()> {
    let (reporter, health) = tonic_health::server::health_reporter();
    tokio::spawn(probe::report_grpc_health(controller.clone(), reporter));
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(rackem_proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let routes =
        Routes::new(SchedulerServer::new(Api(controller.clone())).max_decoding_message_size(MAX_REQUEST_BYTES))
            .add_service(NodeLinkServer::new(LinkService(controller.clone())))
            .add_service(health)
            .add_service(reflection().build_v1()?)
            .add_service(reflection().build_v1alpha()?);
    Ok(server.add_routes(layers::wrap(routes, &controller)).serve_with_incoming(incoming(listener)).await?)
}
