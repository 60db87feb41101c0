//! A TLS connection that lasts only for as long as its client's certificate is from a trusted CA.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::{CertificateDer, UnixTime};
use tokio_rustls::rustls::server::danger::ClientCertVerifier;
use tokio_rustls::server::TlsStream;
use tonic::transport::server::{Connected, TcpConnectInfo, TlsConnectInfo};

/// Whom a port lets in. A new one resumes no session of an earlier one.
#[derive(Clone)]
pub struct Gate {
    pub(super) acceptor: TlsAcceptor,
    pub(super) clients: Arc<dyn ClientCertVerifier>,
}

pub struct Connection {
    stream: TlsStream<TcpStream>,
    /// `None` once it has happened.
    distrust: Option<BoxFuture<'static, ()>>,
}

/// Returns once a later gate would refuse this chain. One that is empty is never refused.
async fn await_distrust(chain: Vec<CertificateDer<'static>>, mut gate: watch::Receiver<Gate>) {
    while let Some((own, links)) = chain.split_first()
        && gate.changed().await.is_ok()
    {
        let clients = gate.borrow_and_update().clients.clone();
        if clients.verify_client_cert(own, links, UnixTime::now()).is_err() {
            return;
        }
    }
    std::future::pending().await
}

impl Connection {
    pub async fn accept(socket: TcpStream, mut gate: watch::Receiver<Gate>) -> io::Result<Connection> {
        let acceptor = gate.borrow_and_update().acceptor.clone();
        let stream = acceptor.accept(socket).await?;
        let shown = stream.get_ref().1.peer_certificates().unwrap_or_default();
        let chain = Vec::from_iter(shown.iter().map(|certificate| certificate.clone().into_owned()));
        Ok(Connection { stream, distrust: Some(await_distrust(chain, gate).boxed()) })
    }
}

impl Connected for Connection {
    type ConnectInfo = TlsConnectInfo<TcpConnectInfo>;

    fn connect_info(&self) -> Self::ConnectInfo {
        self.stream.connect_info()
    }
}

impl AsyncRead for Connection {
    /// HTTP/2 is always reading, so an error here ends the connection and every call on it.
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.distrust.as_mut().is_none_or(|distrust| distrust.poll_unpin(cx).is_ready()) {
            self.distrust = None;
            return Poll::Ready(Err(io::Error::other("the client's certificate is no longer trusted")));
        }
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
