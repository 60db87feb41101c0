//! Finds out what the node has, and whether it is fit for work.

mod driver;
pub mod made_up;
mod nvml;
pub mod utilisation;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

pub use driver::Driver;
use rackem_proto::node as pb;
use tokio::sync::mpsc;

use crate::daemon::{Event, Host};
use crate::settings::{MadeUp, Settings};

/// Cliques change at run time, and a fabric comes up some time after boot.
const INTERVAL: Duration = Duration::from_secs(5);
/// A call into a wedged driver may never return.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Findings {
    pub inventory: pb::Inventory,
    /// Why the node can take no work.
    pub fault: Option<String>,
}

/// The node's GPUs, and their NVLink domain as (ClusterUUID, clique).
#[derive(Debug, Default)]
struct Gpus {
    gpus: Vec<pb::Gpu>,
    fabric: Option<(String, u32)>,
}

#[derive(Default)]
struct Prober {
    nvml: Option<nvml::Library>,
    can_enforce: bool,
}

/// Probes once, as the daemon in `folder` would. Gives the node's name too.
pub fn inspect(folder: &Path) -> anyhow::Result<(String, Findings)> {
    let host = Host::open(folder)?;
    let findings = Prober::default().probe(&host);
    Ok((host.name, findings))
}

/// Probes for ever, and tells the daemon of each change.
pub async fn watch(host: Arc<Host>, events: mpsc::Sender<Event>) {
    let (mut prober, mut last) = (Prober::default(), None);
    let mut tell = async |findings: Findings| {
        if last.as_ref() != Some(&findings) {
            match &findings.fault {
                Some(fault) => tracing::warn!(fault, "the node can take no work"),
                None => tracing::info!(gpus = findings.inventory.gpus.len(), "probed"),
            }
            last = Some(findings.clone());
            let _ = events.send(Event::Probed(findings)).await;
        }
    };
    loop {
        let own = host.clone();
        let mut probing = tokio::task::spawn_blocking(move || (prober.probe(&own), prober));
        let probed = match tokio::time::timeout(PATIENCE, &mut probing).await {
            Ok(probed) => probed,
            Err(_) => {
                tell(Findings { inventory: plain(&host), fault: Some("the GPU driver does not answer".into()) }).await;
                probing.await
            }
        };
        let findings;
        (findings, prober) = probed.unwrap_or_else(|error| {
            (Findings { inventory: plain(&host), fault: Some(format!("the probe failed: {error}")) }, Prober::default())
        });
        tell(findings).await;
        tokio::time::sleep(INTERVAL).await;
    }
}

impl Prober {
    fn probe(&mut self, host: &Host) -> Findings {
        let mut inventory = plain(host);
        let fault = self.add_gpus(host, &mut inventory).err().map(|error| format!("{error:#}"));
        Findings { inventory, fault }
    }

    fn add_gpus(&mut self, host: &Host, inventory: &mut pb::Inventory) -> anyhow::Result<()> {
        let settings = &host.settings;
        let driver = Driver::read(&settings.paths)?;
        let found = match &settings.made_up {
            Some(made_up) => make_up(&host.name, made_up),
            None if driver.gpu_major.is_none() => {
                let unloaded = settings.gpus != Some(0) && has_gpu_on_pci(&settings.paths.pci);
                anyhow::ensure!(!unloaded, "the node has NVIDIA GPUs, and their driver is not loaded");
                Gpus::default()
            }
            None => {
                // A library that has failed is loaded afresh, in case the driver was.
                let library = self.nvml.take().map_or_else(|| nvml::Library::load(&settings.paths.nvml), Ok)?;
                let found = library.gpus()?;
                self.nvml = Some(library);
                found
            }
        };
        if let Some(expected) = settings.gpus.filter(|expected| *expected != found.gpus.len()) {
            anyhow::bail!("the node has {} of the {expected} GPUs that node.toml expects", found.gpus.len());
        }
        inventory.gpus = found.gpus;
        inventory.clique = found.fabric.as_ref().map_or(0, |(_, clique)| *clique);
        inventory.cluster_uuid = found.fabric.map(|(uuid, _)| uuid);
        inventory.imex_channels = driver.imex_channels;
        driver.check_imex(inventory.cluster_uuid.is_some())?;
        if settings.enforces() && !self.can_enforce {
            let advice = "cannot enforce isolation (`unenforced = true` in node.toml runs jobs without it)";
            crate::sandbox::check_enforcement(settings).map_err(|error| error.context(advice))?;
            self.can_enforce = true;
        }
        Ok(())
    }
}

/// NVIDIA's vendor id, and the class of a GPU that drives no display.
fn has_gpu_on_pci(devices: &Path) -> bool {
    crate::folder::entries(devices).any(|device| {
        let starts =
            |file, prefix| std::fs::read_to_string(device.join(file)).is_ok_and(|text| text.starts_with(prefix));
        starts("vendor", "0x10de") && starts("class", "0x0302")
    })
}

fn make_up(node: &str, made_up: &MadeUp) -> Gpus {
    let gpu = |minor| pb::Gpu { uuid: format!("GPU-{node}-{minor}"), minor };
    Gpus {
        gpus: (0..made_up.gpus.into()).map(gpu).collect(),
        fabric: made_up.cluster_uuid.clone().map(|uuid| (uuid, 1)),
    }
}

/// All that does not depend on the GPU driver.
fn plain(host: &Host) -> pb::Inventory {
    let settings = &host.settings;
    let system = rustix::system::sysinfo();
    // A twentieth of the memory is left to the system.
    let memory = (u128::from(system.totalram) * u128::from(system.mem_unit) / 20 * 19) as u64 >> 20 << 20;
    let cpus = || rustix::thread::sched_getaffinity(None).map_or(1, |allowed| allowed.count());
    pb::Inventory {
        address: settings.address.clone().unwrap_or_else(|| host.name.clone()),
        block: settings.block.clone(),
        cpus: settings.cpus.map_or_else(cpus, Into::into),
        memory_bytes: settings.memory.unwrap_or(memory),
        bandwidth_mbit: settings.bandwidth.unwrap_or_else(|| bandwidth(settings)),
        isolated: settings.enforces(),
        ..pb::Inventory::default()
    }
}

/// The sum of the physical interfaces' speeds.
fn bandwidth(settings: &Settings) -> u64 {
    let physical =
        crate::folder::entries(&settings.paths.network).filter(|interface| interface.join("device").exists());
    physical
        .filter_map(|interface| std::fs::read_to_string(interface.join("speed")).ok()?.trim().parse::<u64>().ok())
        .sum()
}
