//! The routes through which the page signs in with OpenID Connect. They need no token.
//!
//! They set no cookie and make no redirect. What they answer goes only to the page that asked, so another site can
//! neither read it nor sign anyone in.

use std::sync::Arc;

use axum::body::{Body, to_bytes};
use axum::extract::State;
use axum::middleware::map_response;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Router};
use http::header::CONTENT_TYPE;
use rackem_proto::api as pb;
use rackem_proto::api::begin_oidc_login_response::Flow;
use rackem_proto::api::finish_oidc_login_request::Grant;
use rackem_proto::api::scheduler_client::SchedulerClient;
use rackem_proto::api::scheduler_server::SchedulerServer;
use rackem_setup::oidc::is_protected;
use rackem_state::Digest;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tonic::service::Routes;
use tonic::{Request, Status};

use super::call::refusal;
use super::{HEADERS, with_headers};
use crate::api::Api;
use crate::controller::Controller;
use crate::layers;
use crate::oidc::Provider;
use crate::ports::https::ClientAddress;

/// The first takes GET, and the others POST.
pub const PATHS: [&str; 3] = ["/web/oidc/provider", "/web/oidc/begin", "/web/oidc/finish"];
const BODY_BYTES: usize = 16 << 10;

#[derive(Deserialize)]
struct Begin {
    redirect_uri: String,
}

#[derive(Deserialize)]
struct Finish {
    code: String,
    code_verifier: String,
    redirect_uri: String,
}

pub(crate) fn routes(controller: &Arc<Controller>, slots: layers::Slots) -> Router {
    let api = layers::wrap(Routes::new(SchedulerServer::new(Api(controller.clone()))), controller, slots);
    let provider = json!({"name": controller.oidc.as_ref().map(Provider::name)});
    let handlers: [_; PATHS.len()] = [
        get(move || async move { answer(Ok(provider)) }),
        post(|State(api): State<Routes>, Extension(client): Extension<ClientAddress>, body: Body| async move {
            answer(begin(api, client, body).await)
        }),
        post(|State(api): State<Routes>, Extension(client): Extension<ClientAddress>, body: Body| async move {
            answer(finish(api, client, body).await)
        }),
    ];
    let routes = PATHS.into_iter().zip(handlers).fold(Router::new(), |all, (path, handler)| all.route(path, handler));
    routes.route_layer(map_response(async |response| with_headers(response, &HEADERS))).with_state(api)
}

fn answer(result: Result<Value, Status>) -> Response {
    result.map_or_else(refusal, |found| ([(CONTENT_TYPE, "application/json")], found.to_string()).into_response())
}

async fn read<T: DeserializeOwned>(body: Body) -> Result<T, Status> {
    let body = to_bytes(body, BODY_BYTES).await;
    let body = body.map_err(|_| Status::out_of_range("a login's request can be at most 16 KiB"))?;
    serde_json::from_slice(&body).map_err(|error| Status::invalid_argument(error.to_string()))
}

/// The limits on logins go by the browser's address.
fn request_from<T>(client: ClientAddress, message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.extensions_mut().insert(client);
    request
}

async fn begin(api: Routes, client: ClientAddress, body: Body) -> Result<Value, Status> {
    let Begin { redirect_uri } = read(body).await?;
    if !is_protected(&redirect_uri) {
        return Err(Status::invalid_argument("redirect_uri: it is not an https URL"));
    }
    let request = request_from(client, pb::BeginOidcLoginRequest { redirect_uri });
    let begun = SchedulerClient::new(api).begin_oidc_login(request).await?;
    let Some(Flow::Code(flow)) = begun.into_inner().flow else {
        return Err(Status::internal("the leader began no code flow"));
    };
    Ok(json!({"url": flow.url, "state": flow.state, "code_verifier": flow.code_verifier}))
}

/// The page gets a session's pass. The token behind it is forgotten here.
async fn finish(api: Routes, client: ClientAddress, body: Body) -> Result<Value, Status> {
    let Finish { code, code_verifier, redirect_uri } = read(body).await?;
    let token = hex::encode(rand::random::<[u8; 24]>());
    let sha256 = Digest::of(token.as_bytes()).0.to_vec();
    let grant = Some(Grant::Code(pb::OidcCode { code, code_verifier, redirect_uri }));
    let mut api = SchedulerClient::new(api);
    api.finish_oidc_login(request_from(client, pb::FinishOidcLoginRequest { sha256, grant })).await?;

    let mut request = Request::new(pb::GetWebPassRequest { session: true });
    request.metadata_mut().insert("authorization", format!("Bearer {token}").parse().expect("it is ASCII"));
    let pass = api.get_web_pass(request).await?.into_inner();
    Ok(json!({"secret": pass.secret}))
}
