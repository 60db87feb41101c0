//! A cluster of real processes on this host, with made-up GPUs: what `dev` and `demo` run.
//!
//! ```text
//! client.toml  cluster.json  dev.toml  logs/NAME.log  trays/NAME/     and what `cluster init` writes
//! ```

mod layout;
mod manifest;
mod ports;

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
pub use layout::Wishes;
use rackem_client::{Client, Config};
use rackem_disk::Survive;
use rackem_disk::lock::{self, FolderLock};
use rustix::process::{Signal, kill_process};

use self::layout::Layout;
use self::manifest::{Manifest, Process};
use rackem_console::exit::Outcome;
use rackem_console::show::note;

/// Set by a local cluster to its own process id, so that its children end with it even if it is killed.
pub const PARENT_VARIABLE: &str = "RACKEM_EXIT_WITH_PARENT";

const START_PATIENCE: Duration = Duration::from_secs(120);
const STOP_PATIENCE: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(20);

pub struct LocalCluster {
    pub folder: PathBuf,
    layout: Layout,
    topologies: Option<rackem_topology::Topologies>,
    children: Vec<(String, Child)>,
    _lock: FolderLock,
}

impl LocalCluster {
    /// Makes or reopens the cluster's folder. It starts nothing.
    pub async fn prepare(folder: &Path, wishes: &Wishes) -> Outcome<LocalCluster> {
        std::fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
        let folder = folder.canonicalize()?;
        layout::check_ours(&folder)?;
        let lock = FolderLock::take(&folder)?;
        Manifest::remove(&folder)?;
        // An earlier run that was killed may have left processes that `dev restart` started.
        stop_holders(&layout::process_folders(&folder)).await;
        let layout = Layout::make(&folder, wishes)?;
        Ok(LocalCluster { folder, layout, topologies: wishes.topologies.clone(), children: Vec::new(), _lock: lock })
    }

    pub fn client_file(&self) -> PathBuf {
        self.folder.join("client.toml")
    }

    /// Where the first controller serves the web page.
    pub fn web_origin(&self) -> Option<&str> {
        self.layout.manifest.controllers.first()?.http.as_deref()
    }

    /// Starts every process, and returns once every node is ready and the client file and the manifest are written.
    pub async fn start(&mut self, config: Option<&rackem_state::Config>) -> Outcome<Client> {
        let Layout { manifest, endpoints, ca, token, .. } = &mut self.layout;
        for process in manifest.controllers.iter_mut().chain(&mut manifest.nodes) {
            let child = spawn(&self.folder, process, true)?;
            self.children.push((process.name.clone(), child));
        }
        let client = Client::new(Config::new(endpoints.clone(), ca.clone(), token.clone()))?;
        let start = Instant::now();
        while !self.is_ready(&client).await? {
            if start.elapsed() > START_PATIENCE {
                Err(anyhow::anyhow!("the cluster was not ready in time; see {}", self.folder.join("logs").display()))?;
            }
            tokio::time::sleep(POLL * 5).await;
        }
        if let Some(topologies) = &self.topologies {
            // An earlier run's partitions may name topologies that these lack.
            if config.is_some() {
                client.force_config(b"").await?;
            }
            client.apply_topology(rackem_topology::files::to_yaml(&topologies.list).as_bytes(), false).await?;
        }
        if let Some(config) = config {
            client.force_config(config.to_toml().as_bytes()).await?;
        }
        write_client_file(&self.client_file(), &self.layout.endpoints, &self.layout.ca, &self.layout.token)?;
        self.layout.manifest.save(&self.folder)?;
        Ok(client)
    }

    async fn is_ready(&mut self, client: &Client) -> anyhow::Result<bool> {
        for (name, status) in self.reap() {
            let log = std::fs::read_to_string(log_path(&self.folder, &name)).unwrap_or_default();
            let ending =
                format!("{name} ended at its start ({status}): {}", log.lines().last().unwrap_or("it said nothing"));
            // What mends a removed or damaged controller needs the others running.
            ensure!(ending.contains("rackem cluster add") && self.layout.manifest.controllers.len() > 1, ending);
            note(ending);
        }
        let is_child = |process: &&Process| self.children.iter().any(|(name, _)| *name == process.name);
        let have_locks =
            self.layout.manifest.processes().filter(is_child).all(|process| lock::holder(&process.folder()).is_some());
        let nodes = match client.with_patience(Duration::ZERO).nodes().await {
            Ok(nodes) if !nodes.stale => nodes.value,
            Ok(_) | Err(rackem_client::Error::Unavailable(_)) => return Ok(false),
            Err(error) => return Err(error.into()),
        };
        // A node that was drained in an earlier run is as ready as it will get.
        let answering = nodes.iter().filter(|node| {
            node.isolated == self.layout.unenforced.is_none() && node.conditions.iter().all(|one| one.kind != "silent")
        });
        Ok(answering.count() >= self.layout.manifest.nodes.len() && have_locks)
    }

    /// The children that have ended since the last call.
    pub fn reap(&mut self) -> Vec<(String, std::process::ExitStatus)> {
        let mut ended = Vec::new();
        self.children.retain_mut(|(name, child)| {
            child.try_wait().ok().flatten().map(|status| ended.push((name.clone(), status))).is_none()
        });
        ended
    }

    pub fn say_how_it_isolates(&self) {
        match &self.layout.unenforced {
            None => note(
                "Isolation is enforced: each job gets a cgroup, a device filter, and its own channel, /dev/shm and IPC.",
            ),
            Some(why) => note(format_args!(
                "Isolation is not enforced ({why}): jobs get channel ids, and nothing keeps them apart."
            )),
        }
    }

    /// Stops every process of the cluster, whoever started it, and then their jobs.
    pub async fn stop(mut self) {
        let _ = Manifest::remove(&self.folder);
        // Controllers first, so that they do not record the nodes' silence.
        for processes in [&self.layout.manifest.controllers, &self.layout.manifest.nodes] {
            stop_holders(&processes.iter().map(Process::folder).collect::<Vec<_>>()).await;
        }
        for (_, child) in &mut self.children {
            let _ = child.kill();
            let _ = child.wait();
        }
        let nodes = self.layout.manifest.nodes.iter().map(|node| rackem_node_daemon::stop_all(node.folder()));
        futures_util::future::join_all(nodes).await;
    }
}

pub fn write_client_file(path: &Path, endpoints: &[String], ca: &Path, token: &str) -> std::io::Result<()> {
    let (endpoints, ca) = (endpoints.to_vec(), ca.display().to_string());
    let table = toml::toml! { endpoints = endpoints ca = ca token = token };
    rackem_disk::replace(path, Survive::PowerCut, table.to_string().as_bytes())
}

fn log_path(folder: &Path, name: &str) -> PathBuf {
    folder.join("logs").join(format!("{name}.log"))
}

/// In a process group of its own, so that Ctrl-C reaches only the parent, which stops things in order.
fn spawn(folder: &Path, process: &mut Process, exit_with_parent: bool) -> anyhow::Result<Child> {
    rackem_disk::private_folder(&folder.join("logs"))?;
    let log = std::fs::File::options().create(true).append(true).open(log_path(folder, &process.name))?;
    let (program, arguments) = process.argv.split_first().context("a process has no argv")?;
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).process_group(0);
    if exit_with_parent {
        command.env(PARENT_VARIABLE, std::process::id().to_string());
    }
    let child = command.spawn().with_context(|| format!("cannot start {}", process.name))?;
    process.pid = child.id();
    // Real trays have CPUs of their own. Here, dozens of them must not starve the controllers into an election.
    if process.grpc.is_none()
        && let Ok(own) = rustix::process::getpriority_process(None)
    {
        let _ = rustix::process::setpriority_process(Some(rustix::process::Pid::from_child(&child)), own + 5);
    }
    Ok(child)
}

/// Signals whichever processes hold these folders, and returns whether all have let go in time.
async fn signal_holders(folders: &[PathBuf], signals: &[Signal]) -> bool {
    let holders = || folders.iter().filter_map(|folder| lock::holder(folder));
    holders().for_each(|pid| signals.iter().for_each(|signal| _ = kill_process(pid, *signal)));
    let start = Instant::now();
    while holders().next().is_some() {
        if start.elapsed() > STOP_PATIENCE {
            return false;
        }
        tokio::time::sleep(POLL / 4).await;
    }
    true
}

async fn stop_holders(folders: &[PathBuf]) {
    if !signal_holders(folders, &[Signal::TERM, Signal::CONT]).await {
        signal_holders(folders, &[Signal::KILL]).await;
    }
}

/// The stand-in files of a tray of the running cluster in `folder`, and its daemon's folder.
pub fn tray(folder: &Path, name: &str) -> anyhow::Result<(PathBuf, PathBuf)> {
    let node = Manifest::load(folder)?.nodes.into_iter().find(|node| node.name == name);
    let node = node.with_context(|| format!("the cluster has no tray named {name}"))?;
    Ok((layout::stand_ins(folder, name), node.folder()))
}

/// Ends a tray's daemon and its jobs at once. It starts again with a new boot id.
pub async fn power_off(folder: &Path, name: &str) -> anyhow::Result<()> {
    let (stand_ins, own) = tray(folder, name)?;
    ensure!(signal_holders(std::slice::from_ref(&own), &[Signal::KILL]).await, "{name} does not die");
    rackem_stand_ins::power_off(&own, &stand_ins).await
}

/// Kills the named process of the running cluster in `folder` as a crash would, and perhaps starts it again.
pub async fn crash(folder: &Path, name: &str, restart: bool) -> anyhow::Result<()> {
    let mut manifest = Manifest::load(folder)?;
    let mut processes = manifest.controllers.iter_mut().chain(&mut manifest.nodes);
    let process = processes
        .find(|process| process.name == name)
        .with_context(|| format!("the cluster has no process named {name}"))?;
    let own = process.folder();
    anyhow::ensure!(restart || lock::holder(&own).is_some(), "{name} is not running");
    anyhow::ensure!(signal_holders(std::slice::from_ref(&own), &[Signal::KILL]).await, "{name} does not die");
    if !restart {
        return Ok(());
    }
    let mut child = spawn(folder, process, false)?;
    while lock::holder(&own).is_none() {
        if let Some(status) = child.try_wait()? {
            bail!("{name} ended at its start ({status}); see {}", log_path(folder, name).display());
        }
        tokio::time::sleep(POLL / 4).await;
    }
    // Read again, in case another process was restarted in the meantime.
    let mut manifest = Manifest::load(folder)?;
    manifest
        .controllers
        .iter_mut()
        .chain(&mut manifest.nodes)
        .filter(|process| process.name == name)
        .for_each(|process| process.pid = child.id());
    Ok(manifest.save(folder)?)
}
