//! `token create`, `list` and `revoke`.

use clap::{Subcommand, ValueEnum};
use rackem_client::{Error, Lifetime, api};
use rackem_text::Span;
use serde_json::{Value, json};

use crate::Changing;
use crate::Reach;
use crate::Reading;
use rackem_console::exit::{Exit, Outcome, UNKNOWN};
use rackem_console::show;

#[derive(Clone, Copy, ValueEnum)]
pub enum Role {
    User,
    Operator,
}

#[derive(Subcommand)]
pub enum Token {
    /// Print a new token. It is shown only this once
    Create {
        /// The Unix user that its jobs run as
        #[arg(long, value_name = "NAME")]
        user: String,
        #[arg(long, default_value = "user")]
        role: Role,
        /// How long it is good for, or `never` [default: the configuration's token_lifetime]
        #[arg(long, value_name = "DURATION", value_parser = lifetime)]
        ttl: Option<Lifetime>,
        #[command(flatten)]
        reach: Reach,
    },
    /// List tokens by id
    List(Reading),
    /// Revoke the token with this id, or all of a user's
    Revoke {
        #[arg(required_unless_present = "user")]
        id: Option<String>,
        #[arg(long, value_name = "NAME", conflicts_with = "id")]
        user: Option<String>,
        #[command(flatten)]
        changing: Changing,
    },
}

fn lifetime(text: &str) -> Result<Lifetime, rackem_text::Error> {
    if text.eq_ignore_ascii_case("never") {
        Ok(Lifetime::Unlimited)
    } else {
        Ok(Lifetime::For(text.parse::<Span>()?.into()))
    }
}

pub fn role_word(token: &api::Token) -> String {
    show::word(token.role().as_str_name(), "ROLE_")
}

pub fn object(token: &api::Token) -> Value {
    let text = |text: &str| (!text.is_empty()).then(|| text.to_owned());
    let invitation = token.invitation.as_ref().map(|invitation| {
        let role = show::word(invitation.role().as_str_name(), "HOST_ROLE_");
        json!({"role": role, "nodes": text(&invitation.names), "replace": invitation.replace})
    });
    json!({
        "id": token.id, "user": token.user, "role": role_word(token), "created_at": show::time(token.created_at),
        "expires_at": show::time(token.expires_at), "login_host": text(&token.login_host), "invitation": invitation,
        "from_oidc": token.from_oidc,
    })
}

fn row(token: &api::Token) -> Vec<String> {
    let has_expired = show::moment(token.expires_at).is_some_and(|end| end < jiff::Timestamp::now());
    let invitation = token.invitation.clone().unwrap_or_default();
    let notes = [
        (has_expired, "expired".to_owned()),
        (!token.login_host.is_empty(), format!("login on {}", token.login_host)),
        (token.from_oidc, "login through OpenID Connect".to_owned()),
        (!invitation.names.is_empty(), format!("for {}", rackem_text::excerpt(&invitation.names, 60))),
        (invitation.replace, "may replace".to_owned()),
    ];
    let notes: Vec<_> = notes.into_iter().filter_map(|(applies, note)| applies.then_some(note)).collect();
    let (created, expires) = (show::or_dash(show::time(token.created_at)), show::time(token.expires_at));
    vec![
        token.id.clone(),
        token.user.clone(),
        role_word(token),
        created,
        expires.unwrap_or("never".into()),
        notes.join(", "),
    ]
}

impl Token {
    pub async fn run(self) -> Outcome {
        match self {
            Token::Create { user, role, ttl, reach } => {
                let role = if matches!(role, Role::Operator) { api::Role::Operator } else { api::Role::User };
                let secret = rackem_client::new_secret();
                reach.client()?.create_token(&secret, &user, role, ttl.unwrap_or_default()).await.map_err(|error| {
                    match error {
                        // Nobody has the secret, so a token that was made is harmless.
                        Error::OutcomeUnknown { cause, .. } => {
                            Exit::new(UNKNOWN, format!("the outcome is unknown ({cause}); create another token"))
                        }
                        other => other.into(),
                    }
                })?;
                Ok(show::line(secret)?)
            }
            Token::List(reading) => {
                let tokens = show::fresh(reading.reach.client()?.tokens().await?);
                match reading.json {
                    true => Ok(show::json(&tokens.iter().map(object).collect())?),
                    false => {
                        Ok(show::table(&["ID", "USER", "ROLE", "CREATED", "EXPIRES", "NOTE"], tokens.iter().map(row))?)
                    }
                }
            }
            Token::Revoke { user: Some(user), changing, .. } => Ok(changing.client()?.revoke_tokens_of(&user).await?),
            Token::Revoke { id, changing, .. } => Ok(changing.client()?.revoke_token(&id.unwrap_or_default()).await?),
        }
    }
}
