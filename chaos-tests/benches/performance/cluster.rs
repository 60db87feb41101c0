//! A rackem cluster as it is shipped: three controllers, TLS, flushes, and every setting at its default.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rackem_client::api::{NodeState, ProbeLeaderRequest};
use rackem_client::{Client, Config};
use rackem_proto::api::scheduler_client::SchedulerClient;
use rackem_proto::dial::Dialer;
use rackem_setup::{ClusterFolder, Founder, Founding};
use rackem_stand_ins as stand_in;
use tempfile::TempDir;
use tokio::process::Command;
use tonic::transport::{Channel, Endpoint};

use crate::jobs::{CALLERS, Extent, Job, TRAYS, drive, node_name};
use crate::processes::{Daemon, scratch, until};

/// `RACKEM` names another build.
fn binary() -> PathBuf {
    std::env::var_os("RACKEM").map_or_else(|| env!("CARGO_BIN_EXE_rackem").into(), PathBuf::from)
}

/// The callers share this many connections.
pub const CONNECTIONS: usize = 4;
/// By then every node has a connection to each follower too.
pub const STANDING_BY: Duration = Duration::from_secs(35);
/// Each holds three connections, and a process may be allowed few.
const HOLLOW_PER_PROCESS: usize = 2_600;

#[derive(Clone, Copy, PartialEq)]
pub enum Nodes {
    /// A daemon for each, with made-up GPUs and the real sandbox.
    Real,
    /// The daemon's link and reconciler, many to a process, with tasks that run until they are stopped.
    Hollow,
}

pub struct Cluster {
    pub controllers: Vec<Daemon>,
    pub nodes: Vec<Daemon>,
    pub clients: Vec<Client>,
    pub folder: ClusterFolder,
    endpoints: Vec<String>,
    token: String,
    node_folders: Vec<PathBuf>,
    _scratch: [TempDir; 2],
}

impl Cluster {
    /// `policy` holds further lines for that table of the configuration.
    pub async fn start(racks: u32, nodes: Nodes, policy: &str) -> Result<Cluster> {
        let (on_disk, in_memory) = (scratch()?, tempfile::tempdir_in("/dev/shm")?);
        let (folder, token) = (ClusterFolder(on_disk.path().into()), rackem_client::new_secret());
        let founder = |number: u16| {
            let address = format!("127.0.0.1:{}", 7_400 + 10 * number).parse().map_err(anyhow::Error::msg)?;
            anyhow::Ok(Founder::at(format!("c{number}").parse()?, &address))
        };
        let founders = (1..=3).map(founder).collect::<Result<Vec<_>>>()?;
        let founding = Founding {
            operator: "root".into(),
            config: rackem_state::Config::parse(format!("[policy]\nallow_root = true\n{policy}").as_bytes())?,
            topologies: Default::default(),
            feature_level: rackem_state::FEATURE_LEVEL,
        };
        folder.found(&founders, &founding, &token)?;
        if nodes == Nodes::Hollow {
            std::os::unix::fs::symlink(in_memory.path(), folder.nodes())?;
        }
        let endpoints = folder.endpoints()?;
        let client_file = toml::toml! { endpoints = (endpoints.clone()) ca = "ca.pem" token = (token.clone()) };
        fs::write(folder.0.join("client.toml"), client_file.to_string())?;
        let connect = |_| Client::new(Config::new(endpoints.clone(), folder.ca(), token.clone()));
        let mut cluster = Cluster {
            controllers: Vec::new(),
            nodes: Vec::new(),
            clients: (0..CONNECTIONS).map(connect).collect::<Result<_, _>>()?,
            node_folders: write_nodes(&folder, racks, nodes)?,
            folder,
            endpoints,
            token,
            _scratch: [on_disk, in_memory],
        };
        cluster.controllers = (0..3).map(|place| cluster.start_controller(place)).collect::<Result<_>>()?;
        cluster.leader().await?;
        cluster.start_nodes(nodes)?;
        let every_ms = 200 + cluster.size() as u64 / 5;
        until("every node is ready", every_ms, async || Ok(cluster.count(NodeState::Ready).await? == cluster.size()))
            .await?;
        Ok(cluster)
    }

    pub fn size(&self) -> usize {
        self.node_folders.len()
    }

    pub fn client(&self) -> &Client {
        &self.clients[0]
    }

    pub fn controller_folder(&self, place: usize) -> PathBuf {
        self.folder.controllers().join(format!("c{}", place + 1))
    }

    pub fn start_controller(&self, place: usize) -> Result<Daemon> {
        let folder = self.controller_folder(place);
        Daemon::start(self.command().args(["controller", "--dir"]).arg(&folder), &folder.with_extension("log"))
    }

    pub fn start_nodes(&mut self, nodes: Nodes) -> Result<()> {
        let log = self.folder.0.join("nodes.log");
        let per_process = if nodes == Nodes::Real { 1 } else { HOLLOW_PER_PROCESS };
        for (number, folders) in self.node_folders.chunks(per_process).enumerate() {
            let daemon = if nodes == Nodes::Real {
                Daemon::start_node(self.command().args(["node-daemon", "--dir"]).args(folders), &log)
            } else {
                let list = self.folder.0.join(format!("hollow-{number}"));
                fs::write(&list, String::from_iter(folders.iter().map(|folder| format!("{}\n", folder.display()))))?;
                Daemon::start_node(Command::new(std::env::current_exe()?).arg("--hollow").arg(list), &log)
            };
            self.nodes.push(daemon?);
        }
        Ok(())
    }

    /// Starts the nodes again with these further lines at the top of their settings.
    pub async fn reset_nodes(&mut self, settings: &str) -> Result<()> {
        for (mut daemon, folder) in std::mem::take(&mut self.nodes).into_iter().zip(&self.node_folders) {
            daemon.kill().await?;
            let file = folder.join(rackem_node_daemon::settings::FILE);
            fs::write(&file, format!("{settings}\n{}", fs::read_to_string(&file)?))?;
        }
        self.start_nodes(Nodes::Real)
    }

    /// The binary, as this cluster's operator.
    pub fn command(&self) -> Command {
        let mut command = Command::new(binary());
        self.enter(&mut command);
        command
    }

    pub fn enter(&self, command: &mut Command) {
        command.env("RACKEM_CONFIG", self.folder.0.join("client.toml")).current_dir(&self.folder.0);
    }

    pub async fn count(&self, state: NodeState) -> Result<usize> {
        Ok(self.client().nodes().await?.value.iter().filter(|node| node.state() == state).count())
    }

    pub fn endpoint(&self, place: usize) -> Result<Endpoint> {
        Dialer::new(&fs::read(self.folder.ca())?).endpoint(&self.endpoints[place]).map_err(anyhow::Error::msg)
    }

    /// A connection of its own to one controller, with none of the SDK's retries.
    pub async fn stub(&self, place: usize) -> Result<SchedulerClient<Channel>> {
        Ok(SchedulerClient::new(self.endpoint(place)?.connect().await?))
    }

    pub fn authorized<M>(&self, message: M) -> Result<tonic::Request<M>> {
        let mut request = tonic::Request::new(message);
        request.metadata_mut().insert("authorization", format!("Bearer {}", self.token).parse()?);
        Ok(request)
    }

    /// Its place among the controllers, and its term.
    pub async fn leader(&self) -> Result<(usize, u64)> {
        let mut found = None;
        until("a controller leads", 50, async || {
            for place in 0..3 {
                let Ok(mut stub) = self.stub(place).await else { continue };
                let answer = stub.probe_leader(self.authorized(ProbeLeaderRequest {})?).await;
                found = found.or(answer.ok().filter(|one| one.get_ref().leads).map(|one| (place, one.get_ref().term)));
            }
            Ok(found.is_some())
        })
        .await?;
        found.context("no controller leads")
    }

    /// Gives the submissions a second.
    pub async fn submit(&self, extent: Extent, job: impl Fn(usize) -> Job) -> Result<f64> {
        let submit =
            async |number: usize| Ok(_ = self.clients[number % CONNECTIONS].submit(job(number).submission()).await?);
        drive(CALLERS, extent, submit).await
    }

    /// Takes every hollow node, so that later jobs stay queued.
    pub async fn fill(&self) -> Result<()> {
        let gang = rackem_client::Submission::new(["true"]).nodes(self.size() as u32);
        let id = self.client().submit(gang.time_limit(Duration::from_secs(86_400))).await?.job_id;
        self.client().wait_for(id, |job| job.started_at.is_some()).await?;
        Ok(())
    }

    /// The ports are free once this returns.
    pub async fn stop(mut self) -> Result<()> {
        for daemon in self.nodes.iter_mut().chain(&mut self.controllers) {
            daemon.kill().await?;
        }
        Ok(())
    }
}

/// Gives each node's folder.
fn write_nodes(cluster: &ClusterFolder, racks: u32, nodes: Nodes) -> Result<Vec<PathBuf>> {
    let places =
        Vec::from_iter((1..=racks).flat_map(|rack| (1..=TRAYS).map(move |tray| (rack, node_name(rack, tray)))));
    cluster.certify_nodes(&places.iter().map(|(_, name)| name.parse()).collect::<Result<Vec<_>, _>>()?)?;
    let trays = Vec::from_iter(places.iter().map(|(rack, name)| stand_in::Tray {
        folder: cluster.nodes().join(name),
        stand_ins: cluster.0.join("trays").join(name),
        rack: *rack,
        block: format!("r{rack}"),
        imex_channels: 2_048,
    }));
    // Hollow nodes share the first one's stand-in driver.
    let written = if nodes == Nodes::Real { &trays[..] } else { &trays[..1] };
    let unenforced = stand_in::write(written, &cluster.endpoints()?, nodes == Nodes::Hollow)?;
    ensure!(nodes == Nodes::Hollow || unenforced.is_none(), "there is no sandbox: {}", unenforced.unwrap_or_default());
    for (place, tray) in trays.iter().enumerate() {
        let settings = shipped_settings(&written[place.min(written.len() - 1)].folder, tray)?;
        fs::write(tray.folder.join(rackem_node_daemon::settings::FILE), settings)?;
    }
    Ok(trays.into_iter().map(|tray| tray.folder).collect())
}

/// A made-up tray's settings, less the hooks and the short intervals with which `rackem dev` shows faults.
fn shipped_settings(model: &Path, tray: &stand_in::Tray) -> Result<String> {
    let mut table: toml::Table = fs::read_to_string(model.join(rackem_node_daemon::settings::FILE))?.parse()?;
    table.retain(|key, _| !["checks", "health", "imex", "prolog", "epilog"].contains(&key));
    table["block"] = tray.block.clone().into();
    table["made_up"] = toml::toml! { gpus = 4 cluster_uuid = (format!("rack-{}", tray.rack)) }.into();
    table["paths"]["imex_ctl"] = "/nonexistent".into();
    Ok(table.to_string())
}
