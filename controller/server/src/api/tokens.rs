//! Creating, listing and revoking tokens, and saying whose one is.

use rackem_proto::api as pb;
use rackem_state::command::{Action, BindToken, CreateToken, RevokeToken, RevokeTokens};
use rackem_state::{Caller, Digest, HostKind, Invitation, Joiner, NodeName, Role, State, Token};
use rackem_topology::hostlist;
use tonic::Status;

use super::{Context, certificates, page_size, views};
use crate::controller::Reading;

const PAGE_TOKENS: usize = 5_000;

fn invitation(role: Role, wire: Option<pb::Invitation>) -> Result<Option<Invitation>, Status> {
    let kind = match (role, wire.as_ref().map(pb::Invitation::role)) {
        (Role::User | Role::Operator, None) => return Ok(None),
        (Role::Joiner, Some(pb::HostRole::Node)) => Some(HostKind::Node),
        (Role::Joiner, Some(pb::HostRole::Login)) => Some(HostKind::Login),
        (Role::Joiner, Some(pb::HostRole::Controller)) => None,
        _ => {
            return Err(Status::invalid_argument("a join token has an invitation with a role, and no other token has"));
        }
    };
    let pb::Invitation { names, replace, .. } = wire.unwrap_or_default();
    if kind.is_none() && replace {
        return Err(Status::invalid_argument("a controller's join token takes no --replace; `cluster add` does"));
    }
    Ok(kind.map(|kind| Invitation { kind, names: Some(names).filter(|names| !names.is_empty()), replace }))
}

/// The name that a controller's join token is made for, if it is given.
fn controller_name(wire: Option<&pb::Invitation>) -> Result<Option<NodeName>, Status> {
    let Some(wire) = wire.filter(|wire| wire.role() == pb::HostRole::Controller && !wire.names.is_empty()) else {
        return Ok(None);
    };
    match &hostlist::nodes(&wire.names).map_err(|error| Status::invalid_argument(error.0))?[..] {
        [name] => Ok(Some(name.clone())),
        _ => Err(Status::invalid_argument("a controller's join token is for one name")),
    }
}

fn view(token: &Token) -> pb::Token {
    let invitation = match &token.invitation {
        None => pb::Invitation {
            role: pb::HostRole::Controller.into(),
            names: token.joiner.as_ref().map(|joiner| joiner.name.to_string()).unwrap_or_default(),
            replace: false,
        },
        Some(Invitation { kind, names, replace }) => pb::Invitation {
            role: certificates::role(*kind).into(),
            names: names.clone().unwrap_or_default(),
            replace: *replace,
        },
    };
    pb::Token {
        id: Token::id_of(&token.hash),
        user: token.caller.user.clone(),
        role: match token.caller.role {
            Role::User => pb::Role::User,
            Role::Operator => pb::Role::Operator,
            Role::Joiner => pb::Role::Joiner,
        }
        .into(),
        expires_at: token.expires_at.map(views::timestamp),
        created_at: Some(views::timestamp(token.created_at)),
        invitation: (token.caller.role == Role::Joiner).then_some(invitation),
        login_host: token.vouched_by.as_ref().map(ToString::to_string).unwrap_or_default(),
        from_oidc: token.from_oidc,
    }
}

pub async fn create(context: Context, request: pb::CreateTokenRequest) -> Result<pb::CreateTokenResponse, Status> {
    context.require_operator()?;
    let role = match request.role() {
        pb::Role::User => Role::User,
        pb::Role::Operator => Role::Operator,
        pb::Role::Joiner => Role::Joiner,
        pb::Role::Unspecified => return Err(Status::invalid_argument("the role is missing or unknown")),
    };
    let hash = Digest(request.sha256[..].try_into().map_err(|_| Status::invalid_argument("a SHA-256 has 32 bytes"))?);
    let key = context.key(&request.request_id, "CreateToken", &request)?;
    let lifetime =
        crate::views::description::span("the lifetime", request.lifetime).map_err(Status::invalid_argument)?;
    if lifetime.is_some() && request.never_expires {
        return Err(Status::invalid_argument("a token that never expires has no lifetime"));
    }
    let bind = controller_name(request.invitation.as_ref())?;
    let bind = bind.map(|name| Action::BindToken(BindToken { hash, joiner: Joiner { name, id: None } }));
    let (caller, invitation) = (Caller { user: request.user.clone(), role }, invitation(role, request.invitation)?);
    let decide = |state: &State| {
        if bind.is_some() && !state.at_level(3) {
            return Err(Status::failed_precondition("--nodes for a controller needs feature level 3"));
        }
        let has_default = role != Role::Joiner && !request.never_expires;
        let lifetime = lifetime.or(has_default.then_some(state.config().access.token_lifetime));
        Ok(Action::CreateToken(CreateToken { hash, caller, lifetime, invitation }))
    };
    context.controller.call(context.caller.clone(), key, decide).await?;
    // Nobody is given the token before this call has succeeded.
    if let Some(bind) = bind {
        context.controller.call(context.caller.clone(), None, |_| Ok(bind)).await?;
    }
    crate::auth::unix_groups::catch_up(&context.controller).await;
    let id = Token::id_of(&hash);
    tracing::info!(id, owner = request.user, ?role, user = context.caller.user, "token created");
    Ok(pb::CreateTokenResponse { id })
}

pub async fn list(context: Context, request: pb::ListTokensRequest) -> Result<pb::ListTokensResponse, Status> {
    context.require_operator()?;
    let Reading { state, stale } = context.read().await?;
    let size = page_size(request.page_size, PAGE_TOKENS);
    let tokens: Vec<_> = state.tokens().map(view).filter(|token| token.id > request.page_token).take(size).collect();
    let next_page_token = tokens.get(size - 1).map(|last| last.id.clone()).unwrap_or_default();
    Ok(pb::ListTokensResponse { tokens, next_page_token, stale })
}

pub async fn revoke(context: Context, request: pb::RevokeTokenRequest) -> Result<pb::RevokeTokenResponse, Status> {
    let key = context.key(&request.request_id, "RevokeToken", &request)?;
    let decide = |state: &State| {
        let token = state.tokens().find(|token| Token::id_of(&token.hash).eq_ignore_ascii_case(&request.id));
        if !token.is_some_and(|token| token.caller == context.caller && request.user.is_empty()) {
            context.require_operator()?;
        }
        match (token, request.id.is_empty(), request.user.is_empty()) {
            (Some(token), _, true) => Ok(Action::RevokeToken(RevokeToken { hash: token.hash })),
            (_, true, false) => Ok(Action::RevokeTokens(RevokeTokens { user: request.user.clone() })),
            (_, false, true) => Err(Status::not_found("no token has this id; `rackem token list` shows the ids")),
            _ => Err(Status::invalid_argument("give either a token's id or a user")),
        }
    };
    context.controller.call(context.caller.clone(), key, decide).await?;
    tracing::info!(id = request.id, owner = request.user, user = context.caller.user, "token revoked");
    Ok(pb::RevokeTokenResponse {})
}

pub async fn caller(context: Context, _: pb::GetCallerRequest) -> Result<pb::GetCallerResponse, Status> {
    let Reading { state, stale } = context.read().await?;
    let token = context.token.and_then(|hash| state.token(&hash));
    let token = token.ok_or_else(|| Status::unauthenticated("the token has been revoked"))?;
    let ca_sha256 = context.controller.authority().ok().map(|authority| authority.fingerprint().to_string());
    let answer = pb::GetCallerResponse { token: Some(view(token)), stale, ca_sha256, ..Default::default() };
    if token.caller.role == Role::Joiner {
        return Ok(answer);
    }
    let (config, held) = (state.config(), state.holding(&token.caller.user));
    let managed = config.budgets.iter().filter(|budget| state.is_listed(&budget.managers, &token.caller.user));
    let limits = config.allowance(&token.caller).map(|most| pb::UserLimits {
        calls_per_second: most.calls_per_second,
        open_calls: most.open_calls,
        pending_jobs: most.pending_jobs,
        bytes: most.bytes,
    });
    let manages = managed.map(|budget| budget.account.clone()).collect();
    let max_gpus = config.user_gpus(&token.caller.user);
    Ok(pb::GetCallerResponse { manages, limits, max_gpus, pending_jobs: held.pending, bytes: held.bytes, ..answer })
}
