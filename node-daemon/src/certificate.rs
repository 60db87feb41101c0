//! A node's or a login host's certificate: showing it to the leader, and renewing it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use rackem_disk::{Survive, record};
use rackem_proto::LEADER_HEADER;
use rackem_proto::dial::{Dialer, bare};
use rackem_proto::node::hosts_client::HostsClient;
use rackem_proto::node::{Controllers, RenewRequest};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tonic::transport::Channel;
use tonic::{Code, Response, Status};

/// The controllers, as a leader last gave them. They outlast those that the settings name.
pub const CONTROLLERS_FILE: &str = "controllers";
const CALL_TIMEOUT: Duration = Duration::from_secs(5);
/// How soon a certificate that `rackem enrol` has replaced is noticed, and the first pause after a failure.
const RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(60);

/// The folder's `ca.pem`, `cert.pem` and `key.pem`, as they were last read.
pub struct Certificate {
    folder: PathBuf,
    endpoints: Vec<String>,
    pub dialer: watch::Sender<Dialer>,
}

fn read(folder: &Path, name: &str) -> anyhow::Result<Vec<u8>> {
    rackem_disk::read_limited(&folder.join(name), 1 << 20)
}

fn dialer(folder: &Path) -> anyhow::Result<Dialer> {
    let [ca, certificate, key] = ["ca.pem", "cert.pem", "key.pem"].map(|name| read(folder, name));
    Ok(Dialer::new(&ca?).with_identity(&certificate?, &key?))
}

impl Certificate {
    pub fn load(folder: &Path, endpoints: &[String]) -> anyhow::Result<Certificate> {
        let dialer = dialer(folder)?;
        for address in endpoints {
            dialer.endpoint(address).map_err(anyhow::Error::msg).with_context(|| folder.display().to_string())?;
        }
        let endpoints = endpoints.iter().map(|address| bare(address).to_owned()).collect();
        Ok(Certificate { folder: folder.to_owned(), endpoints, dialer: watch::Sender::new(dialer) })
    }

    pub fn ca(&self) -> anyhow::Result<Vec<u8>> {
        read(&self.folder, "ca.pem")
    }

    fn members(&self) -> Controllers {
        record::load(&self.folder.join(CONTROLLERS_FILE)).unwrap_or_default()
    }

    /// Those of the settings first, since this host is known to reach them.
    pub fn addresses(&self) -> Vec<String> {
        let learnt = self.members().addresses.into_iter().filter(|address| !self.endpoints.contains(address));
        self.endpoints.iter().cloned().chain(learnt).collect()
    }

    /// Tries each controller once, the leader first if one names it. Each call shows the certificate as it is now.
    pub async fn ask<T, F>(&self, call: impl Fn(HostsClient<Channel>) -> F) -> Result<T, Status>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let (dialer, mut untried) = (self.dialer.borrow().clone(), self.addresses());
        let (mut tried, mut last) = (Vec::new(), Status::unavailable("no controller is known"));
        while !untried.is_empty() {
            let (chosen, channel) = dialer.any(&untried).await.map_err(|error| Status::unavailable(error.cause))?;
            tried.push(untried.remove(chosen));
            last = match timeout(CALL_TIMEOUT, call(HostsClient::new(channel))).await {
                Ok(Ok(answer)) => return Ok(answer.into_inner()),
                Ok(Err(status)) => match std::error::Error::source(&status) {
                    Some(cause) => Status::unavailable(rackem_proto::dial::describe(cause)),
                    None if status.code() == Code::Unavailable => status,
                    None => return Err(status),
                },
                Err(_) => Status::unavailable("the controller does not answer"),
            };
            let leader = last.metadata().get(LEADER_HEADER).and_then(|address| address.to_str().ok());
            if let Some(leader) = leader.filter(|leader| !tried.iter().any(|address| address == leader)) {
                untried.retain(|address| address != leader);
                untried.insert(0, leader.to_owned());
            }
        }
        Err(last)
    }

    /// Gives how long to wait before asking again.
    async fn renew(&self) -> anyhow::Result<Duration> {
        let answer = self.ask(|mut leader| async move { leader.renew(RenewRequest {}).await }).await;
        let answer = answer.map_err(|status| anyhow::anyhow!("{}", status.message()))?;
        if let Some(certificate) = answer.certificate {
            rackem_disk::replace(&self.folder.join("cert.pem"), Survive::PowerCut, certificate.as_bytes())?;
            tracing::info!("certificate renewed");
        }
        let members = Controllers { addresses: answer.endpoints };
        if members != self.members() {
            record::save(&self.folder.join(CONTROLLERS_FILE), Survive::PowerCut, &members)?;
        }
        Ok(Duration::from_millis(answer.ask_again_ms))
    }

    fn has_expired(&self) -> bool {
        let pem = read(&self.folder, "cert.pem").unwrap_or_default();
        let pem = x509_parser::pem::parse_x509_pem(&pem).ok();
        pem.is_some_and(|(_, pem)| pem.parse_x509().is_ok_and(|own| own.validity().time_to_expiration().is_none()))
    }

    /// Never returns.
    pub async fn keep_fresh(&self) {
        let (mut shown, mut retry) = (read(&self.folder, "cert.pem").unwrap_or_default(), RETRY);
        loop {
            let pause = match self.renew().await {
                Ok(pause) => {
                    retry = RETRY;
                    pause
                }
                Err(_) if self.has_expired() => {
                    tracing::error!("this host's certificate has expired; run `rackem enrol` with a new join token");
                    LONGEST_RETRY
                }
                Err(error) => {
                    // An election needs no word.
                    if retry > RETRY * 4 {
                        tracing::warn!("cannot renew the certificate: {error:#}");
                    }
                    let next = (retry * 2).min(LONGEST_RETRY);
                    std::mem::replace(&mut retry, next)
                }
            };
            // Jitter keeps thousands of hosts from asking in step.
            let _ = timeout(pause.mul_f64(rand::random_range(0.5..1.0)), self.follow_file(&mut shown)).await;
        }
    }

    /// Takes up whatever new certificate the folder gets. Never returns.
    async fn follow_file(&self, shown: &mut Vec<u8>) {
        loop {
            if let Some(now) = read(&self.folder, "cert.pem").ok().filter(|now| now != shown)
                && let Ok(dialer) = dialer(&self.folder)
            {
                *shown = now;
                self.dialer.send_replace(dialer);
            }
            sleep(RETRY).await;
        }
    }
}
