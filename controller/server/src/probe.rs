//! Health, for gRPC probes and at `/healthz`. A controller is healthy while it knows of a leader,
//! unless it is stopping or its disk has stalled.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use axum::Router;
use axum::routing::get;
use http::StatusCode;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use crate::controller::Controller;
use crate::leader::Leadership;
use crate::pki::Credentials;

const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// A follower goes on naming a dead leader until another is elected, so it also has to hear from it.
const LEADER_SILENCE: Duration = Duration::from_secs(2);

/// Why the controller is not healthy, if it is not.
fn ailment(controller: &Controller) -> Option<&'static str> {
    match *controller.leadership.borrow() {
        _ if controller.stopping.is_cancelled() => Some("stopping\n"),
        _ if controller.has_stalled() => Some("the disk has stalled\n"),
        Leadership::Here(_) => None,
        Leadership::Elsewhere(_) if controller.leader_heard.borrow().elapsed() < LEADER_SILENCE => None,
        Leadership::Elsewhere(_) | Leadership::Unknown => Some("no leader\n"),
    }
}

pub async fn report_grpc_health(controller: Arc<Controller>, reporter: HealthReporter) {
    let (mut leadership, mut reported) = (controller.leadership.subscribe(), None);
    loop {
        let status = if ailment(&controller).is_none() { ServingStatus::Serving } else { ServingStatus::NotServing };
        if reported.replace(status) != Some(status) {
            for service in ["", rackem_proto::api::scheduler_server::SERVICE_NAME] {
                reporter.set_service_status(service, status).await;
            }
        }
        let _ = tokio::time::timeout(CHECK_INTERVAL, leadership.changed()).await;
    }
}

pub async fn serve_https(
    controller: Arc<Controller>,
    listener: TcpListener,
    credentials: &Credentials,
) -> anyhow::Result<()> {
    let chain =
        CertificateDer::pem_slice_iter(&credentials.certificate).collect::<Result<_, _>>().context("cert.pem")?;
    let key = PrivateKeyDer::from_pem_slice(&credentials.key).context("key.pem")?;
    #[allow(deprecated, reason = "tonic uses ring too, and the alternative needs more than a C compiler to build")]
    let provider = Arc::new(tokio_rustls::rustls::crypto::ring::default_provider());
    let tls = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let tls = TlsAcceptor::from(Arc::new(tls.with_no_client_auth().with_single_cert(chain, key)?));
    let health = move || {
        let answer = ailment(&controller).map(|why| (StatusCode::SERVICE_UNAVAILABLE, why));
        std::future::ready(answer.unwrap_or((StatusCode::OK, "ok\n")))
    };
    let routes = TowerToHyperService::new(Router::new().route("/healthz", get(health)));
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(CHECK_INTERVAL).await;
            continue;
        };
        let (tls, routes) = (tls.clone(), routes.clone());
        tokio::spawn(tokio::time::timeout(CONNECTION_TIMEOUT, async move {
            let stream = TokioIo::new(tls.accept(socket).await.ok()?);
            hyper::server::conn::http1::Builder::new().keep_alive(false).serve_connection(stream, routes).await.ok()
        }));
    }
}
