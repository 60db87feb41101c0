//! Starts a controller and runs it until it is signalled.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use openraft::errors::{InitializeError, RaftError};
use rackem_disk::lock::FolderLock;
use rackem_proto::api::scheduler_server::SchedulerServer;
use rackem_proto::dial::{CONNECTION_WINDOW, STREAM_WINDOW};
use rackem_proto::node::hosts_server::HostsServer;
use rackem_proto::node::node_link_server::NodeLinkServer;
use rackem_proto::peer::peer_server::PeerServer;
use rackem_proto::{MAX_MESSAGE_BYTES, MAX_REQUEST_BYTES};
use tokio::net::TcpListener;
use tokio::runtime::Builder;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Server;

use crate::api::Api;
use crate::auth::hosts::HostsService;
use crate::auth::keys::{self, Keys};
use crate::controller::Controller;
use crate::discovery;
use crate::layers;
use crate::leader::{self, Leadership};
use crate::link::LinkService;
use crate::ports::https;
use crate::ports::probe;
use crate::ports::tls::incoming;
use crate::raft;
use crate::raft::PeerService;
use crate::web;
use rackem_peers::Network;
use rackem_peers::Peers;
use rackem_setup::pki::Credentials;
use rackem_setup::settings::Settings;
use rackem_store::codec::Wire;
use rackem_store::fatal;
use rackem_store::priority;
use rackem_store::raft::Membership;
use rackem_store::raft::Raft;
use rackem_store::{self as store, Store};

const LEAVE_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Debug, Clone)]
pub struct Options {
    /// Holds `controller.toml`, the certificates and `store/`.
    pub folder: PathBuf,
    /// Log entries between snapshots.
    pub snapshot_every: u64,
    /// The highest that this controller lets the cluster be raised to.
    pub max_feature_level: u32,
    /// In place of the folder's `discovery.toml`.
    pub discovery: Option<PathBuf>,
}

/// Returns only if the controller cannot start. It must be called before the process has other threads.
pub fn run(options: &Options) -> anyhow::Result<()> {
    let store_folder = options.folder.join(store::FOLDER);
    let name = Credentials::load(&options.folder)
        .context("this is not a controller's folder; `rackem cluster init` and `rackem cluster add` make those")?
        .name();
    let _lock = FolderLock::take(&options.folder)?;
    await_store(&store_folder, name.as_deref().unwrap_or("NAME"));
    let settings = Settings::load(&options.folder)?;
    let discovery = discovery::Host::new(options.discovery.as_deref(), &options.folder)?;
    if let Some(problem) = settings.notify.mail_problem() {
        tracing::warn!("{problem}");
    }
    let notifier = crate::notify::Notifier::new(settings.notify)?;
    let keys = Keys::open(&options.folder)?;
    let tls = keys.shown.for_https()?;
    let Store { identity, log, machine, rows, runs } = open_store(&store_folder)?;
    if let Some(why) = runs.retirement() {
        anyhow::bail!("this controller takes no part: {why}");
    }
    // A task that died alone would leave a controller that is up and does nothing. Discovery and the scheduler raise
    // their own alarms, and the same input would stop every leader in turn.
    std::panic::set_hook(Box::new(|panic| match std::thread::current().name() {
        Some(discovery::THREAD) => tracing::error!("topology discovery: {panic}"),
        _ if rackem_scheduler::catches_panics() => tracing::error!("the scheduler: {panic}"),
        _ => fatal(panic),
    }));

    // Raft has its own threads, so that thousands of reconnecting nodes cannot cause an election.
    let mut raft_threads = Builder::new_multi_thread();
    raft_threads.worker_threads(2).thread_name("raft").on_thread_start(priority::urgent);
    let raft_threads = raft_threads.enable_all().build()?;
    let api_threads = Builder::new_multi_thread().thread_name("api").enable_all().build()?;
    let peers =
        Arc::new(Peers::new(identity.clone(), runs, keys.dialer(), settings.addresses, raft_threads.handle().clone()));
    let (states, log_reader) = (machine.subscribe(), log.reader());
    let peer_listener = raft_threads.block_on(bind(settings.listen.peer))?;
    let api_listener = api_threads.block_on(bind(settings.listen.api))?;
    let http_listener = api_threads.block_on(bind(settings.listen.http))?;

    peers.runs.begin();
    let config = Arc::new(raft::config(options.snapshot_every)?);
    let raft =
        raft_threads.block_on(Raft::new(identity.controller_id, config, Network(peers.clone()), log, machine))?;
    let controller = Arc::new(Controller {
        identity,
        store_folder,
        keys,
        max_feature_level: options.max_feature_level,
        http_port: settings.listen.http.port(),
        discovery,
        notifier,
        oidc: settings.oidc.map(|oidc| crate::oidc::Provider::new(oidc, &options.folder)),
        anonymous_limits: Default::default(),
        raft,
        peers,
        log: log_reader,
        rows,
        hasher: Default::default(),
        meters: Default::default(),
        group_lookups: Default::default(),
        states,
        leadership: watch::Sender::new(Leadership::Unknown),
        resigned: Default::default(),
        calls: Default::default(),
        stopping: Default::default(),
        leader_heard: watch::Sender::new(Instant::now()),
        admission: Default::default(),
        rehearsed: Default::default(),
        limiter: Default::default(),
    });
    raft_threads.block_on(initialize(&controller))?;
    let peer_server = raft_threads.spawn(serve_peers(controller.clone(), peer_listener));
    raft_threads.spawn(raft::belonging::watch(controller.clone()));
    raft_threads.spawn(raft::succession::watch(controller.clone()));
    raft_threads.spawn(leader::handover::mind_disk(controller.clone()));

    let outcome = api_threads.block_on(async {
        let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        tokio::spawn(leader::follow_raft(controller.clone()));
        tokio::spawn(raft::compaction::run(controller.clone(), options.snapshot_every));
        tokio::spawn(layers::reserve::make_room(controller.clone()));
        tokio::spawn(crate::auth::unix_groups::follow_own_directory(controller.clone()));
        tokio::spawn(keys::keep_fresh(controller.clone()));
        let (slots, closing) = (layers::Slots::new(), CancellationToken::new());
        let api = serve_api(controller.clone(), api_listener, slots.clone(), closing.clone());
        let routes = probe::routes(controller.clone()).merge(discovery::routes(controller.clone()));
        let routes = routes.merge(web::routes(&controller, slots.clone()));
        let routes = routes.merge(web::oidc::routes(&controller, slots.clone()));
        let routes = routes.merge(crate::metrics::routes(controller.clone()));
        let stop = async {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            leave(&controller, &slots, &closing).await;
        };
        tracing::info!(name = controller.identity.name, api = %settings.listen.api, "controller started");
        tokio::select! {
            result = api => result,
            () = https::serve(http_listener, tls, routes) => Ok(()),
            result = peer_server => result?,
            () = stop => Ok(()),
        }
    });
    outcome.unwrap_or_else(|error| fatal(format_args!("{error:#}")));
    tracing::info!("controller stopped");
    std::process::exit(0)
}

/// sled runs the program `sync` as it opens, which waits for every file system of the host, and for ever on a stuck
/// NFS mount. It goes on without it if `PATH` has none, and the store syncs its own file system.
#[expect(unsafe_code, reason = "sled has no setting for this")]
fn open_store(folder: &Path) -> anyhow::Result<Store> {
    let Some(path) = std::env::var_os("PATH") else { return Store::open(folder) };
    // SAFETY: the only other threads are the store's, which read the environment through `std`, under its lock.
    let set_path = |path: &std::ffi::OsStr| unsafe { std::env::set_var("PATH", path) };
    set_path("/dev/null".as_ref());
    let store = Store::open(folder);
    set_path(&path);
    store
}

/// A controller with no store has forgotten its votes. It opens no port until it has been given a new identity.
fn await_store(folder: &Path, name: &str) {
    for round in (0u64..).take_while(|_| !Store::exists(folder)) {
        if round.is_multiple_of(600) {
            let remedy = store::remedy(folder, name);
            tracing::error!("there is no store in {}, so this controller waits. {remedy}", folder.display());
        }
        std::thread::sleep(Duration::from_millis(100));
    }
}

/// A crash is safe anyway. This spares the clients an election, and lets their calls finish.
async fn leave(controller: &Controller, slots: &layers::Slots, closing: &CancellationToken) {
    controller.stopping.cancel();
    controller.raft.runtime_config().elect(false);
    if controller.office().is_ok()
        && let Err(status) = leader::handover::hand_over(controller, None).await
    {
        tracing::info!(cause = status.message(), "stopping with no handover");
    }
    closing.cancel();
    let _ = tokio::time::timeout(LEAVE_PATIENCE, async {
        // Two looks in a row, so that calls on their way in and answers on their way out get through.
        let mut quiet = 0;
        while quiet < 2 {
            tokio::time::sleep(Duration::from_millis(25)).await;
            quiet = if slots.are_all_free() { quiet + 1 } else { 0 };
        }
    })
    .await;
}

async fn bind(address: SocketAddr) -> anyhow::Result<TcpListener> {
    let socket = if address.is_ipv4() { tokio::net::TcpSocket::new_v4() } else { tokio::net::TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    // Every node dials at once after a failover.
    socket.bind(address).and_then(|()| socket.listen(16_384)).with_context(|| format!("cannot listen on {address}"))
}

/// Every founder writes the same first entry, which openraft allows.
async fn initialize(controller: &Controller) -> anyhow::Result<()> {
    if controller.identity.founders.is_none() || controller.raft.is_initialized().await? {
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

fn server() -> Server {
    Server::builder().http2_keepalive_interval(Some(Duration::from_secs(15))).max_concurrent_streams(16_384)
}

async fn serve_peers(controller: Arc<Controller>, listener: TcpListener) -> anyhow::Result<()> {
    let gate = controller.keys.peer_gate.subscribe();
    let service = PeerServer::new(PeerService(controller)).max_decoding_message_size(MAX_MESSAGE_BYTES);
    Ok(server()
        .add_service(InterceptedService::new(service, PeerService::guard))
        .serve_with_incoming(incoming(listener, gate))
        .await?)
}

async fn serve_api(
    controller: Arc<Controller>,
    listener: TcpListener,
    slots: layers::Slots,
    closing: CancellationToken,
) -> anyhow::Result<()> {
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
            .add_service(HostsServer::new(HostsService(controller.clone())).max_decoding_message_size(4 << 10))
            .add_service(health)
            .add_service(reflection().build_v1()?)
            .add_service(reflection().build_v1alpha()?);
    // A step whose caller is not reading must not stall the others of its node.
    let mut server =
        server().initial_stream_window_size(STREAM_WINDOW).initial_connection_window_size(CONNECTION_WINDOW);
    let server = server.add_routes(layers::wrap(routes, &controller, slots));
    let gate = controller.keys.api_gate.subscribe();
    Ok(server.serve_with_incoming_shutdown(incoming(listener, gate), closing.cancelled()).await?)
}
