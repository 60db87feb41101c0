//! Creating, listing and revoking tokens.

use rackem_proto::api as pb;
use rackem_state::command::{Action, CreateToken, RevokeToken};
use rackem_state::{Caller, Digest, Role, State, Token};
use tonic::Status;

use super::{Context, page_size, views};
use crate::controller::Reading;

const PAGE_TOKENS: usize = 5_000;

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
    let lifetime = super::submit::span("the lifetime", request.lifetime).map_err(Status::invalid_argument)?;
    let create = CreateToken { hash, caller: Caller { user: request.user.clone(), role }, lifetime };
    context.controller.call(context.caller.clone(), key, |_| Ok(Action::CreateToken(create))).await?;
    let id = Token::id_of(&hash);
    tracing::info!(id, owner = request.user, ?role, user = context.caller.user, "token created");
    Ok(pb::CreateTokenResponse { id })
}

pub async fn list(context: Context, request: pb::ListTokensRequest) -> Result<pb::ListTokensResponse, Status> {
    context.require_operator()?;
    let Reading { state, stale } = context.read().await?;
    let size = page_size(request.page_size, PAGE_TOKENS);
    let tokens = state.tokens().map(|token| pb::Token {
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
    });
    let tokens: Vec<_> = tokens.filter(|token| token.id > request.page_token).take(size).collect();
    let next_page_token = tokens.get(size - 1).map(|last| last.id.clone()).unwrap_or_default();
    Ok(pb::ListTokensResponse { tokens, next_page_token, stale })
}

pub async fn revoke(context: Context, request: pb::RevokeTokenRequest) -> Result<pb::RevokeTokenResponse, Status> {
    context.require_operator()?;
    let key = context.key(&request.request_id, "RevokeToken", &request)?;
    let decide = |state: &State| {
        let token = state.tokens().find(|token| Token::id_of(&token.hash).eq_ignore_ascii_case(&request.id));
        let token =
            token.ok_or_else(|| Status::not_found("no token has this id; `rackem token list` shows the ids"))?;
        Ok(Action::RevokeToken(RevokeToken { hash: token.hash }))
    };
    context.controller.call(context.caller.clone(), key, decide).await?;
    tracing::info!(id = request.id, user = context.caller.user, "token revoked");
    Ok(pb::RevokeTokenResponse {})
}
