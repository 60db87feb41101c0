//! Says who is calling: a node by its certificate, anyone else by a token. Only health probes are open.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use rackem_state::{AttemptId, Caller, Digest, Role};
use tonic::Status;

use super::{HEALTH, NODE_LINK, refuse};
use crate::attempt_tokens::{self, Scope};
use crate::controller::Controller;
use crate::leader::Leadership;
use crate::pki::{self, Holder};

pub const JOINER: &str = "a join token is good only for `rackem cluster add`";

pub const OF_A_JOB: &str = "a job's own token is good only for that job; for more, the job needs your client file, in RACKEM_CONFIG or ~/.config/rackem";

pub async fn layer(State(controller): State<Arc<Controller>>, mut request: Request, next: Next) -> Response {
    if request.uri().path().starts_with(NODE_LINK) {
        let Some(Holder::Node(node)) = pki::holder(request.extensions()) else {
            return refuse(Status::unauthenticated("a node's certificate is needed"));
        };
        request.extensions_mut().insert(node);
    } else if let Some(id) = token(request.headers()).ok().and_then(|token| controller.attempt_tokens.verify(token)) {
        let call = request.uri().path().strip_prefix(super::SCHEDULER);
        if !call.is_some_and(|call| attempt_tokens::CALLS.contains(&call)) {
            return refuse(Status::permission_denied(OF_A_JOB));
        }
        match attempt_holder(&controller, id).await {
            Ok(caller) => request.extensions_mut().insert(caller),
            Err(status) => return refuse(status),
        };
        request.extensions_mut().insert(Scope(id));
    } else if !request.uri().path().starts_with(HEALTH) {
        let local = !request.uri().path().starts_with(super::SCHEDULER);
        let (headers, controller) = (request.headers(), &controller);
        match async move { caller(controller, token(headers)?, local).await }.await {
            Ok(caller) if caller.role == Role::Joiner && !request.uri().path().ends_with("/AddController") => {
                return refuse(Status::permission_denied(JOINER));
            }
            Ok(caller) => request.extensions_mut().insert(caller),
            Err(status) => return refuse(status),
        };
    }
    next.run(request).await
}

async fn attempt_holder(controller: &Controller, id: AttemptId) -> Result<Caller, Status> {
    if let Some(caller) = attempt_tokens::holder(&controller.state(), id) {
        return Ok(caller);
    }
    let state = controller.confirmed().await?;
    // After a restore, an attempt is unknown until its nodes have reported it.
    attempt_tokens::holder(&state, id).ok_or_else(|| {
        match state.nodes().any(|node| node.unreported && node.liveness != rackem_state::Liveness::Down) {
            true => Status::unavailable("not every node has reported since the restore"),
            false => Status::unauthenticated(format!("{id} has ended, and its token with it")),
        }
    })
}

pub(super) fn token(headers: &http::HeaderMap) -> Result<&str, Status> {
    let value = headers.get(http::header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let token = value.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token.trim());
    token.ok_or_else(|| Status::unauthenticated("the call needs the header `authorization: Bearer TOKEN`"))
}

/// A `local` call is one that a follower answers itself.
pub async fn caller(controller: &Controller, token: &str, local: bool) -> Result<Caller, Status> {
    let hash = Digest::of(token.as_bytes());
    let find = |state: &rackem_state::State| {
        let token = state.token(&hash)?;
        Some(match token.expires_at.is_some() && token.has_expired(controller.now()) {
            true => Err(Status::unauthenticated("the token has expired")),
            false => Ok(token.caller.clone()),
        })
    };
    let invalid = || Status::unauthenticated("the token is not valid for this cluster");
    if let Some(caller) = find(&controller.state()) {
        return caller;
    }
    if local && matches!(*controller.leadership.borrow(), Leadership::Elsewhere(_)) {
        return Err(invalid());
    }
    // This controller may only be behind, and a client gives up on a token that is called invalid.
    find(&*controller.confirmed().await?).ok_or_else(invalid)?
}
