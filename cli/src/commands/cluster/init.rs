//! `cluster init`, and what `cluster restore` shares with it.

use std::path::{Path, PathBuf};

use clap::{Args, value_parser};
use rackem_console::named::own_user;
use rackem_disk::Survive;
use rackem_local::write_client_file;
use rackem_setup::{ClusterFolder, Founder, Founding};
use rackem_state::{FEATURE_LEVEL, LOWEST_FEATURE_LEVEL};
use rackem_topology::hostlist;

use crate::commands::cluster::config;
use crate::commands::topology;
use rackem_console::exit::{Exit, Outcome};
use rackem_console::show;

#[derive(Args)]
pub struct Init {
    /// Where to write. Run again on the same folder, it only adds folders for new nodes
    #[arg(long, value_name = "DIR")]
    dir: PathBuf,
    /// Give it 1, 3 or 5 times. A controller listens on PORT (7400) and the next two
    #[arg(long = "controller", value_name = "NAME=HOST[:PORT]", value_parser = founder)]
    controllers: Vec<Founder>,
    /// Also make folders for these compute nodes, which then need no `rackem enrol`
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
    /// Begin at a lower feature level, for controllers of an earlier release [default: this release's]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(i64::from(LOWEST_FEATURE_LEVEL)..=i64::from(FEATURE_LEVEL)))]
    feature_level: Option<u32>,
}

pub fn founder(text: &str) -> Result<Founder, String> {
    let (name, address) = text.split_once('=').ok_or("write NAME=HOST or NAME=HOST:PORT")?;
    Ok(Founder::at(name.parse().map_err(|error: rackem_topology::Error| error.0)?, &address.parse()?))
}

/// The caller's Unix user, or a name for a uid that has none.
/// Refuses a folder in which a new cluster would overwrite someone's files.
pub fn check_free(folder: &ClusterFolder) -> Outcome {
    match [folder.0.join("client.toml"), folder.ca()].iter().find(|path| path.exists() && !folder.is_begun()) {
        Some(path) => Err(Exit::bad_input(format!("{} exists already; use another --dir", path.display()))),
        None => Ok(()),
    }
}

/// The last steps, which a repeat of the command takes too. Gives the controllers' addresses.
pub fn finish(folder: &ClusterFolder, asked_for: &[Founder]) -> Outcome<Vec<String>> {
    let (endpoints, client_file, at) = (folder.endpoints()?, folder.0.join("client.toml"), folder.0.display());
    if !asked_for.is_empty() && !asked_for.iter().map(Founder::api_address).eq(endpoints.iter().cloned()) {
        return Err(Exit::bad_input(format!("{at} holds a cluster with other controllers")));
    }
    if !client_file.exists() {
        write_client_file(&client_file, &endpoints, Path::new("ca.pem"), &folder.operator_token()?)?;
    }
    show::note(format_args!(
        "Move {at}/controllers/NAME to each controller, and run `rackem controller --dir FOLDER`."
    ));
    show::note(format_args!("{at}/client.toml is an operator's client file. Keep it and {at}/secrets private."));
    Ok(endpoints)
}

impl Init {
    pub fn run(self) -> Outcome {
        let nodes = hostlist::nodes(&self.nodes).map_err(Exit::bad_input)?;
        let folder = ClusterFolder(self.dir);
        let has_choices =
            self.user.is_some() || self.config.is_some() || self.topology.is_some() || self.feature_level.is_some();
        let founding = Founding {
            config: self.config.as_deref().map(config::read).transpose()?.unwrap_or_default(),
            topologies: self.topology.as_deref().map(topology::read).transpose()?.unwrap_or_default(),
            operator: self.user.unwrap_or_else(own_user),
            feature_level: self.feature_level.unwrap_or(FEATURE_LEVEL),
        };
        if !folder.is_founded() {
            check_free(&folder)?;
            folder.found(&self.controllers, &founding, &rackem_client::new_secret()).map_err(Exit::bad_input)?;
        } else if has_choices && !folder.has_origin(&founding.origin()) {
            return Err(Exit::bad_input(format!(
                "{} holds a cluster already, so another --user, --config, --topology or --feature-level comes too late",
                folder.0.display()
            )));
        }
        let endpoints = finish(&folder, &self.controllers)?;
        folder.certify_nodes(&nodes)?;
        let settings = toml::toml! { endpoints = endpoints }.to_string();
        for node in &nodes {
            let path = folder.nodes().join(node.as_str()).join(rackem_node_daemon::settings::FILE);
            if !path.exists() {
                rackem_disk::replace(&path, Survive::PowerCut, settings.as_bytes())?;
            }
        }
        let at = folder.0.display();
        show::note(match nodes.is_empty() {
            true => "Once they run, `rackem cluster join-token` gives a token with which nodes `rackem enrol`.".into(),
            false => format!("Move {at}/nodes/NAME to each node, and run `rackem node-daemon --dir FOLDER` as root."),
        });
        Ok(())
    }
}
