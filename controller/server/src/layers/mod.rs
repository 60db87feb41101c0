//! The layers around the API port's services, assembled in one place.

pub mod anonymous;
pub mod authenticate;
pub mod forward;
pub mod limit;
mod measure;
pub mod reserve;
mod shed;
mod tether;

use std::sync::Arc;

use axum::middleware::from_fn_with_state;
use axum::response::Response;
pub use forward::GivenUp;
pub use shed::Slots;
use tonic::Status;
use tonic::service::Routes;
use tower::ServiceBuilder;

use crate::controller::Controller;

const HEALTH: &str = "/grpc.health.v1.Health/";
const HOSTS: &str = "/rackem.node.v1.Hosts/";
const NODE_LINK: &str = "/rackem.node.v1.NodeLink/";
const SCHEDULER: &str = "/rackem.v1.Scheduler/";

/// Outermost first. Tokens are checked after forwarding, because a follower may not know a new one yet.
pub fn wrap(routes: Routes, controller: &Arc<Controller>, slots: Slots) -> Routes {
    let layers = ServiceBuilder::new()
        .layer(from_fn_with_state(controller.clone(), measure::layer))
        .layer(from_fn_with_state(slots, shed::layer))
        .layer(from_fn_with_state(controller.clone(), forward::layer))
        .layer(from_fn_with_state(controller.clone(), authenticate::layer))
        .layer(from_fn_with_state(controller.clone(), limit::layer));
    // Followers pass Topograph's API on to this port. It has its own answers for all that the layers do.
    routes.into_axum_router().layer(layers).merge(crate::discovery::routes(controller.clone())).into()
}

fn refuse(status: Status) -> Response {
    status.into_http()
}

/// Retryable, and says that another controller would do no better.
pub fn overloaded(message: impl Into<String>) -> Status {
    const RETRY_AFTER_MS: u64 = 100;
    let mut status = Status::unavailable(message);
    status.metadata_mut().insert(rackem_proto::RETRY_AFTER_HEADER, RETRY_AFTER_MS.into());
    status
}
