//! Serves HTTP routes over TLS, with bounds on connections and their time.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

const CONNECTIONS: usize = 512;
/// For the handshake, and again for the headers.
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(120);
const ACCEPT_RETRY: Duration = Duration::from_millis(250);

/// From PEM.
pub fn acceptor(certificate: &[u8], key: &[u8]) -> anyhow::Result<TlsAcceptor> {
    let chain = CertificateDer::pem_slice_iter(certificate).collect::<Result<_, _>>().context("the certificate")?;
    let key = PrivateKeyDer::from_pem_slice(key).context("the key")?;
    #[allow(deprecated, reason = "tonic uses ring too, and the alternative needs more than a C compiler to build")]
    let provider = Arc::new(tokio_rustls::rustls::crypto::ring::default_provider());
    let tls = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let tls = tls.with_no_client_auth().with_single_cert(chain, key).context("the certificate and its key")?;
    Ok(TlsAcceptor::from(Arc::new(tls)))
}

/// Never returns.
pub async fn serve(listener: TcpListener, tls: TlsAcceptor, routes: Router) {
    let (routes, slots) = (TowerToHyperService::new(routes), Arc::new(Semaphore::new(CONNECTIONS)));
    loop {
        let slot = slots.clone().acquire_owned().await;
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY).await;
            continue;
        };
        let (tls, routes) = (tls.clone(), routes.clone());
        tokio::spawn(timeout(CONNECTION_TIMEOUT, async move {
            let _slot = slot;
            let stream = TokioIo::new(timeout(GREETING_TIMEOUT, tls.accept(socket)).await.ok()?.ok()?);
            let mut server = http1::Builder::new();
            server.keep_alive(false).timer(TokioTimer::new()).header_read_timeout(GREETING_TIMEOUT);
            server.serve_connection(stream, routes).await.ok()
        }));
    }
}
