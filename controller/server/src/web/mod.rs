//! The web page: its files, which are public and hold no data, the JSON that it reads, and its actions.
//!
//! The JSON is made from calls to the client API, in process and through the same layers as the API port's. So
//! tokens, roles, limits and the way to the leader have no second implementation here.

mod actions;
mod call;
mod cluster;
mod events;
mod files;
mod forgery;
mod gang;
mod jobs;
mod node;
pub mod oidc;
mod output;
mod racks;
mod usage;

use std::sync::Arc;

use axum::Router;
use axum::middleware::map_response;
use axum::response::Response;
use axum::routing::get;
use http::HeaderValue;
use rackem_proto::api::scheduler_server::SchedulerServer;
use tonic::service::Routes;

use self::call::{action, route};
use crate::api::Api;
use crate::controller::Controller;
use crate::layers;

/// The first two need no token. The actions, from `control-job` on, take POST, and the others GET.
pub const PATHS: [&str; 19] = [
    "/",
    "/web/files/{name}",
    "/web/v1/session",
    "/web/v1/racks",
    "/web/v1/queue",
    "/web/v1/job",
    "/web/v1/output",
    "/web/v1/budgets",
    "/web/v1/controllers",
    "/web/v1/caller",
    "/web/v1/node",
    "/web/v1/events",
    "/web/v1/reservations",
    "/web/v1/history",
    "/web/v1/matches",
    "/web/v1/control-job",
    "/web/v1/control-nodes",
    "/web/v1/set-share",
    "/web/v1/sign-out",
];

/// No text can become markup or script, and nothing is loaded from elsewhere. The page must be able to
/// call the other controllers, whose addresses are not for callers with no token to see.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src https:; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

const HEADERS: [(&str, &str); 5] = [
    ("content-security-policy", POLICY),
    ("x-frame-options", "DENY"),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "no-referrer"),
    ("cache-control", "no-store"),
];

pub(crate) fn routes(controller: &Arc<Controller>, slots: layers::Slots) -> Router {
    let api = layers::wrap(Routes::new(SchedulerServer::new(Api(controller.clone()))), controller, slots);
    let handlers: [_; PATHS.len()] = [
        get(files::index),
        get(files::named),
        route(cluster::session),
        route(racks::racks),
        route(jobs::queue),
        route(jobs::job),
        route(output::tail),
        route(cluster::budgets),
        route(cluster::controllers),
        route(cluster::caller),
        route(node::node),
        route(events::events),
        route(cluster::reservations),
        route(jobs::history),
        route(output::matches),
        action(controller, actions::control_job),
        action(controller, actions::control_nodes),
        action(controller, actions::set_share),
        action(controller, actions::sign_out),
    ];
    let routes = PATHS.into_iter().zip(handlers).fold(Router::new(), |all, (path, handler)| all.route(path, handler));
    routes.route_layer(map_response(async |response| with_headers(response, &HEADERS))).with_state(api)
}

fn with_headers(mut response: Response, headers: &[(&'static str, &'static str)]) -> Response {
    for (name, value) in headers {
        response.headers_mut().insert(*name, HeaderValue::from_static(value));
    }
    response
}

/// `running` from `JOB_STATE_RUNNING`.
fn word(constant: &str, prefix: &str) -> String {
    constant.trim_start_matches(prefix).to_lowercase()
}

/// RFC 3339.
fn time(time: Option<prost_types::Timestamp>) -> Option<String> {
    time.map(|time| time.to_string())
}
