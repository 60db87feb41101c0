//! `cluster ca` and `cluster rotate-ca`.

use std::fs;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use rackem_client::api::CertificateAuthority;
use rackem_client::{Client, Config};
use rackem_disk::Survive;
use rackem_text::Span;
use serde_json::{Value, json};

use crate::{Changing, Reading};
use rackem_console::exit::{Exit, Outcome, REFUSED, UNKNOWN};
use rackem_console::show;

const INTERVAL: Duration = Duration::from_millis(250);
/// Looks at the same laggards, after which they get advice.
const LOOKS_BEFORE_ADVICE: u32 = 8;

pub fn to_json(ca: &CertificateAuthority) -> Value {
    let list = |hosts: &str| Some(hosts.to_owned()).filter(|hosts| !hosts.is_empty());
    json!({
        "sha256": ca.sha256, "rotation": ca.rotation, "waiting_for": list(&ca.waiting_for), "behind": list(&ca.behind),
    })
}

/// How far a rotation has got, if one is under way.
pub fn progress(ca: &CertificateAuthority) -> Option<String> {
    let doing = match ca.rotation.as_deref()? {
        "sharing" => "step 1 of 4, the controllers get the new CA",
        "switching" => "step 2 of 4, the controllers switch to the new CA",
        "renewing" => "step 3 of 4, nodes and login hosts switch to the new CA",
        "retiring" => "step 4 of 4, the controllers drop the old CA",
        other => other,
    };
    let laggards = if ca.waiting_for.is_empty() { String::new() } else { format!("; waiting for {}", ca.waiting_for) };
    Some(format!("{doing}{laggards}"))
}

/// What to do about a rotation that does not move.
pub fn advice(ca: &CertificateAuthority) -> &'static str {
    match ca.rotation.as_deref() {
        Some("renewing") => "start those hosts' daemons, or go on without them: `rackem cluster rotate-ca --wait 0s`",
        Some("sharing") => {
            "every controller must take part: start one that is down, or take it out with `rackem cluster remove`. \
             If it is running, its folder may lack `ca.key`: copy the leader's there"
        }
        _ => "every controller must take part: start one that is down, or take it out with `rackem cluster remove`",
    }
}

/// Whether the client trusts this CA and no other.
pub fn is_trusted_alone(client: &Client, ca: &CertificateAuthority) -> bool {
    let words = |pem: &[u8]| Vec::from_iter(pem.iter().copied().filter(u8::is_ascii_graphic));
    words(client.ca()) == words(ca.certificate.as_bytes())
}

fn given(ca: Option<CertificateAuthority>) -> Outcome<CertificateAuthority> {
    ca.ok_or_else(|| Exit::new(REFUSED, "the leader does not name its CA, as it is too old or lacks the CA's key"))
}

/// Replaces the file that the client file names, and keeps its mode and its owner.
fn save(ca: &CertificateAuthority) -> anyhow::Result<PathBuf> {
    let named = Config::load(&Config::find()?)?.ca;
    let write = || {
        let (file, old) = (named.canonicalize()?, fs::metadata(&named)?);
        rackem_disk::replace_with(&file, Survive::PowerCut, |output| {
            // Only root may give a file away.
            let _ = fchown(output.get_ref(), Some(old.uid()), Some(old.gid()));
            output.get_ref().set_permissions(old.permissions())?;
            output.write_all(ca.certificate.as_bytes())
        })
    };
    write().with_context(|| format!("cannot write {}", named.display()))?;
    Ok(named)
}

#[derive(Args)]
pub struct Show {
    /// Make the client file's `ca` this certificate, so that commands no longer trust an earlier CA
    #[arg(long)]
    save: bool,
    #[command(flatten)]
    reading: Reading,
}

impl Show {
    pub async fn run(self) -> Outcome {
        let client = self.reading.reach.client()?;
        let status = client.cluster().await?;
        if self.save && status.stale {
            return Err(Exit::new(REFUSED, "the controllers have no quorum, so their CA may be out of date"));
        }
        let ca = given(show::fresh(status).ca)?;
        if self.save {
            show::note(format_args!("{} now holds this CA.", save(&ca)?.display()));
        } else if !is_trusted_alone(&client, &ca) {
            show::warn("the client file trusts another CA; run `rackem cluster ca --save`".into());
        }
        if self.reading.json {
            let mut object = to_json(&ca);
            object["certificate"] = ca.certificate.into();
            return Ok(show::json(&object)?);
        }
        let rows = [
            ("SHA-256", Some(ca.sha256.clone())),
            ("Rotation", progress(&ca)),
            ("Hosts behind", Some(ca.behind).filter(|hosts| !hosts.is_empty())),
        ];
        Ok(show::table(&[], rows.map(|(label, value)| vec![label.to_owned(), show::or_dash(value)]))?)
    }
}

#[derive(Args)]
pub struct Rotate {
    /// The longest to keep the old CA for nodes and login hosts that do not answer. They catch up when they return
    #[arg(long, default_value = "5m", value_name = "DURATION")]
    wait: Span,
    /// Print one JSON document instead of the new CA's fingerprint
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    changing: Changing,
}

/// Tells of the progress until the rotation has ended, and gives the new CA.
async fn follow(client: &Client) -> Outcome<CertificateAuthority> {
    let (mut told, mut looks) = (String::new(), 0);
    loop {
        let status = client.cluster().await.map_err(|error| {
            Exit::new(UNKNOWN, format!("{error}. The rotation goes on by itself; `rackem cluster ca` shows how far"))
        })?;
        if !status.stale {
            let ca = given(status.value.ca)?;
            let Some(now) = progress(&ca) else { return Ok(ca) };
            if now != told {
                show::note(format_args!("Rotating the CA: {now}."));
                (told, looks) = (now, 0);
            }
            looks += 1;
            if looks == LOOKS_BEFORE_ADVICE && !ca.waiting_for.is_empty() {
                show::note(format_args!("If this lasts, {}.", advice(&ca)));
            }
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

impl Rotate {
    pub async fn run(self) -> Outcome {
        let client = self.changing.client()?;
        client.rotate_ca(self.wait.into()).await?;
        let ca = follow(&client).await?;
        show::note("The old CA is retired. Take a new backup, since earlier ones bring the old CA back.");
        match save(&ca) {
            Ok(file) => show::note(format_args!(
                "{} now holds the new CA. Other clients get it with `rackem login` or `rackem cluster ca --save`.",
                file.display()
            )),
            Err(error) => show::warn(format!("this client still trusts the old CA: {error:#}")),
        }
        if !ca.behind.is_empty() {
            show::warn(format!("these hosts trust the old CA until their daemons reach a leader: {}", ca.behind));
        }
        Ok(if self.json { show::json(&to_json(&ca)) } else { show::line(&ca.sha256) }?)
    }
}
