//! `cluster status` and `cluster init`.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use rackem_client::api::GetClusterResponse;
use rackem_disk::Survive;
use rackem_server::founding::{ClusterFolder, Founder};
use rackem_server::settings::Listen;
use rackem_topology::hostlist;
use serde_json::json;

use crate::Reading;
use crate::exit::{Exit, Outcome};
use crate::show::{self, or_dash};

const DEFAULT_PORT: u16 = 7400;

#[derive(Subcommand)]
pub enum Cluster {
    /// Show the leader, and how far each controller has got
    Status(Reading),
    /// Make a new cluster's CA, first token, and a folder to copy to each controller and node
    Init(Init),
}

impl Cluster {
    pub async fn run(self) -> Outcome {
        match self {
            Cluster::Status(reading) => {
                let status = show::fresh(reading.reach.client()?.cluster().await?);
                Ok(if reading.json { status_json(&status) } else { status_table(&status) }?)
            }
            Cluster::Init(init) => init.run(),
        }
    }
}

fn status_json(status: &GetClusterResponse) -> std::io::Result<()> {
    let controllers = status.controllers.iter().map(|one| {
        json!({
            "name": one.name, "role": one.role, "version": one.version, "applied": one.applied,
            "state_hash": one.state_hash, "address": one.address, "term": one.term, "snapshot": one.snapshot,
            "purged": one.purged,
        })
    });
    show::json(&json!({
        "leader": status.leader, "controllers": controllers.collect::<Vec<_>>(), "cluster_id": status.cluster_id,
        "epoch": status.epoch, "feature_level": status.feature_level,
    }))
}

pub fn status_table(status: &GetClusterResponse) -> std::io::Result<()> {
    let rows = status.controllers.iter().map(|one| {
        let hash = or_dash(one.state_hash.as_ref().map(|hash| format!("{hash:.12}")));
        vec![
            one.name.clone(),
            one.role.clone(),
            one.address.clone(),
            or_dash(one.version.as_ref()),
            or_dash(one.term),
            or_dash(one.applied),
            hash,
        ]
    });
    show::table(&["CONTROLLER", "ROLE", "ADDRESS", "VERSION", "TERM", "APPLIED", "STATE HASH"], rows)
}

#[derive(Args)]
pub struct Init {
    /// Where to write. Run again on the same folder, it only adds folders for new nodes
    #[arg(long, value_name = "DIR")]
    dir: PathBuf,
    /// Give it 1, 3 or 5 times. A controller listens on PORT (7400) and the next two
    #[arg(long = "controller", value_name = "NAME=HOST[:PORT]", value_parser = founder)]
    controllers: Vec<Founder>,
    /// The compute nodes' names
    #[arg(long, default_value = "", hide_default_value = true, value_name = "HOSTLIST")]
    nodes: String,
    /// The Unix user of the first operator's token [default: you]
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// The first configuration
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The first topology.yaml or topology.conf [default: the blocks that nodes report]
    #[arg(long, value_name = "FILE")]
    topology: Option<PathBuf>,
}

fn founder(text: &str) -> Result<Founder, String> {
    let usage = || "write NAME=HOST or NAME=HOST:PORT".to_owned();
    let (name, address) = text.split_once('=').ok_or_else(usage)?;
    let (host, port) =
        match address.rsplit_once(':').filter(|_| address.parse::<IpAddr>().is_err() && !address.ends_with(']')) {
            Some((host, port)) => {
                (host, port.parse().ok().filter(|port| (1..=u16::MAX - 2).contains(port)).ok_or_else(usage)?)
            }
            None => (address, DEFAULT_PORT),
        };
    let host = host.trim_start_matches('[').trim_end_matches(']');
    let ip = host.parse::<IpAddr>().ok();
    if ip.is_none() && host.parse::<rackem_state::NodeName>().is_err() {
        return Err(format!("{host:?} is not a host name or an IP address"));
    }
    let at = |port| SocketAddr::new(ip.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), port);
    let listen = Listen { api: at(port), peer: at(port + 1), http: at(port + 2) };
    Ok(Founder { name: name.parse().map_err(|error: rackem_topology::Error| error.0)?, host: host.into(), listen })
}

/// The caller's Unix user, or a name for a uid that has none.
pub fn own_user() -> String {
    let uid = nix::unistd::geteuid();
    nix::unistd::User::from_uid(uid).ok().flatten().map_or_else(|| format!("uid{uid}"), |user| user.name)
}

pub fn write_client_file(path: &Path, endpoints: &[String], ca: &Path, token: &str) -> std::io::Result<()> {
    let (endpoints, ca) = (endpoints.to_vec(), ca.display().to_string());
    let table = toml::toml! { endpoints = endpoints ca = ca token = token };
    rackem_disk::replace(path, Survive::PowerCut, table.to_string().as_bytes())
}

impl Init {
    fn run(self) -> Outcome {
        let nodes = hostlist::nodes(&self.nodes).map_err(Exit::bad_input)?;
        let folder = ClusterFolder(self.dir);
        let client_file = folder.0.join("client.toml");
        if !folder.is_founded() {
            if let Some(path) = [&client_file, &folder.ca()].into_iter().find(|path| path.exists()) {
                return Err(Exit::bad_input(format!("{} exists already; use another --dir", path.display())));
            }
            let config = self.config.as_deref().map(super::config::read).transpose()?.unwrap_or_default();
            let topologies = self.topology.as_deref().map(super::topology::read).transpose()?.unwrap_or_default();
            let user = self.user.unwrap_or_else(own_user);
            folder
                .found(&self.controllers, &user, &rackem_client::new_secret(), config, topologies)
                .map_err(Exit::bad_input)?;
        } else if self.user.is_some() || self.config.is_some() || self.topology.is_some() {
            return Err(Exit::bad_input(format!(
                "{} holds a cluster already, so --user, --config and --topology come too late",
                folder.0.display()
            )));
        }
        let endpoints = folder.endpoints()?;
        if !self.controllers.is_empty()
            && !self.controllers.iter().map(Founder::api_address).eq(endpoints.iter().cloned())
        {
            return Err(Exit::bad_input(format!("{} holds a cluster with other controllers", folder.0.display())));
        }
        if !client_file.exists() {
            write_client_file(&client_file, &endpoints, Path::new("ca.pem"), &folder.operator_token()?)?;
        }
        folder.certify_nodes(&nodes)?;
        let settings = toml::toml! { endpoints = endpoints }.to_string();
        for node in &nodes {
            let path = folder.nodes().join(node.as_str()).join(rackem_node_daemon::settings::FILE);
            if !path.exists() {
                rackem_disk::replace(&path, Survive::PowerCut, settings.as_bytes())?;
            }
        }
        let at = folder.0.display();
        show::note(format_args!(
            "Move {at}/controllers/NAME to each controller, and run `rackem controller --dir FOLDER`."
        ));
        show::note(format_args!(
            "Move {at}/nodes/NAME to each node, and run `rackem node-daemon --dir FOLDER` as root."
        ));
        show::note(format_args!("{at}/client.toml is an operator's client file. Keep it and {at}/secrets private."));
        Ok(())
    }
}
