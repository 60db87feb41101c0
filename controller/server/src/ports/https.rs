//! Serves HTTP routes over TLS, with bounds on connections and their time.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::{Extension, Router};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tower::Layer;

use crate::ports::tls::ACCEPT_RETRY;

const CONNECTIONS: usize = 512;
/// For the handshake, and again for the headers.
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(120);

/// An extension of every request.
#[derive(Clone, Copy)]
pub struct ClientAddress(pub IpAddr);

/// Never returns.
pub async fn serve(listener: TcpListener, tls: TlsAcceptor, routes: Router) {
    let slots = Arc::new(Semaphore::new(CONNECTIONS));
    loop {
        let slot = slots.clone().acquire_owned().await;
        let Ok((socket, client)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY).await;
            continue;
        };
        let routes = Extension(ClientAddress(client.ip())).layer(routes.clone());
        let (tls, routes) = (tls.clone(), TowerToHyperService::new(routes));
        tokio::spawn(timeout(CONNECTION_TIMEOUT, async move {
            let _slot = slot;
            let stream = TokioIo::new(timeout(GREETING_TIMEOUT, tls.accept(socket)).await.ok()?.ok()?);
            let mut server = http1::Builder::new();
            server.keep_alive(false).timer(TokioTimer::new()).header_read_timeout(GREETING_TIMEOUT);
            server.serve_connection(stream, routes).await.ok()
        }));
    }
}
