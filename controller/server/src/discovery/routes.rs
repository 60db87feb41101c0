//! Topograph's API on a controller. The leader answers; the others pass calls to its API port.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::response::Response;
use axum::routing::any;
use http::header::{AUTHORIZATION, CONTENT_LENGTH};
use http::{StatusCode, Version};
use rackem_discovery::service::{Access, METRICS, PATHS, refusal, token};
use rackem_discovery::{Error, Result};
use rackem_state::{Caller, Role};
use tonic::{Code, Status};

use crate::controller::{Controller, QUORUM_PATIENCE};
use crate::layers::limit::{OpenCall, Payer};
use crate::layers::{authenticate, forward};
use crate::leader::Leadership;
use rackem_store::journal::Deed;

const GENERATE: &str = "/v1/generate";

pub fn routes(controller: Arc<Controller>) -> Router {
    let answer =
        async |State(controller): State<Arc<Controller>>, call| route(&controller, call).await.unwrap_or_else(refusal);
    // Each controller has its own metrics.
    let paths = PATHS.into_iter().filter(|path| *path != METRICS);
    paths.fold(Router::new(), |routes, path| routes.route(path, any(answer))).with_state(controller)
}

fn from_grpc(status: Status) -> Error {
    let code = match status.code() {
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    };
    Error::new(code, status.message())
}

/// Lets a person in, within their limits. A `local` call is one that a follower answers itself.
pub async fn admit(controller: &Controller, token: Result<String>, local: bool) -> Result<(Caller, Option<OpenCall>)> {
    let caller = authenticate::caller(controller, &token?, local).await.map_err(from_grpc)?;
    if caller.role == Role::Joiner {
        return Err(Error::forbidden(authenticate::JOINER));
    }
    let open = controller.limiter.admit(&controller.state(), &caller, Payer::Person, "").map_err(from_grpc)?;
    Ok((caller, open))
}

async fn route(controller: &Controller, mut call: Request) -> Result<Response> {
    let (mut leadership, token) = (controller.leadership.subscribe(), token(call.headers()));
    if token.is_ok() {
        let _ =
            tokio::time::timeout(QUORUM_PATIENCE, leadership.wait_for(|now| !matches!(now, Leadership::Unknown))).await;
    }
    let now = leadership.borrow_and_update().clone();
    match now {
        Leadership::Here(office) => {
            let admitted = admit(controller, token, false).await;
            let access = match &admitted {
                Ok((caller, _)) => Ok(if caller.is_operator() { Access::Generate } else { Access::Read }),
                Err(error) => Err(error.clone()),
            };
            let is_generate = call.uri().path() == GENERATE;
            let answer = async move { office.discovery.answer(call, access).await };
            let response = controller.discovery.threads.spawn(answer).await.map_err(Error::internal)?;
            if is_generate && response.status() == StatusCode::ACCEPTED {
                // A request may hold credentials, so none of it is recorded.
                let (caller, _open) = admitted?;
                controller.note(&caller, None, Deed::GenerateTopology.note("topology", "")).await.map_err(from_grpc)?;
            }
            Ok(response)
        }
        Leadership::Elsewhere(address) if token.is_ok() && forward::may_relay(&call) => {
            // HTTP/2 refuses some of HTTP/1's headers.
            let headers = std::mem::take(call.headers_mut());
            let kept =
                headers.iter().filter(|(name, _)| [AUTHORIZATION, CONTENT_LENGTH, forward::FORWARDED].contains(name));
            call.headers_mut().extend(kept.map(|(name, value)| (name.clone(), value.clone())));
            let version = std::mem::replace(call.version_mut(), Version::HTTP_2);
            let mut response = forward::relay(controller, &address, call, &mut leadership).await.map_err(from_grpc)?;
            *response.version_mut() = version;
            Ok(response)
        }
        _ => Err(token.err().unwrap_or_else(|| from_grpc(Status::unavailable("the controllers have no leader")))),
    }
}
