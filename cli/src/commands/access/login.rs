//! `login`, `logout` and `whoami`.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use rackem_client::api::Token;
use rackem_client::{Client, Code, Config, Error};
use rackem_disk::Survive;
use rackem_text::quantity::show_size;
use serde_json::json;

use super::tokens;
use crate::Reach;
use crate::Reading;
use crate::commands::daemons::LOGIN_SOCKET;
use rackem_console::exit::{Exit, Outcome, REFUSED};
use rackem_console::named::own_user;
use rackem_console::show;

/// Tells the files that `login` may replace and `logout` may remove.
const MARK: &str = "# Written by `rackem login`.\n";
/// Apart from the `ca.pem` that a file written by hand may name.
const CA_FILE: &str = "login-ca.pem";

#[derive(Args)]
pub struct Login {
    /// Get a new token even if the present one has more than half of its life left
    #[arg(long)]
    force: bool,
    /// Say nothing unless it fails, as a shell's profile needs
    #[arg(long, short)]
    quiet: bool,
    /// Log in through OpenID Connect [default: if there is an endpoints.toml, and no login daemon]
    #[arg(long, conflicts_with = "quiet")]
    oidc: bool,
    /// Where this host's login daemon listens
    #[arg(long, env = "RACKEM_LOGIN_SOCKET", default_value = LOGIN_SOCKET, value_name = "PATH")]
    socket: PathBuf,
}

fn own_file() -> Outcome<PathBuf> {
    Config::of_user().ok_or_else(|| Exit::bad_input("neither HOME nor XDG_CONFIG_HOME is set"))
}

fn is_from_login(file: &Path) -> bool {
    rackem_disk::read_limited(file, 1 << 20).is_ok_and(|bytes| bytes.starts_with(MARK.as_bytes()))
}

/// The file's token, if that is good and the file has the cluster's present CA.
async fn token_in(file: &Path) -> Option<Token> {
    let client = Client::new(Config::load(file).ok()?).ok()?.with_patience(Duration::ZERO);
    let answer = client.caller().await.ok()?.value;
    let own_ca = rackem_setup::pki::fingerprint(client.ca())?.to_string();
    answer.token.filter(|_| answer.ca_sha256.is_none_or(|present| present == own_ca))
}

fn is_young(token: &Token) -> bool {
    let (now, life) = (jiff::Timestamp::now(), show::moment(token.created_at).zip(show::moment(token.expires_at)));
    life.is_some_and(|(start, end)| now.duration_since(start) < end.duration_since(now))
}

/// Makes `secret` a token, once the user approves in a browser. Gives the controllers, and the CA's certificate.
async fn log_in_by_oidc(secret: &str) -> Outcome<(Vec<String>, Vec<u8>)> {
    let file = Config::find_endpoints().ok_or_else(|| {
        Exit::bad_input(
            "write the cluster's `endpoints` and `ca` in ~/.config/rackem/endpoints.toml; an operator has them",
        )
    })?;
    let config = Config::load_endpoints(&file, secret.to_owned())?;
    let (endpoints, client) = (config.endpoints.clone(), Client::new(config)?);
    let flow = client.begin_oidc_login().await?;
    show::note(format_args!("Open {} in any browser, and enter or confirm the code {}", flow.url, flow.user_code));
    client.finish_oidc_login(&flow, secret).await?;
    // The file's CA may be from before a rotation.
    let present = client.cluster().await?.value.ca;
    Ok((endpoints, present.map_or_else(|| client.ca().to_vec(), |ca| ca.certificate.into_bytes())))
}

impl Login {
    fn is_by_oidc(&self) -> bool {
        self.oidc || (!self.socket.exists() && Config::find_endpoints().is_some())
    }

    pub async fn run(self) -> Outcome {
        let file = own_file()?;
        let present = if is_from_login(&file) && !self.force { token_in(&file).await } else { None };
        // On a laptop, the user's name need not be the one that they have in the cluster.
        let is_own = |token: &Token| token.user == own_user() || (token.from_oidc && self.is_by_oidc());
        let token = match present.filter(|token| is_own(token) && is_young(token)) {
            Some(token) => Some(token),
            None => {
                self.write(&file).await?;
                token_in(&file).await
            }
        };
        if self.quiet {
            return Ok(());
        }
        let user = token.as_ref().map(|token| format!(" as {}", token.user)).unwrap_or_default();
        let until = token.and_then(|token| show::time(token.expires_at)).map(|end| format!(" until {end}"));
        show::note(format_args!("Logged in{user}{}, in {}.", until.unwrap_or_default(), file.display()));
        if Config::find().is_ok_and(|used| used != file) {
            show::warn("RACKEM_CONFIG names another file, which commands will go on using".into());
        }
        Ok(())
    }

    async fn write(&self, file: &Path) -> Outcome {
        if file.symlink_metadata().is_ok() && !is_from_login(file) && !self.force {
            return Err(Exit::new(
                REFUSED,
                format!("{} was not written by `rackem login`; --force moves it aside", file.display()),
            ));
        }
        let (token, folder) = (rackem_client::new_secret(), file.parent().unwrap_or(file));
        let (endpoints, ca) = match self.is_by_oidc() {
            // A shell's profile must not wait for a browser.
            true if self.quiet => {
                return Err(Exit::new(REFUSED, "it is time to run `rackem login`, with a browser at hand"));
            }
            true => log_in_by_oidc(&token).await?,
            false => rackem_node_daemon::login::log_in(&self.socket, &token).await?,
        };
        rackem_disk::private_folder(folder)?;
        if file.symlink_metadata().is_ok() && !is_from_login(file) {
            let aside = file.with_extension(format!("toml.{}", jiff::Timestamp::now().as_millisecond()));
            fs::rename(file, &aside).with_context(|| format!("cannot move {} aside", file.display()))?;
            show::note(format_args!("The earlier client file is now {}.", aside.display()));
        }
        let text = format!("{MARK}{}", toml::toml! { endpoints = endpoints ca = CA_FILE token = token });
        // Two shells that start together both log in, so each writes under a name of its own.
        for (path, bytes) in [(&*folder.join(CA_FILE), &ca[..]), (file, text.as_bytes())] {
            let own = folder.join(format!(".login-{:x}", rand::random::<u64>()));
            let written = rackem_disk::replace(&own, Survive::PowerCut, bytes).and_then(|()| fs::rename(&own, path));
            written.with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }
}

pub async fn logout(reach: Reach) -> Outcome {
    let file = own_file()?;
    if !is_from_login(&file) {
        show::note("There is no client file from `rackem login`, so there is nothing to do.");
        return Ok(());
    }
    let client = Client::new(Config::load(&file)?)?.with_patience(reach.retry_for.into());
    match async { client.revoke_token(&client.caller().await?.value.token.unwrap_or_default().id).await }.await {
        // Unlike a token that has expired or been revoked, this one would work again.
        Err(Error::Refused { code: Code::Unauthenticated, message }) if message.contains(" is disabled") => {
            let kept = format!("the token is not revoked, and {} is kept", file.display());
            return Err(Exit::new(REFUSED, format!("{kept}: {message}, or `rackem token revoke`")));
        }
        Ok(()) | Err(Error::Refused { code: Code::Unauthenticated, .. }) => {}
        Err(error) => return Err(crate::commands::cluster::repeatable(error)),
    }
    Ok(fs::remove_file(&file).with_context(|| format!("cannot remove {}", file.display()))?)
}

pub async fn whoami(reading: Reading) -> Outcome {
    let caller = show::fresh(reading.reach.client()?.caller().await?);
    let token = caller.token.unwrap_or_default();
    if reading.json {
        let limits = caller.limits.map(|most| {
            json!({
                "calls_per_second": most.calls_per_second, "open_calls": most.open_calls,
                "pending_jobs": most.pending_jobs, "bytes": most.bytes,
            })
        });
        return Ok(show::json(&json!({
            "user": token.user, "role": tokens::role_word(&token), "manages": caller.manages, "token": tokens::object(&token),
            "pending_jobs": caller.pending_jobs, "bytes": caller.bytes, "limits": limits,
            "max_gpus": caller.max_gpus,
        }))?);
    }
    let expiry = show::time(token.expires_at).map_or("never expires".into(), |end| format!("expires at {end}"));
    let of = |used: String, most: Option<String>| most.map_or(used.clone(), |most| format!("{used} of {most}"));
    let rows = [
        ("User", Some(token.user.clone())),
        ("Role", Some(tokens::role_word(&token))),
        ("Manages", Some(caller.manages.join(", ")).filter(|list| !list.is_empty())),
        ("Token", Some(format!("{}, {expiry}", token.id))),
        (
            "Pending jobs",
            Some(of(caller.pending_jobs.to_string(), caller.limits.map(|most| most.pending_jobs.to_string()))),
        ),
        ("GPUs", caller.max_gpus.map(|most| format!("at most {most} at once"))),
        ("Stored", Some(of(show_size(caller.bytes), caller.limits.map(|most| show_size(most.bytes))))),
        ("Calls", caller.limits.map(|most| format!("{} a second, {} open", most.calls_per_second, most.open_calls))),
    ];
    Ok(show::table(&[], rows.into_iter().filter_map(|(label, value)| Some(vec![label.into(), value?])))?)
}
