//! `cluster join-token`, `enrol`, and `certificate list` and `revoke`.

use std::path::PathBuf;

use clap::{Args, Subcommand, ValueEnum};
use rackem_client::api::{self, HostRole};
use rackem_client::{Client, Code, Error};
use rackem_disk::Survive;
use rackem_node_daemon::{login, settings};
use rackem_setup::Enrolling;
use rackem_state::{Host, HostKind, NodeName};
use rackem_text::Span;
use rackem_topology::hostlist;
use serde_json::json;

use crate::Changing;
use crate::Reach;
use crate::Reading;
use crate::commands::cluster::repeatable;
use crate::commands::daemons::{LOGIN_FOLDER, NODE_FOLDER};
use rackem_console::exit::{Exit, Outcome, REFUSED};
use rackem_console::show;

#[derive(Clone, Copy, ValueEnum)]
enum Role {
    /// Runs jobs
    Node,
    /// Vouches for its Unix users, so its root can act as any of them
    Login,
    /// Gets the CA's key, and so can do anything
    Controller,
}

#[derive(Args)]
pub struct JoinToken {
    /// What it lets a host become
    #[arg(long, default_value = "node", ignore_case = true)]
    role: Role,
    /// The only names that it may enrol [default: any nodes, or any one login host or controller]
    #[arg(long, value_name = "HOSTLIST", value_parser = names)]
    nodes: Option<String>,
    /// Let a host take a name that is taken or revoked, as a replaced tray must
    #[arg(long)]
    replace: bool,
    /// How long it is good for; at most 7d
    #[arg(long, default_value = "1h", value_name = "DURATION")]
    ttl: Span,
    #[command(flatten)]
    reach: Reach,
}

fn names(text: &str) -> Result<String, String> {
    let names = hostlist::nodes(text).map_err(|error| error.0)?;
    // An unset variable must not make a token for every name.
    if names.is_empty() { Err("the hostlist names no host".into()) } else { Ok(hostlist::compress(&names)) }
}

impl JoinToken {
    pub async fn run(self) -> Outcome {
        let role = match self.role {
            Role::Node => HostRole::Node,
            Role::Login => HostRole::Login,
            Role::Controller => HostRole::Controller,
        };
        let invitation =
            api::Invitation { role: role.into(), names: self.nodes.unwrap_or_default(), replace: self.replace };
        Ok(show::line(self.reach.client()?.create_join_token(invitation, self.ttl.into()).await.map_err(repeatable)?)?)
    }
}

#[derive(Args)]
pub struct Enrol {
    /// From `rackem cluster join-token`
    #[arg(long, env = "RACKEM_JOIN_TOKEN", hide_env_values = true)]
    token: String,
    /// [default: the name in the folder's certificate, else this host's, without its domain]
    #[arg(long)]
    name: Option<NodeName>,
    /// The daemon's folder [default: /var/lib/rackem/node or /var/lib/rackem/login, by the token's role]
    #[arg(long)]
    dir: Option<PathBuf>,
    #[command(flatten)]
    reach: Reach,
}

fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().split('.').next().unwrap_or_default().to_owned()
}

impl Enrol {
    pub async fn run(self) -> Outcome {
        let client = Client::from_join_token(&self.token)?.with_patience(self.reach.retry_for.into());
        let invitation = client.caller().await?.value.token.and_then(|token| token.invitation);
        let (kind, usual, file, daemon) = match invitation.unwrap_or_default().role() {
            HostRole::Node => (HostKind::Node, NODE_FOLDER, settings::FILE, "node-daemon"),
            HostRole::Login => (HostKind::Login, LOGIN_FOLDER, login::FILE, "login-daemon"),
            _ => {
                return Err(Exit::new(REFUSED, "this is a controller's join token, which is for `rackem cluster add`"));
            }
        };
        let folder = self.dir.unwrap_or(usual.into());
        let own = || Enrolling::name_in(&folder).unwrap_or_else(host_name).parse();
        let name = self.name.map_or_else(own, Ok).map_err(|error| Exit::bad_input(format!("{error}; give --name")))?;
        let host = Host { kind, name };

        let mut enrolling = Enrolling::begin(&folder, &host, client.ca())?;
        let mut answer = client.enrol(enrolling.request.clone()).await;
        if matches!(answer, Err(Error::Refused { code: Code::FailedPrecondition, .. })) {
            enrolling.make_key()?;
            answer = client.enrol(enrolling.request.clone()).await;
        }
        let api::EnrolResponse { certificate, mut endpoints } = answer.map_err(repeatable)?;
        if !folder.join(file).exists() {
            endpoints.extend(client.addresses().await);
            endpoints.sort();
            endpoints.dedup();
            let settings = toml::toml! { endpoints = endpoints }.to_string();
            rackem_disk::replace(&folder.join(file), Survive::PowerCut, settings.as_bytes())?;
        }
        enrolling.finish(&certificate)?;
        let at = show::quoted(&folder.display().to_string());
        show::note(format_args!(
            "This is {host}. Unless it runs already, start its daemon: rackem {daemon} --dir {at}"
        ));
        Ok(())
    }
}

#[derive(Subcommand)]
pub enum Certificate {
    /// List the certificates of nodes and login hosts
    List(Reading),
    /// Shut hosts out. A login host's users must log in again
    Revoke {
        #[arg(value_name = "HOSTLIST", value_parser = names)]
        hosts: String,
        /// Also names that the cluster has never seen, such as those of unused folders from `cluster init`
        #[arg(long)]
        unseen: bool,
        #[command(flatten)]
        changing: Changing,
    },
}

fn state(certificate: &api::Certificate) -> &'static str {
    match show::moment(certificate.expires_at) {
        _ if certificate.revoked_at.is_some() => "revoked",
        Some(end) if end < jiff::Timestamp::now() => "expired",
        _ => "valid",
    }
}

impl Certificate {
    pub async fn run(self) -> Outcome {
        let reading = match self {
            Certificate::Revoke { hosts, unseen, changing } => {
                return Ok(changing.client()?.revoke_certificates(&hosts, unseen).await?);
            }
            Certificate::List(reading) => reading,
        };
        let all = show::fresh(reading.reach.client()?.certificates().await?);
        let role = |one: &api::Certificate| show::word(one.role().as_str_name(), "HOST_ROLE_");
        let object = |one: &api::Certificate| {
            json!({
                "name": one.name, "role": role(one), "state": state(one),
                "key_sha256": Some(&one.key_sha256).filter(|key| !key.is_empty()), "enrolled_at": show::time(one.enrolled_at),
                "expires_at": show::time(one.expires_at), "revoked_at": show::time(one.revoked_at),
            })
        };
        let row = |one: &api::Certificate| {
            let [enrolled, expires] = [one.enrolled_at, one.expires_at].map(|at| show::or_dash(show::time(at)));
            vec![one.name.clone(), role(one), state(one).into(), enrolled, expires, format!("{:.16}", one.key_sha256)]
        };
        match reading.json {
            true => Ok(show::json(&all.iter().map(object).collect())?),
            false => Ok(show::table(&["HOST", "ROLE", "STATE", "ENROLLED", "EXPIRES", "KEY"], all.iter().map(row))?),
        }
    }
}
