//! Gives out the web page's passes.

use rackem_proto::api as pb;
use tonic::Status;

use super::{Context, views};
use crate::auth::pass::{Pass, Purpose};

/// `shown` is the purpose of the pass that the call carries in place of a token.
pub async fn issue(
    context: Context,
    request: pb::GetWebPassRequest,
    shown: Option<Purpose>,
) -> Result<pb::GetWebPassResponse, Status> {
    if shown.is_some() && !request.session {
        return Err(Status::permission_denied("a link is good for a session, and not for another link"));
    }
    let controller = &context.controller;
    let key = controller.attempt_tokens.key().ok_or_else(|| {
        Status::unimplemented(format!("{} lacks the CA's key, so it cannot sign a pass", controller.identity.name))
    })?;
    let token = context.token.ok_or_else(|| Status::permission_denied("only a person's token has passes"))?;
    let purpose = if request.session { Purpose::Session } else { Purpose::Link };
    let pass = Pass::new(purpose, token, controller.now());
    Ok(pb::GetWebPassResponse { secret: pass.sign(key), expires_at: Some(views::timestamp(pass.expires_at)) })
}
