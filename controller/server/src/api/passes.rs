//! Gives out the web page's passes, and ends them.

use rackem_proto::api as pb;
use rackem_state::Token;
use rackem_state::command::{Action, Note, RevokeToken};
use rackem_store::journal::Deed;
use tonic::{Code, Status};

use super::{Context, views};
use crate::auth::pass::{Pass, Purpose};

/// `secret` is the token or the link that the call shows.
pub async fn issue(
    context: Context,
    request: pb::GetWebPassRequest,
    secret: &str,
) -> Result<pb::GetWebPassResponse, Status> {
    if context.pass.is_some() && !request.session {
        return Err(Status::permission_denied("a link is good for a session, and not for another link"));
    }
    let controller = &context.controller;
    let signer = controller.attempt_tokens();
    let mut key = signer.key().ok_or_else(|| {
        Status::unimplemented(format!("{} lacks the CA's key, so it cannot sign a pass", controller.identity.name))
    })?;
    let token = context.token.ok_or_else(|| Status::permission_denied("only a person's token has passes"))?;
    if let Some(link) = context.pass {
        // Or a link that was forged with a stolen CA's key would give a session that outlasts the rotation.
        key = Pass::signer(secret, signer.accepted())?;
        use_up(&context, link).await?;
    }
    let purpose = if request.session { Purpose::Session } else { Purpose::Link };
    // Only the page's login asks for a session with the token itself. `rackem web` goes through a link.
    let is_direct = request.session && context.pass.is_none();
    let owns_token = is_direct && controller.state().token(&token).is_some_and(|token| token.from_oidc);
    let pass = Pass { owns_token, ..Pass::new(purpose, token, controller.now()) };
    Ok(pb::GetWebPassResponse { secret: pass.sign(key), expires_at: Some(views::timestamp(pass.expires_at)) })
}

/// A link stays in scrollback and in the browser's history, so it works once. No two uses have the same body, so the
/// second is refused.
async fn use_up(context: &Context, link: Pass) -> Result<(), Status> {
    let body = rand::random::<[u8; 16]>();
    log_end(context, link, Deed::UseLink, &body).await.map_err(|status| match status.code() {
        Code::FailedPrecondition => Status::unauthenticated("it has been used; run `rackem web` for a new address"),
        _ => status,
    })
}

pub async fn end_session(context: Context, _: pb::EndWebSessionRequest) -> Result<pb::EndWebSessionResponse, Status> {
    let session =
        context.pass.ok_or_else(|| Status::permission_denied("only a session's pass can end that session"))?;
    log_end(&context, session, Deed::SignOut, &[]).await?;
    if session.owns_token {
        let revoke = Action::RevokeToken(RevokeToken { hash: session.token });
        context.controller.call(context.caller.clone(), None, |_| Ok(revoke)).await?;
    }
    Ok(pb::EndWebSessionResponse {})
}

async fn log_end(context: &Context, pass: Pass, deed: Deed, body: &[u8]) -> Result<(), Status> {
    let key = pass.end_key(&context.caller.user, body);
    let note = Note { done: true, ..deed.note(format!("token {}", Token::id_of(&pass.token)), "") };
    context.controller.note(&context.caller, Some(key), note).await
}
