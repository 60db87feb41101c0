//! Says who is calling: a host by its certificate, anyone else by a token or its pass.
//!
//! Only health probes are open, with logins and the call with which a host gets past a rotation of the CA.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use rackem_state::{AttemptId, Caller, Digest, HostKind, Role, Time, Token};
use tonic::Status;

use super::{HEALTH, HOSTS, NODE_LINK, SCHEDULER, anonymous, refuse, tether};
use crate::auth::attempt_tokens::{self, Scope};
use crate::auth::hosts::Speaker;
use crate::auth::pass::{Pass, Purpose};
use crate::controller::Controller;
use crate::leader::Leadership;
use rackem_setup::pki::{Claims, Holder};

pub const JOINER: &str = "a join token is good only for `rackem enrol` or `rackem cluster add`, as its role says";

pub const OF_A_JOB: &str = "a job's own token is good only for that job; for more, the job needs your client file, in RACKEM_CONFIG or ~/.config/rackem";

pub const OF_THE_PAGE: &str = "a pass is good only for the web page";

const OF_A_RETIRED_CA: &str = "the job's token is from before the CA was rotated; its node's daemon replaces it";

/// The hash of the stored token that a call carries, or that its pass stands for.
#[derive(Debug, Clone, Copy)]
pub struct Bearer(pub Digest);

pub async fn layer(State(controller): State<Arc<Controller>>, request: Request, next: Next) -> Response {
    let path = request.uri().path();
    if path.starts_with(HEALTH) {
        return next.run(request).await;
    }
    let secret = token(request.headers()).unwrap_or_default();
    // After a rotation, one that does not verify may only be out of date.
    let may_be_ours = || controller.state().issuing_ca() > 0 || controller.attempt_tokens().verify(secret).is_some();
    let attempt = attempt_tokens::named(secret).filter(|_| may_be_ours());
    let answer = match attempt {
        _ if anonymous::is_login(path) => anonymous::serve_login(&controller, request, next).await,
        _ if path.strip_prefix(HOSTS) == Some("Reissue") => anonymous::serve_reissue(&controller, request, next).await,
        _ if path.starts_with(NODE_LINK) || path.starts_with(HOSTS) => as_host(controller, request, next).await,
        Some(id) => as_attempt(controller, id, request, next).await,
        None => as_person(controller, request, next).await,
    };
    answer.unwrap_or_else(refuse)
}

async fn as_host(controller: Arc<Controller>, mut request: Request, next: Next) -> Result<Response, Status> {
    let claims = Claims::shown(request.extensions());
    let is_link = request.uri().path().starts_with(NODE_LINK);
    let (host, claims) = match claims.and_then(|claims| Some((claims.holder.clone()?, claims))) {
        Some((Holder::Host(host), claims)) if host.kind == HostKind::Node || !is_link => (host, claims),
        _ => return Err(Status::unauthenticated("a node's certificate is needed")),
    };
    let key = claims.key();
    request.extensions_mut().insert(Speaker { host: host.clone(), claims });
    let check = move |state: &rackem_state::State| {
        state.check_key(&host, &key).map_err(|refusal| Status::unauthenticated(refusal.message))
    };
    // This controller may only be behind.
    if check(&controller.state()).is_err() {
        check(&*controller.confirmed().await?)?;
    }
    // From the entry that revokes its key, the host is sent nothing and nothing is taken from it.
    let check = move || check(&controller.state());
    let request = request.map(|body| tether::strictly_while_valid(body, check.clone()));
    Ok(next.run(request).await.map(|body| tether::strictly_while_valid(body, check)))
}

async fn as_attempt(
    controller: Arc<Controller>,
    id: AttemptId,
    mut request: Request,
    next: Next,
) -> Result<Response, Status> {
    if !request.uri().path().strip_prefix(SCHEDULER).is_some_and(|call| attempt_tokens::CALLS.contains(&call)) {
        return Err(Status::permission_denied(OF_A_JOB));
    }
    let (signer, secret) = (controller.clone(), token(request.headers())?.to_owned());
    // Clients try again after this code, and read the attempt's client file for each try.
    let check =
        move || signer.attempt_tokens().verify(&secret).map(drop).ok_or_else(|| Status::unavailable(OF_A_RETIRED_CA));
    // First, so that a forged token learns nothing of the attempt.
    check()?;
    let caller = attempt_holder(&controller, id).await?;
    // Each of the attempt's nodes has its token.
    if let Some(node) = controller.state().revoked_member(id) {
        return Err(Status::permission_denied(format!("the certificate of {node}, which runs {id}, has been revoked")));
    }
    request.extensions_mut().insert(caller);
    request.extensions_mut().insert(Scope(id));
    if request.uri().path().ends_with("/RunStep") {
        request = request.map(|body| tether::while_valid(body, check.clone()));
    }
    Ok(next.run(request).await.map(|body| tether::while_valid(body, check)))
}

async fn as_person(controller: Arc<Controller>, mut request: Request, next: Next) -> Result<Response, Status> {
    let call = request.uri().path().strip_prefix(SCHEDULER);
    let secret = token(request.headers())?;
    let verify = |_| Pass::verify(secret, controller.attempt_tokens().accepted(), controller.now());
    let pass = Purpose::of(secret).map(verify).transpose()?;
    if pass.is_some_and(|pass| !call.is_some_and(|call| pass.purpose.allows(call))) {
        return Err(Status::permission_denied(OF_THE_PAGE));
    }
    let hash = pass.map_or_else(|| Digest::of(secret.as_bytes()), |pass| pass.token);
    let signed = pass.map(|_| secret.to_owned());
    let Token { caller, invitation, .. } = stored(&controller, hash, call.is_none()).await?;
    let session = pass.filter(|pass| pass.purpose == Purpose::Session);
    if session.is_some_and(|session| controller.remembers(&session.end_key(&caller.user, &[]))) {
        return Err(Status::unauthenticated("the session has been signed out"));
    }
    let invited_to = if invitation.is_some() { "Enrol" } else { "AddController" };
    if caller.role == Role::Joiner && !call.is_some_and(|call| [invited_to, "GetCaller"].contains(&call)) {
        return Err(Status::permission_denied(JOINER));
    }
    request.extensions_mut().insert(caller);
    request.extensions_mut().insert(Bearer(hash));
    if let Some(pass) = pass {
        request.extensions_mut().insert(pass);
    }
    // A shell that was opened with a token outlasts its expiry, but not its revocation or its user's disabling.
    let check = move || {
        // Nor does a stream outlast the CA that signed its pass.
        if let Some(signed) = &signed {
            Pass::verify(signed, controller.attempt_tokens().accepted(), Time(0))?;
        }
        let state = controller.state();
        let token = state.token(&hash).ok_or_else(|| Status::unauthenticated("the token has been revoked"))?;
        state.check_enabled(&token.caller).map_err(Status::unauthenticated)
    };
    // Its caller could go on typing while it leaves the output unread.
    if ["/RunStep", "/ForwardPort"].iter().any(|call| request.uri().path().ends_with(call)) {
        request = request.map(|body| tether::while_valid(body, check.clone()));
    }
    Ok(next.run(request).await.map(|body| tether::while_valid(body, check)))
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

pub fn token(headers: &http::HeaderMap) -> Result<&str, Status> {
    let value = headers.get(http::header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let token = value.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token.trim());
    token.ok_or_else(|| Status::unauthenticated("the call needs the header `authorization: Bearer TOKEN`"))
}

/// A `local` call is one that a follower answers itself.
pub async fn caller(controller: &Controller, token: &str, local: bool) -> Result<Caller, Status> {
    stored(controller, Digest::of(token.as_bytes()), local).await.map(|token| token.caller)
}

pub async fn stored(controller: &Controller, hash: Digest, local: bool) -> Result<Token, Status> {
    let find = |state: &rackem_state::State| {
        let token = state.token(&hash)?;
        Some(match token.expires_at.is_some() && token.has_expired(controller.now()) {
            true if token.vouched_by.is_some() || token.from_oidc => {
                Err(Status::unauthenticated("the token has expired; run `rackem login` again"))
            }
            true => Err(Status::unauthenticated("the token has expired")),
            false => state.check_enabled(&token.caller).map(|()| token.clone()).map_err(Status::unauthenticated),
        })
    };
    let invalid = || Status::unauthenticated("the token is not valid for this cluster");
    if let Some(found) = find(&controller.state()) {
        return found;
    }
    if local && matches!(*controller.leadership.borrow(), Leadership::Elsewhere(_)) {
        return Err(invalid());
    }
    // This controller may only be behind, and a client gives up on a token that is called invalid.
    find(&*controller.confirmed().await?).ok_or_else(invalid)?
}
