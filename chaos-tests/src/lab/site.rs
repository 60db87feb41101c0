//! The cluster under test: its folders, disks and processes, made and changed by the binary's own commands.
//!
//! ```text
//! cluster/    what `cluster init` wrote       hosts/NAME/    a controller's disk, or a tray's driver
//! logs/       tasks/       prepared/      broken/
//! ```

use std::collections::BTreeMap;
use std::fs;
use std::ops::RangeInclusive;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, ensure};
use rackem_client::{Client, Config};
use rackem_stand_ins as stand_in;
use rustix::process::{Pid, Signal, kill_process};

use super::disk::{self, Disk};
use super::network::{Host, Network, PORT};
use super::{NODE_TIMEOUT, locked};
use crate::workload::{self, CHANNELS, RACKS, TRAYS};

/// Three have a controller at any time, or four while one is being moved.
pub const CONTROLLER_HOSTS: RangeInclusive<Host> = 1..=5;
pub const FOUNDERS: RangeInclusive<Host> = 1..=3;
pub const NODE_HOSTS: RangeInclusive<Host> = 6..=5 + (RACKS * TRAYS) as usize;
/// Few, so that a controller that is away for a moment needs a snapshot.
pub const SNAPSHOT_EVERY: u64 = 100;

pub struct Site {
    pub folder: PathBuf,
    pub binary: PathBuf,
    pub network: Network,
    /// Preloaded into controllers, if their clocks are to jump.
    pub faketime: Option<PathBuf>,
    /// For every child.
    pub variables: Vec<(String, String)>,
    pub processes: Mutex<BTreeMap<Host, Child>>,
}

impl Site {
    pub fn name(host: Host) -> String {
        let tray = host.checked_sub(*NODE_HOSTS.start()).and_then(|place| workload::nodes().nth(place));
        tray.map_or_else(|| if host == 0 { "clients".into() } else { format!("c{host}") }, |(name, _)| name)
    }

    pub fn has_disks(&self) -> bool {
        matches!(self.network, Network::Namespaces(_))
    }

    pub fn disk(&self, host: Host) -> Disk {
        Disk(self.folder.join("hosts").join(Site::name(host)))
    }

    /// The process's `--dir`.
    pub fn own_folder(&self, host: Host) -> PathBuf {
        match NODE_HOSTS.contains(&host) {
            true => self.folder.join("cluster/nodes").join(Site::name(host)),
            false => self.disk(host).0.join("controller"),
        }
    }

    pub fn log(&self, host: Host) -> PathBuf {
        self.folder.join("logs").join(Site::name(host) + ".log")
    }

    fn clock(&self, host: Host) -> PathBuf {
        self.disk(host).0.with_extension("clock")
    }

    pub fn set_clock(&self, host: Host, offset_hours: i32) -> std::io::Result<()> {
        rackem_disk::replace(&self.clock(host), rackem_disk::Survive::Crash, format!("{offset_hours:+}h\n").as_bytes())
    }

    pub fn endpoints(&self, hosts: impl Iterator<Item = Host>) -> Vec<String> {
        hosts.map(|host| format!("{}:{PORT}", self.network.address(host))).collect()
    }

    /// One that tries this many hosts further down the list first.
    pub fn client(&self, rotation: usize) -> anyhow::Result<Client> {
        let mut config = Config::load(&self.folder.join("cluster/client.toml"))?;
        config.endpoints.rotate_left(rotation);
        Ok(Client::new(config)?.with_patience(Duration::from_secs(120)))
    }

    /// Runs one of the binary's commands, as an operator.
    pub async fn rackem(&self, words: &[&str], paths: &[&Path]) -> anyhow::Result<()> {
        let mut command = tokio::process::Command::new(&self.binary);
        command
            .args(words)
            .args(paths)
            .env("RACKEM_CONFIG", self.folder.join("cluster/client.toml"))
            .env_remove("RACKEM_JOIN_TOKEN");
        let output = command
            .kill_on_drop(true)
            .process_group(0)
            .output()
            .await
            .with_context(|| format!("cannot run {}", self.binary.display()))?;
        ensure!(
            output.status.success(),
            "`rackem {}`: {}",
            words.join(" "),
            String::from_utf8_lossy(&output.stderr).trim()
        );
        Ok(())
    }

    /// Gives the reason why isolation is not enforced, if it is not.
    pub async fn install(&self, budgets: &str) -> anyhow::Result<Option<String>> {
        ["logs", "tasks", "prepared", "broken"].iter().try_for_each(|name| fs::create_dir(self.folder.join(name)))?;
        let (cluster, config) = (self.folder.join("cluster"), self.folder.join("config.toml"));
        let policy = format!("[policy]\nnode_timeout = '{NODE_TIMEOUT}'\n{}{budgets}", workload::POLICY);
        fs::write(&config, workload::health() + &policy)?;
        let founders = FOUNDERS.map(|host| format!("--controller={}={}", Site::name(host), self.network.address(host)));
        let nodes = format!("--nodes={}", NODE_HOSTS.map(Site::name).collect::<Vec<_>>().join(","));
        let words: Vec<_> = ["cluster".into(), "init".into(), nodes].into_iter().chain(founders).collect();
        let words: Vec<_> = words.iter().map(String::as_str).collect();
        self.rackem(&words, &["--dir".as_ref(), &cluster, "--config".as_ref(), &config]).await?;
        let Config { token, .. } = Config::load(&cluster.join("client.toml"))?;
        let endpoints = self.endpoints(CONTROLLER_HOSTS);
        fs::write(
            cluster.join("client.toml"),
            toml::toml! { endpoints = endpoints ca = "ca.pem" token = token }.to_string(),
        )?;

        for host in CONTROLLER_HOSTS {
            fs::create_dir_all(self.disk(host).0)?;
            self.set_clock(host, 0)?;
            if self.has_disks() {
                self.disk(host).format().await?;
            }
            if FOUNDERS.contains(&host) {
                disk::run("mv", &[], &[&cluster.join("controllers").join(Site::name(host)), &self.own_folder(host)])
                    .await?;
                rustix::fs::syncfs(fs::File::open(self.own_folder(host))?)?;
            }
        }
        let trays = NODE_HOSTS.zip(workload::nodes()).map(|(host, (_, rack))| stand_in::Tray {
            folder: self.own_folder(host),
            stand_ins: self.disk(host).0,
            rack,
            block: format!("r{rack}"),
            imex_channels: CHANNELS,
        });
        // Nodes are told only of the founders, and must learn of the others.
        let unenforced = stand_in::write(&trays.collect::<Vec<_>>(), &self.endpoints(FOUNDERS), !self.has_disks())?;
        NODE_HOSTS.into_iter().try_for_each(|host| super::faults::wrap_hook(&self.disk(host).0))?;
        Ok(unenforced)
    }

    pub fn start(&self, host: Host) -> anyhow::Result<()> {
        let (mut command, own) = (self.network.command(host, &self.binary), self.own_folder(host));
        if NODE_HOSTS.contains(&host) {
            command.arg("node-daemon");
        } else {
            command.args(["controller", "--snapshot-every", &SNAPSHOT_EVERY.to_string()]);
            let [told, real] =
                [self.network.address(host), self.network.listen_address(host)].map(|ip| format!("\"{ip}:"));
            if told != real {
                let settings = own.join("controller.toml");
                fs::write(&settings, fs::read_to_string(&settings)?.replace(&told, &real))?;
            }
            if let Some(library) = &self.faketime {
                command.env("LD_PRELOAD", library).env("FAKETIME_TIMESTAMP_FILE", self.clock(host));
                command.env("FAKETIME_CACHE_DURATION", "1").env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
            }
        }
        let log = fs::File::options().create(true).append(true).open(self.log(host))?;
        command.arg("--dir").arg(own).envs(self.variables.iter().cloned()).env_remove("RACKEM_LOG_FORMAT");
        let child = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log).process_group(0).spawn();
        let child = child.with_context(|| format!("cannot start {}", command.get_program().display()))?;
        if NODE_HOSTS.contains(&host) {
            // Real trays have CPUs of their own.
            let _ = rustix::process::setpriority_process(Some(Pid::from_child(&child)), 5);
        }
        self.network.started(host, child.id());
        locked(&self.processes).insert(host, child);
        Ok(())
    }

    pub fn is_running(&self, host: Host) -> bool {
        locked(&self.processes)
            .get_mut(&host)
            .is_some_and(|child| child.try_wait().is_ok_and(|status| status.is_none()))
    }

    pub fn signal(&self, host: Host, signal: Signal) {
        // Until it has been waited for, its id cannot be another process's.
        let mut processes = locked(&self.processes);
        if let Some(child) = processes.get_mut(&host)
            && child.try_wait().is_ok_and(|status| status.is_none())
        {
            let _ = kill_process(Pid::from_child(child), signal);
        }
    }

    pub async fn stop(&self, host: Host, signal: Signal) {
        self.signal(host, signal);
        while self.is_running(host) {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }

    /// Ends every process of the node at once, and gives it a new boot id.
    pub async fn power_off(&self, host: Host) -> anyhow::Result<()> {
        self.stop(host, Signal::KILL).await;
        stand_in::power_off(&self.own_folder(host), &self.disk(host).0).await
    }

    pub fn last_words(&self, host: Host) -> String {
        fs::read_to_string(self.log(host)).unwrap_or_default().lines().last().unwrap_or("it said nothing").to_owned()
    }

    pub async fn shut_down(&self) {
        for host in CONTROLLER_HOSTS.chain(NODE_HOSTS) {
            self.stop(host, Signal::KILL).await;
        }
        futures_util::future::join_all(NODE_HOSTS.map(|host| rackem_node_daemon::stop_all(self.own_folder(host))))
            .await;
        for host in CONTROLLER_HOSTS.filter(|_| self.has_disks()) {
            let _ = self.disk(host).unmount().await;
        }
    }
}
