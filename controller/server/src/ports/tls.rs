//! The serving end of TLS, with a certificate and CAs that can be replaced while it serves.

use std::sync::{Arc, RwLock};
use std::time::Duration;

use anyhow::Context;
use futures_util::{Stream, StreamExt, stream};
use rackem_proto::dial::provider;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::danger::ClientCertVerifier;
use tokio_rustls::rustls::server::{ClientHello, ResolvesServerCert, WebPkiClientVerifier};
use tokio_rustls::rustls::sign::CertifiedKey;
use tokio_rustls::rustls::{NamedGroup, RootCertStore, ServerConfig};

use super::connection::{Connection, Gate};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
pub const ACCEPT_RETRY: Duration = Duration::from_millis(250);

/// What new connections are shown.
#[derive(Debug)]
pub struct Shown(RwLock<Arc<CertifiedKey>>);

fn read(certificate: &[u8], key: &[u8]) -> anyhow::Result<Arc<CertifiedKey>> {
    let chain = CertificateDer::pem_slice_iter(certificate).collect::<Result<_, _>>().context("the certificate")?;
    let key = PrivateKeyDer::from_pem_slice(key).context("the key")?;
    Ok(Arc::new(CertifiedKey::from_der(chain, key, &provider()).context("the certificate and its key")?))
}

impl ResolvesServerCert for Shown {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.0.read().ok().map(|shown| shown.clone())
    }
}

impl Shown {
    /// From PEM.
    pub fn new(certificate: &[u8], key: &[u8]) -> anyhow::Result<Arc<Shown>> {
        Ok(Arc::new(Shown(RwLock::new(read(certificate, key)?))))
    }

    pub fn replace(&self, certificate: &[u8], key: &[u8]) -> anyhow::Result<()> {
        *self.0.write().expect("a panic stops the process") = read(certificate, key)?;
        Ok(())
    }

    fn config(self: &Arc<Self>, clients: Arc<dyn ClientCertVerifier>) -> anyhow::Result<ServerConfig> {
        // rustls picks P-384 from any client that has it, and it costs many times what the others do.
        let mut provider = provider();
        provider.kx_groups.retain(|group| group.name() != NamedGroup::secp384r1);
        let builder = ServerConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions()?;
        Ok(builder.with_client_cert_verifier(clients).with_cert_resolver(self.clone()))
    }

    /// Asks for no certificate, so that browsers do not prompt for one.
    pub fn for_https(self: &Arc<Self>) -> anyhow::Result<TlsAcceptor> {
        Ok(Arc::new(self.config(WebPkiClientVerifier::no_client_auth())?).into())
    }

    /// Takes the certificates of the CAs in this PEM, and none at all if they are `optional`.
    pub fn for_grpc(self: &Arc<Self>, ca: &[u8], optional: bool) -> anyhow::Result<Gate> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(ca).flatten());
        let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider().into());
        let clients = if optional { clients.allow_unauthenticated() } else { clients }.build().context("the CA")?;
        let mut config = self.config(clients.clone())?;
        config.alpn_protocols.push(b"h2".into());
        Ok(Gate { acceptor: Arc::new(config).into(), clients })
    }
}

/// The connections whose handshakes succeed. Each is a task of its own, so that none waits for another.
pub fn incoming(listener: TcpListener, gate: watch::Receiver<Gate>) -> impl Stream<Item = std::io::Result<Connection>> {
    let sockets = stream::unfold(listener, async |listener| {
        loop {
            match listener.accept().await {
                Ok((socket, _)) => return Some((socket, listener)),
                Err(_) => tokio::time::sleep(ACCEPT_RETRY).await,
            }
        }
    });
    let handshakes = sockets.map(move |socket| {
        let _ = socket.set_nodelay(true);
        tokio::spawn(tokio::time::timeout(HANDSHAKE_TIMEOUT, Connection::accept(socket, gate.clone())))
    });
    // The limit on open files bounds them.
    handshakes.buffer_unordered(usize::MAX).filter_map(async |done| done.ok()?.ok()?.ok().map(Ok))
}
