//! Three Nomad servers at their defaults, and perhaps a client for each node.
//!
//! Its update check and its cloud fingerprinters are off. The clients run as `nobody`, so they make no cgroup.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;

use super::Replicated;
use crate::jobs::{CALLERS, Extent, drive};
use crate::processes::{Daemon, scratch, until};

const SERVERS: usize = 3;
const NOBODY: u32 = 65_534;
/// Of each node, and of each job.
const MEMORY_MB: u32 = 1_024;
const NO_FINGERPRINTS: &str = "env_aws,env_azure,env_digitalocean,env_gce,consul,vault,cni,bridge,landlock";

pub struct Nomad {
    servers: Vec<Daemon>,
    clients: Vec<Daemon>,
    http: reqwest::Client,
    folder: TempDir,
}

/// An agent has this one for HTTP, and the next two for RPC and gossip.
fn port(place: usize) -> usize {
    14_000 + 10 * place
}

fn url(place: usize, path: &str) -> String {
    format!("http://127.0.0.1:{}/v1/{path}", port(place))
}

fn servers(offset: usize) -> Vec<String> {
    (0..SERVERS).map(|place| format!("127.0.0.1:{}", port(place) + offset)).collect()
}

impl Nomad {
    pub async fn start(nodes: usize) -> Result<Nomad> {
        let (http, folder) = (reqwest::Client::builder().no_proxy().build()?, scratch()?);
        fs::set_permissions(&folder, PermissionsExt::from_mode(0o777))?;
        let mut nomad = Nomad { servers: Vec::new(), clients: Vec::new(), http, folder };
        nomad.servers = (0..SERVERS).map(|place| nomad.start_member(place)).collect::<Result<_>>()?;
        nomad.leader().await?;
        for place in SERVERS..SERVERS + nodes {
            let options = json!({"fingerprint.denylist": NO_FINGERPRINTS, "driver.allowlist": "raw_exec"});
            let client = json!({
                "enabled": true, "servers": servers(1), "options": options, "network_interface": "lo",
                "cpu_total_compute": 1_000, "memory_total_mb": MEMORY_MB,
            });
            let own = json!({"client": client, "plugin": [{"raw_exec": [{"config": [{"enabled": true}]}]}]});
            let mut command = nomad.agent(place, own)?;
            nomad.clients.push(Daemon::start_node(command.uid(NOBODY).gid(NOBODY), &nomad.folder.path().join("log"))?);
        }
        until("Nomad's nodes are ready", 500, async || Ok(nomad.count("nodes", "Status", "ready").await? == nodes))
            .await?;
        Ok(nomad)
    }

    /// `settings` has those of its role.
    fn agent(&self, place: usize, mut settings: Value) -> Result<Command> {
        let at = |offset| format!("127.0.0.1:{}", port(place) + offset);
        let folder = self.folder.path().join(format!("a{place}"));
        let common = json!({
            "name": format!("a{place}"), "data_dir": folder, "bind_addr": "127.0.0.1", "log_level": "ERROR",
            "ports": {"http": port(place), "rpc": port(place) + 1, "serf": port(place) + 2},
            "advertise": {"http": at(0), "rpc": at(1), "serf": at(2)},
            "disable_update_check": true,
            "consul": {"auto_advertise": false, "server_auto_join": false, "client_auto_join": false},
            "limits": {"http_max_conns_per_client": 0, "rpc_max_conns_per_client": 0},
        });
        common.as_object().into_iter().flatten().for_each(|(key, value)| settings[key] = value.clone());
        let file = folder.with_extension("json");
        fs::write(&file, settings.to_string())?;
        let mut command = Command::new("nomad");
        command.args(["agent", "-config"]).arg(file).env("CHECKPOINT_DISABLE", "1").current_dir(&self.folder);
        Ok(command)
    }

    async fn get(&self, place: usize, path: &str) -> Result<Value> {
        let answer = self.http.get(url(place, path)).timeout(Duration::from_secs(30)).send().await?;
        Ok(answer.error_for_status()?.json().await?)
    }

    async fn count(&self, listing: &str, key: &str, value: &str) -> Result<usize> {
        Ok(self.get(0, listing).await?.as_array().into_iter().flatten().filter(|item| item[key] == value).count())
    }

    /// Gives the submissions a second, all sent to the leader.
    pub async fn submit(&self, extent: Extent) -> Result<f64> {
        let leader = self.leader().await?;
        drive(CALLERS, extent, async |_| self.write(leader).await).await
    }

    pub async fn until_completed(&self, jobs: usize) -> Result<()> {
        let are_done =
            async || Ok(self.count("allocations?task_states=false", "ClientStatus", "complete").await? >= jobs);
        until("Nomad's jobs have completed", 1_000, are_done).await
    }

    pub async fn stop(mut self) -> Result<()> {
        for daemon in self.clients.iter_mut().chain(&mut self.servers) {
            daemon.kill().await?;
        }
        Ok(())
    }
}

impl Replicated for Nomad {
    fn members(&mut self) -> &mut [Daemon] {
        &mut self.servers
    }

    fn start_member(&self, place: usize) -> Result<Daemon> {
        let join = json!({"retry_join": servers(2), "retry_interval": "1s"});
        let server = json!({"enabled": true, "bootstrap_expect": SERVERS, "server_join": join});
        Daemon::start(&mut self.agent(place, json!({"server": server}))?, &self.folder.path().join("log"))
    }

    async fn leader(&self) -> Result<usize> {
        let mut found = None;
        let named = async |place| {
            let address = self.get(place, "status/leader?stale").await.ok()?;
            servers(1).iter().position(|server| address == *server)
        };
        until("Nomad has a leader", 100, async || {
            let answers = [named(0).await, named(1).await, named(2).await];
            let voters = self.get(0, "operator/raft/configuration").await.unwrap_or_default()["Servers"].take();
            let voters = voters.as_array().into_iter().flatten().filter(|server| server["Voter"] == true).count();
            found = answers[0].filter(|_| answers == [answers[0]; SERVERS] && voters == SERVERS);
            Ok(found.is_some())
        })
        .await?;
        found.context("Nomad has no leader")
    }

    /// A batch job that takes a whole node, and does nothing.
    async fn write(&self, place: usize) -> Result<()> {
        let task = json!({
            "Name": "bench", "Driver": "raw_exec", "Config": {"command": "/bin/sh", "args": ["-c", ""]},
            "Resources": {"CPU": 100, "MemoryMB": MEMORY_MB}, "LogConfig": {"Disabled": true},
        });
        let id = format!("{:016x}", rand::random::<u64>());
        let job = json!({"Job": {"ID": id, "Type": "batch", "TaskGroups": [{"Name": "bench", "Tasks": [task]}]}});
        self.http.post(url(place, "jobs")).json(&job).send().await?.error_for_status()?.bytes().await?;
        Ok(())
    }
}
