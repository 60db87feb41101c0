//! Getting an OAuth 2.0 access token from a token endpoint.

use reqwest::Url;
use serde::Deserialize;

use crate::web::Web;
use crate::{Error, Result};

pub const JWT: &str = "urn:ietf:params:oauth:token-type:jwt";
const MAX_CODE_BYTES: usize = 32;

#[derive(Deserialize)]
pub struct Grant {
    pub access_token: String,
}

/// A refusal may echo the form, so its message has only the standard's error code.
pub async fn grant(web: &Web, url: &Url, form: &[(&str, &str)]) -> Result<String> {
    #[derive(Deserialize)]
    struct Refusal {
        error: String,
    }
    let answer = web.answer(|client| Ok(client.post(url.clone()).form(form))).await?;
    let is_code =
        |code: &String| code.len() <= MAX_CODE_BYTES && code.chars().all(|c| c.is_ascii_lowercase() || c == '_');
    let code = answer.json::<Refusal>().ok().map(|refusal| refusal.error).filter(is_code);
    let explain = |error: Error| code.map_or(error.clone(), |code| Error::upstream(format!("{error}: {code}")));
    Ok(answer.quiet_success().map_err(explain)?.json::<Grant>()?.access_token)
}

/// The form of RFC 8693, which trades another party's token for an access token.
pub fn exchange<'a>(token: &'a str, kind: &'a str) -> Vec<(&'a str, &'a str)> {
    vec![
        ("grant_type", "urn:ietf:params:oauth:grant-type:token-exchange"),
        ("requested_token_type", "urn:ietf:params:oauth:token-type:access_token"),
        ("subject_token", token),
        ("subject_token_type", kind),
    ]
}
