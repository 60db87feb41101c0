//! Health, for gRPC probes and at `/healthz`. A controller is healthy while it knows of a leader,
//! unless it is stopping or its disk has stalled.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::routing::any;
use http::StatusCode;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use crate::controller::Controller;
use crate::leader::Leadership;

const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// A follower goes on naming a dead leader until another is elected, so it also has to hear from it.
const LEADER_SILENCE: Duration = Duration::from_secs(2);

/// Why the controller is not healthy, if it is not.
fn ailment(controller: &Controller) -> Option<&'static str> {
    match has_leader(controller) {
        _ if controller.stopping.is_cancelled() => Some("stopping\n"),
        _ if controller.has_stalled() => Some("the disk has stalled\n"),
        true => None,
        false => Some("no leader\n"),
    }
}

pub fn has_leader(controller: &Controller) -> bool {
    match *controller.leadership.borrow() {
        Leadership::Here(_) => true,
        Leadership::Elsewhere(_) => controller.leader_heard.borrow().elapsed() < LEADER_SILENCE,
        Leadership::Unknown => false,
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

pub fn routes(controller: Arc<Controller>) -> Router {
    let health = move || {
        let answer = ailment(&controller).map(|why| (StatusCode::SERVICE_UNAVAILABLE, why));
        std::future::ready(answer.unwrap_or((StatusCode::OK, "OK\n")))
    };
    Router::new().route("/healthz", any(health))
}
