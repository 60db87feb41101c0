//! `rackem topology serve`: discovery and Topograph's API with no controller.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use axum::Router;
use axum::extract::Request;
use axum::routing::any;
use http::StatusCode;
use rackem_discovery::Error;
use rackem_discovery::service::{Access, Service, token};
use rackem_disk::Survive;
use rackem_state::Digest;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use crate::ports::https;
use crate::ports::tls::Shown;
use rackem_setup::pki::Authority;

const SHORTEST_TOKEN: usize = 16;

pub struct Options {
    /// Holds the tokens and the certificate authority. Those that are missing are made.
    pub folder: PathBuf,
    pub listen: SocketAddr,
    /// PEM files of a certificate and its key, in place of one from the folder's authority.
    pub identity: Option<(PathBuf, PathBuf)>,
    /// What clients call this machine.
    pub hosts: Vec<String>,
    /// In place of the folder's `token` and `read-token`.
    pub token_file: Option<PathBuf>,
    pub read_token_file: Option<PathBuf>,
}

/// A service that is listening, and does not answer yet.
pub struct Listening {
    listener: TcpListener,
    tls: TlsAcceptor,
    tokens: [(Digest, Access); 2],
}

fn read(path: &Path) -> anyhow::Result<Vec<u8>> {
    rackem_disk::read_limited(path, 1 << 20)
}

impl Options {
    fn token(&self, given: Option<&PathBuf>, name: &str) -> anyhow::Result<Digest> {
        let path = given.cloned().unwrap_or_else(|| self.folder.join(name));
        if given.is_none() && !path.exists() {
            let token = format!("rackem_{}\n", hex::encode(rand::random::<[u8; 24]>()));
            rackem_disk::replace(&path, Survive::PowerCut, token.as_bytes())?;
        }
        let text = rackem_text::decode(&read(&path)?).with_context(|| path.display().to_string())?;
        let token = text.trim();
        let is_good = token.len() >= SHORTEST_TOKEN && token.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(is_good, "{} must hold one token of at least {SHORTEST_TOKEN} plain characters", path.display());
        Ok(Digest::of(token.as_bytes()))
    }

    fn tls(&self) -> anyhow::Result<TlsAcceptor> {
        if let Some((certificate, key)) = &self.identity {
            let files = || format!("{} and {}", certificate.display(), key.display());
            return Shown::new(&read(certificate)?, &read(key)?).with_context(files)?.for_https();
        }
        if !self.folder.join("ca.pem").exists() {
            Authority::create("topology")?.save(&self.folder)?;
        }
        let system = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let own = ["localhost".into(), "127.0.0.1".into(), "::1".into(), self.listen.ip().to_string(), system];
        let hosts = self.hosts.iter().cloned().chain(own).collect();
        let credentials = Authority::load(&self.folder)?.service(hosts).context("--host")?;
        Shown::new(&credentials.certificate, &credentials.key)?.for_https()
    }

    pub async fn listen(&self) -> anyhow::Result<Listening> {
        let tokens = [
            (self.token(self.token_file.as_ref(), "token")?, Access::Generate),
            (self.token(self.read_token_file.as_ref(), "read-token")?, Access::Read),
        ];
        let tls = self.tls()?;
        let listener =
            TcpListener::bind(self.listen).await.with_context(|| format!("cannot listen on {}", self.listen))?;
        Ok(Listening { listener, tls, tokens })
    }
}

impl Listening {
    pub fn address(&self) -> std::io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// Never returns.
    pub async fn serve(self, service: Arc<Service>) {
        let Listening { listener, tls, tokens } = self;
        let access = move |token: String| {
            let known = tokens.into_iter().find(|(hash, _)| *hash == Digest::of(token.as_bytes()));
            let invalid = || Error::new(StatusCode::UNAUTHORIZED, "the token is not valid for this service");
            known.map(|(_, access)| access).ok_or_else(invalid)
        };
        service.start();
        let answer = move |call: Request| async move {
            let access = token(call.headers()).and_then(access);
            service.answer(call, access).await
        };
        https::serve(listener, tls, Router::new().route("/healthz", any(async || "OK\n")).fallback(answer)).await;
    }
}
