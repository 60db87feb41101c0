//! Writes a local cluster's folder, or brings an existing one up to date for this run.

use std::path::{Path, PathBuf};

use rackem_disk::Survive;
use rackem_server::founding::{ClusterFolder, Founder};
use rackem_server::settings::{Addresses, Listen, Settings};
use rackem_state::NodeName;
use serde::{Deserialize, Serialize};

use super::manifest::{Manifest, Process};
use super::ports::Ports;
use super::trays::{self, Tray};
use crate::commands::cluster::own_user;
use crate::exit::{Exit, Outcome};

/// Each tray is a process, and each of its jobs is at least two more.
const MAX_TRAYS: u32 = 2_000;

/// What the caller asks for. What it leaves out is as the folder has it, or the default.
#[derive(Debug, Default)]
pub struct Wishes {
    pub racks: Option<u32>,
    pub trays: Option<u32>,
    pub controllers: Option<u32>,
    pub snapshot_every: Option<u64>,
    pub unenforced: bool,
}

/// `dev.toml`
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Size {
    racks: u32,
    trays: u32,
    controllers: u32,
}

pub struct Layout {
    pub manifest: Manifest,
    pub endpoints: Vec<String>,
    pub ca: PathBuf,
    pub token: String,
    /// Why isolation is not enforced, if it is not.
    pub unenforced: Option<String>,
    _ports: Ports,
}

/// Refuses a folder in which a new local cluster would overwrite someone's files.
pub fn check_ours(folder: &Path) -> Outcome {
    let is_ours = rackem_disk::read_settings::<Size>(&folder.join("dev.toml"), &[]).is_ok();
    let names =
        ["dev.toml", "client.toml", "cluster.json", "ca.pem", "endpoints", "secrets", "controllers", "nodes", "trays"];
    match names.into_iter().find(|name| !is_ours && folder.join(name).exists()) {
        Some(name) => Err(Exit::bad_input(format!(
            "{} has its own {name} and is not a local cluster's folder; use another --dir",
            folder.display()
        ))),
        None => Ok(()),
    }
}

pub fn process_folders(folder: &Path) -> Vec<PathBuf> {
    let folder = ClusterFolder(folder.to_owned());
    let entries = [folder.controllers(), folder.nodes()]
        .into_iter()
        .flat_map(|kind| kind.read_dir().into_iter().flatten().flatten());
    entries.map(|entry| entry.path()).collect()
}

fn size(folder: &ClusterFolder, wishes: &Wishes) -> Outcome<Size> {
    let path = folder.0.join("dev.toml");
    let saved = folder.is_founded().then(|| rackem_disk::read_settings::<Size>(&path, &[])).transpose()?;
    let usual = saved.unwrap_or(Size { racks: 2, trays: 18, controllers: 3 });
    let size = Size {
        racks: wishes.racks.unwrap_or(usual.racks),
        trays: wishes.trays.unwrap_or(usual.trays),
        controllers: wishes.controllers.unwrap_or(usual.controllers),
    };
    if saved.is_some_and(|saved| saved != size) {
        let Size { racks, trays, controllers } = usual;
        let made = format!("--racks {racks} --trays {trays} --controllers {controllers}");
        return Err(Exit::bad_input(format!(
            "the cluster in {} was made with {made}; use those, or another --dir",
            folder.0.display()
        )));
    }
    if size.racks.saturating_mul(size.trays) > MAX_TRAYS {
        return Err(Exit::bad_input(format!("a local cluster can have at most {MAX_TRAYS} trays")));
    }
    rackem_disk::replace(&path, Survive::PowerCut, toml::to_string(&size).map_err(anyhow::Error::from)?.as_bytes())?;
    Ok(size)
}

impl Layout {
    pub fn make(folder: &Path, wishes: &Wishes) -> Outcome<Layout> {
        let folder = ClusterFolder(folder.to_owned());
        let size = size(&folder, wishes)?;
        let mut ports = Ports::default();
        let founders = place_controllers(&folder, size.controllers, &mut ports)?;
        let endpoints: Vec<String> = founders.iter().map(Founder::api_address).collect();

        let mut manifest = Manifest::default();
        for founder in &founders {
            let name = founder.name.as_str();
            let mut process = Process::new(name, "controller", &folder.controllers().join(name))?;
            process.argv.extend(
                wishes.snapshot_every.into_iter().flat_map(|every| ["--snapshot-every".into(), every.to_string()]),
            );
            (process.grpc, process.http) =
                (Some(founder.api_address()), Some(format!("https://{}", founder.listen.http)));
            manifest.controllers.push(process);
        }
        let slots =
            (1..=size.racks).flat_map(|rack| (1..=size.trays).map(move |slot| (rack, format!("r{rack}t{slot:02}"))));
        let trays: Vec<Tray> =
            slots.map(|(rack, name)| Ok(Tray { rack, name: name.parse()? })).collect::<anyhow::Result<_>>()?;
        folder.certify_nodes(&trays.iter().map(|tray| tray.name.clone()).collect::<Vec<_>>())?;
        let unenforced = trays::write(&folder, &trays, &endpoints, wishes.unenforced)?;
        for Tray { name, .. } in &trays {
            manifest.nodes.push(Process::new(name.as_str(), "node-daemon", &folder.nodes().join(name.as_str()))?);
        }
        Ok(Layout { manifest, endpoints, ca: folder.ca(), token: folder.operator_token()?, unenforced, _ports: ports })
    }
}

/// Gives each controller its ports, the same as last time where those are free, and founds the cluster if it is new.
fn place_controllers(folder: &ClusterFolder, count: u32, ports: &mut Ports) -> anyhow::Result<Vec<Founder>> {
    let (mut founders, mut moved) = (Vec::new(), false);
    for number in 1..=count {
        let name: NodeName = format!("c{number}").parse()?;
        let old = folder.is_founded().then(|| Settings::load(&folder.controllers().join(name.as_str()))).transpose()?;
        let old = old.map(|settings| settings.listen);
        let listen = Listen {
            api: ports.reserve(old.map(|old| old.api))?,
            peer: ports.reserve(old.map(|old| old.peer))?,
            http: ports.reserve(old.map(|old| old.http))?,
        };
        moved |= old.is_some_and(|old| old != listen);
        founders.push(Founder { name, host: listen.api.ip().to_string(), listen });
    }
    if !folder.is_founded() {
        folder.found(&founders, &own_user(), &rackem_client::new_secret(), Default::default())?;
    }
    for founder in founders.iter().filter(|_| moved) {
        let now =
            |other: &Founder| Addresses { api: Some(other.api_address()), peer: Some(other.listen.peer.to_string()) };
        let addresses = founders.iter().map(|other| (other.name.to_string(), now(other))).collect();
        Settings { listen: founder.listen, addresses }.save(&folder.controllers().join(founder.name.as_str()))?;
    }
    Ok(founders)
}
