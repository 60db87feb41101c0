//! Logging in through OpenID Connect. These calls have no caller until the provider names one.

use rackem_proto::api as pb;
use rackem_proto::api::begin_oidc_login_response::Flow;
use rackem_proto::api::finish_oidc_login_request::Grant;
use rackem_state::command::{Action, OidcLogin};
use rackem_state::{Caller, Digest, Role, Span};
use tonic::Status;

use crate::auth::pass::Purpose;
use crate::auth::unix_groups;
use crate::controller::Controller;
use crate::layers::limit::Payer;
use crate::oidc::{Identity, Poll};

pub async fn begin(
    controller: &Controller,
    request: pb::BeginOidcLoginRequest,
) -> Result<pb::BeginOidcLoginResponse, Status> {
    let provider = controller.oidc_provider()?;
    let flow = if request.redirect_uri.is_empty() {
        Flow::Device(provider.begin_device_flow().await?)
    } else {
        Flow::Code(provider.begin_code_flow(&request.redirect_uri).await?)
    };
    Ok(pb::BeginOidcLoginResponse { flow: Some(flow) })
}

pub async fn finish(
    controller: &Controller,
    request: pb::FinishOidcLoginRequest,
) -> Result<pb::FinishOidcLoginResponse, Status> {
    let answer = |progress: pb::OidcProgress| pb::FinishOidcLoginResponse { progress: progress.into() };
    let provider = controller.oidc_provider()?;
    let hash = Digest(request.sha256[..].try_into().map_err(|_| Status::invalid_argument("a SHA-256 has 32 bytes"))?);
    // A retry, whose grant the provider would not take again.
    if controller.state().token(&hash).is_some_and(|token| token.from_oidc) {
        return Ok(answer(pb::OidcProgress::Done));
    }
    let lifetime = controller.state().config().access.login_lifetime;
    match request.grant.ok_or_else(|| Status::invalid_argument("give a device code or a code"))? {
        Grant::DeviceCode(device_code) => match provider.poll(&device_code).await? {
            Poll::Pending => return Ok(answer(pb::OidcProgress::Pending)),
            Poll::SlowDown => return Ok(answer(pb::OidcProgress::SlowDown)),
            Poll::Approved(identity) => log_in(controller, identity, hash, lifetime).await?,
        },
        Grant::Code(code) => {
            let identity = provider.redeem_code(&code).await?;
            // The page's token serves only its session.
            log_in(controller, identity, hash, lifetime.min(Purpose::Session.lifetime())).await?;
        }
    }
    Ok(answer(pb::OidcProgress::Done))
}

async fn log_in(controller: &Controller, identity: Identity, hash: Digest, lifetime: Span) -> Result<(), Status> {
    let Identity { user, subject } = identity;
    let caller = Caller { user, role: Role::User };
    let admitted = controller.limiter.admit(&controller.state(), &caller, Payer::Logins, "FinishOidcLogin");
    // Without the header that asks for a retry, since the grant is spent.
    let _open = admitted.map_err(|status| Status::new(status.code(), status.message()))?;
    controller.call(caller, None, |_| Ok(Action::OidcLogin(OidcLogin { hash, lifetime, subject }))).await?;
    unix_groups::catch_up(controller).await;
    Ok(())
}
