//! Checks `nvidia-imex`, by which GPUs of different nodes share memory: that it is ready, and that it reaches its peers.

mod config;
mod list;
mod peers;

use std::net::{IpAddr, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use rackem_proto::node::{ImexDomain, Script};
use rackem_supervisor::script::Runner;
use tokio::net::lookup_host;
use tokio::time::timeout;

use self::config::Config;
use self::list::Keeper;
use self::peers::{Reach, Status};
use super::IMEX_PEERS;
use super::board::{Finding, Verdict};
use crate::host::Host;

const CHECK: &str = "imex";
/// For an entry and a row of connections for each of several hundred nodes.
const MOST_STATUS_BYTES: u64 = 32 << 20;
/// A peer that is itself at fault gets this many intervals to say so.
const PEERS_PATIENCE: u32 = 3;

#[derive(Default)]
pub struct Imex {
    runner: Runner,
    keeper: Keeper,
    /// How the list names this node.
    pub address: Option<String>,
    outranked_since: Option<Instant>,
    /// Only then does it keep taking gangs while a peer gets time to own up.
    had_enough_peers: bool,
    /// When the tool last showed its connections.
    read_at: Option<Instant>,
    /// It stands while no leader says who is alive.
    cut_off: Option<Finding>,
}

/// What holds until the first check.
pub fn unknown() -> Finding {
    Verdict::Fault.of(CHECK, "nvidia-imex has not been checked yet")
}

fn patience(host: &Host) -> Duration {
    Duration::from(host.settings.imex.interval) * PEERS_PATIENCE
}

/// A single link has two ends, and the healthy one must not be sent for repair.
fn cut_off_from(peers: &[&str]) -> Finding {
    let message = format!("its nvidia-imex is not connected to {}", rackem_topology::hostlist::compress(peers));
    match peers {
        [_] => Verdict::Standalone.of(IMEX_PEERS, format_args!("{message}, and either of the two may be at fault")),
        _ => Verdict::CutOff.of(IMEX_PEERS, message),
    }
}

async fn resolve(host: &Host, name: &str) -> Vec<IpAddr> {
    let found = timeout(host.settings.imex.timeout.into(), lookup_host((name, 0))).await;
    found.into_iter().flatten().flatten().map(|address| address.ip()).collect()
}

impl Imex {
    /// For a node in an NVLink domain. Only the daemon may change the service.
    pub async fn check(&mut self, host: &Host, is_daemon: bool) -> Vec<Finding> {
        // Before the tool is asked, or a peer that came up in between would seem out of reach.
        let domain = host.health.imex_domain.borrow().clone();
        let own_domain = host.health.board.borrow().inventory.cluster_uuid.clone();
        let domain = domain.filter(|domain| Some(&domain.cluster_uuid) == own_domain.as_ref());
        let mut config = Config::read(&host.settings.paths.imex_config);
        let mut findings = Vec::from_iter(config.advice.take());
        if host.settings.imex.manage && is_daemon {
            let Some(own) = self.choose_address(host).await else {
                findings.push(
                    Verdict::Fault.of(CHECK, "the node's address does not resolve, so IMEX's list cannot name it"),
                );
                return findings;
            };
            if let Some(finding) = self.keeper.keep(host, &mut config, domain.as_ref(), &own).await {
                findings.push(finding);
                return findings;
            }
        }
        match self.check_service(host).await {
            Some(finding) => findings.push(finding),
            None => {
                let unknown = self.check_peers(host, &config.list, domain.as_ref()).await.err();
                self.cut_off.take_if(|_| self.read_at.is_none_or(|read| read.elapsed() > patience(host)));
                let advice =
                    |error| Verdict::Advice.of(IMEX_PEERS, format_args!("IMEX's peers are not checked: {error:#}"));
                findings.extend(unknown.map(advice).into_iter().chain(self.cut_off.clone()));
            }
        }
        findings
    }

    /// An IP address if it can be had, so that the list changes when a tray comes back with another.
    async fn choose_address(&mut self, host: &Host) -> Option<String> {
        if let Some(stated) = &host.settings.imex.address {
            return Some(self.address.insert(stated.clone()).clone());
        }
        let name = host.settings.address.as_ref().unwrap_or(&host.name);
        let addresses = resolve(host, name).await;
        // Debian resolves a host's own name to a loopback address.
        let found = addresses.iter().filter(|address| !address.is_loopback()).min().map(IpAddr::to_string);
        if !addresses.is_empty() {
            self.address = found.or_else(|| Some(name.clone()));
        }
        self.address.clone()
    }

    async fn ask(&mut self, host: &Host, arguments: &[&str]) -> anyhow::Result<String> {
        if let Some(answer) = host.gpus.ask_imex(arguments) {
            return Ok(answer);
        }
        let (tool, node) = (&host.settings.paths.imex_ctl, [("RACKEM_NODE", host.name.clone())]);
        let script = crate::hooks::describe(tool, host.settings.imex.timeout, node);
        let script = Script { arguments: arguments.iter().map(ToString::to_string).collect(), ..script };
        let (outcome, output) = self.runner.run_for_output(&script, MOST_STATUS_BYTES).await;
        ensure!(outcome.status == Some(0), outcome.message);
        Ok(String::from_utf8_lossy(&output).into_owned())
    }

    async fn check_service(&mut self, host: &Host) -> Option<Finding> {
        let tool = &host.settings.paths.imex_ctl;
        let why = match self.ask(host, &["-q"]).await {
            Ok(answer) if answer.split_whitespace().next() == Some("READY") => return None,
            Ok(answer) => answer.trim().lines().next().unwrap_or("it said nothing").to_owned(),
            Err(_) if !tool.exists() => {
                let message =
                    format!("the node is in an NVLink domain and has no {}; install nvidia-imex", tool.display());
                return Some(Verdict::Fault.of(CHECK, message));
            }
            Err(error) => error.to_string(),
        };
        Some(Verdict::Unsettled.of(CHECK, format_args!("nvidia-imex is not ready: {why}")))
    }

    /// The node's place in the list, and its line there.
    async fn find_self(&self, host: &Host, status: &Status, list: &[String]) -> Option<(usize, String)> {
        let settings = &host.settings;
        let own = [settings.imex.address.as_ref(), self.address.as_ref(), settings.address.as_ref(), Some(&host.name)];
        for own in own.into_iter().flatten() {
            if let Some((place, [line, _])) = status.names(list).find(|(_, names)| names.contains(&own.as_str())) {
                return Some((place, line.into()));
            }
        }
        // As the service itself does: by the addresses that the node can bind.
        for (place, [line, shown]) in status.names(list) {
            if resolve(host, shown).await.into_iter().any(|address| UdpSocket::bind((address, 0)).is_ok()) {
                return Some((place, line.into()));
            }
        }
        None
    }

    async fn check_peers(&mut self, host: &Host, list: &[String], domain: Option<&ImexDomain>) -> anyhow::Result<()> {
        let answer = self.ask(host, &["-N", "-j"]).await.context("`nvidia-imex-ctl -N -j` failed")?;
        let status: Status =
            serde_json::from_str(&answer).context("cannot read what `nvidia-imex-ctl -N -j` prints")?;
        let found = self.find_self(host, &status, list).await;
        let (place, line) = found.context("the node is not found in the service's list; set `imex.address`")?;
        self.read_at = Some(Instant::now());
        if !host.settings.imex.manage {
            self.address = Some(line);
        }
        let Some(domain) = domain else { return Ok(()) };
        let clique = host.health.board.borrow().inventory.clique;
        let outranked_since = self.outranked_since.take().unwrap_or_else(Instant::now);
        let (connected, missed_by) =
            (status.connected(place, list), |address: &str| status.missed_by(place, address, list));
        let missing = match peers::reach(&host.name, clique, &domain.members, &connected, missed_by) {
            Reach::Enough => {
                self.had_enough_peers = true;
                None
            }
            Reach::Minority(missing) => Some(missing),
            Reach::Outranked(missing) => {
                self.outranked_since = Some(outranked_since);
                let is_serving = self.had_enough_peers && self.cut_off.is_none();
                (!is_serving || outranked_since.elapsed() >= patience(host)).then_some(missing)
            }
        };
        self.cut_off = missing.as_deref().map(cut_off_from);
        Ok(())
    }
}
