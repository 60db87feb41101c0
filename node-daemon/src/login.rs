//! A login host's socket, which gets a token for whichever Unix user connects, and the call to it.
//!
//! The user makes the secret. Only its hash passes through the daemon.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use nix::unistd::User;
use rackem_disk::lock::FolderLock;
use rackem_proto::node::{LoginRequest, LoginResponse, VouchRequest};
use serde::Deserialize;
use sha2::{Digest, Sha256};
use tokio::io::AsyncReadExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use tonic::Code;

use crate::certificate::Certificate;
use rackem_supervisor::frames;

pub const FILE: &str = "login.toml";
/// So that one user cannot use up the daemon's descriptors.
const CALLS_PER_USER: usize = 8;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// How long the daemon looks for a leader.
const PATIENCE: Duration = Duration::from_secs(20);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    endpoints: Vec<String>,
}

/// Serves `socket` for the login host that was enrolled in `folder`, until it is signalled.
pub async fn serve(folder: &Path, socket: &Path) -> anyhow::Result<()> {
    let file = folder.join(FILE);
    let is_missing = matches!(file.try_exists(), Ok(false));
    ensure!(!is_missing, "{} is not a login host's folder; `rackem enrol` makes those", folder.display());
    let Settings { endpoints } = rackem_disk::read_settings(&file, &[])?;
    ensure!(!endpoints.is_empty(), "{}: `endpoints` must list the controllers", file.display());
    let (certificate, _lock) = (Arc::new(Certificate::load(folder, &endpoints)?), FolderLock::take(folder)?);
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let listener = listen(socket).with_context(|| format!("cannot listen on {}", socket.display()))?;
    tracing::info!(socket = %socket.display(), "login daemon started");
    let doubts = Notify::new();
    tokio::select! {
        () = certificate.keep_fresh(&doubts) => {}
        () = crate::unix_groups::answer_questions(&certificate, &doubts) => {}
        () = accept(listener, &certificate) => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    let _ = fs::remove_file(socket);
    Ok(())
}

fn listen(socket: &Path) -> anyhow::Result<UnixListener> {
    if let Some(parent) = socket.parent().filter(|parent| !parent.as_os_str().is_empty() && !parent.exists()) {
        fs::create_dir_all(parent)?;
        fs::set_permissions(parent, Permissions::from_mode(0o755))?;
    }
    if socket.symlink_metadata().is_ok_and(|old| old.file_type().is_socket()) {
        ensure!(std::os::unix::net::UnixStream::connect(socket).is_err(), "another process listens there");
        fs::remove_file(socket)?;
    }
    let listener = UnixListener::bind(socket)?;
    fs::set_permissions(socket, Permissions::from_mode(0o666))?;
    Ok(listener)
}

async fn accept(listener: UnixListener, certificate: &Arc<Certificate>) {
    // Each call holds a copy of its user's entry.
    let mut callers = BTreeMap::<u32, Arc<()>>::new();
    loop {
        let Ok((mut stream, _)) = listener.accept().await else {
            sleep(Duration::from_millis(250)).await;
            continue;
        };
        let Ok(uid) = stream.peer_cred().map(|peer| peer.uid()) else { continue };
        callers.retain(|_, calls| Arc::strong_count(calls) > 1);
        let (call, certificate) = (callers.entry(uid).or_default().clone(), certificate.clone());
        if Arc::strong_count(&call) > CALLS_PER_USER + 1 {
            continue;
        }
        tokio::spawn(async move {
            let answer = vouch(&certificate, uid, &mut stream).await.unwrap_or_else(|error| {
                tracing::warn!(uid, "no login: {error:#}");
                LoginResponse { refusal: Some(format!("{error:#}")), ..Default::default() }
            });
            let _ = timeout(REQUEST_TIMEOUT, frames::send(&mut stream, &answer)).await;
            drop(call);
        });
    }
}

async fn vouch(certificate: &Certificate, uid: u32, stream: &mut UnixStream) -> anyhow::Result<LoginResponse> {
    let request = timeout(REQUEST_TIMEOUT, frames::receive(&mut stream.take(1_024))).await.ok().flatten();
    let LoginRequest { sha256 } = request.context("this is not a request from `rackem login`")?;
    let user = tokio::task::spawn_blocking(move || User::from_uid(uid.into())).await?;
    let user =
        user.context("cannot look up the user")?.with_context(|| format!("uid {uid} has no name on this host"))?;
    let (request, start) = (VouchRequest { user: user.name, sha256 }, Instant::now());
    let request = &request;
    let members = loop {
        match certificate.ask(|mut leader| async move { leader.vouch(request.clone()).await }).await {
            Ok(answer) => break answer.endpoints,
            Err(status) if status.code() == Code::Unavailable && start.elapsed() < PATIENCE => {
                sleep(Duration::from_millis(250)).await;
            }
            Err(status) => bail!("{}", status.message()),
        }
    };
    tracing::info!(user = request.user, "login");
    let mut endpoints = certificate.addresses();
    endpoints.retain(|address| !members.contains(address));
    Ok(LoginResponse { refusal: None, endpoints: [members, endpoints].concat(), ca: certificate.ca()? })
}

/// Makes `secret` a token of this process's user. Gives the controllers, and the CA's certificate.
pub async fn log_in(socket: &Path, secret: &str) -> anyhow::Result<(Vec<String>, Vec<u8>)> {
    let mut stream = UnixStream::connect(socket).await.map_err(|error| {
        anyhow!(
            "no login daemon answers at {} ({error}); use a login host, or ask an operator for a token, or for the \
             ~/.config/rackem/endpoints.toml with which --oidc logs in",
            socket.display()
        )
    })?;
    let call = async {
        frames::send(&mut stream, &LoginRequest { sha256: Sha256::digest(secret).to_vec() }).await.ok()?;
        frames::receive::<LoginResponse>(&mut stream).await
    };
    let answer =
        timeout(PATIENCE * 3, call).await.ok().flatten().context("the login daemon gave no answer; try again")?;
    answer.refusal.map_or(Ok((answer.endpoints, answer.ca)), |refusal| Err(anyhow!(refusal)))
}
