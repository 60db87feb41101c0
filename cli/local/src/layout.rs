//! Writes a local cluster's folder, or brings an existing one up to date for this run.

use std::path::{Path, PathBuf};

use rackem_disk::Survive;
use rackem_setup::settings::{Addresses, Listen, Settings};
use rackem_setup::{ClusterFolder, Founder, Founding};
use rackem_stand_ins as stand_in;
use rackem_state::NodeName;
use rackem_topology::{Topologies, hostlist};
use serde::{Deserialize, Serialize};

use super::manifest::{Manifest, Process};
use super::ports::Ports;
use rackem_console::exit::{Exit, Outcome};
use rackem_console::named::own_user;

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
    /// The controllers' `discovery.toml`, as an absolute path.
    pub discovery: Option<PathBuf>,
    /// Gives the trays their names and blocks, in place of `racks` and `trays`.
    pub topologies: Option<Topologies>,
}

/// `dev.toml`
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Size {
    controllers: u32,
    /// Each rack's name and hostlist.
    racks: Vec<(String, String)>,
}

struct Tray {
    name: NodeName,
    rack: u32,
    block: String,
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

pub fn stand_ins(folder: &Path, tray: &str) -> PathBuf {
    folder.join("trays").join(tray)
}

fn racks_of(topologies: &Topologies) -> Vec<(String, String)> {
    let mut racks = std::collections::BTreeMap::<_, Vec<_>>::new();
    for node in topologies.nodes() {
        racks.entry(topologies.blocks().map(|blocks| blocks.name_for(node))).or_default().push(node);
    }
    racks
        .into_iter()
        .map(|(name, nodes)| (name.map_or("r1".into(), |name| name.to_string()), hostlist::compress(nodes)))
        .collect()
}

/// The number of controllers, and the trays.
fn size(folder: &ClusterFolder, wishes: &Wishes) -> Outcome<(u32, Vec<Tray>)> {
    let path = folder.0.join("dev.toml");
    let saved = folder.is_founded().then(|| rackem_disk::read_settings::<Size>(&path, &[])).transpose()?;
    let (old_racks, old_trays) = match saved.as_ref().map(|saved| &saved.racks[..]) {
        Some(racks @ [(_, first), ..]) => {
            (racks.len() as u32, hostlist::expand(first).map_or(0, |names| names.len() as u32))
        }
        _ => (2, 18),
    };
    let racks = match (&wishes.topologies, &saved, wishes.racks.or(wishes.trays)) {
        (Some(topologies), ..) => racks_of(topologies),
        (None, Some(saved), None) => saved.racks.clone(),
        (None, ..) => {
            let (racks, trays) = (wishes.racks.unwrap_or(old_racks), wishes.trays.unwrap_or(old_trays));
            (1..=racks.min(MAX_TRAYS + 1))
                .map(|rack| (format!("r{rack}"), format!("r{rack}t[01-{:02}]", trays.min(MAX_TRAYS + 1))))
                .collect()
        }
    };
    let trays_of = |racks: &[(String, String)]| {
        let mut trays = Vec::new();
        for (rack, (block, list)) in (1..).zip(racks) {
            trays.extend(hostlist::nodes(list).map_err(Exit::bad_input)?.into_iter().map(|name| Tray {
                name,
                rack,
                block: block.clone(),
            }));
            if trays.len() > MAX_TRAYS as usize {
                break;
            }
        }
        let fits = (1..=MAX_TRAYS as usize).contains(&trays.len());
        fits.then_some(trays).ok_or_else(|| Exit::bad_input(format!("a local cluster has 1 to {MAX_TRAYS} trays")))
    };
    let (trays, controllers) =
        (trays_of(&racks)?, wishes.controllers.or(saved.as_ref().map(|saved| saved.controllers)).unwrap_or(3));
    if let Some(saved) = saved {
        let names =
            |trays: &[Tray]| trays.iter().map(|tray| tray.name.clone()).collect::<std::collections::BTreeSet<_>>();
        let old = names(&trays_of(&saved.racks)?);
        if saved.controllers != controllers || old != names(&trays) {
            let made = format!(
                "{} and the trays {}",
                rackem_text::count(saved.controllers, "controller"),
                hostlist::compress(old)
            );
            return Err(Exit::bad_input(format!(
                "the cluster in {} was made with {made}; use those, or another --dir",
                folder.0.display()
            )));
        }
    }
    if let Some(tray) =
        trays.iter().find(|tray| (1..=controllers).any(|number| tray.name.as_str() == format!("c{number}")))
    {
        return Err(Exit::bad_input(format!("in a local cluster, {} is a controller's name", tray.name)));
    }
    let text = toml::to_string(&Size { controllers, racks }).map_err(anyhow::Error::from)?;
    rackem_disk::replace(&path, Survive::PowerCut, text.as_bytes())?;
    Ok((controllers, trays))
}

impl Layout {
    pub fn make(folder: &Path, wishes: &Wishes) -> Outcome<Layout> {
        let folder = ClusterFolder(folder.to_owned());
        let (controllers, trays) = size(&folder, wishes)?;
        let mut ports = Ports::default();
        let founders = place_controllers(&folder, controllers, &mut ports)?;
        let endpoints: Vec<String> = founders.iter().map(Founder::api_address).collect();

        let mut manifest = Manifest::default();
        for founder in &founders {
            let name = founder.name.as_str();
            let mut process = Process::new(name, "controller", &folder.controllers().join(name))?;
            process.argv.extend(
                wishes.snapshot_every.into_iter().flat_map(|every| ["--snapshot-every".into(), every.to_string()]),
            );
            process
                .argv
                .extend(wishes.discovery.iter().flat_map(|file| ["--discovery".into(), file.display().to_string()]));
            (process.grpc, process.http) =
                (Some(founder.api_address()), Some(format!("https://{}", founder.listen.http)));
            manifest.controllers.push(process);
        }
        folder.certify_nodes(&trays.iter().map(|tray| tray.name.clone()).collect::<Vec<_>>())?;
        let made_up = trays.iter().map(|Tray { name, rack, block }| stand_in::Tray {
            folder: folder.nodes().join(name.as_str()),
            stand_ins: stand_ins(&folder.0, name.as_str()),
            rack: *rack,
            block: block.clone(),
            imex_channels: 2_048,
        });
        let unenforced = stand_in::write(&made_up.collect::<Vec<_>>(), &endpoints, wishes.unenforced)?;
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
        let (config, topologies) = Default::default();
        let founding =
            Founding { operator: own_user(), config, topologies, feature_level: rackem_state::FEATURE_LEVEL };
        folder.found(&founders, &founding, &rackem_client::new_secret())?;
    }
    for founder in founders.iter().filter(|_| moved) {
        let now =
            |other: &Founder| Addresses { api: Some(other.api_address()), peer: Some(other.listen.peer.to_string()) };
        let addresses = founders.iter().map(|other| (other.name.to_string(), now(other))).collect();
        let own = folder.controllers().join(founder.name.as_str());
        let (notify, oidc) = Settings::load(&own).map(|old| (old.notify, old.oidc)).unwrap_or_default();
        Settings { listen: founder.listen, addresses, notify, oidc }.save(&own)?;
    }
    Ok(founders)
}
