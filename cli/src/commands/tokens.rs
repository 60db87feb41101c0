//! `token create`, `list` and `revoke`.

use clap::{Subcommand, ValueEnum};
use rackem_client::{Error, api};
use serde_json::json;

use crate::exit::{Exit, Outcome, UNKNOWN};
use crate::{Changing, Reach, Reading, show};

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
        #[command(flatten)]
        reach: Reach,
    },
    /// List tokens by id
    List(Reading),
    /// Revoke the token with this id
    Revoke {
        id: String,
        #[command(flatten)]
        changing: Changing,
    },
}

impl Token {
    pub async fn run(self) -> Outcome {
        match self {
            Token::Create { user, role, reach } => {
                let role = if matches!(role, Role::Operator) { api::Role::Operator } else { api::Role::User };
                let secret = rackem_client::new_secret();
                reach.client()?.create_token(&secret, &user, role).await.map_err(|error| match error {
                    // Nobody has the secret, so a token that was made is harmless.
                    Error::OutcomeUnknown { cause, .. } => {
                        Exit::new(UNKNOWN, format!("the outcome is unknown ({cause}); create another token"))
                    }
                    other => other.into(),
                })?;
                Ok(show::line(secret)?)
            }
            Token::List(reading) => {
                let tokens = show::fresh(reading.reach.client()?.tokens().await?).into_iter().map(|token| {
                    let (role, created) =
                        (show::word(token.role().as_str_name(), "ROLE_"), show::or_dash(show::time(token.created_at)));
                    ([token.id, token.user, role, created], show::time(token.expires_at))
                });
                let object = |([id, user, role, created], expires): ([String; 4], Option<String>)| json!({"id": id, "user": user, "role": role, "created_at": created, "expires_at": expires});
                let row = |(cells, expires): ([String; 4], _)| [&cells[..], &[show::or_dash(expires)]].concat();
                match reading.json {
                    true => Ok(show::json(&tokens.map(object).collect())?),
                    false => Ok(show::table(&["ID", "USER", "ROLE", "CREATED", "EXPIRES"], tokens.map(row))?),
                }
            }
            Token::Revoke { id, changing } => Ok(changing.client()?.revoke_token(&id).await?),
        }
    }
}
