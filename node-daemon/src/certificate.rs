//! A node's or a login host's certificate: showing it to the leader, renewing it, and following the CA's rotations.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use rackem_disk::{Survive, record};
use rackem_proto::LEADER_HEADER;
use rackem_proto::dial::{Dialer, bare};
use rackem_proto::node::hosts_client::HostsClient;
use rackem_proto::node::{Controllers, ReissueRequest, RenewRequest};
use sha2::{Digest, Sha256};
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};
use tonic::transport::Channel;
use tonic::{Code, Response, Status};

/// The controllers, as a leader last gave them. They outlast those that the settings name.
pub const CONTROLLERS_FILE: &str = "controllers";
const CALL_TIMEOUT: Duration = Duration::from_secs(5);
/// How soon a certificate that `rackem enrol` has replaced is noticed, and the first pause after a failure.
const RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(60);
/// The longest pause after a leader has been too busy. No doubt cuts it short.
const BUSY_PAUSE: Duration = Duration::from_secs(10);

/// What `ca.pem` and `cert.pem` hold.
type Files = [Vec<u8>; 2];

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
        let dialer = self.dialer.borrow().clone();
        self.ask_with(&dialer, call).await
    }

    async fn ask_with<T, F>(&self, dialer: &Dialer, call: impl Fn(HostsClient<Channel>) -> F) -> Result<T, Status>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let mut untried = self.addresses();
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

    /// Takes up the cluster's present CA, and a certificate from it. The controllers are recognised by the CA that the
    /// folder has, which vouches for its successors.
    async fn reissue(&self) -> anyhow::Result<()> {
        let (ca, request) = (self.ca()?, &ReissueRequest { certificate: read(&self.folder, "cert.pem")? });
        let anonymous = Dialer::new(&ca);
        let asked = self.ask_with(&anonymous, |mut leader| async move { leader.reissue(request.clone()).await });
        let answer = match asked.await {
            Ok(answer) => answer,
            Err(status) if status.code() == Code::Unavailable => anyhow::bail!("{}", status.message()),
            Err(status) if matches!(status.code(), Code::ResourceExhausted | Code::DeadlineExceeded) => {
                sleep(rand::random_range(RETRY..BUSY_PAUSE)).await;
                anyhow::bail!("{}", status.message())
            }
            // A renewal may still work, as with a controller of an earlier release.
            Err(status) => {
                tracing::warn!("no certificate from the present CA: {}", status.message());
                sleep(RETRY * 5).await;
                return Ok(());
            }
        };
        // In this order, since the leader takes the new CA in the folder to mean that the certificate is there too.
        if let Some(certificate) = answer.certificate {
            rackem_disk::replace(&self.folder.join("cert.pem"), Survive::PowerCut, certificate.as_bytes())?;
        }
        if answer.ca.as_bytes() != ca {
            rackem_disk::replace(&self.folder.join("ca.pem"), Survive::PowerCut, answer.ca.as_bytes())?;
            tracing::info!("the cluster's CA has been replaced");
        }
        Ok(())
    }

    /// Gives how long to wait before asking again.
    async fn renew(&self) -> anyhow::Result<Duration> {
        let request = &RenewRequest { ca_sha256: Sha256::digest(self.ca()?).to_vec() };
        let answer = self.ask(|mut leader| async move { leader.renew(request.clone()).await }).await;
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

    /// Never returns. `doubts` is told when the certificate may be from an earlier CA.
    pub async fn keep_fresh(&self, doubts: &Notify) {
        let (mut shown, mut retry, mut is_in_doubt) = (self.files(), RETRY, false);
        loop {
            let round = async {
                if is_in_doubt {
                    self.reissue().await?;
                    is_in_doubt = false;
                    self.take_up(&mut shown);
                }
                self.renew().await
            };
            let outcome = round.await;
            let pause = match outcome {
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
            let pause = pause.mul_f64(rand::random_range(0.5..1.0));
            tokio::select! {
                _ = timeout(pause, self.follow_files(&mut shown)) => {}
                () = doubts.notified(), if !self.has_expired() => is_in_doubt = true,
            }
        }
    }

    fn files(&self) -> Files {
        ["ca.pem", "cert.pem"].map(|name| read(&self.folder, name).unwrap_or_default())
    }

    /// Dials with the folder's certificate and CA from now on, if they are not those that are `shown`.
    fn take_up(&self, shown: &mut Files) {
        let now = self.files();
        if now != *shown
            && let Ok(dialer) = dialer(&self.folder)
        {
            *shown = now;
            self.dialer.send_replace(dialer);
        }
    }

    /// Never returns.
    async fn follow_files(&self, shown: &mut Files) {
        loop {
            self.take_up(shown);
            sleep(RETRY).await;
        }
    }
}
